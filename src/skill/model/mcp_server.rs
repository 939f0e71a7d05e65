//! What a manifest's `from` says of an MCP server.

use std::time::Duration;

use serde_json::{Map, Value};

#[derive(Debug, Clone)]
pub struct McpServer {
    pub transport: McpTransport,
    pub session: SessionScope,
    /// Whether a server that speaks both eras is to be opened with `initialize`, since some keep state only then.
    pub prefers_legacy: bool,
    /// Replaces the `workers.idle_timeout` setting for the server's sessions.
    pub idle_timeout: Option<Duration>,
}

/// Its texts are templates over `secrets` and `settings`. Those of a local server also have `context.data_dir`.
#[derive(Debug, Clone)]
pub enum McpTransport {
    Stdio { command: Vec<String>, env: Map<String, Value> },
    Http { url: String, headers: Map<String, Value> },
}

/// Whose calls share a session, and so whatever state the server keeps in it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SessionScope {
    Principal,
    Conversation,
    /// All the calls of one project.
    Shared,
}

impl McpServer {
    pub fn is_local(&self) -> bool {
        matches!(self.transport, McpTransport::Stdio { .. })
    }
}

/// An argument that a tool wants repeated in a header, for the proxies in front of its server.
#[derive(Debug, Clone)]
pub struct MirroredArgument {
    /// The names of the properties that lead to it.
    pub path: Vec<String>,
    /// The header's name, after `Mcp-Param-`.
    pub header: String,
}
