//! One pool: the processes of one revision for one project, and the calls that wait for them. The members of a
//! collection that have the same grants share one.
//!
//! A pool knows how many processes it would like. The scheduler decides how many it gets.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    call_speed::{CallSpeed, QUICK_CALL},
    known_leak::KnownLeak,
    pooled_worker::{PooledWorker, WorkerId},
    refusal::PoolRefusal,
    required_files::RequiredFiles,
    skill_record::SkillRecord,
};
use crate::{
    config::Config,
    runtime::{
        backoff::{Backoff, CrashBackoff},
        sandbox,
        worker::{handle::StartError, usage::Fitness},
    },
    skill::Skill,
};

/// The number of workers that a skill with only quick calls gets.
pub const QUICK_SKILL_WORKERS: usize = 2;
/// When no worker of a pool has taken a call for this long, one more is started.
pub const SHORT_STALL: Duration = Duration::from_millis(25);
/// When none has for this long, one is started for every waiting call. A busy machine alone seldom causes such a gap.
pub const LONG_STALL: Duration = Duration::from_millis(100);
/// A call that should run alone waits this long for a whole worker, and then shares one. It holds back the calls behind
/// it meanwhile, and a crash can leave hundreds like it.
pub const LONE_WAIT: Duration = Duration::from_secs(2);
/// A wait for the workers of calls that run alone is excused for at most this long. A skill that crashes on every input
/// would otherwise hold its queue for one import after another.
pub const MAX_EXCUSED_WAIT: Duration = Duration::from_secs(30);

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
    /// A worker has these in its variables from its start, so a secret that is rotated needs new workers.
    pub secrets: &'a BTreeMap<String, String>,
    /// A worker's sandbox is fixed at its start too, so other grants of paths need new workers.
    pub config: &'a Arc<Config>,
}

impl PoolKey<'_> {
    fn path_grants(&self) -> u64 {
        sandbox::grants_digest(self.config, self.skill, self.project)
    }
}

/// What a call holds of its pool, until `Scheduler::release`.
#[derive(Debug, Clone, Copy)]
pub struct Place {
    pub pool: PoolId,
    /// A one-shot pool has no worker to give, only the right to start a process.
    pub worker: Option<WorkerId>,
    /// How many of the worker's places the call takes.
    size: usize,
    /// The position of the call's skill among the pool's `records`.
    pub record: usize,
    is_cancelled: bool,
}

/// How a call left its place.
#[derive(Debug, Clone, Copy)]
pub enum Departure {
    /// The skill answered, after spending this long on the call.
    Answered(Duration),
    /// The skill did not get the call, or has stopped it.
    Unused,
    /// The skill may still be running the call or has crashed, which leaves its process unfit for another.
    Unanswered,
}

/// `W` is a worker, and `A` is what a queued call is sent when its wait ends. The pool looks inside neither.
pub struct ProcessPool<W, A> {
    pub id: PoolId,
    /// Of the skills that share the pool, this is the one that called first.
    pub skill: Arc<Skill>,
    pub project: String,
    pub secrets: BTreeMap<String, String>,
    pub config: Arc<Config>,
    path_grants: u64,
    /// Whether the latest call of this skill and project came with other secrets or paths. The pool then keeps no idle
    /// workers.
    has_old_grants: bool,
    pub nesting_level: usize,
    pub kind: ProcessKind,
    /// Whether the catalog still has this revision. If not, the pool keeps no idle workers.
    pub is_live: bool,
    files: FilesStatus,
    pub workers: Vec<PooledWorker<W>>,
    workers_made: u64,
    /// The number of commands or scripts that are running.
    one_shots: usize,
    /// The number of workers that are still importing the skill.
    pub starting: usize,
    pub queue: VecDeque<QueuedCall<A>>,
    last_assigned_at: Instant,
    /// The speed of all its calls together, which says whether it should grow.
    speed: CallSpeed,
    pub records: Vec<SkillRecord>,
    /// Set while the latest attempt to start a worker has failed.
    start_failure: Option<StartFailure>,
    leak: KnownLeak,
}

/// Whether the files that a pool's workers need are still in the state directory.
enum FilesStatus {
    /// No worker has started yet.
    Unrecorded,
    Present(RequiredFiles),
    /// The pool finishes the calls that it has, and a new pool takes the later ones.
    Lost,
}

pub struct QueuedCall<A> {
    pub since: Instant,
    /// `LONE_WAIT` and the queue's timeout count from here. It is `since`, unless part of the wait has been excused.
    pub counted_from: Instant,
    /// The receiver is dropped when the call is cancelled.
    pub reply: oneshot::Sender<Result<A, PoolRefusal>>,
    /// How many places of one worker it needs.
    pub size: usize,
    /// How many it needs by its skill's `calls_per_worker`, which is less if it only tries to run alone after a crash.
    pub own_size: usize,
    pub record: usize,
}

/// A place for a call that was queued.
pub struct Assignment<W, A> {
    pub place: Place,
    pub worker: Option<W>,
    pub reply: oneshot::Sender<Result<A, PoolRefusal>>,
}

/// A worker that has just imported its skill, and what its pool learns from it.
pub struct StartedWorker<W> {
    pub worker: W,
    pub files: RequiredFiles,
}

struct StartFailure {
    error: Arc<StartError>,
    backoff: Backoff,
}

impl<A> QueuedCall<A> {
    fn is_cancelled(&self) -> bool {
        self.reply.is_closed()
    }

    fn waits_to_run_alone(&self) -> bool {
        self.size > self.own_size
    }

    fn counted_wait(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.counted_from)
    }

    fn refuse(self, refusal: PoolRefusal) {
        _ = self.reply.send(Err(refusal));
    }
}

impl<W: Clone, A> ProcessPool<W, A> {
    pub fn new(id: PoolId, key: PoolKey, now: Instant) -> Self {
        Self {
            id,
            skill: key.skill.clone(),
            project: key.project.into(),
            secrets: key.secrets.clone(),
            config: key.config.clone(),
            path_grants: key.path_grants(),
            has_old_grants: false,
            nesting_level: key.nesting_level,
            kind: key.kind,
            is_live: true,
            files: FilesStatus::Unrecorded,
            workers: Vec::new(),
            workers_made: 0,
            one_shots: 0,
            starting: 0,
            queue: VecDeque::new(),
            last_assigned_at: now,
            speed: CallSpeed::default(),
            records: Vec::new(),
            start_failure: None,
            leak: KnownLeak::default(),
        }
    }

    /// The number of processes, which all count against `workers.max`.
    pub fn size(&self) -> usize {
        self.workers.len() + self.one_shots + self.starting
    }

    /// The number of processes that count against the skill's own limit. A retired worker does not, so that it is
    /// replaced while it finishes its calls.
    pub fn serving(&self) -> usize {
        self.size() - self.workers.iter().filter(|worker| worker.is_retired).count()
    }

    /// The number of processes that count against the limit which all the projects of a skill share. A project's first
    /// worker does not, or projects that take turns would keep evicting each other's.
    pub fn shared_with_projects(&self) -> usize {
        self.serving().saturating_sub(usize::from(self.kind == ProcessKind::Worker))
    }

    /// The number of processes that are not idle, and so cannot be evicted.
    pub fn active(&self) -> usize {
        self.size() - self.workers.iter().filter(|worker| worker.is_idle()).count()
    }

    /// Whether calls are running in a process that will take more afterwards.
    fn is_in_use(&self) -> bool {
        self.one_shots > 0 || self.workers.iter().any(|worker| !worker.is_idle() && !worker.is_retired)
    }

    pub fn serves(&self, skill: &Skill) -> bool {
        self.skill.workers_id() == skill.workers_id() && (skill.function.is_some() || self.skill.name == skill.name)
    }

    /// The position of a skill among `records`, to which it is added if it is new here.
    pub fn record_of(&mut self, skill: &Skill) -> usize {
        self.records.iter().position(|record| record.name == skill.name).unwrap_or_else(|| {
            self.records.push(SkillRecord { name: skill.name.clone(), ..SkillRecord::default() });
            self.records.len() - 1
        })
    }

    /// Whether a new call with this key belongs here. No call does once the pool has lost its files.
    pub fn accepts(&mut self, key: PoolKey, now: Instant) -> bool {
        if !self.serves(key.skill)
            || (&*self.project, self.nesting_level, self.kind) != (key.project, key.nesting_level, key.kind)
        {
            return false;
        }
        self.has_old_grants =
            self.kind == ProcessKind::Worker && (self.secrets != *key.secrets || self.path_grants != key.path_grants());
        if self.has_old_grants {
            return false;
        }
        if let FilesStatus::Present(files) = &mut self.files
            && files.any_lost(now)
        {
            self.files = FilesStatus::Lost;
        }
        !matches!(self.files, FilesStatus::Lost)
    }

    /// Takes `size` places in the least busy worker that has them. Among equals it is the one that was used last, so
    /// that spare ones reach their idle timeout. A collection fills the busiest worker instead, so that whole ones stay
    /// free for its members that run alone.
    pub fn take_place(&mut self, size: usize, record: usize, now: Instant) -> Option<(Place, W)> {
        let (fills_busiest, places) = (self.skill.function.is_some(), self.skill.worker_places());
        let rank = |taken: usize| if fills_busiest { places.saturating_sub(taken) } else { taken };
        let with_room = self.workers.iter_mut().filter(|worker| worker.has_room_for(size));
        let worker = with_room.min_by_key(|it| (rank(it.taken_places), Reverse(it.last_used)))?;
        worker.taken_places += size;
        self.last_assigned_at = now;
        Some((
            Place { pool: self.id, worker: Some(worker.id), size, record, is_cancelled: false },
            worker.worker.clone(),
        ))
    }

    /// Gives the free places in workers to the queued calls, in their order.
    pub fn assign_places(&mut self, now: Instant) -> Vec<Assignment<W, A>> {
        let mut assignments = Vec::new();
        while let Some(call) = self.pop_call() {
            let Some((place, worker)) = self.take_place(call.size, call.record, now) else {
                self.queue.push_front(call);
                break;
            };
            assignments.push(Assignment { place, worker: Some(worker), reply: call.reply });
        }
        assignments
    }

    /// Lets the first queued call start a process of its own.
    pub fn assign_one_shot(&mut self, now: Instant) -> Option<Assignment<W, A>> {
        let QueuedCall { reply, size, record, .. } = self.pop_call()?;
        self.one_shots += 1;
        self.last_assigned_at = now;
        Some(Assignment {
            place: Place { pool: self.id, worker: None, size, record, is_cancelled: false },
            worker: None,
            reply,
        })
    }

    fn pop_call(&mut self) -> Option<QueuedCall<A>> {
        std::iter::from_fn(|| self.queue.pop_front()).find(|call| !call.is_cancelled())
    }

    pub fn worker_of(&mut self, place: Place) -> Option<&mut PooledWorker<W>> {
        self.workers.iter_mut().find(|worker| Some(worker.id) == place.worker)
    }

    /// Ends a start that the scheduler asked for. A failure pauses further starts, and a success ends that pause.
    pub fn finish_start(&mut self, started: Result<StartedWorker<W>, StartError>, now: Instant) {
        self.starting -= 1;
        let earlier_failure = self.start_failure.take();
        match started {
            Ok(StartedWorker { worker, files }) => {
                if matches!(self.files, FilesStatus::Unrecorded) {
                    self.files = FilesStatus::Present(files);
                }
                self.workers_made += 1;
                let open_places = self.leak.safe_calls_when_new(now).unwrap_or(self.skill.worker_places());
                self.workers.push(PooledWorker::new(WorkerId(self.workers_made), worker, open_places, now));
            }
            Err(error) => {
                // A full disk is not the skill's fault, so the pause stays short and ends soon after there is room.
                let earlier_failure = earlier_failure.filter(|_| !error.is_disk_full);
                let mut backoff = earlier_failure.map(|failure| failure.backoff).unwrap_or_default();
                backoff.pause(now);
                self.start_failure = Some(StartFailure { error: Arc::new(error), backoff });
            }
        }
    }

    /// Marks a place's call as cancelled, which suspends its worker until the place is given back.
    pub fn suspend(&mut self, place: &mut Place) {
        if let Some(worker) = self.worker_of(*place).filter(|_| !place.is_cancelled) {
            worker.cancelled_calls += 1;
            place.is_cancelled = true;
        }
        self.record_no_answer(*place);
    }

    fn record_no_answer(&mut self, place: Place) {
        self.speed.record_no_answer();
        self.records[place.record].speed.record_no_answer();
    }

    /// Takes a place back, and retires its worker if that is unfit, worn out or spare.
    pub fn free_place(&mut self, place: Place, departure: Departure, fitness: Fitness, now: Instant) {
        self.leak.learn(fitness, self.skill.worker_places(), now);
        let open_places = self.leak.safe_calls(fitness, now).min(self.skill.worker_places());
        let retires = match departure {
            Departure::Answered(busy) => {
                let record = &mut self.records[place.record];
                record.crashes = CrashBackoff::default();
                record.speed.record(busy);
                self.speed.record(busy);
                // While calls are queued, no worker is ever idle, so the idle timeout would not remove the spare ones.
                self.speed.is_time_to_shrink() && self.serving() > QUICK_SKILL_WORKERS && !self.queue.is_empty()
            }
            Departure::Unused => false,
            Departure::Unanswered => {
                self.record_no_answer(place);
                true
            }
        };
        let Some(worker) = self.worker_of(place) else {
            self.one_shots -= 1;
            return;
        };
        worker.taken_places -= place.size;
        worker.cancelled_calls -= usize::from(place.is_cancelled);
        worker.open_places = open_places;
        worker.is_retired |= retires || fitness.is_worn_out;
        worker.last_used = now;
    }

    /// How many more processes the queued calls justify.
    pub fn wanted_processes(&self, now: Instant) -> usize {
        let Some(first) = self.queue.front() else { return 0 };
        let (places, waited) = (self.skill.worker_places(), now.saturating_duration_since(first.since));
        // A cancelled call mostly stops at once, so for a moment its worker's free places are still counted on.
        let suspended = self.workers.iter().filter(|worker| worker.is_suspended() && waited <= LONG_STALL);
        let expected = self.starting * places + suspended.map(|worker| places - worker.taken_places).sum::<usize>();
        let unserved = self.queue.iter().map(|call| call.size).sum::<usize>().saturating_sub(expected).div_ceil(places);
        let stall = now.saturating_duration_since(self.last_assigned_at);
        let one_at_a_time = usize::from(self.starting == 0);
        let wanted = match () {
            () if self.kind == ProcessKind::OneShot => unserved,
            () if self.start_pause(now).is_some() => 0,
            // Until a worker has a call, nothing shows that one worker is too few.
            () if !self.is_in_use() => one_at_a_time,
            () if self.speed.is_slow() || stall > LONG_STALL => unserved,
            () if stall > SHORT_STALL => one_at_a_time,
            () if self.queue.len() > 1 || waited > QUICK_CALL * 10 => {
                QUICK_SKILL_WORKERS.saturating_sub(self.serving())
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

    /// Starts the queue's waits afresh while workers are starting for calls that run alone. After a crash there may be
    /// no worker at all, and a slow import would use up the wait before any call could have had one to itself.
    fn excuse_wait_for_starts(&mut self, now: Instant) {
        if self.starting > 0 && self.queue.iter().any(QueuedCall::waits_to_run_alone) {
            self.queue.iter_mut().for_each(|call| call.counted_from = now.min(call.since + MAX_EXCUSED_WAIT));
        }
    }

    /// Drops the cancelled calls, and refuses those that have waited too long or that no worker can come for.
    pub fn prune_queue(&mut self, queue_timeout: Duration, now: Instant) {
        self.queue.retain(|call| !call.is_cancelled());
        self.excuse_wait_for_starts(now);
        let waited_long = self.queue.iter_mut().take_while(|call| call.counted_wait(now) > LONE_WAIT);
        waited_long.for_each(|call| call.size = call.own_size);
        if let (0, Some((error, retry_after))) = (self.serving(), self.start_pause(now)) {
            let error = error.clone();
            self.queue
                .drain(..)
                .for_each(|call| call.refuse(PoolRefusal::StartFailed { error: error.clone(), retry_after }));
        }
        // The calls that a pool's first worker is importing for are bounded by `workers.start_timeout` instead.
        let exempt = if self.is_in_use() { 0 } else { self.starting * self.skill.worker_places() };
        let waited_for_worker = self.kind == ProcessKind::Worker;
        while self.queue.get(exempt).is_some_and(|call| call.counted_wait(now) > queue_timeout) {
            self.queue
                .remove(exempt)
                .into_iter()
                .for_each(|call| call.refuse(PoolRefusal::QueueTimeout { waited_for_worker }));
        }
    }

    /// Takes out the workers that have been idle for too long, or all idle ones if the pool expects no more calls.
    pub fn take_expired(&mut self, idle_timeout: Duration, now: Instant) -> impl Iterator<Item = W> {
        let is_obsolete = !self.is_live || self.has_old_grants || matches!(self.files, FilesStatus::Lost);
        let has_expired = move |last_used| is_obsolete || now.saturating_duration_since(last_used) > idle_timeout;
        self.workers.extract_if(.., move |it| it.is_idle() && has_expired(it.last_used)).map(|it| it.worker)
    }

    /// Takes out the retired worker whose last call has just left.
    pub fn take_retired(&mut self) -> Option<W> {
        let at = self.workers.iter().position(|worker| worker.is_retired && worker.is_idle())?;
        Some(self.workers.remove(at).worker)
    }

    /// Whether the pool has processes, queued calls, or recent failures that the next call must know of.
    pub fn is_needed(&self, now: Instant) -> bool {
        let has_failed = self.records.iter().any(|record| record.crashes.has_recent_crash(now))
            || self.start_failure.as_ref().is_some_and(|failure| failure.backoff.has_recent_failure(now))
            || self.leak.safe_calls_when_new(now).is_some();
        self.size() > 0 || !self.queue.is_empty() || self.is_live && has_failed
    }
}
