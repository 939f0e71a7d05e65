//! Turns envelopes into HTTP responses, and answers the requests that reach no handler or whose handler panics.

use std::any::Any;

use axum::{
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;

use super::large_reply;
use crate::{
    envelope::{Code, Envelope, Failure, Meta},
    json::JsonText,
    text::clip,
};

/// What the request's log line says about its outcome. It travels to the logging middleware in the response's
/// extensions.
#[derive(Clone, Default)]
pub struct LogFields {
    pub code: Option<&'static str>,
    pub skill: Option<String>,
    pub invocation_id: Option<String>,
}

/// The envelope as JSON, in parts that share its data and its extra fields instead of copying them.
pub fn envelope_parts(Envelope { success, data, error, files, meta, .. }: &Envelope) -> Vec<Bytes> {
    let start = if *success { r#"{"success":true,"data":"# } else { r#"{"success":false,"data":"# };
    let others = JsonText::of(&Meta { extra: None, ..meta.clone() });
    let others = others.json().strip_suffix('}').expect("it is an object");
    let files = if files.is_empty() { String::new() } else { format!(r#","files":{}"#, JsonText::of(files).json()) };
    let middle = [r#","error":"#, JsonText::of(error).json(), &files, r#","meta":"#, others].concat();
    let extra = meta.extra.iter().flat_map(|extra| [r#","extra":"#.into(), extra.clone().into_bytes()]);
    [start.into(), data.clone().into_bytes(), middle.into()].into_iter().chain(extra).chain(["}}".into()]).collect()
}

impl IntoResponse for Envelope {
    fn into_response(mut self) -> Response {
        let status = StatusCode::from_u16(self.code().map_or(200, Code::http_status)).unwrap_or_default();
        let mut response = large_reply::of_parts(envelope_parts(&self), std::mem::take(&mut self.memory));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        if self.meta.replayed {
            headers.insert("idempotent-replayed", HeaderValue::from_static("true"));
        }
        if let Some(seconds) = self.error.as_ref().and_then(Failure::retry_after_seconds) {
            headers.insert(header::RETRY_AFTER, seconds.into());
        }
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        let code = self.code().map(Code::as_str);
        response.extensions_mut().insert(LogFields {
            code,
            skill: self.meta.skill,
            invocation_id: self.meta.invocation_id,
        });
        response
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // The console finds the failure there, and shows it as a page.
        (axum::Extension(self.clone()), Envelope::from(self)).into_response()
    }
}

pub async fn no_route(uri: Uri) -> Failure {
    Failure::new(Code::NotFound, format!("There is no route {}. GET /docs lists them.", clip(uri.path(), 100)))
}

pub async fn wrong_method(method: Method, uri: Uri) -> impl IntoResponse {
    let (method, path) = (clip(method.as_str(), 20), clip(uri.path(), 100));
    let message = format!("{path} does not take {method}. The `Allow` header lists what it takes.");
    (StatusCode::METHOD_NOT_ALLOWED, Failure::invalid(message))
}

pub fn panicked(_: Box<dyn Any + Send>) -> Response {
    Failure::new(Code::InternalError, "The gateway failed. Its log has the cause.").into_response()
}
