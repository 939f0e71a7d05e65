//! A budget: the most that some calls may add up to within a rolling window.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;

use super::{Facts, Rule, compile};
use crate::{
    amount::Amount,
    config::{self, BudgetScope, Config},
    envelope::{Code, Failure},
    principal::Principal,
    store::budgets::{Account, Shortfall, Spend},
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
        let rule =
            Rule { kind: "budget", name, skills, projects, callers, expression: compile("sum", sum.as_deref())? };
        Ok(Self { rule, warn_from: &max * &warn_at, max, every, per, notifies: notify })
    }

    pub fn period(&self) -> String {
        period(self.every)
    }

    /// What a call that the budget covers would spend. It fails if the call has no amount that can be counted.
    pub fn spend(&self, facts: &Facts, principal: Principal) -> Result<Spend, Failure> {
        let amount = self.rule.expression.as_ref().map_or(Ok(1.into()), |sum| facts.amount(sum));
        let amount = amount.and_then(|it| if it.is_negative() { Err("the amount is negative".into()) } else { Ok(it) });
        let amount = amount.map_err(|problem| {
            let name = &self.rule.name;
            let message = format!(
                "The budget `{name}` cannot count this call, so it has not run: {problem}. Give an amount of zero or more."
            );
            Failure::new(Code::InvalidArguments, message).with("budget", name.as_str())
        })?;
        let holder = match self.per {
            BudgetScope::Project => None,
            BudgetScope::Caller => Some(principal.caller),
            BudgetScope::User => principal.on_behalf_of,
        };
        let account = Account::new(&self.rule.name, self.per, principal.project, holder);
        Ok(Spend {
            account,
            amount,
            max: self.max.clone(),
            warn_from: self.warn_from.clone(),
            every: self.every,
            notifies: self.notifies,
        })
    }
}

impl From<Box<Shortfall>> for Failure {
    fn from(shortfall: Box<Shortfall>) -> Self {
        let Shortfall { spend: Spend { account, amount, max, every, .. }, spent, more_free_at, fits_at } = *shortfall;
        let (name, left) = (&account.budget, (&max - &spent).max(Amount::default()));
        let time = |at: chrono::DateTime<chrono::Utc>| at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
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
