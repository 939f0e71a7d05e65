//! The gateway's handle on one worker: a warm Python or Node process that has imported one skill.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::timeout,
};

use super::{
    connection::{CallEvent, Connection, Ending, Request},
    error_report::ErrorReport,
    protocol::{self, CallId, MessageKind, Ready, WorkerMessage},
};
use crate::{
    envelope::Envelope,
    executor::Attempt,
    runtime::{
        launch::{Launcher, cannot_start},
        process::Killer,
    },
    skill::{Diagnostic, Run, Skill},
};

/// Starts the Python runner. The last argument is the runners' directory.
const PYTHON_MAIN: &str = "import sys; sys.path.append(sys.argv.pop()); import skillgate_worker as w; w.main()";

/// Dropping a worker kills its process group.
pub struct Worker {
    requests: UnboundedSender<Request>,
    killer: Killer,
    calls_sent: AtomicU64,
    data_dir: String,
    pub ready: Ready,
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

/// A call that has been sent to a worker.
pub struct SentCall {
    pub id: CallId,
    events: UnboundedReceiver<CallEvent>,
}

impl Worker {
    /// Starts a worker and waits until it has imported the skill. `project` is `None` for the import check, whose
    /// worker has no project's data and must not be given calls.
    pub async fn start(launcher: &Launcher, skill: &Arc<Skill>, project: Option<&str>) -> Result<Self, StartError> {
        let launch = launcher.launch(skill, project).await?;
        let (runners, calls_per_worker) = (&launcher.dirs.runners, skill.calls_per_worker.to_string());
        let kind = if skill.is_possible_write() { "write" } else { "read" };
        let (mut command, entry);
        match &skill.run {
            Run::Python(file) => {
                (command, entry) = (launch.command(launch.python()?), file);
                command.args(["-I", "-B", "-u", "-X", "utf8", "-c", PYTHON_MAIN]);
                command.arg(entry).args([&calls_per_worker, kind]).arg(runners);
            }
            Run::Node(file) => {
                (command, entry) = (launch.command(launch.node()?), file);
                command.arg(runners.join("worker.cjs")).arg(entry).args([&calls_per_worker, kind]);
            }
            _ => unreachable!("only Python and Node skills have workers"),
        }
        let (config, data_dir) = (&launcher.config, launch.data_dir.to_string_lossy().into());
        let mut connection =
            Connection::open(launch, command, &config.limits, skill.calls_per_worker > 1).map_err(cannot_start)?;
        let ready = wait_until_ready(&mut connection, entry, config.workers.start_timeout).await?;
        let ((requests, received), killer) = (unbounded_channel(), connection.killer.clone());
        tokio::spawn(connection.serve(received));
        Ok(Self { requests, killer, calls_sent: 0.into(), data_dir, ready })
    }

    pub fn send(&self, attempt: &Attempt) -> SentCall {
        let (id, (sender, events)) = (self.calls_sent.fetch_add(1, Ordering::Relaxed) + 1, unbounded_channel());
        let line = protocol::call_line(id, attempt, self.ready.context.then_some(&self.data_dir));
        if self
            .requests
            .send(Request::Call { id, line, events: sender.clone(), memory: attempt.host.memory().clone() })
            .is_err()
        {
            _ = sender.send(CallEvent::Ended { ending: Ending::Undelivered, logs: String::new() });
        }
        SentCall { id, events }
    }

    /// Answers a nested call. If the worker is gone, the call learns of that from its next event.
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
        self.events.recv().await.unwrap_or_else(lost)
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

async fn wait_until_ready(connection: &mut Connection, entry: &Path, limit: Duration) -> Result<Ready, StartError> {
    let entry = entry.to_string_lossy();
    let Ok(line) = timeout(limit, connection.first_line()).await else {
        let limit = humantime::format_duration(limit);
        let diagnostic = Diagnostic::error("import-timeout", format!("importing it takes more than {limit}"))
            .at(entry, None)
            .hint("move slow work into `run`, or raise the `workers.start_timeout` setting");
        return Err(StartError { diagnostic, logs: connection.take_output() });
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
    Err(StartError { diagnostic: report.into_diagnostic(&entry, &logs), logs })
}
