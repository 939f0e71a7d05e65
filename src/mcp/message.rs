//! Takes a call's arguments out of an MCP message before rmcp parses it.
//!
//! serde_json gives a few reserved object keys a special meaning, so rmcp could change or refuse arguments that use
//! one. They are read here instead, with every key as plain text.

use serde_json::Value;

use crate::{
    envelope::Failure,
    json::{self, exact},
};

/// A JSON-RPC message, with the arguments of a tool call set apart.
pub struct SplitMessage {
    pub method: Option<String>,
    /// The arguments if the message is a `tools/call`, and null otherwise.
    pub arguments: Value,
    /// The rest of the message, which is what rmcp gets.
    pub rest: Vec<u8>,
}

impl SplitMessage {
    pub fn parse(body: &[u8], max_nesting: usize) -> Result<Self, Failure> {
        let mut message = match json::parse(body, max_nesting) {
            Ok(message) => message,
            Err(error @ json::Error::TooDeep(_)) => {
                return Err(Failure::invalid(format!("The body was refused: {error}.")));
            }
            // rmcp must not read any part of a body that was refused here. It gets a placeholder that is not JSON, and
            // answers that with the protocol's own error.
            Err(json::Error::Invalid(_)) => return Ok(Self { method: None, arguments: Value::Null, rest: "?".into() }),
        };
        let method = message["method"].as_str().map(String::from);
        let arguments = match (method.as_deref(), message.pointer_mut("/params/arguments")) {
            (Some("tools/call"), Some(Value::Object(arguments))) => std::mem::take(arguments).into(),
            _ => Value::Null,
        };
        exact::remove_reserved_keys(&mut message);
        Ok(Self { method, arguments, rest: message.to_string().into() })
    }
}
