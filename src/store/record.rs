//! A record: everything that is kept about one call.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Number;
use utoipa::ToSchema;

use super::clock::{new_id, time_of};
use crate::{
    envelope::{Code, Envelope, Failure, Meta},
    file_info::FileInfo,
    json::JsonText,
    memory::Reservation,
    principal::Principal,
    schema::Repair,
    text::clip,
    usage::Usage,
};

/// A longer result becomes an attachment, which keeps searches fast and can expire before its record.
pub(super) const INLINE_RESULT_BYTES: usize = 64 * 1024;

const MAX_PROGRESS_CHARS: usize = 500;

pub const DEFAULT_PROJECT: &str = "default";
/// The status of a call that has not ended.
pub const RUNNING: &str = "running";
pub const SUCCESS: &str = "success";
/// SQL for `Record::is_dry_run`.
pub(super) const IS_DRY_RUN: &str = "(status = 'success' AND NOT executed AND NOT cached AND replay_of IS NULL)";
/// SQL for a call `c` that an agent chose itself: no step, no nested call, and none of the gateway's own tools.
pub(super) const IS_AGENTS_CHOICE: &str = "coalesce(c.parent_id, '') = '' AND c.skill NOT LIKE 'skillgate%'";

/// One call, as the audit log holds it.
#[derive(Debug, Clone, Default, Serialize, ToSchema)]
pub struct Record {
    pub id: String,
    pub started_at: DateTime<Utc>,
    /// Null when the request was too broken to name one.
    pub skill: Option<String>,
    pub version: Option<String>,
    pub revision: Option<String>,
    pub caller: String,
    pub project: String,
    pub on_behalf_of: Option<String>,
    pub conversation_id: Option<String>,
    pub parent_id: Option<String>,
    /// The `X-Request-Id` of the request, which its log line also has.
    pub request_id: Option<String>,
    pub replica: String,
    pub idempotency_key: Option<String>,
    /// The opaque key that the skill got to pass on. Its upstream knows the write by this one.
    pub forwarded_key: Option<String>,
    pub reason: Option<String>,
    /// `running`, `success` or an error code.
    pub status: String,
    /// False for a refusal, a replay, a cache hit or a dry run.
    pub executed: bool,
    pub cached: bool,
    /// A possible write whose outcome nobody knows yet.
    pub in_doubt: bool,
    pub replay_of: Option<String>,
    pub attempts: u32,
    pub duration_ms: Option<f64>,
    /// As sent, with sensitive values masked.
    #[schema(value_type = Value)]
    pub arguments: JsonText,
    /// Whether the call did not run, and long values among its arguments were left out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub arguments_are_cut: bool,
    pub repairs: Vec<Repair>,
    /// The arguments as the skill gets them, masked. Null where no repair made them differ.
    #[schema(value_type = Value)]
    pub normalized: JsonText,
    /// The skill's data.
    #[schema(value_type = Value)]
    pub result: JsonText,
    /// Whether `result` only describes a large result, which `/invocations/{id}/result` returns.
    pub result_is_digest: bool,
    /// Fields that the skill returned beside its data.
    #[schema(value_type = Option<Map<String, Value>>)]
    pub extra: Option<JsonText>,
    /// Whether the call is a cache hit or a replay, and long values among its extra fields were left out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub extra_is_cut: bool,
    pub error: Option<Failure>,
    /// The files that the call produced. Absent when there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileInfo>,
    /// What the skill last said of its progress. Absent when it said nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Box<Progress>>,
    /// The tokens that the call has itself spent on models. Absent when it spent none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Box<Usage>>,
    /// The policies that matched the call.
    pub policies: Vec<String>,
    /// The budgets that the call has spent from. One that has got its amount back is not listed.
    pub budgets: Vec<String>,
    pub approval: Option<Decision>,
    /// What has become of the approval that a `confirmation_required` call asked for. Absent for other calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_approval: Option<Box<RequestedApproval>>,
    pub resolution: Option<Resolution>,
    pub logs: Option<String>,
    /// Whether the end user's data has been erased, so that the record has no arguments, result, logs or notes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub erased: bool,
    /// When the call's request arrived, which decides whether an erasure covers it. It is not read back.
    #[serde(skip)]
    pub asked_at: Option<DateTime<Utc>>,
    /// Whether a sensitive value was taken out of `result`, so that a replay is not what the skill returned.
    #[serde(skip)]
    pub result_is_masked: bool,
    /// The keys that this call claimed: the one that was sent, and the one from its arguments.
    #[serde(skip)]
    pub key_id: Option<String>,
    #[serde(skip)]
    pub derived_key_id: Option<String>,
    /// The record that holds this one's large result and extra fields, as for a cache hit.
    #[serde(skip)]
    pub result_of: Option<String>,
    /// What has been reserved for the record's content.
    #[serde(skip)]
    pub memory: Reservation,
}

/// How far a call has got, in its skill's own units.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    #[schema(value_type = f64)]
    pub progress: Number,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub total: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Progress {
    /// Cuts a long message. Call it only once the message is masked, since the start of a value would not be found.
    pub fn shortened(self) -> Self {
        Self { message: self.message.map(|message| clip(&message, MAX_PROGRESS_CHARS).into()), ..self }
    }
}

impl std::fmt::Display for Progress {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}", self.progress)?;
        self.total.iter().try_for_each(|total| write!(formatter, " of {total}"))?;
        self.message.iter().try_for_each(|message| write!(formatter, ": {message}"))
    }
}

/// Who decided an approval, and when.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// The approval's id.
    pub id: String,
    pub decided_by: String,
    pub decided_at: DateTime<Utc>,
    pub note: Option<String>,
}

/// An approval as it stands now. It is not stored with the record of the call that asked for it.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct RequestedApproval {
    pub id: String,
    /// `pending`, `approved`, `denied`, `used` or `expired`.
    pub status: String,
    pub decided_by: Option<String>,
    pub decided_at: Option<DateTime<Utc>>,
    pub note: Option<String>,
    /// The call that used it.
    pub invocation_id: Option<String>,
}

/// What an admin found out about a call in doubt.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Resolution {
    pub outcome: Finding,
    pub note: String,
    pub resolved_by: String,
    pub resolved_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Applied,
    NotApplied,
}

impl Record {
    /// The id and the `started_at` of a new record. `started_at` is the time inside the id, so that a range of times is
    /// a range of the primary key.
    pub fn new_id() -> (String, DateTime<Utc>) {
        let id = new_id();
        (id.to_string(), time_of(id))
    }

    pub fn principal(&self) -> Principal<'_> {
        Principal { caller: &self.caller, project: &self.project, on_behalf_of: self.on_behalf_of.as_deref() }
    }

    /// The id of the call that ran, which for a replay is not its own. That call holds the attachments.
    pub fn original_id(&self) -> &str {
        self.replay_of.as_ref().unwrap_or(&self.id)
    }

    /// The arguments as the skill got them, or as they were sent if the record has no normalized ones.
    pub fn effective_arguments(&self) -> &JsonText {
        if self.normalized.is_null() { &self.arguments } else { &self.normalized }
    }

    pub fn is_running(&self) -> bool {
        self.status == RUNNING
    }

    pub fn is_dry_run(&self) -> bool {
        self.status == SUCCESS && !self.executed && !self.cached && self.replay_of.is_none()
    }

    /// Sets the status, and the result or the error.
    pub fn conclude(&mut self, result: Result<JsonText, Failure>) {
        self.status = result.as_ref().map_or_else(|failure| failure.code.as_str(), |_| SUCCESS).into();
        (self.result, self.error) = match result {
            Ok(data) => (data, None),
            Err(failure) => (JsonText::NULL, Some(failure)),
        };
    }

    /// Ends the doubt. `data` is the result of a call that was applied.
    pub fn resolve(&mut self, resolution: Resolution, data: JsonText) {
        match (resolution.outcome, &mut self.error) {
            (Finding::NotApplied, Some(failure)) => {
                failure.message = "The call was interrupted, and an admin found that it took no effect.".into();
                failure.retryable = true;
                failure.details.insert("may_have_run".into(), false.into());
            }
            _ => self.conclude(Ok(data)),
        }
        if resolution.outcome == Finding::NotApplied {
            self.budgets.clear();
            self.list_token_budgets();
        }
        (self.in_doubt, self.resolution) = (false, Some(resolution));
    }

    /// Adds the budgets of its tokens to the others. Call it once those have been given back, since tokens never are.
    pub fn list_token_budgets(&mut self) {
        self.budgets.extend(self.usage.iter().flat_map(|usage| usage.budgets.clone()));
    }

    /// The other record that holds this one's result and extra fields where they are large.
    pub(super) fn result_holder(&self) -> Option<&String> {
        self.result_of.as_ref().or(self.replay_of.as_ref())
    }

    /// Whether the result or the extra fields are too large to be stored again for each call that gets them.
    pub fn has_large_result(&self) -> bool {
        self.extra.iter().chain([&self.result]).any(|part| part.size() > INLINE_RESULT_BYTES)
    }

    /// About how much memory the record's content takes.
    pub fn size(&self) -> usize {
        let texts = [&self.arguments, &self.normalized, &self.result].into_iter().chain(&self.extra);
        let others = self.error.as_ref().map_or(0, Failure::size) + self.logs.as_ref().map_or(0, String::len);
        texts.map(JsonText::size).sum::<usize>() + others + FileInfo::bytes_of(&self.files)
    }

    pub fn meta(&self) -> Meta {
        Meta {
            invocation_id: Some(self.id.clone()),
            skill: self.skill.clone(),
            skill_version: self.version.clone(),
            duration_ms: self.duration_ms.unwrap_or_default(),
            attempts: self.attempts,
            cached: self.cached,
            extra: self.extra.clone(),
            ..Meta::default()
        }
    }

    /// Fails if the call's arguments and result have been erased.
    pub fn require_content(&self) -> Result<(), Failure> {
        let message = "The arguments and the result of that call have been erased.";
        if self.erased { Err(Failure::erased(Code::NotFound, message)) } else { Ok(()) }
    }

    pub fn into_envelope(self) -> Envelope {
        let meta = self.meta();
        let result = match self.error {
            _ if self.status == RUNNING => Err(Failure::in_progress(&self.id)),
            Some(failure) => Err(failure),
            None if self.erased => {
                Err(Failure::erased(Code::NotFound, "The call succeeded, and its result has since been erased."))
            }
            None => Ok(self.result),
        };
        Envelope { memory: self.memory, files: self.files, ..Envelope::new(result, meta) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::envelope::Code;

    #[test]
    fn a_call_is_resolved_even_if_its_stored_error_has_lost_its_details() {
        let mut record = Record { error: Some(Failure::new(Code::Timeout, "Too slow.")), ..Record::default() };
        let (note, resolved_by) = ("Checked".into(), "admin".into());
        record.resolve(
            Resolution { outcome: Finding::NotApplied, note, resolved_by, resolved_at: Utc::now() },
            JsonText::NULL,
        );
        assert_eq!(record.error.unwrap().details["may_have_run"], false);
    }
}
