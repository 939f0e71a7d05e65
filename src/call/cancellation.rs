//! Cancels a call that is waiting, or a read that is running, on whichever replica has it.
//!
//! A possible write either starts or is cancelled, and one lock in its replica's memory decides which. So a write that
//! has started is never interrupted, and one that was cancelled never starts.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    envelope::{Code, Failure},
    store::Store,
};

/// How often a replica that has calls asks the database whether another has been told to cancel one.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Whether one root call has been cancelled. Its children share it.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<State>);

#[derive(Default)]
struct State {
    has_started_write: Mutex<bool>,
    cancelled: CancellationToken,
    /// The names under which the call can be cancelled. They last for as long as anything holds the call.
    names: Mutex<Vec<Registration>>,
}

type CallsByName = Mutex<HashMap<String, Vec<Weak<State>>>>;

struct Registration {
    calls: Arc<CallsByName>,
    name: String,
}

/// This replica's calls, by the names under which they can be cancelled.
pub struct Cancellations {
    calls: Arc<CallsByName>,
    store: Store,
}

impl Cancellation {
    /// Returns false, and does nothing, if the call is a possible write that has started.
    pub fn cancel(&self) -> bool {
        let has_started_write = self.0.has_started_write.lock().unwrap();
        if !*has_started_write {
            self.0.cancelled.cancel();
        }
        !*has_started_write
    }

    /// Returns whether a possible write may start. Once it may, the call cannot be cancelled any more.
    pub(super) fn start_write(&self) -> bool {
        let mut has_started_write = self.0.has_started_write.lock().unwrap();
        *has_started_write = !self.is_cancelled();
        *has_started_write
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.is_cancelled()
    }

    pub async fn cancelled(&self) {
        self.0.cancelled.cancelled().await;
    }

    pub(super) fn token(&self) -> &CancellationToken {
        &self.0.cancelled
    }

    pub(super) fn check(&self) -> Result<(), Failure> {
        if self.is_cancelled() { Err(failure()) } else { Ok(()) }
    }
}

pub(super) fn failure() -> Failure {
    Failure::new(
        Code::Cancelled,
        "The call was cancelled, and has changed nothing. Call it again only if it is still wanted.",
    )
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut calls = self.calls.lock().unwrap();
        let Some(named) = calls.get_mut(&self.name) else { return };
        named.retain(|call| call.strong_count() > 0);
        if named.is_empty() {
            calls.remove(&self.name);
        }
    }
}

impl Cancellations {
    pub(super) fn start(store: Store) -> Arc<Self> {
        let cancellations = Arc::new(Self { calls: Arc::default(), store });
        tokio::spawn(cancellations.clone().answer_other_replicas());
        cancellations
    }

    /// Lets a call be cancelled under a name. Registering the same again changes nothing.
    pub fn register(&self, name: String, Cancellation(state): &Cancellation) {
        let mut names = state.names.lock().unwrap();
        if names.iter().all(|registered| registered.name != name) {
            self.calls.lock().unwrap().entry(name.clone()).or_default().push(Arc::downgrade(state));
            names.push(Registration { calls: self.calls.clone(), name });
        }
    }

    /// Returns whether the call was cancelled, or `None` unless exactly one call on this replica has the name.
    pub fn cancel_here(&self, name: &str) -> Option<bool> {
        let call = match &self.calls.lock().unwrap().get(name)?[..] {
            [only] => only.upgrade()?,
            _ => return None,
        };
        Some(Cancellation(call).cancel())
    }

    /// As `cancel_here`, except that with `None` the other replicas have been asked.
    pub async fn cancel_anywhere(&self, name: &str) -> Result<Option<bool>, Failure> {
        let is_granted = self.cancel_here(name);
        if is_granted.is_none() {
            self.store.request_cancel(name).await?;
        }
        Ok(is_granted)
    }

    async fn answer_other_replicas(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            if self.calls.lock().unwrap().is_empty() {
                continue;
            }
            // The store logs a failure, and a request that was not answered is read again.
            for name in self.store.open_cancel_requests().await.unwrap_or_default() {
                if let Some(is_granted) = self.cancel_here(&name) {
                    _ = self.store.answer_cancel_request(&name, is_granted).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_either_starts_or_is_cancelled() {
        for _ in 0..200 {
            let call = Cancellation::default();
            let (has_started, is_granted) = std::thread::scope(|scope| {
                let (start, cancel) = (scope.spawn(|| call.start_write()), scope.spawn(|| call.cancel()));
                (start.join().unwrap(), cancel.join().unwrap())
            });
            assert_ne!(has_started, is_granted);
            assert_eq!((call.start_write(), call.cancel(), call.is_cancelled()), (has_started, is_granted, is_granted));
        }
    }
}
