//! Shares `workers.max` among the pools: it decides which of them grow and which give way.
//!
//! The scheduler starts no process, kills none and reads no clock. Its methods take the time and return what is to be
//! done, so that the slow work happens outside its lock and its tests need no processes.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    call_speed::CallSpeed,
    process_pool::{
        Assignment, Departure, Place, PoolId, PoolKey, ProcessKind, ProcessPool, QueuedCall, StartedWorker,
    },
    refusal::PoolRefusal,
};
use crate::{
    config::Config,
    json::JsonText,
    runtime::worker::{handle::StartError, usage::Fitness},
    skill::{Skill, WorkerUse},
};

/// The `workers` settings of the same names, and `calls.queue_timeout`.
#[derive(Debug, Clone, Copy)]
pub struct PoolLimits {
    pub max: usize,
    pub per_skill: usize,
    pub idle_timeout: Duration,
    pub queue_timeout: Duration,
}

/// `W` is a worker, and `A` is what a queued call is sent when its wait ends.
pub struct Scheduler<W, A> {
    limits: PoolLimits,
    /// A pool is removed once it has no processes, queued calls or recent failures, so a linear search is short.
    pools: Vec<ProcessPool<W, A>>,
    pools_made: u64,
    /// By nesting level, the neediest pool that found no room in the latest `balance`. The next worker at that level to
    /// finish a call may give way to it.
    starved: BTreeMap<usize, Demand>,
    expects_balance_soon: bool,
    is_stopping: bool,
}

/// How badly a pool needs another process. The least is the neediest: the smallest pool, and then the longest wait.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Demand {
    size: usize,
    waiting_since: Instant,
}

/// What a call gets when it asks for a process.
pub enum Requested<W, A> {
    /// A worker had room.
    Placed(Place, W),
    /// The call has to wait. With `balance_now`, the next `balance` should not wait for its usual time.
    Queued { reply: oneshot::Receiver<Result<A, PoolRefusal>>, balance_now: bool },
}

/// What the caller of `release` has to do once it has released the lock.
pub struct Released<W, A> {
    pub assignments: Vec<Assignment<W, A>>,
    pub to_kill: Option<W>,
    /// Whether a process has left its pool or been retired, so that `balance` has room to give out.
    pub has_room: bool,
}

/// What the caller of `balance` has to do once it has released the lock.
pub struct BalanceActions<W, A> {
    pub to_kill: Vec<W>,
    /// Each of these must end in `finish_start`.
    pub to_start: Vec<WorkerToStart>,
    pub assignments: Vec<Assignment<W, A>>,
}

pub struct WorkerToStart {
    pub pool: PoolId,
    pub skill: Arc<Skill>,
    pub project: String,
    pub secrets: BTreeMap<String, String>,
    pub config: Arc<Config>,
}

/// The most processes that serve one pool. Shared workers start only when the others are full, so `concurrency` needs
/// to allow few. It allows up to `per_skill` all the same, for the calls that must run alone.
///
/// Each member of a collection adds what it would get by itself, so that a slow one leaves workers for the others.
pub fn pool_limit(skill: &Skill, per_skill: usize) -> usize {
    let limit = |&WorkerUse { concurrency, calls_per_worker }: &WorkerUse| {
        concurrency.map_or(per_skill, |calls| calls.div_ceil(calls_per_worker).max(calls.min(per_skill)))
    };
    match skill.worker_group() {
        Some(group) => group.members.iter().map(limit).fold(0, usize::saturating_add),
        None => limit(&skill.worker_use()),
    }
}

impl<W: Clone, A> Scheduler<W, A> {
    pub fn new(limits: PoolLimits) -> Self {
        Self {
            limits,
            pools: Vec::new(),
            pools_made: 0,
            starved: BTreeMap::new(),
            expects_balance_soon: false,
            is_stopping: false,
        }
    }

    /// Gives a call a place in a worker, or queues it. With `runs_alone`, it shares that worker with no other call.
    pub fn request(
        &mut self,
        key: PoolKey,
        arguments: &JsonText,
        runs_alone: bool,
        now: Instant,
    ) -> Result<Requested<W, A>, PoolRefusal> {
        if self.is_stopping {
            return Err(PoolRefusal::Stopping);
        }
        let expects_balance_soon = self.expects_balance_soon;
        let pool = self.find_or_create(key, now);
        let record = pool.record_of(key.skill);
        if let Some(retry_after) = pool.records[record].crashes.pause_for(arguments, now) {
            return Err(PoolRefusal::Crashing { retry_after });
        }
        let places = key.skill.worker_places();
        let own_size = places.div_ceil(key.skill.calls_per_worker);
        let size = if runs_alone { places } else { own_size };
        if pool.queue.is_empty()
            && let Some((place, worker)) = pool.take_place(size, record, now)
        {
            return Ok(Requested::Placed(place, worker));
        }
        let (sender, reply) = oneshot::channel();
        pool.queue.push_back(QueuedCall { since: now, counted_from: now, reply: sender, size, own_size, record });
        // Only `balance` can serve a one-shot call, or a call whose pool has no worker that could come free.
        let balance_now = !expects_balance_soon || key.kind == ProcessKind::OneShot || pool.serving() == 0;
        self.expects_balance_soon = true;
        Ok(Requested::Queued { reply, balance_now })
    }

    /// Takes a place back. After `stop`, its worker ends when its last call lets go of it.
    pub fn release(&mut self, place: Place, departure: Departure, fitness: Fitness, now: Instant) -> Released<W, A> {
        let Some(pool) = self.pools.iter_mut().find(|pool| pool.id == place.pool) else {
            return Released { assignments: Vec::new(), to_kill: None, has_room: false };
        };
        let serving = pool.serving();
        pool.free_place(place, departure, fitness, now);
        // Giving way evens out the pools' shares. When there are more pools than workers, they go in order of arrival.
        // A pool that is losing a process already has given way enough.
        let gives_way = |starved: &Demand| {
            let has_waited_longer = || pool.queue.front().is_none_or(|own| own.since > starved.waiting_since);
            let is_whole = pool.serving() == serving && pool.size() == serving;
            is_whole && (serving > starved.size + 1 || starved.size == 0 && has_waited_longer())
        };
        if self.starved.get(&pool.nesting_level).is_some_and(gives_way) {
            self.starved.remove(&pool.nesting_level);
            pool.worker_of(place).into_iter().for_each(|worker| worker.is_retired = true);
        }
        let to_kill = pool.take_retired();
        let has_room = to_kill.is_some() || pool.serving() < serving;
        Released { assignments: pool.assign_places(now), to_kill, has_room }
    }

    /// Keeps new calls from a place's worker until the place is released.
    pub fn suspend(&mut self, place: &mut Place) {
        if let Some(pool) = self.find(place.pool) {
            pool.suspend(place);
        }
    }

    /// Counts a crash towards its skill's pause, once for each process. The place still has to be released.
    pub fn record_crash(&mut self, place: Place, arguments: Option<&JsonText>, now: Instant) {
        if let Some(pool) = self.find(place.pool)
            && !pool.worker_of(place).is_some_and(|worker| std::mem::replace(&mut worker.has_crashed, true))
        {
            pool.records[place.record].crashes.record(arguments, now);
        }
    }

    /// Ends a start that `balance` asked for. After `stop`, the worker is dropped.
    pub fn finish_start(
        &mut self,
        id: PoolId,
        started: Result<StartedWorker<W>, StartError>,
        now: Instant,
    ) -> Vec<Assignment<W, A>> {
        let Some(pool) = self.find(id) else { return Vec::new() };
        pool.finish_start(started, now);
        pool.assign_places(now)
    }

    /// Whether the speed of this skill in any of its pools passes a test.
    pub fn has_speed(&self, skill: &Skill, test: fn(&CallSpeed) -> bool) -> bool {
        let mut records = self.pools.iter().filter(|pool| pool.serves(skill)).flat_map(|pool| &pool.records);
        records.any(|record| test(&record.speed) && record.name == skill.name)
    }

    /// Marks which pools' revisions are live. The next `balance` takes the idle workers of the others.
    pub fn retain(&mut self, is_live: impl Fn(&Skill) -> bool) {
        self.pools.iter_mut().for_each(|pool| pool.is_live = is_live(&pool.skill));
    }

    /// Refuses all later calls, and returns the idle workers. Queued calls see their channels close.
    pub fn stop(&mut self) -> impl Iterator<Item = W> + use<W, A> {
        self.is_stopping = true;
        let workers = std::mem::take(&mut self.pools).into_iter().flat_map(|pool| pool.workers);
        workers.filter(|it| it.is_idle()).map(|it| it.worker)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Whether a call has queued since the latest `balance`, or was left waiting by it. If so, the next one must follow
    /// within milliseconds.
    pub fn expects_balance_soon(&self) -> bool {
        self.expects_balance_soon
    }

    /// Applies the timeouts, and gives the room that there is to the pools whose calls are waiting.
    pub fn balance(&mut self, now: Instant) -> BalanceActions<W, A> {
        let mut actions = BalanceActions { to_kill: Vec::new(), to_start: Vec::new(), assignments: Vec::new() };
        for pool in &mut self.pools {
            pool.prune_queue(self.limits.queue_timeout, now);
            // A call that needed a whole worker may have given up on that, so that it and those behind it fit now.
            actions.assignments.extend(pool.assign_places(now));
            actions.to_kill.extend(pool.take_expired(self.limits.idle_timeout, now));
        }
        self.pools.retain(|pool| pool.is_needed(now));

        self.starved.clear();
        let mut needy: Vec<_> = (self.pools.iter().enumerate())
            .filter_map(|(index, pool)| {
                let demand = Demand { size: pool.serving(), waiting_since: pool.queue.front()?.since };
                Some((demand, index, pool.wanted_processes(now)))
            })
            .filter(|(.., wanted)| *wanted > 0)
            .collect();
        // Processes go one at a time to the neediest pool, so that scarce room is shared out evenly.
        while let Some(neediest) = (0..needy.len()).min_by_key(|at| needy[*at]) {
            let (demand, index, wanted) = &mut needy[neediest];
            let grew = self.grow(*index, *demand, &mut actions, now);
            demand.size += 1;
            *wanted -= 1;
            if !grew || *wanted == 0 {
                needy.swap_remove(neediest);
            }
        }
        self.expects_balance_soon = self.pools.iter().any(|pool| !pool.queue.is_empty());
        actions
    }

    /// Adds one process to a pool if the limits allow it, evicting an idle worker if that makes the room.
    fn grow(&mut self, index: usize, demand: Demand, actions: &mut BalanceActions<W, A>, now: Instant) -> bool {
        let PoolLimits { max, per_skill, .. } = self.limits;
        let (skill, level) = (self.pools[index].skill.clone(), self.pools[index].nesting_level);
        let pool_limit = pool_limit(&skill, per_skill);
        if demand.size >= pool_limit {
            return false;
        }
        let level_pools = || self.pools.iter().filter(|pool| pool.nesting_level == level);
        let skill_pools = || level_pools().filter(|pool| pool.serves(&skill));
        // The last quarter of `max` is for skills with nothing running, so that slow calls cannot make them wait.
        let is_rest_reserved = skill_pools().any(|pool| pool.active() > 0)
            && level_pools().map(ProcessPool::active).sum::<usize>() >= max - max.div_ceil(4);
        // Each project may have one worker. Beyond that, the projects share what a single one could add to its first.
        let shared = skill_pools().map(ProcessPool::shared_with_projects).sum::<usize>();
        let is_skill_full = match self.pools[index].kind {
            ProcessKind::Worker => demand.size > 0 && shared + 1 >= pool_limit.max(per_skill),
            ProcessKind::OneShot => shared >= pool_limit.max(per_skill),
        };
        let is_full = is_skill_full || level_pools().map(ProcessPool::size).sum::<usize>() >= max;
        if is_rest_reserved || is_full && !self.evict(level, is_skill_full.then_some(&skill), actions) {
            // No one need give way to a skill that has all it may have, unless this project has no process at all.
            if !is_skill_full || demand.size == 0 {
                self.starved.entry(level).or_insert(demand);
            }
            return false;
        }
        let pool = &mut self.pools[index];
        match pool.kind {
            ProcessKind::Worker => {
                pool.starting += 1;
                let (project, secrets, config) = (pool.project.clone(), pool.secrets.clone(), pool.config.clone());
                actions.to_start.push(WorkerToStart { pool: pool.id, skill, project, secrets, config });
            }
            ProcessKind::OneShot => {
                let Some(assignment) = pool.assign_one_shot(now) else { return false };
                actions.assignments.push(assignment);
            }
        }
        true
    }

    /// Removes the worker at this nesting level that has been idle longest, and returns whether there was one. With
    /// `only_of`, it is one of that skill, and not the only one of its project.
    fn evict(&mut self, level: usize, only_of: Option<&Skill>, actions: &mut BalanceActions<W, A>) -> bool {
        let pools = self.pools.iter_mut().filter(|pool| pool.nesting_level == level);
        let candidates =
            pools.filter(|pool| only_of.is_none_or(|it| pool.serves(it) && pool.shared_with_projects() > 0));
        let longest_idle = candidates.filter_map(|pool| {
            let idle = pool.workers.iter().enumerate().filter(|(_, worker)| worker.is_idle());
            let (since, at) = idle.map(|(at, worker)| (worker.last_used, at)).min()?;
            Some((since, at, pool))
        });
        let Some((_, at, pool)) = longest_idle.min_by_key(|(since, ..)| *since) else { return false };
        actions.to_kill.push(pool.workers.remove(at).worker);
        true
    }

    #[cfg(test)]
    pub fn pools(&self) -> &[ProcessPool<W, A>] {
        &self.pools
    }

    fn find(&mut self, id: PoolId) -> Option<&mut ProcessPool<W, A>> {
        self.pools.iter_mut().find(|pool| pool.id == id)
    }

    fn find_or_create(&mut self, key: PoolKey, now: Instant) -> &mut ProcessPool<W, A> {
        let found = self.pools.iter_mut().position(|pool| pool.accepts(key, now));
        let index = found.unwrap_or_else(|| {
            self.pools_made += 1;
            self.pools.push(ProcessPool::new(PoolId(self.pools_made), key, now));
            self.pools.len() - 1
        });
        &mut self.pools[index]
    }
}
