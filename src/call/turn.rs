//! A turn: all the calls of one model reply, under one key.
//!
//! Consecutive reads run at once. A possible write waits for the calls before it, and holds back those after it.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{
    duplicate::{self, Duplicates},
    keys::{self, KeyMode, Keys},
    lookup::{self, Lookup},
    request::{Call, HeldBack, Origin},
    turn_results::{Keeper, TurnAnswer},
};
use crate::{
    builtin::Builtins,
    catalog::Catalog,
    config::Config,
    envelope::{Code, Envelope, Failure},
    memory::Memory,
    schema,
    skill::{self, Idempotency, Skill},
    store::Store,
    task::compute,
    trust::Role,
};

/// One answer per call, in order, or one envelope that refuses the whole turn.
pub type TurnResult = Result<Vec<TurnAnswer>, Box<Envelope>>;

pub struct Turns {
    pub config: Arc<Config>,
    pub store: Store,
    pub builtins: Arc<Builtins>,
    pub keys: Arc<Keys>,
    pub duplicates: Arc<Duplicates>,
    pub memory: Memory,
}

/// The key that a turn was sent under.
struct SentTurnKey {
    text: String,
    fingerprint: String,
}

impl Turns {
    /// `start_call` sends one call down the call path at once, where it passes every guard.
    pub async fn run<F: Future<Output = Envelope>>(
        &self,
        origin: &Origin,
        catalog: &Catalog,
        key: Option<String>,
        mut calls: Vec<Call>,
        start_call: impl Fn(Call) -> F,
    ) -> TurnResult {
        let limits = &self.config.limits;
        let size = calls.iter().map(|call| call.arguments.size()).sum();
        let unwrap = |call: &mut Call| call.unwrap_skillgate_call(limits.nesting, &mut Vec::new());
        compute(size, || calls.iter_mut().for_each(unwrap)).await;
        let lookups: Vec<_> = calls.iter().map(|call| lookup::find(&self.builtins, catalog, &call.skill)).collect();
        let skills: Vec<_> = lookups.iter().map(|lookup| lookup.skill().map(Arc::as_ref)).collect();
        let with_fingerprint = |text| SentTurnKey { text, fingerprint: self.fingerprint(&calls, &lookups) };
        let key = compute(size, || key.map(with_fingerprint)).await;
        let start = |call: Call, position, held_back| {
            let key_mode = match &key {
                Some(key) => KeyMode::Turn { position, fingerprint: key.fingerprint.clone() },
                None => KeyMode::TurnWithoutKey,
            };
            start_call(Call { key: key.as_ref().map(|key| key.text.clone()), key_mode, held_back, ..call })
        };

        let lone_call_checks_key =
            matches!((&calls[..], &skills[..]), ([call], [Some(skill)]) if checks_key(call, skill));
        if let Err(failure) = self.check_whole_turn(origin, key.as_ref(), &skills, lone_call_checks_key).await {
            // Each call gets a record of the refusal. The caller gets one of them: that of a call which needs the key,
            // if any.
            let refuse = |(position, call)| start(Call { refusal: Some(failure.clone()), ..call }, position, None);
            let refusals = join_all(calls.into_iter().enumerate().map(refuse)).await;
            let recorded =
                refusals.into_iter().zip(&skills).filter(|(envelope, _)| envelope.code() == Some(failure.code));
            let recorded = recorded.min_by_key(|(_, skill)| !skill.is_some_and(needs_key));
            return Err(Box::new(recorded.map_or_else(|| failure.into(), |(envelope, _)| envelope)));
        }

        let keeper = &Keeper::new(self.memory.for_caller(&origin.caller.name), limits.result.as_u64() as usize);
        let mut results: Vec<TurnAnswer> = Vec::with_capacity(calls.len());
        let (mut reads, mut checked, mut held_back) = (Vec::new(), 0, None);
        for (position, (call, skill)) in calls.into_iter().zip(&skills).enumerate() {
            // A skill that is gone may have left a write to replay, so it keeps its place too.
            if skill.is_some_and(|skill| !skill.is_possible_write()) {
                let answer = start(call, position, None);
                reads.push(async move { keeper.keep(answer.await, true).await });
            } else {
                results.extend(join_all(reads.drain(..)).await);
                let mut unchecked = results.iter().zip(&skills).skip(checked);
                held_back =
                    held_back.or_else(|| unchecked.find_map(|(result, skill)| holds_back(&result.envelope, *skill)));
                checked = results.len();
                results.push(keeper.keep(start(call, position, held_back).await, false).await);
            }
        }
        results.extend(join_all(reads).await);
        match results.pop_if(|last| lone_call_checks_key && last.envelope.code() == Some(Code::IdempotencyKeyReused)) {
            Some(refusal) => Err(Box::new(refusal.envelope)),
            None => Ok(results),
        }
    }

    /// Covers the calls' names and arguments, in order. Call ids do not count, because providers repeat them and
    /// retries change them.
    fn fingerprint(&self, calls: &[Call], lookups: &[Lookup]) -> String {
        self.keys.hmac(|mac| {
            calls.iter().zip(lookups).fold(mac.text("turn"), |mac, (call, lookup)| {
                let mac = mac.text(&skill::tool_name(&lookup.name));
                match schema::decode(call.arguments.clone(), self.config.limits.nesting, &mut Vec::new()) {
                    Ok(arguments) => mac.sent_arguments(arguments.view()),
                    Err(_) => mac.value(call.arguments.view()),
                }
            })
        })
    }

    /// Finds before any call starts what would refuse the turn halfway: a missing key, or one that belongs to another
    /// turn.
    async fn check_whole_turn(
        &self,
        origin: &Origin,
        key: Option<&SentTurnKey>,
        skills: &[Option<&Skill>],
        lone_call_checks_key: bool,
    ) -> Result<(), Failure> {
        let caller = &origin.caller;
        caller.require(Role::Agent)?;
        self.store.check()?;
        let Some(SentTurnKey { text, fingerprint }) = key else {
            let needy = skills.iter().flatten().find(|skill| needs_key(skill) && caller.allows(&skill.name));
            return needy.map_or(Ok(()), |skill| Err(keys::errors::required(&skill.name)));
        };
        keys::check_length(text)?;
        if lone_call_checks_key {
            return Ok(());
        }
        self.duplicates.check_turn_key(&self.keys.of_turn(origin.principal(), text, fingerprint)).await.map(drop)
    }
}

/// Whether a call will defer the lookup of its key, and so check its turn's key too. If it is the only call, nothing
/// can be refused halfway, and the turn needs no lookup of its own.
fn checks_key(call: &Call, skill: &Skill) -> bool {
    !call.dry_run.applies_to(Some(skill)) && call.refusal.is_none() && duplicate::may_defer_lookup(skill)
}

fn needs_key(skill: &Skill) -> bool {
    skill.idempotency == Idempotency::Required
}

/// A model that asks for two writes means the second to follow the first, so any write that did not take effect holds
/// back those after it. A skill that is not known may have been meant as a write.
fn holds_back(envelope: &Envelope, skill: Option<&Skill>) -> Option<HeldBack> {
    let failure = envelope.error.as_ref()?;
    let is_waiting = matches!(failure.code, Code::InProgress | Code::ConfirmationRequired) || failure.is_in_doubt;
    match skill {
        _ if is_waiting => Some(HeldBack::Unsettled),
        // The provider discarded this call. A later one that it kept comes from the model that took over, which never
        // made this one and so does not depend on it.
        _ if failure.code == Code::Skipped && failure.details.contains_key("stop_reason") => None,
        Some(read) if !read.is_possible_write() => {
            use Code::{BudgetExceeded, Overloaded, RateLimited, StoreUnavailable};
            let is_turned_away = matches!(failure.code, RateLimited | BudgetExceeded | Overloaded | StoreUnavailable);
            (read.may_ask_for_approval() && is_turned_away).then_some(HeldBack::Unsettled)
        }
        // The write was made, and only its result was unusable.
        _ if failure.code == Code::InvalidOutput && failure.details.get("step").is_none() => None,
        _ if failure.retryable => Some(HeldBack::Unsettled),
        _ => Some(HeldBack::Failed),
    }
}
