//! The router behind `/route`, `/tools?q=` and `skillgate_search`.
//!
//! It does nothing until it is first asked. From then on one task fetches the model and keeps the skills embedded,
//! and requests are answered lexically whenever that task is not done.

mod bm25;
mod index;
pub mod intent;
mod lexical;
mod rules;
mod semantic;
mod sensitive;
pub mod terms;
mod vectors;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use arc_swap::ArcSwapOption;
pub use index::{Ask, Index, Keep, Mode, Routed};
pub use lexical::{likeness, overlap};
pub use rules::Rules;
use sensitive::RecentSensitive;
use serde::Serialize;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep, timeout},
};
use utoipa::ToSchema;
use vectors::Vectors;

use crate::{
    catalog::{Catalog, Loader},
    config::Routing,
    embed::Vector,
    envelope::Failure,
    skill::Skill,
    store::{Store, questions::Asker},
    task::blocking,
    telemetry::Telemetry,
    text::clip,
    trust::Mask,
};

/// The rest of a longer query is ignored.
const MAX_QUERY_CHARS: usize = 1000;
/// After a failure, how long queries leave the model alone. Preparing it waits twice as long each time.
const PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_mins(5);

/// What a model is told when no skill fits.
pub const NOTHING_FITS: &str =
    "No skill fits this request. Answer without tools if you can; otherwise tell the user, or ask what they mean.";

/// How far the embedding model is.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(as = RoutingState)]
pub struct State {
    pub model: String,
    pub status: Status,
    /// The progress, or why it failed.
    pub detail: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = RoutingStatus)]
pub enum Status {
    /// `routing.model` is `none`.
    Off,
    /// Nothing has been routed yet.
    Idle,
    Preparing,
    Ready,
    /// It is tried again by itself.
    Failed,
}

pub struct Router {
    pub sensitive: RecentSensitive,
    settings: Routing,
    loader: Arc<Loader>,
    store: Store,
    telemetry: Arc<Telemetry>,
    current: Mutex<Option<(Arc<Catalog>, Arc<Index>)>>,
    wanted: Notify,
    state: watch::Sender<State>,
    /// Set once the first catalog is embedded.
    vectors: OnceLock<Arc<Vectors>>,
    paused_until: ArcSwapOption<Instant>,
}

impl Router {
    pub fn start(settings: &Routing, loader: Arc<Loader>, store: Store, telemetry: Arc<Telemetry>) -> Arc<Self> {
        let status = if settings.model.eq_ignore_ascii_case("none") { Status::Off } else { Status::Idle };
        let router = Arc::new(Self {
            sensitive: RecentSensitive::new(),
            settings: settings.clone(),
            loader,
            store,
            telemetry,
            current: Mutex::default(),
            wanted: Notify::new(),
            state: watch::Sender::new(State { model: settings.model.clone(), status, detail: None }),
            vectors: OnceLock::new(),
            paused_until: ArcSwapOption::empty(),
        });
        tokio::spawn(router.clone().follow());
        router
    }

    pub fn state(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Has the model prepared, if it is not.
    pub fn want(&self) {
        self.wanted.notify_one();
    }

    /// Also returns the catalog that the candidates are from.
    pub async fn route(&self, ask: Ask<'_>) -> Result<(Routed, Arc<Catalog>), Failure> {
        let invalid = |message: &str| Err(Failure::invalid(message));
        if ask.query.trim().is_empty() {
            return invalid("The query is empty. Give the user's request in their own words.");
        } else if ask.threshold.is_some_and(|threshold| !(0.0..=1.0).contains(&threshold)) {
            return invalid("`threshold` must be from 0 to 1. With 0, the best skills are returned however poor.");
        }
        self.want();
        let (catalog, index) = self.index().await;
        Ok((self.route_in(&index, ask).await, catalog))
    }

    /// Keeps an agent's request, to learn from what follows it.
    pub fn note(&self, asker: Asker, query: &str, routed: &Routed) {
        self.telemetry.metrics.routed(routed.mode.into(), !routed.candidates.is_empty());
        let mut query = clip(query.trim(), MAX_QUERY_CHARS).into_owned();
        Mask::new(self.sensitive.of(&asker)).excerpt(&mut query);
        let candidates = routed.candidates.iter().map(|found| found.skill.name.clone()).collect();
        self.store.keep_question(asker, query, routed.mode.into(), candidates);
    }

    pub async fn route_in(&self, index: &Index, ask: Ask<'_>) -> Routed {
        let vector = self.vector(index, ask.query).await;
        index.route(&Ask { threshold: ask.threshold.or(self.settings.threshold), ..ask }, vector.as_deref())
    }

    /// An index of skills that need not serve. It is hybrid if the router is, and never causes a download.
    pub async fn trial(&self, skills: Vec<Arc<Skill>>) -> anyhow::Result<Arc<Index>> {
        let index = Arc::new(blocking(|| Index::new(skills)).await);
        if let Some(vectors) = self.vectors.get() {
            vectors.fill(&index, false, &drop).await?;
        }
        Ok(index)
    }

    /// The live catalog, and its index.
    async fn index(&self) -> (Arc<Catalog>, Arc<Index>) {
        self.loader.loaded().await;
        let mut current = self.current.lock().await;
        let catalog = self.loader.catalog();
        let index = match &*current {
            Some((known, index)) if Arc::ptr_eq(known, &catalog) || known.serves_as(&catalog) => index.clone(),
            _ => {
                let skills: Vec<_> = catalog.serving().cloned().collect();
                Arc::new(blocking(|| Index::new(skills)).await)
            }
        };
        current.insert((catalog, index)).clone()
    }

    async fn vector(&self, index: &Index, query: &str) -> Option<Arc<Vector>> {
        let vectors = self.vectors.get()?;
        let is_paused = self.paused_until.load().as_deref().is_some_and(|until| Instant::now() < *until);
        if is_paused || !index.meanings.initialized() && self.state.borrow().status == Status::Failed {
            return None;
        }
        // An edit is embedded in a moment, which is worth the wait.
        let embedded = async { tokio::join!(vectors.of_query(query), index.meanings.wait()).0 };
        let error = match timeout(self.settings.timeout, embedded).await {
            Ok(Ok(vector)) if index.meanings.get().is_some_and(|all| all.iter().take(1).all(|it| it.fits(&vector))) => {
                if self.paused_until.load().is_some() && self.paused_until.swap(None).is_some() {
                    self.report(Status::Ready, None);
                }
                return Some(vector);
            }
            Ok(Ok(_)) => "its vectors have changed their length; empty `routing.cache_dir` and restart".into(),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => "no answer within `routing.timeout`".into(),
        };
        tracing::warn!(error, "cannot embed a query; routing lexically for a moment");
        if index.meanings.initialized() {
            self.report(Status::Failed, Some(error));
        }
        self.paused_until.store(Some(Arc::new(Instant::now() + PAUSE)));
        None
    }

    async fn follow(self: Arc<Self>) {
        if !self.settings.preload {
            self.wanted.notified().await;
        }
        let (mut changes, mut opened, mut pause) = (self.loader.changes(), None, PAUSE);
        loop {
            changes.mark_unchanged();
            // Also without a model, so that an old index does not keep old snapshots.
            let (_, index) = self.index().await;
            let is_due = self.state.borrow().status != Status::Off && !index.meanings.initialized();
            if is_due && let Err(error) = self.embed(&index, &mut opened).await {
                let error = format!("{error:#}");
                tracing::warn!(model = self.settings.model, error, "cannot use the model; routing lexically");
                self.report(Status::Failed, Some(error));
                sleep(pause).await;
                pause = MAX_PAUSE.min(pause * 2);
                continue;
            }
            drop(index);
            pause = PAUSE;
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn embed(&self, index: &Arc<Index>, opened: &mut Option<Arc<Vectors>>) -> anyhow::Result<()> {
        let progress = |detail: String| {
            // While it is tried again, the failure stays in view.
            if self.state.borrow().status != Status::Failed || detail.starts_with("download") {
                tracing::info!("routing: {detail}");
                self.report(Status::Preparing, Some(detail));
            }
        };
        let vectors = match opened {
            Some(vectors) => vectors,
            None => opened.insert(Arc::new(Vectors::open(&self.settings, &progress).await?)),
        };
        let embedded = vectors.fill(index, true, &progress).await?;
        self.vectors.get_or_init(|| vectors.clone());
        tracing::info!(skills = index.skills.len(), embedded, "routing is hybrid");
        self.report(Status::Ready, None);
        Ok(())
    }

    fn report(&self, status: Status, detail: Option<String>) {
        self.state.send_modify(|state| (state.status, state.detail) = (status, detail));
    }
}

/// Whether two revisions give the router the same words.
pub fn routes_alike(a: &Skill, b: &Skill) -> bool {
    let words = |skill: &Skill| {
        let lists = [&skill.applicable_scenes, &skill.negative_examples, &skill.trigger_keywords, &skill.tags];
        (skill.name.clone(), skill.description.clone(), lists.map(Vec::clone), lexical::parameter_texts(skill))
    };
    words(a) == words(b)
}
