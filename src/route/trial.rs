//! Routes the same queries over many variants of a catalog, and embeds each query and each variant of a skill only once.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};

use super::{RouteQuery, RouteResult, Router, SkillIndex, routes_alike, semantic::SkillEmbedding};
use crate::{embed::Vector, skill::Skill};

pub struct RouteTrials {
    router: Arc<Router>,
    queries: HashMap<String, Arc<Vector>>,
    /// The variants of each skill that have been embedded, by the skill's name.
    variants: HashMap<String, Vec<(Arc<Skill>, SkillEmbedding)>>,
}

impl RouteTrials {
    /// The trials are hybrid if the router's model is ready, and lexical otherwise.
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, queries: HashMap::new(), variants: HashMap::new() }
    }

    /// Embeds those of the skills that are new. One call for many is much quicker than a call for each.
    pub async fn embed(&mut self, skills: &[Arc<Skill>]) -> Result<()> {
        let new: Vec<_> = skills.iter().filter(|skill| self.position_of(skill).is_none()).cloned().collect();
        if self.router.embedder.get().is_some() && !new.is_empty() {
            let index = self.router.trial_index(new).await?;
            self.keep_embeddings(Arc::into_inner(index).context("the trial's index is still in use")?);
        }
        Ok(())
    }

    /// Routes each request among `skills`. It fails where the router would fall back to words, because that would be
    /// taken for an effect of the variant.
    pub async fn route(&mut self, skills: Vec<Arc<Skill>>, requests: &[RouteQuery<'_>]) -> Result<Vec<RouteResult>> {
        self.embed(&skills).await?;
        let index = SkillIndex::new(skills);
        if self.router.embedder.get().is_some() {
            // The index borrows the embeddings, and `keep_embeddings` takes them back.
            let mut take = |skill: &Arc<Skill>| {
                let position = self.position_of(skill)?;
                Some(self.variants.get_mut(&skill.name)?.swap_remove(position).1)
            };
            let embeddings = index.skills.iter().map(&mut take).collect::<Option<_>>();
            ensure!(embeddings.is_some_and(|all| index.embeddings.set(all).is_ok()), "a skill was not embedded");
            for RouteQuery { query, .. } in requests {
                if !self.queries.contains_key(*query) {
                    let vector = self.router.embed_query(&index, query).await;
                    self.queries.insert((*query).into(), vector.context("the embedding model failed on a question")?);
                }
            }
        }
        let route = |request: &RouteQuery| {
            index.route(&self.router.with_threshold(*request), self.queries.get(request.query).map(Arc::as_ref))
        };
        let routed = requests.iter().map(route).collect();
        self.keep_embeddings(index);
        Ok(routed)
    }

    fn position_of(&self, skill: &Arc<Skill>) -> Option<usize> {
        let variants = self.variants.get(&skill.name)?;
        let same = variants.iter().position(|(known, _)| Arc::ptr_eq(known, skill));
        same.or_else(|| variants.iter().position(|(known, _)| routes_alike(known, skill)))
    }

    fn keep_embeddings(&mut self, index: SkillIndex) {
        for (skill, embedding) in index.skills.into_iter().zip(index.embeddings.into_inner().unwrap_or_default()) {
            self.variants.entry(skill.name.clone()).or_default().push((skill, embedding));
        }
    }
}
