//! The session id of the legacy revisions. Nothing is stored under it, but a client needs one before it opens its
//! stream of notices, and it tells that client's request ids from those of another with the same key.

use axum::http::{HeaderMap, HeaderValue};
use rmcp::model::ProtocolVersion;
use serde_json::{Value, json};

use crate::{call::Origin, envelope::Failure, gateway::Gateway};

pub const HEADER: &str = "mcp-session-id";
/// Ends the id of a client that can show forms. A legacy client says that only once, so its id has to remember it.
const SHOWS_FORMS: &str = ".forms";

#[derive(Clone)]
pub struct Session {
    pub is_modern: bool,
    id: Option<String>,
}

impl Session {
    pub fn of(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let is_modern = text("mcp-protocol-version").is_some_and(|it| it >= ProtocolVersion::V_2026_07_28.as_str());
        Self { is_modern, id: text(HEADER).map(String::from) }
    }

    /// The id for a client whose `initialize` has these capabilities.
    pub fn new_id(capabilities: &Value) -> HeaderValue {
        let suffix = if declares_forms(capabilities) { SHOWS_FORMS } else { "" };
        format!("{}{suffix}", uuid::Uuid::now_v7()).try_into().expect("a UUID fits a header")
    }

    pub fn has_id(&self) -> bool {
        self.id.is_some()
    }

    pub fn shows_forms(&self) -> bool {
        self.id.as_ref().is_some_and(|id| id.ends_with(SHOWS_FORMS))
    }

    /// The name under which a request can be cancelled. Only the same principal arrives at the same name.
    pub fn request_name(&self, gateway: &Gateway, origin: &Origin, request_id: &Value) -> String {
        let conversation = origin.conversation_id.as_ref().filter(|_| !self.has_id());
        bound_to_principal(gateway, origin, json!(["request", self.id, conversation, request_id]))
    }

    pub async fn cancel(&self, gateway: &Gateway, origin: &Origin, request_id: &Value) -> Result<(), Failure> {
        let (name, cancellations) = (self.request_name(gateway, origin, request_id), &gateway.calls.cancellations);
        // Without a session, the next request may have the same id, and must not meet a cancellation that was left for
        // this one.
        if self.has_id() {
            cancellations.cancel_anywhere(&name).await?;
        } else {
            cancellations.cancel_here(&name);
        }
        Ok(())
    }
}

/// Whether a client's capabilities include elicitation with a form. One that names no mode has only that one.
pub fn declares_forms(capabilities: &Value) -> bool {
    let modes = capabilities["elicitation"].as_object();
    modes.is_some_and(|modes| modes.contains_key("form") || !modes.contains_key("url"))
}

/// An HMAC of a value and of who is asking, which is the same on every replica.
pub fn bound_to_principal(gateway: &Gateway, origin: &Origin, value: Value) -> String {
    let Origin { caller, on_behalf_of, .. } = origin;
    gateway.calls.fingerprint(&json!(["mcp", caller.name, caller.project, on_behalf_of, value]).into())
}
