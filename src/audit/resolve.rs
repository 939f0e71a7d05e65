//! Resolves a write in doubt: an admin records whether it took effect.

use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{AuditLog, AuditResult, check_note};
use crate::{
    envelope::{Code, Failure},
    json::JsonText,
    store::{Finding, Record, RecordFilter, Resolution, SUCCESS},
    trust::Role,
};

/// What an admin found out.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Verdict {
    /// Whether the write took effect.
    pub outcome: Finding,
    /// How it was checked.
    pub note: String,
    /// With `applied`, the result that the call's key replays from now on.
    #[serde(default)]
    #[schema(value_type = Value)]
    pub data: JsonText,
}

impl Resolution {
    /// Tells an admin whose resolution came too late who was first, and what stands.
    pub fn too_late(&self) -> Failure {
        let Self { outcome, note, resolved_by, resolved_at } = self;
        let finding = if *outcome == Finding::Applied { "applied" } else { "not_applied" };
        let message = format!(
            "This call was already resolved as `{finding}` by `{resolved_by}` at {}, with the note {note:?}. That \
             stands, and cannot be changed.",
            resolved_at.format("%F %T UTC")
        );
        Failure::invalid(message).with("resolution", json!(self))
    }
}

impl AuditLog<'_> {
    /// Sending the same outcome again succeeds and changes nothing. The opposite outcome is refused.
    pub async fn resolve(self, id: &str, Verdict { outcome, note, data }: Verdict) -> AuditResult<Record> {
        self.caller.require(Role::Admin)?;
        check_note(&note)?;
        if outcome == Finding::NotApplied && !data.is_null() {
            return Err(Failure::invalid("A call that was not applied has no `data`."));
        }
        let mut record = self.find(id).await?;
        if record.in_doubt {
            if outcome == Finding::NotApplied
                && let Some(child) = self.child_that_may_have_written(&record).await?
            {
                return Err(Failure::invalid(format!(
                    "The call {child} below this one has written, or may have, and freeing the key would let a retry \
                     repeat that. Resolve that call first if it is in doubt; otherwise resolve this one as `applied`."
                )));
            }
            let resolved_by = self.caller.name.to_string();
            let resolution = Resolution { outcome, note: note.clone(), resolved_by, resolved_at: chrono::Utc::now() };
            record.resolve(resolution, data);
            self.gateway.store.resolve(&record, outcome).await?;
            // The record is read again, because another admin or the call's own late result may have got there first.
            record = self.find(id).await?;
        }
        match &record.resolution {
            Some(resolution) if resolution.outcome == outcome => Ok(record),
            Some(first) => Err(first.too_late().with("sent", json!({"outcome": outcome, "note": note}))),
            None if record.is_running() => Err(Failure::in_progress(&record.id)),
            None => Err(Failure::invalid(match &record.replay_of {
                Some(first) => format!("This record is a replay. The call that ran is {first}."),
                None => format!("This call is not in doubt: its status is `{}`.", record.status),
            })),
        }
    }

    /// Returns the id of a step or nested call of `parent` that has written, or may have.
    async fn child_that_may_have_written(self, parent: &Record) -> AuditResult<Option<String>> {
        // A record does not store its effect, so the status stands in for it.
        let has_written = |status: &str| [SUCCESS, Code::InvalidOutput.as_str()].contains(&status);
        let may_have_written = |child: &&Record| {
            let writes = child.error.as_ref().and_then(Failure::writes);
            let nested_statuses = writes.into_iter().flatten().filter_map(|write| write["status"].as_str());
            // A step or nested call has a key only if it is a possible write.
            child.idempotency_key.is_some()
                && (child.is_running() || child.in_doubt || nested_statuses.chain([&*child.status]).any(has_written))
        };
        let mut filter =
            RecordFilter { parent_id: Some(parent.id.clone()), executed: Some(true), ..RecordFilter::default() };
        loop {
            let (children, has_more) = self.gateway.store.search(&filter, 1000).await?;
            match children.iter().find(may_have_written) {
                None if has_more => filter.cursor = children.last().map(|last| last.id.clone()),
                found => return Ok(found.map(|child| child.id.clone())),
            }
        }
    }
}
