//! The one client of chat models, which the gateway, `skillgate agent` and `skillgate eval` share.
//!
//! `client` sends one question in the format that `api` writes. The rest is for skills: `configured` has the operator's
//! models, and `completion` turns a prompt into an answer that fits its schema.

pub mod answer;
mod api;
mod client;
mod completion;
mod configured;
mod error;
mod failure;

pub use api::{ModelApi, ModelReply, as_responses_tool};
pub use client::{ModelClient, ModelOptions, Question};
pub use completion::ModelCompletion;
pub use configured::{ConfiguredModel, Models};
pub use error::ModelError;
