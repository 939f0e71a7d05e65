//! `/mcp`: serves the skills as the tools of an MCP server, on the same call path as `/invoke`.
//!
//! The older revisions of the protocol start with an `initialize` handshake, and the newest has none. The gateway keeps
//! no session for any of them, so any replica can take any request.

mod message;
mod server;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, header},
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use futures_util::stream;
use message::SplitMessage;
use rmcp::{
    model::ErrorCode,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde_json::json;
use server::{CallContent, Client, Server};

use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::{
        body::{self, Received},
        request::{self, Query},
        tools::ToolsQuery,
    },
    task::compute,
    trust::{Caller, Role, is_known_origin},
};

const SESSION_HEADER: &str = "mcp-session-id";

pub type Transport = Arc<StreamableHttpService<Server, NeverSessionManager>>;

/// Builds rmcp's HTTP service, to which `handle` passes each request that it has checked.
pub fn transport(gateway: &Arc<Gateway>) -> Transport {
    // rmcp's own check of the host is off, because the caller, the host and the origin are checked before it runs.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(gateway.config.limits.request_body.as_u64() as usize);
    let gateway = gateway.clone();
    Arc::new(StreamableHttpService::new(move || Ok(Server(gateway.clone())), Arc::default(), config))
}

/// Checks the caller and the origin, reads the body within the gateway's limits, and passes the message to rmcp.
pub async fn handle(
    State(gateway): State<Arc<Gateway>>,
    Extension(transport): Extension<Transport>,
    caller: Caller,
    Query(options): Query<ToolsQuery>,
    request: Request,
) -> Result<Response, Failure> {
    let (mut parts, body) = request.into_parts();
    caller.require(Role::Agent)?;
    options.selection()?;
    if !is_known_origin(&parts.headers, &gateway.config.http.cors_origins) {
        return Err(Failure::new(Code::Forbidden, "This origin is not in the `http.cors_origins` setting."));
    } else if parts.method == Method::GET && wants_notifications(&parts.headers) {
        return Ok(notification_stream(&gateway).into_response());
    }
    let (mut origin, header_check) = request::origin(caller, &parts.headers);
    header_check?;
    let Received { content: SplitMessage { method, arguments, rest }, memory } =
        match read_message(&gateway, body, &parts.headers, &origin.caller).await {
            Ok(received) => received,
            Err(failure) => return Ok(refusal(failure)),
        };
    origin.memory = Some(memory.into());
    parts.headers.remove(SESSION_HEADER);
    let call = Arc::new(Mutex::new(CallContent { arguments, result: None }));
    parts.extensions.insert(Client { origin: origin.into(), options, call: call.clone() });
    let mut response = transport.handle(Request::from_parts(parts, Body::from(rest))).await.into_response();
    let result = call.lock().unwrap().result.take();
    if let Some(result) = result {
        response = result.put_into(response).await;
    }
    // A client that uses the handshake opens its notification stream only if it is given a session id. So it gets one,
    // although nothing is stored under it.
    if method.as_deref() == Some("initialize") && response.status().is_success() {
        let session = HeaderValue::try_from(uuid::Uuid::now_v7().to_string()).expect("a UUID fits a header");
        response.headers_mut().insert(SESSION_HEADER, session);
    }
    Ok(response)
}

async fn read_message(
    gateway: &Gateway,
    body: Body,
    headers: &HeaderMap,
    caller: &Caller,
) -> Result<Received<SplitMessage>, Failure> {
    let Received { content, memory } = body::bytes(body, headers, gateway, Some(caller)).await?;
    let message = body::parse(&content, gateway).await?;
    Ok(Received { content: compute(content.len(), || SplitMessage::new(message)).await?, memory })
}

/// Refuses a message with the failure's status and headers. A client shows the cause only if the body is an error of
/// JSON-RPC.
fn refusal(failure: Failure) -> Response {
    let code = if failure.retryable { ErrorCode::INTERNAL_ERROR } else { ErrorCode::INVALID_REQUEST };
    let error = json!({"code": code, "message": failure.message, "data": {"code": failure.code}});
    let body = json!({"jsonrpc": "2.0", "id": null, "error": error});
    failure.into_response().map(|_| body.to_string().into())
}

fn wants_notifications(headers: &HeaderMap) -> bool {
    let accepts = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    headers.contains_key(SESSION_HEADER) && accepts.is_some_and(|accepts| accepts.contains("text/event-stream"))
}

/// The event stream that tells a client of the handshake revisions when the list of tools has changed.
fn notification_stream(gateway: &Arc<Gateway>) -> impl IntoResponse + use<> {
    const LIST_CHANGED: &str = r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;
    let events = stream::unfold(server::Changes::new(gateway), async |mut changes| {
        changes.next().await.then(|| (Ok::<_, Infallible>(Event::default().data(LIST_CHANGED)), changes))
    });
    Sse::new(events).keep_alive(KeepAlive::default())
}
