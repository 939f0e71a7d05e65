//! The guard that applies a manifest's condition for approval, and the operator's policies and budgets, to one call.

use std::sync::Arc;

use super::{compose::CacheDependencies, draft::Draft, invocation::Invocation, request::Origin};
use crate::{
    catalog::{Catalog, access::certain_steps},
    config::{Config, PolicyAction},
    envelope::Failure,
    json::JsonText,
    rules::{Asking, Budget, Facts, Policy, PolicyMatch, RuledCall},
    skill::Skill,
    store::budgets::Spend,
    task::compute,
    template::{self, RuleExpression, rule},
};

pub struct RuleCheck {
    pub config: Arc<Config>,
}

/// What the rules ask of a call that they do not refuse. The claim stage sees to both.
#[derive(Default)]
pub struct Conditions {
    pub needs_approval: bool,
    pub spends: Vec<Spend>,
}

impl RuleCheck {
    /// Names the policies that match in the record, and refuses the call if one of them denies it.
    pub async fn run(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        call: RuledCall<'_>,
    ) -> Result<Conditions, Failure> {
        let (origin, owner) = (&*invocation.origin, call.owner);
        let policies = Vec::from_iter(
            origin.settings.rules.policies.iter().filter(|it| call.is_covered_by(&it.rule, origin.principal())),
        );
        let budgets = Vec::from_iter(
            origin
                .settings
                .rules
                .budgets
                .iter()
                .filter(|it| !it.counts_tokens() && call.is_covered_by(&it.rule, origin.principal())),
        );
        let mut conditions = Conditions::default();
        if !policies.is_empty() || !budgets.is_empty() || owner.confirmation_when.is_some() {
            conditions = Box::pin(self.evaluate(invocation, draft, call, &policies, &budgets)).await?;
        }
        conditions.needs_approval |= owner.confirmation_required;
        for step in certain_steps(owner, &invocation.catalog) {
            if let Some(denial) = self.denial_whatever_the_arguments(step, origin) {
                Self::depend_on_conversation(invocation, denial.policy.rule.expression.iter());
                draft.record.policies.push(denial.policy.rule.name.clone());
                let outcome = format!("It is a step of `{}`, so nothing has run.", owner.name);
                return Err(denial.refusal(&step.name, &outcome).with("policies", &*draft.record.policies));
            }
        }
        // A pipeline cannot stop halfway to ask, and its steps' arguments are not known yet.
        for step in steps_of(owner, &invocation.catalog) {
            let (asks, policies) = self.may_ask(step, origin);
            conditions.needs_approval |= asks;
            for Policy { rule, .. } in policies {
                draft.record.policies.extend((!draft.record.policies.contains(&rule.name)).then(|| rule.name.clone()));
            }
        }
        Ok(conditions)
    }

    async fn evaluate(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        call: RuledCall<'_>,
        policies: &[&Policy],
        budgets: &[&Budget],
    ) -> Result<Conditions, Failure> {
        let (origin, own_condition) = (&*invocation.origin, call.owner.confirmation_when.as_deref());
        Self::depend_on_conversation(
            invocation,
            policies.iter().filter_map(|it| it.rule.expression.as_ref()).chain(own_condition),
        );
        let judge = |facts: &Facts| {
            let matches = Vec::from_iter(policies.iter().filter_map(|policy| policy.check(facts)));
            draft.record.policies = matches.iter().map(|it| it.policy.rule.name.clone()).collect();
            if let Some(denial) = matches.iter().find(|it| it.denies()) {
                return Err(denial
                    .refusal(&call.owner.name, "It has not run.")
                    .with("policies", &*draft.record.policies));
            }
            let spends = budgets.iter().map(|budget| budget.spend(facts, origin.principal()));
            let mut spends = spends.collect::<Result<Vec<_>, _>>()?;
            spends.retain(|spend| !spend.amount.is_zero());
            let needs_approval = !matches.is_empty() || own_condition.is_some_and(|it| facts.holds(it) != Ok(false));
            Ok(Conditions { needs_approval, spends })
        };
        self.with_facts(invocation, call, judge).await?
    }

    /// The key of a cached parent has everything else that a condition can read.
    fn depend_on_conversation<'a>(invocation: &Invocation, mut conditions: impl Iterator<Item = &'a RuleExpression>) {
        let reads_it = |condition: &RuleExpression| condition.reads(&[rule::CONTEXT, "conversation_id"]);
        if let Some(parent) = invocation.parent().filter(|_| conditions.any(reads_it)) {
            parent.add_dependencies(&CacheDependencies::on_conversation(invocation.origin.conversation_id.clone()));
        }
    }

    fn denial_whatever_the_arguments<'a>(&self, skill: &Skill, origin: &'a Origin) -> Option<PolicyMatch<'a>> {
        let reads_arguments =
            |policy: &&Policy| policy.rule.expression.as_ref().is_some_and(|it| it.reads(&[rule::PARAMS]));
        let mut policies =
            self.may_match(PolicyAction::Deny, skill, origin).into_iter().filter(|it| !reads_arguments(it));
        policies.find_map(|policy| policy.check(&self.facts_without_arguments(skill, origin)))
    }

    /// The first policy that denies a call for which nothing else is asked, because it runs no skill.
    pub async fn find_denial<'a>(
        &self,
        invocation: &'a Invocation,
        call: RuledCall<'_>,
    ) -> Result<Option<PolicyMatch<'a>>, Failure> {
        let denies = |policy: &&Policy| {
            policy.then == PolicyAction::Deny && call.is_covered_by(&policy.rule, invocation.origin.principal())
        };
        let policies = Vec::from_iter(invocation.settings().rules.policies.iter().filter(denies));
        if policies.is_empty() {
            return Ok(None);
        }
        self.with_facts(invocation, call, |facts| policies.iter().find_map(|policy| policy.check(facts))).await
    }

    /// Whether some call of the skill, or of one of its steps, needs an approval when it comes from this origin.
    pub fn may_need_approval(&self, skill: &Skill, catalog: &Catalog, origin: &Origin) -> bool {
        steps_of(skill, catalog).chain([skill]).any(|skill| self.may_ask(skill, origin).0)
    }

    /// Whether some call of the skill is denied or needs an approval when it comes from this origin.
    pub fn may_stop(&self, skill: &Skill, origin: &Origin) -> bool {
        self.may_ask(skill, origin).0 || !self.may_match(PolicyAction::Deny, skill, origin).is_empty()
    }

    /// Whether the skill itself needs an approval for some arguments, with the policies that would ask for it.
    fn may_ask<'a>(&self, skill: &Skill, origin: &'a Origin) -> (bool, Vec<&'a Policy>) {
        let policies = self.may_match(PolicyAction::RequireApproval, skill, origin);
        let may_hold = |condition: &RuleExpression| self.facts_without_arguments(skill, origin).may_hold(condition);
        let asks = skill.confirmation_required || skill.confirmation_when.as_deref().is_some_and(may_hold);
        (asks || !policies.is_empty(), policies)
    }

    fn may_match<'a>(&self, action: PolicyAction, skill: &Skill, origin: &'a Origin) -> Vec<&'a Policy> {
        let covering = origin
            .settings
            .rules
            .policies
            .iter()
            .filter(|it| it.then == action && it.rule.covers(skill, origin.principal()));
        covering.filter(|policy| policy.may_match(&self.facts_without_arguments(skill, origin))).collect()
    }

    async fn with_facts<T>(
        &self,
        invocation: &Invocation,
        call: RuledCall<'_>,
        work: impl FnOnce(&Facts) -> T,
    ) -> Result<T, Failure> {
        let size = call.arguments.size();
        let _memory = invocation.memory.reserve(template::working_bytes(size)).await?;
        Ok(compute(template::work_for(size), || work(&self.facts(call, &invocation.origin))).await)
    }

    fn facts<'a>(&self, RuledCall { skill, owner, arguments }: RuledCall<'a>, origin: &Origin) -> Facts<'a> {
        let (claims, conversation_id) = (&origin.caller.claims, origin.conversation_id.as_deref());
        let asking = Asking { principal: origin.principal(), claims, conversation_id };
        let settings = origin.settings.grants.settings(owner, &origin.caller.project);
        Facts::new(skill, arguments.clone(), asking, &settings, &self.config.limits)
    }

    fn facts_without_arguments<'a>(&self, skill: &'a Skill, origin: &Origin) -> Facts<'a> {
        static NO_ARGUMENTS: JsonText = JsonText::NULL;
        self.facts(RuledCall { skill, owner: skill, arguments: &NO_ARGUMENTS }, origin)
    }
}

/// The skills that a pipeline calls, at any depth.
fn steps_of<'a>(skill: &'a Skill, catalog: &'a Catalog) -> impl Iterator<Item = &'a Skill> {
    skill.links.revisions.keys().filter_map(|name| catalog.find(name)?.serving.as_deref())
}
