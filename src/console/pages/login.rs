//! The sign-in page, and the forms that start and end a session.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    body::Body,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Redirect, Response},
};
use serde_json::{Value, json};

use crate::{
    console::{
        fields::FormFields,
        render,
        request::{csrf_failure, read_form},
        seal::{LIFETIME, Seal},
        session::{Session, authenticate, set_cookie},
    },
    gateway::Gateway,
};

/// Someone whose token has expired, or whose key was revoked, is told so.
pub async fn show(
    State(gateway): State<Arc<Gateway>>,
    Extension(seal): Extension<Seal>,
    headers: HeaderMap,
    query: FormFields,
) -> Response {
    let mut context = context(&gateway, query.text("next"));
    if let Ok(Some(session)) = Session::find(&gateway, &seal, &headers).await {
        context["failure"] = json!(authenticate(&gateway, &headers, Some(&session.key)).await.err());
    }
    render::page(&gateway, "login.html", context.into())
}

fn context(gateway: &Gateway, next: &str) -> Value {
    json!({"next": next, "takes_tokens": !gateway.settings.current().config.oidc.is_empty()})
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
        Session::end(&gateway, &seal, &headers).await?;
        Session::start(&gateway, &seal, key).await
    };
    match cookie.await {
        Ok(sealed) => (set_cookie(&sealed, LIFETIME, &headers), Redirect::to(&next)).into_response(),
        Err(failure) => render::failure_page(&gateway, "login.html", &failure, context(&gateway, &next)),
    }
}

/// This asks for no valid key. One that is refused now may work later or on another replica, and the session with it.
pub async fn sign_out(
    State(gateway): State<Arc<Gateway>>,
    Extension(seal): Extension<Seal>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let ended = async {
        let fields = read_form(&gateway, &headers, body, None).await?.content;
        seal.decrypt("form", fields.text("token")).ok_or_else(csrf_failure)?;
        Session::end(&gateway, &seal, &headers).await
    };
    match ended.await {
        Ok(()) => (set_cookie("", Duration::ZERO, &headers), Redirect::to("/ui/login")).into_response(),
        Err(failure) => render::failure_page(&gateway, "error.html", &failure, json!({})),
    }
}
