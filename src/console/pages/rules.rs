//! The page of the budgets, with what each has spent, and of the policies.

use axum::response::Response;

use crate::{
    audit::rules::BudgetFilter,
    console::{fields::FormFields, request::PageRequest},
    json::json_text,
};

const MAX_ACCOUNTS: u32 = 25;

pub async fn show(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        let (log, holder) = (request.log()?, query.given("holder").map(String::from));
        let filter = BudgetFilter { holder, ..BudgetFilter::default() };
        let (budgets, policies) = (log.budgets(&filter, MAX_ACCOUNTS).await?.items, log.policies()?.items);
        Ok(json_text!({"budgets": budgets, "policies": policies, "holder": filter.holder}))
    };
    request.show("rules.html", context).await
}

/// The names of the budgets that have an account past its `warn_at`. A caller that is no auditor is told of none.
pub async fn nearly_spent(request: &PageRequest) -> Vec<String> {
    let budgets = async { request.log()?.budgets(&BudgetFilter::default(), MAX_ACCOUNTS).await };
    let budgets = budgets.await.map(|budgets| budgets.items).unwrap_or_default().into_iter();
    let nearly_spent = budgets.filter(|budget| budget.accounts.iter().any(|account| account.is_nearly_spent));
    nearly_spent.map(|budget| budget.coverage.name).collect()
}
