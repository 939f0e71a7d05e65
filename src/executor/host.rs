//! What an executor may ask of the call path while it runs.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{outcome::Outcome, progress::ProgressFeed};
use crate::{
    config::Config,
    envelope::{Envelope, Failure},
    file_info::FileInfo,
    files::{Files, NewFile},
    json::JsonText,
    memory::{Memory, Reservation},
    principal::Principal,
    schema::OutputSchema,
    skill::{SensitivePath, Skill},
    trust::Caller,
};

/// Completes when the code of an attempt that timed out has stopped. Dropping it sooner must stop a possible write at
/// any cost, because another replica may then start the next one.
pub type StillRunning = BoxFuture<'static, ()>;

/// The call that an attempt belongs to, as its executor sees it.
pub trait Host: Sync {
    fn principal(&self) -> Principal<'_>;

    /// When the call's request arrived.
    fn asked_at(&self) -> chrono::DateTime<chrono::Utc>;

    /// The roles and the allow list of whoever is asking.
    fn caller(&self) -> &Caller;

    /// The settings that were in effect when the call's request arrived.
    fn config(&self) -> &Arc<Config>;

    /// Whether the call still holds its lease, has not been cancelled, and is of a skill that is enabled. An executor asks
    /// just before the skill gets the call, because it may have waited long for a worker.
    ///
    /// After a yes, a possible write cannot be cancelled any more.
    fn may_start(&self) -> bool;

    /// Tells of the call's cancellation, after which the executor must end the attempt as at a timeout. The attempt of an
    /// executor that has not asked for this is dropped instead, and so leaves no logs and cannot keep its place.
    fn watch_cancellation(&self) -> &CancellationToken;

    /// Takes what the skill says of its progress.
    fn progress(&self) -> &ProgressFeed;

    /// The budget from which an executor reserves what it reads, and puts that in its outcome.
    fn memory(&self) -> &Memory;

    /// When this attempt's time is up. Its child calls have this as their deadline.
    fn deadline(&self) -> Instant;

    /// How many workers above this call are waiting for it. Calls at different levels never share a worker, or a
    /// parent could wait for a child that waits for the parent's worker.
    fn nesting_level(&self) -> usize;

    /// Says that the attempt is about to return although the skill's code has not stopped yet. The call then keeps its
    /// place in any order, and its slots, until it has.
    fn keep_place_until(&self, stopped: StillRunning);

    /// Reads the files that the call was given, and makes spools for those that it produces.
    fn files(&self) -> &Files;

    /// The files that the arguments name by their ids, each once. The guards have checked the caller's right to them.
    fn given_files(&self) -> &[FileInfo];

    /// Stores files that this attempt has made, with secrets masked, and lists them in the call's envelope.
    fn attach(&self, files: Vec<NewFile>) -> BoxFuture<'_, Result<Vec<FileInfo>, Failure>>;

    /// Starts a child call at once. It passes the same guards as any other call, and gets a record of its own.
    fn call(&self, child: ChildCall) -> BoxFuture<'static, Envelope>;

    /// Asks a model, within the attempt's time and the call's budgets. The tokens go into the call's record, even if
    /// the future is dropped. The effect says only whether a model may have got the prompt.
    fn complete(&self, request: CompletionRequest) -> BoxFuture<'_, Outcome>;

    /// Gives a child's envelope `bytes` of held memory, so that it can be kept while other children run.
    fn hold(&self, envelope: Envelope, bytes: usize) -> BoxFuture<'_, Result<Envelope, Failure>>;

    /// The skill or built-in tool that a child call with this name would run.
    fn find_skill(&self, name: &str) -> Option<Arc<Skill>>;

    /// A skill of the catalog that the caller may use, or else the error to give the caller.
    fn resolve_skill(&self, name: &str) -> Result<Arc<Skill>, Failure>;

    /// How many calls of a skill can run at once, given its own limit and those of its upstreams.
    fn concurrency_of(&self, skill: &Skill) -> usize;
}

/// A step of a pipeline, or a call that a skill makes with `context.call`.
pub struct ChildCall {
    pub skill: String,
    pub arguments: JsonText,
    /// What has been reserved for the arguments, until the child holds its own.
    pub memory: Reservation,
    /// Absent for `context.call`, whose calls are numbered in the order in which they are made.
    pub step: Option<StepOptions>,
}

/// A prompt skill's prompt, or one that a skill gives to `context.complete`.
pub struct CompletionRequest {
    /// Without one, the first model that the skill may use answers.
    pub model: Option<String>,
    pub prompt: String,
    /// The name of the tags between which the prompt has a caller's text.
    pub data_tag: Option<String>,
    /// Without one, the answer is text.
    pub schema: Option<Arc<OutputSchema>>,
    /// What has been reserved for the prompt so far.
    pub memory: Reservation,
}

pub struct StepOptions {
    /// The step's number, followed by the item's index under `for_each`, as in `2[7]`.
    pub position: String,
    /// The fields of the step's envelope that a later step takes as an `x-sensitive` argument.
    pub sensitive_result: Vec<SensitivePath>,
}
