//! What each page shows, and what its forms do.

pub mod approvals;
pub mod audit;
pub mod skills;
pub mod try_it;
