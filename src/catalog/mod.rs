//! The skills that are live, and the loader that keeps them in step with the mounts.
//!
//! `scanner` polls the roots and finds each `source`. A changed one passes the `stages`: snapshot, load, prepare.
//! After its `clearance`, `reconcile` hands out `names`, swaps in a new `view`, and has the `ledger` tell the store.

mod clearance;
mod git;
mod job;
mod ledger;
mod links;
mod listing;
mod loader;
mod mount;
mod names;
mod reconcile;
pub mod resolve;
mod roots;
mod scan;
mod scanner;
mod snapshots;
mod source;
mod stages;
mod view;

pub use clearance::Gate;
pub use loader::Loader;
pub use view::{Catalog, Entry, Problem, Status};
