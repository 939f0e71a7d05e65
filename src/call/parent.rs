//! A call that has children: the steps of a pipeline, or what a skill starts with `context.call`.
//!
//! Children take the one call path, as the root's caller and on its catalog. Their parent sets what they may be, and
//! learns what they have written.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Call, CallPath, Invocation, Keying, Origin, admitted::Admitted, forwarded::Forwarded, sensitive::Sensitive,
};
use crate::{
    config::Limits,
    effect::Effect,
    envelope::{Code, Envelope, Failure},
    executor::Outcome,
    skill::Skill,
    store::{Decision, SUCCESS},
    text::MASK,
    trust::Mask,
};

pub struct Parent {
    pub id: String,
    skill: Arc<Skill>,
    above: Option<Arc<Parent>>,
    /// The slots that it and its ancestors hold, and that another call could wait for.
    pub slots: Vec<Arc<str>>,
    /// A pipeline's approval covers its steps.
    pub approval: Option<Decision>,
    /// What its children's keys are made from.
    pub key: Forwarded,
    /// Whether a retry of the root is safe, or its client cannot send keys.
    pub is_covered: bool,
    /// Values that its children's records must not hold either.
    pub sensitive: Sensitive,
    pub has_running_record: bool,
    below: Mutex<Below>,
}

/// What has happened below a parent, at any depth.
#[derive(Default)]
pub struct Below {
    pub trail: Trail,
    /// A read has failed every one of its attempts.
    pub has_given_up: bool,
    /// A write has raised or exited.
    pub has_broken_off: bool,
    /// Kept by the root: the calls that have ended.
    pub descendants: Vec<Descendant>,
    /// The parent's own arguments, without the sensitive values that are known so far.
    arguments: Value,
    /// A child was answered with a stored result in which `***` stands for a sensitive value.
    has_masked_result: bool,
    writes: Vec<Write>,
    calls: usize,
    has_ended: bool,
}

pub struct Descendant {
    pub id: String,
    /// Its skill marks the sensitive ones among its arguments, so the others need not be searched.
    pub marks_arguments: bool,
}

/// What went into a result besides its own skill and arguments.
#[derive(Default, Clone)]
pub struct Trail {
    /// Revisions, by skill.
    pub skills: BTreeMap<String, String>,
    /// Generations, by upstream, from before it was first read.
    pub upstreams: BTreeMap<String, u64>,
    pub sensitive: Sensitive,
}

/// A possible write that has run.
#[derive(Clone, Serialize)]
struct Write {
    skill: String,
    invocation_id: String,
    status: &'static str,
    #[serde(skip)]
    in_doubt: bool,
    /// It succeeded, or only its result was unusable.
    #[serde(skip)]
    is_made: bool,
}

impl CallPath {
    /// Starts a child. `place` tells it from its parent's other children; without one, it is the next nested call.
    pub(super) fn child(
        self: &Arc<Self>,
        (invocation, admitted): (&Invocation, &Admitted),
        call: Call,
        place: Option<String>,
        deadline: Instant,
    ) -> impl Future<Output = Envelope> + use<> {
        let origin = admitted.children.get_or_init(|| {
            let above = invocation.origin.parent.clone();
            let mut sensitive = invocation.all_sensitive();
            sensitive.values.extend(admitted.secrets.values().cloned());
            let parent = Parent {
                id: invocation.record.id.clone(),
                skill: admitted.skill.clone(),
                slots: admitted.holding.contested.clone(),
                approval: invocation.record.approval.clone().filter(|_| admitted.skill.pipeline().is_some()),
                key: admitted.keys.forwarded.clone().unwrap_or_else(|| Forwarded::Opaque(invocation.record.id.clone())),
                sensitive,
                is_covered: admitted.keys.is_keyed() || admitted.keys.is_waived,
                below: Mutex::new(Below { arguments: invocation.record.arguments.clone(), ..Below::default() }),
                has_running_record: admitted.holding.lease.is_some(),
                above,
            };
            let trace = invocation.span.as_ref().map(|span| span.trace.clone());
            Arc::new(Origin { trace, parent: Some(Arc::new(parent)), ..Origin::clone(&invocation.origin) })
        });
        let place = place.unwrap_or_else(|| admitted.next_nested().to_string());
        let timeout = Some(deadline.saturating_duration_since(Instant::now()));
        let root = origin.parent.iter().flat_map(|parent| parent.line()).last().expect("a child has a parent");
        let (mut below, most) = (root.below(), self.parts.config.limits.child_calls);
        below.calls += 1;
        let too_many =
            || Failure::new(Code::TooLarge, format!("One call may have {most} calls below it (`limits.child_calls`)."));
        let refusal = (below.calls > most).then(too_many);
        drop(below);
        self.spawn(
            origin,
            Call { keying: Keying::Child { place }, timeout, refusal, ..call },
            invocation.catalog.clone(),
        )
    }
}

impl Parent {
    /// It, and those above it.
    pub fn line(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |parent| parent.above.as_deref())
    }

    pub fn below(&self) -> MutexGuard<'_, Below> {
        self.below.lock().unwrap()
    }

    /// How many workers wait for its children.
    pub fn level(&self) -> usize {
        self.line().filter(|parent| parent.skill.pipeline().is_none()).count()
    }

    pub fn has_ended(&self) -> bool {
        self.line().any(|parent| parent.below().has_ended)
    }

    /// Whether it may have this child. `owner` is the skill whose guards apply.
    pub fn admit(&self, child: &Skill, owner: &Skill, arguments: &Value, limits: &Limits) -> Result<(), Failure> {
        let has_doubt = self.line().any(|parent| parent.below().writes.iter().any(|write| write.in_doubt));
        let (name, own) = (&owner.name, &self.skill.name);
        let (code, problem) = if self.line().any(|parent| parent.skill.name == child.name) {
            (Code::Forbidden, format!("`{name}` is already running above this call, and may not call itself"))
        } else if self.line().count() >= limits.call_depth {
            (Code::TooLarge, format!("Calls may nest {} deep (`limits.call_depth`)", limits.call_depth))
        } else if child.is_possible_write() && has_doubt {
            (Code::Skipped, format!("`{name}` was not run, because an earlier write of this call is in doubt"))
        } else if child.is_possible_write() && !self.skill.is_possible_write() {
            (Code::Forbidden, format!("`{own}` is a read, so it may call only reads, and `{name}` is not one"))
        } else if owner.confirmation_required && self.approval.is_none() {
            (Code::Forbidden, format!("`{name}` needs an approval, so only a caller or a pipeline may call it"))
        } else if self.line().any(|parent| parent.below().has_masked_result) && arguments.to_string().contains(MASK) {
            let cause = "an earlier call was replayed, and the sensitive value that it returned was never stored";
            (Code::SkillError, format!("`{name}` was not run, because it would get `{MASK}`: {cause}"))
        } else {
            return Ok(());
        };
        Err(Failure::new(code, problem + "."))
    }

    pub fn follow(&self, trail: &Trail) {
        for mut below in self.line().map(Self::below) {
            below.trail.skills.extend(trail.skills.clone());
            below.trail.sensitive.add(&trail.sensitive);
            for (name, generation) in &trail.upstreams {
                let known = below.trail.upstreams.entry(name.clone()).or_insert(*generation);
                *known = (*known).min(*generation);
            }
        }
    }

    pub fn add_descendant(&self, descendant: Descendant) {
        self.line().last().expect("it is in its own line").below().descendants.push(descendant);
    }

    pub fn note_masked_result(&self) {
        self.line().for_each(|parent| parent.below().has_masked_result = true);
    }

    /// Notes which of its arguments hold one of a child's sensitive values only by chance.
    pub fn note_shown(&self, declared: &mut Sensitive) {
        let below = self.below();
        declared.note_shown_by(&below.trail.sensitive);
        declared.note_shown_by_parent(&below.arguments);
    }

    /// True if its arguments had something to mask.
    pub fn mask_arguments(&self, mask: &Mask) -> bool {
        let arguments = &mut self.below().arguments;
        let before = arguments.clone();
        mask.value(arguments);
        *arguments != before
    }

    /// Learns how a child has ended.
    pub fn note(&self, child: &Invocation, skill: &Skill, outcome: &Outcome) {
        let has_written = skill.is_possible_write() && skill.pipeline().is_none() && child.record.executed;
        let write = has_written.then(|| Write {
            skill: skill.name.clone(),
            invocation_id: child.record.id.clone(),
            status: outcome.failure().map_or(SUCCESS, |failure| failure.code.as_str()),
            in_doubt: outcome.effect == Effect::Unknown,
            is_made: outcome.effect == Effect::TookEffect,
        });
        for mut below in self.line().map(Self::below) {
            below.writes.extend(write.clone());
            below.has_broken_off |= has_written && outcome.failure().is_some_and(|failure| failure.was_raised);
            below.has_given_up |= child.record.attempts > 1 && outcome.failure().is_some();
        }
    }

    /// Lets no more children start, and has a failure own up to their writes. True if none has run.
    pub fn end(&self, outcome: &mut Outcome) -> bool {
        let mut below = self.below();
        below.has_ended = true;
        let doubted = below.writes.iter().find(|write| write.in_doubt);
        // Code may ignore a failed call, and its caller must still learn of the doubt.
        let ignored = doubted
            .map(|write| Failure::new(Code::OutcomeUnknown, format!("Its call of `{}` was interrupted.", write.skill)));
        let Some(mut failure) = outcome.failure().cloned().or(ignored).filter(|_| !below.writes.is_empty()) else {
            return below.writes.is_empty();
        };
        let in_doubt = outcome.effect == Effect::Unknown || failure.may_have_run() || doubted.is_some();
        let mut made: Vec<_> = below.writes.iter().filter(|write| write.is_made).map(|it| &*it.skill).collect();
        let count = made.len();
        made.dedup();
        if count > 0 {
            let advised = [" Correct it and call again.", " Correct them and call again."];
            failure.message = advised.iter().fold(failure.message, |message, advice| message.replace(advice, ""));
            failure.message += &format!(
                " Already done, and not undone: {}, by `{}`. Do not call `{}` again, which would repeat that. Tell the \
                 user what was done and what was not.",
                crate::result::count(count, "write"),
                made.join("`, `"),
                self.skill.name,
            );
            failure.details.shift_remove("retry_after_ms");
            failure.retryable = false;
        }
        // Any other code would say that nothing has run.
        failure.code = match failure.code {
            Code::Timeout | Code::SkillCrashed if in_doubt => failure.code,
            _ if in_doubt => Code::OutcomeUnknown,
            Code::InvalidOutput => failure.code,
            _ => Code::SkillError,
        };
        failure = failure.with("writes", json!(below.writes));
        (outcome.result, outcome.effect) = match in_doubt {
            true => (Err(failure.with("invocation_id", Value::from(&*self.id))), Effect::Unknown),
            false if count > 0 || failure.code == Code::InvalidOutput => (Err(failure), Effect::TookEffect),
            false => (Err(failure), Effect::NoEffect),
        };
        false
    }
}
