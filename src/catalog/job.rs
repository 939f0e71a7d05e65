//! Work in the background whose result the loader picks up without ever waiting for it.

use std::{
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::sync::{Notify, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::task::doubled;

/// Dropping it cancels the work.
pub struct Job<T> {
    result: oneshot::Receiver<T>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + 'static> Job<T> {
    /// Notifies `wake` when it ends. A panic gives `on_panic`, and so harms only the skill that caused it.
    pub fn spawn(wake: &Arc<Notify>, on_panic: T, work: impl Future<Output = T> + Send + 'static) -> Self {
        let (sender, result) = oneshot::channel();
        let wake = wake.clone();
        // Boxed, so that the task is small once its work is done.
        let work = AssertUnwindSafe(Box::pin(work)).catch_unwind();
        let task = tokio::spawn(async move {
            _ = sender.send(work.await.unwrap_or(on_panic));
            wake.notify_one();
        });
        Self { result, _task: AbortOnDropHandle::new(task) }
    }

    /// Takes the result out of a slot whose job has ended.
    pub fn finished(slot: &mut Option<Self>) -> Option<T> {
        let result = slot.as_mut()?.result.try_recv().ok()?;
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
    pub fn fail(&mut self, first: Duration, longest: Duration) {
        let pause = doubled(first, self.failures).min(longest);
        self.failures += 1;
        self.due = Some(Instant::now() + pause.mul_f64(0.75 + fastrand::f64() / 4.0));
    }

    pub fn is_waiting(&self) -> bool {
        self.due.is_some_and(|due| Instant::now() < due)
    }

    /// True once for each failure, when its pause is over.
    pub fn take_due(&mut self) -> bool {
        self.due.take_if(|due| *due <= Instant::now()).is_some()
    }
}
