//! The pages that belong to no section: the list of statuses, and the answers to a request that reached no page.

use axum::{
    extract::{Request, State},
    http::{Method, StatusCode, Uri, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::{
    console::{render, request::PageRequest, statuses},
    envelope::{Code, Failure},
    http::GatewayState,
    text::clip,
};

pub async fn statuses(request: PageRequest) -> Response {
    request.show("statuses.html", async { Ok(json!({"statuses": Vec::from_iter(statuses::all())})) }).await
}

pub async fn no_page(request: Result<PageRequest, Response>, uri: Uri) -> Response {
    let message = format!("The console has no page {}.", clip(uri.path(), 100));
    show(request, Failure::new(Code::NotFound, message))
}

pub async fn wrong_method(request: Result<PageRequest, Response>, method: Method, uri: Uri) -> Response {
    let path = clip(uri.path(), 100);
    let message = match method {
        Method::GET => format!("{path} is where a form is sent, and not a page to open."),
        other => format!("{path} does not take {}.", clip(other.as_str(), 20)),
    };
    (StatusCode::METHOD_NOT_ALLOWED, show(request, Failure::invalid(message))).into_response()
}

/// Someone who has not signed in gets the page without its navigation, from [`failures_as_pages`].
fn show(request: Result<PageRequest, Response>, failure: Failure) -> Response {
    match request {
        Ok(request) => request.show_error(&failure),
        Err(_) => failure.into_response(),
    }
}

/// Turns a refusal in the API's JSON into a page. The extractors that the console shares with the API give those.
pub async fn failures_as_pages(State(gateway): GatewayState, request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    let Some(failure) = response.extensions_mut().remove::<Failure>() else { return response };
    let mut page = render::failure_page(&gateway, "error.html", &failure, json!({}));
    *page.status_mut() = response.status();
    page.headers_mut().extend(response.headers().get(header::ALLOW).map(|methods| (header::ALLOW, methods.clone())));
    page
}
