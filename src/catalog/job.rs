//! Background work whose result the loader picks up without waiting for it, and the pause before another try.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::task::exponential_backoff;

/// A task that gives one result. Dropping the job cancels the task.
pub struct Job<T> {
    result: oneshot::Receiver<T>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + 'static> Job<T> {
    /// Notifies `wake` when the work ends. A panic gives `on_panic`, and so harms only the skill that caused it.
    pub fn spawn(wake: &Arc<Notify>, on_panic: T, work: impl Future<Output = T> + Send + 'static) -> Self {
        let (sender, result) = oneshot::channel();
        let wake = wake.clone();
        // The work is boxed, so that its memory is freed when it ends rather than when the job is dropped.
        let work = AssertUnwindSafe(Box::pin(work)).catch_unwind();
        let task = tokio::spawn(async move {
            _ = sender.send(work.await.unwrap_or(on_panic));
            wake.notify_one();
        });
        Self { result, _task: AbortOnDropHandle::new(task) }
    }

    /// Gives the result once, after the work has ended.
    pub fn try_result(&mut self) -> Option<T> {
        self.result.try_recv().ok()
    }

    /// If the job in `slot` has ended, removes it and returns its result.
    pub fn take_finished(slot: &mut Option<Self>) -> Option<T> {
        let result = slot.as_mut()?.try_result()?;
        *slot = None;
        Some(result)
    }

    pub async fn wait(self) -> Option<T> {
        self.result.await.ok()
    }
}

/// When to try again. The pause doubles with each failure.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
    due: Option<Instant>,
}

impl Backoff {
    /// Counts a failure. The pause starts at `first`, and is cut by up to a quarter so that retries spread out.
    pub fn fail(&mut self, first: Duration, longest: Duration) {
        let pause = exponential_backoff(first, self.failures).min(longest);
        self.failures += 1;
        self.due = Some(Instant::now() + pause.mul_f64(0.75 + fastrand::f64() / 4.0));
    }

    pub fn is_waiting(&self) -> bool {
        self.due.is_some_and(|due| Instant::now() < due)
    }

    /// Returns true once for each failure, when its pause is over.
    pub fn take_due(&mut self) -> bool {
        self.due.take_if(|due| *due <= Instant::now()).is_some()
    }
}
