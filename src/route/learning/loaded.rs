//! Keeps this replica's copy of the learned examples up to date with the database, and gives them their embeddings.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout},
};

use crate::{
    route::{SkillIndex, cached_embedder::CachedEmbedder, learned::LearnedIndex},
    store::{
        self, Store,
        erasure::EndUser,
        learning::{ExampleStamp, StoredExample},
    },
    task::blocking,
};

/// A replica holds at most this many examples, of about a kilobyte each. The projects have equal shares of them.
const MAX_EXAMPLES: usize = 50_000;
const EXAMPLES_PER_READ: usize = 500;
const EMBEDDINGS_PER_COMMIT: usize = 50;
/// Embedding stops after this long in one refresh, so that a backlog does not hold up newer changes.
const EMBEDDING_TIME: Duration = Duration::from_secs(5);
/// An example that the model has failed on is left alone for this long, so that it cannot block the others.
const RETRY_EMBEDDING_AFTER: Duration = Duration::from_mins(5);

type Examples = BTreeMap<String, Arc<StoredExample>>;

pub struct LoadedExamples {
    store: Store,
    /// It is `None` until the database has been asked once.
    projects: watch::Sender<Option<HashMap<String, Arc<Project>>>>,
    /// When each example that could not be embedded may be tried again. Its lock admits one refresh at a time.
    retry_at: Mutex<HashMap<String, Instant>>,
}

struct Project {
    stamp: ExampleStamp,
    /// By id.
    examples: Examples,
    prepared: Mutex<Option<Prepared>>,
}

/// A project's examples, prepared for ranking the skills of one index.
struct Prepared {
    /// The reference is weak, so that an idle project does not keep old revisions alive.
    index: Weak<SkillIndex>,
    had_embeddings: bool,
    learned: Arc<LearnedIndex>,
}

impl LoadedExamples {
    pub fn new(store: Store) -> Self {
        Self { store, projects: watch::Sender::new(None), retry_at: Mutex::default() }
    }

    /// What a project has learned about the skills of an index. Just after the start, it waits up to `max_wait` for
    /// the examples.
    pub async fn of(&self, project: &str, index: &Arc<SkillIndex>, max_wait: Duration) -> Option<Arc<LearnedIndex>> {
        _ = timeout(max_wait, self.projects.subscribe().wait_for(Option::is_some)).await;
        Some(self.project(project)?.prepare(index).await)
    }

    fn project(&self, name: &str) -> Option<Arc<Project>> {
        self.projects.borrow().as_ref()?.get(name).cloned()
    }

    /// Drops a user's examples at once. An erasure deletes them from the database a moment later.
    pub fn forget_user(&self, user: &EndUser) {
        let is_users = |example: &Arc<StoredExample>| example.on_behalf_of.as_ref() == Some(&user.on_behalf_of);
        self.projects.send_modify(|projects| {
            let project = projects.as_mut().and_then(|projects| projects.get_mut(&user.project));
            if let Some(project) = project.filter(|project| project.examples.values().any(is_users)) {
                let mut examples = project.examples.clone();
                examples.retain(|_, example| !is_users(example));
                *project = Arc::new(Project { stamp: project.stamp.clone(), examples, prepared: Mutex::default() });
            }
        });
    }

    /// Reads what has changed, and prepares it for the live index before any request can see it. `embedder` is the
    /// model, if it works. Returns how long the embedding took.
    pub async fn refresh<F: Future<Output = Arc<SkillIndex>>>(
        &self,
        embedder: Option<&CachedEmbedder>,
        live_index: impl Fn() -> F,
    ) -> store::Result<Duration> {
        let mut retry_at = self.retry_at.lock().await;
        retry_at.retain(|_, at| *at > Instant::now());
        let mut embedding_time = Duration::ZERO;
        let refreshed = async {
            let stamps = self.store.example_stamps().await?;
            for stamp in &stamps {
                let known = self.project(&stamp.project);
                let lacks_embedding =
                    |it: &StoredExample| embedder.is_some() && it.embedding.is_none() && !retry_at.contains_key(&it.id);
                let is_current = |it: &&Arc<Project>| it.stamp == *stamp;
                if known.iter().filter(is_current).any(|it| !it.examples.values().any(|it| lacks_embedding(it))) {
                    continue;
                }
                let (mut examples, mut unread) = (Examples::new(), Vec::new());
                for id in self.store.example_ids(&stamp.project, MAX_EXAMPLES.div_ceil(stamps.len())).await? {
                    match known.as_ref().and_then(|it| it.examples.get(&id)).filter(|it| !lacks_embedding(it)) {
                        Some(example) => _ = examples.insert(id, example.clone()),
                        None => unread.push(id),
                    }
                }
                for ids in unread.chunks(EXAMPLES_PER_READ) {
                    let mut read = self.store.stored_examples(ids, embedder.map(|it| &*it.model_hash)).await?;
                    if let Some(embedder) = embedder {
                        self.embed(embedder, &mut read, &mut retry_at, &mut embedding_time).await?;
                    }
                    examples.extend(read.into_iter().map(|it| (it.id.clone(), Arc::new(it))));
                }
                let project = Project { stamp: stamp.clone(), examples, prepared: Mutex::default() };
                project.prepare(&live_index().await).await;
                self.projects
                    .send_modify(|all| _ = all.get_or_insert_default().insert(stamp.project.clone(), project.into()));
            }
            let has_examples = |name: &String| stamps.iter().any(|stamp| stamp.project == *name);
            self.projects.send_modify(|all| all.get_or_insert_default().retain(|name, _| has_examples(name)));
            Ok(())
        };
        let refreshed: store::Result<()> = refreshed.await;
        // While the database is down, requests must not keep waiting for the first examples.
        self.projects.send_modify(|all| _ = all.get_or_insert_default());
        refreshed.map(|()| embedding_time)
    }

    /// Embeds the examples that have no embedding, until `spent` reaches [`EMBEDDING_TIME`]. It takes one at a time,
    /// because a request may have to wait behind it.
    async fn embed(
        &self,
        embedder: &CachedEmbedder,
        examples: &mut [StoredExample],
        retry_at: &mut HashMap<String, Instant>,
        spent: &mut Duration,
    ) -> store::Result<()> {
        let mut embedded = Vec::new();
        for example in examples.iter_mut().filter(|it| it.embedding.is_none()) {
            let (started, time_left) = (Instant::now(), EMBEDDING_TIME.saturating_sub(*spent));
            if time_left.is_zero() {
                break;
            }
            match timeout(EMBEDDING_TIME, embedder.embed_example(&example.query)).await {
                Ok(Ok(vector)) => {
                    example.embedding = Some(vector.to_bytes());
                    embedded.push(example.clone());
                    *spent += started.elapsed();
                }
                Ok(Err(_)) | Err(_) => {
                    // The cause is not logged, because an endpoint's error may quote the user's words.
                    tracing::warn!(id = example.id, "cannot embed a learned example; it counts by its words for now");
                    retry_at.insert(example.id.clone(), Instant::now() + RETRY_EMBEDDING_AFTER);
                    *spent += time_left;
                }
            }
        }
        for examples in embedded.chunks(EMBEDDINGS_PER_COMMIT) {
            self.store.save_embeddings(&embedder.model_hash, examples).await?;
        }
        Ok(())
    }
}

impl Project {
    /// Prepares the examples anew only if the index has changed, or has got its embeddings since.
    async fn prepare(&self, index: &Arc<SkillIndex>) -> Arc<LearnedIndex> {
        let mut prepared = self.prepared.lock().await;
        let has_embeddings = index.embeddings.initialized();
        let is_current =
            |it: &&Prepared| it.index.as_ptr() == Arc::as_ptr(index) && it.had_embeddings == has_embeddings;
        if let Some(current) = prepared.as_ref().filter(is_current) {
            return current.learned.clone();
        }
        let (skills, examples) = (index.clone(), Vec::from_iter(self.examples.values().cloned()));
        let learn = move || LearnedIndex::new(&skills.skills, skills.embeddings.get().map(Vec::as_slice), &examples);
        let learned = Arc::new(blocking(learn).await);
        *prepared =
            Some(Prepared { index: Arc::downgrade(index), had_embeddings: has_embeddings, learned: learned.clone() });
        learned
    }
}
