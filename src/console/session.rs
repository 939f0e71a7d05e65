//! The session of someone who has signed in to the console.
//!
//! The cookie holds the session's id and the caller's key, encrypted. Every request checks both, so signing out and
//! revoking the key each end the session on every replica.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use uuid::Uuid;

use super::seal::{LIFETIME, Seal};
use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::request::end_user,
    trust::Caller,
};

const COOKIE_NAME: &str = "skillgate_session";
/// Browsers drop a larger cookie.
const MAX_COOKIE_BYTES: usize = 4000;

/// The decrypted content of a session cookie.
pub struct Session {
    pub id: String,
    /// The API key or token with which the caller signed in.
    pub key: String,
}

impl Session {
    /// Returns the session that the request's cookie names, unless it has ended.
    pub async fn find(gateway: &Gateway, seal: &Seal, headers: &HeaderMap) -> Result<Option<Self>, Failure> {
        let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        let cookies = lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        let decrypted =
            cookies.filter(|(name, _)| *name == COOKIE_NAME).find_map(|(_, value)| seal.decrypt(COOKIE_NAME, value));
        let Some((id, key)) = decrypted.as_deref().and_then(|text| text.split_once(' ')) else { return Ok(None) };
        Ok(gateway.store.is_session_live(id).await?.then(|| Self { id: id.into(), key: key.into() }))
    }

    /// Records a new session in the database, and returns the value for its cookie.
    pub async fn start(gateway: &Gateway, seal: &Seal, key: &str) -> Result<String, Failure> {
        let id = Uuid::now_v7().to_string();
        let sealed = seal.encrypt(COOKIE_NAME, &format!("{id} {key}"));
        if sealed.len() > MAX_COOKIE_BYTES {
            return Err(Failure::invalid("That token is too long for a cookie. Sign in with an API key."));
        }
        gateway.store.start_session(&id, LIFETIME).await?;
        Ok(sealed)
    }
}

/// Authenticates as the REST API does. A `key` takes the place of the request's `Authorization` header.
/// The console acts for no end user but the caller's own, and refuses such a caller if it names another.
pub async fn authenticate(gateway: &Gateway, headers: &HeaderMap, key: Option<&str>) -> Result<Caller, Failure> {
    let mut headers = headers.clone();
    if let Some(key) = key {
        let value = format!("Bearer {key}")
            .try_into()
            .map_err(|_| Failure::new(Code::Unauthenticated, "That is not a key."))?;
        headers.insert(header::AUTHORIZATION, value);
    }
    let caller = gateway.authenticator.authenticate(&headers).await?;
    end_user(&caller, &headers)?;
    Ok(caller)
}

/// Builds the `Set-Cookie` header. The cookie is `SameSite=Lax` rather than `Strict`, so that a link from another site,
/// such as a chat, opens its page without another sign-in.
pub fn set_cookie(value: &str, lifetime: Duration, headers: &HeaderMap) -> [(header::HeaderName, String); 1] {
    let says_https = |name: &&str| headers.get(*name).is_some_and(|value| value.as_bytes().starts_with(b"https"));
    let secure = if ["origin", "x-forwarded-proto"].iter().any(says_https) { "; Secure" } else { "" };
    let seconds = lifetime.as_secs();
    [(
        header::SET_COOKIE,
        format!("{COOKIE_NAME}={value}; Path=/ui; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"),
    )]
}
