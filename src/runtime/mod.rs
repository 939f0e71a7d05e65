//! Runs one attempt at a skill. Retries, keys and records belong to the call path.

mod capture;
mod command;
mod context;
mod crashes;
mod dirs;
mod environment;
mod fault;
mod footing;
mod http;
pub mod instructions;
mod interpreter;
mod launch;
mod output;
pub mod peer;
mod pool;
mod prepare;
mod process;
mod sandbox;
mod script;
mod warden;
mod worker;

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use futures_util::future::BoxFuture;
use launch::Launcher;
use pool::{Grant, Need, Pools};
pub use sandbox::Confinement;
pub use script::Script;
use tokio::sync::Semaphore;
use worker::Called;

use crate::{
    config::Config,
    envelope::{Code, Failure},
    executor::{Attempt, Executor, Outcome},
    skill::{Diagnostic, Run, Skill},
    task::blocking,
};

/// Calls at once of a skill that needs no process.
const UNPOOLED_CONCURRENCY: usize = 128;

pub struct Runtime {
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
    http: http::HttpRunner,
    /// Import checks that run at once, and those that are taking long.
    checks: Semaphore,
    slow_checks: Semaphore,
    /// Revisions, once the loader has named them.
    live: ArcSwapOption<HashSet<String>>,
}

impl Runtime {
    /// `client` is the gateway's one HTTP client. It follows no redirects.
    pub fn start(config: Arc<Config>, client: reqwest::Client) -> anyhow::Result<Arc<Self>> {
        let launcher = Arc::new(Launcher::new(config.clone())?);
        let runtime = Arc::new(Self {
            pools: Pools::new(launcher.clone()),
            http: http::HttpRunner::new(client, &config.limits),
            checks: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 1),
            slow_checks: Semaphore::new(config.workers.max),
            live: ArcSwapOption::empty(),
            launcher,
        });
        tokio::spawn(collect(Arc::downgrade(&runtime), config.scan.keep_unused));
        Ok(runtime)
    }

    /// Tells which revisions serve or are being prepared. Others lose their idle workers now, and their environments
    /// after `scan.keep_unused`. A call that already holds one can still run it.
    pub fn retain(&self, skills: &[Arc<Skill>]) {
        let live: HashSet<_> = skills.iter().map(|skill| skill.revision.clone()).collect();
        self.pools.retain(|skill| live.contains(&skill.revision));
        self.launcher.retain(|revision| live.contains(revision));
        self.http.retain(|revision| live.contains(revision));
        self.live.store(Some(Arc::new(live)));
    }

    /// How many calls of this skill may run at once when it states no `concurrency`.
    pub fn default_concurrency(&self, skill: &Skill) -> usize {
        match skill.run {
            Run::Python(_) | Run::Node(_) | Run::Command(_) => self.launcher.config.workers.per_skill,
            _ => UNPOOLED_CONCURRENCY,
        }
    }

    /// The same, but more while they go to its workers in groups. Not with upstreams, whose slots a waiting call holds.
    pub fn default_slots(&self, skill: &Skill) -> usize {
        let has_more = skill.own_upstreams().is_empty() && self.pools.groups(skill);
        self.default_concurrency(skill) + if has_more { 2 * worker::group::MAX_CALLS } else { 0 }
    }

    /// The executor of a skill. There is none here for pipelines and built-in tools, which need the layers above.
    pub fn executor(&self, skill: &Skill) -> Option<&dyn Executor> {
        (!matches!(skill.run, Run::Pipeline(_) | Run::Draft | Run::Builtin)).then_some(self)
    }

    /// Dropping the future kills the skill's process group.
    pub async fn run(&self, skill: &Arc<Skill>, attempt: Attempt<'_>) -> Outcome {
        match &skill.run {
            Run::Python(_) | Run::Node(_) => self.run_in_worker(skill, attempt).await,
            Run::Http(_) if !attempt.host.may_start() => lease_lost(),
            Run::Http(request) => Box::pin(self.http.run(skill, request, attempt)).await,
            Run::Command(words) => {
                let run = async {
                    let launch = self.launcher.launch(skill, Some(attempt.context.project)).await?;
                    let command = command::of(&launch, skill, words)?;
                    if !attempt.host.may_start() {
                        return Ok(lease_lost());
                    }
                    command::call(launch, command, &attempt, &self.launcher.config.limits).await
                };
                Box::pin(self.run_in_place(skill, &attempt, run)).await
            }
            Run::Instructions(body) => instructions::run(skill, body, attempt.arguments),
            Run::Pipeline(_) | Run::Draft | Run::Builtin => {
                unreachable!("the call path answers these itself")
            }
        }
    }

    /// On any exit code the data is `{exit_code, stdout, stderr}`. Dropping the future kills the process group.
    pub async fn run_script(&self, skill: &Arc<Skill>, script: Script, attempt: Attempt<'_>) -> Outcome {
        if let Err(failure) = script::check(&script) {
            return Outcome::not_started(failure);
        }
        let run = script::run(&self.launcher, skill, script, attempt);
        self.run_in_place(skill, &attempt, run).await
    }

    async fn run_in_worker(&self, skill: &Arc<Skill>, attempt: Attempt<'_>) -> Outcome {
        let (limits, mut call) = (&self.launcher.config.limits, self.pools.for_group(skill, &attempt));
        // An idle worker may have died unnoticed, and so may all the others of its pool.
        for _ in 0..self.launcher.config.workers.max + 2 {
            let may_be_sent = call.is_some();
            let mut loan = match self.pools.request(skill, Need::Worker, &attempt, call.take()).await {
                Ok(Grant::Loan(loan)) => loan,
                Ok(Grant::Result(json)) => return output::parse(&json, limits),
                Ok(Grant::Nothing) => continue,
                Err(refusal) => return refusal.into(),
            };
            if !may_be_sent && !attempt.host.may_start() {
                loan.answered(Duration::ZERO, false);
                return lease_lost();
            }
            let worker = loan.worker.as_mut().expect("the loan is for a worker");
            return match worker.call(&attempt, limits).await {
                Called::Answered { ran, busy } => {
                    loan.answered(busy, !ran.logs.is_empty());
                    ran
                }
                Called::Skipped => {
                    loan.answered(Duration::ZERO, false);
                    continue;
                }
                Called::Stopped(ran) => ran,
                Called::Crashed(ran) => {
                    loan.crashed(attempt.arguments);
                    ran
                }
                Called::Undelivered => {
                    loan.crashed(attempt.arguments);
                    continue;
                }
            };
        }
        unavailable("its workers end before they take a call")
    }

    async fn run_in_place(
        &self,
        skill: &Arc<Skill>,
        attempt: &Attempt<'_>,
        run: impl Future<Output = Result<Outcome, Diagnostic>>,
    ) -> Outcome {
        let loan = match self.pools.request(skill, Need::Place, attempt, None).await {
            Ok(Grant::Loan(loan)) => loan,
            Ok(_) => unreachable!("it joined no group"),
            Err(refusal) => return refusal.into(),
        };
        let started = Instant::now();
        let ran = run.await.unwrap_or_else(|diagnostic| unavailable(&diagnostic.message));
        match ran.failure() {
            Some(failure) if failure.code == Code::SkillCrashed => loan.crashed(attempt.arguments),
            _ => loan.answered(started.elapsed(), false),
        }
        ran
    }

    pub fn runs_scripts(&self) -> bool {
        self.confinement().enabled || self.launcher.config.sandbox.unconfined_scripts
    }

    pub fn confinement(&self) -> &Confinement {
        &self.launcher.sandbox.confinement
    }

    /// Ends every worker.
    pub async fn stop(&self) {
        self.pools.stop().await;
    }
}

impl Executor for Runtime {
    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(self.run(skill, attempt))
    }
}

/// Deletes what no revision uses.
async fn collect(runtime: Weak<Runtime>, keep_unused: Duration) {
    loop {
        tokio::time::sleep((keep_unused / 4).clamp(Duration::from_millis(250), Duration::from_mins(1))).await;
        let Some(runtime) = runtime.upgrade() else { return };
        let Some(live) = runtime.live.load_full() else { continue };
        runtime.launcher.tools().await.environments.collect().await;
        let clear = move || {
            runtime.forget_checks(&live);
            runtime.launcher.dirs.clear_abandoned();
        };
        blocking(clear).await;
    }
}

fn unavailable(cause: &str) -> Outcome {
    Outcome::not_started(Failure::new(Code::SkillUnavailable, format!("The skill cannot start: {cause}.")))
}

fn lease_lost() -> Outcome {
    let message = "The gateway lost its database before the skill started, so nothing ran. Try again.";
    Outcome::not_started(Failure::new(Code::StoreUnavailable, message))
}
