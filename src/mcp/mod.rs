//! `/mcp`: serves the skills as the tools of an MCP server, on the same call path as `/invoke`.
//!
//! The *legacy* revisions of the protocol start with an `initialize` handshake, and the *modern* one, 2026-07-28, has
//! none. The gateway keeps no session for any of them, so any replica can take any request.

mod changes;
mod client;
mod elicitation;
mod message;
mod packages;
mod server;
mod session;
mod sign_in;
mod stream;
mod tasks;
mod tool_result;
mod tools;

use std::sync::{Arc, Mutex};

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::{any, get},
};
use client::{CallContent, Client};
use message::SplitMessage;
use packages::Packages;
use rmcp::{
    model::ErrorCode,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde_json::{Value, json};
use server::Server;
use session::Session;
use sign_in::SignIn;
use stream::Notices;

use crate::{
    call::{Cancellation, Origin},
    envelope::{Code, Failure},
    executor::ProgressFeed,
    gateway::Gateway,
    http::{
        body::{self, Received},
        request::{self, Query},
        tools::ToolsQuery,
    },
    task::compute,
    trust::{Caller, Role, is_known_origin},
};

type Transport = Arc<StreamableHttpService<Server, NeverSessionManager>>;

/// Cancels a call whose client has closed its stream, unless the call has been answered first.
struct CancelOnDrop(Option<Cancellation>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|cancellation| _ = cancellation.cancel());
    }
}

/// `/mcp`, and the document through which a client finds out how to sign in to it.
pub fn router(gateway: &Arc<Gateway>) -> anyhow::Result<Router<Arc<Gateway>>> {
    // rmcp's own check of the host is off, because the caller, the host and the origin are checked before it runs.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(gateway.config.limits.request_body.as_u64() as usize);
    let server = Server { gateway: gateway.clone(), packages: Packages::default() };
    let transport: Transport = Arc::new(StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config));
    Ok(Router::new()
        .route("/mcp", any(handle).layer(Extension(transport)))
        .route(sign_in::METADATA_PATH, get(sign_in::metadata))
        .route(&format!("{}/{{*resource}}", sign_in::METADATA_PATH), get(sign_in::metadata))
        .layer(Extension(Arc::new(SignIn::new(gateway.settings.clone())?))))
}

/// Checks the origin and the caller, reads the body within the gateway's limits, and answers the message.
async fn handle(
    State(gateway): State<Arc<Gateway>>,
    Extension(transport): Extension<Transport>,
    Extension(sign_in): Extension<Arc<SignIn>>,
    options: Result<Query<ToolsQuery>, Failure>,
    request: Request,
) -> Result<Response, Failure> {
    let (parts, body) = request.into_parts();
    let origins = &gateway.config.http.cors_origins;
    if origins != &["*"] && !is_known_origin(&parts.headers, origins) {
        return Err(Failure::new(Code::Forbidden, "This origin is not in the `http.cors_origins` setting."));
    }
    let sender = gateway.authenticate(&parts.headers).await;
    let sender = match sender.and_then(|sender| sender.caller.require(Role::Agent).map(|()| sender)) {
        Ok(sender) => sender,
        Err(failure) => return Ok(sign_in.challenge(failure, &parts.headers)),
    };
    let Query(options) = options?;
    options.selection()?;
    let session = Session::of(&parts.headers);
    if parts.method == Method::GET && session.has_id() && accepts_stream(&parts.headers) {
        return Ok(changes::stream(&gateway).into_response());
    }
    let (mut origin, header_check) = request::origin(sender, &parts.headers);
    if let Err(failure) = header_check {
        return Ok(refusal(failure));
    }
    let Received { content: message, memory } = match read_message(&gateway, body, &parts.headers, &origin.caller).await
    {
        Ok(received) => received,
        Err(failure) => return Ok(refusal(failure)),
    };
    origin.memory = Some(memory.into());
    Ok(match take_follow_up(&gateway, &origin, &session, &message.rest).await {
        Ok(true) => StatusCode::ACCEPTED.into_response(),
        Ok(false) => answer(gateway, transport, parts, message, origin, session, options).await,
        Err(failure) => refusal(failure),
    })
}

/// Handles a legacy client's message about an earlier request, which another replica may have, and which rmcp would
/// drop. Returns false for any other message.
async fn take_follow_up(
    gateway: &Gateway,
    origin: &Origin,
    session: &Session,
    message: &Value,
) -> Result<bool, Failure> {
    if session.is_modern {
        return Ok(false);
    } else if message["method"] == "notifications/cancelled" {
        session.cancel(gateway, origin, &message["params"]["requestId"]).await?;
        return Ok(true);
    }
    elicitation::take_response(gateway, origin, message).await
}

/// Passes a message to rmcp, and sends what comes up meanwhile ahead of its answer.
async fn answer(
    gateway: Arc<Gateway>,
    transport: Transport,
    mut parts: Parts,
    message: SplitMessage,
    origin: Origin,
    session: Session,
    options: ToolsQuery,
) -> Response {
    let (body, SplitMessage { arguments, rest }) = (message.rest_as_body(), message);
    let (cancellation, progress) = (Cancellation::default(), ProgressFeed::default());
    let (notices, requests) = Notices::new(&rest["params"]["_meta"]["progressToken"], &progress);
    // Only the modern revision takes a closed stream for a cancellation.
    let mut closed_stream = CancelOnDrop(session.is_modern.then(|| cancellation.clone()));
    if rest["method"] == "tools/call" && !session.is_modern {
        gateway.calls.cancellations.register(session.request_name(&gateway, &origin, &rest["id"]), &cancellation);
    }
    let new_session = (rest["method"] == "initialize").then(|| Session::new_id(&rest["params"]["capabilities"]));
    let call = Arc::new(Mutex::new(CallContent { arguments, result: None }));
    parts.headers.remove(session::HEADER);
    let origin = origin.into();
    parts.extensions.insert(Client { origin, options, session, cancellation, progress, requests, call: call.clone() });

    let reply = async move {
        let mut response = transport.handle(Request::from_parts(parts, body)).await.into_response();
        closed_stream.0.take();
        drop(closed_stream);
        let result = call.lock().unwrap().result.take();
        if let Some(result) = result {
            response = result.put_into(response).await;
        }
        if let Some(id) = new_session.filter(|_| response.status().is_success()) {
            response.headers_mut().insert(session::HEADER, id);
        }
        response
    };
    notices.send_before(Box::pin(reply), gateway).await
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

fn accepts_stream(headers: &HeaderMap) -> bool {
    let accepts = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    accepts.is_some_and(|accepts| accepts.contains("text/event-stream"))
}
