//! The types of events, and the patterns by which a reader or the webhook chooses some.

use crate::text::clip;

pub const CALL_FINISHED: &str = "call.finished";
pub const BUDGET_WARNING: &str = "budget.warning";
pub const WEBHOOK_REFUSED: &str = "webhook.refused";

/// Every type that an event can have. `docs/reference/operations/events.md` describes each.
pub const EVENT_TYPES: &[&str] = &[
    CALL_FINISHED,
    "call.settled",
    "call.resolved",
    "call.cancel_requested",
    "approval.pending",
    "approval.approved",
    "approval.denied",
    "approval.expired",
    BUDGET_WARNING,
    "key.created",
    "key.rotated",
    "key.revoked",
    "skill.revised",
    "skill.removed",
    "skill.accepted",
    "skill.disabled",
    "skill.enabled",
    "skill.pinned",
    "skill.unpinned",
    "skills.reloaded",
    "config.reloaded",
    "config.refused",
    "learned.deleted",
    "user.erased",
    WEBHOOK_REFUSED,
];

/// The types that match any of the patterns, each of which is a type, or the start of some with `*` after it.
///
/// A pattern that matches none is an error, since a mistyped one would look like a feed in which nothing happens.
pub fn matching<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Result<Vec<&'static str>, String> {
    let mut chosen = Vec::new();
    for pattern in patterns.into_iter().map(str::trim) {
        let matches = |kind: &&str| pattern.strip_suffix('*').map_or(*kind == pattern, |start| kind.starts_with(start));
        let mut found = EVENT_TYPES.iter().copied().filter(matches).peekable();
        if found.peek().is_none() {
            let (pattern, types) = (clip(pattern, 60), EVENT_TYPES.join(", "));
            return Err(format!("no event has the type `{pattern}`; give a pattern such as `approval.*`, or {types}"));
        }
        chosen.extend(found);
    }
    chosen.sort_unstable();
    chosen.dedup();
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_chooses_a_type_or_a_family_and_a_mistyped_one_is_an_error() {
        assert_eq!(matching([" key.*", "key.created"]).unwrap(), ["key.created", "key.revoked", "key.rotated"]);
        assert_eq!(matching(["*"]).unwrap().len(), EVENT_TYPES.len());
        for wrong in ["", "key", "key.", "*.created", "KEY.*"] {
            assert!(matching(["call.*", wrong]).is_err(), "{wrong}");
        }
    }

    #[test]
    fn the_manual_describes_each_type() {
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/operations/events.md"))
            .unwrap();
        for kind in EVENT_TYPES {
            assert!(page.contains(&format!("`{kind}`")), "{kind}");
        }
    }
}
