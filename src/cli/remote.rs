//! The HTTP client of the commands that talk to a running gateway, and its `--url` and `--key` flags.

use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;
use url::Url;

use crate::client;

#[derive(Args)]
pub struct RemoteGateway {
    /// The gateway's address [default: http://127.0.0.1:8080]
    #[arg(long, env = "SKILLGATE_URL", global = true)]
    url: Option<String>,
    /// An API key or a token [default: SKILLGATE_ADMIN_KEY, if that is set]
    #[arg(long, env = "SKILLGATE_KEY", hide_env_values = true, global = true)]
    key: Option<String>,
    #[arg(skip)]
    client: OnceLock<Client>,
}

impl RemoteGateway {
    pub fn new(url: String, key: String) -> Self {
        Self { url: Some(url), key: Some(key), client: OnceLock::new() }
    }

    /// Whether a flag or a variable says where the gateway is.
    pub fn is_named(&self) -> bool {
        self.url.is_some()
    }

    fn url(&self) -> &str {
        self.url.as_deref().unwrap_or("http://127.0.0.1:8080")
    }

    /// Starts a request that carries the key. Each item of `path` is escaped as one segment.
    pub fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let address = if self.url().contains("://") { self.url().into() } else { format!("http://{}", self.url()) };
        let mut url = Url::parse(&address).context("--url is not an address such as http://127.0.0.1:8080")?;
        url.path_segments_mut().ok().context("--url has no host")?.pop_if_empty().extend(path);
        if self.client.get().is_none() {
            _ = self.client.set(client::builder_for(&url).build()?);
        }
        let request = self.client.get().expect("it was just set").request(method, url);
        let key = self.key.clone().or_else(|| std::env::var("SKILLGATE_ADMIN_KEY").ok());
        Ok(key.iter().filter(|key| !key.is_empty()).fold(request, |request, key| request.bearer_auth(key.trim())))
    }

    /// Sends the request. If nothing listens at the address, the error says how to start a gateway.
    async fn send_raw(&self, request: RequestBuilder) -> Result<Response> {
        match request.send().await {
            Err(error) if error.is_connect() => {
                let cause = anyhow::Error::from(error).root_cause().to_string();
                bail!("no gateway answers at {} ({cause}). Start one with `skillgate serve`, or pass --url", self.url())
            }
            response => Ok(response?),
        }
    }

    async fn read_json(&self, response: Response) -> Result<Value> {
        let status = response.status();
        let body = response.json().await.map(|crate::json::exact::Exact(body)| body);
        body.with_context(|| format!("{} answered {status}, and not as Skillgate does", self.url()))
    }

    /// Returns whether the reply's status is a success, and the reply's JSON in either case.
    pub async fn send_unchecked(&self, request: RequestBuilder) -> Result<(bool, Value)> {
        let response = self.send_raw(request).await?;
        Ok((response.status().is_success(), self.read_json(response).await?))
    }

    /// Returns a successful reply with its body unread. Any other reply becomes an error with the gateway's message.
    pub async fn send_streaming(&self, request: RequestBuilder) -> Result<Response> {
        let response = self.send_raw(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let error = self.read_json(response).await?["error"].take();
        ensure!(error["code"] != "unauthenticated", "the gateway needs a valid key: pass --key, or set SKILLGATE_KEY");
        bail!("{}", error["message"].as_str().unwrap_or("the gateway refused"))
    }

    /// Returns the JSON of a successful reply. Any other reply becomes an error with the gateway's message.
    pub async fn send(&self, request: RequestBuilder) -> Result<Value> {
        self.read_json(self.send_streaming(request).await?).await
    }

    /// Reads pages of a list until it has `limit` items. Returns them, and the cursor of the rest if there are more.
    pub async fn list(
        &self,
        path: &str,
        filters: &[(String, String)],
        limit: usize,
    ) -> Result<(Vec<Value>, Option<String>)> {
        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let request =
                self.request(Method::GET, &[path])?.query(filters).query(&[("limit", (limit - items.len()).min(1000))]);
            let mut page = self.send(request.query(&[("cursor", &cursor)])).await?;
            items.append(page["items"].as_array_mut().context("the reply has no `items`")?);
            cursor = page["next_cursor"].as_str().map(String::from);
            if cursor.is_none() || items.len() >= limit {
                return Ok((items, cursor));
            }
        }
    }
}

/// The query of a list, from those of a command's filters that were given.
pub fn given_filters<const N: usize>(named: [(&str, Option<impl ToString>); N]) -> Vec<(String, String)> {
    named.into_iter().filter_map(|(name, value)| Some((name.into(), value?.to_string()))).collect()
}
