//! The second stage: every check that decides whether a call may run.
//!
//! `Guards::check_in_order` is the one list of them, and the place to add one. Every call passes it, whichever way it
//! came in. Approvals and budgets are only worked out here. The next stage spends them, in the transaction that claims
//! the call.

use std::sync::Arc;

use super::{
    answer::{Answer, EarlyAnswer},
    arguments,
    compose::{CacheDependencies, Parent},
    draft::Draft,
    duplicate::{Duplicates, KeyLocks},
    file_arguments,
    invocation::Invocation,
    keys::{self, CallKeys, DerivedKey, ForwardedKey, KeyBasis, KeyMode, Keys, SentKey},
    lookup::{Lookup, Target},
    order::Order,
    package_files,
    redaction::Redactor,
    request::HeldBack,
    resolve::{DecodedCall, Resolved},
    rule_check::{Conditions, RuleCheck},
    secrets::CallSecrets,
    sensitive::Sensitive,
    token_budgets::TokenBudgets,
    upstreams::Upstreams,
};
use crate::{
    builtin::Builtins,
    catalog::{Loader, access},
    config::Config,
    envelope::{Code, Failure},
    file_info::FileInfo,
    files::Files,
    json::{JsonText, JsonView},
    memory::{ARGUMENT_COPIES, NEGLIGIBLE_BYTES},
    rules::RuledCall,
    skill::{Idempotency, SensitivePath, Skill},
    store::{SUCCESS, Store},
    text,
    trust::Role,
};

pub struct Guards {
    pub config: Arc<Config>,
    pub store: Store,
    pub files: Files,
    pub loader: Arc<Loader>,
    pub builtins: Arc<Builtins>,
    pub rules: Arc<RuleCheck>,
    pub keys: Arc<Keys>,
    pub duplicates: Arc<Duplicates>,
    pub upstreams: Arc<Upstreams>,
    pub redactor: Arc<Redactor>,
}

pub struct Accepted {
    pub draft: Box<Draft>,
    pub call: Box<ValidCall>,
    pub key_locks: KeyLocks,
}

/// A call that has passed every guard, with all that its skill needs in order to run.
pub struct ValidCall {
    pub skill: Arc<Skill>,
    /// The skill whose guards, secrets and limits apply. That is `skill` itself, except for `skillgate_run_script`,
    /// where it is the skill that the script belongs to.
    pub owner: Arc<Skill>,
    /// The arguments, normalized and valid.
    pub arguments: JsonText,
    /// The same, with the sensitive ones masked by position.
    pub masked_arguments: JsonText,
    /// The same as `arguments`, with what stands for each file's content in place of its id. Keys, approvals and the
    /// cache know the call by this.
    pub identity: JsonText,
    /// The files that they name, each once.
    pub files: Vec<FileInfo>,
    pub secrets: CallSecrets,
    pub conditions: Conditions,
    pub keys: CallKeys,
    pub order: Order,
    pub skips_cache: bool,
}

impl Guards {
    pub async fn run(&self, invocation: &Invocation, resolved: Resolved) -> Result<Accepted, EarlyAnswer> {
        let Resolved { mut draft, call } = resolved;
        let mut key_locks = KeyLocks::default();
        let sent = call.key.as_ref().and(call.arguments.as_ref().ok()).cloned();
        let checked = match self.check_in_order(invocation, &mut draft, call, &mut key_locks).await {
            Err(answer) => {
                let answer = self.duplicates.prefer_replay(invocation, &mut key_locks, answer).await;
                Err(Box::pin(self.withhold_if_denied(invocation, &mut draft, sent, answer)).await)
            }
            accepted => accepted,
        };
        // Whether it runs or not, the call has shown which values are sensitive, and other records may hold them.
        if !draft.declared.is_empty() {
            Box::pin(self.redactor.mask_earlier_records(&invocation.origin, &draft.declared)).await;
        }
        match checked {
            Ok(call) => Ok(Accepted { draft, call, key_locks }),
            Err(answer) => Err(EarlyAnswer { draft, answer }),
        }
    }

    /// Each line with a `?` is a guard, and the first that fails answers the call.
    async fn check_in_order(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        call: DecodedCall,
        key_locks: &mut KeyLocks,
    ) -> Result<Box<ValidCall>, Answer> {
        let caller = &invocation.origin.caller;

        // 1. May this caller ask at all? These cost little, so they come before any query or validation.
        caller.require(Role::Agent)?;
        self.builtins.check_allow_list(caller, call.lookup.own_name())?;
        self.check_rate_limits(invocation, call.lookup.own_name())?;
        call.refusal.clone().map_or(Ok(()), Err)?;
        call.key.as_deref().map_or(Ok(()), keys::check_length)?;
        self.store.check().map_err(Failure::from)?;

        // 2. Is it a retry? This comes before the skill's own checks, so that a result outlives edits to its skill.
        let sent = self.sent_key(invocation, &call);
        if let Some(key) = &sent {
            self.duplicates.check_or_defer(invocation, call.lookup.skill(), key, key_locks).await?;
        }

        // 3. May this skill run with these arguments? A dry run passes these too. A new guard usually belongs here.
        let skill = self.require_serving(invocation, &call.lookup)?;
        check_version(&skill, call.lookup.version.as_deref())?;
        let (arguments, masked_arguments, files) =
            self.validate_arguments(invocation, draft, &skill, call.arguments?, call.is_as_recorded).await?;
        let owner = self.check_script_owner(invocation, draft, &skill, arguments.view())?;
        access::allow_steps(caller, &skill)?;
        invocation.parent().inspect(|parent| self.add_to_cache_dependencies(parent, &owner));
        let ruled = RuledCall { skill: &skill, owner: &owner, arguments: &arguments };
        let conditions = self.rules.run(invocation, draft, ruled).await?;
        let resolve_skill = |name: &str| access::skill(&invocation.catalog, caller, name);
        if let Some(file) = self.builtins.package_file(&skill, arguments.view(), resolve_skill) {
            Box::pin(package_files::check(&self.rules, invocation, draft, &skill, &arguments, &file)).await?;
        }
        let inherited = self.check_child(invocation, draft, &call.key_mode, ruled, conditions.needs_approval)?;
        check_arguments_are_visible(invocation, &skill, &arguments, &conditions)?;
        // `skillgate eval` validates calls on machines that lack the secrets, so its dry runs go without them.
        let may_lack_secrets = call.is_dry_run && self.config.is_evaluation;
        let secrets = CallSecrets::require(invocation, &skill, &owner, may_lack_secrets)?;
        draft.mask_accepted_arguments(&secrets.mask());
        if call.is_dry_run {
            let shortfall = Box::pin(self.store.find_shortfall(&invocation.id, &conditions.spends)).await;
            shortfall.map_err(Failure::from)?.map_or(Ok(()), |shortfall| Err(Failure::from(shortfall)))?;
            if let Some(budgets) = TokenBudgets::at_start(invocation, &owner) {
                Box::pin(budgets.require_any_left(&self.store)).await?;
            }
            return Err(Answer::DryRun { normalized: arguments, needs_approval: conditions.needs_approval });
        }

        // 4. Could running it repeat a write, or put two writes out of order?
        let identity = file_arguments::by_content(&skill.parameters, &arguments);
        let derived = self.derived_key(invocation, draft, &call.key_mode, &skill, identity.view(), sent.is_some())?;
        if derived.is_some() {
            Box::pin(self.duplicates.check(invocation, sent.as_ref(), derived.as_ref(), key_locks)).await?;
        }
        let is_waived = invocation.parent().map_or(call.key_mode.needs_no_key(), |parent| parent.covers_children);
        let keys = CallKeys { sent, derived, inherited, is_waived };
        require_key(&owner, &keys)?;
        check_turn_order(&skill, call.held_back)?;

        let (order, skips_cache) = (Order::of(&skill, &owner, identity.view(), &self.keys), call.skips_cache);
        Ok(Box::new(ValidCall {
            skill,
            owner,
            arguments,
            masked_arguments,
            identity,
            files,
            secrets,
            conditions,
            keys,
            order,
            skips_cache,
        }))
    }

    /// A retry is answered before the policies get to see it, but one that denies the call by now holds for its stored
    /// result too. Any other outcome is replayed, since it has no result and may be a doubt that the caller must know
    /// of.
    async fn withhold_if_denied(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        sent: Option<JsonText>,
        answer: Answer,
    ) -> Answer {
        let (Answer::Replay(earlier), Some(skill), Some(sent)) = (&answer, draft.skill.clone(), sent) else {
            return answer;
        };
        if earlier.status != SUCCESS || invocation.settings().rules.policies.is_empty() {
            return answer;
        }
        let normalized =
            arguments::normalized(&skill, &sent, &invocation.memory, &self.config.limits, &mut Vec::new()).await;
        // The skill's schema may have changed since the first call.
        let arguments = &normalized.unwrap_or(sent);
        let resolve_skill = |name: &str| access::skill(&invocation.catalog, &invocation.origin.caller, name);
        let file = self.builtins.package_file(&skill, arguments.view(), resolve_skill);
        let owner = file.as_ref().map_or(&skill, |file| &file.package);
        match self.rules.find_denial(invocation, RuledCall { skill: &skill, owner, arguments }).await {
            Ok(None) => answer,
            Ok(Some(denial)) => {
                draft.record.policies = vec![denial.policy.rule.name.clone()];
                let outcome = "The same call has already run and succeeded, but its result is withheld.";
                denial.refusal(&owner.name, outcome).with("has_run", true).into()
            }
            Err(failure) => failure.into(),
        }
    }

    /// A child counts only against its skill's limits, because its root has counted against the caller's.
    fn check_rate_limits(&self, invocation: &Invocation, skill: Option<&str>) -> Result<(), Failure> {
        let (caller, limits) = (&invocation.origin.caller, &invocation.settings().rate_limits);
        if invocation.is_root() {
            return limits.check(caller, skill);
        }
        skill.map_or(Ok(()), |skill| limits.check_skill(caller, skill))
    }

    /// A dry run neither uses up its key nor replays what is stored under it.
    fn sent_key(&self, invocation: &Invocation, call: &DecodedCall) -> Option<SentKey> {
        let (key, principal) = (call.key.as_deref().filter(|_| !call.is_dry_run)?, invocation.origin.principal());
        match &call.key_mode {
            KeyMode::Turn { position, fingerprint } => {
                Some(self.keys.sent_in_turn(principal, key, fingerprint, *position))
            }
            _ => Some(self.keys.sent_alone(principal, key, &call.lookup.name, call.arguments.as_ref().ok()?.view())),
        }
    }

    fn require_serving(&self, invocation: &Invocation, lookup: &Lookup) -> Result<Arc<Skill>, Failure> {
        match &lookup.target {
            Target::Serving(skill) => Ok(skill.clone()),
            Target::Unknown if !self.loader.is_ready() => {
                let message = "The gateway is still loading its skills. Try again in a moment.";
                Err(Failure::new(Code::SkillUnavailable, message).retryable(true))
            }
            // The catalog words the error, with the cause or with similar names.
            _ => access::skill(&invocation.catalog, &invocation.origin.caller, &lookup.name),
        }
    }

    /// Returns the normalized arguments, the same with the sensitive ones masked, and the files that they name.
    async fn validate_arguments(
        &self,
        Invocation { memory, origin, .. }: &Invocation,
        draft: &mut Draft,
        skill: &Skill,
        sent: JsonText,
        is_as_recorded: bool,
    ) -> Result<(JsonText, JsonText, Vec<FileInfo>), Failure> {
        let limits = &self.config.limits;
        let mut normalized = arguments::normalized(skill, &sent, memory, limits, &mut draft.record.repairs).await?;
        let mut files = Vec::new();
        if skill.parameters.has_files() {
            files = Box::pin(file_arguments::resolve(&self.files, origin, &skill.parameters, &mut normalized)).await?;
        }
        let added_bytes = normalized.size().saturating_sub(sent.size()) * ARGUMENT_COPIES;
        if added_bytes >= NEGLIGIBLE_BYTES {
            draft.held.absorb(Box::pin(memory.hold(added_bytes)).await?);
        }
        let (mut masked, mut sensitive) = (normalized.clone(), Sensitive::default());
        if is_as_recorded && normalized.shares_bytes_with(&sent) {
            masked = draft.record.arguments.clone();
        } else if skill.has_sensitive_arguments() {
            let found;
            (masked, found) = Box::pin(arguments::masked(&normalized, memory, limits, |it| skill.mask(it))).await?;
            sensitive = Sensitive::new(found).without(&draft.declared);
            Box::pin(sensitive.hold(memory, &mut draft.held, normalized.size())).await?;
        }
        origin.caller.credentials.mask_json(&mut masked);
        draft.add_normalized_arguments(&masked, &sensitive);
        Ok((normalized, masked, files))
    }

    /// A script runs under the allow list and the rate limits of the skill that it belongs to. Returns that skill, or
    /// `skill` itself for any call that is not a script's.
    fn check_script_owner(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        skill: &Arc<Skill>,
        arguments: JsonView,
    ) -> Result<Arc<Skill>, Failure> {
        let caller = &invocation.origin.caller;
        let resolve_skill = |name: &str| access::skill(&invocation.catalog, caller, name);
        let Some(owner) = self.builtins.script_owner(skill, arguments, resolve_skill)? else {
            return Ok(skill.clone());
        };
        draft.set_revision(&owner);
        invocation.settings().rate_limits.check_skill(caller, &owner.name)?;
        Ok(owner)
    }

    /// Asks a child's parent whether it may make this call. Returns the key that a possible write inherits from it.
    fn check_child(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        key_mode: &KeyMode,
        call @ RuledCall { skill, .. }: RuledCall,
        needs_approval: bool,
    ) -> Result<Option<ForwardedKey>, Failure> {
        let (Some(parent), KeyMode::Child { position }) = (invocation.parent(), key_mode) else { return Ok(None) };
        parent.check_child(call, needs_approval, &self.config.limits)?;
        draft.record.approval = parent.approval.clone().filter(|_| needs_approval);
        let inherited =
            skill.is_possible_write().then(|| self.keys.forward_to_child(&parent.key, position, &skill.name));
        draft.record.idempotency_key = inherited.as_ref().map(|key| key.as_str().into());
        Ok(inherited)
    }

    /// The parent's result now depends on this skill, even if the child is refused.
    fn add_to_cache_dependencies(&self, parent: &Parent, owner: &Skill) {
        let generation = |name: &String| (name.clone(), self.upstreams.generation(name));
        parent.add_dependencies(&CacheDependencies {
            skills: (!owner.is_builtin()).then(|| (owner.name.clone(), owner.revision.clone())).into_iter().collect(),
            upstreams: owner.depends_on.iter().map(generation).collect(),
            ..CacheDependencies::default()
        });
    }

    /// The key that comes from the arguments, if the call has one. It fails when a business key's arguments are
    /// missing.
    fn derived_key(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        key_mode: &KeyMode,
        skill: &Skill,
        arguments: JsonView,
        has_sent_key: bool,
    ) -> Result<Option<DerivedKey>, Failure> {
        let (principal, conversation) = (invocation.origin.principal(), invocation.origin.conversation_id.as_deref());
        let key = match (&skill.idempotency, key_mode) {
            (Idempotency::By(business), _) => {
                Some(self.keys.business(principal.project, skill, business, arguments)?)
            }
            (_, KeyMode::RepeatsRefused { repeat_of }) if !has_sent_key => {
                self.keys.of_all_arguments(principal, conversation, skill, arguments, repeat_of.clone())
            }
            _ => None,
        };
        if let Some(DerivedKey { stored, basis: KeyBasis::Business(_), .. }) = &key {
            draft.record.idempotency_key.get_or_insert_with(|| stored.key.id.clone());
        }
        Ok(key)
    }
}

fn check_version(skill: &Skill, wanted: Option<&str>) -> Result<(), Failure> {
    let Some(wanted) = wanted.filter(|wanted| skill.version.as_deref() != Some(wanted)) else { return Ok(()) };
    let live = skill.version.as_deref().map_or("has no version".into(), |live| format!("is at version {live}"));
    let (name, wanted) = (&skill.name, text::clip(wanted, 64));
    let message = format!("`{name}` {live}, not {wanted}. Fetch its definition again, then call it.");
    Err(Failure::new(Code::UnknownSkill, message).with("live_version", skill.version.clone()))
}

/// An approver, and the record of a possible write, must show what runs.
fn check_arguments_are_visible(
    invocation: &Invocation,
    skill: &Skill,
    arguments: &JsonText,
    &Conditions { needs_approval, .. }: &Conditions,
) -> Result<(), Failure> {
    // Code that was granted the credential may hand it to a nested call.
    let matters = invocation.parent().is_none_or(|parent| parent.skill.pipeline().is_some())
        && (needs_approval || skill.is_possible_write());
    // The user's credential is masked wherever it stands, and the caller chooses its value.
    if invocation.origin.caller.credentials.mask().is_some_and(|mask| matters && mask.json(&mut arguments.clone())) {
        let message = "The arguments contain the user's credential, which their record must not hold. Leave it out.";
        return Err(Failure::new(Code::InvalidArguments, message));
    }
    // With a manifest that asks, such a pipeline does not load. A policy is not known then.
    if needs_approval && skill.links.sensitive_arguments.iter().any(SensitivePath::masks_whole_root) {
        let message = format!(
            "`{}` needs an approval, but any of its arguments could reach a sensitive one, so the approver would see \
             none of them. Its author must name the argument in the step's template.",
            skill.name
        );
        return Err(Failure::new(Code::SkillUnavailable, message));
    }
    Ok(())
}

fn require_key(owner: &Skill, keys: &CallKeys) -> Result<(), Failure> {
    if owner.idempotency == Idempotency::Required && !keys.is_keyed() && !keys.is_waived {
        return Err(keys::errors::required(&owner.name));
    }
    Ok(())
}

/// A possible write does not start while an earlier call of its turn has failed or is unsettled.
fn check_turn_order(skill: &Skill, held_back: Option<HeldBack>) -> Result<(), Failure> {
    match held_back.filter(|_| skill.is_possible_write()) {
        None => Ok(()),
        Some(HeldBack::Unsettled) => {
            let message = "Not run, because an earlier call of this turn is still unsettled. Settle that one first.";
            Err(Failure::new(Code::Skipped, message))
        }
        Some(HeldBack::Failed) => {
            let message = "Not run, because an earlier write of this turn failed. Call it again if it is still wanted.";
            Err(Failure::new(Code::Skipped, message).retryable(false))
        }
    }
}
