//! The gateway's handle on one worker: a warm Python or Node process that has imported one skill or collection.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::timeout,
};

use super::{
    connection::{CallEvent, Connection, Ending, Request},
    error_report::ErrorReport,
    protocol::{self, AnswerKind, CallId, MessageKind, Ready, WorkerMessage},
    start::WorkerStart,
    usage::{Fitness, UsageWatch, WatchedWorker},
};
use crate::{
    disk::FreeSpace,
    envelope::Envelope,
    executor::Attempt,
    runtime::{
        dirs::Scratch,
        files::{InputCopies, OutputDir},
        launch::{Launcher, cannot_start},
        process::Killer,
    },
    skill::{Diagnostic, Run, Skill},
};

/// Dropping a worker kills its process group.
pub struct Worker {
    requests: UnboundedSender<Request>,
    killer: Killer,
    calls_sent: AtomicU64,
    data_dir: String,
    /// Holds a directory of copies for each call that has files.
    pub input_dir: Scratch,
    pub output_dir: OutputDir,
    usage: Arc<UsageWatch>,
    pub ready: Ready,
}

/// Why a worker did not start.
pub struct StartError {
    pub diagnostic: Diagnostic,
    pub logs: String,
    /// Whether the state directory's disk was full, which can make a start fail with any error.
    pub is_disk_full: bool,
}

impl From<Diagnostic> for StartError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { diagnostic, logs: String::new(), is_disk_full: false }
    }
}

/// A call that has been sent to a worker.
pub struct SentCall {
    pub id: CallId,
    events: UnboundedReceiver<CallEvent>,
    sent_at: Instant,
    /// Taken when the call ends, which is when its worker is measured.
    usage: Option<Arc<UsageWatch>>,
    /// They are kept here because a call that has timed out is still held until its code has stopped.
    pub copies: InputCopies,
}

impl Worker {
    /// Starts a worker and waits until it has imported the skill.
    pub async fn start(launcher: &Launcher, skill: &Arc<Skill>, start: WorkerStart<'_>) -> Result<Self, StartError> {
        // The disk is looked at first too, since a start that fails gives back the little room that it had found.
        let is_disk_full = || FreeSpace::at(&launcher.config.state_dir).is_full();
        let was_disk_full = is_disk_full();
        let started = Self::launch(launcher, skill, start).await;
        started.map_err(|error| StartError { is_disk_full: was_disk_full || is_disk_full(), ..error })
    }

    async fn launch(launcher: &Launcher, skill: &Arc<Skill>, start: WorkerStart<'_>) -> Result<Self, StartError> {
        let mut launch = launcher.launch(skill, start.project, start.config.clone()).await?;
        let input_dir = launch.make_input_dir()?;
        let output_dir = OutputDir::create(&launch.output_path()).map_err(cannot_start)?;
        let command = start.command(&launch, skill, launcher)?;
        let (config, data_dir) = (&launcher.config, launch.data_dir.to_string_lossy().into());
        let temporary_dir = launch.temporary_dir().into();
        let has_writes = skill.worker_group().map_or(skill.is_possible_write(), |group| group.has_possible_writes);
        let mut connection = Connection::open(launch, command, &config.limits, has_writes).map_err(cannot_start)?;
        let ready = wait_until_ready(&mut connection, skill, config.workers.start_timeout).await?;
        let ((requests, received), killer) = (unbounded_channel(), connection.killer.clone());
        tokio::spawn(connection.serve(received));
        let (project, pid, heap_limit) = (start.project.unwrap_or_default(), killer.pid(), ready.heap_limit);
        let usage = UsageWatch::start(WatchedWorker { skill, project, pid, temporary_dir, heap_limit }, config);
        Ok(Self { requests, killer, calls_sent: 0.into(), data_dir, input_dir, output_dir, usage, ready })
    }

    /// Whether the worker can take more calls, by what it held when its latest call ended.
    pub fn fitness(&self) -> Fitness {
        self.usage.fitness()
    }

    /// Whether the worker can stop a call of this skill and show that it has. If not, a timeout always retires it.
    pub fn can_cancel(&self, skill: &Skill) -> bool {
        match (&skill.run, &skill.function) {
            (Run::Node(_), _) => !skill.is_possible_write(),
            (_, Some(function)) => function.is_async,
            (_, None) => self.ready.is_async,
        }
    }

    pub fn send(&self, skill: &Skill, attempt: &Attempt, copies: InputCopies) -> SentCall {
        let (id, (sender, events)) = (self.calls_sent.fetch_add(1, Ordering::Relaxed) + 1, unbounded_channel());
        let takes_context = skill.function.as_ref().map_or(self.ready.takes_context, |it| it.takes_context);
        let line = protocol::call_line(id, skill, attempt, &copies, takes_context.then_some(&self.data_dir));
        let (memory, is_alone) = (attempt.host.memory().clone(), skill.calls_per_worker == 1);
        let progress = attempt.host.progress().clone();
        let credentials = attempt.host.caller().credentials.masked_values().collect();
        let call = Request::Call { id, line, is_alone, credentials, events: sender.clone(), progress, memory };
        if self.requests.send(call).is_err() {
            _ = sender.send(CallEvent::Ended { ending: Ending::Undelivered, logs: String::new() });
        }
        let sent_at = Instant::now();
        self.usage.call_started(sent_at);
        SentCall { id, events, sent_at, usage: Some(self.usage.clone()), copies }
    }

    /// Answers a nested call or an `attach`. If the worker is gone, the call learns of that from its next event.
    pub fn reply(&self, id: CallId, number: u64, envelope: Envelope) {
        _ = self.requests.send(Request::Reply {
            id,
            line: protocol::reply_line(id, number, &envelope),
            memory: envelope.memory,
        });
    }

    pub fn cancel(&self, id: CallId) {
        _ = self.requests.send(Request::Cancel(id));
    }

    /// Kills the process and its descendants at once, which ends all its calls.
    pub fn kill(&self) {
        self.killer.kill();
    }

    /// Kills the worker, and waits until it is gone or `EXIT_WAIT` has passed.
    pub async fn end(&self) {
        self.kill();
        self.requests.closed().await;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

impl SentCall {
    pub async fn next_event(&mut self) -> CallEvent {
        let lost = || CallEvent::Ended {
            ending: Ending::Crashed { how: "was lost".into(), was_alone: false },
            logs: String::new(),
        };
        let event = self.events.recv().await.unwrap_or_else(lost);
        if let CallEvent::Ended { ending, .. } = &event
            && let Some(usage) = self.usage.take()
        {
            match ending {
                Ending::Answered { kind: AnswerKind::Raised, json, .. } => {
                    usage.call_ended(self.sent_at, json.as_deref())
                }
                Ending::Answered { .. } | Ending::Stopped => usage.call_ended(self.sent_at, None),
                // The worker is gone, so there is nothing to measure.
                Ending::Crashed { .. } | Ending::Undelivered => {}
            }
        }
        event
    }

    /// Waits until the call's code has stopped, and returns how it ended and its last logs.
    pub async fn ended(&mut self) -> (Ending, String) {
        loop {
            if let CallEvent::Ended { ending, logs } = self.next_event().await {
                return (ending, logs);
            }
        }
    }
}

async fn wait_until_ready(connection: &mut Connection, skill: &Skill, limit: Duration) -> Result<Ready, StartError> {
    let entry = skill.entry().unwrap_or(Path::new("")).to_string_lossy();
    let Ok(line) = timeout(limit, connection.first_line()).await else {
        let limit = humantime::format_duration(limit);
        let diagnostic = Diagnostic::error("import-timeout", format!("importing it takes more than {limit}"))
            .at(entry, None)
            .hint("move slow work into a function, or raise the `workers.start_timeout` setting");
        return Err(StartError { logs: connection.take_output(), ..diagnostic.into() });
    };
    let message = line.as_ref().and_then(|line| WorkerMessage::parse(&line.bytes));
    let payload_of = |kind| message.as_ref().filter(|message| message.kind == kind).map(|message| message.payload);
    if let Some(ready) = payload_of(MessageKind::Ready).and_then(|json| serde_json::from_slice(json).ok()) {
        connection.take_output();
        return Ok(ready);
    }
    let report = payload_of(MessageKind::Broken).and_then(|json| serde_json::from_slice(json).ok());
    let how_it_ended = connection.describe_exit().await;
    let logs = connection.take_output();
    let report = report.unwrap_or_else(|| ErrorReport::from_exit(&how_it_ended, &logs));
    let diagnostic = report.into_diagnostic(&entry, matches!(skill.run, Run::Python(_)), &logs);
    Err(StartError { logs, ..diagnostic.into() })
}
