//! A call that has passed the guards, with all that it holds until it is recorded.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde_json::Value;

use super::{Origin, cache, claim::Holding, parent::Parent};
use crate::{skill::Skill, store::Key, trust::Mask};

pub struct Admitted {
    pub skill: Arc<Skill>,
    /// The skill whose guards, secrets and limits apply: `skill` itself, or the owner of the script that it runs.
    pub owner: Arc<Skill>,
    pub arguments: Value,
    pub secrets: BTreeMap<String, String>,
    pub secret_mask: Mask,
    pub keys: CallKeys,
    pub holding: Holding,
    /// Set for a read whose result others may use.
    pub cache_key: Option<cache::Key>,
    /// The result of the same read, which spares this one from running.
    pub shared: Option<Arc<cache::Shared>>,
    /// Set once it has had a child.
    pub children: OnceLock<Arc<Origin>>,
    pub nested_calls: AtomicUsize,
    /// A pipeline that may write has failed before any write.
    pub changed_nothing: bool,
}

impl Admitted {
    pub fn as_parent(&self) -> Option<&Parent> {
        self.children.get()?.parent.as_deref()
    }

    /// From 1.
    pub fn next_nested(&self) -> usize {
        self.nested_calls.fetch_add(1, Ordering::Relaxed) + 1
    }
}

#[derive(Default)]
pub struct CallKeys {
    pub own: Option<Key>,
    pub turn: Option<Key>,
    /// With the names of the arguments that it comes from.
    pub business: Option<(Key, Vec<String>)>,
    /// The key as the skill and its upstream see it.
    pub forwarded: Option<String>,
    /// A skill that requires a key runs without one: its client cannot send any, or its root has one.
    pub is_waived: bool,
}

impl CallKeys {
    pub fn is_keyed(&self) -> bool {
        self.own.is_some() || self.business.is_some()
    }
}
