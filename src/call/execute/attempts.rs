//! Hands a call to its executor: once for a possible write, and again after a passing failure for a read.

mod unauthorized;

use std::{borrow::Cow, collections::BTreeMap, sync::atomic::Ordering, time::Duration};

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{ExecuteStage, host::AttemptHost, running::Running};
use crate::{
    call::keys::ForwardedKey,
    effect::Effect,
    envelope::{Code, Failure},
    executor::{Attempt, Context, Outcome, Output},
    skill::Run,
    task::{compute, exponential_backoff},
};

/// The executor's own timeout keeps the skill's logs, so it gets this long to come before the caller's deadline does.
const GRACE: Duration = Duration::from_millis(50);
/// The time limit of a pipeline that states none. Each of its steps has a limit of its own too.
const PIPELINE_TIMEOUT: Duration = Duration::from_mins(10);

type Secrets = BTreeMap<String, String>;

pub struct Attempts<'a> {
    pub stage: &'a ExecuteStage,
    pub running: &'a Running<'a>,
}

/// What the attempts so far add up to. It is kept outside their future, so that it survives an interruption.
#[derive(Default)]
pub struct AttemptsSoFar {
    pub attempts: u32,
    /// Whether any attempt has reached the skill.
    pub has_started: bool,
    crashes: u32,
    pub logs: String,
}

impl Attempts<'_> {
    pub async fn run(&self, so_far: &mut AttemptsSoFar) -> Outcome {
        let Running { invocation, call, .. } = self.running;
        let config = &invocation.settings().config;
        let limit = call.owner.timeout.unwrap_or_else(|| self.usual_timeout());
        // A possible write is never tried again, and its caller's deadline does not interrupt it.
        let is_read = !call.skill.is_possible_write();
        // A prompt skill's usual limit is minutes, which is time for its model and not for pauses.
        let longest_pause = if call.skill.prompt().is_some() { limit.min(config.calls.timeout) } else { limit };
        let retries = if is_read { call.skill.retries.unwrap_or(config.calls.retries) } else { 0 };
        let deadline = invocation.deadline.filter(|_| is_read);
        let mut has_renewed_token = false;
        loop {
            if let Err(failure) = self.stage.require_enabled(self.running) {
                return Outcome::not_started(failure);
            }
            let secrets = match self.secrets_before(deadline).await {
                Ok(secrets) => secrets,
                Err(failure) => return Outcome::not_started(failure),
            };
            so_far.attempts += 1;
            let mut outcome = match deadline {
                None => self.attempt(so_far, &secrets, limit).await,
                Some(deadline) => Box::pin(self.attempt_before(deadline, so_far, &secrets, limit)).await,
            };
            so_far.add(&mut outcome, config.limits.logs.as_u64() as usize);
            self.running.executor_watches_cancellation.store(false, Ordering::Relaxed);
            if invocation.cancellation.is_cancelled() {
                return outcome;
            }
            // An executor is not told why it may not start.
            if outcome.effect == Effect::NotStarted
                && let Err(failure) = self.stage.require_enabled(self.running)
            {
                return Outcome::not_started(failure);
            }
            let is_hopeless = self.report_to_upstreams(&outcome);
            if secrets.len() > call.secrets.values().len() && unauthorized::is_reported_in(&outcome, &call.skill) {
                let has_new_token = call.secrets.drop_tokens(&secrets);
                if !is_read {
                    let is_to_blame = has_new_token && call.secrets.of_user().is_empty();
                    unauthorized::allow_retry_of_write(&mut outcome, &call.skill, is_to_blame);
                    // A write that has not started gets its approval back too.
                    so_far.has_started = outcome.effect != Effect::NotStarted;
                } else if has_new_token && !std::mem::replace(&mut has_renewed_token, true) {
                    continue;
                }
                return outcome;
            }
            let Some(failure) = outcome.failure().filter(|_| !is_hopeless) else { return outcome };
            let asked = failure.retry_after().unwrap_or_default();
            // The try with a fresh token does not count as a retry.
            let has_no_retry_left = so_far.attempts - u32::from(has_renewed_token) > retries;
            // Another attempt would pay for the same tokens again, so the manifest must have asked for it.
            if call.skill.retries.is_none() && self.running.has_spent_tokens() {
                return outcome;
            }
            // Retrying into an overload feeds it, and a long `Retry-After` is for the caller to sit out.
            if has_no_retry_left || !failure.retryable || failure.code == Code::Overloaded || asked > longest_pause {
                return outcome;
            }
            let backoff = exponential_backoff(config.calls.retry_delay, (so_far.attempts - 1).min(6));
            let pause = backoff.mul_f64(0.5 + fastrand::f64()).max(asked);
            if deadline.is_some_and(|deadline| Instant::now() + pause >= deadline) {
                return outcome;
            }
            // The failure is short, unlike what was reserved to read it.
            outcome.memory = Default::default();
            sleep(pause).await;
            if !self.wait_for_earlier_attempt(deadline).await {
                return outcome;
            }
        }
    }

    /// The time limit of a skill that states none.
    fn usual_timeout(&self) -> Duration {
        let Running { invocation, call, .. } = self.running;
        let (settings, project) = (invocation.settings(), &invocation.origin.caller.project);
        match &call.skill.run {
            Run::Pipeline(_) => PIPELINE_TIMEOUT,
            Run::Prompt(prompt)
                if let Ok(model) = settings.models.choose(prompt.model.as_deref(), &call.skill, project) =>
            {
                model.settings.timeout
            }
            _ => settings.config.calls.timeout,
        }
    }

    /// The secrets of the next attempt, for which the gateway may have to ask for an OAuth token.
    async fn secrets_before(&self, deadline: Option<Instant>) -> Result<Cow<'_, Secrets>, Failure> {
        let Running { invocation, call, .. } = self.running;
        let fetch = call.secrets.for_attempt();
        if !call.secrets.has_oauth() {
            return fetch.await;
        }
        let secrets = match deadline {
            Some(deadline) => Box::pin(timeout_at(deadline, fetch)).await.map_err(|_| overdue())??,
            None => fetch.await?,
        };
        invocation.progress.hide(&call.secrets.mask());
        Ok(secrets)
    }

    /// An attempt that still runs has the call's slot, so the next must wait for it. Returns false if the deadline
    /// comes first.
    async fn wait_for_earlier_attempt(&self, deadline: Option<Instant>) -> bool {
        let Some(mut stopped) = self.running.take_still_running() else { return true };
        let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let has_stopped = timeout(left, &mut stopped).await.is_ok();
        *self.running.still_running.lock().unwrap() = (!has_stopped).then_some(stopped);
        has_stopped
    }

    async fn attempt_before(
        &self,
        deadline: Instant,
        so_far: &AttemptsSoFar,
        secrets: &Secrets,
        limit: Duration,
    ) -> Outcome {
        let left = deadline.saturating_duration_since(Instant::now());
        let attempt = timeout(left + GRACE, self.attempt(so_far, secrets, limit.min(left)));
        let mut outcome = attempt.await.unwrap_or_else(|_| Outcome::unknown(overdue()));
        if outcome.effect == Effect::Unknown && self.running.invocation.is_overdue() {
            outcome.result = Err(overdue());
        }
        outcome
    }

    async fn attempt(&self, so_far: &AttemptsSoFar, secrets: &Secrets, timeout: Duration) -> Outcome {
        let Running { invocation, call, .. } = self.running;
        let (origin, skill, span) = (&invocation.origin, &call.skill, invocation.span.as_ref());
        self.stage.files_of(self.running).discard_attached();
        let ends = Instant::now() + timeout;
        // A root's deadline is its caller's, which must not cut short the children of a write that has started.
        let deadline = if invocation.is_root() { ends } else { invocation.cap_at_deadline(ends) };
        let context = Context {
            invocation_id: &invocation.id,
            idempotency_key: call.keys.forwarded().map(ForwardedKey::as_str),
            caller: &origin.caller.name,
            project: &origin.caller.project,
            on_behalf_of: origin.on_behalf_of.as_deref(),
            claims: &origin.caller.claims,
            conversation_id: origin.conversation_id.as_deref(),
            attempt: so_far.attempts,
            traceparent: span.and_then(|span| span.traceparent.as_deref()),
            tracestate: span.and_then(|span| span.trace.state.as_deref()),
            secrets,
            lasting_secrets: call.secrets.values(),
            user_secrets: call.secrets.of_user(),
            settings: &origin.settings.grants.settings(&call.owner, &origin.caller.project),
        };
        let memory = invocation.memory.for_attempt(skill.is_possible_write(), skill.pipeline().map(|_| deadline));
        let host = &AttemptHost { stage: self.stage, running: self.running, deadline, memory };
        let attempt = Attempt { arguments: &call.arguments, context, timeout, crashes: so_far.crashes, host };
        let mut outcome = self.stage.executors.of(skill).run(skill, attempt).await;
        if let (Ok(Output { data, .. }), Some(schema)) = (&outcome.result, skill.data_schema()) {
            let work = if schema.is_costly() { usize::MAX } else { data.size() };
            let reserved = outcome.memory.bytes();
            host.memory.grow(&mut outcome.memory, schema.working_bytes(data.size())).await;
            let checked = compute(work, || schema.check(data.view())).await;
            outcome.memory.shrink_to(reserved);
            if let Err(failure) = checked {
                // The effect stays as it is, because the skill has done its work.
                outcome.result = Err(failure);
            }
        }
        outcome
    }

    /// Counts an attempt in the circuit breakers. Returns true if another attempt would be of no use, because a breaker
    /// is open or a child has used up its own retries.
    fn report_to_upstreams(&self, outcome: &Outcome) -> bool {
        let Running { invocation, call, .. } = self.running;
        let (mut upstreams, parent) = (call.owner.own_upstreams().to_vec(), self.running.as_parent());
        // The children have counted their own attempts against the upstreams that they used.
        upstreams.retain(|name| !parent.is_some_and(|parent| parent.depends_on_upstream(name)));
        // A read that its caller's deadline cut short says nothing of the upstream.
        if call.skill.is_possible_write() || !invocation.is_overdue() {
            self.stage.upstreams.observe(&upstreams, outcome);
        }
        parent.is_some_and(|parent| parent.has_exhausted_child()) || self.stage.upstreams.check(&upstreams).is_err()
    }
}

impl AttemptsSoFar {
    fn add(&mut self, outcome: &mut Outcome, max_log_bytes: usize) {
        self.crashes += u32::from(outcome.failure().is_some_and(|failure| failure.code == Code::SkillCrashed));
        self.has_started |= outcome.effect != Effect::NotStarted;
        if self.logs.is_empty() {
            self.logs = std::mem::take(&mut outcome.logs);
        } else if !outcome.logs.is_empty() {
            // The latest attempt explains the outcome, so the logs of earlier ones give way.
            let heading = format!("\n--- attempt {} ---\n", self.attempts);
            let room = max_log_bytes.saturating_sub(outcome.logs.len() + heading.len());
            self.logs.truncate(self.logs.floor_char_boundary(room));
            let heading = if self.logs.is_empty() { "" } else { &heading };
            self.logs.extend([heading, &outcome.logs]);
        }
    }
}

pub fn overdue() -> Failure {
    Failure::new(Code::Timeout, "The call did not finish within its `timeout_ms`. Allow it more time, or ask for less.")
}
