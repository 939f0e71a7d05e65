//! A budget: the most that some calls may add up to within a rolling window.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use serde_json::json;

use super::{Facts, Rule, compile};
use crate::{
    amount::Amount,
    config::{self, BudgetScope, Config, Limits},
    envelope::{Code, Failure},
    json::JsonText,
    principal::Principal,
    store::budgets::{Account, Shortfall, Spend},
    template::{RuleExpression, TemplateScope, rule::USAGE},
    usage::Tokens,
};

pub struct Budget {
    pub rule: Rule,
    pub max: Amount,
    pub every: Duration,
    pub per: BudgetScope,
    /// Operators are warned once this much of an account is spent.
    pub warn_from: Amount,
    pub notifies: bool,
}

impl Budget {
    pub fn new(settings: &config::Budget, config: &Config) -> anyhow::Result<Self> {
        let config::Budget { name, skills, projects, callers, sum, max, every, per, warn_at, notify } =
            settings.clone();
        ensure!(!every.is_zero(), "`every` must be more than zero");
        ensure!(!notify || config.approvals.webhook_url.is_some(), "`notify` needs `approvals.webhook_url`");
        let rule = Rule {
            kind: "budget",
            name,
            skills,
            projects,
            callers,
            expression: compile("sum", sum.as_deref(), RuleExpression::compile_sum)?,
        };
        let budget = Self { rule, warn_from: &max * &warn_at, max, every, per, notifies: notify };
        // Tokens are charged when it is too late to refuse the call, so a sum that cannot count them is refused now.
        for tokens in [Tokens::new(1000, 0), Tokens::new(0, 1000)].into_iter().filter(|_| budget.counts_tokens()) {
            budget.amount_of(tokens, &config.limits).map_err(|problem| anyhow!("in `sum`, {problem}"))?;
        }
        Ok(budget)
    }

    /// Such a budget is charged after each request to a model, and not by the call's claim.
    pub fn counts_tokens(&self) -> bool {
        self.rule.expression.as_ref().is_some_and(|sum| sum.reads(&[USAGE]))
    }

    /// What one request to a model spends. A sum that fails on these tokens takes the whole budget, since a guard that
    /// cannot count must refuse.
    pub fn charge(&self, tokens: Tokens, principal: Principal, limits: &Limits) -> Spend {
        self.spend_of(self.amount_of(tokens, limits).unwrap_or_else(|_| self.max.clone()), principal)
    }

    /// A spend that fits for as long as anything at all is left.
    pub fn least_spend(&self, principal: Principal) -> Spend {
        self.spend_of("1e-100".parse().expect("it is an amount"), principal)
    }

    fn amount_of(&self, tokens: Tokens, limits: &Limits) -> Result<Amount, String> {
        let sum = self.rule.expression.as_ref().expect("only a budget with a sum counts tokens");
        sum.amount(&TemplateScope::new([(USAGE, JsonText::of(&tokens))], limits)).and_then(not_negative)
    }

    pub fn period(&self) -> String {
        period(self.every)
    }

    /// What a call that the budget covers would spend. It fails if the call has no amount that can be counted.
    pub fn spend(&self, facts: &Facts, principal: Principal) -> Result<Spend, Failure> {
        let amount = self.rule.expression.as_ref().map_or(Ok(1.into()), |sum| facts.amount(sum));
        let amount = amount.and_then(not_negative).map_err(|problem| {
            let name = &self.rule.name;
            let message = format!(
                "The budget `{name}` cannot count this call, so it has not run: {problem}. Give an amount of zero or more."
            );
            Failure::new(Code::InvalidArguments, message).with("budget", name.as_str())
        })?;
        Ok(self.spend_of(amount, principal))
    }

    fn spend_of(&self, amount: Amount, principal: Principal) -> Spend {
        let holder = match self.per {
            BudgetScope::Project => None,
            BudgetScope::Caller => Some(principal.caller),
            BudgetScope::User => principal.on_behalf_of,
        };
        let account = Account::new(&self.rule.name, self.per, principal.project, holder);
        Spend {
            account,
            amount,
            max: self.max.clone(),
            warn_from: self.warn_from.clone(),
            every: self.every,
            notifies: self.notifies,
        }
    }
}

fn not_negative(amount: Amount) -> Result<Amount, String> {
    if amount.is_negative() { Err("the amount is negative".into()) } else { Ok(amount) }
}

/// The refusal of a completion, or of a call that would make one, when a budget's `least_spend` does not fit.
pub fn tokens_are_spent(shortfall: Box<Shortfall>) -> Failure {
    let Shortfall { spend: Spend { account, max, every, .. }, spent, fits_at, .. } = &*shortfall;
    let message = format!(
        "No model was asked, because the budget `{}` is spent: {spent} of {max} in {}.{} Tell the user.",
        account.budget,
        period(*every),
        fits_at.map(|at| format!(" Some is free again at {}.", time(at))).unwrap_or_default(),
    );
    let mut failure = Failure { message, ..shortfall.into() }.with("reason", "budget_exceeded");
    failure.details.shift_remove("amount");
    failure
}

fn time(at: chrono::DateTime<chrono::Utc>) -> String {
    at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}

impl From<Box<Shortfall>> for Failure {
    fn from(shortfall: Box<Shortfall>) -> Self {
        let Shortfall { spend: Spend { account, amount, max, every, .. }, spent, more_free_at, fits_at } = *shortfall;
        let (name, left) = (&account.budget, (&max - &spent).max(Amount::default()));
        let outlook = match (more_free_at, fits_at) {
            (Some(more), Some(fits)) if more < fits => {
                format!("More is free from {}, and enough for this call at {}.", time(more), time(fits))
            }
            (_, Some(fits)) => format!("Enough is free again at {}.", time(fits)),
            (_, None) => "That is more than the whole budget, so waiting will not help.".into(),
        };
        let message = format!(
            "This call has not run. It needs {amount} of the budget `{name}`, which has {left} left of {max} in {}. \
             {outlook} Tell the user.",
            period(every)
        );
        let failure = Self::new(Code::BudgetExceeded, message)
            .with("budget", name.as_str())
            .with("amount", json!(amount))
            .with("left", json!(left))
            .with("spent", json!(spent))
            .with("max", json!(max))
            .with("more_free_at", more_free_at.map(time))
            .with("fits_at", fits_at.map(time));
        match fits_at {
            Some(at) => failure.with_retry_after((at - crate::store::now()).to_std().unwrap_or_default()),
            None => failure.retryable(false),
        }
    }
}

/// A budget's window is commonly written in hours, which the library would turn into `1day`.
fn period(every: Duration) -> String {
    match every.as_millis() % Duration::from_hours(1).as_millis() {
        0 if every <= Duration::from_hours(48) => format!("{}h", every.as_secs() / 3600),
        _ => humantime::format_duration(every).to_string(),
    }
}
