//! The end user's own credentials, which come in a request's headers and last only as long as its calls.

use std::{collections::BTreeMap, fmt, sync::Arc};

use anyhow::{Context, ensure};
use axum::http::{HeaderMap, HeaderName};

use super::mask::Mask;
use crate::{
    config::SecretGrant,
    envelope::Failure,
    json::JsonText,
    text::{MASK, is_in},
};

const MAX_VALUE_BYTES: usize = 16 * 1024;
/// These headers hold a credential for the gateway itself, or for a proxy in front of it.
const GATEWAY_CREDENTIALS: &str = "authorization proxy-authorization cookie";
/// The gateway acts on these headers, and stores or logs some of them.
const GATEWAY_HEADERS: &str = "x-on-behalf-of x-conversation-id x-request-id x-allow-skills idempotency-key prefer \
    traceparent tracestate host origin referer accept connection transfer-encoding user-agent forwarded \
    x-forwarded-for x-forwarded-host x-forwarded-proto x-forwarded-prefix last-event-id skillgate-sender";
const GATEWAY_PREFIXES: [&str; 3] = ["content-", "mcp-", "sec-"];
/// The words that clients put before a token, as they would in `Authorization`.
const SCHEMES: &str = "bearer basic token";

/// The headers that the `secrets` setting names.
pub(super) struct CredentialHeaders(Vec<HeaderName>);

/// The credentials of one request, by header. It is cheap to clone.
#[derive(Clone, Default)]
pub struct UserCredentials(Option<Arc<Sent>>);

struct Sent {
    values: BTreeMap<String, String>,
    mask: Mask,
}

/// Checks the `header` of a grant.
pub(super) fn header_name(header: &str) -> anyhow::Result<HeaderName> {
    let name = HeaderName::try_from(header).ok().with_context(|| format!("{header:?} is not the name of a header"))?;
    let advice = "choose a header of its own, such as X-User-Token";
    ensure!(
        !is_in(GATEWAY_CREDENTIALS, name.as_str()),
        "`{header}` holds the caller's credential for the gateway, which no skill may get; {advice}"
    );
    ensure!(
        !is_in(GATEWAY_HEADERS, name.as_str()) && !GATEWAY_PREFIXES.iter().any(|it| name.as_str().starts_with(it)),
        "`{header}` has a meaning for the gateway; {advice}"
    );
    Ok(name)
}

impl CredentialHeaders {
    pub fn new(grants: &[SecretGrant]) -> anyhow::Result<Self> {
        grants.iter().filter_map(|grant| grant.header.as_deref()).map(header_name).collect::<Result<_, _>>().map(Self)
    }

    /// A header that is empty, or that has only a scheme, counts as absent. No error shows a value.
    pub fn read(&self, headers: &HeaderMap) -> Result<UserCredentials, Failure> {
        let mut values = BTreeMap::new();
        for name in &self.0 {
            let invalid = |problem: &str| Failure::invalid(format!("The header {name} {problem}."));
            let mut lines = headers.get_all(name).into_iter();
            let Some(first) = lines.next() else { continue };
            if lines.any(|other| other != first) {
                return Err(invalid("is given twice, with different values"));
            } else if first.len() > MAX_VALUE_BYTES {
                return Err(invalid("may have at most 16 KiB"));
            }
            let value = str::from_utf8(first.as_bytes()).map_err(|_| invalid("must be UTF-8"))?.trim();
            if !value.is_empty() && !is_scheme(value) {
                values.insert(name.to_string(), value.to_owned());
            }
        }
        Ok(UserCredentials((!values.is_empty()).then(|| {
            // An upstream that quotes the token leaves its scheme out.
            let forms = values.values().flat_map(|value| [value.as_str(), without_scheme(value)]);
            Arc::new(Sent { mask: Mask::new(forms.map(String::from)), values })
        })))
    }
}

fn is_scheme(word: &str) -> bool {
    is_in(SCHEMES, &word.to_ascii_lowercase())
}

fn without_scheme(value: &str) -> &str {
    value.split_once(' ').filter(|(scheme, _)| is_scheme(scheme)).map_or(value, |(_, token)| token.trim_start())
}

impl UserCredentials {
    pub(super) fn get(&self, header: &HeaderName) -> Option<&String> {
        self.0.as_ref()?.values.get(header.as_str())
    }

    /// Each header's name and value, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().flat_map(|sent| &sent.values)
    }

    /// The mask of all of them, if the request has any.
    pub fn mask(&self) -> Option<&Mask> {
        self.0.as_ref().map(|sent| &sent.mask)
    }

    /// The values that `mask` searches for.
    pub fn masked_values(&self) -> impl Iterator<Item = String> {
        self.mask().into_iter().flat_map(Mask::values).cloned()
    }

    pub fn mask_json(&self, json: &mut JsonText) {
        self.mask().map(|mask| mask.json(json));
    }

    pub fn masked_text(&self, text: &str) -> String {
        let mut text = text.to_owned();
        self.mask().inspect(|mask| mask.excerpt(&mut text));
        text
    }
}

impl fmt::Debug for UserCredentials {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_map().entries(self.iter().map(|(name, _)| (name, MASK))).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &[&str]) -> Result<UserCredentials, Failure> {
        let name = header_name("X-User-Token").unwrap();
        let headers = lines.iter().map(|line| (name.clone(), line.parse().unwrap())).collect();
        CredentialHeaders(vec![name]).read(&headers)
    }

    #[test]
    fn a_header_without_a_token_is_absent_and_one_with_two_is_refused() {
        for lines in [&[][..], &[""], &["Bearer "]] {
            assert!(read(lines).unwrap().mask().is_none(), "{lines:?}");
        }
        assert_eq!(read(&["abcdef", "abcdef"]).unwrap().iter().count(), 1);
        assert!(!read(&["abcdef", "uvwxyz"]).unwrap_err().message.contains("abcdef"));
    }

    #[test]
    fn a_token_is_masked_with_and_without_its_scheme_and_never_printed() {
        let credentials = read(&["Bearer abcdef"]).unwrap();
        assert_eq!(credentials.masked_text("Bearer abcdef, abcdef"), "***, ***");
        assert!(!format!("{credentials:?}").contains("abcdef"));
    }
}
