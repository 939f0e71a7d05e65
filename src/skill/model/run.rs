//! What a call of a skill runs.

use std::{path::PathBuf, sync::Arc};

use serde_json::{Map, Value};

use super::{
    mcp_server::{McpServer, SessionScope},
    pipeline::Pipeline,
};
use crate::{openapi, template::PromptTemplate};

/// What a call runs. Paths are relative to the snapshot.
#[derive(Debug, Clone)]
pub enum Run {
    Python(PathBuf),
    Node(PathBuf),
    Command(Vec<String>),
    Http(Box<HttpRequest>),
    Prompt(Arc<Prompt>),
    Mcp(Arc<McpServer>),
    OpenApi(Arc<openapi::Service>),
    Pipeline(Arc<Pipeline>),
    /// A manifest whose code is still to be written. It serves only under evaluation, where each call is a dry run.
    NoCode,
    /// The body of a `SKILL.md` with nothing to run.
    Instructions(String),
    /// One of the gateway's own tools.
    Builtin,
}

impl Run {
    /// Whether a collection's members come from outside its files, and so can change with no edit.
    pub fn has_remote_definitions(&self) -> bool {
        match self {
            Self::OpenApi(service) => matches!(service.document, openapi::DocumentSource::Url(_)),
            other => matches!(other, Self::Mcp(_)),
        }
    }

    /// Whether it is an MCP server that the gateway starts itself.
    pub fn is_local_server(&self) -> bool {
        matches!(self, Self::Mcp(server) if server.is_local())
    }

    pub fn has_state_per_conversation(&self) -> bool {
        matches!(self, Self::Mcp(server) if server.session == SessionScope::Conversation)
    }
}

/// A request whose strings are templates.
#[derive(Debug, Clone)]
pub struct HttpRequest {
    pub method: String,
    pub url: String,
    pub headers: Map<String, Value>,
    pub query: Map<String, Value>,
    pub body: Option<Value>,
}

/// A template that a model answers.
#[derive(Debug)]
pub struct Prompt {
    pub template: PromptTemplate,
    /// It is absent if the manifest itself holds the template.
    pub file: Option<String>,
    /// Without one, the first model that the skill may use answers.
    pub model: Option<String>,
}
