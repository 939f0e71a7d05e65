//! One pool: the processes of one revision for one project, and the calls that wait for them.
//!
//! A pool knows how many processes it would like. The scheduler decides how many it gets.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    backoff::{Backoff, CrashBackoff},
    refusal::PoolRefusal,
    required_files::RequiredFiles,
};
use crate::{
    runtime::worker::{group, handle::StartError, protocol::CallEncoder},
    skill::Skill,
};

/// A call is quick if the skill spends at most this long on it. Such a call costs less than passing it to a worker, so
/// more workers would only compete for the cores.
pub const QUICK_CALL: Duration = Duration::from_micros(300);
/// The number of workers that a skill with only quick calls gets.
pub const QUICK_SKILL_WORKERS: usize = 2;
/// A skill is slow while more than this share of its recent calls are not quick.
const SLOW_SHARE: f32 = 0.25;
/// After this many quick calls in a row, a pool with more than `QUICK_SKILL_WORKERS` gives one worker up.
pub const SHRINK_STREAK: u32 = 2000;
/// After this many quick calls in a row that print nothing, a read's waiting calls go to a worker in groups.
pub const GROUP_STREAK: u32 = 64;
/// When no worker of a pool has taken a call for this long, one more is started.
pub const SHORT_STALL: Duration = Duration::from_millis(25);
/// When none has for this long, one is started for every waiting call. A busy machine alone seldom causes such a gap.
pub const LONG_STALL: Duration = Duration::from_millis(100);

/// Names a pool. An id is never used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ProcessKind {
    /// The pool starts workers, and keeps them between calls.
    Worker,
    /// Each call starts a command or a script of its own. The pool only counts those processes.
    OneShot,
}

/// The calls that agree on all of this share a pool.
#[derive(Clone, Copy)]
pub struct PoolKey<'a> {
    pub skill: &'a Arc<Skill>,
    pub project: &'a str,
    /// How many workers above the call are waiting for it.
    pub nesting_level: usize,
    pub kind: ProcessKind,
}

/// What a pool learns from a call that the skill answered.
#[derive(Clone, Copy)]
pub struct AnswerStats {
    /// How long the skill spent on the call.
    pub busy: Duration,
    pub has_printed: bool,
}

/// `W` is a worker, and `A` is what a queued call is sent when its wait ends. The pool looks inside neither.
pub struct ProcessPool<W, A> {
    pub id: PoolId,
    pub skill: Arc<Skill>,
    pub project: String,
    pub nesting_level: usize,
    pub kind: ProcessKind,
    /// Whether the catalog still has this revision. If not, the pool keeps no idle workers.
    pub is_live: bool,
    files: FilesStatus,
    /// The worker that was used last is at the end and is used next, so that spare ones reach their idle timeout.
    pub idle: Vec<IdleWorker<W>>,
    /// The number of processes that calls are using.
    pub in_use: usize,
    /// The number of workers that are still importing the skill.
    pub starting: usize,
    pub queue: VecDeque<QueuedCall<A>>,
    last_assigned_at: Instant,
    speed: CallSpeed,
    /// Set once a worker has started, and only for a skill whose calls may go in groups at all.
    group_encoder: Option<CallEncoder>,
    pub crashes: CrashBackoff,
    /// Set while the latest attempt to start a worker has failed.
    start_failure: Option<StartFailure>,
}

/// Whether the files that a pool's workers need are still in the state directory.
enum FilesStatus {
    /// No worker has started yet.
    Unrecorded,
    Present(RequiredFiles),
    /// The pool finishes the calls that it has, and a new pool takes the later ones.
    Lost,
}

pub struct IdleWorker<W> {
    pub worker: W,
    pub since: Instant,
}

pub struct QueuedCall<A> {
    pub since: Instant,
    /// The receiver is dropped when the call is cancelled.
    pub reply: oneshot::Sender<Result<A, PoolRefusal>>,
    /// The call's JSON, if it may join a group.
    pub group_call: Option<Vec<u8>>,
}

/// A process of a pool, and the queued calls that get it. It counts as in use until `Scheduler::release`.
pub struct Assignment<W, A> {
    pub pool: PoolId,
    /// A one-shot pool has no worker to give, only the right to start a process.
    pub worker: Option<W>,
    /// There is one call, or several that go to the worker as a group.
    pub calls: Vec<QueuedCall<A>>,
}

/// A worker that has just imported its skill, and what its pool learns from it.
pub struct StartedWorker<W> {
    pub worker: W,
    pub files: RequiredFiles,
    /// Absent if the skill's calls must never go in groups.
    pub group_encoder: Option<CallEncoder>,
}

struct StartFailure {
    error: Arc<StartError>,
    backoff: Backoff,
}

/// How quickly a skill has been answering.
#[derive(Default)]
struct CallSpeed {
    /// A moving average of the share of calls that were not quick.
    slow_share: f32,
    /// The number of calls since the skill was last slow, or one call took longer than `SHORT_STALL`.
    quick_streak: u32,
    /// How many of those calls, counting back from the latest, were answered with nothing printed.
    silent_streak: u32,
}

impl CallSpeed {
    fn is_slow(&self) -> bool {
        self.slow_share > SLOW_SHARE
    }

    fn record(&mut self, AnswerStats { busy, has_printed }: AnswerStats) {
        self.slow_share += (f32::from(busy > QUICK_CALL) - self.slow_share) / 16.0;
        self.quick_streak = if self.is_slow() || busy > SHORT_STALL { 0 } else { self.quick_streak.saturating_add(1) };
        self.silent_streak =
            if has_printed || self.quick_streak == 0 { 0 } else { self.silent_streak.saturating_add(1) };
    }
}

impl<A> QueuedCall<A> {
    fn is_cancelled(&self) -> bool {
        self.reply.is_closed()
    }

    fn refuse(self, refusal: PoolRefusal) {
        _ = self.reply.send(Err(refusal));
    }
}

impl<W, A> ProcessPool<W, A> {
    pub fn new(id: PoolId, key: PoolKey, now: Instant) -> Self {
        Self {
            id,
            skill: key.skill.clone(),
            project: key.project.into(),
            nesting_level: key.nesting_level,
            kind: key.kind,
            is_live: true,
            files: FilesStatus::Unrecorded,
            idle: Vec::new(),
            in_use: 0,
            starting: 0,
            queue: VecDeque::new(),
            last_assigned_at: now,
            speed: CallSpeed::default(),
            group_encoder: None,
            crashes: CrashBackoff::default(),
            start_failure: None,
        }
    }

    /// The number of processes that count against the limits.
    pub fn size(&self) -> usize {
        self.idle.len() + self.active()
    }

    /// The number of processes that are not idle, and so cannot be evicted.
    pub fn active(&self) -> usize {
        self.in_use + self.starting
    }

    pub fn serves(&self, skill: &Skill) -> bool {
        self.skill.revision == skill.revision && self.skill.name == skill.name
    }

    /// Whether a new call with this key belongs here. No call does once the pool has lost its files.
    pub fn accepts(&mut self, key: PoolKey, now: Instant) -> bool {
        if !self.serves(key.skill)
            || (&*self.project, self.nesting_level, self.kind) != (key.project, key.nesting_level, key.kind)
        {
            return false;
        }
        if let FilesStatus::Present(files) = &mut self.files
            && files.any_lost(now)
        {
            self.files = FilesStatus::Lost;
        }
        !matches!(self.files, FilesStatus::Lost)
    }

    /// The encoder for calls that join a group, while the pool sends its waiting calls in groups.
    pub fn group_encoder(&self) -> Option<&CallEncoder> {
        self.group_encoder.as_ref().filter(|_| self.speed.silent_streak >= GROUP_STREAK)
    }

    /// Takes the idle worker that was used last, for a call that then has no need to queue.
    pub fn take_idle(&mut self, now: Instant) -> Option<W> {
        let idle = self.idle.pop()?;
        self.mark_in_use(now);
        Some(idle.worker)
    }

    /// Gives a free worker to the first queued calls. If there are none, it becomes idle.
    pub fn assign_worker(&mut self, worker: W, now: Instant) -> Option<Assignment<W, A>> {
        let Some(first) = self.pop_call() else {
            self.idle.push(IdleWorker { worker, since: now });
            return None;
        };
        let forms_group = self.group_encoder().is_some() && first.group_call.is_some();
        let mut calls = vec![first];
        if forms_group {
            let behind = std::iter::from_fn(|| self.queue.pop_front_if(|call| call.group_call.is_some()));
            calls.extend(behind.filter(|call| !call.is_cancelled()).take(group::MAX_CALLS - 1));
        }
        self.mark_in_use(now);
        Some(Assignment { pool: self.id, worker: Some(worker), calls })
    }

    /// Lets the first queued call start a process of its own.
    pub fn assign_one_shot(&mut self, now: Instant) -> Option<Assignment<W, A>> {
        let call = self.pop_call()?;
        self.mark_in_use(now);
        Some(Assignment { pool: self.id, worker: None, calls: vec![call] })
    }

    fn pop_call(&mut self) -> Option<QueuedCall<A>> {
        std::iter::from_fn(|| self.queue.pop_front()).find(|call| !call.is_cancelled())
    }

    fn mark_in_use(&mut self, now: Instant) {
        self.in_use += 1;
        self.last_assigned_at = now;
    }

    /// Ends a start that the scheduler asked for. A failure pauses further starts, and a success ends that pause.
    pub fn finish_start(
        &mut self,
        started: Result<StartedWorker<W>, StartError>,
        now: Instant,
    ) -> Option<Assignment<W, A>> {
        self.starting -= 1;
        let earlier_failure = self.start_failure.take();
        match started {
            Ok(StartedWorker { worker, files, group_encoder }) => {
                if matches!(self.files, FilesStatus::Unrecorded) {
                    self.files = FilesStatus::Present(files);
                }
                self.group_encoder = group_encoder;
                self.assign_worker(worker, now)
            }
            Err(error) => {
                let mut backoff = earlier_failure.map(|failure| failure.backoff).unwrap_or_default();
                backoff.pause(now);
                self.start_failure = Some(StartFailure { error: Arc::new(error), backoff });
                None
            }
        }
    }

    /// Ends one use of a process, and returns whether the pool wants to keep it. `answer` is `None` if the skill did
    /// not answer, which leaves its process unfit for another call.
    pub fn finish_use(&mut self, answer: Option<AnswerStats>) -> bool {
        let size = self.size();
        self.in_use -= 1;
        let Some(answer) = answer else {
            self.speed.silent_streak = 0;
            return false;
        };
        self.crashes = CrashBackoff::default();
        self.speed.record(answer);
        // While calls are queued, no worker is ever idle, so the idle timeout would not remove the spare ones.
        let shrinks = self.speed.quick_streak > SHRINK_STREAK && size > QUICK_SKILL_WORKERS && !self.queue.is_empty();
        if shrinks {
            self.speed.quick_streak = 0;
        }
        !shrinks
    }

    /// How many more processes the queued calls justify.
    pub fn wanted_processes(&self, now: Instant) -> usize {
        let Some(first) = self.queue.front() else { return 0 };
        let unserved = self.queue.len().saturating_sub(self.starting);
        let stall = now.saturating_duration_since(self.last_assigned_at);
        let one_at_a_time = usize::from(self.starting == 0);
        let wanted = match () {
            () if self.kind == ProcessKind::OneShot => unserved,
            () if self.start_pause(now).is_some() => 0,
            // Until a worker has a call, nothing shows that one worker is too few.
            () if self.in_use == 0 => one_at_a_time,
            () if self.speed.is_slow() || stall > LONG_STALL => unserved,
            () if stall > SHORT_STALL => one_at_a_time,
            () if self.queue.len() > 1 || now.saturating_duration_since(first.since) > QUICK_CALL * 10 => {
                QUICK_SKILL_WORKERS.saturating_sub(self.size())
            }
            () => 0,
        };
        wanted.min(unserved)
    }

    /// While starts are paused, the error of the last one and the time that is left.
    fn start_pause(&self, now: Instant) -> Option<(&Arc<StartError>, Duration)> {
        let failure = self.start_failure.as_ref()?;
        Some((&failure.error, failure.backoff.remaining(now)?))
    }

    /// Drops the cancelled calls, and refuses those that have waited too long or that no worker can come for.
    pub fn prune_queue(&mut self, queue_timeout: Duration, now: Instant) {
        self.queue.retain(|call| !call.is_cancelled());
        if let (0, Some((error, retry_after))) = (self.size(), self.start_pause(now)) {
            let error = error.clone();
            self.queue
                .drain(..)
                .for_each(|call| call.refuse(PoolRefusal::StartFailed { error: error.clone(), retry_after }));
        }
        // The call that a pool's first worker is importing for is bounded by `workers.start_timeout` instead.
        let exempt = if self.in_use == 0 { self.starting } else { 0 };
        while self.queue.get(exempt).is_some_and(|call| now.saturating_duration_since(call.since) > queue_timeout) {
            self.queue.remove(exempt).into_iter().for_each(|call| call.refuse(PoolRefusal::QueueTimeout));
        }
    }

    /// Takes out the workers that have been idle for too long, or all idle ones if the pool expects no more calls.
    pub fn take_expired(&mut self, idle_timeout: Duration, now: Instant) -> impl Iterator<Item = W> {
        let is_obsolete = !self.is_live || matches!(self.files, FilesStatus::Lost);
        self.idle
            .extract_if(.., move |idle| is_obsolete || now.saturating_duration_since(idle.since) > idle_timeout)
            .map(|idle| idle.worker)
    }

    /// Whether the pool has processes, queued calls, or recent failures that the next call must know of.
    pub fn is_needed(&self, now: Instant) -> bool {
        let has_failed = self.crashes.has_recent_crash(now)
            || self.start_failure.as_ref().is_some_and(|failure| failure.backoff.has_recent_failure(now));
        self.size() > 0 || !self.queue.is_empty() || self.is_live && has_failed
    }
}
