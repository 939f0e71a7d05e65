//! Reads OpenAPI 3 and Swagger 2 documents. It does no I/O.
//!
//! There are two steps, so that what a remote document said can be pinned in between. [`Documents::excerpts`] cuts one
//! self-contained *excerpt* for each operation, in the document's own words. [`Operation::read`] turns an excerpt into
//! a tool's schema, and a plan of where each argument goes in the request.

mod arguments;
mod body;
mod documents;
mod excerpt;
mod file_types;
mod operation;
mod placement;
mod schema;
mod security;
mod servers;
mod service;
mod style;
#[cfg(test)]
mod tests;

pub use body::{BodyFormat, BodyPlan};
pub use documents::{Documents, parse};
pub use operation::Operation;
pub use placement::{Location, Placement, ValueSource, split_at_placeholder};
pub use security::{Credential, CredentialForm, schemes_to_fill};
pub use servers::{common_server, server_beside};
pub use service::{DocumentSource, Service};
pub use style::{Style, Written};
