//! The fourth stage: runs the skill, for as long as the call holds its lease. It cannot fail, because a failure is an
//! outcome like any other.

mod attempts;
mod completions;
mod files;
mod host;
mod meter;
mod running;

use std::{future::pending, sync::Arc, time::Duration};

use attempts::{Attempts, AttemptsSoFar};
use completions::CallCompletions;
use files::CallFiles;
use futures_util::future::OptionFuture;
use running::Running;
pub use running::StartChild;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    answer::ReplySender,
    cache::{Cache, CacheRole, CacheState, CachedResult},
    capacity::Capacity,
    claim::{ClaimState, Claimed, Reservations},
    compose::{ChildEnd, Parent},
    draft::Draft,
    erasure::Erasures,
    executors::Executors,
    guards::ValidCall,
    invocation::Invocation,
    keys::ForwardedKey,
    result_holders::ResultHolders,
    upstreams::Upstreams,
};
use crate::{
    builtin::Builtins,
    catalog::{Loader, access},
    config::Config,
    effect::Effect,
    envelope::{Envelope, Failure},
    executor::{Outcome, StillRunning},
    files::Files,
    json::JsonText,
    schema::IDEMPOTENCY_KEY,
    store::Store,
    telemetry::Telemetry,
};

/// The least time between two writes of one call's progress.
const PROGRESS_PAUSE: Duration = Duration::from_millis(500);

pub struct ExecuteStage {
    pub config: Arc<Config>,
    pub store: Store,
    pub files: Files,
    pub executors: Arc<Executors>,
    pub builtins: Arc<Builtins>,
    pub loader: Arc<Loader>,
    pub cache: Arc<Cache>,
    pub erasures: Arc<Erasures>,
    pub capacity: Arc<Capacity>,
    pub upstreams: Arc<Upstreams>,
    pub telemetry: Arc<Telemetry>,
    pub abort: CancellationToken,
}

pub struct Executed {
    pub draft: Box<Draft>,
    pub call: Box<ValidCall>,
    pub reservations: Reservations,
    pub outcome: Outcome,
    /// Whether the outcome is that of a write. It is not for a read, or for a pipeline that failed before its first
    /// write.
    pub is_write: bool,
    /// The call as its children knew it, if it had any.
    pub as_parent: Option<Arc<Parent>>,
    /// Present if the call has timed out and its code, or that of a child, may not have stopped yet.
    pub still_running: Option<StillRunning>,
    /// Present if the result is shared with other calls through the cache.
    pub holders: Option<ResultHolders>,
}

/// Where a call's outcome comes from.
enum OutcomeSource {
    /// The call's own attempts, if it got to make any.
    Own,
    /// The call's own attempts, whose outcome other calls get too.
    Shared(Arc<CachedResult>),
    Cache(Arc<CachedResult>),
    /// The gateway stopped the skill before it had ended.
    Interruption,
}

impl ExecuteStage {
    /// The call's own catalog is as old as its root, which may have waited or run for minutes.
    fn require_enabled(&self, Running { invocation, call, .. }: &Running) -> Result<(), Failure> {
        access::require_enabled(&invocation.catalog, &self.loader.catalog(), &call.owner)
    }

    pub async fn run(
        &self,
        invocation: &Invocation,
        claimed: Claimed,
        reply: &mut ReplySender,
        start_child: &StartChild<'_>,
    ) -> Executed {
        let Claimed { mut draft, mut call, reservations, cache } = claimed;
        let is_possible_write = call.skill.is_possible_write();
        if let ClaimState::Unconfirmed(failure) = &reservations.claim {
            let outcome = Outcome::not_started(failure.clone());
            return Executed {
                draft,
                call,
                reservations,
                outcome,
                is_write: is_possible_write,
                as_parent: None,
                still_running: None,
                holders: None,
            };
        }
        if call.skill.parameters.declares(IDEMPOTENCY_KEY) {
            let key = JsonText::of(call.keys.forwarded().map_or(&*invocation.id, ForwardedKey::as_str));
            call.arguments = call.arguments.with_field(IDEMPOTENCY_KEY, Some(key.view()));
        }

        let running = Running::new(invocation, &draft, &call, &reservations, start_child);
        invocation.progress.hide(&call.secrets.mask());
        let mut so_far = AttemptsSoFar::default();
        let (mut outcome, source) = tokio::select! {
            biased;
            cause = self.supervise(&running, reply) => {
                let mut outcome = Outcome::unknown(Failure::interrupted(cause, &invocation.id, is_possible_write));
                outcome.files = running.take_attached();
                (outcome, OutcomeSource::Interruption)
            }
            () = running.must_be_dropped() => (running.cancelled(), OutcomeSource::Own),
            ended = self.use_cache_or_attempt(&running, cache, &mut so_far) => ended,
        };
        // An executor reports a cancellation as a timeout or a lost lease, and a parent sees only that its child has
        // failed.
        if outcome.result.is_err() && invocation.cancellation.is_cancelled() {
            outcome = running.cancelled();
            self.upstreams.give_back_trial(&reservations.slots.on_trial);
        }
        let progress = running.progress_to_record().map(Box::new);
        let usage = match running.meter.has_spent() {
            true => Some(Box::new(Box::pin(CallCompletions { stage: self, running: &running }.settle()).await)),
            false => None,
        };
        let (mut still_running, as_parent) = (running.take_still_running(), running.into_parent());
        self.erasures.clean_up_after(&invocation.origin, &call.skill).await;

        let is_from_cache = matches!(source, OutcomeSource::Cache(_));
        let has_run = !is_from_cache && (so_far.has_started || outcome.effect != Effect::NotStarted);
        let record = &mut draft.record;
        (record.executed, record.attempts) = (has_run, so_far.attempts);
        record.cached = is_from_cache && outcome.result.is_ok();
        (record.progress, record.usage) = (progress, usage);
        outcome.logs = so_far.logs;

        let own_effect = outcome.effect;
        if let Some(parent) = &as_parent {
            outcome = parent.end(outcome);
            draft.learn(&parent.dependencies().sensitive);
            if is_possible_write && outcome.effect == Effect::Unknown {
                still_running = Some(including_children(still_running, parent));
            }
        } else if let OutcomeSource::Cache(cached) = &source {
            draft.learn(&cached.dependencies.sensitive);
        }
        if let Some(parent) = invocation.parent() {
            let (id, skill) = (&invocation.id, &call.skill);
            parent.child_ended(ChildEnd {
                id,
                skill,
                outcome: &outcome,
                own_effect,
                has_run,
                attempts: so_far.attempts,
            });
        }
        // An interrupted pipeline may have a write that is still running, and so is not counted yet.
        let failed_before_any_write = call.skill.pipeline().is_some()
            && outcome.result.is_err()
            && !matches!(source, OutcomeSource::Interruption)
            && as_parent.as_ref().is_none_or(|parent| !parent.has_run_a_write());
        Executed {
            draft,
            call,
            reservations,
            outcome,
            is_write: is_possible_write && !failed_before_any_write,
            as_parent,
            still_running,
            holders: match source {
                OutcomeSource::Cache(cached) | OutcomeSource::Shared(cached) => Some(cached.holders.clone()),
                OutcomeSource::Own | OutcomeSource::Interruption => None,
            },
        }
    }

    fn files_of<'a>(&'a self, running: &'a Running<'a>) -> CallFiles<'a> {
        CallFiles { files: &self.files, config: &self.config, running }
    }

    /// Renews the lease, records progress, and answers a caller that will not wait. It returns only when the skill must
    /// be stopped, with a sentence that says why.
    async fn supervise(&self, running: &Running<'_>, reply: &mut ReplySender) -> &'static str {
        let Running { invocation, draft, call, reservations, .. } = running;
        let answer_early = async {
            // A write runs on past its caller's deadline. Only a root is answered then, since a parent must learn how
            // its child's write ends.
            let deadline = invocation.deadline.filter(|_| call.skill.is_possible_write() && invocation.is_root());
            if let Some(at) = invocation.answer_at.into_iter().chain(deadline).min() {
                // Sleeping on a timer that is already due would still let a quick skill answer first.
                if at > Instant::now() {
                    sleep_until(at).await;
                }
                reply.send(Envelope::new(Err(Failure::in_progress(&invocation.id)), draft.record.meta()));
            }
            pending().await
        };
        let lose_lease = async {
            let ClaimState::Confirmed(lease) = &reservations.claim else { return pending().await };
            lease.renew_until_lost(|| Box::pin(self.store.renew_lease(&invocation.id, lease.length))).await;
            "The gateway lost its database, and stopped the skill."
        };
        let record_progress = async {
            // A read with no claim has no record yet.
            let ClaimState::Confirmed(_) = &reservations.claim else { return pending().await };
            let mut follower = invocation.progress.follow();
            loop {
                follower.wait().await;
                follower.take();
                let progress = running.progress_to_record().expect("there is a report");
                // The store logs a failure, and the call's outcome has the last report in any case.
                _ = Box::pin(self.store.record_progress(&invocation.id, &progress)).await;
                sleep(PROGRESS_PAUSE).await;
            }
        };
        tokio::select! {
            cause = answer_early => cause,
            cause = record_progress => cause,
            cause = lose_lease => cause,
            () = self.abort.cancelled() => "The gateway shut down, and stopped the skill.",
        }
    }

    /// Uses the result of the same read if there is one. Otherwise it runs the skill, and offers the result to others.
    async fn use_cache_or_attempt(
        &self,
        running: &Running<'_>,
        cache: CacheState,
        so_far: &mut AttemptsSoFar,
    ) -> (Outcome, OutcomeSource) {
        let Running { invocation, call, .. } = running;
        let role = match cache {
            CacheState::Unused => CacheRole::RunAlone,
            CacheState::Hit(cached) => CacheRole::Hit(cached),
            CacheState::Miss(key) => Box::pin(self.cache.look_up_or_lead(invocation, &call.skill, &key)).await,
        };
        let leader = match role {
            CacheRole::Hit(cached) => {
                invocation.parent().inspect(|parent| parent.add_dependencies(&cached.dependencies));
                self.files_of(running).hold_results(&cached.files).await;
                return (cached.outcome(), OutcomeSource::Cache(cached));
            }
            CacheRole::RunAlone if !call.skill.is_possible_write() && invocation.is_overdue() => {
                return (Outcome::not_started(attempts::overdue()), OutcomeSource::Own);
            }
            CacheRole::RunAlone => None,
            CacheRole::Lead(leader) => Some(leader),
        };
        if !call.files.is_empty()
            && let Err(failure) = Box::pin(self.files_of(running).hold_arguments()).await
        {
            return (Outcome::not_started(failure), OutcomeSource::Own);
        }
        let mut outcome = Attempts { stage: self, running }.run(so_far).await;
        self.files_of(running).list_in(&mut outcome).await;
        // A timeout that comes from this caller's deadline or cancellation is no answer for the callers that wait.
        if let Some(leader) = leader.filter(|_| !invocation.is_overdue() && !invocation.cancellation.is_cancelled()) {
            // A secret may be replaced while the result is cached, and later calls could then not mask its old value.
            outcome.mask_result(&call.secrets.mask());
            let dependencies = running.as_parent().map(|parent| parent.dependencies()).unwrap_or_default();
            if let Some(cached) = self.cache.publish(leader, invocation, &call.skill, &outcome, dependencies) {
                outcome.result = cached.outcome().result;
                return (outcome, OutcomeSource::Shared(cached));
            }
        }
        (outcome, OutcomeSource::Own)
    }
}

/// A write's children are a part of it, so it keeps its place in an order until they have stopped too.
fn including_children(own: Option<StillRunning>, parent: &Parent) -> StillRunning {
    let children = parent.children.clone();
    children.close();
    Box::pin(async move {
        OptionFuture::from(own).await;
        children.wait().await;
    })
}
