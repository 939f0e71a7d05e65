//! The vectors of skills and queries: from a cache where they are known, and otherwise from the model.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

use super::{
    Index, MAX_QUERY_CHARS,
    semantic::{Meaning, Texts},
};
use crate::{
    config::Routing,
    embed::{
        Embedder, Vector,
        cache::{self, Cache},
    },
    task::blocking,
    text::clip,
};

const CACHED_QUERIES: u64 = 2048;

pub struct Vectors {
    embedder: Embedder,
    cache: Cache,
    queries: moka::sync::Cache<String, Arc<Vector>>,
    query_prefix: String,
    skill_prefix: String,
}

impl Vectors {
    pub async fn open(settings: &Routing, progress: &(dyn Fn(String) + Sync)) -> Result<Self> {
        let embedder = Embedder::open(settings, progress).await?;
        Ok(Self {
            cache: Cache::new(settings.cache_dir(), embedder.identity()),
            embedder,
            queries: moka::sync::Cache::new(CACHED_QUERIES),
            query_prefix: settings.query_prefix.clone(),
            skill_prefix: settings.skill_prefix.clone(),
        })
    }

    pub async fn of_query(&self, query: &str) -> Result<Arc<Vector>> {
        let text = format!("{}{}", self.query_prefix, clip(query.trim(), MAX_QUERY_CHARS + 1));
        if let Some(known) = self.queries.get(&text) {
            return Ok(known);
        }
        let vector = Arc::new(self.embedder.embed(vec![text.clone()]).await?.pop().context("there is no vector")?);
        self.queries.insert(text, vector.clone());
        Ok(vector)
    }

    /// Gives an index its meanings, and returns how many texts were new. `is_live`: it has every skill that serves.
    pub async fn fill(&self, index: &Arc<Index>, is_live: bool, progress: &(dyn Fn(String) + Sync)) -> Result<usize> {
        let (skills, prefix, cache) = (index.clone(), self.skill_prefix.clone(), self.cache.clone());
        let (texts, mut vectors, missing) = blocking(move || {
            let texts: Vec<_> = skills.skills.iter().map(|skill| Texts::of(skill, &prefix)).collect();
            let keyed: HashMap<_, _> = texts.iter().flat_map(Texts::all).map(|it| (cache::key(it), it)).collect();
            let vectors = cache.read(&keyed.keys().copied().collect::<HashSet<_>>(), is_live);
            let missing = keyed.into_iter().filter(|(key, _)| !vectors.contains_key(key));
            let missing: Vec<_> = missing.map(|(key, text)| (key, text.clone())).collect();
            (texts, vectors, missing)
        })
        .await;

        let (mut done, mut tenths) = (0, None);
        for batch in missing.chunks(self.embedder.batch()) {
            if tenths.replace(10 * done / missing.len()) != tenths {
                progress(format!("embedding the skills: {done} of {} texts", missing.len()));
            }
            let embedded = self.embedder.embed(batch.iter().map(|(_, text)| text.clone()).collect()).await?;
            let entries: Vec<_> = batch.iter().map(|(key, _)| *key).zip(embedded).collect();
            let cache = self.cache.clone();
            // Without the file, the next start only takes longer.
            let (stored, entries) = blocking(move || (cache.add(&entries), entries)).await;
            stored.unwrap_or_else(|error| tracing::debug!(%error, "cannot cache vectors"));
            vectors.extend(entries);
            done += batch.len();
        }
        let sizes: HashSet<_> = vectors.values().map(|vector| vector.sentence.len()).collect();
        ensure!(sizes.len() <= 1, "the model's vectors have changed their length; empty `routing.cache_dir`");

        let index = index.clone();
        let meaning = move |texts: &Texts| Meaning::new(texts, |text| &vectors[&cache::key(text)]);
        blocking(move || _ = index.meanings.set(texts.iter().map(meaning).collect())).await;
        Ok(missing.len())
    }
}
