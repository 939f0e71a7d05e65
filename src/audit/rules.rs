//! Shows operators the policies in effect, and what each budget has spent.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{AuditLog, AuditResult};
use crate::{
    amount::Amount,
    config::{BudgetScope, PolicyAction},
    envelope::{Code, Failure},
    rules::{Budget, Rule},
    skill::Diagnostic,
    store::budgets::Balance,
    text::clip,
    trust::{Role, Scope},
};

#[derive(Serialize, ToSchema)]
pub struct Policies {
    /// In the order of the configuration.
    pub items: Vec<PolicyInEffect>,
}

#[derive(Serialize, ToSchema)]
pub struct Budgets {
    /// In the order of the configuration.
    pub items: Vec<BudgetInEffect>,
}

/// The calls that a policy or a budget covers.
#[derive(Serialize, ToSchema)]
pub struct Coverage {
    pub name: String,
    skills: Vec<String>,
    projects: Vec<String>,
    callers: Vec<String>,
    /// Where it does not fit the skills that are mounted.
    diagnostics: Vec<Diagnostic>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Policy)]
pub struct PolicyInEffect {
    #[serde(flatten)]
    coverage: Coverage,
    when: Option<String>,
    then: PolicyAction,
    message: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Budget)]
pub struct BudgetInEffect {
    #[serde(flatten)]
    pub coverage: Coverage,
    /// Null when each call spends 1.
    sum: Option<String>,
    #[schema(value_type = f64)]
    max: Amount,
    every: String,
    per: BudgetScope,
    /// Those that have spent anything within the window, the fullest first.
    pub accounts: Vec<AccountState>,
    /// Whether there are more accounts than `limit`.
    has_more: bool,
}

/// What one project, caller or end user has spent of a budget.
#[derive(Serialize, ToSchema)]
pub struct AccountState {
    project: String,
    /// The caller or the end user, as the budget's `per` says. Null for a project, and for the calls with no end user.
    holder: Option<String>,
    #[schema(value_type = f64)]
    spent: Amount,
    #[schema(value_type = f64)]
    left: Amount,
    /// Whether `spent` has reached the budget's `warn_at`.
    pub is_nearly_spent: bool,
    /// When the oldest amount leaves the window.
    more_free_at: Option<DateTime<Utc>>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BudgetFilter {
    /// Only this budget.
    pub name: Option<String>,
    /// Only the accounts of this project.
    pub project: Option<String>,
    /// Only the accounts of this caller or end user.
    pub holder: Option<String>,
    /// The most accounts of each budget: 50 by default, and at most 1,000.
    pub limit: Option<u32>,
}

impl AuditLog<'_> {
    pub fn policies(self) -> AuditResult<Policies> {
        self.caller.require(Role::Auditor)?;
        let settings = self.gateway.settings.current();
        let shown = settings.rules.policies.iter().filter_map(|policy| {
            let (coverage, when) = (self.coverage(&policy.rule)?, policy.rule.source());
            Some(PolicyInEffect { coverage, when, then: policy.then, message: policy.message.clone() })
        });
        Ok(Policies { items: shown.collect() })
    }

    /// An auditor sees only the accounts of its own project.
    pub async fn budgets(self, filter: &BudgetFilter, limit: u32) -> AuditResult<Budgets> {
        self.caller.require(Role::Auditor)?;
        let own_project = if let Scope::Project(own) = self.caller.scope(Role::Auditor) { Some(own) } else { None };
        let project = filter.project.as_deref().or(own_project);
        let mut items = Vec::new();
        for budget in &self.gateway.settings.current().rules.budgets {
            let is_wanted = filter.name.as_ref().is_none_or(|name| *name == budget.rule.name);
            let Some(coverage) = self.coverage(&budget.rule).filter(|_| is_wanted) else { continue };
            let (store, holder, mut balances) = (&self.gateway.store, filter.holder.as_deref(), Vec::new());
            if own_project.is_none_or(|own| Some(own) == project) {
                balances = store.balances(&coverage.name, budget.per, project, holder, limit + 1).await?;
            }
            items.push(BudgetInEffect {
                coverage,
                sum: budget.rule.source(),
                max: budget.max.clone(),
                every: budget.period(),
                per: budget.per,
                has_more: balances.len() > limit as usize,
                accounts: balances.into_iter().take(limit as usize).map(|it| AccountState::of(budget, it)).collect(),
            });
        }
        match filter.name.as_ref().filter(|_| items.is_empty()) {
            Some(name) => Err(Failure::new(Code::NotFound, format!("There is no budget `{}`.", clip(name, 100)))),
            None => Ok(Budgets { items }),
        }
    }

    /// A rule is hidden from a caller if it is for other projects, or only for skills that the caller may not use.
    fn coverage(self, rule: &Rule) -> Option<Coverage> {
        let (caller, catalog) = (self.caller, self.gateway.loader.catalog());
        let covers_allowed_skill =
            || catalog.serving().any(|skill| caller.allows(&skill.name) && rule.covers_skill(skill));
        let is_shown = (caller.has(Role::Admin) || rule.projects.matches(&caller.project))
            && (caller.allows_all() || covers_allowed_skill());
        is_shown.then(|| Coverage {
            name: rule.name.clone(),
            skills: rule.skills.patterns().into(),
            projects: rule.projects.patterns().into(),
            callers: rule.callers.patterns().into(),
            diagnostics: if caller.allows_all() {
                crate::quality::rules::problems(rule, &catalog, &self.gateway.settings.config())
            } else {
                Vec::new()
            },
        })
    }
}

impl AccountState {
    fn of(budget: &Budget, Balance { account, spent, more_free_at }: Balance) -> Self {
        Self {
            project: account.project,
            holder: account.holder,
            left: (&budget.max - &spent).max(Amount::default()),
            is_nearly_spent: spent >= budget.warn_from,
            spent,
            more_free_at,
        }
    }
}
