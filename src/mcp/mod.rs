//! `/mcp`: the skills as an MCP server's tools, on the same call path as `/invoke`.
//!
//! No revision keeps state here, so any replica can take any request.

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
use message::Message;
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
};
use server::{Client, Server};

use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::{
        request::{self, Query},
        tools::Options,
    },
    trust::{Caller, Role, is_known_origin},
};

const SESSION: &str = "mcp-session-id";

pub type Transport = Arc<StreamableHttpService<Server, NeverSessionManager>>;

pub fn transport(gateway: &Arc<Gateway>) -> Transport {
    // `handle` checks the caller, the host and the origin.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(gateway.config.limits.request_body.as_u64() as usize);
    let gateway = gateway.clone();
    Arc::new(StreamableHttpService::new(move || Ok(Server(gateway.clone())), Arc::default(), config))
}

pub async fn handle(
    State(gateway): State<Arc<Gateway>>,
    Extension(transport): Extension<Transport>,
    caller: Caller,
    Query(options): Query<Options>,
    request: Request,
) -> Result<Response, Failure> {
    let (mut parts, body) = request.into_parts();
    caller.require(Role::Agent)?;
    options.selection()?;
    if !is_known_origin(&parts.headers, &gateway.config.http.cors_origins) {
        return Err(Failure::new(Code::Forbidden, "This origin is not in the `http.cors_origins` setting."));
    } else if parts.method == Method::GET && wants_notices(&parts.headers) {
        return Ok(notices(&gateway).into_response());
    }
    let (origin, labelled) = request::origin(caller, &parts.headers);
    labelled?;
    let body = request::bytes(body, &parts.headers, &gateway.config).await?;
    let Message { method, arguments, rest } = Message::split(&body, gateway.config.limits.nesting)?;
    parts.headers.remove(SESSION);
    parts.extensions.insert(Client { origin, options, arguments: Arc::new(Mutex::new(arguments)) });
    let mut response = transport.handle(Request::from_parts(parts, Body::from(rest))).await.into_response();
    // Clients of the handshake open their stream of notices only when they are given a session. It names nothing.
    if method.as_deref() == Some("initialize") && response.status().is_success() {
        let session = HeaderValue::try_from(uuid::Uuid::now_v7().to_string()).expect("a UUID fits a header");
        response.headers_mut().insert(SESSION, session);
    }
    Ok(response)
}

fn wants_notices(headers: &HeaderMap) -> bool {
    let accepts = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    headers.contains_key(SESSION) && accepts.is_some_and(|accepts| accepts.contains("text/event-stream"))
}

/// The stream on which a client of the handshake hears that the tools have changed.
fn notices(gateway: &Arc<Gateway>) -> impl IntoResponse + use<> {
    const NOTICE: &str = r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;
    let events = stream::unfold(server::Changes::new(gateway), async |mut changes| {
        changes.next().await.then(|| (Ok::<_, Infallible>(Event::default().data(NOTICE)), changes))
    });
    Sse::new(events).keep_alive(KeepAlive::default())
}
