//! The gateway's handle on one worker: a warm Python or Node process that has imported one skill.

use std::{io, os::unix::net::UnixStream as StdUnixStream, path::Path, sync::Arc, time::Duration};

use bytes::BytesMut;
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::{
    error_report::ErrorReport,
    protocol::{self, CallEncoder, NESTED_CALL, SKIPPED, WorkerReply},
};
use crate::{
    config::Limits,
    envelope::{Envelope, Failure},
    executor::{Attempt, ChildCall, Outcome},
    runtime::{
        capture::{Capture, Excerpt},
        launch::{Launcher, cannot_start},
        output::{self, exception},
        process::{self, EXIT_WAIT, Process},
    },
    skill::{Diagnostic, Run, Skill},
};

/// Starts the Python runner. The last argument is the runners' directory, and the one before it is the skill's file.
const PYTHON_MAIN: &str = "import sys; sys.path.append(sys.argv.pop()); import skillgate_worker as w; w.main()";
/// How many nested calls of one worker run at once. Further ones wait in its socket.
const MAX_NESTED_CALLS: usize = 32;
/// How long a call runs before the gateway also watches for the worker's exit. Watching takes two system calls, which
/// a quick call is spared.
const EXIT_WATCH_DELAY: Duration = Duration::from_millis(50);
/// After each call, a buffer that has grown beyond this size is shrunk to it.
const KEPT_BUFFER_BYTES: usize = 64 * 1024;
/// A message may be this much longer than `limits.result`. That leaves room for its kind and time, and for an error
/// report however small the limit is.
const MESSAGE_OVERHEAD_BYTES: usize = 32 * 1024;

/// Dropping a worker kills its process group.
pub struct Worker {
    process: Process,
    pub(super) channel: UnixStream,
    /// The process's stdout and stderr, which become the logs of the call in progress.
    output: Capture,
    /// Holds the message to send, and then the reply to it.
    pub(super) buffer: Vec<u8>,
    pub(super) encoder: CallEncoder,
    /// Whether the next call has been sent already as a part of a group, so that `call` only reads its reply.
    pub(super) is_call_sent: bool,
}

/// Why a worker did not start.
pub struct StartError {
    pub diagnostic: Diagnostic,
    pub logs: String,
}

impl From<Diagnostic> for StartError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { diagnostic, logs: String::new() }
    }
}

/// How a call to a worker ended, and so whether the worker can be used again.
pub enum CallResult {
    /// The worker answered, and can take another call. `busy` is how long the call took by the worker's own clock.
    Answered { outcome: Outcome, busy: Duration },
    /// The gateway killed the worker, because the call timed out or its result was too large.
    Killed(Outcome),
    /// The worker died or broke the protocol during the call.
    Crashed(Outcome),
    /// The worker died without reading the call.
    Undelivered,
    /// The worker left the call out of its group, and can take another.
    Skipped,
}

/// Why no reply could be read.
enum ChannelError {
    /// The worker died without reading the call.
    Undelivered,
    /// The worker exited or closed its socket, and may have read the call first.
    Closed,
    /// The reply is larger than the limit.
    TooLarge,
}

impl Worker {
    /// Starts a worker and waits until it has imported the skill. `project` is `None` for the import check, whose
    /// worker has no project's data and must not be given calls.
    pub async fn start(
        launcher: &Launcher,
        skill: &Arc<Skill>,
        project: Option<&str>,
    ) -> Result<Box<Self>, StartError> {
        let launch = launcher.launch(skill, project).await?;
        let runners = &launcher.dirs.runners;
        let (mut command, entry);
        match &skill.run {
            Run::Python(file) => {
                (command, entry) = (launch.command(launch.python()?), file);
                command.args(["-I", "-B", "-u", "-X", "utf8", "-c", PYTHON_MAIN]).arg(entry).arg(runners);
            }
            Run::Node(file) => {
                (command, entry) = (launch.command(launch.node()?), file);
                command.arg(runners.join("worker.cjs")).arg(entry);
            }
            _ => unreachable!("only Python and Node skills have workers"),
        }
        let spawn = || {
            let (output, writer) = Capture::new(Excerpt::new(launcher.config.limits.logs.0, "limits.logs"))?;
            command.stdout(writer.try_clone()?).stderr(writer);
            let (ours, theirs) = StdUnixStream::pair()?;
            ours.set_nonblocking(true)?;
            let channel = UnixStream::from_std(ours)?;
            let encoder = CallEncoder { data_dir: launch.data_dir.to_string_lossy().into(), takes_context: true };
            let process = launch.spawn(command, Some(theirs.into()))?;
            Ok(Box::new(Self { process, channel, output, buffer: Vec::new(), encoder, is_call_sent: false }))
        };
        let mut worker = spawn().map_err(cannot_start)?;
        match worker.wait_until_ready(entry, launcher.config.workers.start_timeout).await {
            Ok(()) => Ok(worker),
            Err(diagnostic) => Err(StartError { diagnostic, logs: worker.output.take_text() }),
        }
    }

    async fn wait_until_ready(&mut self, entry: &Path, limit: Duration) -> Result<(), Diagnostic> {
        let entry = entry.to_string_lossy();
        let Ok(received) = timeout(limit, self.exchange(MESSAGE_OVERHEAD_BYTES)).await else {
            let limit = humantime::format_duration(limit);
            return Err(Diagnostic::error("import-timeout", format!("importing it takes more than {limit}"))
                .at(entry, None)
                .hint("move slow work into `run`, or raise the `workers.start_timeout` setting"));
        };
        let report = match received.ok().and_then(|()| WorkerReply::parse(&self.buffer)) {
            Some((WorkerReply::Ready(ready), _)) => {
                self.encoder.takes_context = ready.context;
                self.output.take_text();
                return Ok(());
            }
            Some((WorkerReply::ImportFailed(report), _)) => Some(report),
            _ => None,
        };
        let how_it_ended = self.describe_exit().await;
        let logs = self.output.take_text();
        let report = report.unwrap_or_else(|| ErrorReport::from_exit(&how_it_ended, &logs));
        // The logs go back, because `start` returns them too.
        self.output.excerpt.push(logs.as_bytes());
        Err(report.into_diagnostic(&entry, &logs))
    }

    /// Makes one attempt. Unless it ends in `Answered` or `Skipped`, the worker must be dropped.
    pub async fn call(&mut self, attempt: &Attempt<'_>, limits: &Limits) -> CallResult {
        if !self.is_call_sent {
            self.begin_message(b"call ");
            self.encoder.encode(attempt, &mut self.buffer);
            self.buffer.push(b'\n');
        }
        let failure = match timeout(attempt.timeout, self.send_call(attempt, limits)).await {
            Ok(Ok(())) if self.buffer == SKIPPED => return CallResult::Skipped,
            Ok(Ok(())) => match self.parse_reply(limits) {
                Some((outcome, busy)) => {
                    self.buffer.clear();
                    self.buffer.shrink_to(KEPT_BUFFER_BYTES);
                    return CallResult::Answered { outcome: self.attach_logs(outcome), busy };
                }
                None => process::crashed("wrote to descriptor 3, which belongs to the gateway"),
            },
            Ok(Err(ChannelError::Undelivered)) => return CallResult::Undelivered,
            Ok(Err(ChannelError::Closed)) => process::crashed(&self.describe_exit().await),
            Ok(Err(ChannelError::TooLarge)) => return self.kill(Outcome::unusable(output::too_large(limits))),
            Err(_) => return self.kill(Outcome::unknown(process::timed_out(attempt.timeout))),
        };
        self.process.kill();
        CallResult::Crashed(self.attach_logs(Outcome::unknown(failure)))
    }

    /// Starts a message to the worker in the buffer.
    pub(super) fn begin_message(&mut self, kind: &[u8]) {
        // What a thread of the skill has printed between two calls belongs to neither.
        self.output.discard();
        self.buffer.clear();
        self.buffer.extend(kind);
    }

    /// Returns `None` if the buffer holds anything other than the reply to a call.
    fn parse_reply(&self, limits: &Limits) -> Option<(Outcome, Duration)> {
        let (reply, busy) = WorkerReply::parse(&self.buffer)?;
        let outcome = match reply {
            WorkerReply::Result(json) => output::parse(json, limits),
            WorkerReply::Raised(report, causes) => {
                output::failed(report.into_failure(), exception::leaves_doubt(&causes.chains))
            }
            WorkerReply::Unusable(report) => Outcome::unusable(output::unusable(report.message)),
            WorkerReply::Ready(_) | WorkerReply::ImportFailed(_) => return None,
        };
        Some((outcome, busy))
    }

    /// Sends the call that is in the buffer, serves its nested calls, and leaves the worker's reply in the buffer.
    async fn send_call(&mut self, attempt: &Attempt<'_>, limits: &Limits) -> Result<(), ChannelError> {
        let max_bytes = (limits.result.0 as usize).saturating_add(MESSAGE_OVERHEAD_BYTES);
        self.exchange(max_bytes).await?;
        if self.buffer.starts_with(NESTED_CALL) {
            Box::pin(self.serve_nested_calls(attempt, limits, max_bytes)).await
        } else {
            Ok(())
        }
    }

    /// Runs the worker's nested calls and sends it their envelopes, until the buffer starts with another kind of
    /// message.
    async fn serve_nested_calls(
        &mut self,
        attempt: &Attempt<'_>,
        limits: &Limits,
        max_bytes: usize,
    ) -> Result<(), ChannelError> {
        let Self { process, channel, output, buffer, .. } = self;
        let ((mut reader, mut writer), mut replies) = (channel.split(), BytesMut::new());
        // The first `searched` bytes of the buffer are known to hold no line break.
        let (mut running, mut searched) = (FuturesUnordered::new(), 0);
        loop {
            while running.len() < MAX_NESTED_CALLS && searched < buffer.len() {
                let end = buffer[searched..].iter().position(|byte| *byte == b'\n').map(|at| searched + at);
                let Some(end) = end else {
                    searched = buffer.len();
                    break;
                };
                let Some((id, envelope)) = start_nested_call(&buffer[..end], attempt, limits) else { return Ok(()) };
                running.push(async move { json!({"id": id, "envelope": envelope.await}) });
                buffer.drain(..=end);
                searched = 0;
            }
            buffer.reserve(4096);
            tokio::select! {
                Some(reply) = running.next() => replies.extend_from_slice(format!("reply {reply}\n").as_bytes()),
                sent = writer.write_buf(&mut replies), if !replies.is_empty() => {
                    sent.map_err(|_| ChannelError::Closed)?;
                }
                read = reader.read_buf(buffer), if running.len() < MAX_NESTED_CALLS => match read {
                    Ok(1..) if buffer.len() > max_bytes => return Err(ChannelError::TooLarge),
                    Ok(1..) => {}
                    Ok(0) | Err(_) => return Err(ChannelError::Closed),
                },
                _ = process.exited() => return Err(ChannelError::Closed),
                () = output.read() => {}
            }
        }
    }

    /// Sends the buffer and replaces it with the worker's next line. What the worker prints meanwhile is collected.
    async fn exchange(&mut self, max_bytes: usize) -> Result<(), ChannelError> {
        let Self { process, channel, output, buffer, is_call_sent, .. } = self;
        let mut send_and_receive = std::pin::pin!(async {
            if !std::mem::take(is_call_sent) {
                channel.write_all(buffer).await.map_err(|_| ChannelError::Undelivered)?;
                buffer.clear();
            }
            while buffer.last() != Some(&b'\n') || protocol::awaits_skipped(buffer) {
                buffer.reserve(4096);
                match channel.read_buf(buffer).await {
                    Ok(1..) if buffer.len() > max_bytes => return Err(ChannelError::TooLarge),
                    Ok(1..) => {}
                    // Linux resets a socket whose other end closed with bytes unread. The worker acts only on a whole
                    // line, so this proves that the skill did not run, at no cost to the calls that do.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset && buffer.is_empty() => {
                        return Err(ChannelError::Undelivered);
                    }
                    Ok(0) | Err(_) => return Err(ChannelError::Closed),
                }
            }
            Ok(())
        });
        let mut exited = std::pin::pin!(async {
            tokio::time::sleep(EXIT_WATCH_DELAY).await;
            process.exited().await
        });
        loop {
            tokio::select! {
                biased;
                received = &mut send_and_receive => return received,
                // A child of the worker may hold the socket open until `exited` has killed it, so the read gets a
                // moment more to find a last reply or the socket's end.
                _ = &mut exited => {
                    return timeout(EXIT_WAIT, send_and_receive).await.unwrap_or(Err(ChannelError::Closed));
                }
                () = output.read() => {}
            }
        }
    }

    /// Waits briefly for the process to exit, and says how it ended.
    async fn describe_exit(&mut self) -> String {
        process::describe_exit(timeout(EXIT_WAIT, self.process.exited()).await.ok().flatten())
    }

    fn kill(&mut self, outcome: Outcome) -> CallResult {
        self.process.kill();
        CallResult::Killed(self.attach_logs(outcome))
    }

    fn attach_logs(&mut self, outcome: Outcome) -> Outcome {
        outcome.with_logs(self.output.take_text())
    }

    /// Kills the worker and waits briefly for it to be gone.
    pub async fn end(mut self: Box<Self>) {
        self.process.kill_and_wait().await;
    }
}

/// Starts the nested call that a line asks for, and returns its id and its envelope. Any other line gives `None`.
fn start_nested_call(line: &[u8], attempt: &Attempt, limits: &Limits) -> Option<(u64, BoxFuture<'static, Envelope>)> {
    #[derive(Deserialize)]
    struct NestedCall {
        skill: String,
        #[serde(default, deserialize_with = "crate::json::exact::value")]
        arguments: Value,
    }
    let (id, call) = str::from_utf8(line.strip_prefix(NESTED_CALL)?).ok()?.split_once(' ')?;
    let id = id.parse().ok()?;
    Some(match crate::json::parse_into(call.as_bytes(), limits.nesting) {
        Ok(NestedCall { skill, arguments }) => (id, attempt.host.call(ChildCall { skill, arguments, step: None })),
        Err(error) => {
            let message = format!("`context.call` takes a skill's name and its arguments: {error}.");
            (id, Box::pin(std::future::ready(Failure::invalid(message).into())))
        }
    })
}
