//! The console at `/ui`: pages that the server renders, with no script and no outside asset.
//!
//! Each page calls the same functions as the REST API, with the rights of the caller who signed in.

mod fields;
mod form;
mod pages;
mod render;
mod request;
mod seal;
mod session;
mod skill_filter;
mod statuses;
mod upload;

use std::sync::Arc;

use axum::{
    Extension, Router,
    http::{HeaderValue, header},
    middleware::{from_fn_with_state, map_response},
    response::Response,
    routing::{any, get, post},
};
use pages::{
    approvals, audit, config, erase, events, feedback, files, help, invocation, learned, login, overview, routing,
    rules, skills, switches, try_it,
};

use crate::gateway::Gateway;

const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub fn router(gateway: &Arc<Gateway>) -> Router<Arc<Gateway>> {
    let asset = |media_type, text: &'static str| get(async move || ([(header::CONTENT_TYPE, media_type)], text));
    Router::new()
        .route("/ui", get(overview::show))
        .route("/ui/audit", get(audit::search))
        .route("/ui/conversation", get(audit::conversation))
        .route("/ui/doubt", get(audit::doubt))
        .route("/ui/invocations/{id}", get(invocation::show))
        .route("/ui/invocations/{id}/feedback", post(invocation::feedback))
        .route("/ui/invocations/{id}/replay", post(invocation::replay))
        .route("/ui/invocations/{id}/resolve", post(invocation::resolve))
        .route("/ui/approvals", get(approvals::queue))
        .route("/ui/approvals/{id}", get(approvals::show).post(approvals::decide))
        .route("/ui/approvals/{id}/run", post(approvals::run))
        .route("/ui/approvals/history", get(approvals::history))
        .route("/ui/feedback", get(feedback::list))
        .route("/ui/files/{id}", get(files::content))
        .route("/ui/skills", get(skills::list))
        .route("/ui/skills/{name}", get(try_it::show).post(try_it::send))
        .route("/ui/skills/{name}/accept", post(skills::accept))
        .route("/ui/skills/{name}/switch/{action}", post(switches::change))
        .route("/ui/config", get(config::show).post(config::reload))
        .route("/ui/routing", get(routing::show))
        .route("/ui/learned", get(learned::list).post(learned::delete))
        .route("/ui/events", get(events::list))
        .route("/ui/rules", get(rules::show))
        .route("/ui/statuses", get(help::statuses))
        .route("/ui/erase", get(erase::show).post(erase::erase))
        .route("/ui/login", get(login::show).post(login::sign_in))
        .route("/ui/logout", post(login::sign_out))
        .route("/ui/style.css", asset("text/css; charset=utf-8", include_str!("assets/style.css")))
        .route("/ui/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .route("/ui/{*rest}", any(help::no_page))
        .method_not_allowed_fallback(help::wrong_method)
        .layer(from_fn_with_state(gateway.clone(), help::failures_as_pages))
        .layer(Extension(seal::Seal::new(gateway)))
        .layer(map_response(add_security_headers))
}

async fn add_security_headers(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    // A file comes with stricter headers of its own.
    for (name, value) in headers {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
