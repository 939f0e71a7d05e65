//! The one shape of every answer to a call and of every error.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{
    file_info::FileInfo,
    json::{JsonText, JsonView, exact, tree_bytes},
    memory::{NoMemory, Reservation},
};

const MAX_DETAIL_VALUES: usize = 10_000;

/// The answer to one call, and the body of every error.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Envelope {
    pub success: bool,
    /// What the skill returned. Null after an error.
    #[schema(value_type = Value)]
    pub data: JsonText,
    pub error: Option<Failure>,
    /// The files that the call produced. Absent when there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileInfo>,
    pub meta: Meta,
    /// What has been reserved for the envelope's content.
    #[serde(skip)]
    pub memory: Reservation,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Meta {
    /// The record of this call, or of the call that it replays. Null when there is none.
    pub invocation_id: Option<String>,
    pub skill: Option<String>,
    pub skill_version: Option<String>,
    pub duration_ms: f64,
    pub attempts: u32,
    pub replayed: bool,
    pub cached: bool,
    /// Present when the call was only validated, and `data` is its normalized arguments.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
    /// In a dry run, the names of the policies that match the call. Absent when there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// Present in a dry run when the call would need an approval.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_approval: bool,
    /// Fields that the skill returned beside its `data`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Map<String, Value>>)]
    pub extra: Option<JsonText>,
    /// Past this many characters a model gets a digest of the data. With `None` it always gets the whole.
    #[serde(skip)]
    pub result_chars: Option<usize>,
    /// Whether MCP clients are given a schema for the skill's results, and so demand structured content.
    #[serde(skip)]
    pub lists_output_schema: bool,
    /// Whether the data no longer fits that schema, because it was masked or comes from an earlier revision.
    #[serde(skip)]
    pub breaks_output_schema: bool,
    /// Whether the call's record lacks a sensitive value that this answer may have.
    #[serde(skip)]
    pub differs_from_record: bool,
}

impl Envelope {
    pub fn new(result: Result<JsonText, Failure>, meta: Meta) -> Self {
        let (data, error) = result.map_or_else(|failure| (JsonText::NULL, Some(failure)), |data| (data, None));
        Self { success: error.is_none(), data, error, files: Vec::new(), meta, memory: Reservation::default() }
    }

    /// About how much memory the envelope's content takes.
    pub fn size(&self) -> usize {
        let extra = self.meta.extra.as_ref().map_or(0, JsonText::size);
        self.data.size() + extra + FileInfo::bytes_of(&self.files) + self.error.as_ref().map_or(0, Failure::size)
    }

    pub fn code(&self) -> Option<Code> {
        self.error.as_ref().map(|failure| failure.code)
    }
}

impl From<Failure> for Envelope {
    fn from(failure: Failure) -> Self {
        Self::new(Err(failure), Meta::default())
    }
}

/// A pause in whole seconds, as a message and the `Retry-After` header both give it. It is never 0.
pub fn seconds_to_wait(pause: Duration) -> u64 {
    pause.as_millis().div_ceil(1000).max(1) as u64
}

impl From<NoMemory> for Failure {
    fn from(_: NoMemory) -> Self {
        let message = "The gateway has no memory free for this now (`limits.memory`). Try again in a few seconds.";
        Self::new(Code::Overloaded, message).with_retry_after(Duration::from_secs(1))
    }
}

/// Why a request failed, in words that a model can act on.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    /// Whether sending the same request again is safe and may succeed.
    pub retryable: bool,
    /// What was wrong, what is accepted, and what to do next.
    pub message: String,
    #[schema(value_type = Object)]
    #[serde(deserialize_with = "exact::object")]
    pub details: Box<Map<String, Value>>,
    /// Whether the skill raised an exception or exited with an error, instead of returning this failure.
    #[serde(skip)]
    pub was_raised: bool,
    /// Whether that was an exception which the skill's own code did not raise on purpose, such as a bug or a library's
    /// error. It says nothing of how far the skill had got.
    #[serde(skip)]
    pub is_accident: bool,
    /// Whether that was the error of a `context.complete`, which says nothing of the services that the skill uses.
    #[serde(skip)]
    pub is_from_completion: bool,
    /// Whether this failure tells the caller that a write may have run. Callers read that in `details.may_have_run`.
    #[serde(skip)]
    pub is_in_doubt: bool,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            retryable: code.is_retryable(),
            message: message.into(),
            details: Box::default(),
            was_raised: false,
            is_accident: false,
            is_from_completion: false,
            is_in_doubt: false,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidRequest, message)
    }

    pub fn with(mut self, detail: &str, value: impl Into<Value>) -> Self {
        self.details.insert(detail.into(), value.into());
        self
    }

    /// The approval that the call waits for, or that was denied.
    pub fn approval_id(&self) -> Option<&str> {
        self.details.get("approval_id")?.as_str()
    }

    /// The call that the failure points to, such as the one that is still in progress.
    pub fn invocation_id(&self) -> Option<&str> {
        self.details.get("invocation_id")?.as_str()
    }

    /// The possible writes that a failed pipeline or skill had made through other skills.
    pub fn writes(&self) -> Option<&Vec<Value>> {
        self.details.get("writes")?.as_array()
    }

    /// Adds a detail that comes from outside. One with very many values is given as a string that holds its JSON,
    /// because the details are a tree.
    pub fn with_json(self, detail: &str, value: JsonView) -> Self {
        match value.tree_size().values > MAX_DETAIL_VALUES {
            true => self.with(detail, value.json()),
            false => self.with(detail, value.to_value()),
        }
    }

    /// About how much memory the failure takes.
    pub fn size(&self) -> usize {
        self.message.len() + self.details.values().map(tree_bytes).sum::<usize>()
    }

    /// Drops the details that a skill returned with its error, which are the ones that can be large.
    pub fn drop_skills_output(&mut self) {
        self.details.retain(|name, _| name != "data" && name != "extra");
        self.details.insert("output_is_cut".into(), true.into());
    }

    pub fn retryable(self, retryable: bool) -> Self {
        Self { retryable, ..self }
    }

    /// Becomes the `Retry-After` header, and the least pause before the gateway's own retry.
    pub fn with_retry_after(self, pause: Duration) -> Self {
        self.with("retry_after_ms", u64::try_from(pause.as_millis()).unwrap_or(u64::MAX))
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.details.get("retry_after_ms")?.as_u64().map(Duration::from_millis)
    }

    /// The value of the `Retry-After` header.
    pub fn retry_after_seconds(&self) -> Option<u64> {
        self.retry_after().map(seconds_to_wait)
    }

    pub fn in_progress(invocation_id: &str) -> Self {
        let message = "The call is still running. Do not start it again: ask for its result later, by repeating it \
                       under the same idempotency key or by its invocation id.";
        Self::new(Code::InProgress, message).with("invocation_id", invocation_id)
    }

    /// The answer in place of data that has been erased.
    pub fn erased(code: Code, message: impl Into<String>) -> Self {
        Self::new(code, message).retryable(false).with("erased", true)
    }

    /// The failure of a running call that the gateway lost track of. `cause` is a sentence that says why.
    pub fn interrupted(cause: &str, invocation_id: &str, possible_write: bool) -> Self {
        let message = format!("The call was interrupted. {cause}");
        if possible_write {
            Self::new(Code::OutcomeUnknown, message).in_doubt(invocation_id)
        } else {
            Self::new(Code::InternalError, message + " It has changed nothing, so call it again.").retryable(true)
        }
    }

    /// Turns this into the failure of a possible write that may have been applied, which nobody should retry.
    pub fn in_doubt(mut self, invocation_id: &str) -> Self {
        if self.is_in_doubt {
            return self;
        }
        if !self.message.ends_with(['.', '!', '?', '。']) {
            self.message.push('.');
        }
        self.message +=
            " It may or may not have taken effect. Do not call it again: tell the user that it must be checked.";
        self.details.shift_remove("retry_after_ms");
        self.is_in_doubt = true;
        self.retryable(false).with("may_have_run", true).with("invocation_id", invocation_id)
    }

    /// Sets the flags that JSON does not carry, in a failure that was read from the database.
    pub fn with_stored_flags(self) -> Self {
        let was_raised = ["exception", "exit_code"].iter().any(|detail| self.details.contains_key(*detail));
        Self { was_raised, is_in_doubt: self.details.get("may_have_run") == Some(&Value::Bool(true)), ..self }
    }

    pub fn raised(self) -> Self {
        Self { was_raised: true, ..self }
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    SkillError,
    InvalidRequest,
    IdempotencyKeyRequired,
    Unauthenticated,
    Forbidden,
    ApprovalDenied,
    PolicyDenied,
    UnknownSkill,
    NotFound,
    InProgress,
    OutcomeUnknown,
    Skipped,
    RepeatedCall,
    Cancelled,
    FileInUse,
    TooLarge,
    RateLimited,
    BudgetExceeded,
    InvalidArguments,
    IdempotencyKeyReused,
    ConfirmationRequired,
    InternalError,
    SkillCrashed,
    InvalidOutput,
    Timeout,
    SkillUnavailable,
    Overloaded,
    StoreUnavailable,
}

impl Code {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::SkillError => 200,
            Self::InvalidRequest | Self::IdempotencyKeyRequired => 400,
            Self::Unauthenticated => 401,
            Self::Forbidden | Self::ApprovalDenied | Self::PolicyDenied => 403,
            Self::UnknownSkill | Self::NotFound => 404,
            Self::InProgress
            | Self::OutcomeUnknown
            | Self::Skipped
            | Self::RepeatedCall
            | Self::Cancelled
            | Self::FileInUse => 409,
            Self::TooLarge => 413,
            Self::InvalidArguments | Self::IdempotencyKeyReused => 422,
            Self::ConfirmationRequired => 428,
            Self::RateLimited | Self::BudgetExceeded => 429,
            Self::InternalError => 500,
            Self::SkillCrashed | Self::InvalidOutput => 502,
            Self::SkillUnavailable | Self::Overloaded | Self::StoreUnavailable => 503,
            Self::Timeout => 504,
        }
    }

    fn is_retryable(self) -> bool {
        use Code::*;
        matches!(
            self,
            InProgress
                | Skipped
                | RateLimited
                | BudgetExceeded
                | SkillCrashed
                | Timeout
                | Overloaded
                | StoreUnavailable
        )
    }
}
