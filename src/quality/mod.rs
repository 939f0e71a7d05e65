//! Whether a skill is good, beyond whether it loads: lints, its cases, breaking changes, and the gate that uses them.

pub mod cases;
pub mod changes;
mod gate;
pub mod lint;

pub use gate::Gatekeeper;
