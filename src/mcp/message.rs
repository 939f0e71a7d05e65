//! Takes a call's arguments out of an MCP message, because rmcp would not read every key as text.

use serde_json::Value;

use crate::{
    envelope::Failure,
    json::{self, exact},
};

pub struct Message {
    pub method: Option<String>,
    /// Those of a `tools/call`, or null.
    pub arguments: Value,
    /// The message for rmcp.
    pub rest: Vec<u8>,
}

impl Message {
    pub fn split(body: &[u8], max_nesting: usize) -> Result<Self, Failure> {
        let mut message = match json::parse(body, max_nesting) {
            Ok(message) => message,
            Err(error @ json::Error::TooDeep(_)) => {
                return Err(Failure::invalid(format!("The body was refused: {error}.")));
            }
            // rmcp answers a body that is not JSON with the protocol's own error. It must not read any part of this one.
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
