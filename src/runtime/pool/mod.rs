//! Hands out workers, and places for commands and scripts, within `workers.per_skill` and `workers.max`.
//!
//! A call takes one lock to get a worker and one to give it back, and talks to it on its own task. Starting, evicting
//! and reaping are left to one background task, which is awake only while some call waits.
//!
//! Calls that a worker makes have pools and limits of their own, one level down, so that parents cannot hold every worker
//! that their children need.

mod state;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use serde_json::Value;
use state::{Actions, Pace, Pool, State, Waiter};
use tokio::sync::{Notify, oneshot};

use super::{
    crashes::Crashes,
    launch::Launcher,
    worker::{Broken, Worker},
};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    skill::{Run, Skill},
};

/// How often the pools are looked over while calls wait.
const TICK: Duration = Duration::from_millis(5);

pub struct Pools {
    launcher: Arc<Launcher>,
    state: Mutex<State>,
    attention: Notify,
}

/// What a call needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Worker,
    /// Room to start a process of its own.
    Place,
}

/// Dropping it frees the place and kills the worker.
pub struct Loan {
    pools: Arc<Pools>,
    pool: u64,
    pub worker: Option<Box<Worker>>,
    /// Set once the skill has answered.
    pace: Option<Pace>,
}

/// What a waiting call gets.
pub enum Grant {
    Loan(Loan),
    /// It has run in a group, and this is the JSON that it returned.
    Result(Vec<u8>),
    /// Its group ended before it started.
    Nothing,
}

pub enum Refusal {
    Overloaded,
    Stopping,
    Crashing(Duration),
    Broken(Arc<Broken>, Duration),
}

impl Pools {
    pub fn new(launcher: Arc<Launcher>) -> Arc<Self> {
        let state = Mutex::new(State::new(&launcher.config));
        let pools = Arc::new(Self { launcher, state, attention: Notify::new() });
        tokio::spawn(pools.clone().tend());
        pools
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Whether the waiting calls of this skill go to its workers in groups.
    pub fn groups(&self, skill: &Skill) -> bool {
        self.state().pools.iter().any(|pool| pool.takes_groups() && pool.serves(skill))
    }

    /// The call as a group would hold it, if it may join one.
    pub fn for_group(&self, skill: &Arc<Skill>, attempt: &Attempt) -> Option<Vec<u8>> {
        let mut state = self.state();
        let pool = state.pool(skill, attempt, Need::Worker, Instant::now());
        let calling = pool.calling.clone().filter(|_| pool.takes_groups() && pool.idle.is_empty());
        drop(state);
        calling?.for_group(attempt)
    }

    /// Without a `call` for a group, the grant is a loan.
    pub async fn request(
        self: &Arc<Self>,
        skill: &Arc<Skill>,
        need: Need,
        attempt: &Attempt<'_>,
        call: Option<Vec<u8>>,
    ) -> Result<Grant, Refusal> {
        let now = Instant::now();
        let granted = {
            let mut state = self.state();
            if state.is_stopping {
                return Err(Refusal::Stopping);
            }
            let is_tended = state.is_tended;
            let pool = state.pool(skill, attempt, need, now);
            if let Some(pause) = pool.crashes.refuses(attempt.arguments, now) {
                return Err(Refusal::Crashing(pause));
            }
            if let Some((worker, _)) = pool.idle.pop() {
                return Ok(Grant::Loan(self.lend(pool, Some(worker), now)));
            }
            let (grant, granted) = oneshot::channel();
            pool.waiters.push_back(Waiter { since: now, grant, call });
            if !is_tended || need == Need::Place || pool.size() == 0 {
                state.is_tended = true;
                self.attention.notify_one();
            }
            granted
        };
        granted.await.unwrap_or(Err(Refusal::Stopping))
    }

    fn lend(self: &Arc<Self>, pool: &mut Pool, worker: Option<Box<Worker>>, now: Instant) -> Loan {
        pool.lent += 1;
        pool.last_lent = now;
        Loan { pools: self.clone(), pool: pool.id, worker, pace: None }
    }

    /// Gives a free worker to the first waiting calls. The grant must be sent after the lock is released, because a
    /// call that has gone away drops its loan.
    fn offer(self: &Arc<Self>, pool: &mut Pool, worker: Box<Worker>, now: Instant) -> Option<(Vec<Waiter>, Loan)> {
        let waiters = pool.next_waiters();
        if waiters.is_empty() {
            pool.idle.push((worker, now));
            return None;
        }
        Some((waiters, self.lend(pool, Some(worker), now)))
    }

    async fn tend(self: Arc<Self>) {
        let rest = (self.launcher.config.workers.idle_timeout / 4).clamp(TICK, Duration::from_secs(5));
        loop {
            let now = Instant::now();
            let (Actions { retired, starts, .. }, grants, is_tended) = {
                let mut state = self.state();
                if state.is_stopping {
                    return;
                }
                let mut actions = state.balance(now);
                let lend = |(id, waiter)| Some((vec![waiter], self.lend(state.find(id)?, None, now)));
                let grants: Vec<_> = actions.places.drain(..).filter_map(lend).collect();
                (actions, grants, state.is_tended)
            };
            drop(retired);
            grants.into_iter().for_each(grant);
            for (id, skill, project) in starts {
                tokio::spawn(self.clone().start_worker(id, skill, project));
            }
            _ = tokio::time::timeout(if is_tended { TICK } else { rest }, self.attention.notified()).await;
        }
    }

    async fn start_worker(self: Arc<Self>, id: u64, skill: Arc<Skill>, project: String) {
        let started = Worker::start(&self.launcher, &skill, Some(&project)).await;
        if let Err(broken) = &started {
            tracing::warn!(skill = skill.name, rule = broken.diagnostic.rule, "a worker did not start");
        }
        let (footing, now) = (self.launcher.footing(&skill, &project), Instant::now());
        let mut state = self.state();
        let Some(pool) = state.find(id) else { return };
        pool.starting -= 1;
        let offered = match started {
            Ok(worker) => {
                (pool.failed_starts, pool.broken) = (Crashes::default(), None);
                pool.footing.get_or_insert(footing);
                // Only Linux tells the writer of a pipe whether it has printed.
                let may_group =
                    cfg!(target_os = "linux") && matches!(skill.run, Run::Python(_)) && !skill.is_possible_write();
                pool.calling = may_group.then(|| worker.calling.clone());
                self.offer(pool, worker, now)
            }
            Err(broken) => {
                pool.failed_starts.pause(now);
                pool.broken = Some(Arc::new(broken));
                None
            }
        };
        drop(state);
        offered.into_iter().for_each(grant);
    }

    /// Revisions that are not live keep no idle workers.
    pub fn retain(&self, is_live: impl Fn(&Skill) -> bool) {
        self.state().pools.iter_mut().for_each(|pool| pool.is_live = is_live(&pool.skill));
        self.attention.notify_one();
    }

    pub async fn stop(&self) {
        let pools = {
            let mut state = self.state();
            state.is_stopping = true;
            std::mem::take(&mut state.pools)
        };
        self.attention.notify_one();
        let idle = pools.into_iter().flat_map(|pool| pool.idle);
        futures_util::future::join_all(idle.map(|(worker, _)| worker.end())).await;
    }
}

fn grant((mut waiters, mut loan): (Vec<Waiter>, Loan)) {
    if waiters.len() == 1 {
        return drop(waiters.remove(0).grant.send(Ok(Grant::Loan(loan))));
    }
    // On a task of its own, since any of the calls may go away.
    tokio::spawn(async move {
        let calls: Vec<_> = waiters.iter_mut().filter_map(|waiter| waiter.call.take()).collect();
        let results = loan.worker.as_mut().expect("only workers take groups").call_group(&calls).await;
        let mut grants = results.into_iter().map(Grant::Result).chain([Grant::Loan(loan)]);
        waiters.into_iter().for_each(|waiter| _ = waiter.grant.send(Ok(grants.next().unwrap_or(Grant::Nothing))));
    });
}

impl Loan {
    /// The skill answered, so its worker can serve again.
    pub fn answered(mut self, busy: Duration, has_printed: bool) {
        self.pace = Some(Pace { busy, has_printed });
    }

    pub fn crashed(self, arguments: &Value) {
        if let Some(pool) = self.pools.state().find(self.pool) {
            pool.crashes.crashed(arguments, Instant::now());
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut state = self.pools.state();
        let is_kept = state.take_back(self.pool, self.pace);
        match (state.find(self.pool), self.worker.take_if(|_| is_kept)) {
            (Some(pool), Some(worker)) => {
                let offered = self.pools.offer(pool, worker, now);
                drop(state);
                offered.into_iter().for_each(grant);
            }
            _ => self.pools.attention.notify_one(),
        }
    }
}

impl From<Refusal> for Outcome {
    fn from(refusal: Refusal) -> Self {
        let paused = |message: String, pause: Duration| {
            let message = format!("{message} Try again in {} s.", pause.as_millis().div_ceil(1000));
            Failure::new(Code::SkillUnavailable, message).retryable(true).with_retry_after(pause)
        };
        let failure = match &refusal {
            Refusal::Overloaded => {
                let message = "No worker became free within `calls.queue_timeout`. Try again shortly.";
                Failure::new(Code::Overloaded, message).with_retry_after(Duration::from_secs(1))
            }
            Refusal::Stopping => Failure::new(Code::Overloaded, "The gateway is shutting down. Try again."),
            Refusal::Crashing(pause) => {
                paused("The skill keeps crashing, so this call was not started.".into(), *pause)
            }
            Refusal::Broken(broken, pause) => {
                paused(format!("The skill cannot start: {}.", broken.diagnostic.message), *pause)
            }
        };
        let logs = if let Refusal::Broken(broken, _) = refusal { broken.logs.clone() } else { String::new() };
        Self::not_started(failure).with_logs(logs)
    }
}
