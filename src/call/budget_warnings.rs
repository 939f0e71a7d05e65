//! Says in the log that an account of a budget is close to its limit. The store itself has told the event feed.

use crate::store::budgets::{Account, Balance, Spend};

/// `nearly_spent` has the accounts that a call's `spends` have taken past their budgets' `warn_at`.
pub fn log(nearly_spent: &[Balance], spends: &[Spend]) {
    for Balance { account: Account { budget, project, holder, .. }, spent, .. } in nearly_spent {
        let Some(Spend { max, .. }) = spends.iter().find(|spend| spend.account.budget == *budget) else { continue };
        tracing::warn!(budget, project, holder, %spent, %max, "a budget is nearly spent");
    }
}
