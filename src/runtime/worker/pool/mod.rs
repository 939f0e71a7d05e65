//! Hands out workers, and permits to start commands and scripts, within `workers.per_skill` and `workers.max`.
//!
//! `scheduler` makes the decisions, and this file carries them out. A call takes one lock to get a worker and one to
//! give it back, and talks to the worker on its own task. Starting workers and ending idle ones are left to one
//! background task, the balancer, which runs often only while some call waits.
//!
//! Each level of nested calls has pools and limits of its own, so that parents cannot hold every worker that their
//! children need.

mod backoff;
mod process_pool;
mod refusal;
mod required_files;
mod scheduler;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

pub use process_pool::AnswerStats;
use process_pool::{Assignment, PoolId, PoolKey, ProcessKind, StartedWorker};
use refusal::PoolRefusal;
use required_files::RequiredFiles;
use scheduler::{BalanceActions, PoolLimits, Released, Requested, Scheduler, WorkerToStart};
use serde_json::Value;
use tokio::sync::Notify;

use super::handle::Worker;
use crate::{
    executor::Attempt,
    runtime::launch::Launcher,
    skill::{Run, Skill},
};

/// How often the balancer runs while calls wait.
const BALANCE_INTERVAL: Duration = Duration::from_millis(5);

pub struct Pools {
    launcher: Arc<Launcher>,
    scheduler: Mutex<Scheduler<Box<Worker>, Acquired>>,
    wake_balancer: Notify,
}

/// The right to use one process of a pool. Dropping it without `answered` or `unused` kills its worker, which is how a
/// cancelled call stops its skill.
pub struct Permit {
    pools: Arc<Pools>,
    pool: PoolId,
    /// Absent for a command or a script, which starts a process of its own.
    worker: Option<Box<Worker>>,
    /// Set once the skill has answered.
    answer: Option<AnswerStats>,
}

/// What a call gets from its pool. A call that did not offer to join a group always gets a permit.
pub enum Acquired {
    Permit(Permit),
    /// The call has run in a group, and this is the JSON that it returned.
    GroupResult(Vec<u8>),
    /// The call's group ended before the call had started, so it has to ask again.
    LeftOutOfGroup,
}

impl Pools {
    /// Starts the balancer, which runs until `stop`.
    pub fn start(launcher: Arc<Launcher>) -> Arc<Self> {
        let config = &launcher.config;
        let scheduler = Mutex::new(Scheduler::new(PoolLimits {
            max: config.workers.max,
            per_skill: config.workers.per_skill,
            idle_timeout: config.workers.idle_timeout,
            queue_timeout: config.calls.queue_timeout,
        }));
        let pools = Arc::new(Self { launcher, scheduler, wake_balancer: Notify::new() });
        tokio::spawn(pools.clone().run_balancer());
        pools
    }

    fn scheduler(&self) -> MutexGuard<'_, Scheduler<Box<Worker>, Acquired>> {
        self.scheduler.lock().unwrap()
    }

    /// Whether the waiting calls of this skill go to its workers in groups.
    pub fn takes_groups(&self, skill: &Skill) -> bool {
        self.scheduler().takes_groups(skill)
    }

    /// The call's JSON for `acquire_worker`, if the call is likely to queue and may join a group.
    pub fn encode_for_group(&self, skill: &Arc<Skill>, attempt: &Attempt) -> Option<Vec<u8>> {
        let encoder = self.scheduler().group_encoder(pool_key(skill, attempt, ProcessKind::Worker), Instant::now());
        encoder?.encode_for_group(attempt)
    }

    /// Waits for a worker. With a `group_call`, the call may be run in a group instead.
    pub async fn acquire_worker(
        self: &Arc<Self>,
        skill: &Arc<Skill>,
        attempt: &Attempt<'_>,
        group_call: Option<Vec<u8>>,
    ) -> Result<Acquired, PoolRefusal> {
        self.acquire(pool_key(skill, attempt, ProcessKind::Worker), attempt.arguments, group_call).await
    }

    /// Waits until there is room to start a command or a script.
    pub async fn acquire_one_shot(
        self: &Arc<Self>,
        skill: &Arc<Skill>,
        attempt: &Attempt<'_>,
    ) -> Result<Permit, PoolRefusal> {
        match self.acquire(pool_key(skill, attempt, ProcessKind::OneShot), attempt.arguments, None).await? {
            Acquired::Permit(permit) => Ok(permit),
            Acquired::GroupResult(_) | Acquired::LeftOutOfGroup => unreachable!("the call joined no group"),
        }
    }

    async fn acquire(
        self: &Arc<Self>,
        key: PoolKey<'_>,
        arguments: &Value,
        group_call: Option<Vec<u8>>,
    ) -> Result<Acquired, PoolRefusal> {
        let now = Instant::now();
        let requested = self.scheduler().request(key, arguments, group_call, now)?;
        match requested {
            Requested::IdleWorker(pool, worker) => Ok(Acquired::Permit(self.permit(pool, Some(worker)))),
            Requested::Queued { reply, balance_now } => {
                if balance_now {
                    self.wake_balancer.notify_one();
                }
                reply.await.unwrap_or(Err(PoolRefusal::Stopping))
            }
        }
    }

    fn permit(self: &Arc<Self>, pool: PoolId, worker: Option<Box<Worker>>) -> Permit {
        Permit { pools: self.clone(), pool, worker, answer: None }
    }

    /// Sends queued calls the process that they have been assigned. The scheduler must not be locked, because the
    /// permit of a call that has just been cancelled is dropped here, and that takes the lock.
    fn deliver(self: &Arc<Self>, Assignment { pool, worker, mut calls }: Assignment<Box<Worker>, Acquired>) {
        let mut permit = self.permit(pool, worker);
        if calls.len() == 1 {
            return drop(calls.remove(0).reply.send(Ok(Acquired::Permit(permit))));
        }
        // A group runs on a task of its own, because any of its calls may be cancelled.
        tokio::spawn(async move {
            let group: Vec<_> = calls.iter_mut().filter_map(|call| call.group_call.take()).collect();
            let results = permit.worker().call_group(&group).await;
            // The first call without a result gets the worker, and reads its own reply.
            let mut replies = results.into_iter().map(Acquired::GroupResult).chain([Acquired::Permit(permit)]);
            for call in calls {
                _ = call.reply.send(Ok(replies.next().unwrap_or(Acquired::LeftOutOfGroup)));
            }
        });
    }

    async fn run_balancer(self: Arc<Self>) {
        let idle_timeout = self.launcher.config.workers.idle_timeout;
        let idle_interval = (idle_timeout / 4).clamp(BALANCE_INTERVAL, Duration::from_secs(5));
        loop {
            let now = Instant::now();
            let (BalanceActions { to_kill, to_start, one_shots }, interval) = {
                let mut scheduler = self.scheduler();
                if scheduler.is_stopping() {
                    return;
                }
                let actions = scheduler.balance(now);
                (actions, if scheduler.expects_balance_soon() { BALANCE_INTERVAL } else { idle_interval })
            };
            drop(to_kill);
            one_shots.into_iter().for_each(|assignment| self.deliver(assignment));
            for worker in to_start {
                tokio::spawn(self.clone().start_worker(worker));
            }
            _ = tokio::time::timeout(interval, self.wake_balancer.notified()).await;
        }
    }

    async fn start_worker(self: Arc<Self>, WorkerToStart { pool, skill, project }: WorkerToStart) {
        let started = Worker::start(&self.launcher, &skill, Some(&project)).await;
        if let Err(error) = &started {
            tracing::warn!(skill = skill.name, rule = error.diagnostic.rule, "a worker did not start");
        }
        // A worker must notice when a call of its group has printed, and only Linux tells a pipe's writer that.
        let may_group = cfg!(target_os = "linux") && matches!(skill.run, Run::Python(_)) && !skill.is_possible_write();
        let started = started.map(|worker| StartedWorker {
            files: RequiredFiles::record(self.launcher.required_by_worker(&skill, &project), Instant::now()),
            group_encoder: may_group.then(|| worker.encoder.clone()),
            worker,
        });
        let now = Instant::now();
        let assignment = self.scheduler().finish_start(pool, started, now);
        if let Some(assignment) = assignment {
            self.deliver(assignment);
        }
    }

    /// Ends the idle workers of the revisions that are not live.
    pub fn retain(&self, is_live: impl Fn(&Skill) -> bool) {
        self.scheduler().retain(is_live);
        self.wake_balancer.notify_one();
    }

    /// Refuses the waiting calls and all later ones, and ends the idle workers. A worker in use ends with its call.
    pub async fn stop(&self) {
        let idle = self.scheduler().stop();
        self.wake_balancer.notify_one();
        futures_util::future::join_all(idle.map(Worker::end)).await;
    }
}

fn pool_key<'a>(skill: &'a Arc<Skill>, attempt: &Attempt<'a>, kind: ProcessKind) -> PoolKey<'a> {
    PoolKey { skill, project: attempt.context.project, nesting_level: attempt.host.nesting_level(), kind }
}

impl Permit {
    pub(super) fn worker(&mut self) -> &mut Worker {
        self.worker.as_mut().expect("a permit from a pool of workers holds one")
    }

    /// Gives the process back after the skill has answered, so that a worker can serve again.
    pub fn answered(mut self, answer: AnswerStats) {
        self.answer = Some(answer);
    }

    /// Gives back a healthy worker that did not run the call. The pool counts that as an instant answer.
    pub fn unused(self) {
        self.answered(AnswerStats { busy: Duration::ZERO, has_printed: false });
    }

    /// Gives the process up, and counts the crash towards a pause of the skill.
    pub fn crashed(self, arguments: &Value) {
        self.pools.scheduler().record_crash(self.pool, arguments, Instant::now());
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let now = Instant::now();
        let released = self.pools.scheduler().release(self.pool, self.worker.take(), self.answer, now);
        match released {
            Released::Idle => {}
            Released::Reassigned(assignment) => self.pools.deliver(assignment),
            Released::Removed(worker) => {
                self.pools.wake_balancer.notify_one();
                drop(worker);
            }
        }
    }
}
