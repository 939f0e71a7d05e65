//! What sets a member of a collection apart from any other skill.

use std::sync::Arc;

use super::mcp_server::MirroredArgument;
use crate::openapi::Operation;

/// The function, the MCP tool or the operation that a member of a collection calls.
#[derive(Debug, Clone, Default)]
pub struct Function {
    /// Its name in its source. It is empty for the stand-in with which the source is described.
    pub name: String,
    pub is_async: bool,
    pub takes_context: bool,
    /// The file that defines the function, and the line if that is known.
    pub location: (String, Option<usize>),
    pub collection: Arc<Collection>,
    pub workers: Arc<WorkerGroup>,
    pub target: Option<RemoteTarget>,
}

/// What a member of an MCP server or an OpenAPI service needs, beside its name, to be called.
#[derive(Debug, Clone)]
pub enum RemoteTarget {
    Tool(Arc<[MirroredArgument]>),
    Operation(Arc<Operation>),
}

/// One revision of a collection.
#[derive(Debug, Default)]
pub struct Collection {
    pub name: String,
    /// The full names of its members.
    pub members: Vec<String>,
}

/// The members of one revision of a collection that have the same grants, and so share their workers.
#[derive(Debug, Default)]
pub struct WorkerGroup {
    /// A hash of the collection's files, its name and those grants.
    pub id: String,
    pub members: Vec<WorkerUse>,
    /// The highest `calls_per_worker` among the members.
    pub places: usize,
    pub has_possible_writes: bool,
}

/// The keys by which a skill says how it uses workers.
#[derive(Debug, Clone, Copy)]
pub struct WorkerUse {
    pub concurrency: Option<usize>,
    pub calls_per_worker: usize,
}
