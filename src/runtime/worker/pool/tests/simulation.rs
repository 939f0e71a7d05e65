//! Drives a scheduler as `Pools` does, and keeps its own account of every call and process.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::{
    runtime::worker::{
        pool::{
            process_pool::{AnswerStats, Assignment, PoolId, PoolKey, ProcessKind, StartedWorker},
            refusal::PoolRefusal,
            required_files::RequiredFiles,
            scheduler::{PoolLimits, Released, Requested, Scheduler},
        },
        protocol::CallEncoder,
    },
    schema::Parameters,
    skill::{Diagnostic, Run, Skill},
};

pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
/// A step that takes the clock just past a limit.
pub const MOMENT: Duration = Duration::from_micros(1);

pub const QUICK: AnswerStats = AnswerStats { busy: Duration::ZERO, has_printed: false };
pub const SLOW: AnswerStats = AnswerStats { busy: Duration::from_millis(50), has_printed: false };

pub type ProcessId = usize;
pub type CallId = usize;

/// What a call asks for, which decides its pool.
#[derive(Clone)]
pub struct Target {
    pub skill: Arc<Skill>,
    pub project: String,
    pub nesting_level: usize,
    pub kind: ProcessKind,
}

impl Target {
    pub fn worker(name: &str) -> Self {
        static BLANK: LazyLock<Skill> = LazyLock::new(|| {
            let (parameters, _) = Parameters::compile(json!({"type": "object"})).unwrap();
            Skill::new("blank", "", parameters, Run::Python("skill.py".into()))
        });
        let skill = Arc::new(Skill { name: name.into(), ..BLANK.clone() });
        Self { skill, project: "default".into(), nesting_level: 0, kind: ProcessKind::Worker }
    }

    pub fn command(name: &str) -> Self {
        Self { kind: ProcessKind::OneShot, ..Self::worker(name) }
    }

    pub fn in_project(&self, project: &str) -> Self {
        Self { project: project.into(), ..self.clone() }
    }

    pub fn nested(&self) -> Self {
        Self { nesting_level: self.nesting_level + 1, ..self.clone() }
    }

    pub fn with_concurrency(self, concurrency: usize) -> Self {
        Self { skill: Arc::new(Skill { concurrency: Some(concurrency), ..(*self.skill).clone() }), ..self }
    }

    pub fn shares_pool_with(&self, other: &Self) -> bool {
        (&self.skill.name, &self.project, self.nesting_level, self.kind)
            == (&other.skill.name, &other.project, other.nesting_level, other.kind)
    }

    fn key(&self) -> PoolKey<'_> {
        PoolKey { skill: &self.skill, project: &self.project, nesting_level: self.nesting_level, kind: self.kind }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallStatus {
    Queued,
    Running(ProcessId),
    Finished,
    Cancelled,
    TimedOut,
    Stopping,
    Crashing(Duration),
    StartFailed(Duration),
}

impl From<PoolRefusal> for CallStatus {
    fn from(refusal: PoolRefusal) -> Self {
        match refusal {
            PoolRefusal::QueueTimeout => Self::TimedOut,
            PoolRefusal::Stopping => Self::Stopping,
            PoolRefusal::Crashing { retry_after } => Self::Crashing(retry_after),
            PoolRefusal::StartFailed { retry_after, .. } => Self::StartFailed(retry_after),
        }
    }
}

pub struct SimulatedCall {
    pub target: Target,
    pub status: CallStatus,
    pub asked_at: Instant,
    arguments: Value,
    reply: Option<oneshot::Receiver<Result<ProcessId, PoolRefusal>>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ProcessStatus {
    Starting,
    InUse,
    IdleSince(Instant),
}

pub struct SimulatedProcess {
    pub target: Target,
    pub status: ProcessStatus,
    pool: PoolId,
}

pub struct Simulation {
    pub scheduler: Scheduler<ProcessId, ProcessId>,
    pub now: Instant,
    pub calls: Vec<SimulatedCall>,
    /// The processes that are starting or alive.
    pub processes: BTreeMap<ProcessId, SimulatedProcess>,
    /// The files that the workers which start from here on depend on.
    pub required_files: Vec<PathBuf>,
    /// Whether the workers which start from here on can take groups.
    pub allows_groups: bool,
    /// The workers that are starting, oldest first.
    starting: VecDeque<ProcessId>,
    processes_made: usize,
}

impl Simulation {
    pub fn new(max: usize, per_skill: usize) -> Self {
        let limits = PoolLimits { max, per_skill, idle_timeout: IDLE_TIMEOUT, queue_timeout: QUEUE_TIMEOUT };
        Self {
            scheduler: Scheduler::new(limits),
            now: Instant::now(),
            calls: Vec::new(),
            processes: BTreeMap::new(),
            required_files: Vec::new(),
            allows_groups: false,
            starting: VecDeque::new(),
            processes_made: 0,
        }
    }

    pub fn status(&self, call: CallId) -> CallStatus {
        self.calls[call].status
    }

    pub fn is_running(&self, call: CallId) -> bool {
        matches!(self.status(call), CallStatus::Running(_))
    }

    pub fn running_calls(&self) -> Vec<CallId> {
        (0..self.calls.len()).filter(|call| self.is_running(*call)).collect()
    }

    pub fn queued_calls(&self) -> Vec<CallId> {
        (0..self.calls.len()).filter(|call| self.status(*call) == CallStatus::Queued).collect()
    }

    /// The number of processes in the target's pool.
    pub fn size(&self, target: &Target) -> usize {
        self.processes.values().filter(|process| process.target.shares_pool_with(target)).count()
    }

    pub fn call(&mut self, target: &Target) -> CallId {
        self.call_with(target, Value::Null)
    }

    pub fn calls(&mut self, target: &Target, count: usize) -> Vec<CallId> {
        (0..count).map(|_| self.call(target)).collect()
    }

    /// Each call arrives a moment after the one before, so that their order is never a tie.
    pub fn call_with(&mut self, target: &Target, arguments: Value) -> CallId {
        self.now += MOMENT;
        let group_call = self.scheduler.group_encoder(target.key(), self.now).map(|_| Vec::new());
        let (status, reply) = match self.scheduler.request(target.key(), &arguments, group_call, self.now) {
            Ok(Requested::IdleWorker(_, worker)) => {
                let was = self.set_status(worker, ProcessStatus::InUse);
                assert!(matches!(was, ProcessStatus::IdleSince(_)), "worker {worker} was {was:?}");
                (CallStatus::Running(worker), None)
            }
            Ok(Requested::Queued { reply, .. }) => (CallStatus::Queued, Some(reply)),
            Err(refusal) => (refusal.into(), None),
        };
        self.calls.push(SimulatedCall { target: target.clone(), status, asked_at: self.now, arguments, reply });
        self.calls.len() - 1
    }

    /// Makes a call, and lets it get a process if the limits allow.
    pub fn run(&mut self, target: &Target) -> CallId {
        let call = self.call(target);
        self.settle();
        call
    }

    pub fn cancel(&mut self, call: CallId) {
        (self.calls[call].status, self.calls[call].reply) = (CallStatus::Cancelled, None);
    }

    /// Ends a running call, and the others of its group. With no `answer`, the gateway has killed its process.
    pub fn finish(&mut self, call: CallId, answer: Option<AnswerStats>) {
        let status = self.status(call);
        let CallStatus::Running(id) = status else { panic!("call {call} is {status:?}") };
        self.calls.iter_mut().filter(|call| call.status == status).for_each(|call| call.status = CallStatus::Finished);
        self.set_status(id, ProcessStatus::IdleSince(self.now));
        let process = &self.processes[&id];
        let worker = (process.target.kind == ProcessKind::Worker).then_some(id);
        match self.scheduler.release(process.pool, worker, answer, self.now) {
            Released::Removed(removed) => {
                assert_eq!(removed, worker);
                self.kill(id);
            }
            _ if answer.is_none() || worker.is_none() => panic!("process {id} was kept, but cannot serve again"),
            Released::Idle => {}
            Released::Reassigned(assignment) => self.deliver(assignment),
        }
    }

    pub fn answer(&mut self, call: CallId) {
        self.finish(call, Some(QUICK));
    }

    pub fn crash(&mut self, call: CallId) {
        let CallStatus::Running(id) = self.status(call) else { panic!("call {call} is not running") };
        self.scheduler.record_crash(self.processes[&id].pool, &self.calls[call].arguments, self.now);
        self.finish(call, None);
    }

    /// Moves the clock, and balances once.
    pub fn balance_after(&mut self, time: Duration) {
        self.now += time;
        let actions = self.scheduler.balance(self.now);
        actions.to_kill.into_iter().for_each(|worker| self.kill(worker));
        for worker in actions.to_start {
            let id = self.add_process(worker.pool);
            self.starting.push_back(id);
        }
        actions.one_shots.into_iter().for_each(|assignment| self.deliver(assignment));
        self.read_replies();
    }

    pub fn balance(&mut self) {
        self.balance_after(Duration::ZERO);
    }

    /// Balances and lets the workers start, until no more are asked for. The clock stands still.
    pub fn settle(&mut self) {
        self.balance();
        while !self.starting.is_empty() {
            while self.finish_start() {}
            self.balance();
        }
    }

    /// Lets the oldest starting worker become ready, and returns whether there was one.
    pub fn finish_start(&mut self) -> bool {
        let Some(worker) = self.starting.pop_front() else { return false };
        self.set_status(worker, ProcessStatus::IdleSince(self.now));
        let files = RequiredFiles::record(self.required_files.clone(), self.now);
        let group_encoder = self.allows_groups.then(|| CallEncoder { data_dir: "".into(), takes_context: false });
        let (pool, started) = (self.processes[&worker].pool, StartedWorker { worker, files, group_encoder });
        if let Some(assignment) = self.scheduler.finish_start(pool, Ok(started), self.now) {
            self.deliver(assignment);
        }
        true
    }

    /// Lets the oldest starting worker fail, and returns whether there was one.
    pub fn fail_start(&mut self) -> bool {
        let Some(worker) = self.starting.pop_front() else { return false };
        let pool = self.processes.remove(&worker).unwrap().pool;
        let error = Diagnostic::error("import-failed", "it does not import").into();
        assert!(self.scheduler.finish_start(pool, Err(error), self.now).is_none());
        true
    }

    pub fn stop(&mut self) {
        self.scheduler.stop().for_each(|worker| self.kill(worker));
        self.read_replies();
    }

    /// Checks that the scheduler counts the same processes as the simulation does.
    pub fn assert_counts_agree(&self) {
        let pools = self.scheduler.pools();
        for pool in pools {
            let processes = || self.processes.values().filter(|process| process.pool == pool.id);
            let count = |status| processes().filter(|process| process.status == status).count();
            assert_eq!((pool.starting, pool.in_use), (count(ProcessStatus::Starting), count(ProcessStatus::InUse)));
            assert_eq!(pool.size(), processes().count());
        }
        assert_eq!(pools.iter().map(|pool| pool.size()).sum::<usize>(), self.processes.len());
    }

    fn add_process(&mut self, id: PoolId) -> ProcessId {
        let pool = self.scheduler.pools().iter().find(|pool| pool.id == id).unwrap();
        let (skill, project) = (pool.skill.clone(), pool.project.clone());
        let target = Target { skill, project, nesting_level: pool.nesting_level, kind: pool.kind };
        self.processes_made += 1;
        self.processes
            .insert(self.processes_made, SimulatedProcess { target, status: ProcessStatus::Starting, pool: id });
        self.processes_made
    }

    fn set_status(&mut self, id: ProcessId, status: ProcessStatus) -> ProcessStatus {
        std::mem::replace(&mut self.processes.get_mut(&id).expect("the process is alive").status, status)
    }

    fn kill(&mut self, id: ProcessId) {
        let status = self.processes.remove(&id).expect("the process is alive").status;
        assert!(matches!(status, ProcessStatus::IdleSince(_)), "process {id} was killed while {status:?}");
    }

    fn deliver(&mut self, Assignment { pool, worker, calls }: Assignment<ProcessId, ProcessId>) {
        let id = worker.unwrap_or_else(|| self.add_process(pool));
        assert_ne!(self.set_status(id, ProcessStatus::InUse), ProcessStatus::InUse, "process {id} was assigned twice");
        assert!(calls.len() == 1 || calls.iter().all(|call| call.group_call.is_some()));
        for call in calls {
            assert!(call.reply.send(Ok(id)).is_ok(), "process {id} went to a cancelled call");
        }
        self.read_replies();
    }

    fn read_replies(&mut self) {
        for call in &mut self.calls {
            let Some(reply) = &mut call.reply else { continue };
            call.status = match reply.try_recv() {
                Err(TryRecvError::Empty) => continue,
                Ok(Ok(id)) => {
                    assert!(self.processes[&id].target.shares_pool_with(&call.target), "a call got another's process");
                    CallStatus::Running(id)
                }
                Ok(Err(refusal)) => refusal.into(),
                Err(TryRecvError::Closed) => {
                    assert!(self.scheduler.is_stopping(), "a queued call was dropped without a reply");
                    CallStatus::Stopping
                }
            };
            call.reply = None;
        }
    }
}
