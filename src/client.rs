//! How the gateway and its commands send HTTP requests.

use std::{fs, net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, Result};
use axum::http::uri::Authority;
use chrono::{DateTime, NaiveDateTime, Utc};
use reqwest::{
    Certificate, ClientBuilder,
    header::{DATE, HeaderMap, RETRY_AFTER},
};
use url::Url;

/// A longer `Retry-After` is shortened to this.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);

/// Starts a client that neither retries nor follows redirects. It must never send a request twice by itself, since that
/// request may be a write.
pub fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("skillgate/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(Duration::from_secs(5))
        // Idle connections are dropped sooner than servers drop them, because a write that is sent just as a server
        // closes the connection would be in doubt.
        .pool_idle_timeout(Duration::from_millis(1500))
}

/// The innermost cause of a request's failure. It leaves out the URL, which may hold a secret.
pub fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

/// Starts a client for one server. If the server is on loopback, proxies are bypassed, since they could not reach it.
pub fn builder_for(url: &Url) -> ClientBuilder {
    if is_loopback(url.authority()) { builder().no_proxy() } else { builder() }
}

/// Has a client trust the authorities in a PEM file, in place of the system's.
pub fn trust_only(builder: ClientBuilder, file: &Path) -> Result<ClientBuilder> {
    let pem = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let authorities = Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
    Ok(builder.tls_certs_only(authorities.with_context(|| format!("{} holds no PEM certificate", file.display()))?))
}

/// Whether a `host` or `host:port` is `localhost` or a loopback address. The name is not resolved.
pub fn is_loopback(authority: &str) -> bool {
    let Ok(parsed) = authority.parse::<Authority>() else { return false };
    let host = parsed.host().trim_matches(['[', ']']);
    let is_local = host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback());
    is_local && !authority.contains('@')
}

pub fn is_web_url(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Appends `path` to the URL `base`, which people also write with a closing slash or with the path already there.
/// Returns `None` if `base` is not a URL with a host.
pub fn endpoint_url(base: &str, path: &str) -> Option<Url> {
    let mut url = Url::parse(base.trim()).ok().filter(Url::has_host)?;
    let start = url.path().trim_end_matches('/').trim_end_matches(&format!("/{path}")).to_owned();
    url.set_path(&format!("{start}/{path}"));
    Some(url)
}

/// The pause that a response asks for.
pub fn retry_after(headers: &HeaderMap, now: DateTime<Utc>) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let value = header(RETRY_AFTER)?;
    let pause = match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        // A date is compared with the service's own clock, which may differ from the gateway's.
        Err(_) => (http_date(value)? - header(DATE).and_then(http_date).unwrap_or(now)).to_std().unwrap_or_default(),
    };
    Some(pause.min(MAX_RETRY_AFTER))
}

fn http_date(text: &str) -> Option<DateTime<Utc>> {
    let formats = ["%a, %d %b %Y %T GMT", "%A, %d-%b-%y %T GMT", "%a %b %e %T %Y"];
    formats.iter().find_map(|format| NaiveDateTime::parse_from_str(text, format).ok()).map(|time| time.and_utc())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = http_date("Thu, 01 Jan 2026 00:00:00 GMT").unwrap();
        for (value, seconds) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 2026 00:01:00 GMT", Some(60)),
            ("Thursday, 01-Jan-26 00:01:00 GMT", Some(60)),
            ("Thu Jan  1 00:01:00 2026", Some(60)),
            ("Wed, 31 Dec 2025 00:00:00 GMT", Some(0)),
            ("99999999999", Some(86_400)),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, value.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
