//! Runs a recorded read again on the live revision, and compares the two.
//!
//! The API calls this a replay. Everywhere else in the source, a replay is a stored answer for which nothing runs.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    call::{Call, KeyMode, Origin},
    envelope::{Envelope, Failure},
    json::join_pointer,
    result,
    text::MASK,
    trust::Role,
};

const MAX_DIFFERENCES: usize = 100;

#[derive(Serialize, ToSchema)]
pub struct Replay {
    pub same: bool,
    /// The first 100.
    pub differences: Vec<Difference>,
    pub recorded_revision: Option<String>,
    pub live_revision: String,
    pub recorded: Envelope,
    /// A new call, with a record of its own.
    pub live: Envelope,
}

#[derive(Serialize, ToSchema)]
pub struct Difference {
    /// A JSON pointer into the envelope.
    path: String,
    /// Absent where that side has nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    recorded: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    live: Option<Value>,
}

impl AuditLog<'_> {
    pub async fn replay(self, id: &str) -> AuditResult<Replay> {
        self.caller.require(Role::Agent)?;
        let mut record = self.find(id).await?;
        let refuse = |reason: &str| Err(Failure::invalid(format!("This call cannot be replayed: {reason}.")));
        let catalog = self.gateway.loader.catalog();
        let Some(name) = record.skill.clone().filter(|name| !self.gateway.builtins.has(name)) else {
            return refuse("it is not the call of a skill");
        };
        let skill = crate::catalog::access::skill(&catalog, self.caller, &name)?;
        self.gateway.store.restore_result(&mut record).await?;
        if skill.is_possible_write() {
            return refuse(&format!("`{name}` does not say `readonly: true`, so it is a possible write"));
        } else if record.arguments.to_string().contains(MASK) {
            return refuse("its arguments hold `***`, as masked values do, so what was sent is not known");
        } else if record.is_dry_run() {
            return refuse("it was a dry run, so it has no result to compare");
        } else if record.is_running() {
            return Err(Failure::in_progress(id));
        } else if record.result_is_digest {
            return Err(result::expired());
        }

        // The replay runs in the record's project, for the secrets and settings that the first call had. Only an admin
        // can read another project's records.
        let mut caller = self.caller.clone();
        caller.project = if caller.has(Role::Admin) { record.project.as_str().into() } else { caller.project };
        let call = Call {
            key_mode: KeyMode::Optional,
            skips_cache: true,
            reason: Some(format!("a replay of {id}")),
            ..Call::new(name, record.arguments.take())
        };
        let live = self.gateway.calls.spawn(&Arc::new(Origin::new(caller)), call, catalog).await;
        let (recorded_revision, recorded) = (record.revision.clone(), record.into_envelope());
        let [before, after] = [&recorded, &live].map(|envelope| {
            let error =
                envelope.error.as_ref().map(|failure| json!({"code": failure.code, "message": failure.message}));
            json!({"data": envelope.data, "error": error})
        });
        let mut differences = Vec::new();
        compare(Some(&before), Some(&after), String::new(), &mut differences);
        Ok(Replay {
            same: differences.is_empty(),
            differences,
            recorded_revision,
            live_revision: skill.revision.clone(),
            recorded,
            live,
        })
    }
}

fn compare(recorded: Option<&Value>, live: Option<&Value>, path: String, found: &mut Vec<Difference>) {
    match (recorded, live) {
        _ if found.len() == MAX_DIFFERENCES => {}
        (Some(Value::Object(before)), Some(Value::Object(after))) => {
            for key in before.keys().chain(after.keys().filter(|key| !before.contains_key(*key))) {
                compare(before.get(key), after.get(key), join_pointer(&path, key), found);
            }
        }
        (Some(Value::Array(before)), Some(Value::Array(after))) => {
            for at in 0..before.len().max(after.len()) {
                compare(before.get(at), after.get(at), format!("{path}/{at}"), found);
            }
        }
        _ if recorded == live => {}
        _ => found.push(Difference { path, recorded: recorded.cloned(), live: live.cloned() }),
    }
}
