//! Follows one remote collection: it lists its definitions, and again when they or their pins may have changed.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::members::{members_from_pins, pinned_collection};
use crate::{
    catalog::revision::{Listed, ListingNews, Rejection, UnlistedCollection},
    config::Config,
    runtime::{DefinitionSource, SessionTools},
    skill::{Diagnostic, Severity, collection::Definition},
    store::{self, Store},
    task::{blocking, exponential_backoff},
};

/// How long the gateway's start, or a reload, waits for a remote source. The listing goes on after that.
const REMOTE_PATIENCE: Duration = Duration::from_secs(2);
/// The same for a local server, from the end of its install.
const LOCAL_PATIENCE: Duration = Duration::from_secs(10);
/// While something is held, the store is asked this often whether another replica has accepted it.
const PINS_POLL: Duration = Duration::from_secs(1);
/// What sessions report makes the source be asked no more often than this.
const LISTING_PAUSE: Duration = Duration::from_secs(1);

type Offer = Result<Vec<Definition>, Vec<Diagnostic>>;

pub struct Follower {
    collection: Arc<UnlistedCollection>,
    source: DefinitionSource,
    store: Store,
    config: Arc<Config>,
    /// Changes when an admin accepts something on this replica.
    accepted: watch::Receiver<()>,
    /// What the source said last.
    offered: Arc<Vec<Definition>>,
    /// The version of the pins that the members were last built from. It is `None` if they must be built again.
    pins_version: Option<i64>,
    has_held: bool,
    /// How many listings in a row have failed.
    failures: u32,
    next_listing: Instant,
}

impl Follower {
    pub fn new(
        collection: Arc<UnlistedCollection>,
        source: DefinitionSource,
        store: Store,
        config: Arc<Config>,
        accepted: watch::Receiver<()>,
    ) -> Self {
        let (offered, next_listing) = (Arc::default(), Instant::now());
        Self {
            collection,
            source,
            store,
            config,
            accepted,
            offered,
            pins_version: None,
            has_held: false,
            failures: 0,
            next_listing,
        }
    }

    /// The first listing. If it fails, the catalog tries again as it does for any skill.
    pub async fn start(mut self) -> Listed {
        let patience = if self.is_local() { LOCAL_PATIENCE } else { REMOTE_PATIENCE };
        if let Some(pinned) = self.pins_of_same_source().await {
            // The source is no worse than it was, so an edit such as a new guard need not wait for it to come back.
            let listed = timeout(patience, self.list()).await.ok().and_then(Result::ok);
            if listed.is_none() {
                (self.failures, self.next_listing) = (0, Instant::now());
            }
            self.offered = listed.unwrap_or(pinned).into();
            return self.rebuild().await;
        }
        let mut asked = Box::pin(async move { (self.list().await, self) });
        let finish = async |(offer, mut this): (Offer, Self)| match offer {
            Ok(offered) => {
                this.offered = offered.into();
                this.rebuild().await
            }
            Err(diagnostics) => {
                ListingNews::Failed(Rejection { is_remote: true, ..this.collection.rejected(diagnostics) }).into()
            }
        };
        match timeout(patience, &mut asked).await {
            Ok(asked) => finish(asked).await,
            Err(_) => {
                Listed { news: ListingNews::Waiting, next: Some(Box::pin(async move { finish(asked.await).await })) }
            }
        }
    }

    /// The pins, if this same remote source has answered before. A local server also depends on the skill's other files.
    async fn pins_of_same_source(&mut self) -> Option<Vec<Definition>> {
        let collection = pinned_collection(&self.collection);
        let answered = self.store.answered_source(&collection).await.ok()?;
        answered.filter(|source| *source == self.collection.manifest.source_digest && !self.is_local())?;
        let pins = self.store.pins(&collection).await.ok()?.by_name;
        Some(pins.into_iter().map(|(name, json)| Definition { name, json }).collect())
    }

    /// Waits for the next thing that the catalog has to know.
    fn next(mut self) -> BoxFuture<'static, Listed> {
        Box::pin(async move {
            loop {
                let (is_failing, is_local, is_unsettled) =
                    (self.failures > 0, self.is_local(), self.has_held || self.pins_version.is_none());
                let offer = tokio::select! {
                    Ok(()) = self.accepted.changed() => None,
                    () = sleep(PINS_POLL), if is_unsettled => None,
                    // A local server is asked each time that it starts for a call, and is not started just for this.
                    () = sleep_until(self.next_listing), if !is_local => self.list_unless_accepted().await,
                    announced = self.source.announced() => self.take_in(announced).await,
                };
                match offer {
                    Some(Err(diagnostics)) if !is_failing => {
                        let warnings =
                            diagnostics.into_iter().map(|it| Diagnostic { severity: Severity::Warning, ..it });
                        return Listed { news: ListingNews::Unreachable(warnings.collect()), next: Some(self.next()) };
                    }
                    Some(Ok(offered)) if is_failing || offered != *self.offered => {
                        (self.offered, self.failures) = (offered.into(), 0);
                        return self.rebuild().await;
                    }
                    _ if self.have_pins_changed().await => return self.rebuild().await,
                    _ => {}
                }
            }
        })
    }

    /// What one principal's session lists may be the result of its own calls, as when a login hides a tool. So whatever is
    /// new or changed there is held, but only the source's own list removes anything.
    async fn take_in(&mut self, announced: Option<SessionTools>) -> Option<Offer> {
        let tools = match announced {
            Some(SessionTools { tools, is_personal: false }) => return Some(Ok(tools)),
            Some(SessionTools { tools, .. }) => tools,
            None => Vec::new(),
        };
        let names: HashSet<_> = tools.iter().map(|it| it.name.clone()).collect();
        if !tools.is_empty() && self.offered.iter().all(|it| names.contains(&it.name)) {
            return Some(Ok(tools));
        }
        sleep(LISTING_PAUSE).await;
        let offer = self.list_unless_accepted().await?;
        Some(offer.map(|own| own.into_iter().filter(|it| !names.contains(&it.name)).chain(tools).collect()))
    }

    /// An admin does not wait for a source that is silent.
    async fn list_unless_accepted(&mut self) -> Option<Offer> {
        let mut accepted = self.accepted.clone();
        tokio::select! {
            offer = self.list() => Some(offer),
            Ok(()) = accepted.changed() => None,
        }
    }

    async fn list(&mut self) -> Offer {
        let (offer, interval) = (self.source.list().await, self.config.scan.remote_interval);
        let pause = if offer.is_ok() {
            interval
        } else {
            exponential_backoff(Duration::from_secs(1), self.failures).min(interval)
        };
        (self.failures, self.next_listing) =
            (if offer.is_ok() { 0 } else { self.failures + 1 }, Instant::now() + pause);
        offer
    }

    async fn have_pins_changed(&mut self) -> bool {
        let version = self.store.pins_version(&pinned_collection(&self.collection)).await;
        version.is_ok_and(|version| version != self.pins_version || version.is_none() && !self.offered.is_empty())
    }

    /// While the pins cannot be read, nothing new serves.
    async fn rebuild(mut self) -> Listed {
        let news = match self.read_pins().await {
            Ok(pins) => {
                let (collection, offered, config) =
                    (self.collection.clone(), self.offered.clone(), self.config.clone());
                self.pins_version = pins.version;
                let members = blocking(move || members_from_pins(&collection, Some(&offered), &pins, &config)).await;
                self.has_held = members.iter().flatten().any(|member| member.held.is_some());
                members.into()
            }
            Err(error) => {
                self.pins_version = None;
                let error = Diagnostic::error("pins-unreadable", format!("its pins cannot be read: {error}"));
                ListingNews::Failed(self.collection.rejected(vec![error]))
            }
        };
        Listed { news, next: Some(self.next()) }
    }

    /// Pins what is offered first, if this is the first list. A server that is still starting may list nothing.
    async fn read_pins(&mut self) -> store::Result<store::pins::Pins> {
        let collection = pinned_collection(&self.collection);
        if !self.offered.is_empty() && self.store.pins_version(&collection).await?.is_none() {
            let first: Vec<_> = self.offered.iter().map(|it| (it.name.as_str(), it.json.json())).collect();
            self.store.pin(&collection, &first, None).await?;
        }
        let source = &self.collection.manifest.source_digest;
        if self.store.answered_source(&collection).await?.as_ref() != Some(source) {
            self.store.set_answered_source(&collection, source).await?;
        }
        self.store.pins(&collection).await
    }

    fn is_local(&self) -> bool {
        self.collection.manifest.stand_in.run.is_local_server()
    }
}
