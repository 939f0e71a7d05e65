//! Resolves a write in doubt: an admin records whether it took effect.

use serde::Deserialize;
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
    pub outcome: Finding,
    /// How it was checked.
    pub note: String,
    /// With `applied`, the result that the call's key replays from now on.
    #[serde(default)]
    #[schema(value_type = Value)]
    pub data: JsonText,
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
            record.resolve(Resolution { outcome, note, resolved_by, resolved_at: chrono::Utc::now() }, data);
            self.gateway.store.resolve(&record, outcome).await?;
            // The record is read again, because another admin or the call's own late result may have got there first.
            record = self.find(id).await?;
        }
        match &record.resolution {
            Some(resolution) if resolution.outcome == outcome => Ok(record),
            Some(_) => Err(Failure::invalid("This call has been resolved the other way, and that cannot be changed.")),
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
            let writes = child.error.as_ref().and_then(|failure| failure.details.get("writes")?.as_array());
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
