//! Runs an admitted call: one attempt for a possible write, retries for a read, and all of it under the lease.

use std::{future::pending, time::Duration};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{CallPath, Invocation, admit::Admitted, keys};
use crate::{
    builtin,
    envelope::{Code, Envelope, Failure},
    runtime::{Attempt, Context, Outcome, Ran},
    skill::Run,
};

/// Lets the runtime's own timeout, which keeps the skill's logs, come before ours.
const GRACE: Duration = Duration::from_millis(50);

impl CallPath {
    pub(super) async fn run(&self, invocation: &mut Invocation, admitted: &mut Admitted) -> Ran {
        if let Some(failure) = admitted.holding.unconfirmed.take() {
            return Outcome::NotStarted(failure).into();
        }
        if admitted.skill.parameters.declares(keys::ARGUMENT) {
            let key = admitted.keys.forwarded.as_ref().unwrap_or(&invocation.record.id);
            admitted.arguments[keys::ARGUMENT] = key.as_str().into();
        }
        let (mut reply, mut tally) = (invocation.reply.take(), Tally::default());
        let ran = tokio::select! {
            biased;
            cause = self.watch(invocation, admitted, &mut reply) => {
                Outcome::Lost(Failure::interrupted(cause, &invocation.record.id, admitted.skill.is_possible_write())).into()
            }
            ran = self.attempts(invocation, admitted, &mut tally) => ran,
        };
        invocation.reply = reply;
        invocation.record.executed = tally.started || !matches!(ran.outcome, Outcome::NotStarted(_));
        invocation.record.attempts = tally.attempts;
        Ran { logs: tally.logs, ..ran }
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
            let deadline = invocation.deadline.filter(|_| admitted.skill.is_possible_write());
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

    async fn attempts(&self, invocation: &Invocation, admitted: &Admitted, tally: &mut Tally) -> Ran {
        let config = &self.parts.config;
        let limit = admitted.owner.timeout.unwrap_or(config.calls.timeout);
        let is_read = !admitted.skill.is_possible_write();
        let retries = if is_read { admitted.skill.retries.unwrap_or(config.calls.retries) } else { 0 };
        let deadline = invocation.deadline.filter(|_| is_read);
        loop {
            tally.attempts += 1;
            let mut ran = match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                None => self.attempt(invocation, admitted, tally.attempts, limit).await,
                Some(left) => {
                    let attempt = Box::pin(self.attempt(invocation, admitted, tally.attempts, limit.min(left)));
                    let mut ran =
                        timeout(left + GRACE, attempt).await.unwrap_or_else(|_| Outcome::Lost(overdue()).into());
                    if invocation.is_overdue() && matches!(ran.outcome, Outcome::Lost(_)) {
                        ran.outcome = Outcome::Lost(overdue());
                    }
                    ran
                }
            };
            tally.add(&mut ran, config.limits.logs.as_u64() as usize);

            let (Outcome::Failed(failure) | Outcome::Lost(failure) | Outcome::NotStarted(failure)) = &ran.outcome
            else {
                return ran;
            };
            let backoff = config.calls.retry_delay.saturating_mul(1 << (tally.attempts - 1).min(6));
            let asked = failure.retry_after().unwrap_or_default();
            // Retrying into an overload feeds it, and a long `Retry-After` is for the caller to sit out.
            if tally.attempts > retries || !failure.retryable || failure.code == Code::Overloaded || asked > limit {
                return ran;
            }
            let pause = backoff.mul_f64(0.5 + fastrand::f64()).max(asked);
            if deadline.is_some_and(|deadline| Instant::now() + pause >= deadline) {
                return ran;
            }
            sleep(pause).await;
        }
    }

    async fn attempt(&self, invocation: &Invocation, admitted: &Admitted, number: u32, timeout: Duration) -> Ran {
        let Admitted { skill, owner, arguments, .. } = admitted;
        let caller = &invocation.origin.caller;
        let context = Context {
            invocation_id: &invocation.record.id,
            idempotency_key: admitted.keys.forwarded.as_deref(),
            caller: &caller.name,
            project: &caller.project,
            conversation_id: invocation.origin.conversation_id.as_deref(),
            attempt: number,
            secrets: &admitted.secrets,
            settings: &self.parts.grants.settings(owner, &caller.project),
            may_start: &|| admitted.holding.lease.as_ref().is_none_or(|lease| lease.is_held()),
        };
        let attempt = Attempt { arguments, context, timeout };
        let mut ran = match &skill.run {
            Run::Instructions(body) => return builtin::instructions(skill, body, arguments),
            Run::Builtin => Box::pin(self.parts.builtins.run(skill, attempt, &invocation.catalog, caller)).await,
            _ => self.parts.runtime.run(skill, attempt).await,
        };
        if let (Outcome::Success { data, .. }, Some(output)) = (&ran.outcome, &skill.output)
            && let Err(failure) = output.check(data)
        {
            ran.outcome = Outcome::Failed(failure);
        }
        ran
    }
}

/// What the attempts so far add up to. It outlives them, should they be interrupted.
#[derive(Default)]
struct Tally {
    attempts: u32,
    started: bool,
    logs: String,
}

impl Tally {
    fn add(&mut self, ran: &mut Ran, max_bytes: usize) {
        self.started |= !matches!(ran.outcome, Outcome::NotStarted(_));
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
