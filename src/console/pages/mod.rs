//! The handlers of the console's pages and of their forms.

pub mod approvals;
pub mod audit;
pub mod feedback;
pub mod events;
pub mod erase;
pub mod files;
pub mod help;
pub mod invocation;
pub mod login;
pub mod overview;
pub mod routing;
pub mod rules;
pub mod skills;
pub mod try_it;
