//! Signing in, and telling the console's own forms from another site's.
//!
//! The cookie holds the key, encrypted. So any replica can read it, and a key that is revoked ends its sessions.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use axum::{
    Extension,
    body::Body,
    extract::{FromRequest, FromRequestParts, Request, State},
    http::{HeaderMap, Method, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use chrono::Utc;
use serde_json::json;
use url::form_urlencoded;

use super::{form::Fields, render};
use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::request,
    trust::Caller,
};

const COOKIE: &str = "skillgate_session";
const LIFETIME: Duration = Duration::from_hours(12);
/// Browsers drop a larger cookie.
const MAX_COOKIE_BYTES: usize = 4000;

#[derive(Clone)]
pub struct Seal(Arc<LessSafeKey>);

/// A request of someone who is signed in.
pub struct Visit {
    pub gateway: Arc<Gateway>,
    pub caller: Caller,
    /// What its forms must send back.
    pub token: String,
    pub has_session: bool,
}

/// A form that one of the console's pages has sent.
pub struct Posted(pub Visit, pub Fields);

impl Seal {
    pub fn new(gateway: &Gateway) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, &gateway.calls.derive_key("console")).expect("the key has 256 bits");
        Self(Arc::new(LessSafeKey::new(key)))
    }

    /// What is sealed for one purpose opens for no other.
    fn close(&self, purpose: &str, text: &str) -> String {
        let (mut nonce, expires) = ([0; NONCE_LEN], (Utc::now() + LIFETIME).timestamp());
        getrandom::fill(&mut nonce).expect("the system has random numbers");
        let mut sealed = format!("{expires} {text}").into_bytes();
        let closed =
            self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut sealed);
        closed.expect("the text is short");
        BASE64.encode([&nonce[..], &sealed].concat())
    }

    fn open(&self, purpose: &str, sealed: &str) -> Option<String> {
        let mut bytes = BASE64.decode(sealed).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk_mut()?;
        let plain = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), sealed).ok()?;
        let (expires, text) = str::from_utf8(plain).ok()?.split_once(' ')?;
        (Utc::now().timestamp() < expires.parse().ok()?).then(|| text.into())
    }
}

fn seal_of(parts: &Parts) -> &Seal {
    parts.extensions.get().expect("the console's router adds it")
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
        let seal = seal_of(parts);
        let lines =
            parts.headers.get_all(header::COOKIE).into_iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        let mut cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        let key = cookies.find_map(|(name, value)| seal.open(COOKIE, value).filter(|_| name == COOKIE));
        match authenticate(gateway, &parts.headers, key.as_deref()).await {
            Ok(caller) => Ok(Self {
                gateway: gateway.clone(),
                token: seal.close("form", &caller.name),
                caller,
                has_session: key.is_some(),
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
        if seal_of(&parts).open("form", fields.text("token")).as_deref() != Some(&*visit.caller.name) {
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
        let sealed = Some(seal.close(COOKIE, key)).filter(|sealed| sealed.len() <= MAX_COOKIE_BYTES);
        sealed.ok_or_else(|| Failure::invalid("That token is too long for a cookie. Sign in with an API key."))
    };
    match cookie.await {
        Ok(sealed) => (set_cookie(&sealed, LIFETIME, &headers), Redirect::to(&next)).into_response(),
        Err(failure) => render::refusal(&gateway, "login.html", &failure, json!({"next": next})),
    }
}

pub async fn sign_out(headers: HeaderMap, _: Posted) -> Response {
    (set_cookie("", Duration::ZERO, &headers), Redirect::to("/ui/login")).into_response()
}

/// `Lax`, so that a link from a chat opens its page.
fn set_cookie(value: &str, lifetime: Duration, headers: &HeaderMap) -> [(header::HeaderName, String); 1] {
    let says_https = |name: &&str| headers.get(*name).is_some_and(|value| value.as_bytes().starts_with(b"https"));
    let secure = if ["origin", "x-forwarded-proto"].iter().any(says_https) { "; Secure" } else { "" };
    let seconds = lifetime.as_secs();
    [(header::SET_COOKIE, format!("{COOKIE}={value}; Path=/ui; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"))]
}
