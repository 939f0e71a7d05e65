//! A turn: all the calls of one model reply, under one key.
//!
//! Consecutive reads run at once. A possible write waits for the calls before it, and holds back those after it.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{Call, CallPath, Keying, Origin, keys, request::HeldBack};
use crate::{
    catalog::Catalog,
    envelope::{Code, Envelope, Failure},
    schema,
    skill::{self, Idempotency, Skill},
    store::KeyRow,
    trust::Role,
};

/// One envelope per call, in order, or one envelope that refuses the whole turn.
type Played = Result<Vec<Envelope>, Box<Envelope>>;

impl CallPath {
    pub async fn turn(self: &Arc<Self>, origin: &Arc<Origin>, key: Option<String>, calls: Vec<Call>) -> Played {
        let (path, origin) = (self.clone(), origin.clone());
        // On a task of its own, so that a disconnect does not leave the turn half done.
        let turn = self.tasks.spawn(async move { path.play(&origin, key, calls).await });
        turn.await.unwrap_or_else(|_| {
            let failure = Failure::new(Code::InternalError, "The gateway failed during this turn.");
            Err(Box::new(failure.with("may_have_run", true).into()))
        })
    }

    async fn play(self: &Arc<Self>, origin: &Arc<Origin>, key: Option<String>, mut calls: Vec<Call>) -> Played {
        let limits = &self.parts.config.limits;
        if calls.len() > limits.turn_calls {
            let message = format!(
                "A turn may have {} calls (`limits.turn_calls`); this one has {}.",
                limits.turn_calls,
                calls.len()
            );
            return Err(Box::new(self.refuse(origin, Failure::new(Code::TooLarge, message)).await));
        }
        let catalog = self.parts.loader.catalog();
        calls.iter_mut().for_each(|call| call.unwrap_lazy(limits.nesting, &mut Vec::new()));
        let skills: Vec<_> =
            calls.iter().map(|call| self.look_up(&catalog, &call.skill, &mut Vec::new()).skill.cloned()).collect();
        let fingerprint = if key.is_some() { self.fingerprint(&catalog, &calls) } else { String::new() };
        let start = |call: Call, position, held_back| {
            let keying = Keying::Turn { position, fingerprint: fingerprint.clone(), held_back };
            self.spawn(origin, Call { key: key.clone(), keying, ..call }, catalog.clone())
        };

        if let Err(failure) = self.check_turn(origin, key.as_deref(), &fingerprint, &skills).await {
            let refuse = |(position, call)| start(Call { refusal: Some(failure.clone()), ..call }, position, None);
            let refusals = join_all(calls.into_iter().enumerate().map(refuse)).await;
            // Of several, the call that needs the key.
            let recorded =
                refusals.into_iter().zip(&skills).filter(|(envelope, _)| envelope.code() == Some(failure.code));
            let recorded = recorded
                .min_by_key(|(_, skill)| !skill.as_ref().is_some_and(|skill| needs_key(skill)))
                .map(|(envelope, _)| envelope);
            return Err(Box::new(recorded.unwrap_or_else(|| failure.into())));
        }

        let mut results: Vec<Envelope> = Vec::with_capacity(calls.len());
        let (mut reads, mut judged, mut held_back) = (Vec::new(), 0, None);
        for (position, (call, skill)) in calls.into_iter().zip(&skills).enumerate() {
            // A skill that is gone may have left a write to replay, so it keeps its place too.
            if skill.as_ref().is_some_and(|skill| !skill.is_possible_write()) {
                reads.push(start(call, position, None));
            } else {
                results.extend(join_all(reads.drain(..)).await);
                let mut unjudged = results.iter().zip(&skills).skip(judged);
                held_back =
                    held_back.or_else(|| unjudged.find_map(|(result, skill)| holds_back(result, skill.as_deref())));
                judged = results.len();
                results.push(start(call, position, held_back).await);
            }
        }
        results.extend(join_all(reads).await);
        Ok(results)
    }

    /// Names and arguments, in order. Call ids do not count: providers repeat them, and retries change them.
    fn fingerprint(&self, catalog: &Catalog, calls: &[Call]) -> String {
        self.keys.hmac(|mac| {
            calls.iter().fold(mac.text("turn"), |mac, call| {
                let mac = mac.text(&skill::tool_name(self.look_up(catalog, &call.skill, &mut Vec::new()).name));
                match schema::decode(call.arguments.clone(), self.parts.config.limits.nesting, &mut Vec::new()) {
                    Ok(arguments) => mac.object(&arguments),
                    Err(_) => mac.value(&call.arguments),
                }
            })
        })
    }

    async fn check_turn(
        &self,
        origin: &Origin,
        key: Option<&str>,
        fingerprint: &str,
        skills: &[Option<Arc<Skill>>],
    ) -> Result<(), Failure> {
        let caller = &origin.caller;
        caller.require(Role::Agent)?;
        self.parts.store.check()?;
        let Some(key) = key else {
            let needy = skills.iter().flatten().find(|skill| needs_key(skill) && caller.allows(&skill.name));
            return needy.map_or(Ok(()), |skill| Err(keys::required(&skill.name)));
        };
        keys::check(key)?;
        match self.parts.store.key_row(&self.keys.sent(&caller.name, key, fingerprint.into())).await? {
            Some(bound) if bound.fingerprint != fingerprint => Err(keys::reused()),
            Some(KeyRow { principal: Some(first), .. }) if first != self.keys.principal(origin) => Err(keys::reused()),
            _ => Ok(()),
        }
    }
}

fn needs_key(skill: &Skill) -> bool {
    skill.idempotency == Idempotency::Required
}

/// A model that asks for two writes means the second to follow the first, so any write that did not take effect holds
/// back those after it. A skill that is not known may have been meant as a write.
fn holds_back(envelope: &Envelope, skill: Option<&Skill>) -> Option<HeldBack> {
    let failure = envelope.error.as_ref()?;
    let is_waiting = matches!(failure.code, Code::InProgress | Code::ConfirmationRequired) || failure.may_have_run();
    match skill {
        _ if is_waiting => Some(HeldBack::Unsettled),
        // A later call that is not discarded too comes from the model that took over, which never made this one.
        _ if failure.code == Code::Skipped && failure.details.contains_key("stop_reason") => None,
        Some(read) if !read.is_possible_write() => {
            let is_turned_away = matches!(failure.code, Code::RateLimited | Code::Overloaded | Code::StoreUnavailable);
            (read.confirmation_required && is_turned_away).then_some(HeldBack::Unsettled)
        }
        // The write was made, and only its result was unusable.
        _ if failure.code == Code::InvalidOutput && failure.details.get("step").is_none() => None,
        _ if failure.retryable => Some(HeldBack::Unsettled),
        _ => Some(HeldBack::Failed),
    }
}
