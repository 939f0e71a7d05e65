//! The budgets that count a call's tokens. They are checked before a model is asked, and charged afterwards.

use super::invocation::Invocation;
use crate::{
    catalog::access::certain_steps,
    envelope::Failure,
    rules::{Budget, tokens_are_spent},
    skill::Skill,
    store::{Store, budgets::Spend},
    usage::Tokens,
};

pub struct TokenBudgets<'a> {
    invocation: &'a Invocation,
    budgets: Vec<&'a Budget>,
}

impl<'a> TokenBudgets<'a> {
    /// The budgets that a completion of this call spends from: those that cover its skill or any call above it. So a
    /// budget on a pipeline bounds its steps, and one that covers both counts each token once.
    pub fn of(invocation: &'a Invocation, skill: &Skill) -> Option<Self> {
        Self::matching(invocation, |budget| covers(budget, invocation, skill))
    }

    /// The budgets that keep a call from starting once they are spent. Nothing says whether code will ask a model, and
    /// most never does, so `*` alone stops only its completions.
    pub fn at_start(invocation: &'a Invocation, skill: &Skill) -> Option<Self> {
        Self::matching(invocation, |budget| {
            let rule = &budget.rule;
            let is_named = rule.covers(skill, invocation.origin.principal())
                && !rule.skills.patterns().iter().any(|pattern| pattern == "*");
            let mut prompts =
                certain_steps(skill, &invocation.catalog).into_iter().chain([skill]).filter(|it| it.prompt().is_some());
            is_named || prompts.any(|prompt| covers(budget, invocation, prompt) || covers(budget, invocation, skill))
        })
    }

    fn matching(invocation: &'a Invocation, matches: impl Fn(&Budget) -> bool) -> Option<Self> {
        let all = &invocation.settings().rules.budgets;
        let budgets = Vec::from_iter(all.iter().filter(|budget| budget.counts_tokens() && matches(budget)));
        (!budgets.is_empty()).then_some(Self { invocation, budgets })
    }

    pub async fn require_any_left(&self, store: &Store) -> Result<(), Failure> {
        let principal = self.invocation.origin.principal();
        let spends = Vec::from_iter(self.budgets.iter().map(|budget| budget.least_spend(principal)));
        store.find_shortfall(&self.invocation.id, &spends).await?.map_or(Ok(()), |it| Err(tokens_are_spent(it)))
    }

    /// Whether every budget has room for this many tokens more.
    pub async fn have_room_for(&self, tokens: Tokens, store: &Store) -> Result<bool, Failure> {
        Ok(store.find_shortfall(&self.invocation.id, &self.charges(tokens)).await?.is_none())
    }

    pub fn charges(&self, tokens: Tokens) -> Vec<Spend> {
        let (principal, limits) = (self.invocation.origin.principal(), &self.invocation.settings().config.limits);
        let charges = self.budgets.iter().map(|budget| budget.charge(tokens, principal, limits));
        charges.filter(|spend| !spend.amount.is_zero()).collect()
    }
}

fn covers(budget: &Budget, invocation: &Invocation, skill: &Skill) -> bool {
    let above = invocation.parent().into_iter().flat_map(|parent| parent.lineage()).map(|parent| &*parent.skill);
    above.chain([skill]).any(|skill| budget.rule.covers(skill, invocation.origin.principal()))
}
