//! What a skill is (`model`), and how its manifest is read (`manifest`, with one file for each group of keys).

pub mod collection;
mod confirmation;
mod diagnostic;
pub mod export;
mod fields;
mod files;
pub mod injection;
mod keys;
pub mod libraries;
mod lines;
pub mod manifest;
mod manifest_file;
pub mod markdown;
mod model;
mod name;
pub mod near_miss;
mod other_agents;
mod parameters;
mod pipeline;
mod prompt;
mod run;
mod run_rules;
#[cfg(test)]
mod tests;

pub use diagnostic::*;
pub use keys::{ManifestKey, fold as fold_key};
pub use lines::ManifestLines;
pub use model::*;
pub use name::{collection_name, tool_name};
pub use run::NOTHING_TO_RUN;
