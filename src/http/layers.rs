//! The middleware around every request: its id, the memory for its head, its log line and CORS.

use std::time::{Duration, Instant};

use axum::{
    extract::{Request, State},
    http::{HeaderName, HeaderValue, Method, Uri, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer, ExposeHeaders};
use uuid::Uuid;

use super::{GatewayState, large_reply, reply::LogFields};
use crate::{config, envelope::Failure, text::clip};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// What each header costs beside its text, in the request's map and in a handler's copy of that.
const HEADER_BYTES: usize = 256;
/// A request's head is a part of what every connection costs up to this size, and beyond it draws on the budget.
const USUAL_HEAD_BYTES: usize = 8 * 1024;
/// Without this, a browser would ask again every five seconds whether a page may call.
const PREFLIGHT_LIFETIME: Duration = Duration::from_mins(10);

/// Gives the request an id, logs one line when its reply is ready, and starts sending that reply.
///
/// The id is the client's `X-Request-Id` if that is short and printable, and a random one otherwise. It matches a reply
/// with its log line and its records.
pub async fn identify_and_log(State(gateway): GatewayState, mut request: Request, next: Next) -> Response {
    let is_usable = |id: &&HeaderValue| (1..=128).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic);
    let id = request.headers().get(REQUEST_ID).filter(is_usable).cloned().unwrap_or_else(|| {
        let id = Uuid::from_u128(fastrand::u128(..)).simple();
        HeaderValue::from_str(id.encode_lower(&mut Uuid::encode_buffer())).expect("hex digits fit a header")
    });
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let (started, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());

    let mut response = match gateway.memory.hold_keyless(head_bytes(&request).saturating_sub(USUAL_HEAD_BYTES)) {
        Ok(_head) => next.run(request).await,
        // Closing the connection frees the buffer that the head came in.
        Err(refusal) => ([(header::CONNECTION, "close")], Failure::from(refusal)).into_response(),
    };

    let LogFields { code, skill, invocation_id } = response.extensions_mut().remove().unwrap_or_default();
    // The query is left out, since it can hold an argument's value.
    let (request_id, path, status) = (id.to_str().unwrap_or_default(), uri.path(), response.status().as_u16());
    macro_rules! log {
        ($level:ident) => {{
            let (path, duration_ms) = (&*clip(path, 200), started.elapsed().as_micros() as f64 / 1000.0);
            let method = method.as_str();
            tracing::$level!(request_id, method, path, status, duration_ms, skill, invocation_id, code, "request")
        }};
    }
    if matches!(path, "/healthz" | "/readyz") {
        log!(debug)
    } else {
        log!(info)
    }
    response.headers_mut().insert(REQUEST_ID, id);
    large_reply::deliver(&gateway, response)
}

fn head_bytes(request: &Request) -> usize {
    let headers = request.headers().iter().map(|(name, value)| HEADER_BYTES + name.as_str().len() + value.len());
    request.uri().path_and_query().map_or(0, |target| target.as_str().len()) + headers.sum::<usize>()
}

/// People end a URL with a slash, and programs then append a path that begins with one. Such a request is served as it
/// is, because many clients do not follow the redirect of a POST. It must come before the router has seen the path.
pub fn drop_stray_slashes(uri: &mut Uri) {
    let path = uri.path();
    // The links of Swagger UI's page are relative to its slash.
    if !path.starts_with("//") && !path.ends_with('/') || matches!(path, "/" | "/docs/") {
        return;
    }
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    if let Ok(cleaned) = format!("/{}{query}", path.trim_matches('/')).parse() {
        *uri = cleaned;
    }
}

/// Builds the layer for the `http.cors_origins` setting. With no origins there is none.
pub fn cors(settings: &config::Http) -> anyhow::Result<Option<CorsLayer>> {
    let allowed = match settings.allowed_origins()? {
        None => AllowOrigin::any(),
        Some(origins) if origins.is_empty() => return Ok(None),
        Some(origins) => AllowOrigin::list(origins.iter().map(HeaderValue::try_from).collect::<Result<Vec<_>, _>>()?),
    };
    let layer = CorsLayer::new().allow_origin(allowed).allow_methods([Method::GET, Method::POST, Method::DELETE]);
    Ok(Some(
        layer
            .max_age(PREFLIGHT_LIFETIME)
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(ExposeHeaders::any()),
    ))
}
