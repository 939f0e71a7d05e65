//! The page of the budgets, with what each has spent, and of the policies.

use axum::response::Response;

use crate::{
    audit::rules::BudgetFilter,
    console::{fields::FormFields, request::PageRequest},
    json::json_text,
};

const USUAL_ACCOUNTS: u32 = 25;
/// With `all`, the page lists as many accounts of each budget as the API does. Its search finds any other.
const MAX_ACCOUNTS: u32 = 1000;

pub async fn show(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        let (log, holder) = (request.log()?, query.given("holder").map(|holder| holder.trim().into()));
        let filter = BudgetFilter { holder, ..BudgetFilter::default() };
        let limit = if query.given("all").is_some() { MAX_ACCOUNTS } else { USUAL_ACCOUNTS };
        Ok(json_text!({"budgets": log.budgets(&filter, limit).await?.items, "policies": log.policies()?.items}))
    };
    request.show_search("rules.html", context).await
}

/// The names of the budgets that have an account past its `warn_at`. A caller that is no auditor is told of none.
pub async fn nearly_spent(request: &PageRequest) -> Vec<String> {
    let budgets = async { request.log()?.budgets(&BudgetFilter::default(), USUAL_ACCOUNTS).await };
    let budgets = budgets.await.map(|budgets| budgets.items).unwrap_or_default().into_iter();
    let nearly_spent = budgets.filter(|budget| budget.accounts.iter().any(|account| account.is_nearly_spent));
    nearly_spent.map(|budget| budget.coverage.name).collect()
}
