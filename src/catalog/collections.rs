//! Lists the members of a collection, which takes an install and an import of its module.

use std::sync::Arc;

use super::revision::{LoadedSkill, Rejection, UnlistedCollection, check};
use crate::{
    config::Config,
    runtime::Runtime,
    skill::manifest::LoadedManifest,
    task::{SharedWork, blocking},
};

/// Each member restores its own last good revision, and those that do so together share one listing.
#[derive(Default)]
pub struct MemberLists(SharedWork<Result<Vec<LoadedSkill>, Rejection>>);

impl MemberLists {
    pub async fn list(
        &self,
        collection: UnlistedCollection,
        runtime: &Runtime,
        config: &Arc<Config>,
    ) -> Result<Vec<LoadedSkill>, Rejection> {
        let key = format!("{} {}", collection.digest, collection.manifest.name);
        self.0.run(key, Box::pin(list(collection, runtime, config.clone()))).await
    }
}

async fn list(
    collection: UnlistedCollection,
    runtime: &Runtime,
    config: Arc<Config>,
) -> Result<Vec<LoadedSkill>, Rejection> {
    let UnlistedCollection { manifest, digest, warnings, needs_preparation } = collection;
    let described = runtime.describe(&manifest.stand_in, &manifest.named).await;
    blocking(move || {
        let members = described.and_then(|functions| manifest.members(&functions, &config));
        let reject = |diagnostics| Rejection { digest: Some(digest.clone()), diagnostics, ..Rejection::default() };
        let member = |(name, mut loaded): (String, LoadedManifest)| {
            loaded.diagnostics.extend(warnings.iter().cloned());
            let mut revision = check(loaded, digest.clone(), &config);
            revision.iter_mut().for_each(|revision| revision.needs_preparation = needs_preparation);
            LoadedSkill { member: Some(name), revision }
        };
        Ok(members.map_err(reject)?.into_iter().map(member).collect())
    })
    .await
}
