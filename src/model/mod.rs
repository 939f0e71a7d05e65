//! The one client of chat models, which the gateway, `skillgate agent` and `skillgate eval` share.

mod api;
mod client;
mod error;

pub use api::{ModelApi, ModelReply, as_responses_tool};
pub use client::{ModelClient, ModelOptions, Question};
pub use error::ModelError;
