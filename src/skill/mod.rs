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
mod passage;
mod pipeline;
mod places;
mod run;
#[cfg(test)]
mod tests;

pub use diagnostic::*;
pub use keys::{Key, fold as fold_key};
pub use model::*;
pub use name::tool_name;
pub use passage::Passage;
pub use pipeline::{INPUT, Pipeline, Step};
pub use places::Places;
pub use run::NOTHING_TO_RUN;
