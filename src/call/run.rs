//! Runs an admitted call: one attempt for a possible write, retries for a read, and all of it under the lease.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Call, CallPath, Invocation,
    admitted::Admitted,
    cache::{Found, Shared},
    forwarded::Forwarded,
    keys,
    parent::Trail,
    pipeline,
};
use crate::{
    effect::Effect,
    envelope::{Code, Envelope, Failure},
    executor::{Attempt, Context, Outcome, Output},
    skill::Run,
    task::doubled,
};

/// Lets the runtime's own timeout, which keeps the skill's logs, come before ours.
const GRACE: Duration = Duration::from_millis(50);
/// For a pipeline that states none. Each step has its own.
const PIPELINE_TIMEOUT: Duration = Duration::from_mins(10);

impl CallPath {
    pub(super) async fn run(self: &Arc<Self>, invocation: &mut Invocation, admitted: &mut Admitted) -> Outcome {
        if let Some(failure) = admitted.holding.unconfirmed.take() {
            return Outcome::not_started(failure);
        }
        if admitted.skill.parameters.declares(keys::ARGUMENT) {
            let key = admitted.keys.forwarded.as_ref().map_or(&*invocation.record.id, Forwarded::as_str);
            admitted.arguments[keys::ARGUMENT] = key.into();
        }
        let (mut reply, mut progress) = (invocation.reply.take(), Progress::default());
        let mut ran = tokio::select! {
            biased;
            cause = self.watch(invocation, admitted, &mut reply) => {
                Outcome::unknown(Failure::interrupted(cause, &invocation.record.id, admitted.skill.is_possible_write()))
            }
            ran = self.share_or_attempt(invocation, admitted, &mut progress) => ran,
        };
        invocation.reply = reply;
        let record = &mut invocation.record;
        record.executed = progress.shared.is_none() && (progress.started || ran.effect != Effect::NotStarted);
        (record.attempts, record.cached) = (progress.attempts, progress.shared.is_some() && ran.failure().is_none());

        let wrote_nothing = admitted.as_parent().is_none_or(|parent| parent.end(&mut ran));
        admitted.changed_nothing = wrote_nothing
            && admitted.skill.pipeline().is_some()
            && ran.result.is_err()
            && matches!(ran.effect, Effect::NoEffect | Effect::TookEffect);
        admitted.as_parent().iter().for_each(|parent| invocation.learn(&parent.below().trail.sensitive));
        progress.shared.iter().for_each(|shared| invocation.learn(&shared.trail.sensitive));
        if let Some(parent) = &invocation.origin.parent {
            parent.note(invocation, &admitted.skill, &ran);
        }
        if admitted.skill.is_possible_write() && invocation.record.executed {
            self.upstreams.written(&admitted.owner.depends_on);
        }
        Outcome { logs: progress.logs, ..ran }
    }

    /// Uses the result of the same read if there is one, and otherwise offers its own.
    async fn share_or_attempt(
        self: &Arc<Self>,
        invocation: &Invocation,
        admitted: &Admitted,
        progress: &mut Progress,
    ) -> Outcome {
        let skill = &admitted.skill;
        let found = match &admitted.shared {
            Some(shared) => Found::Shared(shared.clone()),
            None if admitted.cache_key.is_some() => Box::pin(self.find_shared(invocation, admitted, true)).await,
            None => Found::Nothing,
        };
        let flight = match found {
            Found::Shared(shared) => {
                progress.shared = Some(shared.clone());
                invocation.origin.parent.iter().for_each(|parent| parent.follow(&shared.trail));
                return shared.outcome();
            }
            Found::Nothing if !skill.is_possible_write() && invocation.is_overdue() => {
                return Outcome::not_started(overdue());
            }
            Found::Nothing => None,
            Found::Flight(flight) => Some(flight),
        };
        let mut ran = self.attempts(invocation, admitted, progress).await;
        // One caller's deadline is not the others'.
        if let Some(flight) = flight.filter(|_| !invocation.is_overdue()) {
            // A secret may be replaced while its old value is cached.
            ran.mask_result(&admitted.secret_mask);
            let trail = admitted.as_parent().map(|parent| parent.below().trail.clone()).unwrap_or_default();
            self.cache.share(flight, skill, &ran, trail);
        }
        ran
    }

    pub(super) async fn find_shared(&self, invocation: &Invocation, admitted: &Admitted, may_lead: bool) -> Found {
        let (Some(key), origin) = (&admitted.cache_key, &invocation.origin) else { return Found::Nothing };
        let holds = |trail: &Trail| {
            let live = |name| invocation.catalog.find(name)?.serving.as_ref().map(|skill| &skill.revision);
            trail.skills.iter().all(|(name, revision)| origin.caller.allows(name) && live(name) == Some(revision))
                && trail.upstreams.iter().all(|(name, generation)| self.upstreams.generation(name) == *generation)
        };
        // The read that is running may need a slot which an ancestor of this one holds.
        let must_not_wait = origin.parent.as_ref().is_some_and(|parent| !parent.slots.is_empty());
        let answer_at = invocation.answer_at.filter(|_| !may_lead);
        let by = [invocation.deadline, answer_at, must_not_wait.then(Instant::now)].into_iter().flatten().min();
        self.cache.find(key, &admitted.skill, &holds, may_lead, by).await
    }

    /// Keeps the lease, and answers a caller that will not wait. Returns only if the skill must be killed, with why.
    async fn watch(
        &self,
        invocation: &Invocation,
        admitted: &Admitted,
        reply: &mut Option<oneshot::Sender<Envelope>>,
    ) -> &'static str {
        let id = &invocation.record.id;
        let answer_early = async {
            // A parent waits for its child's write to end.
            let deadline = invocation
                .deadline
                .filter(|_| admitted.skill.is_possible_write() && invocation.origin.parent.is_none());
            if let Some(at) = invocation.answer_at.into_iter().chain(deadline).min() {
                // A timer that is already due would still let a quick skill answer first.
                if at > Instant::now() {
                    sleep_until(at).await;
                }
                if let Some(reply) = reply.take() {
                    _ = reply.send(Envelope::new(Err(Failure::in_progress(id)), invocation.record.meta()));
                }
            }
            pending().await
        };
        let lose_lease = async {
            let Some(lease) = &admitted.holding.lease else { return pending().await };
            lease.keep(&self.parts.store, id).await;
            "The gateway lost its database, and stopped the skill."
        };
        tokio::select! {
            cause = answer_early => cause,
            cause = lose_lease => cause,
            () = self.abort.cancelled() => "The gateway shut down, and stopped the skill.",
        }
    }

    async fn attempts(
        self: &Arc<Self>,
        invocation: &Invocation,
        admitted: &Admitted,
        progress: &mut Progress,
    ) -> Outcome {
        let config = &self.parts.config;
        let usual = if admitted.skill.pipeline().is_some() { PIPELINE_TIMEOUT } else { config.calls.timeout };
        let limit = admitted.owner.timeout.unwrap_or(usual);
        let is_read = !admitted.skill.is_possible_write();
        let retries = if is_read { admitted.skill.retries.unwrap_or(config.calls.retries) } else { 0 };
        let deadline = invocation.deadline.filter(|_| is_read);
        loop {
            progress.attempts += 1;
            let mut ran = match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                None => self.attempt(invocation, admitted, progress.attempts, limit).await,
                Some(left) => {
                    let attempt = Box::pin(self.attempt(invocation, admitted, progress.attempts, limit.min(left)));
                    let mut ran = timeout(left + GRACE, attempt).await.unwrap_or_else(|_| Outcome::unknown(overdue()));
                    if invocation.is_overdue() && ran.effect == Effect::Unknown {
                        ran.result = Err(overdue());
                    }
                    ran
                }
            };
            progress.add(&mut ran, config.limits.logs.as_u64() as usize);
            // Children have counted their own attempts, and have had their own retries.
            let (mut upstreams, mut has_given_up) = (admitted.owner.own_upstreams().to_vec(), false);
            if let Some(below) = admitted.as_parent().map(|parent| parent.below()) {
                upstreams.retain(|name| !below.trail.upstreams.contains_key(name));
                has_given_up = below.has_given_up;
            }
            if !(is_read && invocation.is_overdue()) {
                self.upstreams.observe(&upstreams, &ran);
            }
            let is_hopeless = has_given_up || self.upstreams.check(&upstreams).is_err();
            let Some(failure) = ran.failure().filter(|_| !is_hopeless) else { return ran };
            let backoff = doubled(config.calls.retry_delay, (progress.attempts - 1).min(6));
            let asked = failure.retry_after().unwrap_or_default();
            // Retrying into an overload feeds it, and a long `Retry-After` is for the caller to sit out.
            if progress.attempts > retries || !failure.retryable || failure.code == Code::Overloaded || asked > limit {
                return ran;
            }
            let pause = backoff.mul_f64(0.5 + fastrand::f64()).max(asked);
            if deadline.is_some_and(|deadline| Instant::now() + pause >= deadline) {
                return ran;
            }
            sleep(pause).await;
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        invocation: &Invocation,
        admitted: &Admitted,
        number: u32,
        timeout: Duration,
    ) -> Outcome {
        let Admitted { skill, owner, arguments, .. } = admitted;
        let caller = &invocation.origin.caller;
        let ends = Instant::now() + timeout;
        // Below a write that has started, the caller's own deadline no longer counts.
        let deadline = if invocation.origin.parent.is_some() { invocation.by(ends) } else { ends };
        let context = Context {
            invocation_id: &invocation.record.id,
            idempotency_key: admitted.keys.forwarded.as_ref().map(Forwarded::as_str),
            caller: &caller.name,
            project: &caller.project,
            conversation_id: invocation.origin.conversation_id.as_deref(),
            attempt: number,
            traceparent: invocation.span.as_ref().map(|span| &*span.traceparent),
            tracestate: invocation.span.as_ref().and_then(|span| span.trace.state.as_deref()),
            secrets: &admitted.secrets,
            settings: &self.parts.grants.settings(owner, &caller.project),
        };
        let host = &CallHost { path: self, invocation, admitted, deadline };
        let attempt = Attempt { arguments, context, timeout, host };
        let mut ran = match &skill.run {
            Run::Instructions(_) => return self.parts.runtime.run(skill, attempt).await,
            Run::Pipeline(steps) => {
                let run = pipeline::Run { path: self, invocation, admitted, deadline };
                Box::pin(run.play(steps)).await
            }
            Run::Builtin => Box::pin(self.parts.builtins.run(skill, attempt, &invocation.catalog, caller)).await,
            _ => self.parts.runtime.executor(skill).expect("it runs").run(skill, attempt).await,
        };
        if let (Ok(Output { data, .. }), Some(output)) = (&ran.result, &skill.output)
            && let Err(failure) = output.check(data)
        {
            ran.result = Err(failure);
        }
        ran
    }
}

/// What the attempts so far add up to. It outlives them, should they be interrupted.
#[derive(Default)]
struct Progress {
    attempts: u32,
    started: bool,
    /// Another call's result, which was used instead.
    shared: Option<Arc<Shared>>,
    logs: String,
}

impl Progress {
    fn add(&mut self, ran: &mut Outcome, max_bytes: usize) {
        self.started |= ran.effect != Effect::NotStarted;
        if self.logs.is_empty() {
            self.logs = std::mem::take(&mut ran.logs);
        } else if !ran.logs.is_empty() {
            // The latest attempt explains the outcome, so earlier ones give way.
            let heading = format!("\n--- attempt {} ---\n", self.attempts);
            self.logs.truncate(self.logs.floor_char_boundary(max_bytes.saturating_sub(ran.logs.len() + heading.len())));
            let heading = if self.logs.is_empty() { "" } else { &heading };
            self.logs.extend([heading, &ran.logs]);
        }
    }
}

fn overdue() -> Failure {
    Failure::new(Code::Timeout, "The call did not finish within its `timeout_ms`. Allow it more time, or ask for less.")
}

struct CallHost<'a> {
    path: &'a Arc<CallPath>,
    invocation: &'a Invocation,
    admitted: &'a Admitted,
    deadline: Instant,
}

impl crate::executor::Host for CallHost<'_> {
    fn principal(&self) -> crate::principal::Principal<'_> {
        let origin = &self.invocation.origin;
        crate::principal::Principal {
            caller: &origin.caller.name,
            project: &origin.caller.project,
            on_behalf_of: origin.on_behalf_of.as_deref(),
        }
    }
    fn caller(&self) -> &crate::trust::Caller {
        &self.invocation.origin.caller
    }
    fn may_start(&self) -> bool {
        self.admitted.holding.may_start()
    }
    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
    fn nesting_level(&self) -> usize {
        self.invocation.origin.parent.as_ref().map_or(0, |parent| parent.level())
    }
    fn call(&self, child: crate::executor::ChildCall) -> futures_util::future::BoxFuture<'static, Envelope> {
        Box::pin(self.path.child(
            (self.invocation, self.admitted),
            Call::new(child.skill, child.arguments),
            None,
            self.deadline,
        ))
    }
    fn find_skill(&self, name: &str) -> Option<Arc<crate::skill::Skill>> {
        self.path.look_up(&self.invocation.catalog, name, &mut Vec::new()).skill.cloned()
    }
    fn resolve_skill(&self, name: &str) -> Result<Arc<crate::skill::Skill>, Failure> {
        crate::catalog::resolve::skill(&self.invocation.catalog, self.caller(), name)
    }
    fn concurrency_of(&self, skill: &crate::skill::Skill) -> usize {
        self.path.room_for(skill)
    }
}
