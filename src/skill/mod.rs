//! A skill: its model, and how manifests load into it.

mod diagnostic;
pub mod injection;
mod model;

pub use diagnostic::*;
pub use model::*;

/// The name that providers see. It depends on the skill's name alone, and a tool name maps to itself.
pub fn tool_name(name: &str) -> String {
    todo!()
}
