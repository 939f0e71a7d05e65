//! What each status means, and the colour of its badge. A new status needs one line here.

use Tone::{Bad, Good, Plain, Wait};
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Tone {
    Good,
    Wait,
    Bad,
    Plain,
}

#[derive(Serialize)]
pub struct Explained {
    status: &'static str,
    tone: Tone,
    meaning: &'static str,
}

#[rustfmt::skip]
const STATUSES: &[(&str, Tone, &str)] = &[
    // Skills
    ("ready", Good, "Its newest revision serves."),
    ("preparing", Wait, "It is being loaded, or its dependencies are being installed."),
    ("stale", Wait, "Its newest revision cannot serve, so the last good one still does. Its diagnostics say what to fix."),
    ("unavailable", Bad, "No revision of it can serve, so its calls fail. Its diagnostics say what to fix."),
    ("disabled", Plain, "An admin or its manifest has switched it off, so it is not offered and its calls are refused."),
    ("pinned", Wait, "An admin has chosen the revision that serves, and edits do not change that until it is unpinned."),
    ("absent", Plain, "That replica does not have the skill."),
    ("warning", Wait, "It serves, but its diagnostics have advice."),
    // Approvals
    ("pending", Wait, "It waits for a person to decide."),
    ("approved", Good, "The call runs once when its caller repeats it."),
    ("used", Good, "It was approved, and the call has run."),
    ("denied", Bad, "The same call is refused until the approval expires."),
    ("expired", Plain, "Its time ran out before it was used. Repeating the call opens a new one."),
    // Calls
    ("success", Good, "It ended without an error."),
    ("running", Wait, "It has not ended yet."),
    ("skill_error", Bad, "The skill ran and reported a failure."),
    ("invalid_request", Bad, "The request was malformed, so nothing ran."),
    ("idempotency_key_required", Bad, "The call needs an idempotency key and had none, so it did not run."),
    ("unauthenticated", Bad, "A key or token was missing or not valid."),
    ("forbidden", Bad, "The caller's roles or its allow list do not permit it."),
    ("approval_denied", Bad, "A person denied its approval, so it did not run."),
    ("policy_denied", Bad, "A policy refused it, so it did not run."),
    ("unknown_skill", Bad, "No skill had that name."),
    ("not_found", Bad, "Something that it named does not exist for this caller."),
    ("in_progress", Wait, "The caller was told that an earlier call had not ended yet."),
    ("outcome_unknown", Bad, "It was interrupted, and may or may not have taken effect."),
    ("skipped", Wait, "It did not run, because a write before it in its turn did not succeed."),
    ("repeated_call", Bad, "It was the same write as an earlier one, so it did not run."),
    ("cancelled", Plain, "Its caller or an admin cancelled it."),
    ("file_in_use", Bad, "The file cannot be deleted while a write's record holds it."),
    ("too_large", Bad, "A request, a result or a file was past a limit."),
    ("rate_limited", Bad, "The caller had made too many calls, so it did not run."),
    ("budget_exceeded", Bad, "It would have overspent a budget, so it did not run."),
    ("invalid_arguments", Bad, "Its arguments did not fit the skill's parameters."),
    ("idempotency_key_reused", Bad, "Its key had been used for a different call, so it did not run."),
    ("confirmation_required", Wait, "It needed an approval and did not run. After one, its caller has to repeat it."),
    ("internal_error", Bad, "The gateway failed. Its log has the cause."),
    ("skill_crashed", Bad, "The skill's process ended before it had answered."),
    ("invalid_output", Bad, "The skill did its work, but its result was not usable."),
    ("timeout", Bad, "It did not end in time."),
    ("skill_unavailable", Bad, "The skill could not be started, or its upstream was paused."),
    ("overloaded", Bad, "The gateway or the skill had no room for it, so it did not run."),
    ("store_unavailable", Bad, "The database did not answer."),
    // Marks beside the status of a call
    ("in doubt", Bad, "A write that may or may not have taken effect. It does not run again until an admin has checked it."),
    ("replayed", Plain, "It got the stored answer of an earlier call with the same key, and did not run again."),
    ("cached", Plain, "It got an answer from the cache, and did not run."),
    ("did not run", Plain, "It was refused, or only validated."),
    ("erased", Plain, "An admin has erased this end user's data, so its arguments and its result are gone."),
    // Upstreams
    ("healthy", Good, "Its skills are called as usual."),
    ("paused", Bad, "It has failed too often in a row, so its skills are refused for a while."),
    ("on trial", Wait, "After a pause, one call may try whether it works again."),
    // Routing and feedback
    ("match", Good, "At least one skill reached the threshold, and is offered."),
    ("unknown", Wait, "No skill reached the threshold, so none is offered."),
    ("good", Good, "Someone found that the call was right."),
    ("bad", Bad, "Someone found that the call was wrong."),
];

pub fn all() -> impl Iterator<Item = Explained> {
    STATUSES.iter().map(|&(status, tone, meaning)| Explained { status, tone, meaning })
}

/// A replica of another release can have stored a status that is not listed.
pub fn explain(status: &str) -> Option<Explained> {
    all().find(|listed| listed.status == status)
}

#[cfg(test)]
mod tests {
    use utoipa::PartialSchema;

    use super::*;
    use crate::{audit::search, catalog, store::approvals::ApprovalStatus};

    #[test]
    fn every_status_of_a_skill_an_approval_and_a_call_is_explained() {
        let schemas = serde_json::json!([catalog::Status::schema(), ApprovalStatus::schema()]);
        let listed = schemas.as_array().unwrap().iter().flat_map(|schema| schema["enum"].as_array().unwrap());
        let mut statuses: Vec<_> = listed.map(|status| status.as_str().unwrap()).collect();
        search::statuses().for_each(|status| statuses.push(status));
        statuses.retain(|status| explain(status).is_none());
        assert_eq!(statuses, [""; 0]);
    }
}
