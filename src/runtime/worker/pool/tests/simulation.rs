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
    config::Config,
    runtime::worker::pool::{
        process_pool::{
            Assignment, Departure, LONE_WAIT, Place, PoolId, PoolKey, ProcessKind, SHORT_STALL, StartedWorker,
        },
        refusal::PoolRefusal,
        required_files::RequiredFiles,
        scheduler::{PoolLimits, Released, Requested, Scheduler},
    },
    runtime::worker::usage::Fitness,
    schema::Parameters,
    skill::{Diagnostic, Run, Skill},
};

pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
/// A step that takes the clock just past a limit.
pub const MOMENT: Duration = Duration::from_micros(1);

pub const QUICK: Departure = Departure::Answered(Duration::ZERO);
pub const SLOW: Departure = Departure::Answered(Duration::from_millis(50));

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

    pub fn with_calls_per_worker(self, calls_per_worker: usize) -> Self {
        Self { skill: Arc::new(Skill { calls_per_worker, ..(*self.skill).clone() }), ..self }
    }

    pub fn shares_pool_with(&self, other: &Self) -> bool {
        (&self.skill.name, &self.project, self.nesting_level, self.kind)
            == (&other.skill.name, &other.project, other.nesting_level, other.kind)
    }

    fn key(&self) -> PoolKey<'_> {
        static NO_SECRETS: BTreeMap<String, String> = BTreeMap::new();
        static CONFIG: std::sync::LazyLock<Arc<Config>> = std::sync::LazyLock::new(|| Config::defaults().into());
        PoolKey {
            config: &CONFIG,
            secrets: &NO_SECRETS,
            skill: &self.skill,
            project: &self.project,
            nesting_level: self.nesting_level,
            kind: self.kind,
        }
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
            PoolRefusal::QueueTimeout { .. } => Self::TimedOut,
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
    pub asked_to_run_alone: bool,
    /// Whether it must have its worker to itself, which is not certain once it has waited long.
    runs_alone: bool,
    /// Whether the call has been cancelled in its worker, and has not stopped yet.
    pub is_stopping: bool,
    place: Option<Place>,
    reply: Option<oneshot::Receiver<Result<(Place, ProcessId), PoolRefusal>>>,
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
    /// Whether a call has left it without an answer, or worn out.
    pub is_unfit: bool,
    pool: PoolId,
}

pub struct Simulation {
    pub scheduler: Scheduler<ProcessId, (Place, ProcessId)>,
    pub now: Instant,
    pub calls: Vec<SimulatedCall>,
    /// The processes that are starting or alive.
    pub processes: BTreeMap<ProcessId, SimulatedProcess>,
    /// The files that the workers which start from here on depend on.
    pub required_files: Vec<PathBuf>,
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

    pub fn call_with(&mut self, target: &Target, arguments: Value) -> CallId {
        self.request(target, arguments, false)
    }

    pub fn call_alone(&mut self, target: &Target) -> CallId {
        self.request(target, Value::Null, true)
    }

    /// Each call arrives a moment after the one before, so that their order is never a tie.
    fn request(&mut self, target: &Target, arguments: Value, runs_alone: bool) -> CallId {
        self.now += MOMENT;
        let (call, requested) =
            (self.calls.len(), self.scheduler.request(target.key(), &arguments.clone().into(), runs_alone, self.now));
        self.calls.push(SimulatedCall {
            target: target.clone(),
            status: CallStatus::Queued,
            asked_at: self.now,
            arguments,
            asked_to_run_alone: runs_alone,
            runs_alone,
            is_stopping: false,
            place: None,
            reply: None,
        });
        match requested {
            Ok(Requested::Placed(place, worker)) => self.place(call, place, worker),
            Ok(Requested::Queued { reply, .. }) => self.calls[call].reply = Some(reply),
            Err(refusal) => self.calls[call].status = refusal.into(),
        }
        call
    }

    /// Starts a call in a process, which must be fit for it.
    fn place(&mut self, call: CallId, place: Place, id: ProcessId) {
        self.calls[call].runs_alone &= self.now - self.calls[call].asked_at <= LONE_WAIT;
        let (process, new) = (&self.processes[&id], &self.calls[call]);
        assert!(process.target.shares_pool_with(&new.target), "a call got another's process");
        assert!(!process.is_unfit, "process {id} got a call although it is unfit");
        assert!(self.calls_in(id).count() < new.target.skill.calls_per_worker, "process {id} got too many calls");
        for other in self.calls_in(id) {
            assert!(!other.is_stopping, "process {id} got a call while another was being cancelled");
            assert!(!other.runs_alone && !new.runs_alone, "a call that must run alone shares process {id}");
        }
        self.set_status(id, ProcessStatus::InUse);
        (self.calls[call].status, self.calls[call].place) = (CallStatus::Running(id), Some(place));
    }

    pub fn calls_in(&self, process: ProcessId) -> impl Iterator<Item = &SimulatedCall> {
        self.calls.iter().filter(move |call| call.status == CallStatus::Running(process))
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

    /// Cancels a running call in its worker. It keeps its place until `finish`.
    pub fn time_out(&mut self, call: CallId) {
        self.calls[call].is_stopping = true;
        self.scheduler.suspend(self.calls[call].place.as_mut().unwrap());
    }

    /// Ends a running call.
    pub fn finish(&mut self, call: CallId, departure: Departure) {
        self.finish_with(call, departure, Fitness::UNLIMITED);
    }

    /// Ends a running call, after which its worker has this fitness.
    pub fn finish_with(&mut self, call: CallId, departure: Departure, fitness: Fitness) {
        let status = std::mem::replace(&mut self.calls[call].status, CallStatus::Finished);
        let CallStatus::Running(id) = status else { panic!("call {call} is {status:?}") };
        self.processes.get_mut(&id).unwrap().is_unfit |=
            fitness.is_worn_out || matches!(departure, Departure::Unanswered);
        let is_idle = self.calls_in(id).next().is_none();
        if is_idle {
            self.set_status(id, ProcessStatus::IdleSince(self.now));
        }
        let place = self.calls[call].place.unwrap();
        let Released { assignments, to_kill, .. } = self.scheduler.release(place, departure, fitness, self.now);
        assert!(to_kill.is_none_or(|killed| killed == id));
        if to_kill.is_some() || place.worker.is_none() || is_idle && self.scheduler.is_stopping() {
            self.kill(id);
        } else {
            assert!(!(is_idle && self.processes[&id].is_unfit), "process {id} was kept, but cannot serve again");
        }
        self.deliver(assignments);
    }

    pub fn answer(&mut self, call: CallId) {
        self.finish(call, QUICK);
    }

    pub fn crash(&mut self, call: CallId) {
        self.scheduler.record_crash(
            self.calls[call].place.unwrap(),
            Some(&self.calls[call].arguments.clone().into()),
            self.now,
        );
        self.finish(call, Departure::Unanswered);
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
        self.deliver(actions.assignments);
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

    /// Lets the pools grow for this long, with workers that take `import` to start.
    pub fn start_slowly(&mut self, import: Duration, time: Duration) {
        let (ends, mut began) = (self.now + time, BTreeMap::new());
        while self.now < ends {
            self.balance_after(SHORT_STALL);
            self.starting.iter().for_each(|worker| _ = began.entry(*worker).or_insert(self.now));
            while self.starting.front().is_some_and(|worker| self.now - began[worker] >= import) {
                self.finish_start();
            }
        }
    }

    /// Lets the oldest starting worker become ready, and returns whether there was one.
    pub fn finish_start(&mut self) -> bool {
        let Some(worker) = self.starting.pop_front() else { return false };
        self.set_status(worker, ProcessStatus::IdleSince(self.now));
        let files = RequiredFiles::record(self.required_files.clone(), self.now);
        let (pool, started) = (self.processes[&worker].pool, StartedWorker { worker, files });
        let assignments = self.scheduler.finish_start(pool, Ok(started), self.now);
        self.deliver(assignments);
        true
    }

    /// Lets the oldest starting worker fail, and returns whether there was one.
    pub fn fail_start(&mut self) -> bool {
        let Some(worker) = self.starting.pop_front() else { return false };
        let pool = self.processes.remove(&worker).unwrap().pool;
        let error = Diagnostic::error("import-failed", "it does not import").into();
        assert!(self.scheduler.finish_start(pool, Err(error), self.now).is_empty());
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
            assert_eq!(
                (pool.starting, pool.active() - pool.starting),
                (count(ProcessStatus::Starting), count(ProcessStatus::InUse))
            );
            assert_eq!(pool.size(), processes().count());
        }
        assert_eq!(pools.iter().map(|pool| pool.size()).sum::<usize>(), self.processes.len());
    }

    fn add_process(&mut self, id: PoolId) -> ProcessId {
        let pool = self.scheduler.pools().iter().find(|pool| pool.id == id).unwrap();
        let (skill, project) = (pool.skill.clone(), pool.project.clone());
        let target = Target { skill, project, nesting_level: pool.nesting_level, kind: pool.kind };
        self.processes_made += 1;
        self.processes.insert(
            self.processes_made,
            SimulatedProcess { target, status: ProcessStatus::Starting, is_unfit: false, pool: id },
        );
        self.processes_made
    }

    fn set_status(&mut self, id: ProcessId, status: ProcessStatus) {
        self.processes.get_mut(&id).expect("the process is alive").status = status;
    }

    fn kill(&mut self, id: ProcessId) {
        let status = self.processes.remove(&id).expect("the process is alive").status;
        assert!(matches!(status, ProcessStatus::IdleSince(_)), "process {id} was killed while {status:?}");
    }

    fn deliver(&mut self, assignments: Vec<Assignment<ProcessId, (Place, ProcessId)>>) {
        for Assignment { place, worker, reply } in assignments {
            let id = worker.unwrap_or_else(|| self.add_process(place.pool));
            assert!(reply.send(Ok((place, id))).is_ok(), "process {id} went to a cancelled call");
        }
        self.read_replies();
    }

    fn read_replies(&mut self) {
        for call in 0..self.calls.len() {
            let Some(reply) = &mut self.calls[call].reply else { continue };
            match reply.try_recv() {
                Err(TryRecvError::Empty) => continue,
                Ok(Ok((place, id))) => self.place(call, place, id),
                Ok(Err(refusal)) => self.calls[call].status = refusal.into(),
                Err(TryRecvError::Closed) => {
                    assert!(self.scheduler.is_stopping(), "a queued call was dropped without a reply");
                    self.calls[call].status = CallStatus::Stopping;
                }
            }
            self.calls[call].reply = None;
        }
    }
}
