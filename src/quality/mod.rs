//! Judges whether a skill is good, beyond whether it loads: lint rules, its test cases, breaking changes, and the gate
//! that applies the last two to each new revision.

mod async_skill;
mod case_call;
pub mod case_files;
pub mod cases;
pub mod changes;
mod gate;
pub mod judging;
pub mod lint;
pub mod rules;

pub use gate::RevisionGate;
