//! One project's examples on this replica, and their form for ranking the skills of the live index.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
};

use tokio::{sync::SetOnce, task::spawn_blocking, time::Instant};

use crate::{
    route::{SkillIndex, learned::LearnedIndex},
    store::learning::{ExampleStamp, StoredExample},
};

/// By id, which gives them the same order on every replica.
pub type Examples = BTreeMap<String, Arc<StoredExample>>;

pub struct Project {
    pub stamp: ExampleStamp,
    /// The share of memory within which the examples were loaded.
    pub max_bytes: usize,
    pub examples: Examples,
    preparation: Mutex<Option<Arc<Preparation>>>,
}

pub struct Preparation {
    /// The reference is weak, so that it keeps no old revision alive.
    index: Weak<SkillIndex>,
    had_embeddings: bool,
    pub started: Instant,
    pub learned: SetOnce<Arc<LearnedIndex>>,
}

impl Project {
    pub fn new(stamp: ExampleStamp, max_bytes: usize, examples: Examples) -> Arc<Self> {
        Arc::new(Self { stamp, max_bytes, examples, preparation: Mutex::default() })
    }

    /// Starts preparing the examples for an index, unless that has been started since the index got its embeddings.
    pub fn prepare(&self, index: &Arc<SkillIndex>) -> Arc<Preparation> {
        let mut current = self.preparation.lock().expect("it is never poisoned");
        let had_embeddings = index.embeddings.initialized();
        current.take_if(|it| it.index.as_ptr() != Arc::as_ptr(index) || it.had_embeddings != had_embeddings);
        let start = || {
            let (started, learned) = (Instant::now(), SetOnce::new());
            let preparation = Arc::new(Preparation { index: Arc::downgrade(index), had_embeddings, started, learned });
            let (index, examples) = (index.clone(), Vec::from_iter(self.examples.values().cloned()));
            let result = preparation.clone();
            spawn_blocking(move || {
                let learned = LearnedIndex::new(&index.skills, index.embeddings.get().map(Vec::as_slice), &examples);
                _ = result.learned.set(learned.into());
            });
            preparation
        };
        current.get_or_insert_with(start).clone()
    }
}
