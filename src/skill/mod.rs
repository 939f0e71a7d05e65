//! A skill: its model, and how manifests load into it.

mod diagnostic;
pub mod injection;
mod model;
mod name;

pub use diagnostic::*;
pub use model::*;
pub use name::tool_name;
