//! A policy: a condition on calls, and what is done with those that meet it.

use serde_json::json;

use super::{Facts, Rule, compile};
use crate::{
    config::{self, PolicyAction},
    envelope::{Code, Failure},
    template::RuleExpression,
};

pub struct Policy {
    pub rule: Rule,
    pub then: PolicyAction,
    pub message: Option<String>,
}

/// A policy that applies to a call.
pub struct PolicyMatch<'a> {
    pub policy: &'a Policy,
    /// Why its condition could not be evaluated, if that is why it applies.
    pub problem: Option<String>,
}

impl Policy {
    pub fn new(settings: &config::Policy) -> anyhow::Result<Self> {
        let config::Policy { name, skills, projects, callers, when, then, message } = settings.clone();
        let expression = compile("when", when.as_deref(), RuleExpression::compile)?;
        Ok(Self { rule: Rule { kind: "policy", name, skills, projects, callers, expression }, then, message })
    }

    /// Tries the policy on a call that it covers.
    pub fn check(&self, facts: &Facts) -> Option<PolicyMatch<'_>> {
        let holds = self.rule.expression.as_ref().map_or(Ok(true), |condition| facts.holds(condition));
        (holds != Ok(false)).then(|| PolicyMatch { policy: self, problem: holds.err() })
    }

    /// Whether it applies to some arguments, when only the other facts are known.
    pub fn may_match(&self, facts: &Facts) -> bool {
        self.rule.expression.as_ref().is_none_or(|condition| facts.may_hold(condition))
    }
}

impl PolicyMatch<'_> {
    pub fn denies(&self) -> bool {
        self.policy.then == PolicyAction::Deny
    }

    /// The answer to a call of `skill` that this policy denies. `outcome` is a sentence on what has and has not
    /// happened.
    pub fn refusal(&self, skill: &str, outcome: &str) -> Failure {
        let name = &self.policy.rule.name;
        let cause = self.problem.as_ref().map(|problem| format!(", because it cannot be evaluated: {problem}"));
        let advice = self.policy.message.as_deref().unwrap_or("Tell the user, and do not try to get around it.");
        let message = format!(
            "The policy `{name}` refuses this call to `{skill}`{}. {outcome} {advice}",
            cause.unwrap_or_default()
        );
        Failure::new(Code::PolicyDenied, message).with("policy", json!(name))
    }
}
