//! Runs a recorded read again on the live revision, and compares the two.
//!
//! The API calls this a replay. Everywhere else in the source, a replay is a stored answer for which nothing runs.

use std::{collections::HashMap, sync::Arc};

use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    call::{Call, KeyMode, Origin},
    envelope::{Envelope, Failure},
    file_info,
    files::unless_missing,
    json::{JsonKind, JsonText, JsonView, join_pointer},
    memory::{ARGUMENT_COPIES, CALL_BYTES},
    result,
    task::compute,
    text::MASK,
    trust::Role,
};

const MAX_DIFFERENCES: usize = 100;

#[derive(Serialize, ToSchema)]
pub struct Replay {
    pub same: bool,
    /// The first 100.
    pub differences: Vec<Difference>,
    /// Whether there are more differences than those.
    pub truncated: bool,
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
    #[schema(value_type = Option<Value>)]
    recorded: Option<JsonText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    live: Option<JsonText>,
}

impl AuditLog<'_> {
    /// The new call is for the end user `on_behalf_of`, or else for that of the recorded one.
    pub async fn replay(self, id: &str, on_behalf_of: Option<&str>) -> AuditResult<Replay> {
        self.caller.require(Role::Agent)?;
        let mut record = self.find(id).await?;
        record.require_content()?;
        let refuse = |reason: &str| Err(Failure::invalid(format!("This call cannot be replayed: {reason}.")));
        let catalog = self.gateway.loader.catalog().for_caller(self.caller);
        let Some(name) = record.skill.clone().filter(|name| !self.gateway.builtins.has(name)) else {
            return refuse("it is not the call of a skill");
        };
        let skill = crate::catalog::access::skill(&catalog, self.caller, &name)?;
        self.gateway.store.restore_result(&mut record).await?;
        if skill.is_possible_write() {
            return refuse(&format!("`{name}` does not say `readonly: true`, so it is a possible write"));
        } else if record.arguments.json().contains(MASK) {
            return refuse("its arguments hold `***`, as masked values do, so what was sent is not known");
        } else if record.arguments_are_cut {
            return refuse("it did not run, and its long arguments were not kept");
        } else if record.is_dry_run() {
            return refuse("it was a dry run, so it has no result to compare");
        } else if record.is_running() {
            return Err(Failure::in_progress(id));
        } else if record.result_is_digest {
            return Err(result::expired());
        }

        let bytes = CALL_BYTES + record.size() + record.arguments.size() * ARGUMENT_COPIES;
        self.gateway.memory.for_caller(&self.caller.name).hold_instead(&mut record.memory, bytes).await?;

        // The replay runs in the record's project, for the secrets and settings that the first call had. Only an admin
        // can read another project's records.
        let mut caller = self.caller.clone();
        caller.project = if caller.has(Role::Admin) { record.project.as_str().into() } else { caller.project };
        // The first call may have been someone else's. Whoever may download its files may use them for this one call.
        let (user, mut lent_files) = (record.on_behalf_of.as_deref(), Vec::new());
        for id in file_info::ids_in(record.arguments.view()) {
            lent_files.extend(unless_missing(self.gateway.files.readable(self.caller, user, id).await)?);
        }
        let call = Call {
            key_mode: KeyMode::Optional,
            skips_cache: true,
            reason: Some(format!("a replay of {id}")),
            ..Call::new(name, std::mem::take(&mut record.arguments))
        };
        let on_behalf_of = self.caller.acting_for(on_behalf_of)?.or(user).map(String::from);
        let origin =
            Arc::new(Origin { lent_files, on_behalf_of, ..Origin::new(caller, self.gateway.settings.current()) });
        let live = self.gateway.calls.spawn(&origin, call, catalog).await;
        let (recorded_revision, recorded) = (record.revision.clone(), record.into_envelope());
        let error = |envelope: &Envelope| {
            JsonText::of(&envelope.error.as_ref().map(|it| json!({"code": it.code, "message": it.message})))
        };
        let mut differences = Vec::new();
        let find_differences = || {
            compare(Some(recorded.data.view()), Some(live.data.view()), "/data".into(), &mut differences);
            let [files_before, files_after] = [&recorded, &live].map(|envelope| JsonText::of(&envelope.files));
            compare(Some(files_before.view()), Some(files_after.view()), "/files".into(), &mut differences);
            compare(Some(error(&recorded).view()), Some(error(&live).view()), "/error".into(), &mut differences);
        };
        compute(recorded.size() + live.size(), find_differences).await;
        let truncated = differences.len() > MAX_DIFFERENCES;
        differences.truncate(MAX_DIFFERENCES);
        Ok(Replay {
            same: differences.is_empty(),
            truncated,
            differences,
            recorded_revision,
            live_revision: skill.revision.clone(),
            recorded,
            live,
        })
    }
}

/// Finds one difference more than are reported, which tells whether the list is whole.
fn compare(recorded: Option<JsonView>, live: Option<JsonView>, path: String, found: &mut Vec<Difference>) {
    match (recorded, live) {
        _ if found.len() > MAX_DIFFERENCES || recorded == live => {}
        // Each run stores files of its own.
        (Some(before), Some(after))
            if file_info::content_part_of(before).is_some_and(|it| Some(it) == file_info::content_part_of(after)) => {}
        (Some(before), Some(after)) if before.is_object() && after.is_object() => {
            let mut unseen: HashMap<_, _> = after.written_entries().map(|(key, value)| (key.json(), value)).collect();
            let field = |key: JsonView| join_pointer(&path, &key.as_text().unwrap_or_default());
            for (key, value) in before.written_entries() {
                compare(Some(value), unseen.remove(key.json()), field(key), found);
            }
            for (key, value) in after.written_entries().filter(|(key, _)| unseen.contains_key(key.json())) {
                compare(None, Some(value), field(key), found);
            }
        }
        (Some(before), Some(after)) if [before.kind(), after.kind()] == [JsonKind::Array; 2] => {
            let (mut before, mut after) = (before.items(), after.items());
            let pairs = std::iter::from_fn(|| Some((before.next(), after.next())).filter(|pair| *pair != (None, None)));
            for (at, (before, after)) in pairs.enumerate().filter(|(_, (before, after))| before != after) {
                compare(before, after, format!("{path}/{at}"), found);
            }
        }
        _ => found.push(Difference { path, recorded: recorded.map(Into::into), live: live.map(Into::into) }),
    }
}
