//! The guards that a call passes before it may run, in their order.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, atomic::AtomicUsize},
};

use serde_json::{Map, Value};

use super::{
    Call, CallPath, Invocation, Keying, Origin,
    admitted::{Admitted, Basis, CallKeys},
    cache,
    claim::Holding,
    earlier::KeyState,
    forwarded::Forwarded,
    keys,
    parent::Trail,
    repeats,
    request::HeldBack,
};
use crate::{
    builtin,
    catalog::{Catalog, resolve},
    envelope::{Code, Failure},
    schema::Repair,
    skill::{self, Idempotency, Run, Skill},
    store::{DerivedKey, FOR_GOOD, Record, TurnKey},
    text,
    trust::{Caller, Mask, Role},
};

/// The arguments as an object, or why they are not one.
type Decoded = Result<Map<String, Value>, Failure>;

pub enum Admission {
    /// The normalized arguments.
    DryRun(Value),
    /// The record of the first call under this key, which may still be running.
    Repeat(Box<Record>),
    Run(Box<Admitted>),
}

/// What a call's name refers to.
pub struct Named<'a> {
    /// Without a prefix or a version.
    pub name: &'a str,
    version: Option<&'a str>,
    /// Known even when no revision serves.
    pub own_name: Option<&'a str>,
    pub skill: Option<&'a Arc<Skill>>,
}

impl CallPath {
    pub(super) async fn admit(&self, invocation: &mut Invocation, mut call: Call) -> Result<Admission, Failure> {
        let (origin, catalog) = (invocation.origin.clone(), invocation.catalog.clone());
        let caller = &origin.caller;
        call.unwrap_lazy(self.parts.config.limits.nesting, &mut invocation.record.repairs);
        let sent_name = std::mem::take(&mut call.skill);
        let named = self.look_up(&catalog, &sent_name, &mut invocation.record.repairs);

        // First, so that even a refusal's record is complete and masked.
        let arguments = self.describe(invocation, &mut call, &named);
        self.authorize(&origin, &mut call, &named)?;

        // Before the skill is resolved, so that a result outlives edits to its skill.
        let (mut keys, mut holding) = (self.sent_keys(&origin, &mut call, &named, &arguments), Holding::default());
        if let KeyState::Taken(earlier) = self.await_keys(invocation, &keys, &mut holding).await? {
            return self.repeat(invocation, earlier);
        }

        let skill = self.resolve(&catalog, caller, &named)?;
        let arguments = self.accept(invocation, &skill, arguments?)?;
        let owner = self.owner(invocation, &skill, &arguments)?;
        resolve::allow_steps(caller, &skill)?;
        if let Keying::Child { place } = &call.keying {
            keys.forwarded = self.admit_child(invocation, &skill, &owner, &arguments, place)?;
        }
        let secrets = match self.parts.grants.secrets(&owner, &caller.project) {
            Err(_) if call.dry_run && self.parts.config.evaluates => BTreeMap::new(),
            secrets => secrets?,
        };
        let secret_mask = Mask::new(secrets.values().cloned());
        invocation.mask_accepted_arguments(&secret_mask);
        if call.dry_run {
            invocation.is_dry_run = true;
            return Ok(Admission::DryRun(arguments));
        }

        keys.derived = self.derived_key(invocation, &call, &skill, &arguments, &keys)?;
        if let Some((derived, _)) = &keys.derived {
            keys.forwarded = Some(self.forward_derived(derived));
            if let KeyState::Taken(earlier) = self.await_keys(invocation, &keys, &mut holding).await? {
                return self.repeat(invocation, earlier);
            }
        } else if owner.idempotency == Idempotency::Required && keys.own.is_none() && !keys.is_waived {
            return Err(keys::required(&owner.name));
        }
        if let (Keying::Turn { held_back: Some(cause), .. }, true) = (&call.keying, skill.is_possible_write()) {
            return Err(skipped(*cause));
        }

        let cache_key = skill.cache.filter(|_| !call.skips_cache).map(|_| self.cache_key(&origin, &skill, &arguments));
        Ok(Admission::Run(Box::new(Admitted {
            skill,
            owner,
            arguments,
            secrets,
            secret_mask,
            keys,
            holding,
            cache_key,
            shared: None,
            children: OnceLock::new(),
            nested_calls: AtomicUsize::new(0),
            changed_nothing: false,
        })))
    }

    /// Fills in the record, settles `call.key` and `call.dry_run`, and decodes the arguments.
    fn describe(&self, invocation: &mut Invocation, call: &mut Call, named: &Named) -> Decoded {
        let (found, limits) = (named.skill.map(Arc::as_ref), &self.parts.config.limits);
        call.dry_run |= found
            .is_some_and(|skill| matches!(skill.run, Run::Draft) || call.spares_writes && skill.is_possible_write());
        invocation.name(named.own_name.unwrap_or(named.name), named.skill);
        invocation.result_chars = Some(found.and_then(|skill| skill.result_chars).unwrap_or(limits.result_chars));
        let mut arguments = invocation.take_arguments(named, call.arguments.take(), limits.nesting);
        if let (Keying::ByArguments { repeat_of }, Ok(arguments), Some(name)) =
            (&mut call.keying, &mut arguments, found.and_then(repeats::argument))
        {
            *repeat_of = repeats::take_id(arguments, name).or(repeat_of.take());
        }
        if named.name == builtin::SEARCH {
            invocation.learned.values.extend(self.parts.router.sensitive.of(&invocation.origin.asker()));
        }
        let argument_key = arguments.as_mut().ok().and_then(|arguments| arguments.shift_remove(keys::ARGUMENT));
        call.key = sent_key(&call.keying, call.key.take(), argument_key);
        invocation.record.idempotency_key = call.key.as_deref().map(|key| text::clip(key, keys::MAX_CHARS).into());
        arguments
    }

    fn authorize(&self, Origin { caller, parent, .. }: &Origin, call: &mut Call, named: &Named) -> Result<(), Failure> {
        caller.require(Role::Agent)?;
        self.allow(caller, named.own_name)?;
        match (parent, named.own_name) {
            (None, name) => self.rate_limits.check(caller, name)?,
            (Some(_), name) => name.map_or(Ok(()), |name| self.rate_limits.check_skill(caller, name))?,
        }
        call.refusal.take().map_or(Ok(()), Err)?;
        call.key.as_deref().map_or(Ok(()), keys::check)?;
        Ok(self.parts.store.check()?)
    }

    fn sent_keys(&self, origin: &Origin, call: &mut Call, named: &Named, arguments: &Decoded) -> CallKeys {
        let needs_none = matches!(call.keying, Keying::Optional | Keying::ByArguments { .. });
        let is_waived = origin.parent.as_ref().map_or(needs_none, |parent| parent.is_covered);
        let (caller, none) = (&origin.caller.name, CallKeys { is_waived, ..CallKeys::default() });
        match (call.key.take().filter(|_| !call.dry_run), &call.keying, arguments) {
            (Some(sent), Keying::Turn { position, fingerprint, .. }, _) => {
                let key = self.keys.sent(caller, &sent, fingerprint.clone());
                let own = self.keys.at_position(&key, *position);
                let forwarded = Some(self.forward_sent(origin, &own, || format!("{sent}#{position}")));
                let turn = Some(TurnKey { key, principal: self.keys.principal(origin) });
                CallKeys { own: Some(own), turn, forwarded, ..none }
            }
            (Some(sent), _, Ok(arguments)) => {
                let fingerprint =
                    self.keys.hmac(|mac| mac.text("call").text(&skill::tool_name(named.name)).object(arguments));
                let own = self.keys.sent(caller, &sent, fingerprint);
                CallKeys { forwarded: Some(self.forward_sent(origin, &own, || sent)), own: Some(own), ..none }
            }
            _ => none,
        }
    }

    /// A business key, or else the key of a possible write whose client need send none and has not.
    fn derived_key(
        &self,
        invocation: &mut Invocation,
        call: &Call,
        skill: &Skill,
        arguments: &Value,
        sent: &CallKeys,
    ) -> Result<Option<(DerivedKey, Basis)>, Failure> {
        let (origin, config) = (&invocation.origin, &self.parts.config);
        Ok(match (&skill.idempotency, &call.keying, repeats::argument(skill)) {
            (Idempotency::By(business), ..) => {
                let key = self.keys.business(&origin.caller.project, &skill.name, &business.names, arguments)?;
                invocation.record.idempotency_key.get_or_insert_with(|| key.id.clone());
                let usual = if skill.is_possible_write() { FOR_GOOD } else { config.retention.keys };
                let lifetime = business.lifetime.unwrap_or(usual);
                Some((DerivedKey { key, lifetime, replaces: None }, Basis::Business(business.names.clone())))
            }
            (_, Keying::ByArguments { repeat_of }, Some(repeat_argument)) if sent.own.is_none() => {
                let (key, lifetime) =
                    (self.keys.of_arguments(origin, &skill.name, arguments), config.calls.repeat_window);
                Some((DerivedKey { key, lifetime, replaces: repeat_of.clone() }, Basis::Arguments { repeat_argument }))
            }
            _ => None,
        })
    }

    /// Normalizes and validates.
    fn accept(&self, invocation: &mut Invocation, skill: &Skill, sent: Map<String, Value>) -> Result<Value, Failure> {
        let arguments =
            skill.parameters.accept(sent, self.parts.config.limits.nesting, &mut invocation.record.repairs)?;
        if skill.sensitive_names().next().is_some() {
            // Defaults and repairs can bring values that were not sent.
            invocation.conceal(skill.mask(&mut arguments.clone()));
        }
        if !invocation.record.repairs.is_empty() {
            invocation.record.normalized = arguments.clone();
            skill.mask(&mut invocation.record.normalized);
        }
        Ok(arguments)
    }

    fn owner(&self, invocation: &mut Invocation, skill: &Arc<Skill>, arguments: &Value) -> Result<Arc<Skill>, Failure> {
        let Some(owner) =
            self.parts.builtins.script_owner(skill, arguments, &invocation.catalog, &invocation.origin.caller)?
        else {
            return Ok(skill.clone());
        };
        invocation.stamp(&owner);
        self.rate_limits.check_skill(&invocation.origin.caller, &owner.name)?;
        Ok(owner)
    }

    /// Asks the parent, and returns the key that a possible write gets from it.
    fn admit_child(
        &self,
        invocation: &mut Invocation,
        skill: &Skill,
        owner: &Skill,
        arguments: &Value,
        place: &str,
    ) -> Result<Option<Forwarded>, Failure> {
        let parent = invocation.origin.parent.as_ref().expect("a child has a parent");
        let generation = |name: &String| (name.clone(), self.upstreams.generation(name));
        let skills = (!owner.revision.is_empty()).then(|| (owner.name.clone(), owner.revision.clone()));
        let upstreams = owner.depends_on.iter().map(generation).collect();
        parent.follow(&Trail { skills: skills.into_iter().collect(), upstreams, ..Trail::default() });
        parent.admit(skill, owner, arguments, &self.parts.config.limits)?;
        invocation.record.approval = parent.approval.clone().filter(|_| owner.confirmation_required);
        let forwarded = skill.is_possible_write().then(|| self.forward_to_child(&parent.key, place, &skill.name));
        invocation.record.idempotency_key = forwarded.as_ref().map(|key| key.as_str().into());
        Ok(forwarded)
    }

    fn cache_key(&self, origin: &Origin, skill: &Skill, arguments: &Value) -> cache::Key {
        let id = self.keys.hmac(|mac| {
            let mac = mac.text("cache").text(&skill.revision).text(&origin.caller.name).text(&origin.caller.project);
            let mac = mac.text(origin.on_behalf_of.as_deref().unwrap_or_default()).value(arguments);
            skill.depends_on.iter().fold(mac, |mac, name| mac.text(&self.upstreams.generation(name).to_string()))
        });
        cache::Key { id, level: origin.parent.as_ref().map_or(0, |parent| parent.level()) }
    }

    pub(super) fn look_up<'a>(&'a self, catalog: &'a Catalog, sent: &'a str, repairs: &mut Vec<Repair>) -> Named<'a> {
        let find = |name: &'a str, version| match self.parts.builtins.find(name) {
            Some(builtin) => Some(Named { name, version, own_name: Some(name), skill: Some(builtin) }),
            None => (catalog.find(name)).map(|entry| Named {
                name,
                version,
                own_name: Some(&entry.name),
                skill: entry.serving.as_ref(),
            }),
        };
        let (name, version) = sent.rsplit_once('@').map_or((sent, None), |(name, version)| (name, Some(version)));
        let unprefixed = name.strip_prefix("functions.");
        find(sent, None)
            .or_else(|| find(name, version))
            .or_else(|| {
                let named = find(unprefixed?, version)?;
                repairs.push(Repair { path: String::new(), rule: "name_prefix".into() });
                Some(named)
            })
            .unwrap_or(Named { name: unprefixed.unwrap_or(name), version, own_name: None, skill: None })
    }

    /// Built-ins are open to every agent, and check the skills that they are asked about.
    fn allow(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        skill.filter(|name| !self.parts.builtins.has(name)).map_or(Ok(()), |name| resolve::allow(caller, name))
    }

    fn resolve(&self, catalog: &Catalog, caller: &Caller, named: &Named) -> Result<Arc<Skill>, Failure> {
        let skill = match named.skill {
            Some(skill) => skill.clone(),
            None if named.own_name.is_none() && !self.parts.loader.is_ready() => {
                let message = "The gateway is still loading its skills. Try again in a moment.";
                return Err(Failure::new(Code::SkillUnavailable, message).retryable(true));
            }
            None => resolve::skill(catalog, caller, named.name)?,
        };
        match named.version {
            Some(wanted) if skill.version.as_deref() != Some(wanted) => {
                let live =
                    skill.version.as_deref().map_or("has no version".into(), |live| format!("is at version {live}"));
                let (name, wanted) = (&skill.name, text::clip(wanted, 64));
                let message = format!("`{name}` {live}, not {wanted}. Fetch its definition again, then call it.");
                Err(Failure::new(Code::UnknownSkill, message).with("live_version", skill.version.clone()))
            }
            _ => Ok(skill),
        }
    }

    /// A caller that has lost a skill has lost its stored results too.
    pub(super) fn repeat(&self, invocation: &Invocation, earlier: Box<Record>) -> Result<Admission, Failure> {
        let (catalog, caller) = (&invocation.catalog, &invocation.origin.caller);
        self.allow(caller, earlier.skill.as_deref())?;
        let live = earlier.skill.as_ref().and_then(|name| catalog.find(name)?.serving.as_ref());
        live.map_or(Ok(()), |skill| resolve::allow_steps(caller, skill))?;
        Ok(Admission::Repeat(earlier))
    }
}

fn skipped(cause: HeldBack) -> Failure {
    match cause {
        HeldBack::Unsettled => {
            let message = "Not run, because an earlier call of this turn is still unsettled. Settle that one first.";
            Failure::new(Code::Skipped, message)
        }
        HeldBack::Failed => {
            let message = "Not run, because an earlier write of this turn failed. Call it again if it is still wanted.";
            Failure::new(Code::Skipped, message).retryable(false)
        }
    }
}

fn sent_key(keying: &Keying, key: Option<String>, argument: Option<Value>) -> Option<String> {
    match (keying, key, argument) {
        (Keying::Child { .. }, ..) => None,
        (Keying::Turn { .. }, key, _) | (_, key @ Some(_), _) => key,
        (_, None, Some(Value::String(key))) if !key.is_empty() => Some(key),
        (_, None, Some(Value::Number(key))) => Some(key.to_string()),
        _ => None,
    }
}
