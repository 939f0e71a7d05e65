//! A skill: its model, and how manifests load into it.

mod diagnostic;
mod document;
mod fields;
mod guards;
pub mod injection;
mod keys;
pub mod manifest;
mod model;
mod name;
mod parameters;
mod run;
#[cfg(test)]
mod tests;

pub use diagnostic::*;
pub use model::*;
pub use name::tool_name;
