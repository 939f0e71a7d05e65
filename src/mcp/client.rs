//! What the handlers of MCP's methods know of the HTTP request that they answer, and how they refuse it.

use std::sync::{Arc, Mutex};

use axum::http::request::Parts;
use rmcp::{ErrorData, RoleServer, service::RequestContext};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{message::SetAside, session::Session};
use crate::{
    call::{Cancellation, Origin},
    envelope::Failure,
    executor::ProgressFeed,
    http::tools::ToolsQuery,
    json::JsonText,
};

/// How long a client may cache a list or a package's file. An edit may take that long to go live anyway.
pub const CACHE_MS: u64 = 2000;

/// The sender of one request.
#[derive(Clone)]
pub struct Client {
    pub origin: Arc<Origin>,
    pub options: ToolsQuery,
    pub session: Session,
    pub cancellation: Cancellation,
    pub progress: ProgressFeed,
    /// Takes the gateway's own requests, which reach a legacy client on the stream of its call.
    pub requests: mpsc::Sender<Value>,
    /// This is behind a lock so that the call can change it, because rmcp shares a request only by reference.
    pub call: Arc<Mutex<CallContent>>,
}

/// The parts of a `tools/call` that go around rmcp.
pub struct CallContent {
    pub arguments: JsonText,
    pub result: Option<SetAside>,
}

impl Client {
    pub fn of(context: &RequestContext<RoleServer>) -> Result<&Self, ErrorData> {
        let client = context.extensions.get::<Parts>().and_then(|parts| parts.extensions.get());
        client.ok_or_else(|| internal("the request has no caller"))
    }
}

pub fn internal(error: impl ToString) -> ErrorData {
    ErrorData::internal_error(error.to_string(), None)
}

/// A failure as an error of the protocol. Only one that the request itself has caused is "invalid params".
pub fn protocol_error(failure: Failure) -> ErrorData {
    let data = Some(json!({"code": failure.code}));
    if failure.retryable || failure.code.http_status() >= 500 {
        return ErrorData::internal_error(failure.message, data);
    }
    ErrorData::invalid_params(failure.message, data)
}
