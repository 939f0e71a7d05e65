//! Follows one remote collection: it lists its definitions, and again when they or their pins may have changed.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    members::{members_from_pins, pinned_collection},
    offers::Offers,
};
use crate::{
    catalog::revision::{Listed, ListingNews, Rejection, UnlistedCollection},
    config::Config,
    runtime::DefinitionSource,
    skill::{Diagnostic, collection::Definition},
    store::{
        self, Store,
        pins::{LastAnswer, Pins},
    },
    task::{blocking, exponential_backoff},
};

/// How long the gateway's start, or a reload, waits for a remote source. The listing goes on after that.
const REMOTE_PATIENCE: Duration = Duration::from_secs(2);
/// The same for a local server, from the end of its install.
const LOCAL_PATIENCE: Duration = Duration::from_secs(10);
/// While something is held, the store is asked this often whether another replica has accepted it.
const PINS_POLL: Duration = Duration::from_secs(1);
/// The same while nothing is held, since another replica may have learned of a change that this one has not.
const QUIET_PINS_POLL: Duration = Duration::from_secs(5);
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
    offers: Offers,
    /// The offers that the members were last built from.
    offered: Arc<Vec<Definition>>,
    /// The version of the pins that the members were last built from. It is `None` if they must be built again.
    pins_version: Option<i64>,
    has_held: bool,
    /// How many listings in a row have failed.
    failures: u32,
    /// A local server has none while nothing suggests a change, since each of its sessions lists its tools anyway.
    next_listing: Option<Instant>,
}

impl Follower {
    pub fn new(
        collection: Arc<UnlistedCollection>,
        source: DefinitionSource,
        store: Store,
        config: Arc<Config>,
        accepted: watch::Receiver<()>,
    ) -> Self {
        let offers = Offers::new(config.limits.definitions.as_u64());
        Self {
            collection,
            source,
            store,
            config,
            accepted,
            offers,
            offered: Arc::default(),
            pins_version: None,
            has_held: false,
            failures: 0,
            next_listing: None,
        }
    }

    /// The first listing. If it fails, the catalog tries again as it does for any skill.
    pub async fn start(mut self) -> Listed {
        let patience = if self.is_local() { LOCAL_PATIENCE } else { REMOTE_PATIENCE };
        if let Some(pinned) = self.pins_of_same_source().await {
            // The source is no worse than it was, so an edit such as a new guard need not wait for it to come back.
            let listed = timeout(patience, self.list()).await.ok().and_then(Result::ok);
            if listed.is_none() {
                (self.failures, self.next_listing) = (0, Some(Instant::now()));
            }
            self.offers.set_own(listed.unwrap_or(pinned));
            return self.rebuild().await;
        }
        let mut asked = Box::pin(async move { (self.list().await, self) });
        let finish = async |(offer, mut this): (Offer, Self)| match offer {
            Ok(offered) => {
                this.offers.set_own(offered);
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

    /// The pins of what this same remote source offered last, if it has answered before. A local server also depends
    /// on the skill's other files.
    async fn pins_of_same_source(&mut self) -> Option<Vec<Definition>> {
        let collection = pinned_collection(&self.collection);
        let answer = self.store.last_answer(&collection).await.ok()?;
        let answer = answer.filter(|it| it.source == self.collection.manifest.source_digest && !self.is_local())?;
        let mut pins = self.store.pins(&collection).await.ok()?.by_name;
        pins.retain(|name, _| !answer.withdrawn.contains(name));
        Some(pins.into_iter().map(|(name, json)| Definition { name, json }).collect())
    }

    /// Waits for the next thing that the catalog has to know.
    fn next(mut self) -> BoxFuture<'static, Listed> {
        Box::pin(async move {
            loop {
                let poll = if self.has_held || self.pins_version.is_none() { PINS_POLL } else { QUIET_PINS_POLL };
                let (was_failing, listing) = (self.failures > 0, self.next_listing);
                let has_news = tokio::select! {
                    Ok(()) = self.accepted.changed() => false,
                    () = sleep(poll) => false,
                    () = sleep_until(listing.unwrap_or_else(Instant::now)), if listing.is_some() => {
                        match self.list_unless_accepted().await {
                            Some(Ok(own)) => {
                                self.offers.set_own(own);
                                was_failing || self.have_offers_changed()
                            }
                            Some(Err(diagnostics)) if !was_failing => return self.unreachable(diagnostics),
                            _ => false,
                        }
                    }
                    heard = self.source.announced() => {
                        if heard.is_none_or(|heard| self.offers.take_in(heard)) {
                            self.list_soon();
                        }
                        self.have_offers_changed()
                    }
                };
                if has_news || self.have_pins_changed().await {
                    return self.rebuild().await;
                }
            }
        })
    }

    fn unreachable(self, diagnostics: Vec<Diagnostic>) -> Listed {
        let warnings = diagnostics.into_iter().map(Diagnostic::into_warning);
        Listed { news: ListingNews::Unreachable(warnings.collect()), next: Some(self.next()) }
    }

    fn list_soon(&mut self) {
        self.next_listing = self.next_listing.into_iter().chain([Instant::now() + LISTING_PAUSE]).min();
    }

    fn have_offers_changed(&self) -> bool {
        self.offers.all() != *self.offered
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
        let pause = match offer {
            Ok(_) => interval,
            Err(_) => exponential_backoff(Duration::from_secs(1), self.failures).min(interval),
        };
        self.failures = if offer.is_ok() { 0 } else { self.failures + 1 };
        self.next_listing = (!self.is_local()).then(|| Instant::now() + pause);
        offer
    }

    async fn have_pins_changed(&mut self) -> bool {
        let version = self.store.pins_version(&pinned_collection(&self.collection)).await;
        version.is_ok_and(|version| version != self.pins_version || version.is_none() && !self.offers.own().is_empty())
    }

    /// While the pins cannot be read, nothing new serves.
    async fn rebuild(mut self) -> Listed {
        self.offered = self.offers.all().into();
        let news = match self.read_pins().await {
            Ok(pins) => {
                let (collection, offered, config) =
                    (self.collection.clone(), self.offered.clone(), self.config.clone());
                let follows_acceptance = self.pins_version.is_some_and(|version| Some(version) != pins.version);
                self.pins_version = pins.version;
                let members = blocking(move || members_from_pins(&collection, Some(&offered), &pins, &config)).await;
                self.has_held = members.iter().flatten().any(|member| member.held.is_some());
                // Another replica may have pinned something newer than this one's last list.
                if follows_acceptance && self.has_held {
                    self.list_soon();
                }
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
    async fn read_pins(&mut self) -> store::Result<Pins> {
        let (collection, own) = (pinned_collection(&self.collection), self.offers.own());
        if !own.is_empty() && self.store.pins_version(&collection).await?.is_none() {
            let first: Vec<_> = own.iter().map(|it| (it.name.as_str(), it.json.json())).collect();
            self.store.pin(&collection, &first, None).await?;
        }
        let pins = self.store.pins(&collection).await?;
        let source = self.collection.manifest.source_digest.clone();
        let mut answer = LastAnswer { source, withdrawn: pins.by_name.keys().cloned().collect() };
        own.iter().for_each(|it| _ = answer.withdrawn.remove(&it.name));
        if !own.is_empty() && self.store.last_answer(&collection).await?.as_ref() != Some(&answer) {
            self.store.set_last_answer(&collection, &answer).await?;
        }
        Ok(pins)
    }

    fn is_local(&self) -> bool {
        self.collection.manifest.stand_in.run.is_local_server()
    }
}
