//! Lets calls that need the same kind of statement share one.
//!
//! Each group takes whatever queued during the one before, and the calls that are just about to join. Where it is told
//! how many are in progress, it waits a millisecond at most for half of them: the others then run while it commits.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::yield_now,
    time::{Instant, timeout, timeout_at},
};

use super::{Error, Result, Shared, Store};

const QUEUED: usize = 8192;
const GROUP: usize = 128;
const GATHER: Duration = Duration::from_millis(1);
/// How long a group holds back the next, if two may run at once.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Queue<Item, Answer>(mpsc::Sender<Member<Item, Answer>>);

struct Member<Item, Answer> {
    item: Item,
    in_progress: Option<usize>,
    answer: oneshot::Sender<Result<Answer>>,
}

impl<Item: Send + 'static, Answer: Clone + Send + 'static> Queue<Item, Answer> {
    /// Every member of a group gets the answer that `serve` gives for it. No more than `at_once` groups run, so on a
    /// slow disk they grow larger instead of piling up.
    pub fn start<F>(store: &Weak<Shared>, at_once: usize, serve: fn(Store, Vec<Item>) -> F) -> Self
    where
        F: Future<Output = Result<Answer>> + Send + 'static,
    {
        let ((sender, mut queue), store) = (mpsc::channel::<Member<Item, Answer>>(QUEUED), store.clone());
        tokio::spawn(async move {
            let (mut group, running) = (Vec::new(), Arc::new(Semaphore::new(at_once)));
            while let Ok(permit) = running.clone().acquire_owned().await
                && queue.recv_many(&mut group, GROUP).await > 0
                && let Some(store) = store.upgrade()
            {
                gather(&mut queue, &mut group).await;
                let (items, answers): (_, Vec<_>) = group.drain(..).map(|it| (it.item, it.answer)).unzip();
                let mut served = Box::pin(async move {
                    let outcome = serve(Store(store), items).await;
                    answers.into_iter().for_each(|answer| _ = answer.send(outcome.clone()));
                    drop(permit);
                });
                if timeout(PATIENCE, &mut served).await.is_err() {
                    tokio::spawn(served);
                }
            }
        });
        Self(sender)
    }

    pub async fn join(&self, item: Item, in_progress: Option<usize>) -> Result<Answer> {
        let (answer, answered) = oneshot::channel();
        let full = || Error::new("too many calls are waiting for the database");
        self.0.try_send(Member { item, in_progress, answer }).map_err(|_| full())?;
        answered.await.map_err(|_| full())?
    }
}

async fn gather<Item, Answer>(queue: &mut mpsc::Receiver<Member<Item, Answer>>, group: &mut Vec<Member<Item, Answer>>) {
    let until = Instant::now() + GATHER;
    while let room @ 1.. = GROUP - group.len() {
        let is_complete = match group[0].in_progress {
            Some(in_progress) => group.len() >= in_progress / 2,
            None => {
                // The first member wakes this task ahead of the calls that are ready to run.
                yield_now().await;
                queue.is_empty()
            }
        };
        if is_complete || !matches!(timeout_at(until, queue.recv_many(group, room)).await, Ok(1..)) {
            return;
        }
    }
}
