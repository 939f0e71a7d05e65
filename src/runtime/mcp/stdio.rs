//! The link to a local server. One task owns its process, writes the requests, and hands each answer back by its id.

use std::{
    collections::{HashMap, VecDeque},
    io,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use bytes::{Buf, Bytes, buf::Chain};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    process::Command,
    sync::{
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
        oneshot,
    },
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{
    message::{self, Answer, Ended, Incoming, LinkEvents, Outgoing, RequestError, Wait},
    server_log::ServerLog,
};
use crate::{
    config::Limits,
    executor::ProgressFeed,
    json::JsonText,
    memory::{Intake, Memory},
    runtime::{
        capture::{Capture, Excerpt},
        dirs::Scratch,
        launch::Launch,
        lines::{Line, Lines},
        process::{self, EXIT_WAIT, Killer, Process},
    },
};

/// Output that belongs to no call reaches the gateway's log no more often than this.
const LOG_INTERVAL: Duration = Duration::from_millis(500);
/// A server that makes requests and reads no replies gets no more than this many queued.
const MAX_UNREAD_REPLIES: usize = 1024;

/// Dropping it closes the server's input, and kills the server if it does not then exit.
pub struct StdioLink {
    orders: UnboundedSender<Order>,
    pub killer: Killer,
    /// Holds a directory of copies for each call that has files.
    pub input_dir: Scratch,
}

enum Order {
    Request {
        id: u64,
        message: JsonText,
        reply: oneshot::Sender<Ended>,
        call: Option<CallDetails>,
    },
    Notify(JsonText),
    /// Answers a request with its timeout. Without `late`, which then gets the real answer, it is cancelled.
    TimeOut {
        id: u64,
        late: Option<oneshot::Sender<Ended>>,
    },
    /// Asks for what the server has printed outside calls.
    Output(oneshot::Sender<String>),
}

struct CallDetails {
    sensitive: Vec<String>,
    memory: Memory,
    progress: ProgressFeed,
}

/// Stops a request whose caller has been dropped.
struct Abandoned<'a> {
    link: &'a StdioLink,
    id: u64,
    is_possible_write: bool,
}

impl Drop for Abandoned<'_> {
    fn drop(&mut self) {
        match self.is_possible_write {
            true => self.link.killer.kill(),
            false => _ = self.link.orders.send(Order::TimeOut { id: self.id, late: None }),
        }
    }
}

impl StdioLink {
    /// Starts the server. The returned task must be run, and ends when the process has.
    pub fn start(
        mut launch: Launch,
        mut command: Command,
        log: ServerLog,
        events: Arc<LinkEvents>,
        limits: &Limits,
        memory: &Memory,
    ) -> io::Result<(Self, impl Future<Output = ()> + use<>)> {
        let input_dir = launch.make_input_dir().map_err(|error| io::Error::other(error.message))?;
        let ((stdin_reader, stdin), (stdout, stdout_writer)) = (io::pipe()?, io::pipe()?);
        let (stderr, stderr_writer) = Capture::new(Excerpt::of_logs(limits.logs.as_u64()))?;
        command.stdin(Stdio::from(stdin_reader)).stdout(stdout_writer).stderr(stderr_writer);
        let (stdin, stdout) =
            (pipe::Sender::from_owned_fd(stdin.into())?, pipe::Receiver::from_owned_fd(stdout.into())?);
        let (process, (orders, received)) = (launch.spawn(command, None)?, unbounded_channel());
        let link = Self { orders, killer: process.killer(), input_dir };
        let connection = Connection {
            lines: Lines::new(limits.result.as_u64() as usize),
            intake: Intake::new(memory),
            limits: limits.clone(),
            outbox: VecDeque::new(),
            waiting: HashMap::new(),
            progress: HashMap::new(),
            stderr,
            log,
            events,
            is_starting: true,
        };
        Ok((link, connection.serve(process, stdin, stdout, received)))
    }

    pub async fn request(&self, Outgoing { id, message, .. }: Outgoing, wait: Wait<'_>) -> Ended {
        let (reply, mut ended) = oneshot::channel();
        let call = wait.progress.cloned().map(|progress| CallDetails {
            sensitive: wait.sensitive.to_vec(),
            memory: wait.memory.clone(),
            progress,
        });
        if self.orders.send(Order::Request { id, message, reply, call }).is_err() {
            return RequestError::Closed.into();
        }
        let abandoned = Abandoned { link: self, id, is_possible_write: wait.is_possible_write };
        let ended = match timeout_at(wait.deadline.at, &mut ended).await {
            Ok(ended) => ended,
            Err(_) => {
                let (late, late_answer) = wait.keeps_running.then(oneshot::channel).unzip();
                _ = self.orders.send(Order::TimeOut { id, late });
                let has_timed_out = |ended: &Ended| matches!(ended.answer, Err(RequestError::TimedOut));
                ended.await.map(|ended| Ended { late_answer: late_answer.filter(|_| has_timed_out(&ended)), ..ended })
            }
        };
        std::mem::forget(abandoned);
        // The task answers every request that it has taken, unless it has panicked.
        ended.unwrap_or_else(|_| RequestError::Lost("was lost".into()).into())
    }

    pub fn notify(&self, message: JsonText) {
        _ = self.orders.send(Order::Notify(message));
    }

    /// What the server has printed while it started. From now on its output goes to the gateway's log by itself.
    pub async fn start_output(&self) -> String {
        let (reply, output) = oneshot::channel();
        _ = self.orders.send(Order::Output(reply));
        output.await.unwrap_or_default()
    }
}

/// A line that has not been written in full. It has the id of its request while none of it has been written.
struct Unsent {
    request: Option<u64>,
    bytes: Chain<Bytes, &'static [u8]>,
}

struct Connection {
    lines: Lines,
    intake: Intake,
    limits: Limits,
    outbox: VecDeque<Unsent>,
    waiting: HashMap<u64, oneshot::Sender<Ended>>,
    /// Where the reports go of those of the waiting requests that are calls.
    progress: HashMap<u64, ProgressFeed>,
    stderr: Capture,
    log: ServerLog,
    events: Arc<LinkEvents>,
    /// The output is kept until the handshake has ended, since it explains a start that fails.
    is_starting: bool,
}

impl Connection {
    async fn serve(
        mut self,
        mut process: Process,
        mut stdin: pipe::Sender,
        mut stdout: pipe::Receiver,
        mut orders: UnboundedReceiver<Order>,
    ) {
        // Once the server has exited or stopped reading, what it has already written is read until this time.
        let (mut ends_at, mut flush_at) = (None, Instant::now());
        loop {
            let (unfinished, mut nothing) = (self.lines.unfinished_bytes(), Bytes::new().chain(&[][..]));
            let (has_room, has_unsent) =
                (self.intake.has_room_for(unfinished), !self.outbox.is_empty() && ends_at.is_none());
            let unsent = self.outbox.front_mut().map_or(&mut nothing, |unsent| &mut unsent.bytes);
            tokio::select! {
                order = orders.recv() => match order {
                    Some(order) => self.take_order(order),
                    None => break,
                },
                written = stdin.write_buf(unsent), if has_unsent => match written {
                    Ok(_) => self.wrote(),
                    Err(_) => ends_at = Some(Instant::now() + EXIT_WAIT),
                },
                read = stdout.read_buf(self.lines.buffer()), if has_room => match read {
                    Ok(1..) => while let Some(line) = self.lines.next() {
                        self.take_line(line);
                    },
                    _ => break,
                },
                () = self.intake.make_room_for(unfinished), if !has_room => {}
                () = self.stderr.read() => self.log.push(&self.stderr.excerpt.take_bytes()),
                () = sleep_until(flush_at), if self.log.has_unowned() && !self.is_starting => {
                    self.log.flush();
                    flush_at = Instant::now() + LOG_INTERVAL;
                }
                _ = process.exited(), if ends_at.is_none() => ends_at = Some(Instant::now() + EXIT_WAIT),
                () = sleep_until(ends_at.unwrap_or(flush_at)), if ends_at.is_some() => break,
            }
        }
        self.events.closed.cancel();
        drop(stdin);
        let status = timeout(EXIT_WAIT, process.exited()).await.ok().flatten();
        drop(process);
        self.fail_all(&process::describe_exit(status));
        loop {
            // A session that has failed to start still asks for the output.
            if !self.is_starting {
                orders.close();
            }
            let Some(order) = orders.recv().await else { break };
            self.take_order(order);
            self.fail_all(&process::describe_exit(status));
        }
        self.log.flush();
    }

    fn take_order(&mut self, order: Order) {
        self.collect_stderr();
        match order {
            Order::Request { id, message, reply, call } => {
                if let Some(CallDetails { sensitive, memory, progress }) = call {
                    self.progress.insert(id, progress);
                    self.log.call_started(id, sensitive);
                    if self.lines.unfinished_bytes() == 0 {
                        self.intake = Intake::new(&memory.for_any_caller(true));
                    }
                }
                self.waiting.insert(id, reply);
                self.queue(Some(id), message);
            }
            Order::Notify(message) => self.queue(None, message),
            Order::TimeOut { id, .. } if !self.waiting.contains_key(&id) => {}
            Order::TimeOut { id, late } => {
                let queued = self.outbox.len();
                self.outbox.retain(|unsent| unsent.request != Some(id));
                self.answer(id, Err(RequestError::TimedOut));
                match late {
                    _ if self.outbox.len() < queued => {}
                    Some(late) => _ = self.waiting.insert(id, late),
                    None if self.is_starting => {}
                    None => self.queue(None, message::cancellation(id)),
                }
            }
            Order::Output(reply) => {
                self.is_starting = false;
                _ = reply.send(self.log.flush());
            }
        }
    }

    fn queue(&mut self, request: Option<u64>, message: JsonText) {
        self.outbox.push_back(Unsent { request, bytes: message.into_bytes().chain(&b"\n"[..]) });
    }

    fn wrote(&mut self) {
        self.outbox[0].request = None;
        self.outbox.pop_front_if(|unsent| !unsent.bytes.has_remaining());
    }

    fn take_line(&mut self, Line { bytes, is_whole }: Line) {
        let memory = self.intake.take(bytes.len());
        match if is_whole { Incoming::read(&bytes, &self.limits) } else { Err(message::too_large(&self.limits)) } {
            Ok(Incoming::Response { id: Some(id), result }) => self.answer(id, Ok(Answer { result, memory })),
            Ok(Incoming::Request { reply, note }) => {
                self.log.push(note.unwrap_or_default().as_bytes());
                if self.outbox.len() < self.waiting.len() + MAX_UNREAD_REPLIES {
                    self.queue(None, reply);
                }
            }
            Ok(Incoming::ToolsChanged) => self.events.tools_changed.notify_one(),
            Ok(Incoming::Log(line)) => self.log.push(line.as_bytes()),
            Ok(Incoming::Progress { id, report }) => {
                id.and_then(|id| self.progress.get(&id)).inspect(|progress| progress.report(report.view()));
            }
            Ok(Incoming::Other) => {}
            Err(problem) if let Some(id) = message::id_at_either_end(&bytes) => {
                self.answer(id, Err(RequestError::Unusable(problem)))
            }
            // Servers print stray lines where their messages go.
            Ok(Incoming::Response { id: None, .. }) | Err(_) => {
                [&bytes[..], b"\n"].iter().for_each(|it| self.log.push(it))
            }
        }
    }

    fn answer(&mut self, id: u64, answer: Result<Answer, RequestError>) {
        self.collect_stderr();
        self.progress.remove(&id);
        let logs = self.log.call_ended(id);
        if let Some(reply) = self.waiting.remove(&id) {
            _ = reply.send(Ended { answer, logs, late_answer: None });
        }
    }

    /// Takes what is in the pipe now, before the calls in progress change.
    fn collect_stderr(&mut self) {
        self.stderr.drain();
        self.log.push(&self.stderr.excerpt.take_bytes());
    }

    fn fail_all(&mut self, how: &str) {
        let unsent: Vec<_> = self.outbox.drain(..).filter_map(|unsent| unsent.request).collect();
        for id in self.waiting.keys().copied().collect::<Vec<_>>() {
            let was_sent = self.is_starting || !unsent.contains(&id);
            self.answer(id, Err(if was_sent { RequestError::Lost(how.into()) } else { RequestError::Closed }));
        }
    }
}
