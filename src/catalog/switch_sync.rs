//! Keeps this replica's copy of the switches in step with the store.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use tokio::sync::{Mutex, Notify};

use crate::store::{self, Store, switches::Switches};

/// How soon a replica learns what an admin has done through another.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct SwitchSync {
    store: Store,
    latest: ArcSwap<Switches>,
    /// Held from a read until its result is in `latest`, so that an older result cannot follow a newer one.
    turn: Mutex<()>,
    wake: Arc<Notify>,
}

impl SwitchSync {
    /// It fails if the store cannot be read, because a skill must not serve while nobody knows whether it is disabled.
    /// `wake` is notified after each change.
    pub async fn start(store: Store, wake: Arc<Notify>) -> store::Result<Arc<Self>> {
        let latest = ArcSwap::from_pointee(store.switches().await?);
        Ok(Arc::new(Self { store, latest, turn: Mutex::default(), wake }))
    }

    /// It is a new `Arc` only when something has changed.
    pub fn latest(&self) -> Arc<Switches> {
        self.latest.load_full()
    }

    pub async fn refresh(&self) -> store::Result<Arc<Switches>> {
        let _turn = self.turn.lock().await;
        if self.store.switches_stamp().await? != self.latest().stamp {
            self.latest.store(self.store.switches().await?.into());
            self.wake.notify_one();
        }
        Ok(self.latest())
    }

    pub async fn poll(self: Arc<Self>) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // The store logs an outage, during which no call runs.
            _ = self.refresh().await;
        }
    }
}
