//! Decides which requests an open gateway (one without keys) accepts: those from this machine's programs, but none that
//! a skill, a web page or a proxy made.

use axum::http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{FORWARDED, HOST, ORIGIN},
};
use url::Url;

use crate::{
    client::is_loopback,
    envelope::{Code, Failure},
    text,
};

const SENDER_HEADER: HeaderName = HeaderName::from_static("skillgate-sender");

/// Marks a request that an open gateway must refuse, because it comes or may come from a skill.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sender {
    Skill,
    /// The connection could not be traced to its process, so it may be a skill's.
    Unknown,
}

impl Sender {
    /// Marks a request with a header. As a header, the mark reaches the authenticator by every way in, and travels with
    /// the request of an `http` skill to any gateway. A client that forges it only locks itself out.
    pub fn label(self, headers: &mut HeaderMap) {
        headers.insert(SENDER_HEADER, HeaderValue::from_static(if self == Self::Skill { "skill" } else { "unknown" }));
    }
}

/// Fails with `forbidden` unless an open gateway may serve the request.
pub fn require_local(headers: &HeaderMap, cors_origins: &[String]) -> Result<(), Failure> {
    let values = |name| headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()));

    match headers.get(SENDER_HEADER) {
        Some(sender) if sender == "skill" => {
            return Err(refusal("requests from skills", "Call other skills with `context.call`"));
        }
        Some(_) => {
            let what = "a connection that it cannot tell from those of its skills";
            return Err(refusal(what, "Connect from this machine and wait for the reply"));
        }
        None => {}
    }
    // This stops DNS rebinding: a page can point its own host name at 127.0.0.1, but cannot choose the Host header that
    // its browser sends.
    if let Some(host) = values(HOST).find(|host| !is_loopback(host)) {
        return Err(refusal(&format!("the host `{}`", text::clip(&host, 100)), "Use localhost or 127.0.0.1"));
    }
    if !is_known_origin(headers, cors_origins) {
        let what = format!("pages from `{}`", text::clip(&values(ORIGIN).collect::<String>(), 100));
        return Err(refusal(&what, "Add the origin to the `http.cors_origins` setting"));
    }
    if headers.contains_key(FORWARDED) || headers.contains_key("x-forwarded-for") {
        return Err(refusal("requests that a proxy forwarded", "Connect directly"));
    }
    Ok(())
}

/// Whether the request's `Origin` header is absent, is listed in `cors_origins`, or is the gateway's own on
/// loopback. Any other host name may be a page's own, which has been pointed at the gateway's address.
pub fn is_known_origin(headers: &HeaderMap, cors_origins: &[String]) -> bool {
    headers.get_all(ORIGIN).into_iter().all(|origin| {
        let own = headers.get(HOST).and_then(|host| host.to_str().ok()).filter(|host| is_loopback(host));
        let own = own.map(|host| format!("http://{host}"));
        origin.to_str().is_ok_and(|origin| own.iter().chain(cors_origins).any(|known| same_origin(known, origin)))
    })
}

fn same_origin(a: &str, b: &str) -> bool {
    // An origin whose scheme is not a web one, such as a browser extension's, can only be compared as text.
    (a == b && a != "null") || matches!((Url::parse(a), Url::parse(b)), (Ok(a), Ok(b)) if a.origin() == b.origin())
}

fn refusal(what: &str, remedy: &str) -> Failure {
    let message = format!(
        "This gateway has no keys yet, so it serves only its own machine and refuses {what}. \
         {remedy}, or make a key with `skillgate keys create`."
    );
    Failure::new(Code::Forbidden, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(headers: &[(&'static str, &str)]) -> bool {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        require_local(&headers, &["https://App.example/".into(), "*".into()]).is_ok()
    }

    #[test]
    fn accepts_only_loopback_hosts() {
        for host in ["localhost", "LOCALHOST:8080", "127.0.0.1:8080", "127.0.0.2", "[::1]:8080"] {
            assert!(accepts(&[("host", host)]), "{host}");
        }
        for host in ["site.example", "localhost.site.example", "127.0.0.1.site.example", "a@localhost", "0.0.0.0", ""] {
            assert!(!accepts(&[("host", host)]), "{host}");
        }
    }

    #[test]
    fn accepts_only_its_own_and_the_configured_origins() {
        let from = |origin| accepts(&[("host", "localhost:8080"), ("origin", origin)]);
        assert!(from("http://localhost:8080") && from("https://app.example"));
        for origin in ["http://localhost:3000", "http://app.example", "https://site.example", "null", ""] {
            assert!(!from(origin), "{origin}");
        }
    }
}
