//! The messages between the gateway and a worker. The files in `runners/` are the worker's side.
//!
//! Messages are lines on a socket that is the worker's descriptor 3, so nothing that the skill prints can disturb them.
//! The gateway sends `KIND JSON`. The worker sends `KIND MICROSECONDS JSON`, with the time that it spent on the call.
//!
//! | From | Kind | JSON |
//! |---|---|---|
//! | worker | `ready` | `{context}`: whether `run` takes one |
//! | worker | `broken` | an error report: the skill does not import |
//! | gateway | `call` | `{arguments, context}` |
//! | worker | `call` | `{skill, arguments}`, with an id in place of the time: `context.call` |
//! | gateway | `reply` | `{id, envelope}` |
//! | worker | `result` | what `run` returned |
//! | worker | `raised` | an error report, with the `chains` of exceptions behind it: `run` threw |
//! | worker | `unusable` | an error report: `run` returned something with no JSON form |
//! | gateway | `group` | a deadline, then several calls, with tabs between them: see `group.rs` |
//! | worker | `more` | as `result`, when the group goes on |
//! | worker | `skipped` | null: the group's deadline came before this call |

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error_report::ErrorReport;
use crate::{
    executor::Attempt,
    runtime::{context::ProcessContext, output::exception::Chain},
};

/// The start of a line on which the worker makes a nested call.
pub const NESTED_CALL: &[u8] = b"call ";
/// The start of a result after which the worker goes on with its group.
pub const MORE: &[u8] = b"more ";
/// The whole line with which the worker gives up the rest of its group.
pub const SKIPPED: &[u8] = b"skipped 0 null\n";

/// Writes the JSON of a call. All the workers of a pool have the same encoder.
#[derive(Clone)]
pub struct CallEncoder {
    pub data_dir: Arc<str>,
    /// Whether the skill's `run` takes a context. If it does not, none is sent.
    pub takes_context: bool,
}

impl CallEncoder {
    pub fn encode(&self, attempt: &Attempt, to: &mut Vec<u8>) {
        let context =
            self.takes_context.then_some(ProcessContext { context: attempt.context, data_dir: &self.data_dir });
        serde_json::to_writer(to, &CallMessage { arguments: attempt.arguments, context })
            .expect("JSON values and text always serialize");
    }
}

#[derive(Serialize)]
struct CallMessage<'a> {
    arguments: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<ProcessContext<'a>>,
}

/// A message with which a worker ends its start or a call.
pub enum WorkerReply<'a> {
    Ready(Ready),
    ImportFailed(ErrorReport),
    Result(&'a [u8]),
    Raised(ErrorReport, Causes),
    Unusable(ErrorReport),
}

#[derive(Deserialize)]
pub struct Ready {
    /// Whether the skill's `run` takes a context.
    pub context: bool,
}

/// The exceptions that led to the one that `run` raised. They show whether a request of the skill may have arrived.
#[derive(Deserialize)]
pub struct Causes {
    pub chains: Vec<Chain>,
}

impl<'a> WorkerReply<'a> {
    /// Returns the reply and the time that the worker spent on it. A `skipped` line behind the reply is ignored.
    pub fn parse(line: &'a [u8]) -> Option<(Self, Duration)> {
        let line = line.strip_suffix(SKIPPED).unwrap_or(line);
        let mut parts = line.strip_suffix(b"\n")?.splitn(3, |byte| *byte == b' ');
        let (kind, micros, json) = (parts.next()?, parts.next()?, parts.next()?);
        let report = || serde_json::from_slice(json).ok();
        let message = match kind {
            b"result" | b"more" => Self::Result(json),
            b"raised" => Self::Raised(report()?, serde_json::from_slice(json).ok()?),
            b"unusable" => Self::Unusable(report()?),
            b"ready" => Self::Ready(serde_json::from_slice(json).ok()?),
            b"broken" => Self::ImportFailed(report()?),
            _ => return None,
        };
        Some((message, Duration::from_micros(str::from_utf8(micros).ok()?.parse().ok()?)))
    }
}

/// Whether the buffer holds a `more` that came after its group's deadline, without the `skipped` that has to follow it.
pub fn awaits_skipped(buffer: &[u8]) -> bool {
    buffer.starts_with(MORE) && !buffer.ends_with(SKIPPED)
}
