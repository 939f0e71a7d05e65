//! A call that has passed the guards, with all that it holds until it is recorded.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde_json::Value;

use super::{Origin, cache, claim::Holding, forwarded::Forwarded, parent::Parent};
use crate::{
    skill::Skill,
    store::{DerivedKey, Key, TurnKey},
    trust::Mask,
};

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
    pub turn: Option<TurnKey>,
    pub derived: Option<(DerivedKey, Basis)>,
    /// The key as the skill and its upstream see it.
    pub forwarded: Option<Forwarded>,
    /// A skill that requires a key runs without one: its client cannot send any, or its root has one.
    pub is_waived: bool,
}

/// What a derived key comes from.
pub enum Basis {
    /// The arguments with these names, which the manifest says identify one write.
    Business(Vec<String>),
    /// All the arguments, since the client sent no key. The argument with this name runs the write again.
    Arguments { repeat_argument: &'static str },
}

impl CallKeys {
    pub fn is_keyed(&self) -> bool {
        self.own.is_some() || self.derived.is_some()
    }

    pub fn is_by_arguments(&self) -> bool {
        matches!(self.derived, Some((_, Basis::Arguments { .. })))
    }
}
