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
mod upload;

use std::sync::Arc;

use axum::{
    Extension, Router,
    http::{HeaderValue, header},
    middleware::map_response,
    response::Response,
    routing::{get, post},
};
use pages::{approvals, audit, files, invocation, login, rules, skills, try_it};

use crate::gateway::Gateway;

const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub fn router(gateway: &Arc<Gateway>) -> Router<Arc<Gateway>> {
    let asset = |media_type, text: &'static str| get(async move || ([(header::CONTENT_TYPE, media_type)], text));
    Router::new()
        .route("/ui", get(audit::overview))
        .route("/ui/audit", get(audit::search))
        .route("/ui/conversation", get(audit::conversation))
        .route("/ui/doubt", get(audit::doubt))
        .route("/ui/invocations/{id}", get(invocation::show))
        .route("/ui/invocations/{id}/feedback", post(invocation::feedback))
        .route("/ui/invocations/{id}/replay", post(invocation::replay))
        .route("/ui/invocations/{id}/resolve", post(invocation::resolve))
        .route("/ui/approvals", get(approvals::queue))
        .route("/ui/approvals/{id}", get(approvals::show).post(approvals::decide))
        .route("/ui/files/{id}", get(files::content))
        .route("/ui/skills", get(skills::list))
        .route("/ui/skills/{name}", get(try_it::show).post(try_it::send))
        .route("/ui/skills/{name}/accept", post(skills::accept))
        .route("/ui/routing", get(skills::routing))
        .route("/ui/rules", get(rules::show))
        .route("/ui/login", get(login::show).post(login::sign_in))
        .route("/ui/logout", post(login::sign_out))
        .route("/ui/style.css", asset("text/css; charset=utf-8", include_str!("assets/style.css")))
        .route("/ui/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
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
