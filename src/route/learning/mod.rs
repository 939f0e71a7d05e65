//! Learns from traffic. A routed request that a call confirms becomes an example of that call's skill.
//!
//! `confirmation` says which calls confirm a request, and `review` writes the examples to the database. Each replica
//! follows them there with `loaded`, which keeps a `project` for each, and has `embedding` fill in their vectors. How they
//! change a ranking is in the router's `learned`.

mod confirmation;
mod embedding;
mod loaded;
mod project;
mod review;

use std::{collections::HashSet, sync::Arc, time::Duration};

use embedding::{EmbeddingFailures, EmbeddingRound};
use loaded::LoadedExamples;
use review::Reviewer;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{Router, Status};
use crate::store::{self, Store};

const REFRESH_EVERY: Duration = Duration::from_secs(2);
/// After a refresh that was much work, the pause is this many times as long as it took, up to the maximum.
const PAUSE_PER_WORK: u32 = 10;
const MAX_PAUSE: Duration = Duration::from_secs(20);

pub struct Learner {
    reviewer: Reviewer,
    pub(super) examples: LoadedExamples,
    refresh_requested: Notify,
}

impl Learner {
    pub fn new(store: &Store) -> Self {
        let (reviewer, examples) = (Reviewer::new(store.clone()), LoadedExamples::new(store.clone()));
        Self { reviewer, examples, refresh_requested: Notify::new() }
    }

    /// Has a call that has been recorded reviewed soon. It does not wait.
    pub fn note_call(&self, id: &str) {
        self.reviewer.note_call(id);
    }

    /// Reviews a call at once, so that the example which feedback takes back is gone when that is answered.
    pub async fn review_call(&self, id: &str) -> store::Result<()> {
        self.reviewer.review(&[id.into()], &mut HashSet::new()).await
    }

    /// Has this replica read the examples now, and not at its next turn.
    pub fn request_refresh(&self) {
        self.refresh_requested.notify_one();
    }
}

impl Router {
    /// Reviews calls and follows the examples until the future is dropped. It ends at once without `routing.learn`.
    pub async fn keep_learning(self: Arc<Self>) {
        let Some(learner) = &self.learner else { return };
        let follow_examples = async {
            let mut failures = EmbeddingFailures::default();
            loop {
                let started = Instant::now();
                let mut embedding = self.embedding_round(&mut failures).await;
                // The store logs a failure, and the next refresh makes up for it.
                _ = learner.examples.refresh(embedding.as_mut(), || async { self.live_index().await.1 }).await;
                let work_time = started.elapsed().saturating_sub(embedding.map_or(Duration::ZERO, |it| it.spent));
                let pause = (PAUSE_PER_WORK * work_time).clamp(REFRESH_EVERY, MAX_PAUSE);
                _ = timeout(pause, learner.refresh_requested.notified()).await;
            }
        };
        tokio::join!(learner.reviewer.run(), follow_examples);
    }

    /// There is none while the model does not work.
    async fn embedding_round<'a>(&'a self, failures: &'a mut EmbeddingFailures) -> Option<EmbeddingRound<'a>> {
        let embedder = self.embedder.get().filter(|_| self.state.borrow().status == Status::Ready)?;
        let length = self.live_index().await.1.embeddings.get()?.first()?.centroid.sentence.len();
        Some(EmbeddingRound::new(embedder, length, &self.store, failures))
    }
}
