//! A definition that is new or has changed upstream, and waits for an admin.

use std::collections::BTreeSet;

use serde::Serialize;
use utoipa::ToSchema;

use super::difference::Change;
use crate::{
    hash,
    skill::{Diagnostic, collection::Definition},
    store::pins::PinnedCollection,
};

pub const HELD_RULE: &str = "definition-held";

/// What a source now says of a member, and nobody has accepted.
#[derive(Debug, PartialEq, Serialize, ToSchema)]
pub struct HeldDefinition {
    /// Send it with the acceptance, so that nothing which arrives later is accepted unseen.
    pub digest: String,
    /// Whether the member has no pin, and so does not serve.
    pub is_new: bool,
    pub changes: Vec<Change>,
    /// What would keep it from serving, such as a finding of the injection scan. It cannot be accepted with any.
    pub errors: Vec<Diagnostic>,
    #[serde(skip)]
    pub collection: PinnedCollection,
    #[serde(skip)]
    pub definition: Definition,
}

impl HeldDefinition {
    /// Agents read diagnostics too, so this quotes nothing of the unreviewed text.
    pub fn diagnostic(&self, skill: &str) -> Diagnostic {
        let fields: BTreeSet<_> = self.changes.iter().filter_map(|change| change.path.split('/').nth(1)).collect();
        let message = match self.is_new {
            true => "it is new upstream, and is held until an admin accepts it".into(),
            false => format!(
                "its definition has changed upstream (`{}`), and is held until an admin accepts it",
                Vec::from_iter(fields).join("`, `")
            ),
        };
        let hint =
            format!("see the difference with `skillgate held {skill}`, in the console, or in GET /skills/{{name}}");
        Diagnostic::error(HELD_RULE, message).hint(hint)
    }
}

/// One digest for several definitions. That of one definition is its own.
pub fn digest_of_all<'a>(digests: impl IntoIterator<Item = &'a str>) -> String {
    match Vec::from_iter(BTreeSet::from_iter(digests))[..] {
        [only] => only.into(),
        ref several => hash::short(several.concat(), 8),
    }
}
