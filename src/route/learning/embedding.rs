//! Gives examples the embeddings that they lack, a little in each refresh.

use std::{collections::HashMap, time::Duration};

use tokio::time::{Instant, timeout};

use crate::{
    route::cached_embedder::CachedEmbedder,
    store::{self, Store, learning::StoredExample},
};

const EMBEDDINGS_PER_COMMIT: usize = 50;
/// A round stops after this long, so that a backlog does not hold up newer changes.
const ROUND_TIME: Duration = Duration::from_secs(5);
/// After a failure the model is left alone for a while. The example is left alone for longer, so that one which the
/// model always refuses cannot block the others.
const MODEL_PAUSE: Duration = Duration::from_secs(15);
const EXAMPLE_PAUSE: Duration = Duration::from_mins(5);

/// When each example on which the model has failed did so, by its id.
#[derive(Default)]
pub struct EmbeddingFailures(HashMap<String, Instant>);

pub struct EmbeddingRound<'a> {
    embedder: &'a CachedEmbedder,
    /// What the database knows the model by. It has the vectors' length, which can change behind an endpoint.
    pub model: String,
    store: &'a Store,
    failures: &'a mut EmbeddingFailures,
    is_paused: bool,
    pub spent: Duration,
}

impl<'a> EmbeddingRound<'a> {
    pub fn new(
        embedder: &'a CachedEmbedder,
        length: usize,
        store: &'a Store,
        failures: &'a mut EmbeddingFailures,
    ) -> Self {
        failures.0.retain(|_, at| at.elapsed() < EXAMPLE_PAUSE);
        let is_paused = failures.0.values().any(|at| at.elapsed() < MODEL_PAUSE);
        let model = format!("{} {length}", embedder.model_hash);
        Self { embedder, model, store, failures, is_paused, spent: Duration::ZERO }
    }

    /// Whether this round would still embed the example.
    pub fn would_embed(&self, example: &StoredExample) -> bool {
        example.embedding.is_none()
            && !self.is_paused
            && self.spent < ROUND_TIME
            && !self.failures.0.contains_key(&example.id)
    }

    /// Embeds one example at a time, because a request may have to wait behind it.
    pub async fn embed(&mut self, examples: &mut [StoredExample]) -> store::Result<()> {
        let mut embedded = Vec::new();
        for example in examples {
            if !self.would_embed(example) {
                continue;
            }
            let started = Instant::now();
            if let Ok(Ok(vector)) = timeout(ROUND_TIME, self.embedder.embed_example(&example.query)).await {
                example.embedding = Some(vector.to_bytes());
                embedded.push(example.clone());
            } else {
                // The cause is not logged, because an endpoint's error may quote the user's words.
                tracing::warn!(id = example.id, "cannot embed a learned example; it counts by its words for now");
                self.failures.0.insert(example.id.clone(), Instant::now());
                self.is_paused = true;
            }
            self.spent += started.elapsed();
        }
        for examples in embedded.chunks(EMBEDDINGS_PER_COMMIT) {
            self.store.save_embeddings(&self.model, examples).await?;
        }
        Ok(())
    }
}
