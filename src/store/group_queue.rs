//! A queue that gathers concurrent requests into groups, and serves each group at once.
//!
//! A group takes whatever queued during the one before, and starts at once, so that the database works on it while the
//! calls of the last group go on. If nothing has queued, it takes the calls that are just about to join.
//!
//! Where every member says how many calls are in progress, the group instead waits up to a millisecond for half of
//! them. A member that holds something which other calls may be waiting for does not say so, and is never kept waiting.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::yield_now,
    time::{Instant, timeout, timeout_at},
};

use super::{Error, Result, Store, StoreInner};

const MAX_QUEUED: usize = 8192;
const MAX_GROUP_SIZE: usize = 128;
const MAX_GATHER_TIME: Duration = Duration::from_millis(1);
/// How long a running group holds back the next one, where two may run at once.
const OVERTAKE_AFTER: Duration = Duration::from_millis(100);

pub struct GroupQueue<Item, Answer>(mpsc::Sender<GroupMember<Item, Answer>>);

struct GroupMember<Item, Answer> {
    item: Item,
    /// How many calls the replica had in progress when this member joined, if the group should wait for them.
    in_progress: Option<usize>,
    answer: oneshot::Sender<Result<Answer>>,
}

impl<Item: Send + 'static, Answer: Clone + Send + 'static> GroupQueue<Item, Answer> {
    /// Every member of a group gets the answer that `serve` gives for it. No more than `at_once` groups run, so on a
    /// slow disk they grow larger instead of piling up.
    pub fn start<F>(store: &Weak<StoreInner>, at_once: usize, serve: fn(Store, Vec<Item>) -> F) -> Self
    where
        F: Future<Output = Result<Answer>> + Send + 'static,
    {
        let ((sender, mut queue), store) = (mpsc::channel::<GroupMember<Item, Answer>>(MAX_QUEUED), store.clone());
        tokio::spawn(async move {
            let (mut group, running) = (Vec::new(), Arc::new(Semaphore::new(at_once)));
            let mut has_queued = false;
            while let Ok(permit) = running.clone().acquire_owned().await
                && queue.recv_many(&mut group, MAX_GROUP_SIZE).await > 0
                && let Some(store) = store.upgrade()
            {
                gather(&mut queue, &mut group, has_queued).await;
                let (items, answers): (_, Vec<_>) = group.drain(..).map(|it| (it.item, it.answer)).unzip();
                let mut served = Box::pin(async move {
                    let outcome = serve(Store(store), items).await;
                    answers.into_iter().for_each(|answer| _ = answer.send(outcome.clone()));
                    drop(permit);
                });
                if timeout(OVERTAKE_AFTER, &mut served).await.is_err() {
                    tokio::spawn(served);
                }
                has_queued = !queue.is_empty();
            }
        });
        Self(sender)
    }

    pub fn is_empty(&self) -> bool {
        self.0.capacity() == MAX_QUEUED
    }

    /// Adds the item to the next group, and waits for its answer. It fails at once if the queue is full.
    pub async fn join(&self, item: Item, in_progress: Option<usize>) -> Result<Answer> {
        let (answer, answered) = oneshot::channel();
        let full = || Error::new("too many calls are waiting for the database");
        self.0.try_send(GroupMember { item, in_progress, answer }).map_err(|_| full())?;
        answered.await.map_err(|_| full())?
    }
}

/// Adds the members that are about to arrive to a group that has at least one. `has_queued` says that it was waiting
/// already when the group before it ended.
async fn gather<Item, Answer>(
    queue: &mut mpsc::Receiver<GroupMember<Item, Answer>>,
    group: &mut Vec<GroupMember<Item, Answer>>,
    has_queued: bool,
) {
    let until = Instant::now() + MAX_GATHER_TIME;
    while let room @ 1.. = MAX_GROUP_SIZE - group.len() {
        let is_complete = match group.iter().map(|member| member.in_progress).min().flatten() {
            Some(in_progress) => group.len() >= in_progress / 2,
            None if has_queued => true,
            None => {
                // The first member wakes this task ahead of other calls that are ready to run, so they get a turn to
                // join.
                yield_now().await;
                queue.is_empty()
            }
        };
        if is_complete || !matches!(timeout_at(until, queue.recv_many(group, room)).await, Ok(1..)) {
            return;
        }
    }
}
