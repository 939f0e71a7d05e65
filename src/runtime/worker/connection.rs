//! The task that talks to one worker. It writes what the worker's calls send, and hands each message to its call.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, PipeReader},
    process::ExitStatus,
    time::Duration,
};

use bytes::BytesMut;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    process::Command,
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    task::JoinHandle,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    past_credentials::PastCredentials,
    protocol::{self, AnswerKind, AskKind, CallId, MAX_NESTED_CALLS, MessageKind, WorkerMessage},
};
use crate::{
    config::Limits,
    executor::ProgressFeed,
    json::JsonText,
    memory::{Intake, Memory, Reservation},
    runtime::{
        capture::{Capture, Excerpt},
        launch::Launch,
        lines::{Line, Lines},
        process::{self, Channel, EXIT_WAIT, Killer},
    },
};

/// A message may be this much longer than `limits.result`. That leaves room for its kind and numbers, and for an error
/// report however small the limit is.
const MESSAGE_OVERHEAD_BYTES: usize = 32 * 1024;

/// While the worker's messages wait for memory, its calls get more time in steps of this length.
const PAUSE_STEP: Duration = Duration::from_millis(50);

/// What a call asks of its worker's connection. Their number is bounded by the calls that the worker has, and by
/// `MAX_NESTED_CALLS`.
pub enum Request {
    Call {
        id: CallId,
        line: Vec<u8>,
        /// Whether the worker gets no other call until this one has ended.
        is_alone: bool,
        /// The credentials of the call's request. Even a skill that is not granted them may be handed one.
        credentials: Vec<String>,
        events: UnboundedSender<CallEvent>,
        progress: ProgressFeed,
        memory: Memory,
    },
    Reply {
        id: CallId,
        line: Vec<u8>,
        /// This is kept until the line has been written.
        memory: Reservation,
    },
    /// The call gets `CallEvent::Cancelled` unless it has ended, and `CallEvent::Ended` once its code has stopped.
    Cancel(CallId),
}

pub enum CallEvent {
    /// The JSON is absent if it was larger than the limit.
    Asked {
        kind: AskKind,
        number: u64,
        json: Option<BytesMut>,
        memory: Reservation,
    },
    /// The gateway is not going to read from the worker for this long, because it has no memory for what comes.
    Paused(Duration),
    Cancelled {
        logs: String,
    },
    /// This is a call's last event.
    Ended {
        ending: Ending,
        logs: String,
    },
}

pub enum Ending {
    /// `busy` is how long the call took by the worker's own clock. The JSON is absent if it was larger than the limit.
    Answered { kind: AnswerKind, busy: Duration, json: Option<BytesMut>, memory: Reservation },
    /// The call was cancelled, and its code has stopped.
    Stopped,
    /// The worker is gone, and may have read the call first. `how` follows the word "it". `was_alone` says that
    /// no other call was in the worker at any time since this one came.
    Crashed { how: String, was_alone: bool },
    /// The worker is gone, and certainly never read the call.
    Undelivered,
}

pub struct Connection {
    pub killer: Killer,
    /// Waits for the process on a task of its own, because every poll of that wait costs a system call.
    exit: JoinHandle<Option<ExitStatus>>,
    to_worker: pipe::Sender,
    /// A copy of the worker's end of `to_worker`, which shows how much the worker has left unread.
    unread: PipeReader,
    unsent: BytesMut,
    /// How many bytes have ever been put in `unsent`.
    queued_bytes: u64,
    /// Ends the wait for memory for the line that is arriving.
    stop_waiting: CancellationToken,
    /// The memory of the replies in `unsent`, each with the value of `queued_bytes` at its end.
    unsent_memory: VecDeque<(u64, Reservation)>,
    from_worker: pipe::Receiver,
    /// The budget comes with the first call.
    memory: Option<Memory>,
    /// Has the room for the line that is arriving. It is absent while it waits for more.
    intake: Option<Intake>,
    lines: Lines,
    /// The process's stdout and stderr. Nothing says whose they are unless a call `is_alone`, so no other call gets
    /// them, except that the `lone_call` gets the last words of a worker that crashes.
    output: Capture,
    past_credentials: PastCredentials,
    /// Whether any of the skills that share the worker is a possible write, whose result is first in line for memory.
    has_possible_writes: bool,
    /// The latest call, if it found no other in the worker.
    lone_call: Option<CallId>,
    max_log_bytes: u64,
    calls: HashMap<CallId, OpenCall>,
}

struct OpenCall {
    events: UnboundedSender<CallEvent>,
    /// Reports are not among the events, because nothing bounds their number.
    progress: ProgressFeed,
    /// The value of `queued_bytes` just after this call's line.
    line_ends_at: u64,
    is_alone: bool,
    nested_calls: usize,
    /// What a call in a shared worker has printed.
    logs: Excerpt,
    log_memory: Reservation,
}

impl Connection {
    /// Starts the worker's process.
    pub fn open(launch: Launch, mut command: Command, limits: &Limits, has_possible_writes: bool) -> io::Result<Self> {
        let (output, writer) = Capture::new(Excerpt::of_logs(limits.logs.0))?;
        command.stdout(writer.try_clone()?).stderr(writer);
        let ((from_worker, to_gateway), (unread, to_worker)) = (io::pipe()?, io::pipe()?);
        let from_worker = pipe::Receiver::from_owned_fd(from_worker.into())?;
        let to_worker = pipe::Sender::from_owned_fd(to_worker.into())?;
        let channel = Channel { to_gateway: to_gateway.into(), from_gateway: unread.try_clone()?.into() };
        let mut process = launch.spawn(command, Some(channel))?;
        Ok(Self {
            killer: process.killer(),
            exit: tokio::spawn(async move { process.exited().await }),
            to_worker,
            unread,
            unsent: BytesMut::new(),
            queued_bytes: 0,
            stop_waiting: CancellationToken::new(),
            unsent_memory: VecDeque::new(),
            from_worker,
            memory: None,
            intake: None,
            lines: Lines::new((limits.result.0 as usize).saturating_add(MESSAGE_OVERHEAD_BYTES)),
            output,
            past_credentials: PastCredentials::default(),
            has_possible_writes,
            lone_call: None,
            max_log_bytes: limits.logs.0,
            calls: HashMap::new(),
        })
    }

    /// Waits for the line with which the worker ends its start. Returns `None` if it closes its pipe first.
    pub async fn first_line(&mut self) -> Option<Line> {
        loop {
            tokio::select! {
                read = self.from_worker.read_buf(self.lines.buffer()) => match (read, self.lines.next()) {
                    (Ok(1..), None) => {}
                    (_, line) => return line,
                },
                () = self.output.read() => {}
            }
        }
    }

    /// What the process has printed since this was last asked.
    pub fn take_output(&mut self) -> String {
        self.output.take_text()
    }

    /// Waits briefly for the process to exit, and says how it ended. Call it at most once.
    pub async fn describe_exit(&mut self) -> String {
        process::describe_exit(timeout(EXIT_WAIT, &mut self.exit).await.ok().and_then(Result::ok).flatten())
    }

    /// Serves the worker's calls until it is gone, and then ends those that are left.
    pub async fn serve(mut self, mut requests: UnboundedReceiver<Request>) {
        let how_it_ended = self.exchange(&mut requests).await;
        self.killer.kill();
        requests.close();
        while let Some(request) = requests.recv().await {
            self.accept(request);
        }
        // A worker acts only on a whole line, so a call whose line is still in the pipe has not run. If the kernel
        // does not say what is in it, all of it counts as read.
        let unread_bytes = self.unsent.len() as u64 + rustix::io::ioctl_fionread(&self.unread).unwrap_or(0);
        let read_bytes = self.queued_bytes.saturating_sub(unread_bytes);
        for (id, mut call) in std::mem::take(&mut self.calls) {
            let was_alone = self.lone_call == Some(id);
            if !call.is_alone && was_alone {
                call.logs.push(self.output.take_text().as_bytes());
            }
            let crashed = Ending::Crashed { how: how_it_ended.clone(), was_alone };
            let ending = if call.line_ends_at <= read_bytes { crashed } else { Ending::Undelivered };
            let logs = self.take_logs(&mut call);
            _ = call.events.send(CallEvent::Ended { ending, logs });
        }
    }

    /// Returns when the worker can answer nothing more, and says why in words that can follow "it".
    async fn exchange(&mut self, requests: &mut UnboundedReceiver<Request>) -> String {
        // The last messages of a worker that has exited are still read, but a child of it that could not be killed
        // must not keep its pipe open for good.
        let (mut status, mut last_read) = (None, std::pin::pin!(sleep(Duration::MAX)));
        let (mut growing, mut paused_until) = (None, Instant::now());
        loop {
            growing = growing.or_else(|| self.make_room());
            if growing.is_some() && paused_until <= Instant::now() {
                paused_until = Instant::now() + PAUSE_STEP;
                self.calls.values().for_each(|call| _ = call.events.send(CallEvent::Paused(PAUSE_STEP)));
                last_read.set(sleep(EXIT_WAIT + PAUSE_STEP));
            }
            let is_paused = growing.is_some();
            tokio::select! {
                Some(intake) = async { Some(growing.as_mut()?.await) } => (self.intake, growing) = (Some(intake), None),
                () = async { sleep_until(paused_until).await }, if is_paused => {}
                Some(request) = requests.recv() => {
                    self.accept(request);
                    while let Ok(request) = requests.try_recv() {
                        self.accept(request);
                    }
                }
                // This gateway holds the pipe's other end too, so a write never fails.
                _ = self.to_worker.write_buf(&mut self.unsent), if !self.unsent.is_empty() => self.release_sent(),
                read = self.from_worker.read_buf(self.lines.buffer()), if !is_paused => {
                    let Ok(1..) = read else { break };
                    while let Some(line) = self.lines.next() {
                        if self.dispatch(line).is_none() {
                            return "wrote to descriptor 3, which belongs to the gateway".into();
                        }
                    }
                }
                () = self.output.read() => {}
                exited = &mut self.exit, if status.is_none() => {
                    status = Some(exited.ok().flatten());
                    last_read.set(sleep(EXIT_WAIT));
                }
                () = &mut last_read, if status.is_some() => break,
            }
        }
        match status {
            Some(status) => process::describe_exit(status),
            None => self.describe_exit().await,
        }
    }

    /// Reserves memory for the line that is arriving. If there is none, it returns the wait for it.
    ///
    /// A worker may read no reply until it has written its line. So while a reply to it has the overdraft, which the
    /// line may need, the line is read without a reservation, and is charged once it is whole.
    fn make_room(&mut self) -> Option<BoxFuture<'static, Intake>> {
        let bytes = self.lines.unfinished_bytes();
        let has_overdraft = || self.unsent_memory.iter().any(|(_, memory)| memory.has_overdraft());
        let mut intake = self.intake.take_if(|intake| !intake.has_room_for(bytes) && !has_overdraft())?;
        self.stop_waiting = CancellationToken::new();
        let stop_waiting = self.stop_waiting.clone();
        let mut growing = Box::pin(async move {
            stop_waiting.run_until_cancelled(intake.make_room_for(bytes)).await;
            intake
        });
        self.intake = (&mut growing).now_or_never();
        self.intake.is_none().then_some(growing)
    }

    fn release_sent(&mut self) {
        let sent_bytes = self.queued_bytes - self.unsent.len() as u64;
        while self.unsent_memory.pop_front_if(|(end, _)| *end <= sent_bytes).is_some() {}
        if self.unsent.is_empty() {
            self.unsent = BytesMut::new();
        }
    }

    fn accept(&mut self, request: Request) {
        match request {
            Request::Call { id, line, is_alone, credentials, events, progress, memory } => {
                self.past_credentials.remember(&credentials);
                if self.memory.is_none() {
                    let memory = memory.for_any_caller(self.has_possible_writes);
                    (self.intake, self.memory) = (Some(Intake::new(&memory)), Some(memory));
                }
                // What has been printed between two calls belongs to neither.
                self.output.discard();
                self.lone_call = self.calls.is_empty().then_some(id);
                self.queue(line);
                let logs = Excerpt::of_logs(self.max_log_bytes);
                self.calls.insert(
                    id,
                    OpenCall {
                        events,
                        progress,
                        line_ends_at: self.queued_bytes,
                        is_alone,
                        nested_calls: 0,
                        logs,
                        log_memory: Reservation::default(),
                    },
                );
            }
            Request::Reply { id, line, memory } => {
                let Some(call) = self.calls.get_mut(&id) else { return };
                call.nested_calls -= 1;
                self.queue(line);
                if memory.has_overdraft() {
                    self.stop_waiting.cancel();
                }
                self.unsent_memory.push_back((self.queued_bytes, memory));
            }
            Request::Cancel(id) => {
                let Some(call) = self.calls.get_mut(&id) else { return };
                _ = call
                    .events
                    .send(CallEvent::Cancelled { logs: self.past_credentials.masked(call.logs.take_text()) });
                self.queue(protocol::cancel_line(id));
            }
        }
    }

    fn queue(&mut self, line: Vec<u8>) {
        self.queued_bytes += line.len() as u64;
        if self.unsent.is_empty() {
            // Taking the line's own buffer spares a copy.
            self.unsent = bytes::Bytes::from(line).into();
        } else {
            self.unsent.extend_from_slice(&line);
        }
    }

    /// Hands a message to its call. Returns `None` if it breaks the protocol.
    fn dispatch(&mut self, Line { mut bytes, is_whole }: Line) -> Option<()> {
        let WorkerMessage { kind, id, number, payload } = WorkerMessage::parse(&bytes)?;
        let payload_starts_at = bytes.len() - payload.len();
        let json = is_whole.then(|| bytes.split_off(payload_starts_at));
        let (call, memory) =
            (self.calls.get_mut(&id)?, self.intake.as_mut()?.take(json.as_ref().map_or(0, BytesMut::len)));
        let ending = match kind {
            MessageKind::Answer(kind) => Ending::Answered { kind, busy: Duration::from_micros(number), json, memory },
            MessageKind::Stopped => Ending::Stopped,
            MessageKind::Log => {
                call.logs.push(&hex::decode(json?).ok()?);
                call.log_memory = self.memory.as_ref()?.charge(call.logs.kept_bytes());
                return Some(());
            }
            MessageKind::Progress => {
                call.progress.report(JsonText::read(&json?, 1).ok()?.view());
                return Some(());
            }
            MessageKind::Ask(kind) if call.nested_calls < MAX_NESTED_CALLS => {
                call.nested_calls += 1;
                _ = call.events.send(CallEvent::Asked { kind, number, json, memory });
                return Some(());
            }
            MessageKind::Ask(_) | MessageKind::Ready | MessageKind::Broken => return None,
        };
        let mut call = self.calls.remove(&id)?;
        let logs = self.take_logs(&mut call);
        _ = call.events.send(CallEvent::Ended { ending, logs });
        Some(())
    }

    fn take_logs(&mut self, call: &mut OpenCall) -> String {
        self.past_credentials.masked(if call.is_alone { self.output.take_text() } else { call.logs.take_text() })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.killer.kill();
    }
}
