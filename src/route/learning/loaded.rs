//! Keeps this replica's copy of the learned examples up to date with the database.

use std::{collections::HashMap, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use tokio::{
    sync::SetOnce,
    time::{Instant, timeout, timeout_at},
};

use super::{
    embedding::EmbeddingRound,
    project::{Examples, Project},
};
use crate::{
    route::{SkillIndex, learned::LearnedIndex},
    store::{self, Store, erasure::EndUser, learning::StoredExample},
};

/// A replica's memory for examples. The projects have equal shares of it.
const MAX_BYTES: usize = 64 << 20;
/// An estimate of what an example takes beside its text. It counts for an embedding that is yet to come, too.
const OVERHEAD_BYTES: usize = 1024;
/// A text takes about this many times its size, with the index of its words.
const BYTES_PER_TEXT_BYTE: usize = 4;
const EXAMPLES_PER_READ: usize = 500;
/// Requests wait for the first examples, and for their preparation after an edit, until this long after that began.
/// Later ones are routed by the manifests alone until it is done.
const PATIENCE: Duration = Duration::from_millis(250);
/// Only a preparation that has panicked takes this long. It must not stop the refreshes for good.
const MAX_PREPARATION_TIME: Duration = Duration::from_mins(5);

pub struct LoadedExamples {
    store: Store,
    projects: ArcSwap<HashMap<String, Arc<Project>>>,
    started: Instant,
    first_refresh: SetOnce<()>,
}

impl LoadedExamples {
    pub fn new(store: Store) -> Self {
        Self { store, projects: ArcSwap::default(), started: Instant::now(), first_refresh: SetOnce::new() }
    }

    /// What a project has learned about the skills of an index, if that is ready in time.
    pub async fn of(&self, project: &str, index: &Arc<SkillIndex>) -> Option<Arc<LearnedIndex>> {
        _ = timeout_at(self.started + PATIENCE, self.first_refresh.wait()).await;
        let preparation = self.project(project)?.prepare(index);
        timeout_at(preparation.started + PATIENCE, preparation.learned.wait()).await.ok().cloned()
    }

    fn project(&self, name: &str) -> Option<Arc<Project>> {
        self.projects.load().get(name).cloned()
    }

    fn change(&self, change: impl Fn(&mut HashMap<String, Arc<Project>>)) {
        self.projects.rcu(|projects| {
            let mut projects = HashMap::clone(projects);
            change(&mut projects);
            projects
        });
    }

    /// Drops a user's examples at once. An erasure deletes them from the database a moment later.
    pub fn forget_user(&self, user: &EndUser) {
        let is_users = |example: &Arc<StoredExample>| example.on_behalf_of.as_ref() == Some(&user.on_behalf_of);
        self.change(|projects| {
            if let Some(project) = projects.get_mut(&user.project).filter(|it| it.examples.values().any(is_users)) {
                let mut examples = project.examples.clone();
                examples.retain(|_, example| !is_users(example));
                *project = Project::new(project.stamp.clone(), project.max_bytes, examples);
            }
        });
    }

    /// Reads what has changed, and prepares it for the live index before any request can see it.
    pub async fn refresh<F: Future<Output = Arc<SkillIndex>>>(
        &self,
        mut embedding: Option<&mut EmbeddingRound<'_>>,
        live_index: impl Fn() -> F,
    ) -> store::Result<()> {
        let stamps = self.store.example_stamps().await?;
        self.change(|projects| projects.retain(|name, _| stamps.iter().any(|stamp| stamp.project == *name)));
        let max_bytes = MAX_BYTES / stamps.len().max(1);
        for stamp in stamps {
            let (name, known) = (stamp.project.clone(), self.project(&stamp.project));
            let is_current = |project: &&Arc<Project>| {
                let can_embed = |it: &Arc<StoredExample>| embedding.as_ref().is_some_and(|round| round.would_embed(it));
                project.stamp == stamp && project.max_bytes == max_bytes && !project.examples.values().any(can_embed)
            };
            let current = known.as_ref().filter(is_current).cloned();
            let project = match &current {
                Some(project) => project.clone(),
                None => {
                    let examples = self.load(&name, known.as_deref(), max_bytes, embedding.as_deref_mut()).await?;
                    Project::new(stamp, max_bytes, examples)
                }
            };
            _ = timeout(MAX_PREPARATION_TIME, project.prepare(&live_index().await).learned.wait()).await;
            if current.is_none() {
                self.change(|projects| _ = projects.insert(name.clone(), project.clone()));
            }
        }
        _ = self.first_refresh.set(());
        Ok(())
    }

    /// Reads as many of a project's examples as fit in `max_bytes`, except for those that are `known` already.
    async fn load(
        &self,
        project: &str,
        known: Option<&Project>,
        max_bytes: usize,
        mut embedding: Option<&mut EmbeddingRound<'_>>,
    ) -> store::Result<Examples> {
        // An example never changes, except that another replica may have stored its embedding meanwhile.
        let has_model = embedding.is_some();
        let reusable = |id: &String| known?.examples.get(id).filter(|it| it.embedding.is_some() || !has_model).cloned();
        let (mut examples, mut bytes) = (Examples::new(), 0);
        for ids in self.store.example_ids(project, max_bytes / OVERHEAD_BYTES).await?.chunks(EXAMPLES_PER_READ) {
            let unknown = Vec::from_iter(ids.iter().filter(|id| reusable(id).is_none()).cloned());
            let mut read = self.store.stored_examples(&unknown, embedding.as_ref().map(|round| &*round.model)).await?;
            if let Some(round) = &mut embedding {
                round.embed(&mut read).await?;
            }
            let mut read = Examples::from_iter(read.into_iter().map(|it| (it.id.clone(), Arc::new(it))));
            for example in ids.iter().filter_map(|id| reusable(id).or_else(|| read.remove(id))) {
                let embedding_bytes = example.embedding.as_ref().map_or(0, Vec::len);
                bytes += OVERHEAD_BYTES.max(embedding_bytes) + BYTES_PER_TEXT_BYTE * example.query.len();
                if bytes > max_bytes {
                    return Ok(examples);
                }
                examples.insert(example.id.clone(), example);
            }
        }
        Ok(examples)
    }
}
