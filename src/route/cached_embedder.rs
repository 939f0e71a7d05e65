//! Embeds skills and queries, and caches the results: those of skills on disk, and those of queries in memory.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

use super::{
    MAX_QUERY_CHARS, SkillIndex,
    semantic::{SkillEmbedding, SkillTexts},
};
use crate::{
    config::Routing,
    embed::{
        Embedder, OnProgress, Progress, Vector,
        cache::{self, VectorCache},
    },
    task::blocking,
    text::clip,
};

const CACHED_QUERIES: u64 = 2048;

pub struct CachedEmbedder {
    /// Tells the vectors of this model's queries from any other's, in the database. An endpoint's URL may be a secret.
    pub model_hash: String,
    embedder: Embedder,
    cache: VectorCache,
    queries: moka::sync::Cache<String, Arc<Vector>>,
    query_prefix: String,
    skill_prefix: String,
}

impl CachedEmbedder {
    pub async fn open(settings: &Routing, progress: OnProgress<'_>) -> Result<Self> {
        let embedder = Embedder::open(settings, progress).await?;
        Ok(Self {
            model_hash: hex::encode(cache::text_hash(&format!("{} {}", embedder.identity(), settings.query_prefix))),
            cache: VectorCache::new(settings.cache_dir(), embedder.identity()),
            embedder,
            queries: moka::sync::Cache::new(CACHED_QUERIES),
            query_prefix: settings.query_prefix.clone(),
            skill_prefix: settings.skill_prefix.clone(),
        })
    }

    pub async fn embed_query(&self, query: &str) -> Result<Arc<Vector>> {
        let text = self.text_of(query);
        if let Some(cached) = self.queries.get(&text) {
            return Ok(cached);
        }
        let vector = self.embed_one(text.clone()).await?;
        self.queries.insert(text, vector.clone());
        Ok(vector)
    }

    /// Embeds a past query, which was usually embedded a moment ago. It takes no other query's place in the cache.
    pub async fn embed_example(&self, query: &str) -> Result<Arc<Vector>> {
        let text = self.text_of(query);
        match self.queries.get(&text) {
            Some(cached) => Ok(cached),
            None => self.embed_one(text).await,
        }
    }

    async fn embed_one(&self, text: String) -> Result<Arc<Vector>> {
        Ok(Arc::new(self.embedder.embed(vec![text]).await?.pop().context("there is no vector")?))
    }

    fn text_of(&self, query: &str) -> String {
        format!("{}{}", self.query_prefix, clip(query.trim(), MAX_QUERY_CHARS + 1))
    }

    pub fn forget_queries(&self) {
        self.queries.invalidate_all();
        self.queries.run_pending_tasks();
    }

    /// Sets the embeddings of an index, and returns how many of its texts were not in the cache.
    ///
    /// `is_live` says that the index has every skill that serves, so that the cache may drop the vectors of other
    /// texts.
    pub async fn embed_index(&self, index: &Arc<SkillIndex>, is_live: bool, progress: OnProgress<'_>) -> Result<usize> {
        let (skills, prefix, cache) = (index.clone(), self.skill_prefix.clone(), self.cache.clone());
        let (texts, mut vectors, missing) = blocking(move || {
            let texts: Vec<_> = skills.skills.iter().map(|skill| SkillTexts::of(skill, &prefix)).collect();
            let by_hash: HashMap<_, _> =
                texts.iter().flat_map(SkillTexts::all).map(|it| (cache::text_hash(it), it)).collect();
            let vectors = cache.read(&by_hash.keys().copied().collect::<HashSet<_>>(), is_live);
            let missing = by_hash.into_iter().filter(|(hash, _)| !vectors.contains_key(hash));
            let missing: Vec<_> = missing.map(|(hash, text)| (hash, text.clone())).collect();
            (texts, vectors, missing)
        })
        .await;

        let (mut done, mut reported_tenths) = (0, None);
        for batch in missing.chunks(self.embedder.batch_size()) {
            // Progress is reported once for each tenth of the texts.
            if reported_tenths.replace(10 * done / missing.len()) != reported_tenths {
                progress(Progress::EmbeddingSkills { done_texts: done, total_texts: missing.len() });
            }
            let embedded = self.embedder.embed(batch.iter().map(|(_, text)| text.clone()).collect()).await?;
            let entries: Vec<_> = batch.iter().map(|(hash, _)| *hash).zip(embedded).collect();
            let cache = self.cache.clone();
            // Failing to write the cache is no error, since it only makes the next start slower.
            let (stored, entries) = blocking(move || (cache.add(&entries), entries)).await;
            stored.unwrap_or_else(|error| tracing::debug!(%error, "cannot cache vectors"));
            vectors.extend(entries);
            done += batch.len();
        }
        let sizes: HashSet<_> = vectors.values().map(|vector| vector.sentence.len()).collect();
        ensure!(sizes.len() <= 1, "the model's vectors have changed their length; empty `routing.cache_dir`");

        let index = index.clone();
        let embedding = move |texts: &SkillTexts| SkillEmbedding::new(texts, |text| &vectors[&cache::text_hash(text)]);
        blocking(move || _ = index.embeddings.set(texts.iter().map(embedding).collect())).await;
        Ok(missing.len())
    }
}
