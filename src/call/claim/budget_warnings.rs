//! Tells operators that an account of a budget is close to its limit.

use std::sync::Arc;

use crate::{
    json::json_text,
    rules::Rules,
    store::budgets::{Account, Balance},
    webhook::Webhook,
};

pub struct BudgetWarnings {
    pub rules: Arc<Rules>,
    pub webhook: Option<Arc<Webhook>>,
}

impl BudgetWarnings {
    /// `invocation_id` is the call that took the account past its budget's `warn_at`.
    pub fn send(&self, Balance { account, spent, .. }: &Balance, invocation_id: &str) {
        let Account { budget: name, per, project, holder, .. } = account;
        let Some(budget) = self.rules.budgets.iter().find(|budget| budget.rule.name == *name) else { return };
        tracing::warn!(budget = name, project, holder, %spent, max = %budget.max, "a budget is nearly spent");
        if let Some(webhook) = self.webhook.as_ref().filter(|_| budget.notifies) {
            let id = format!("{invocation_id}.{name}");
            let state = json_text!({
                "name": name, "per": per, "project": project, "holder": holder,
                "spent": spent, "left": (&budget.max - spent), "max": budget.max, "invocation_id": invocation_id,
            });
            webhook.send(&id, json_text!({"id": id, "type": "budget.warning", "budget": state}));
        }
    }
}
