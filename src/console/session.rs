//! Signing in, and telling the console's own forms from another site's.
//!
//! The cookie holds the session's id and the caller's key, encrypted. Every request checks both, so signing out and
//! revoking the key each end the session on every replica.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    body::Body,
    extract::{FromRequest, FromRequestParts, Request, State},
    http::{HeaderMap, Method, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use serde_json::json;
use url::form_urlencoded;
use uuid::Uuid;

use super::{
    form::Fields,
    render,
    seal::{LIFETIME, Seal},
};
use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::request,
    trust::Caller,
};

const COOKIE: &str = "skillgate_session";
/// Browsers drop a larger cookie.
const MAX_COOKIE_BYTES: usize = 4000;

/// What a cookie holds.
struct Session {
    id: String,
    key: String,
}

/// A request of someone who is signed in.
pub struct Visit {
    pub gateway: Arc<Gateway>,
    pub caller: Caller,
    /// What its forms must send back.
    pub token: String,
    pub seal: Seal,
    /// `None` on an open gateway, and for a request that sent its key in a header.
    pub session_id: Option<String>,
    /// Whether a click on another page of the console may have led here.
    pub has_referrer: bool,
}

/// A form that one of the console's pages has sent.
pub struct Posted(pub Visit, pub Fields);

impl Session {
    /// The session that the request's cookie names, unless it has ended.
    async fn find(gateway: &Gateway, seal: &Seal, headers: &HeaderMap) -> Result<Option<Self>, Failure> {
        let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        let cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        let opened = cookies.filter(|(name, _)| *name == COOKIE).find_map(|(_, value)| seal.open(COOKIE, value));
        let Some((id, key)) = opened.as_deref().and_then(|text| text.split_once(' ')) else { return Ok(None) };
        Ok(gateway.store.is_session_live(id).await?.then(|| Self { id: id.into(), key: key.into() }))
    }

    /// Returns the value of the new session's cookie.
    async fn start(gateway: &Gateway, seal: &Seal, key: &str) -> Result<String, Failure> {
        let id = Uuid::now_v7().to_string();
        let sealed = seal.close(COOKIE, &format!("{id} {key}"));
        if sealed.len() > MAX_COOKIE_BYTES {
            return Err(Failure::invalid("That token is too long for a cookie. Sign in with an API key."));
        }
        gateway.store.start_session(&id, LIFETIME).await?;
        Ok(sealed)
    }
}

async fn authenticate(gateway: &Gateway, headers: &HeaderMap, key: Option<&str>) -> Result<Caller, Failure> {
    let mut headers = headers.clone();
    if let Some(key) = key {
        let value = format!("Bearer {key}")
            .try_into()
            .map_err(|_| Failure::new(Code::Unauthenticated, "That is not a key."))?;
        headers.insert(header::AUTHORIZATION, value);
    }
    gateway.authenticator.authenticate(&headers).await
}

impl FromRequestParts<Arc<Gateway>> for Visit {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, gateway: &Arc<Gateway>) -> Result<Self, Response> {
        let seal = parts.extensions.get::<Seal>().expect("the console's router adds it");
        let session = Session::find(gateway, seal, &parts.headers).await;
        let session = session.map_err(|failure| render::refusal(gateway, "error.html", &failure, json!({})))?;
        let (session_id, key) = session.map(|session| (session.id, session.key)).unzip();
        match authenticate(gateway, &parts.headers, key.as_deref()).await {
            Ok(caller) => Ok(Self {
                gateway: gateway.clone(),
                token: seal.close("form", &caller.name),
                caller,
                seal: seal.clone(),
                session_id,
                has_referrer: parts.headers.contains_key(header::REFERER),
            }),
            Err(failure) if failure.code == Code::Unauthenticated => {
                let here =
                    parts.uri.path_and_query().filter(|_| parts.method == Method::GET).map_or("/ui", |it| it.as_str());
                let next: String = form_urlencoded::byte_serialize(here.as_bytes()).collect();
                Err(Redirect::to(&format!("/ui/login?next={next}")).into_response())
            }
            Err(failure) => Err(render::refusal(gateway, "error.html", &failure, json!({}))),
        }
    }
}

impl FromRequest<Arc<Gateway>> for Posted {
    type Rejection = Response;

    async fn from_request(request: Request, gateway: &Arc<Gateway>) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let visit = Visit::from_request_parts(&mut parts, gateway).await?;
        let fields = read_form(gateway, &parts.headers, body).await.map_err(|failure| visit.error(&failure))?;
        if visit.seal.open("form", fields.text("token")).as_deref() != Some(&*visit.caller.name) {
            return Err(visit.error(&foreign()));
        }
        Ok(Self(visit, fields))
    }
}

/// Browsers say where a form comes from. Behind a proxy, only `Sec-Fetch-Site` can be relied on to fit.
async fn read_form(gateway: &Gateway, headers: &HeaderMap, body: Body) -> Result<Fields, Failure> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let is_own = match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => ["same-origin", "none"].contains(&site),
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) == text("host"),
        (None, None) => true,
    };
    let bytes = request::bytes(body, headers, &gateway.config).await?;
    is_own.then(|| Fields::parse(&bytes)).ok_or_else(foreign)
}

fn foreign() -> Failure {
    Failure::new(
        Code::Forbidden,
        "This form has expired, or came from another site. Reload the page and send it again.",
    )
}

pub async fn ask(State(gateway): State<Arc<Gateway>>, query: Fields) -> Response {
    render::page(&gateway, "login.html", json!({"next": query.text("next")}))
}

pub async fn sign_in(
    State(gateway): State<Arc<Gateway>>,
    Extension(seal): Extension<Seal>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let mut next = "/ui".to_owned();
    let cookie = async {
        let fields = read_form(&gateway, &headers, body).await?;
        // Only a page of the console, or the form could send people anywhere.
        let is_own = |path: &&str| {
            (path.starts_with("/ui/") || path.starts_with("/ui?")) && path.bytes().all(|it| it.is_ascii_graphic())
        };
        next = fields.given("next").filter(is_own).unwrap_or("/ui").into();
        let key = fields.text("key").trim();
        authenticate(&gateway, &headers, Some(key)).await?;
        // The new cookie replaces this browser's old one, after which nobody could sign that session out.
        if let Some(replaced) = Session::find(&gateway, &seal, &headers).await? {
            gateway.store.end_session(&replaced.id).await?;
        }
        Session::start(&gateway, &seal, key).await
    };
    match cookie.await {
        Ok(sealed) => (set_cookie(&sealed, LIFETIME, &headers), Redirect::to(&next)).into_response(),
        Err(failure) => render::refusal(&gateway, "login.html", &failure, json!({"next": next})),
    }
}

pub async fn sign_out(headers: HeaderMap, Posted(visit, _): Posted) -> Response {
    if let Some(id) = &visit.session_id
        && let Err(error) = visit.gateway.store.end_session(id).await
    {
        return visit.error(&error.into());
    }
    (set_cookie("", Duration::ZERO, &headers), Redirect::to("/ui/login")).into_response()
}

/// `Lax`, so that a link from a chat opens its page.
fn set_cookie(value: &str, lifetime: Duration, headers: &HeaderMap) -> [(header::HeaderName, String); 1] {
    let says_https = |name: &&str| headers.get(*name).is_some_and(|value| value.as_bytes().starts_with(b"https"));
    let secure = if ["origin", "x-forwarded-proto"].iter().any(says_https) { "; Secure" } else { "" };
    let seconds = lifetime.as_secs();
    [(header::SET_COOKIE, format!("{COOKIE}={value}; Path=/ui; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"))]
}
