//! Calls that are made of other calls: pipelines, and skills that use `context.call`.
//!
//! Such a call is a *parent*, and its steps or nested calls are its *children*. The call at the top is the *root*. Each
//! child takes the one call path from its start, as the root's caller and on the root's catalog.

mod dependencies;
mod parent;
mod pipeline;
mod pipeline_templates;
mod writes;

pub use dependencies::CacheDependencies;
pub use parent::{ChildEnd, Descendant, Parent};
pub use pipeline::Pipelines;
