//! The router behind `/route`, `/tools?q=` and `skillgate_search`, which ranks skills for a request in plain words.
//!
//! Routing is lexical (by shared words) or hybrid (by embeddings too). Unless `routing.preload` is set, the router does
//! nothing until it is first asked. From then on a background task fetches the model and keeps the skills embedded, and
//! requests are answered lexically whenever that task is not done. The ranking itself is in `index`, and
//! `learning` gathers the examples with which each project improves it.

mod bm25;
mod cached_embedder;
pub mod explain;
mod index;
pub mod intent;
mod learned;
mod learning;
mod lexical;
mod rules;
mod scoring;
mod semantic;
mod sensitive;
mod shares;
pub mod terms;
mod threshold;
pub mod trial;
mod whitening;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use cached_embedder::CachedEmbedder;
pub use index::{Mode, RouteQuery, RouteResult, SkillFilter, SkillIndex};
use learning::Learner;
pub use lexical::{max_term_similarity, term_similarity};
pub use rules::RouteRules;
use sensitive::RecentSensitive;
use serde::Serialize;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, timeout},
};
use utoipa::ToSchema;

use crate::{
    catalog::{Catalog, Loader},
    config::Routing,
    embed::{Progress, Vector},
    envelope::Failure,
    skill::Skill,
    store::{Store, erasure::EndUser, questions::Asker},
    task::blocking,
    telemetry::Telemetry,
    text::clip,
    trust::Mask,
};

/// The rest of a longer query is ignored.
const MAX_QUERY_CHARS: usize = 1000;
/// After a query could not be embedded, queries are routed lexically for this long without trying the model.
const QUERY_PAUSE: Duration = Duration::from_secs(2);
/// Preparing the model is tried again after this long. The delay doubles with each failure, up to the maximum.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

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

/// Routes queries over the live catalog, and owns the task that prepares the embedding model.
pub struct Router {
    pub sensitive: RecentSensitive,
    /// It is `None` unless `routing.learn` is set.
    pub learner: Option<Learner>,
    settings: Routing,
    loader: Arc<Loader>,
    store: Store,
    telemetry: Arc<Telemetry>,
    /// The catalog that was last routed over, and its index.
    current: Mutex<Option<(Arc<Catalog>, Arc<SkillIndex>)>>,
    /// The background task does nothing until this is notified, unless `routing.preload` is set.
    start_requested: Notify,
    state: watch::Sender<State>,
    /// The model. It is set once the first catalog has been embedded, and queries do not use it before.
    embedder: OnceLock<Arc<CachedEmbedder>>,
    /// The end of the current [`QUERY_PAUSE`]. It stays set until a query is embedded again.
    paused_until: ArcSwapOption<Instant>,
}

impl Router {
    pub fn start(settings: &Routing, loader: Arc<Loader>, store: Store, telemetry: Arc<Telemetry>) -> Arc<Self> {
        let status = if settings.model.eq_ignore_ascii_case("none") { Status::Off } else { Status::Idle };
        let router = Arc::new(Self {
            sensitive: RecentSensitive::new(),
            learner: settings.learn.then(|| Learner::new(&store)),
            settings: settings.clone(),
            loader,
            store,
            telemetry,
            current: Mutex::default(),
            start_requested: Notify::new(),
            state: watch::Sender::new(State { model: settings.model.clone(), status, detail: None }),
            embedder: OnceLock::new(),
            paused_until: ArcSwapOption::empty(),
        });
        tokio::spawn(router.clone().keep_catalog_embedded());
        router
    }

    /// Returns a receiver with which to read or await the state of the embedding model.
    pub fn state(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Makes the background task start preparing the model, if it has not started yet.
    pub fn prepare_model(&self) {
        self.start_requested.notify_one();
    }

    /// Routes a query by the manifests alone, as if nothing had been learned.
    pub async fn route(&self, request: RouteQuery<'_>) -> Result<(RouteResult, Arc<Catalog>), Failure> {
        self.route_for(None, request).await
    }

    /// Validates a query and routes it over the live catalog, with what the project has learned. Also returns the
    /// catalog that the candidates are from.
    pub async fn route_for(
        &self,
        project: Option<&str>,
        request: RouteQuery<'_>,
    ) -> Result<(RouteResult, Arc<Catalog>), Failure> {
        let invalid = |message: &str| Err(Failure::invalid(message));
        if request.query.trim().is_empty() {
            return invalid("The query is empty. Give the user's request in their own words.");
        } else if request.threshold.is_some_and(|threshold| !(0.0..=1.0).contains(&threshold)) {
            return invalid("`threshold` must be from 0 to 1. With 0, the best skills are returned however poor.");
        }
        self.prepare_model();
        let (catalog, index) = self.live_index().await;
        let vector = self.embed_query(&index, request.query).await;
        let learned = match self.learner.as_ref().zip(project) {
            Some((learner, project)) => learner.examples.of(project, &index).await,
            None => None,
        };
        Ok((index.route_with(&self.with_threshold(request), vector.as_deref(), learned.as_deref()), catalog))
    }

    /// Counts an agent's request and stores it, masked, so that it can be compared with the calls that follow it.
    pub fn record_query(
        &self,
        asker: Asker,
        asked_at: chrono::DateTime<chrono::Utc>,
        query: &str,
        routed: &RouteResult,
    ) {
        self.telemetry.metrics.count_route(routed.mode.into(), !routed.candidates.is_empty());
        let mut query = clip(query.trim(), MAX_QUERY_CHARS).into_owned();
        Mask::new(self.sensitive.of(&asker)).excerpt(&mut query);
        let candidates = routed.candidates.iter().map(|found| found.skill.name.clone()).collect();
        self.store.queue_question(asker, asked_at, query, routed.mode.into(), candidates);
    }

    /// Forgets a user's sensitive values and examples. The embedded queries do not say whose they are, so they all go.
    pub fn forget_user(&self, user: &EndUser) {
        self.sensitive.forget(user);
        self.learner.iter().for_each(|learner| learner.examples.forget_user(user));
        self.embedder.get().inspect(|embedder| embedder.forget_queries());
    }

    /// Routes a query over the given index, which need not be that of the live catalog.
    pub async fn route_in(&self, index: &SkillIndex, request: RouteQuery<'_>) -> RouteResult {
        let vector = self.embed_query(index, request.query).await;
        index.route(&self.with_threshold(request), vector.as_deref())
    }

    fn with_threshold<'a>(&self, request: RouteQuery<'a>) -> RouteQuery<'a> {
        RouteQuery { threshold: request.threshold.or(self.settings.threshold), ..request }
    }

    /// Builds an index of skills that need not be serving, such as a revision that the gate is trying. It has
    /// embeddings only if the model is ready already, so it never causes a download.
    pub async fn trial_index(&self, skills: Vec<Arc<Skill>>) -> anyhow::Result<Arc<SkillIndex>> {
        let index = Arc::new(blocking(|| SkillIndex::new(skills)).await);
        if let Some(embedder) = self.embedder.get() {
            embedder.embed_index(&index, false, &drop).await?;
        }
        Ok(index)
    }

    /// Returns the live catalog and its index. The index is rebuilt only when the revisions that serve have changed.
    async fn live_index(&self) -> (Arc<Catalog>, Arc<SkillIndex>) {
        self.loader.loaded().await;
        let mut current = self.current.lock().await;
        let catalog = self.loader.catalog();
        let index = match &*current {
            Some((known, index)) if Arc::ptr_eq(known, &catalog) || known.serves_as(&catalog) => index.clone(),
            _ => {
                let skills: Vec<_> = catalog.serving().cloned().collect();
                Arc::new(blocking(|| SkillIndex::new(skills)).await)
            }
        };
        current.insert((catalog, index)).clone()
    }

    /// Embeds a query. Returns `None` when it must be routed lexically, because the model is not ready or is failing.
    async fn embed_query(&self, index: &SkillIndex, query: &str) -> Option<Arc<Vector>> {
        let embedder = self.embedder.get()?;
        let is_paused = self.paused_until.load().as_deref().is_some_and(|until| Instant::now() < *until);
        if is_paused || !index.embeddings.initialized() && self.state.borrow().status == Status::Failed {
            return None;
        }
        // The index of an edited catalog gets its embeddings within a moment, so the query waits for those too.
        let embedded = async { tokio::join!(embedder.embed_query(query), index.embeddings.wait()).0 };
        let error = match timeout(self.settings.timeout, embedded).await {
            Ok(Ok(vector))
                if index
                    .embeddings
                    .get()
                    .is_some_and(|all| all.iter().take(1).all(|it| it.has_same_length(&vector))) =>
            {
                if self.paused_until.load().is_some() && self.paused_until.swap(None).is_some() {
                    self.set_state(Status::Ready, None);
                }
                return Some(vector);
            }
            Ok(Ok(_)) => "its vectors have changed their length; empty `routing.cache_dir` and restart".into(),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => "no answer within `routing.timeout`".into(),
        };
        tracing::warn!(error, "cannot embed a query; routing lexically for a moment");
        if index.embeddings.initialized() {
            self.set_state(Status::Failed, Some(error));
        }
        self.paused_until.store(Some(Arc::new(Instant::now() + QUERY_PAUSE)));
        None
    }

    /// The background task. It indexes and embeds each new catalog, and retries with backoff when the model fails.
    async fn keep_catalog_embedded(self: Arc<Self>) {
        if !self.settings.preload {
            self.start_requested.notified().await;
        }
        let (mut changes, mut opened, mut retry_delay) = (self.loader.changes(), None, FIRST_RETRY_DELAY);
        loop {
            changes.mark_unchanged();
            // The index is rebuilt even without a model, so that an old index does not keep old snapshots alive.
            let (_, index) = self.live_index().await;
            let needs_embedding = self.state.borrow().status != Status::Off && !index.embeddings.initialized();
            if needs_embedding && let Err(error) = self.embed_skills(&index, &mut opened).await {
                let error = format!("{error:#}");
                tracing::warn!(model = self.settings.model, error, "cannot use the model; routing lexically");
                self.set_state(Status::Failed, Some(error));
                // A download that did not fit on the disk is tried again as soon as it may.
                _ = timeout(retry_delay, crate::disk::wait_for_more_room(self.settings.cache_dir())).await;
                retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
                continue;
            }
            drop(index);
            retry_delay = FIRST_RETRY_DELAY;
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// Embeds the skills of the live index. `opened` keeps the model from one attempt to the next.
    async fn embed_skills(
        &self,
        index: &Arc<SkillIndex>,
        opened: &mut Option<Arc<CachedEmbedder>>,
    ) -> anyhow::Result<()> {
        let progress = |step: Progress| {
            // During a retry the state keeps showing the last failure, unless a download is making progress.
            if self.state.borrow().status != Status::Failed || matches!(step, Progress::Downloading { .. }) {
                let detail = step.to_string();
                tracing::info!("routing: {detail}");
                self.set_state(Status::Preparing, Some(detail));
            }
        };
        let embedder = match opened {
            Some(embedder) => embedder,
            None => opened.insert(Arc::new(CachedEmbedder::open(&self.settings, &progress).await?)),
        };
        let embedded = embedder.embed_index(index, true, &progress).await?;
        self.embedder.get_or_init(|| embedder.clone());
        tracing::info!(skills = index.skills.len(), embedded, "routing is hybrid");
        self.set_state(Status::Ready, None);
        self.learner.iter().for_each(Learner::request_refresh);
        Ok(())
    }

    fn set_state(&self, status: Status, detail: Option<String>) {
        self.state.send_modify(|state| (state.status, state.detail) = (status, detail));
    }
}

/// Whether two revisions have the same texts in every field that ranking reads.
pub fn routes_alike(a: &Skill, b: &Skill) -> bool {
    let words = |skill: &Skill| {
        let lists = [&skill.applicable_scenes, &skill.negative_examples, &skill.trigger_keywords, &skill.tags];
        (skill.name.clone(), skill.description.clone(), lists.map(Vec::clone), lexical::parameter_texts(skill))
    };
    words(a) == words(b)
}
