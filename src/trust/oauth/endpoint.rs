//! Asks a token endpoint for a token with the client credentials grant, which is section 4.4 of RFC 6749.

use std::{sync::Mutex, time::Duration};

use anyhow::{Context, ensure};
use percent_encoding::utf8_percent_encode;
use reqwest::{
    Client, StatusCode,
    header::{ACCEPT, CONTENT_TYPE},
};
use serde_json::Value;
use url::{Url, form_urlencoded::Serializer};

use crate::{
    client,
    config::{ClientAuth, OAuthClient},
    text::{RESERVED, clip},
    trust::{mask::Mask, secret_value::SecretValue},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 256 * 1024;
const MAX_REPLY_NESTING: usize = 32;
/// The life of a token whose server states none. It is short, because not every skill reports a 401.
const ASSUMED_LIFETIME: Duration = Duration::from_mins(5);
const MAX_LIFETIME: Duration = Duration::from_hours(24);

pub struct TokenEndpoint {
    settings: OAuthClient,
    url: Url,
    /// It follows no redirects, which would take the client's secret elsewhere.
    client: Client,
    pub client_secret: SecretValue,
    /// The way that the server has last accepted, which is tried first.
    accepted_auth: Mutex<ClientAuth>,
}

pub struct IssuedToken {
    pub value: String,
    pub lifetime: Duration,
}

impl TokenEndpoint {
    pub fn new(settings: &OAuthClient) -> anyhow::Result<Self> {
        let url = Url::parse(settings.token_url.trim()).ok().filter(client::is_web_url);
        let url = url.context("`token_url` must be an https:// address")?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "`token_url` may have no user or password; use `client_id` and `client_secret_env`"
        );
        ensure!(
            url.scheme() == "https" || client::is_loopback(url.authority()),
            "`token_url` needs https beyond loopback, because the client's secret is sent to it"
        );
        let client_secret = SecretValue::new(settings.client_secret_env.as_ref(), settings.client_secret_file.as_ref())
            .context("`oauth` needs either `client_secret_env` or `client_secret_file`, and not both")?;
        let mut builder = client::builder_for(&url).timeout(TIMEOUT);
        if let Some(file) = &settings.ca_file {
            builder = client::trust_only(builder, file)?;
        }
        let accepted_auth = settings.client_auth.unwrap_or(ClientAuth::Basic).into();
        Ok(Self { settings: settings.clone(), url, client: builder.build()?, client_secret, accepted_auth })
    }

    /// The error says what went wrong, and holds no secret.
    pub async fn request(&self) -> Result<IssuedToken, String> {
        let secret = self.client_secret.read().map_err(|_| "the client's secret has no value")?;
        let auth = *self.accepted_auth.lock().unwrap();
        let (status, reply) = self.post(auth, &secret).await?;
        if status.is_success() {
            return read_token(&reply);
        }
        // Servers differ in where they look for the secret, and in how they say that they have not found it.
        if self.settings.client_auth.is_none() && matches!(status.as_u16(), 400 | 401 | 403) {
            let other = if auth == ClientAuth::Basic { ClientAuth::Post } else { ClientAuth::Basic };
            if let Ok((status, reply)) = self.post(other, &secret).await
                && status.is_success()
            {
                *self.accepted_auth.lock().unwrap() = other;
                return read_token(&reply);
            }
        }
        Err(self.describe_refusal(status, &reply, secret))
    }

    /// Returns the reply's status and its JSON, which is null if it has none.
    async fn post(&self, auth: ClientAuth, secret: &str) -> Result<(StatusCode, Value), String> {
        let mut request = self.client.post(self.url.clone()).body(self.form(auth, secret));
        request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").header(ACCEPT, "application/json");
        if auth == ClientAuth::Basic {
            request = request.basic_auth(encode(&self.settings.client_id), Some(encode(secret)));
        }
        let (mut response, mut body) = (request.send().await.map_err(describe_error)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(describe_error)? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err("the token endpoint's reply is larger than 256 KiB".into());
            }
            body.extend(chunk);
        }
        Ok((response.status(), crate::json::parse(&body, MAX_REPLY_NESTING).unwrap_or_default()))
    }

    fn form(&self, auth: ClientAuth, secret: &str) -> String {
        let OAuthClient { client_id, scope, audience, resource, .. } = &self.settings;
        let mut form = Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials")
            .extend_pairs((!scope.is_empty()).then(|| ("scope", scope.join(" "))))
            .extend_pairs(audience.iter().map(|audience| ("audience", audience)))
            .extend_pairs(resource.iter().map(|resource| ("resource", resource)));
        if auth == ClientAuth::Post {
            form.append_pair("client_id", client_id).append_pair("client_secret", secret);
        }
        form.finish()
    }

    /// Only the two fields that OAuth defines for an error are quoted, and a server may repeat the secret in those.
    fn describe_refusal(&self, status: StatusCode, reply: &Value, secret: String) -> String {
        let said: Vec<_> = ["error", "error_description"].iter().filter_map(|field| reply[field].as_str()).collect();
        let (mut said, basic) = (said.join(": "), [encode(&self.settings.client_id), encode(&secret)].join(":"));
        Mask::new([basic, secret]).excerpt(&mut said);
        let detail = match said.as_str() {
            _ if status.is_redirection() => ", and redirects are not followed".into(),
            "" => String::new(),
            said => format!(" ({})", clip(said, 200)),
        };
        format!("the token endpoint answered {status}{detail}")
    }
}

/// OAuth has the client's id and secret encoded as in a form before they go into a Basic header.
fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

fn describe_error(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "the token endpoint did not answer in time".into();
    }
    let cause = client::root_cause(error);
    let advice = "; a private endpoint needs a certificate from an authority, and that authority's own in `ca_file`";
    format!("the token endpoint cannot be reached ({cause}){}", if cause.contains("certificate") { advice } else { "" })
}

fn read_token(reply: &Value) -> Result<IssuedToken, String> {
    let fits_a_header = |token: &&str| !token.trim().is_empty() && token.bytes().all(|it| matches!(it, b' '..=b'~'));
    let value = reply["access_token"].as_str().filter(fits_a_header);
    let value = value.ok_or("the token endpoint's reply has no usable `access_token`")?;
    let expires_in = &reply["expires_in"];
    let seconds = expires_in.as_f64().or_else(|| expires_in.as_str()?.trim().parse().ok());
    // Some servers write 0 or -1 for a token that does not expire.
    let lifetime = seconds.filter(|seconds| *seconds > 0.0).map(|seconds| seconds.min(MAX_LIFETIME.as_secs_f64()));
    Ok(IssuedToken { value: value.into(), lifetime: lifetime.map_or(ASSUMED_LIFETIME, Duration::from_secs_f64) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lifetime_is_read_in_every_form_that_servers_give_it() {
        for (expires_in, seconds) in [
            (json!(60), 60),
            (json!("3599"), 3599),
            (json!(1e30), 86_400),
            (json!(null), 300),
            (json!(0), 300),
            (json!(-1), 300),
            (json!("NaN"), 300),
        ] {
            let token = read_token(&json!({"access_token": "t", "expires_in": expires_in})).unwrap();
            assert_eq!(token.lifetime.as_secs(), seconds, "{expires_in}");
        }
    }

    #[test]
    fn a_token_that_no_header_can_hold_is_refused() {
        for token in [json!(null), json!(""), json!("a\r\nb"), json!(7)] {
            assert!(read_token(&json!({"access_token": token})).is_err(), "{token}");
        }
    }
}
