//! What a parent's result depends on, through its children.

use std::collections::BTreeMap;

use crate::call::sensitive::Sensitive;

/// What went into a result besides its own skill and arguments. A cached result is used only while all of it holds.
#[derive(Default, Clone)]
pub struct CacheDependencies {
    /// The revision of each skill that was called.
    pub skills: BTreeMap<String, String>,
    /// The generation of each upstream, from before it was first read.
    pub upstreams: BTreeMap<String, u64>,
    /// The conversation, or that there was none, if a rule on one of those calls has read it.
    pub conversation: Option<Option<String>>,
    /// The values that those calls declared as sensitive. A call that uses the cached result must mask them too.
    pub sensitive: Sensitive,
}

impl CacheDependencies {
    pub fn on_sensitive(sensitive: Sensitive) -> Self {
        Self { sensitive, ..Self::default() }
    }

    pub fn on_conversation(id: Option<String>) -> Self {
        Self { conversation: Some(id), ..Self::default() }
    }

    pub fn add(&mut self, other: &Self) {
        self.skills.extend(other.skills.clone());
        self.conversation = self.conversation.take().or_else(|| other.conversation.clone());
        self.sensitive.add(&other.sensitive);
        for (name, generation) in &other.upstreams {
            let earliest = self.upstreams.entry(name.clone()).or_insert(*generation);
            *earliest = (*earliest).min(*generation);
        }
    }
}
