//! Decides which members of a collection share their workers.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    config::Config,
    hash,
    skill::{Skill, WorkerGroup},
};

/// Puts the members that have the same grants in one group. `digest` is the hash of the collection's files.
pub fn assign<'a>(members: impl Iterator<Item = &'a mut Skill>, digest: &str, config: &Config) {
    let mut by_grants: BTreeMap<_, Vec<_>> = BTreeMap::new();
    members.for_each(|member| by_grants.entry(grants(member, config)).or_default().push(member));
    for (grants, members) in by_grants {
        let collection = members[0].function.as_ref().map(|function| &function.collection.name);
        let group = Arc::new(WorkerGroup {
            id: hash::short(format!("{digest} {collection:?} {grants}"), 12),
            members: members.iter().map(|member| member.worker_use()).collect(),
            places: members.iter().map(|member| member.calls_per_worker).max().unwrap_or(1),
            has_possible_writes: members.iter().any(|member| member.is_possible_write()),
        });
        let functions = members.into_iter().filter_map(|member| member.function.as_mut());
        functions.for_each(|function| function.workers = group.clone());
    }
}

/// Everything that decides what a member's process can reach. The operator grants by a skill's name, so two members
/// that declare the same may still get different things.
fn grants(member: &Skill, config: &Config) -> String {
    let (mut names, permissions) = (member.secrets.clone(), &member.permissions);
    names.sort();
    let secrets = config.secrets.iter().filter(|it| names.contains(&it.name) && it.skills.matches(&member.name));
    let mut secrets: Vec<_> =
        secrets.map(|it| (&it.name, &it.env, &it.file, &it.header, &it.oauth, it.projects.patterns())).collect();
    secrets.sort_by_key(|(name, ..)| *name);
    let has_paths = !(permissions.read.is_empty() && permissions.write.is_empty());
    let paths = config.sandbox.paths.iter().filter(|it| has_paths && it.skills.matches(&member.name));
    let paths: Vec<_> = paths.map(|it| (&it.path, it.write, it.projects.patterns())).collect();
    format!("{names:?} {secrets:?} {permissions:?} {paths:?} {}", member.shared_data)
}

/// The name under which a collection's module is imported before its members are known. Of the names that a member
/// could have, it is the one to which the operator grants the most.
pub fn best_granted_name(collection: &str, config: &Config) -> String {
    let secrets = config.secrets.iter().map(|grant| &grant.skills);
    let grants: Vec<_> = secrets.chain(config.sandbox.paths.iter().map(|grant| &grant.skills)).collect();
    let prefix = format!("{collection}:");
    let named = grants.iter().flat_map(|skills| skills.patterns()).filter(|pattern| pattern.starts_with(&prefix));
    let count = |name: &String| grants.iter().filter(|skills| skills.matches(name)).count();
    named.cloned().chain([format!("{prefix}*")]).max_by_key(count).expect("there is at least one name")
}
