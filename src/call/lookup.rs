//! Finds what the name in a call refers to: a built-in tool, a skill of the catalog, or nothing.

use std::sync::Arc;

use crate::{builtin::Builtins, catalog::Catalog, skill::Skill};

pub struct Lookup {
    /// The name as it was sent, without a prefix or a version. It may be a skill's tool name.
    pub name: String,
    /// The version that the caller asked for, with `name@version`.
    pub version: Option<String>,
    pub target: Target,
    /// Whether the name was found only after dropping `functions.`, which some models put in front of it.
    pub had_prefix: bool,
}

pub enum Target {
    Serving(Arc<Skill>),
    /// The catalog has a skill with this name of its own, but no revision of it serves.
    NotServing(String),
    Unknown,
}

impl Lookup {
    pub fn skill(&self) -> Option<&Arc<Skill>> {
        if let Target::Serving(skill) = &self.target { Some(skill) } else { None }
    }

    /// The name that the skill's manifest gives it, which is the one that allow lists and rate limits use.
    pub fn own_name(&self) -> Option<&str> {
        match &self.target {
            Target::Serving(skill) => Some(&skill.name),
            Target::NotServing(name) => Some(name),
            Target::Unknown => None,
        }
    }
}

pub fn find(builtins: &Builtins, catalog: &Catalog, sent: &str) -> Lookup {
    let target = |name: &str| match builtins.find(name) {
        Some(tool) => Some(Target::Serving(tool.clone())),
        None => catalog
            .find(name)
            .map(|entry| entry.serving.clone().map_or_else(|| Target::NotServing(entry.name.clone()), Target::Serving)),
    };
    let (name, version) = sent.rsplit_once('@').map_or((sent, None), |(name, version)| (name, Some(version)));
    let unprefixed = name.strip_prefix("functions.");
    let lookup = |name: &str, version: Option<&str>, target, had_prefix| Lookup {
        name: name.into(),
        version: version.map(String::from),
        target,
        had_prefix,
    };
    // A skill's own name may hold an `@` or start with `functions.`, so the name is tried as it was sent first.
    (target(sent).map(|target| lookup(sent, None, target, false)))
        .or_else(|| Some(lookup(name, version, target(name)?, false)))
        .or_else(|| Some(lookup(unprefixed?, version, target(unprefixed?)?, true)))
        .unwrap_or_else(|| lookup(unprefixed.unwrap_or(name), version, Target::Unknown, false))
}
