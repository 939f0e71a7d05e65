//! Decides which pools grow and which give way. It starts and kills nothing itself.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{Grant, Need, Refusal};
use crate::{
    config::Config,
    executor::Attempt,
    runtime::{
        crashes::Crashes,
        footing::Footing,
        worker::{Broken, Calling, Worker, group},
    },
    skill::Skill,
};

/// Below this, a call costs less than passing it to a worker, and more workers would only compete for the cores.
const QUICK: Duration = Duration::from_micros(300);
/// The workers that a skill with only quick calls gets.
const FEW: usize = 2;
/// Quick calls in a row after which a pool of more than a few gives one worker up.
const QUICK_STREAK: u32 = 2000;
/// Quick and silent answers in a row after which a read's waiting calls go to a worker in groups.
const GROUP_STREAK: u32 = 64;
/// When no worker has come free for this long, one more is started.
const STALLED: Duration = Duration::from_millis(25);
/// ... and after this long, one for every waiting call. A busy machine alone seldom causes such a gap.
const STUCK: Duration = Duration::from_millis(100);

pub struct State {
    /// Only those with workers, waiting calls or recent crashes, so a search is short.
    pub pools: Vec<Pool>,
    pub is_stopping: bool,
    /// Whether the background task will look again within a tick.
    pub is_tended: bool,
    /// The neediest pool that found no room.
    starved: Option<Starved>,
    pools_made: u64,
    max: usize,
    per_skill: usize,
    idle_timeout: Duration,
    queue_timeout: Duration,
}

#[derive(Clone, Copy)]
struct Starved {
    size: usize,
    since: Instant,
}

/// The processes of one revision for one project.
pub struct Pool {
    pub id: u64,
    pub skill: Arc<Skill>,
    project: String,
    level: usize,
    need: Need,
    pub is_live: bool,
    /// Known once a worker has started.
    pub footing: Option<Footing>,
    /// Set when its footing is lost. It finishes the calls that it has, and a new pool takes the later ones.
    is_replaced: bool,
    /// The most recently used is last, so that spare workers grow old and are reaped.
    pub idle: Vec<(Box<Worker>, Instant)>,
    pub lent: usize,
    pub starting: usize,
    pub waiters: VecDeque<Waiter>,
    pub last_lent: Instant,
    /// The recent share of calls that were not quick.
    slow_share: f32,
    quick_streak: u32,
    silent_streak: u32,
    /// Known once a worker has started, if its calls may be grouped at all.
    pub calling: Option<Calling>,
    pub crashes: Crashes,
    pub failed_starts: Crashes,
    pub broken: Option<Arc<Broken>>,
}

pub struct Waiter {
    pub since: Instant,
    pub grant: oneshot::Sender<Result<Grant, Refusal>>,
    /// The call as a group holds it, if it may join one.
    pub call: Option<Vec<u8>>,
}

/// How a skill answered.
#[derive(Clone, Copy)]
pub struct Pace {
    pub busy: Duration,
    pub has_printed: bool,
}

#[derive(Default)]
pub struct Actions {
    pub retired: Vec<(Box<Worker>, Instant)>,
    pub starts: Vec<(u64, Arc<Skill>, String)>,
    pub places: Vec<(u64, Waiter)>,
}

impl Pool {
    pub fn size(&self) -> usize {
        self.idle.len() + self.active()
    }

    fn active(&self) -> usize {
        self.lent + self.starting
    }

    pub fn serves(&self, skill: &Skill) -> bool {
        self.skill.revision == skill.revision && self.skill.name == skill.name
    }

    fn takes_calls(&mut self, now: Instant) -> bool {
        self.is_replaced = self.is_replaced || self.footing.as_mut().is_some_and(|footing| footing.is_lost(now));
        !self.is_replaced
    }

    pub fn next_waiter(&mut self) -> Option<Waiter> {
        std::iter::from_fn(|| self.waiters.pop_front()).find(|waiter| !waiter.grant.is_closed())
    }

    pub fn takes_groups(&self) -> bool {
        self.calling.is_some() && self.silent_streak >= GROUP_STREAK
    }

    /// The next waiting call, and those behind it that can be in its group.
    pub fn next_waiters(&mut self) -> Vec<Waiter> {
        let mut waiters = Vec::from_iter(self.next_waiter());
        if self.takes_groups() && waiters.first().is_some_and(|first| first.call.is_some()) {
            let behind = std::iter::from_fn(|| self.waiters.pop_front_if(|waiter| waiter.call.is_some()));
            waiters.extend(behind.filter(|waiter| !waiter.grant.is_closed()).take(group::MAX_CALLS - 1));
        }
        waiters
    }

    /// How many more processes its waiting calls justify.
    fn wanted(&self, now: Instant) -> usize {
        let Some(first) = self.waiters.front() else { return 0 };
        let unserved = self.waiters.len().saturating_sub(self.starting);
        let stall = now.saturating_duration_since(self.last_lent);
        let most = match () {
            () if self.need == Need::Place => unserved,
            () if self.failed_starts.remaining(now).is_some() => 0,
            () if self.lent == 0 => usize::from(self.starting == 0),
            () if self.slow_share > 0.25 || stall > STUCK => unserved,
            () if stall > STALLED => usize::from(self.starting == 0),
            () if self.waiters.len() > 1 || now.saturating_duration_since(first.since) > QUICK * 10 => {
                FEW.saturating_sub(self.size())
            }
            () => 0,
        };
        most.min(unserved)
    }

    fn refuse_hopeless(&mut self, now: Instant, queue_timeout: Duration) {
        self.waiters.retain(|waiter| !waiter.grant.is_closed());
        if let (0, Some(broken), Some(pause)) = (self.size(), &self.broken, self.failed_starts.remaining(now)) {
            self.waiters.drain(..).for_each(|it| _ = it.grant.send(Err(Refusal::Broken(broken.clone(), pause))));
        }
        // The call that a first worker is importing for is bounded by `workers.start_timeout` instead.
        let served = if self.lent == 0 { self.starting } else { 0 };
        while self.waiters.get(served).is_some_and(|it| now.saturating_duration_since(it.since) > queue_timeout) {
            self.waiters.remove(served).into_iter().for_each(|it| _ = it.grant.send(Err(Refusal::Overloaded)));
        }
    }
}

impl State {
    pub fn new(config: &Config) -> Self {
        Self {
            pools: Vec::new(),
            is_stopping: false,
            is_tended: false,
            starved: None,
            pools_made: 0,
            max: config.workers.max,
            per_skill: config.workers.per_skill,
            idle_timeout: config.workers.idle_timeout,
            queue_timeout: config.calls.queue_timeout,
        }
    }

    pub fn find(&mut self, id: u64) -> Option<&mut Pool> {
        self.pools.iter_mut().find(|pool| pool.id == id)
    }

    pub fn pool(&mut self, skill: &Arc<Skill>, attempt: &Attempt, need: Need, now: Instant) -> &mut Pool {
        let (project, level) = (attempt.context.project, attempt.host.nesting_level());
        let found = self.pools.iter_mut().position(|pool| {
            pool.serves(skill)
                && (&*pool.project, pool.level, pool.need) == (project, level, need)
                && pool.takes_calls(now)
        });
        let index = found.unwrap_or_else(|| {
            self.pools_made += 1;
            self.pools.push(Pool {
                id: self.pools_made,
                skill: skill.clone(),
                project: project.into(),
                level,
                need,
                is_live: true,
                footing: None,
                is_replaced: false,
                idle: Vec::new(),
                lent: 0,
                starting: 0,
                waiters: VecDeque::new(),
                last_lent: now,
                slow_share: 0.0,
                quick_streak: 0,
                silent_streak: 0,
                calling: None,
                crashes: Crashes::default(),
                failed_starts: Crashes::default(),
                broken: None,
            });
            self.pools.len() - 1
        });
        &mut self.pools[index]
    }

    /// Ends a loan, and says whether its worker stays. `pace` is `None` when the skill did not answer.
    pub fn take_back(&mut self, id: u64, pace: Option<Pace>) -> bool {
        let starved = self.starved;
        let Some(pool) = self.find(id) else { return false };
        let size = pool.size();
        pool.lent -= 1;
        let Some(Pace { busy, has_printed }) = pace else {
            pool.silent_streak = 0;
            return false;
        };
        pool.crashes = Crashes::default();
        pool.slow_share += (f32::from(busy > QUICK) - pool.slow_share) / 16.0;
        pool.quick_streak =
            if pool.slow_share > 0.25 || busy > STALLED { 0 } else { pool.quick_streak.saturating_add(1) };
        pool.silent_streak =
            if has_printed || pool.quick_streak == 0 { 0 } else { pool.silent_streak.saturating_add(1) };
        if pool.quick_streak > QUICK_STREAK && size > FEW && !pool.waiters.is_empty() {
            pool.quick_streak = 0;
            return false;
        }
        // Even out the shares. When there are more skills than workers, take turns in order of arrival.
        let gives_way = starved.is_some_and(|other| {
            size > other.size + 1 || other.size == 0 && pool.waiters.front().is_none_or(|own| own.since > other.since)
        });
        if gives_way {
            self.starved = None;
        }
        !gives_way
    }

    pub fn balance(&mut self, now: Instant) -> Actions {
        let mut actions = Actions::default();
        for pool in &mut self.pools {
            pool.refuse_hopeless(now, self.queue_timeout);
            let is_due = |since: Instant| {
                !pool.is_live || pool.is_replaced || now.saturating_duration_since(since) > self.idle_timeout
            };
            actions.retired.extend(pool.idle.extract_if(.., |(_, since)| is_due(*since)));
        }
        self.pools.retain(|pool| {
            let is_clear = pool.crashes.is_clear(now) && pool.failed_starts.is_clear(now);
            pool.size() > 0 || !pool.waiters.is_empty() || pool.is_live && !is_clear
        });

        self.starved = None;
        let mut needy: Vec<_> = (self.pools.iter().enumerate())
            .filter_map(|(index, pool)| Some((pool.size(), pool.waiters.front()?.since, index, pool.wanted(now))))
            .filter(|(.., wanted)| *wanted > 0)
            .collect();
        // One at a time to the smallest, so that scarce room is shared out evenly.
        while let Some(neediest) = (0..needy.len()).min_by_key(|at| needy[*at]) {
            let (size, since, index, wanted) = &mut needy[neediest];
            let grew = self.grow(*index, Starved { size: *size, since: *since }, &mut actions);
            (*size, *wanted) = (*size + 1, *wanted - 1);
            if !grew || *wanted == 0 {
                needy.swap_remove(neediest);
            }
        }
        for (id, _) in &actions.places {
            self.find(*id).into_iter().for_each(|pool| pool.starting -= 1);
        }
        self.is_tended = self.pools.iter().any(|pool| !pool.waiters.is_empty());
        actions
    }

    fn grow(&mut self, index: usize, claim: Starved, actions: &mut Actions) -> bool {
        let (skill, level) = (self.pools[index].skill.clone(), self.pools[index].level);
        let limit = skill.concurrency.unwrap_or(self.per_skill);
        if claim.size >= limit {
            return false;
        }
        let count = |measure: fn(&Pool) -> usize, own: bool| -> usize {
            self.pools.iter().filter(|pool| pool.level == level && (!own || pool.serves(&skill))).map(measure).sum()
        };
        // The last quarter is for skills with nothing running, so that slow calls cannot make them wait.
        let is_reserved =
            count(Pool::active, true) > 0 && count(Pool::active, false) >= self.max - self.max.div_ceil(4);
        // A skill that runs one call at a time may still keep a worker warm for each of several projects.
        let is_skill_full = count(Pool::size, true) >= limit.max(self.per_skill);
        let is_full = is_skill_full || count(Pool::size, false) >= self.max;
        if is_reserved || is_full && !self.evict(level, is_skill_full.then_some(&skill), actions) {
            if !is_skill_full || claim.size == 0 {
                self.starved.get_or_insert(claim);
            }
            return false;
        }
        let pool = &mut self.pools[index];
        match pool.need {
            Need::Worker => actions.starts.push((pool.id, skill, pool.project.clone())),
            Need::Place => match pool.next_waiter() {
                Some(waiter) => actions.places.push((pool.id, waiter)),
                None => return false,
            },
        }
        pool.starting += 1;
        true
    }

    /// Retires the worker that has been idle longest, of one skill or of any.
    fn evict(&mut self, level: usize, of: Option<&Skill>, actions: &mut Actions) -> bool {
        let pools = self
            .pools
            .iter_mut()
            .filter(|pool| pool.level == level && !pool.idle.is_empty() && of.is_none_or(|it| pool.serves(it)));
        pools.min_by_key(|pool| pool.idle[0].1).map(|pool| actions.retired.push(pool.idle.remove(0))).is_some()
    }
}
