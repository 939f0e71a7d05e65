//! Gathers spans into batches, which a background task sends, so that no call waits for the collector.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// How long a gateway that is stopping waits for its last spans to be sent.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// A queue that keeps overflowing is reported no more often than this.
const OVERFLOW_WARNING_GAP: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BatchSettings {
    /// Spans that arrive while this many are waiting are dropped.
    pub queue_size: usize,
    pub batch_size: usize,
    /// A batch that is not full is sent this long after its first span was taken from the queue.
    pub delay: Duration,
}

/// Where the batches go, one at a time.
pub trait BatchDestination<T>: Send + 'static {
    /// `stopping` is cancelled when the gateway stops, after which a failure is not worth waiting out.
    fn send(&mut self, batch: Vec<T>, stopping: &CancellationToken) -> impl Future<Output = ()> + Send;
}

pub struct BatchQueue<T> {
    sender: mpsc::Sender<T>,
    /// Counts the spans that found the queue full since the last warning.
    dropped: Arc<AtomicU64>,
    stopping: CancellationToken,
    task: TaskTracker,
}

impl<T: Send + 'static> BatchQueue<T> {
    pub fn start(settings: BatchSettings, mut destination: impl BatchDestination<T>) -> Self {
        let (sender, mut receiver) = mpsc::channel(settings.queue_size);
        let queue = Self { sender, dropped: Arc::default(), stopping: Default::default(), task: Default::default() };
        let (dropped, stopping) = (queue.dropped.clone(), queue.stopping.clone());
        queue.task.spawn(async move {
            let send_all = async {
                while let Some(batch) = next_batch(&mut receiver, settings, &stopping).await {
                    destination.send(batch, &stopping).await;
                }
            };
            let report_now_and_then = async {
                loop {
                    sleep(OVERFLOW_WARNING_GAP).await;
                    report_overflow(&dropped);
                }
            };
            tokio::select! {
                () = send_all => {}
                () = report_now_and_then => {}
            }
        });
        queue.task.close();
        queue
    }

    /// Never waits. `build` is not called if the queue is full.
    pub fn push(&self, build: impl FnOnce() -> T) {
        match self.sender.try_reserve() {
            Ok(permit) => permit.send(build()),
            Err(_) => _ = self.dropped.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Sends what is queued without any further delay.
    pub async fn stop(&self) {
        self.stopping.cancel();
        report_overflow(&self.dropped);
        if timeout(STOP_TIMEOUT, self.task.wait()).await.is_err() {
            tracing::warn!("the last spans were dropped, because the collector did not take them in time");
        }
    }
}

fn report_overflow(dropped: &AtomicU64) {
    if let spans @ 1.. = dropped.swap(0, Ordering::Relaxed) {
        tracing::warn!(spans, "spans were dropped from a full queue; OTEL_BSP_MAX_QUEUE_SIZE is its size");
    }
}

/// Returns `None` once the gateway is stopping and the queue is empty.
async fn next_batch<T>(
    receiver: &mut mpsc::Receiver<T>,
    settings: BatchSettings,
    stopping: &CancellationToken,
) -> Option<Vec<T>> {
    let mut receive = async || match stopping.run_until_cancelled(receiver.recv()).await {
        Some(span) => span,
        None => receiver.try_recv().ok(),
    };
    let mut batch = vec![receive().await?];
    let deadline = Instant::now() + settings.delay;
    while batch.len() < settings.batch_size
        && let Ok(Some(span)) = timeout_at(deadline, receive()).await
    {
        batch.push(span);
    }
    Some(batch)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_secs(60);

    impl BatchDestination<u8> for mpsc::UnboundedSender<Vec<u8>> {
        async fn send(&mut self, batch: Vec<u8>, _: &CancellationToken) {
            Self::send(self, batch).unwrap();
        }
    }

    fn queue_of(spans: u8) -> (BatchQueue<u8>, mpsc::UnboundedReceiver<Vec<u8>>) {
        let (destination, batches) = mpsc::unbounded_channel();
        let queue = BatchQueue::start(BatchSettings { queue_size: 5, batch_size: 2, delay: DELAY }, destination);
        (1..=spans).for_each(|span| queue.push(|| span));
        (queue, batches)
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_batch_goes_at_once_and_the_rest_after_the_delay() {
        let (started, (_queue, mut batches)) = (Instant::now(), queue_of(3));
        assert_eq!((batches.recv().await.unwrap(), started.elapsed()), (vec![1, 2], Duration::ZERO));
        assert_eq!((batches.recv().await.unwrap(), started.elapsed()), (vec![3], DELAY));
    }

    #[tokio::test(start_paused = true)]
    async fn stopping_sends_all_that_fitted_in_the_queue_without_delay() {
        let (started, (queue, mut batches)) = (Instant::now(), queue_of(7));
        queue.stop().await;
        let sent: Vec<_> = std::iter::from_fn(|| batches.try_recv().ok()).collect();
        assert_eq!((sent, started.elapsed()), (vec![vec![1, 2], vec![3, 4], vec![5]], Duration::ZERO));
    }
}
