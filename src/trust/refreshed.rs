//! An in-memory copy of a remote value, which a background task refreshes so that requests need not fetch it.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout, timeout_at},
};

/// A failed fetch is tried again after this long, or after the schedule's period if that is shorter.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Fetches the current value from wherever it is kept.
pub trait Fetcher: Send + 'static {
    type Value: Send + Sync + 'static;

    /// Names the value in log lines, as in "cannot read the API keys".
    fn name(&self) -> String;

    /// Must have a timeout of its own, because nothing else cuts it off. May return `previous` if nothing has changed.
    fn fetch(&self, previous: Arc<Self::Value>) -> impl Future<Output = anyhow::Result<Arc<Self::Value>>> + Send;
}

pub struct RefreshSchedule {
    /// The time between two fetches when no request asks for one.
    pub period: Duration,
    /// The least time between two fetches, however many requests ask for one.
    pub min_gap: Duration,
}

/// The latest value, and how far it can be trusted.
pub struct Fetched<T> {
    pub value: Arc<T>,
    /// When the last successful fetch began. `None` while the value is only a placeholder.
    fetched_at: Option<Instant>,
    /// Whether the last fetch failed, which leaves the value as it was.
    pub failing: bool,
}

impl<T> Fetched<T> {
    /// The time since the last successful fetch began. A placeholder is older than any limit.
    pub fn age(&self) -> Duration {
        self.fetched_at.map_or(Duration::MAX, |fetched_at| fetched_at.elapsed())
    }
}

/// A value that a background task keeps fresh. Dropping it ends the task.
pub struct Refreshed<T> {
    receiver: watch::Receiver<Arc<Fetched<T>>>,
    /// Wakes the task before its period is over.
    refresh_requested: Arc<Notify>,
}

impl<T: Send + Sync + 'static> Refreshed<T> {
    /// Starts the task. `fetched_at` is when `value` was fetched, or `None` for a placeholder, which is replaced at
    /// once.
    pub fn spawn(
        fetcher: impl Fetcher<Value = T>,
        schedule: RefreshSchedule,
        value: Arc<T>,
        fetched_at: Option<Instant>,
    ) -> Self {
        let (sender, receiver) = watch::channel(Arc::new(Fetched { value, fetched_at, failing: false }));
        let refresh_requested = Arc::new(Notify::new());
        let refreshed = Self { receiver, refresh_requested: refresh_requested.clone() };
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = keep_fresh(fetcher, schedule, &sender, &refresh_requested) => {}
            }
        });
        refreshed
    }

    /// Returns the copy as it is, without waiting.
    pub fn latest(&self) -> Arc<Fetched<T>> {
        self.receiver.borrow().clone()
    }

    /// Asks for a fetch without waiting for it.
    pub fn request_refresh(&self) {
        self.refresh_requested.notify_one();
    }

    /// Asks for a fetch, and waits up to `max_wait` for one that begins after this call. It does not wait while fetches
    /// are failing, so the caller must check the result's age.
    pub async fn refresh(&self, max_wait: Duration) -> Arc<Fetched<T>> {
        let asked_at = Some(Instant::now());
        self.request_refresh();
        let mut receiver = self.receiver.clone();
        _ = timeout(max_wait, receiver.wait_for(|fetched| fetched.failing || fetched.fetched_at >= asked_at)).await;
        self.latest()
    }
}

async fn keep_fresh<F: Fetcher>(
    fetcher: F,
    schedule: RefreshSchedule,
    sender: &watch::Sender<Arc<Fetched<F::Value>>>,
    refresh_requested: &Notify,
) {
    let mut last = sender.borrow().clone();
    let mut attempted_at = last.fetched_at;
    let mut logged_cause = String::new();
    loop {
        if let Some(attempted_at) = attempted_at {
            let period = if last.failing { schedule.period.min(RETRY_DELAY) } else { schedule.period };
            _ = timeout_at(attempted_at + period, refresh_requested.notified()).await;
            sleep_until(attempted_at + schedule.min_gap).await;
        }
        attempted_at = Some(Instant::now());
        last = Arc::new(match fetcher.fetch(last.value.clone()).await {
            Ok(value) => {
                if last.failing {
                    tracing::info!("can read {} again", fetcher.name());
                }
                Fetched { value, fetched_at: attempted_at, failing: false }
            }
            Err(error) => {
                // A new cause is logged too, since whoever has fixed one fault needs to see the next.
                let cause = format!("{error:#}");
                if !last.failing || cause != logged_cause {
                    tracing::warn!(error = cause, "cannot read {}", fetcher.name());
                    logged_cause = cause;
                }
                Fetched { value: last.value.clone(), fetched_at: last.fetched_at, failing: true }
            }
        });
        sender.send_replace(last.clone());
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    const LONG: Duration = Duration::from_hours(1);

    /// Counts its fetches, and fails once it has reached its limit.
    struct CountingFetcher(u32);

    impl Fetcher for CountingFetcher {
        type Value = u32;

        fn name(&self) -> String {
            "the counter".into()
        }

        fn fetch(&self, previous: Arc<u32>) -> impl Future<Output = anyhow::Result<Arc<u32>>> + Send {
            std::future::ready(if *previous < self.0 {
                Ok(Arc::new(*previous + 1))
            } else {
                Err(anyhow::anyhow!("down"))
            })
        }
    }

    fn refreshed_counter(limit: u32) -> Refreshed<u32> {
        let schedule = RefreshSchedule { period: LONG, min_gap: Duration::from_millis(50) };
        Refreshed::spawn(CountingFetcher(limit), schedule, Arc::new(0), Some(Instant::now()))
    }

    #[tokio::test]
    async fn many_requests_share_one_fetch() {
        let refreshed = refreshed_counter(100);
        let all = join_all((0..20).map(|_| refreshed.refresh(LONG))).await;
        assert!(all.iter().all(|fetched| *fetched.value == 1));
    }

    #[tokio::test]
    async fn a_failed_fetch_leaves_the_last_value() {
        let refreshed = refreshed_counter(1);
        refreshed.refresh(LONG).await;
        let fetched = refreshed.refresh(LONG).await;
        assert_eq!((*fetched.value, fetched.failing), (1, true));
    }
}
