//! A warm Python or Node process that has imported one skill, and the protocol spoken with it.
//!
//! Messages are lines on a socket that is the worker's descriptor 3, so nothing that the skill prints can disturb them.
//! The gateway sends `KIND JSON`. The worker sends `KIND MICROSECONDS JSON`, with the time that it spent on the call.
//!
//! | From | Kind | JSON |
//! |---|---|---|
//! | worker | `ready` | `{context}`: whether `run` takes one |
//! | worker | `broken` | a fault: the skill does not import |
//! | gateway | `call` | `{arguments, context}` |
//! | worker | `call` | `{skill, arguments}`, with an id in place of the time: `context.call` |
//! | gateway | `reply` | `{id, envelope}` |
//! | worker | `result` | what `run` returned |
//! | worker | `raised` | a fault, with the `chains` of exceptions behind it: `run` threw |
//! | worker | `unusable` | a fault: `run` returned something with no JSON form |
//! | gateway | `group` | a deadline, then several calls, with tabs between them: see `group.rs` |
//! | worker | `more` | as `result`, when the group goes on |
//! | worker | `skipped` | null: the group's deadline came before this call |

pub mod group;

use std::{io, os::unix::net::UnixStream as StdUnixStream, path::Path, sync::Arc, time::Duration};

use bytes::BytesMut;
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::{
    capture::{Capture, Excerpt},
    context::FullContext,
    fault::Fault,
    launch::{Launcher, cannot_start},
    output::{
        self,
        exception::{self, Chain},
    },
    process::{self, LAST_WORDS, Process},
};
use crate::{
    config::Limits,
    envelope::{Envelope, Failure},
    executor::{Attempt, ChildCall, Outcome},
    skill::{Diagnostic, Run, Skill},
};

const PYTHON_MAIN: &str = "import sys; sys.path.append(sys.argv.pop()); import skillgate_worker as w; w.main()";
const NESTED: &[u8] = b"call ";
/// Further calls of one worker wait in its socket.
const NESTED_AT_ONCE: usize = 32;
const UNWATCHED: Duration = Duration::from_millis(50);
/// A buffer that grew past this for one call is given back.
const KEPT_BUFFER: usize = 64 * 1024;
/// Room for a message's kind and time, and for a fault under the smallest `limits.result`.
const FRAMING: usize = 32 * 1024;

pub struct Worker {
    process: Process,
    channel: UnixStream,
    output: Capture,
    buffer: Vec<u8>,
    pub calling: Calling,
    /// The next call has been sent already, in a group.
    is_sent: bool,
}

/// How calls are written, which is the same for all the workers of a pool.
#[derive(Clone)]
pub struct Calling {
    data_dir: Arc<str>,
    takes_context: bool,
}

impl Calling {
    fn write(&self, attempt: &Attempt, to: &mut Vec<u8>) {
        let context = self.takes_context.then_some(FullContext { context: attempt.context, data_dir: &self.data_dir });
        serde_json::to_writer(to, &Call { arguments: attempt.arguments, context })
            .expect("JSON values and text always serialize");
    }
}

/// Why a worker did not start.
#[derive(Clone)]
pub struct Broken {
    pub diagnostic: Diagnostic,
    pub logs: String,
}

impl From<Diagnostic> for Broken {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { diagnostic, logs: String::new() }
    }
}

pub enum Called {
    /// The worker can take another call. `busy` is the time by its own clock.
    Answered {
        ran: Outcome,
        busy: Duration,
    },
    /// The gateway ended the worker.
    Stopped(Outcome),
    Crashed(Outcome),
    /// The worker died without reading the call.
    Undelivered,
    /// The worker left the call out of its group, and can take another.
    Skipped,
}

/// Why no message came.
enum Silence {
    Undelivered,
    Closed,
    TooLarge,
}

#[derive(Serialize)]
struct Call<'a> {
    arguments: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<FullContext<'a>>,
}

enum Message<'a> {
    Ready(Ready),
    Broken(Fault),
    Result(&'a [u8]),
    Raised(Fault, Causes),
    Unusable(Fault),
}

#[derive(Deserialize)]
struct Ready {
    context: bool,
}

#[derive(Deserialize)]
struct Causes {
    chains: Vec<Chain>,
}

impl<'a> Message<'a> {
    fn parse(line: &'a [u8]) -> Option<(Self, Duration)> {
        let line = line.strip_suffix(group::SKIPPED).unwrap_or(line);
        let mut parts = line.strip_suffix(b"\n")?.splitn(3, |byte| *byte == b' ');
        let (kind, micros, json) = (parts.next()?, parts.next()?, parts.next()?);
        let fault = || serde_json::from_slice(json).ok();
        let message = match kind {
            b"result" | b"more" => Self::Result(json),
            b"raised" => Self::Raised(fault()?, serde_json::from_slice(json).ok()?),
            b"unusable" => Self::Unusable(fault()?),
            b"ready" => Self::Ready(serde_json::from_slice(json).ok()?),
            b"broken" => Self::Broken(fault()?),
            _ => return None,
        };
        Some((message, Duration::from_micros(str::from_utf8(micros).ok()?.parse().ok()?)))
    }
}

impl Worker {
    /// Returns once the skill is imported. With no project, the worker is only fit to show that it imports.
    pub async fn start(launcher: &Launcher, skill: &Arc<Skill>, project: Option<&str>) -> Result<Box<Self>, Broken> {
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
            let calling = Calling { data_dir: launch.data_dir.to_string_lossy().into(), takes_context: true };
            let process = launch.spawn(command, Some(theirs.into()))?;
            Ok(Box::new(Self { process, channel, output, buffer: Vec::new(), calling, is_sent: false }))
        };
        let mut worker = spawn().map_err(cannot_start)?;
        match worker.greet(entry, launcher.config.workers.start_timeout).await {
            Ok(()) => Ok(worker),
            Err(diagnostic) => Err(Broken { diagnostic, logs: worker.output.take_text() }),
        }
    }

    async fn greet(&mut self, entry: &Path, limit: Duration) -> Result<(), Diagnostic> {
        let entry = entry.to_string_lossy();
        let Ok(heard) = timeout(limit, self.exchange(FRAMING)).await else {
            let limit = humantime::format_duration(limit);
            return Err(Diagnostic::error("import-timeout", format!("importing it takes more than {limit}"))
                .at(entry, None)
                .hint("move slow work into `run`, or raise the `workers.start_timeout` setting"));
        };
        let fault = match heard.ok().and_then(|()| Message::parse(&self.buffer)) {
            Some((Message::Ready(ready), _)) => {
                self.calling.takes_context = ready.context;
                self.output.take_text();
                return Ok(());
            }
            Some((Message::Broken(fault), _)) => Some(fault),
            _ => None,
        };
        let ending = self.ending().await;
        let logs = self.output.take_text();
        let diagnostic = match fault {
            Some(fault) => fault.diagnostic(&entry, &logs),
            None => Fault::from_death(&ending, &logs).diagnostic(&entry, &logs),
        };
        self.output.kept.push(logs.as_bytes());
        Err(diagnostic)
    }

    pub async fn call(&mut self, attempt: &Attempt<'_>, limits: &Limits) -> Called {
        if !self.is_sent {
            self.begin(b"call ");
            self.calling.write(attempt, &mut self.buffer);
            self.buffer.push(b'\n');
        }
        let failure = match timeout(attempt.timeout, self.converse(attempt, limits)).await {
            Ok(Ok(())) if self.buffer == group::SKIPPED => return Called::Skipped,
            Ok(Ok(())) => match self.answer(limits) {
                Some((outcome, busy)) => {
                    self.buffer.clear();
                    self.buffer.shrink_to(KEPT_BUFFER);
                    return Called::Answered { ran: self.ran(outcome), busy };
                }
                None => process::crashed("wrote to descriptor 3, which belongs to the gateway"),
            },
            Ok(Err(Silence::Undelivered)) => return Called::Undelivered,
            Ok(Err(Silence::Closed)) => process::crashed(&self.ending().await),
            Ok(Err(Silence::TooLarge)) => return self.stop(Outcome::unusable(output::too_large(limits))),
            Err(_) => return self.stop(Outcome::unknown(process::timed_out(attempt.timeout))),
        };
        self.process.kill();
        Called::Crashed(self.ran(Outcome::unknown(failure)))
    }

    fn begin(&mut self, kind: &[u8]) {
        // Output from a thread between calls belongs to no call.
        self.output.discard();
        self.buffer.clear();
        self.buffer.extend(kind);
    }

    fn answer(&self, limits: &Limits) -> Option<(Outcome, Duration)> {
        let (message, busy) = Message::parse(&self.buffer)?;
        let outcome = match message {
            Message::Result(json) => output::parse(json, limits),
            Message::Raised(fault, causes) => output::failed(fault.failure(), exception::leaves_doubt(&causes.chains)),
            Message::Unusable(fault) => Outcome::unusable(output::unusable(fault.message)),
            Message::Ready(_) | Message::Broken(_) => return None,
        };
        Some((outcome, busy))
    }

    /// Sends the call in the buffer, and leaves its last message there.
    async fn converse(&mut self, attempt: &Attempt<'_>, limits: &Limits) -> Result<(), Silence> {
        let most = (limits.result.0 as usize).saturating_add(FRAMING);
        self.exchange(most).await?;
        if self.buffer.starts_with(NESTED) { Box::pin(self.serve_nested(attempt, limits, most)).await } else { Ok(()) }
    }

    /// Answers `context.call` until the buffer starts with another message.
    async fn serve_nested(&mut self, attempt: &Attempt<'_>, limits: &Limits, most: usize) -> Result<(), Silence> {
        let Self { process, channel, output, buffer, .. } = self;
        let ((mut reader, mut writer), mut replies) = (channel.split(), BytesMut::new());
        let (mut running, mut searched) = (FuturesUnordered::new(), 0);
        loop {
            while running.len() < NESTED_AT_ONCE && searched < buffer.len() {
                let end = buffer[searched..].iter().position(|byte| *byte == b'\n').map(|at| searched + at);
                let Some(end) = end else {
                    searched = buffer.len();
                    break;
                };
                let Some((id, answer)) = nested(&buffer[..end], attempt, limits) else { return Ok(()) };
                running.push(async move { json!({"id": id, "envelope": answer.await}) });
                buffer.drain(..=end);
                searched = 0;
            }
            buffer.reserve(4096);
            tokio::select! {
                Some(reply) = running.next() => replies.extend_from_slice(format!("reply {reply}\n").as_bytes()),
                sent = writer.write_buf(&mut replies), if !replies.is_empty() => {
                    sent.map_err(|_| Silence::Closed)?;
                }
                read = reader.read_buf(buffer), if running.len() < NESTED_AT_ONCE => match read {
                    Ok(1..) if buffer.len() > most => return Err(Silence::TooLarge),
                    Ok(1..) => {}
                    Ok(0) | Err(_) => return Err(Silence::Closed),
                },
                _ = process.exited() => return Err(Silence::Closed),
                () = output.read() => {}
            }
        }
    }

    /// Sends the buffer and replaces it with the next line, collecting output meanwhile.
    async fn exchange(&mut self, most: usize) -> Result<(), Silence> {
        let Self { process, channel, output, buffer, is_sent, .. } = self;
        let mut talk = std::pin::pin!(async {
            if !std::mem::take(is_sent) {
                channel.write_all(buffer).await.map_err(|_| Silence::Undelivered)?;
                buffer.clear();
            }
            while buffer.last() != Some(&b'\n') || group::goes_on(buffer) {
                buffer.reserve(4096);
                match channel.read_buf(buffer).await {
                    Ok(1..) if buffer.len() > most => return Err(Silence::TooLarge),
                    Ok(1..) => {}
                    // Linux resets a socket whose other end closed with bytes unread. The worker acts only on a whole
                    // line, so this proves that the skill did not run, at no cost to the calls that do.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset && buffer.is_empty() => {
                        return Err(Silence::Undelivered);
                    }
                    Ok(0) | Err(_) => return Err(Silence::Closed),
                }
            }
            Ok(())
        });
        // Watching for the exit takes two system calls, which a quick call is spared.
        let mut exited = std::pin::pin!(async {
            tokio::time::sleep(UNWATCHED).await;
            process.exited().await
        });
        loop {
            tokio::select! {
                biased;
                heard = &mut talk => return heard,
                // A child may hold the socket open, until `exited` has killed it.
                _ = &mut exited => return timeout(LAST_WORDS, talk).await.unwrap_or(Err(Silence::Closed)),
                () = output.read() => {}
            }
        }
    }

    async fn ending(&mut self) -> String {
        process::ending(timeout(LAST_WORDS, self.process.exited()).await.ok().flatten())
    }

    fn stop(&mut self, outcome: Outcome) -> Called {
        self.process.kill();
        Called::Stopped(self.ran(outcome))
    }

    fn ran(&mut self, outcome: Outcome) -> Outcome {
        outcome.with_logs(self.output.take_text())
    }

    pub async fn end(mut self: Box<Self>) {
        self.process.end().await;
    }
}

/// Starts the nested call that a line asks for, if it is one, and returns its id and its answer.
fn nested(line: &[u8], attempt: &Attempt, limits: &Limits) -> Option<(u64, BoxFuture<'static, Envelope>)> {
    #[derive(Deserialize)]
    struct Nested {
        skill: String,
        #[serde(default, deserialize_with = "crate::json::exact::value")]
        arguments: Value,
    }
    let (id, call) = str::from_utf8(line.strip_prefix(NESTED)?).ok()?.split_once(' ')?;
    let id = id.parse().ok()?;
    Some(match crate::json::parse_into(call.as_bytes(), limits.nesting) {
        Ok(Nested { skill, arguments }) => (id, attempt.host.call(ChildCall { skill, arguments, step: None })),
        Err(error) => {
            let message = format!("`context.call` takes a skill's name and its arguments: {error}.");
            (id, Box::pin(std::future::ready(Failure::invalid(message).into())))
        }
    })
}
