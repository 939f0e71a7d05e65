//! A local copy of something remote, which one task keeps fresh so that requests need not fetch it.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout, timeout_at},
};

/// How soon a failed fetch is tried again, if the period is longer.
const RETRY: Duration = Duration::from_secs(5);

pub trait Source: Send + 'static {
    type Value: Send + Sync + 'static;

    /// What the log calls it.
    fn name(&self) -> String;

    /// Must end by itself. May return `known` when nothing has changed.
    fn fetch(&self, known: Arc<Self::Value>) -> impl Future<Output = anyhow::Result<Arc<Self::Value>>> + Send;
}

pub struct Pace {
    /// Between fetches that nobody asked for.
    pub period: Duration,
    /// The least time between two fetches, however many requests ask.
    pub gap: Duration,
}

pub struct Reading<T> {
    pub value: Arc<T>,
    /// When the last successful fetch began.
    confirmed: Option<Instant>,
    /// Whether the last fetch failed.
    pub failing: bool,
}

impl<T> Reading<T> {
    pub fn age(&self) -> Duration {
        self.confirmed.map_or(Duration::MAX, |confirmed| confirmed.elapsed())
    }
}

/// Its task ends when it is dropped.
pub struct Mirror<T> {
    readings: watch::Receiver<Arc<Reading<T>>>,
    wanted: Arc<Notify>,
}

impl<T: Send + Sync + 'static> Mirror<T> {
    /// `confirmed` is when `value` was fetched, or `None` for a placeholder.
    pub fn spawn(source: impl Source<Value = T>, pace: Pace, value: Arc<T>, confirmed: Option<Instant>) -> Self {
        let (sender, readings) = watch::channel(Arc::new(Reading { value, confirmed, failing: false }));
        let wanted = Arc::new(Notify::new());
        let mirror = Self { readings, wanted: wanted.clone() };
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = keep_fresh(source, pace, &sender, &wanted) => {}
            }
        });
        mirror
    }

    pub fn read(&self) -> Arc<Reading<T>> {
        self.readings.borrow().clone()
    }

    /// Asks for a fetch without waiting for it.
    pub fn hurry(&self) {
        self.wanted.notify_one();
    }

    /// Waits up to `patience` for a fetch that begins after this call. A failing source is not waited for.
    pub async fn reread(&self, patience: Duration) -> Arc<Reading<T>> {
        let asked = Some(Instant::now());
        self.hurry();
        let mut readings = self.readings.clone();
        _ = timeout(patience, readings.wait_for(|reading| reading.failing || reading.confirmed >= asked)).await;
        self.read()
    }
}

async fn keep_fresh<S: Source>(source: S, pace: Pace, sender: &watch::Sender<Arc<Reading<S::Value>>>, wanted: &Notify) {
    let mut last = sender.borrow().clone();
    let mut attempted = last.confirmed;
    loop {
        if let Some(attempted) = attempted {
            let period = if last.failing { pace.period.min(RETRY) } else { pace.period };
            _ = timeout_at(attempted + period, wanted.notified()).await;
            sleep_until(attempted + pace.gap).await;
        }
        attempted = Some(Instant::now());
        last = Arc::new(match source.fetch(last.value.clone()).await {
            Ok(value) => {
                if last.failing {
                    tracing::info!("can read {} again", source.name());
                }
                Reading { value, confirmed: attempted, failing: false }
            }
            Err(error) => {
                if !last.failing {
                    tracing::warn!(error = format!("{error:#}"), "cannot read {}", source.name());
                }
                Reading { value: last.value.clone(), confirmed: last.confirmed, failing: true }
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
    struct Counter(u32);

    impl Source for Counter {
        type Value = u32;

        fn name(&self) -> String {
            "the counter".into()
        }

        fn fetch(&self, known: Arc<u32>) -> impl Future<Output = anyhow::Result<Arc<u32>>> + Send {
            std::future::ready(if *known < self.0 { Ok(Arc::new(*known + 1)) } else { Err(anyhow::anyhow!("down")) })
        }
    }

    fn mirror(limit: u32) -> Mirror<u32> {
        let pace = Pace { period: LONG, gap: Duration::from_millis(50) };
        Mirror::spawn(Counter(limit), pace, Arc::new(0), Some(Instant::now()))
    }

    #[tokio::test]
    async fn many_requests_share_one_fetch() {
        let mirror = mirror(100);
        let readings = join_all((0..20).map(|_| mirror.reread(LONG))).await;
        assert!(readings.iter().all(|reading| *reading.value == 1));
    }

    #[tokio::test]
    async fn a_failing_source_leaves_the_last_value() {
        let mirror = mirror(1);
        mirror.reread(LONG).await;
        let reading = mirror.reread(LONG).await;
        assert_eq!((*reading.value, reading.failing), (1, true));
    }
}
