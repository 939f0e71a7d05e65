//! Keeps a call's arguments, its structured result and its images away from rmcp, which would hold copies of them.
//!
//! serde_json also gives a few reserved object keys a special meaning, so rmcp could change or refuse arguments that
//! use one. They are read here instead, with every key as plain text.

use axum::{body::Body, http::header::CONTENT_LENGTH, response::Response};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::{
    envelope::{Code, Failure},
    http::{images::ImageContents, large_reply},
    json::{JsonText, exact},
    memory::Reservation,
};

/// The most values in a message beside a call's arguments. rmcp makes several trees of them.
const MAX_OTHER_VALUES: usize = 2000;
const MAX_OTHER_BYTES: usize = 256 * 1024;

/// A JSON-RPC message, with the arguments of a tool call set apart.
pub struct SplitMessage {
    /// The arguments if the message is a `tools/call`, and null otherwise.
    pub arguments: JsonText,
    /// The rest of the message, which is what rmcp gets. It is null if the body is not JSON.
    pub rest: Value,
}

impl SplitMessage {
    pub fn new(message: serde_json::Result<JsonText>) -> Result<Self, Failure> {
        let Ok(mut message) = message else { return Ok(Self { arguments: JsonText::NULL, rest: Value::Null }) };
        let (method, params) =
            (message.view().field("method").as_text().map(String::from), message.view().field("params"));
        let mut arguments = JsonText::NULL;
        if method.as_deref() == Some("tools/call") && params.field("arguments").is_object() {
            arguments = message.slice(params.field("arguments"));
            let params = message.slice(params).with_field("arguments", Some(JsonText::from(json!({})).view()));
            message = message.with_field("params", Some(params.view()));
        }
        if message.size() > MAX_OTHER_BYTES || message.view().tree_size().values > MAX_OTHER_VALUES {
            let limit = format!("{MAX_OTHER_VALUES} JSON values and {} KiB", MAX_OTHER_BYTES / 1024);
            return Err(Failure::new(
                Code::TooLarge,
                format!("Beside a tool's arguments, a message may have {limit}."),
            ));
        }
        let mut rest = message.view().to_value();
        exact::remove_reserved_keys(&mut rest);
        Ok(Self { arguments, rest })
    }

    /// rmcp must not read any part of a body that was refused here. It gets a placeholder that is not JSON, and answers
    /// that with the protocol's own error.
    pub fn rest_as_body(&self) -> Body {
        if self.rest.is_null() { "?".into() } else { self.rest.to_string().into() }
    }
}

/// A call's structured result and its images, for which rmcp writes stand-ins.
pub struct SetAside {
    /// This is random, so that nothing else in the reply can equal it.
    pub stand_in: Value,
    structured: Option<JsonText>,
    images: ImageContents,
    /// What has been reserved for the result, which lasts until the reply has been sent.
    memory: Reservation,
}

impl SetAside {
    pub fn new(structured: Option<JsonText>, images: ImageContents, memory: Reservation) -> Self {
        // It is an object, because rmcp turns anything else into text for the older revisions.
        Self { stand_in: json!({"stand_in": uuid::Uuid::now_v7().to_string()}), structured, images, memory }
    }

    /// Puts the structured result and the images in the places of their stand-ins.
    pub async fn put_into(self, response: Response) -> Response {
        let Self { stand_in, structured, mut images, mut memory } = self;
        if structured.is_none() && images.is_empty() {
            return response;
        }
        let (mut head, body) = response.into_parts();
        let written = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let stand_in = stand_in.to_string();
        let parts: Vec<Bytes> = match memchr::memmem::rfind(&written, stand_in.as_bytes()).zip(structured) {
            Some((at, data)) => vec![written.slice(..at), data.into_bytes(), written.slice(at + stand_in.len()..)],
            None => vec![written],
        };
        let mut response = if images.is_empty() {
            large_reply::of_parts(parts, memory)
        } else {
            memory.shrink_to(parts.iter().map(Bytes::len).sum());
            large_reply::written_by(async move |writer| {
                let _memory = memory;
                for part in parts {
                    images.write(&part, &writer).await?;
                }
                Ok(())
            })
        };
        head.headers.remove(CONTENT_LENGTH);
        response.headers_mut().extend(head.headers);
        *response.status_mut() = head.status;
        response
    }
}
