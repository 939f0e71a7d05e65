//! Background work whose result the loader picks up without waiting for it, and the pause before another try.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{disk::FreeSpace, task::exponential_backoff};

/// The pause between room being freed and the next try. It lets a deletion finish and the database come back.
const PAUSE_AFTER_FREED_SPACE: Duration = Duration::from_secs(1);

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
pub struct RetryTimer {
    failures: u32,
    due: Option<Instant>,
    /// The room on the state directory's disk just after the last failure.
    space_at_failure: Option<FreeSpace>,
    /// How many pauses have been cut short because room was freed.
    early_tries: u32,
}

impl RetryTimer {
    /// Counts a failure. The pause starts at `first`, and is cut by up to a quarter so that retries spread out.
    pub fn fail(&mut self, first: Duration, longest: Duration) {
        let pause = exponential_backoff(first, self.failures).min(longest);
        self.failures += 1;
        self.space_at_failure = None;
        self.due = Some(Instant::now() + pause.mul_f64(0.75 + fastrand::f64() / 4.0));
    }

    /// Counts a failure whose cause is likely to pass by itself, as an outage does.
    pub fn fail_transiently(&mut self) {
        self.fail(Duration::from_secs(1), Duration::from_mins(5));
    }

    /// Cuts the pause short once the disk has much more room than it had after the failure. A full disk makes work
    /// fail with errors of every kind, so the error is not asked. `measure` is called only during a pause.
    pub fn watch_free_space(&mut self, measure: impl FnOnce() -> FreeSpace) {
        let Some(due) = self.due.filter(|_| self.is_waiting()) else { return };
        let space = measure();
        if space.is_much_more_than(*self.space_at_failure.get_or_insert(space)) {
            // This pause doubles too, in case the room that comes back is only what the failed work itself had taken.
            let pause = exponential_backoff(PAUSE_AFTER_FREED_SPACE, self.early_tries);
            if pause < due.duration_since(Instant::now()) {
                self.due = Some(Instant::now() + pause);
                self.early_tries += 1;
            }
            self.space_at_failure = Some(space);
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.due.is_some_and(|due| Instant::now() < due)
    }

    /// Returns true once for each failure, when its pause is over.
    pub fn take_due(&mut self) -> bool {
        self.due.take_if(|due| *due <= Instant::now()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_pause_ends_soon_after_much_room_is_freed_and_not_after_a_little() {
        let (mut backoff, hour) = (RetryTimer::default(), Duration::from_hours(1));
        backoff.fail(hour, hour);
        for (megabytes, is_due) in [(50, false), (60, false), (0, false), (50, false), (500, true)] {
            backoff.watch_free_space(|| FreeSpace { bytes: megabytes << 20, files: u64::MAX });
            tokio::time::advance(PAUSE_AFTER_FREED_SPACE).await;
            assert_eq!(backoff.take_due(), is_due, "with {megabytes} MB free");
        }
    }
}
