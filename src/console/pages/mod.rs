//! The handlers of the console's pages and of their forms.

pub mod approvals;
pub mod audit;
pub mod files;
pub mod invocation;
pub mod login;
pub mod rules;
pub mod skills;
pub mod try_it;
