//! Tells an MCP client where to sign in: the protected resource metadata of RFC 9728, and the challenge that points to
//! it.

use std::sync::Arc;

use axum::{
    Extension, Json,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::{
    config::{Issuer, base_url},
    envelope::{Code, Failure},
    settings::LiveSettings,
};

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

pub struct SignIn {
    public_url: Option<String>,
    settings: LiveSettings,
}

impl SignIn {
    pub fn new(settings: LiveSettings) -> anyhow::Result<Self> {
        Ok(Self { public_url: settings.config().http.public_base_url()?, settings })
    }

    /// Refuses a request, and says where a token is to be had if that would help.
    pub fn challenge(&self, failure: Failure, headers: &HeaderMap) -> Response {
        let error = match failure.code {
            // The issuer's keys cannot be had just now. After a 401 the client would send its user to sign in again.
            Code::Unauthenticated if failure.retryable => {
                return (StatusCode::SERVICE_UNAVAILABLE, failure).into_response();
            }
            Code::Unauthenticated if !headers.contains_key(header::AUTHORIZATION) => "",
            Code::Unauthenticated => r#"error="invalid_token", "#,
            Code::Forbidden => r#"error="insufficient_scope", "#,
            _ => return failure.into_response(),
        };
        let mut response = failure.into_response();
        if let Some(base) = self.gateway_url(headers).filter(|_| !self.settings.config().oidc.is_empty()) {
            let challenge = format!(r#"Bearer {error}resource_metadata="{base}{METADATA_PATH}/mcp""#);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge.try_into().expect("a URL fits a header"));
        }
        response
    }

    /// The gateway's address as the client knows it. A proxy's headers are believed, since a client that forges them
    /// misleads only itself.
    fn gateway_url(&self, headers: &HeaderMap) -> Option<String> {
        // Each proxy appends to a list, so its first item is what the client asked for.
        let first = |name: &str| Some(headers.get(name)?.to_str().ok()?.split(',').next()?.trim());
        let forwarded = |wanted: &str| {
            let mut pairs = first("forwarded")?.split(';').filter_map(|pair| pair.trim().split_once('='));
            pairs.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim_matches('"'))
        };
        self.public_url.clone().or_else(|| {
            let scheme = forwarded("proto").or_else(|| first("x-forwarded-proto")).unwrap_or("http");
            let host = forwarded("host").or_else(|| first("x-forwarded-host")).or_else(|| first("host"))?;
            let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
            let port =
                first("x-forwarded-port").filter(|_| !has_port).map(|port| format!(":{port}")).unwrap_or_default();
            let prefix = first("x-forwarded-prefix").unwrap_or_default().trim_start_matches('/');
            base_url(&format!("{scheme}://{host}{port}/{prefix}"))
        })
    }
}

/// Clients ask for this with `/mcp` appended and without. Behind a proxy, the path may have that proxy's prefix too.
pub async fn metadata(Extension(sign_in): Extension<Arc<SignIn>>, headers: HeaderMap) -> Result<Response, Failure> {
    let config = sign_in.settings.config();
    if config.oidc.is_empty() {
        let message = "This gateway has no sign-in, because its `oidc` setting is empty. Send a key as `Authorization: Bearer KEY`.";
        return Err(Failure::new(Code::NotFound, message));
    }
    let unknown =
        || Failure::invalid("The request's headers do not give this gateway's address. Set `http.public_url`.");
    let resource = sign_in.gateway_url(&headers).ok_or_else(unknown)? + "/mcp";
    // Clients take the first server, and ask it for a token whose audience is the resource.
    let mut issuers: Vec<_> = config.oidc.iter().collect();
    issuers.sort_by_key(|issuer| issuer.audience != resource);
    let mut servers = Vec::new();
    for Issuer { issuer, .. } in &issuers {
        if !servers.contains(&issuer) {
            servers.push(issuer);
        }
    }
    let mut document = json!({
        "resource": resource,
        "resource_name": "Skillgate",
        "authorization_servers": servers,
        "bearer_methods_supported": ["header"],
    });
    if !issuers[0].scopes.is_empty() {
        document["scopes_supported"] = json!(issuers[0].scopes);
    }
    // The document depends on the request's headers, so no cache may give it to another client.
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(document)).into_response())
}
