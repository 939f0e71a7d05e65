//! The sign-in page, and the forms that start and end a session.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    body::Body,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Redirect, Response},
};
use serde_json::json;

use crate::{
    console::{
        fields::FormFields,
        render,
        request::{PostedForm, read_form},
        seal::{LIFETIME, Seal},
        session::{Session, authenticate, set_cookie},
    },
    gateway::Gateway,
};

pub async fn show(State(gateway): State<Arc<Gateway>>, query: FormFields) -> Response {
    render::page(&gateway, "login.html", json!({"next": query.text("next")}).into())
}

pub async fn sign_in(
    State(gateway): State<Arc<Gateway>>,
    Extension(seal): Extension<Seal>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let mut next = "/ui".to_owned();
    let cookie = async {
        let fields = read_form(&gateway, &headers, body, None).await?.content;
        // `next` may only name a page of the console. Otherwise a link to this form could redirect people anywhere.
        let is_console_path = |path: &&str| {
            (path.starts_with("/ui/") || path.starts_with("/ui?")) && path.bytes().all(|it| it.is_ascii_graphic())
        };
        next = fields.given("next").filter(is_console_path).unwrap_or("/ui").into();
        let key = fields.text("key").trim();
        authenticate(&gateway, &headers, Some(key)).await?;
        // The new cookie replaces this browser's old one, after which nobody could sign the old session out. So it is
        // ended here.
        if let Some(replaced) = Session::find(&gateway, &seal, &headers).await? {
            gateway.store.end_session(&replaced.id).await?;
        }
        Session::start(&gateway, &seal, key).await
    };
    match cookie.await {
        Ok(sealed) => (set_cookie(&sealed, LIFETIME, &headers), Redirect::to(&next)).into_response(),
        Err(failure) => render::failure_page(&gateway, "login.html", &failure, json!({"next": next})),
    }
}

pub async fn sign_out(headers: HeaderMap, PostedForm(request, _): PostedForm) -> Response {
    if let Some(id) = &request.session_id
        && let Err(error) = request.gateway.store.end_session(id).await
    {
        return request.show_error(&error.into());
    }
    (set_cookie("", Duration::ZERO, &headers), Redirect::to("/ui/login")).into_response()
}
