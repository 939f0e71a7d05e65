//! The handlers of the console's pages and of their forms.

pub mod approvals;
pub mod audit;
pub mod config;
pub mod erase;
pub mod events;
pub mod feedback;
pub mod files;
pub mod help;
pub mod invocation;
pub mod learned;
pub mod login;
pub mod overview;
pub mod routing;
pub mod rules;
pub mod skills;
pub mod switches;
pub mod try_it;
