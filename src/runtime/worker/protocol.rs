//! The messages between the gateway and a worker. The files in `runners/` are the worker's side.
//!
//! Messages are lines on two pipes, so nothing that the skill prints can disturb them. The worker reads `KIND ID JSON`
//! from its descriptor 4, and writes `KIND ID NUMBER JSON` to its descriptor 3. `ID` names a call, and is 0 before the
//! first. A worker is sent no more calls at once than it has places, and may answer in any order.
//!
//! | From | Kind | Number | JSON |
//! |---|---|---|---|
//! | worker | `ready` | 0 | see [`Ready`] |
//! | worker | `broken` | 0 | an error report: the skill does not import |
//! | gateway | `alone`, `read` or `write` | | a call: the fields of `Call` in [`call_line`] |
//! | worker | `log` | 0 | not JSON, but what the call printed, in hexadecimal |
//! | worker | `progress` | 0 | `{progress, total, message}`: `context.progress` |
//! | worker | `call` | counts the nested calls | `{skill, arguments}`: `context.call` |
//! | worker | `attach` | the same count | `{copy, name, media_type}`: `context.attach` |
//! | worker | `complete` | the same count | `{prompt, schema, model}`: `context.complete` |
//! | gateway | `reply` | | `{number, envelope}`. The envelope's data is the result, the file or the answer |
//! | worker | `result` | microseconds spent | what `run` returned |
//! | worker | `raised` | the same | an error report, with the `chains` of exceptions behind it: `run` threw |
//! | worker | `unusable` | the same | an error report: `run` returned something with no JSON form |
//! | worker | `invalid` | the same | `[[path, message], ...]`: the function's own types refuse the arguments |
//! | gateway | `cancel` | | null: nobody waits for the call any more |
//! | worker | `stopped` | 0 | null: nothing that the cancelled call started runs any more |
//!
//! A call that is `alone` has the worker to itself, because its skill's `calls_per_worker` is 1. It sends no `log` and
//! gets no `cancel`. The worker's output is its logs, and the worker is killed to stop it.
//!
//! A file's content never crosses the pipes. A call's `files` maps the path of each read-only copy in its arguments to
//! the stored file. To attach one, the worker copies the content into the `output_dir` of its setup, under a name that
//! is the number `copy`, and deletes that once it has the reply. So it is the confined worker, and not the gateway,
//! that opens a path of the skill's choice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{completions::FailedCompletions, error_report::ErrorReport};
use crate::{
    config::Limits,
    envelope::{Envelope, Failure},
    executor::{Attempt, Outcome},
    file_info::FileInfo,
    json::JsonText,
    runtime::{
        context::ProcessContext,
        files::InputCopies,
        output::{self, exception},
    },
    schema,
    skill::Skill,
    task::off_async_threads,
};

/// How many `call`, `attach` and `complete` messages of one call may be unanswered. The runners hold further ones back.
pub const MAX_NESTED_CALLS: usize = 32;

/// Names a call among those of its worker.
pub type CallId = u64;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Ready {
    /// Whether the skill's `run` takes a context. If it does not, none is sent.
    pub takes_context: bool,
    /// Whether Python runs `run` as a task, which can be cancelled, rather than on a thread.
    pub is_async: bool,
    /// The module's functions, if the worker was asked to describe them.
    pub functions: Value,
    /// The most bytes that Node lets its heap take. Python has no such limit.
    pub heap_limit: Option<u64>,
}

/// A line from a worker.
pub struct WorkerMessage<'a> {
    pub kind: MessageKind,
    pub id: CallId,
    pub number: u64,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
pub enum MessageKind {
    Ready,
    Broken,
    Log,
    Progress,
    Ask(AskKind),
    Answer(AnswerKind),
    Stopped,
}

/// What a running call asks of the gateway, which answers with a `reply`.
#[derive(Clone, Copy, PartialEq)]
pub enum AskKind {
    NestedCall,
    Attach,
    Complete,
}

/// How `run` ended.
#[derive(Clone, Copy, PartialEq)]
pub enum AnswerKind {
    Result,
    Raised,
    Unusable,
    Invalid,
}

impl<'a> WorkerMessage<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let mut parts = line.splitn(4, |byte| *byte == b' ');
        let kind = match parts.next()? {
            b"ready" => MessageKind::Ready,
            b"broken" => MessageKind::Broken,
            b"log" => MessageKind::Log,
            b"progress" => MessageKind::Progress,
            b"call" => MessageKind::Ask(AskKind::NestedCall),
            b"attach" => MessageKind::Ask(AskKind::Attach),
            b"complete" => MessageKind::Ask(AskKind::Complete),
            b"result" => MessageKind::Answer(AnswerKind::Result),
            b"raised" => MessageKind::Answer(AnswerKind::Raised),
            b"unusable" => MessageKind::Answer(AnswerKind::Unusable),
            b"invalid" => MessageKind::Answer(AnswerKind::Invalid),
            b"stopped" => MessageKind::Stopped,
            _ => return None,
        };
        let mut number = || str::from_utf8(parts.next()?).ok()?.parse().ok();
        Some(Self { kind, id: number()?, number: number()?, payload: parts.next()? })
    }
}

impl AnswerKind {
    /// Returns `None` if a report cannot be read.
    pub fn outcome(self, json: &[u8], completions: &FailedCompletions, limits: &Limits) -> Option<Outcome> {
        /// The exceptions that led to the one that `run` raised. They show whether a request may have arrived.
        #[derive(Deserialize)]
        struct Causes {
            chains: Vec<exception::Chain>,
        }
        let report = || serde_json::from_slice::<ErrorReport>(json).ok();
        Some(match self {
            Self::Result => output::parse(json, limits),
            Self::Raised => {
                let Causes { chains } = serde_json::from_slice(json).ok()?;
                let report = report()?;
                let may_have_run = report.was_cancelled() || exception::leaves_doubt(&chains);
                let is_accident = !report.is_deliberate;
                let failure = report.completion.and_then(|number| completions.escaped(number, may_have_run));
                output::failed(
                    failure.unwrap_or_else(|| Failure { is_accident, ..report.into_failure() }),
                    may_have_run,
                )
            }
            Self::Unusable => Outcome::unusable(output::unusable(report()?.message)),
            Self::Invalid => Outcome::not_started(schema::refusal(serde_json::from_slice(json).ok()?)),
        })
    }
}

/// With no `data_dir`, no context is sent.
pub fn call_line(
    id: CallId,
    skill: &Skill,
    attempt: &Attempt,
    copies: &InputCopies,
    data_dir: Option<&str>,
) -> Vec<u8> {
    #[derive(Serialize)]
    struct Call<'a> {
        arguments: &'a JsonText,
        #[serde(skip_serializing_if = "Option::is_none")]
        context: Option<ProcessContext<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        function: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        is_async: Option<bool>,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        files: &'a BTreeMap<String, FileInfo>,
        /// The secrets that the worker takes out of the context when the call ends.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        per_call: Vec<&'a String>,
    }
    let context = data_dir.map(|data_dir| ProcessContext { context: attempt.context, data_dir });
    let (function, is_async) = skill.function.as_ref().map(|function| (&*function.name, function.is_async)).unzip();
    let kind = match skill.calls_per_worker {
        1 => "alone",
        _ if skill.is_possible_write() => "write",
        _ => "read",
    };
    let arguments = &*copies.with_paths(skill, attempt.arguments);
    let per_call = attempt.context.per_call_secrets().collect();
    line(kind, id, Call { arguments, context, function, is_async, files: &copies.files, per_call }, arguments.size())
}

pub fn reply_line(id: CallId, number: u64, envelope: &Envelope) -> Vec<u8> {
    #[derive(Serialize)]
    struct Reply<'a> {
        number: u64,
        envelope: &'a Envelope,
    }
    line("reply", id, Reply { number, envelope }, envelope.size())
}

pub fn cancel_line(id: CallId) -> Vec<u8> {
    line("cancel", id, (), 0)
}

/// `content_bytes` is the size of the payload's part that may be large.
fn line(kind: &str, id: CallId, payload: impl Serialize, content_bytes: usize) -> Vec<u8> {
    let mut line = Vec::with_capacity(content_bytes + 512);
    line.extend([kind.as_bytes(), b" ", id.to_string().as_bytes(), b" "].into_iter().flatten());
    off_async_threads(content_bytes, || serde_json::to_writer(&mut line, &payload))
        .expect("JSON values and text always serialize");
    line.push(b'\n');
    line
}
