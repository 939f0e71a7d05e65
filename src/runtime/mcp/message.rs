//! The JSON-RPC messages of MCP, and what can come of a request on either link.

use std::sync::LazyLock;

use regex::bytes::Regex;
use reqwest::{Response, header::HeaderMap};
use serde_json::json;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::target::Target;
use crate::{
    config::Limits,
    executor::ProgressFeed,
    json::{JsonText, JsonView, json_text},
    memory::{Deadline, Memory, Reservation},
    task::off_async_threads,
    template::text_of,
    text::clip,
};

/// The field of a call's `_meta` that holds its idempotency key, both for the gateway's server and for its client.
pub const KEY_FIELD: &str = "skillgate/idempotency-key";
pub const METHOD_NOT_FOUND: i64 = -32601;
const VERSION_FIELD: &str = "jsonrpc";
const NOT_A_MESSAGE: &str = "it is not a JSON-RPC message";
/// A result is this many levels inside its message.
const ENVELOPE_LEVELS: usize = 2;

pub struct Outgoing {
    pub id: u64,
    pub message: JsonText,
    /// What the modern protocol repeats in headers. Only the HTTP link sends them.
    pub headers: HeaderMap,
}

/// How a request is waited for.
#[derive(Clone, Copy)]
pub struct Wait<'a> {
    pub deadline: Deadline,
    pub memory: &'a Memory,
    /// Present if it calls a tool, and so has progress and logs of its own.
    pub progress: Option<&'a ProgressFeed>,
    pub is_possible_write: bool,
    /// Whether it is left running after its timeout, so that its late answer shows when it has ended.
    pub keeps_running: bool,
    /// The values among its arguments that only its own record knows to mask.
    pub sensitive: &'a [String],
    /// The call's own address and headers, if they differ from one call of a remote server to the next.
    pub target: Option<&'a Target>,
}

pub struct Ended {
    pub answer: Result<Answer, RequestError>,
    pub logs: String,
    /// Completes once a request that `keeps_running` has been answered, or its server is gone.
    pub late_answer: Option<oneshot::Receiver<Ended>>,
}

pub struct Answer {
    pub result: Result<JsonText, RpcError>,
    pub memory: Reservation,
}

pub struct RpcError {
    pub code: i64,
    pub message: String,
    pub data: JsonText,
}

/// The first two certainly did not reach the server.
pub enum RequestError {
    /// The session had ended.
    Closed,
    Unreachable(String),
    /// The server says that it does not know the session.
    Expired,
    /// The server answered with an HTTP error, and this is the start of its body.
    Status(Box<Response>, String),
    /// The text says how, and follows "it".
    Lost(String),
    TimedOut,
    /// The server still waits for something that has been refused, and the text says what.
    Stuck(String),
    /// The answer came, and this is why it cannot be read.
    Unusable(String),
}

impl From<RequestError> for Ended {
    fn from(error: RequestError) -> Self {
        Self { answer: Err(error), logs: String::new(), late_answer: None }
    }
}

/// What a link tells its session.
#[derive(Default)]
pub struct LinkEvents {
    /// Cancelled once the session is to take no more calls. Those in progress go on.
    pub closed: CancellationToken,
    pub tools_changed: Notify,
}

/// A message from the server.
pub enum Incoming {
    Response {
        id: Option<u64>,
        result: Result<JsonText, RpcError>,
    },
    /// The server has asked for something. This is the reply to send, and a line for the logs if that is a refusal.
    Request {
        reply: JsonText,
        note: Option<String>,
    },
    ToolsChanged,
    Log(String),
    /// A call's progress token is the id of its request.
    Progress {
        id: Option<u64>,
        report: JsonText,
    },
    Other,
}

impl Incoming {
    /// An error says why the bytes are not JSON that the gateway takes.
    pub fn read(bytes: &[u8], limits: &Limits) -> Result<Self, String> {
        off_async_threads(bytes.len(), || {
            let message = JsonText::read(bytes, limits.nesting + ENVELOPE_LEVELS).map_err(|error| error.to_string())?;
            let view = message.view();
            // A server may log JSON where its messages go, and such a line may well have an `id`.
            view.get(VERSION_FIELD).ok_or(NOT_A_MESSAGE)?;
            let (id, params) = (view.field("id"), view.field("params"));
            Ok(match view.field("method").as_text().as_deref() {
                Some(method) if !id.is_null() => Self::answer_request(method, id),
                Some("notifications/tools/list_changed") => Self::ToolsChanged,
                Some("notifications/message") => Self::Log(format!("{}\n", text_of(params.field("data")))),
                Some("notifications/progress") => Self::Progress {
                    id: text_of(params.field("progressToken")).parse().ok(),
                    report: message.slice(params),
                },
                Some(_) => Self::Other,
                None => {
                    let error = Some(view.field("error")).filter(|error| !error.is_null()).map(RpcError::read);
                    let result = error.map(Err).or_else(|| Some(Ok(message.slice(view.get("result")?))));
                    Self::Response { id: text_of(id).parse().ok(), result: result.ok_or(NOT_A_MESSAGE)? }
                }
            })
        })
    }

    fn answer_request(method: &str, id: JsonView) -> Self {
        let id = JsonText::from(id);
        if method == "ping" {
            return Self::Request { reply: json_text!({"jsonrpc": "2.0", "id": id, "result": json!({})}), note: None };
        }
        let message = refusal_of(method);
        let error = json!({"code": METHOD_NOT_FOUND, "message": message});
        Self::Request {
            reply: json_text!({"jsonrpc": "2.0", "id": id, "error": error}),
            note: Some(format!("{message}\n")),
        }
    }
}

impl RpcError {
    fn read(error: JsonView) -> Self {
        let code = error.field("code").as_number().and_then(|code| code.parse().ok()).unwrap_or_default();
        Self {
            code,
            message: clip(&text_of(error.get("message").unwrap_or(error)), 4000).into(),
            data: error.field("data").into(),
        }
    }
}

/// Why the gateway does not do what a server has asked of its client.
pub fn refusal_of(method: &str) -> String {
    let lacks = match method {
        "sampling/createMessage" => "it has no model for sampling",
        "elicitation/create" => "it has no user for elicitation",
        "roots/list" => "it has no roots",
        _ => "it only calls tools",
    };
    format!("Skillgate refused the server's request `{}`, since {lacks}.", clip(method, 60))
}

pub fn notification(method: &str, params: serde_json::Value) -> JsonText {
    json_text!({"jsonrpc": "2.0", "method": method, "params": params})
}

pub fn cancellation(id: u64) -> JsonText {
    notification("notifications/cancelled", json!({"requestId": id, "reason": "The gateway has stopped waiting."}))
}

/// The id of a response that cannot be read, going by its two ends. Servers write it before or after the result.
pub fn id_at_either_end(bytes: &[u8]) -> Option<u64> {
    static ID: LazyLock<Regex> = LazyLock::new(|| {
        let version = r#""jsonrpc": ?"2\.0""#;
        let pattern = format!(
            r#"^\{{(?:{version}, ?)?"id": ?(\d+), ?(?:{version}, ?)?"(?:result|error)"|, ?"id": ?(\d+)(?:, ?{version})?\}}\s*$"#
        );
        Regex::new(&pattern).expect("the pattern is valid")
    });
    memchr::memmem::find(bytes, VERSION_FIELD.as_bytes())?;
    let found = ID.captures(bytes)?;
    str::from_utf8(found.get(1).or(found.get(2))?.as_bytes()).ok()?.parse().ok()
}

pub fn too_large(limits: &Limits) -> String {
    format!("it is larger than {} (the `limits.result` setting). Ask for less at a time", limits.result)
}
