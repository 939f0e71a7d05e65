//! Hands out places in workers, and permits to start commands and scripts, within `workers.per_skill` and
//! `workers.max`.
//!
//! `scheduler` makes the decisions, and this file carries them out. A call takes one lock to get its place and one to
//! give it back. Starting workers and ending idle ones are left to one background task, the balancer, which runs often
//! only while some call waits.
//!
//! Each level of nested calls has pools and limits of its own, so that parents cannot hold every worker that their
//! children need.

mod call_speed;
mod known_leak;
mod pooled_worker;
mod process_pool;
mod refusal;
mod required_files;
mod scheduler;
mod skill_record;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use call_speed::CallSpeed;
pub use process_pool::ProcessKind;
use process_pool::{Assignment, Departure, Place, PoolKey, StartedWorker};
use refusal::PoolRefusal;
use required_files::RequiredFiles;
use scheduler::{BalanceActions, PoolLimits, Released, Requested, Scheduler, WorkerToStart};
use tokio::sync::Notify;

use super::{handle::Worker, start::WorkerStart, usage::Fitness};
use crate::{executor::Attempt, json::JsonText, runtime::launch::Launcher, skill::Skill};

/// How often the balancer runs while calls wait.
const BALANCE_INTERVAL: Duration = Duration::from_millis(5);
/// A read that has been in this many crashes has its next worker to itself. One of the calls in a shared worker has
/// caused its crash, and would otherwise take the others down again on every retry.
const CRASHES_BEFORE_RUNNING_ALONE: u32 = 2;

pub struct Pools {
    launcher: Arc<Launcher>,
    scheduler: Mutex<Scheduler<Arc<Worker>, Permit>>,
    wake_balancer: Notify,
}

/// A call's place in a worker, or its right to start a process. Dropping it without `answered` or `unused` retires the
/// worker, which is killed once it has no other calls.
pub struct Permit {
    pools: Arc<Pools>,
    place: Place,
    /// Absent for a command or a script, which starts a process of its own.
    worker: Option<Arc<Worker>>,
    departure: Departure,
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

    fn scheduler(&self) -> MutexGuard<'_, Scheduler<Arc<Worker>, Permit>> {
        self.scheduler.lock().unwrap()
    }

    pub fn is_quick(&self, skill: &Skill) -> bool {
        self.scheduler().has_speed(skill, CallSpeed::is_quick)
    }

    pub fn is_brief(&self, skill: &Skill) -> bool {
        self.scheduler().has_speed(skill, CallSpeed::is_brief)
    }

    /// Waits for a place in a worker, or until there is room to start a command or a script.
    pub async fn acquire(
        self: &Arc<Self>,
        skill: &Arc<Skill>,
        attempt: &Attempt<'_>,
        kind: ProcessKind,
    ) -> Result<Permit, PoolRefusal> {
        let (project, nesting_level) = (attempt.context.project, attempt.host.nesting_level());
        let (secrets, config) = (attempt.context.lasting_secrets, attempt.host.config());
        let key = PoolKey { skill, project, nesting_level, kind, secrets, config };
        let (runs_alone, now) = (attempt.crashes >= CRASHES_BEFORE_RUNNING_ALONE, Instant::now());
        let requested = self.scheduler().request(key, attempt.arguments, runs_alone, now)?;
        let mut permit = match requested {
            Requested::Placed(place, worker) => self.permit(place, Some(worker)),
            Requested::Queued { reply, balance_now } => {
                if balance_now {
                    self.wake_balancer.notify_one();
                }
                reply.await.unwrap_or(Err(PoolRefusal::Stopping))?
            }
        };
        permit.departure = Departure::Unanswered;
        Ok(permit)
    }

    /// A permit starts out as unused, since its call may be cancelled before it gets it.
    fn permit(self: &Arc<Self>, place: Place, worker: Option<Arc<Worker>>) -> Permit {
        Permit { pools: self.clone(), place, worker, departure: Departure::Unused }
    }

    /// Sends queued calls the places that they have been assigned. The scheduler must not be locked, because the permit
    /// of a call that has just been cancelled is dropped here, and that takes the lock.
    fn deliver(self: &Arc<Self>, assignments: Vec<Assignment<Arc<Worker>, Permit>>) {
        for Assignment { place, worker, reply } in assignments {
            _ = reply.send(Ok(self.permit(place, worker)));
        }
    }

    async fn run_balancer(self: Arc<Self>) {
        let idle_timeout = self.launcher.config.workers.idle_timeout;
        let idle_interval = (idle_timeout / 4).clamp(BALANCE_INTERVAL, Duration::from_secs(5));
        loop {
            let now = Instant::now();
            let (BalanceActions { to_kill, to_start, assignments }, interval) = {
                let mut scheduler = self.scheduler();
                if scheduler.is_stopping() {
                    return;
                }
                let actions = scheduler.balance(now);
                (actions, if scheduler.expects_balance_soon() { BALANCE_INTERVAL } else { idle_interval })
            };
            to_kill.iter().for_each(|worker| worker.kill());
            drop(to_kill);
            self.deliver(assignments);
            for worker in to_start {
                tokio::spawn(self.clone().start_worker(worker));
            }
            _ = tokio::time::timeout(interval, self.wake_balancer.notified()).await;
        }
    }

    async fn start_worker(self: Arc<Self>, WorkerToStart { pool, skill, project, secrets, config }: WorkerToStart) {
        let start = WorkerStart { project: Some(&project), secrets: &secrets, config: &config, describe: None };
        let started = Worker::start(&self.launcher, &skill, start).await;
        if let Err(error) = &started {
            tracing::warn!(skill = skill.name, rule = error.diagnostic.rule, "a worker did not start");
        }
        let started = started.map(|worker| StartedWorker {
            files: RequiredFiles::record(self.launcher.required_by_worker(&skill, &project), Instant::now()),
            worker: Arc::new(worker),
        });
        let now = Instant::now();
        let assignments = self.scheduler().finish_start(pool, started, now);
        self.deliver(assignments);
    }

    /// Ends the idle workers of the revisions that are not live.
    pub fn retain(&self, is_live: impl Fn(&Skill) -> bool) {
        self.scheduler().retain(is_live);
        self.wake_balancer.notify_one();
    }

    /// Refuses the waiting calls and all later ones, and ends the idle workers. A worker in use ends with its calls.
    pub async fn stop(&self) {
        let idle = self.scheduler().stop();
        self.wake_balancer.notify_one();
        futures_util::future::join_all(idle.map(async |worker| worker.end().await)).await;
    }
}

impl Permit {
    pub(super) fn worker(&self) -> &Arc<Worker> {
        self.worker.as_ref().expect("a permit from a pool of workers holds one")
    }

    /// Gives the place back after the skill has answered. `busy` is how long it spent on the call.
    pub fn answered(mut self, busy: Duration) {
        self.departure = Departure::Answered(busy);
    }

    /// Gives back a place in a healthy worker, which did not run the call or has stopped it.
    pub fn unused(mut self) {
        self.departure = Departure::Unused;
    }

    /// Gives the process up, and counts the crash towards a pause of the skill. `arguments` are the call's, if
    /// nothing else can be to blame.
    pub fn crashed(self, arguments: Option<&JsonText>) {
        self.pools.scheduler().record_crash(self.place, arguments, Instant::now());
    }

    /// Keeps new calls from the worker until this permit is given back, because its call has been cancelled.
    pub fn suspend_worker(&mut self) {
        self.pools.scheduler().suspend(&mut self.place);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let now = Instant::now();
        let Released { assignments, to_kill, has_room } = {
            // The fitness is read under the lock, or an older one could replace a newer and open too many places.
            let mut scheduler = self.pools.scheduler();
            let fitness = self.worker.as_ref().map_or(Fitness::UNLIMITED, |worker| worker.fitness());
            scheduler.release(self.place, self.departure, fitness, now)
        };
        to_kill.iter().for_each(|worker| worker.kill());
        if has_room {
            self.pools.wake_balancer.notify_one();
        }
        self.pools.deliver(assignments);
    }
}
