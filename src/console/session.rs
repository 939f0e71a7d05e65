//! The session of someone who has signed in to the console.
//!
//! The cookie holds the session's id and a secret. The session's row holds the caller's key, encrypted under that
//! secret, since an OIDC token can be too long for a cookie or for a proxy's limit on headers. Every request checks the
//! row and the key, so signing out and revoking the key each end the session on every replica.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use hex::FromHex;
use uuid::Uuid;

use super::seal::{LIFETIME, Seal};
use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::request::end_user,
    trust::Caller,
};

const COOKIE_NAME: &str = "skillgate_session";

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
        let Some((id, digits)) = decrypted.as_deref().and_then(|text| text.split_once(' ')) else { return Ok(None) };
        let Ok(secret) = <[u8; 32]>::from_hex(digits) else { return Ok(None) };
        let sealed_key = gateway.store.session_key(id).await?;
        let key = sealed_key.and_then(|sealed| Seal::with_secret(&secret).decrypt(id, &sealed));
        Ok(key.map(|key| Self { id: id.into(), key }))
    }

    /// Records a new session in the database, and returns the value for its cookie.
    pub async fn start(gateway: &Gateway, seal: &Seal, key: &str) -> Result<String, Failure> {
        let (id, mut secret) = (Uuid::now_v7().to_string(), [0; 32]);
        getrandom::fill(&mut secret).expect("the system has random numbers");
        gateway.store.start_session(&id, &Seal::with_secret(&secret).encrypt(&id, key), LIFETIME).await?;
        Ok(seal.encrypt(COOKIE_NAME, &format!("{id} {}", hex::encode(secret))))
    }

    /// Ends the session that the request's cookie names, if there is one.
    pub async fn end(gateway: &Gateway, seal: &Seal, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(session) = Self::find(gateway, seal, headers).await? else { return Ok(()) };
        Ok(gateway.store.end_session(&session.id).await?)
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
    let caller = gateway.authenticate(&headers).await?.caller;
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
