//! Helpers for async tasks: running blocking, long or shared work, and pausing between retries.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, Weak},
    time::Duration,
};

use tokio::sync::{OnceCell, Semaphore};

/// The pause before another try, which is `first` doubled `doublings` times.
pub fn exponential_backoff(first: Duration, doublings: u32) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(doublings))
}

/// The pause between two searches for the files that nothing has used for `keep_unused`.
pub fn cleanup_interval(keep_unused: Duration) -> Duration {
    (keep_unused / 4).clamp(Duration::from_millis(250), Duration::from_mins(1))
}

/// How many cores the gateway may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Runs blocking work off the runtime's threads, and passes its panic on.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The work was cancelled, which means that the runtime is shutting down and will drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Work on more bytes than this takes long enough to delay the other calls of its thread.
pub const LARGE_WORK_BYTES: usize = 32 * 1024;

/// Runs work whose time grows with `bytes`. If that is large, the other tasks of this thread move to another first.
///
/// Do not call this for each piece of a stream; use `blocking` there. On a busy machine each call can start a thread,
/// and each thread keeps memory of its own.
pub fn off_async_threads<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LARGE_WORK_BYTES { tokio::task::block_in_place(work) } else { work() }
}

/// Work on more bytes than this can take a second or longer.
const LONG_WORK_BYTES: usize = 512 * 1024;

/// The same as `off_async_threads`, but large work first waits for its turn. Only two long jobs run for each core, so
/// that the async threads keep their share of the cores however many are asked for. Shorter jobs have as many turns of
/// their own, so that they do not wait behind the long ones.
pub async fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    static TURNS: LazyLock<[Semaphore; 2]> = LazyLock::new(|| std::array::from_fn(|_| Semaphore::new(2 * cores())));
    let turns = (bytes > LARGE_WORK_BYTES).then(|| &TURNS[usize::from(bytes > LONG_WORK_BYTES)]);
    let _turn = if let Some(turns) = turns { Some(Box::pin(turns.acquire()).await) } else { None };
    off_async_threads(bytes, work)
}

/// Lets the tasks that ask for the same work at the same time do it once. Nothing is kept after the last has its result.
pub struct SharedWork<T>(Mutex<HashMap<String, Weak<OnceCell<T>>>>);

impl<T> Default for SharedWork<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> SharedWork<T> {
    /// If the task that is doing the work is cancelled, one of those that wait does it instead.
    pub async fn run(&self, key: String, work: impl Future<Output = T>) -> T {
        let cell = {
            let mut cells = self.0.lock().unwrap();
            cells.retain(|_, cell| cell.strong_count() > 0);
            let cell = cells.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            cells.insert(key, Arc::downgrade(&cell));
            cell
        };
        cell.get_or_init(|| work).await.clone()
    }
}
