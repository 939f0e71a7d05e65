//! Which other calls a call must not overlap with, on any replica.

use std::sync::Arc;

use super::keys::Keys;
use crate::{json::JsonView, skill::Skill};

/// The text in a variant names the lock that the call takes in the database.
pub enum Order {
    Any,
    /// The skill runs one call at a time.
    Serial(Arc<str>),
    /// The skill runs one call at a time for each value of the arguments under its `concurrency.by`.
    Entity(Arc<str>),
}

impl Order {
    /// `owner` is the skill whose limits apply, and `arguments` are normalized.
    pub fn of(skill: &Skill, owner: &Skill, arguments: JsonView, keys: &Keys) -> Self {
        if !owner.ordered_by.is_empty() {
            // The name is an HMAC, because an argument may be sensitive. It leaves out the project, since two projects
            // may well mean the same account.
            let values = owner.ordered_by.iter().map(|name| arguments.field(name));
            let id = keys.hmac(|mac| values.fold(mac.text("entity").text(&owner.name), |mac, it| mac.identifier(it)));
            Self::Entity(id.into())
        } else if skill.is_possible_write() && owner.concurrency_limit() == Some(1) {
            Self::Serial(owner.name.as_str().into())
        } else {
            Self::Any
        }
    }

    pub fn lock(&self) -> Option<&str> {
        match self {
            Self::Any => None,
            Self::Serial(lock) | Self::Entity(lock) => Some(lock),
        }
    }
}
