//! Lists the members of a collection. That takes an install and an import of its module, or a list from its source.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    pins::{Follower, pinned_collection, recorded_members},
    revision::{Listed, ListingNews, LoadedSkill, Rejection, UnlistedCollection},
};
use crate::{
    runtime::Runtime,
    settings::LiveSettings,
    skill::Diagnostic,
    store::{
        Store,
        revisions::{KeptRevision, LastGood},
    },
    task::{SharedWork, blocking},
};

type Members = Result<Vec<LoadedSkill>, Rejection>;

pub struct MemberLists {
    settings: LiveSettings,
    runtime: Arc<Runtime>,
    /// Without it nothing is pinned, and a remote source is taken at its word.
    store: Option<Store>,
    /// A collection's last good revision is restored while its newest is listed, and the two are often the same.
    shared: SharedWork<Members>,
    /// Tells the followers that an admin has accepted something.
    pub accepted: watch::Sender<()>,
}

impl MemberLists {
    pub fn new(settings: LiveSettings, runtime: Arc<Runtime>, store: Option<Store>) -> Self {
        Self { settings, runtime, store, shared: SharedWork::default(), accepted: watch::Sender::default() }
    }

    /// Lists what is on the mount, and goes on following a remote source.
    pub async fn list(&self, collection: UnlistedCollection) -> Listed {
        let (collection, config) = (Arc::new(collection), self.settings.config());
        let Some(store) = self.store_of_pins(&collection) else {
            return ListingNews::from(self.ask_once(collection).await).into();
        };
        let stand_in = &collection.manifest.stand_in;
        if let Err(error) = self.runtime.install(stand_in).await {
            return ListingNews::Failed(collection.rejected(vec![error])).into();
        }
        let source = self.runtime.definitions(stand_in);
        Follower::new(collection, source, store.clone(), config, self.accepted.subscribe()).start().await
    }

    /// Lists a recorded revision. A remote source is not asked, so its members serve while it is away. They have
    /// the definitions of their last good revisions, unless one is `wanted` with another.
    pub async fn list_recorded(&self, collection: UnlistedCollection, wanted: Option<&KeptRevision>) -> Members {
        let (collection, config) = (Arc::new(collection), self.settings.config());
        let Some(store) = self.store_of_pins(&collection) else { return self.ask_once(collection).await };
        let unreadable = |error| collection.rejected(vec![Diagnostic::error("pins-unreadable", format!("{error}"))]);
        let pins = store.pins(&pinned_collection(&collection)).await.map_err(unreadable)?;
        // The recorded revisions only choose among a member's pins.
        let recorded = if pins.replaced.is_empty() || wanted.is_some() {
            Vec::from_iter(wanted.cloned())
        } else {
            store.last_good_revisions().await.map_err(unreadable)?.iter().map(LastGood::kept).collect()
        };
        blocking(move || recorded_members(&collection, pins, &recorded, &config)).await
    }

    fn store_of_pins(&self, collection: &UnlistedCollection) -> Option<&Store> {
        self.store.as_ref().filter(|_| collection.manifest.stand_in.run.has_remote_definitions())
    }

    async fn ask_once(&self, collection: Arc<UnlistedCollection>) -> Members {
        let (config, generation) = (self.settings.config(), self.settings.current().generation);
        let key = format!("{} {} {generation}", collection.digest, collection.manifest.name);
        let ask = async {
            let stand_in = &collection.manifest.stand_in;
            if stand_in.runs_in_workers() {
                let functions = self.runtime.describe(stand_in, &collection.manifest.named).await;
                let functions = functions.map_err(|errors| collection.rejected(errors))?;
                return blocking(move || collection.members(&functions, &[], &config)).await;
            }
            let definitions =
                self.runtime.definitions(stand_in).list().await.map_err(|errors| collection.rejected(errors))?;
            blocking(move || collection.members_of(&definitions, &[], &config)).await
        };
        self.shared.run(key, Box::pin(ask)).await
    }
}
