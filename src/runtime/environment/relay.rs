//! Keeps the password of a Python index from build code, which can read all that its installer was given.
//!
//! The installer is sent to a relay on loopback instead, with a password that lasts for one install. The relay adds the
//! real one, and passes on only requests that read.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use regex::Regex;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};
use url::{Position, Url};

use super::settings::{InstallerSettings, SOURCE_VARIABLES, without_index_name};
use crate::{client, program};

const USER: &str = "installer";
/// The largest page of an index that is relayed. A page is held in memory while its links are rewritten.
const MAX_PAGE_BYTES: usize = 64 << 20;
/// The variables that name a file of certificate authorities.
const CA_VARIABLES: [&str; 3] = ["PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// The relays of one install. Dropping it stops them.
#[derive(Default)]
pub struct Relays(Vec<(Arc<Relay>, DropGuard)>);

/// A server on loopback that forwards to one index.
struct Relay {
    client: reqwest::Client,
    /// The index's origin, with its user and password.
    origin_with_login: String,
    index_origin: String,
    /// Matches the start of a link to the index.
    index_link: Regex,
    /// The relay's own host and port.
    address: String,
    /// The password that the installer must give the relay.
    password: String,
    /// Why the index last failed to answer. An installer would show only the relay's status code.
    failure: Mutex<Option<String>>,
}

impl Relays {
    /// Starts a relay for each package source in `settings` that has credentials, and points the setting at the relay.
    pub async fn start(settings: &mut InstallerSettings) -> anyhow::Result<Self> {
        let mut relays = Self::default();
        for name in SOURCE_VARIABLES {
            let mut items = settings.list(name);
            for item in &mut items {
                let written = without_index_name(item);
                let url = Url::parse(written).ok().filter(client::is_web_url);
                let Some(url) = url.filter(|url| program::credentials(url).is_some()) else { continue };
                let relay = relays.relay_for(&url, settings).await?;
                let relayed =
                    format!("http://{USER}:{}@{}{}", relay.password, relay.address, &url[Position::BeforePath..]);
                *item = item.replace(written, &relayed);
            }
            settings.set_list(name, items);
        }
        // The installer must reach the relays without going through a proxy.
        let no_proxy = settings.get("no_proxy").or(settings.get("NO_PROXY"));
        if !relays.0.is_empty() && no_proxy != Some("*") {
            let no_proxy = no_proxy.into_iter().chain(["127.0.0.1"]).collect::<Vec<_>>().join(",");
            ["no_proxy", "NO_PROXY"].iter().for_each(|name| settings.set(name, &no_proxy));
        }
        Ok(relays)
    }

    async fn relay_for(&mut self, index: &Url, settings: &InstallerSettings) -> anyhow::Result<Arc<Relay>> {
        let origin_with_login = &index[..Position::BeforePath];
        if let Some((relay, _)) = self.0.iter().find(|(relay, _)| relay.origin_with_login == origin_with_login) {
            return Ok(relay.clone());
        }
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (index_origin, mut password) = (index.origin().ascii_serialization(), [0; 16]);
        getrandom::fill(&mut password).map_err(std::io::Error::other)?;
        // A link may spell out the scheme's own port, and JSON may escape its slashes.
        let port = index.port_or_known_default().unwrap_or_default();
        let index_link = format!("{}(:{port})?/", regex::escape(&index_origin)).replace('/', r"\\?/");
        let relay = Arc::new(Relay {
            client: client_for(index, settings)?,
            origin_with_login: origin_with_login.into(),
            index_link: Regex::new(&index_link)?,
            index_origin,
            address: listener.local_addr()?.to_string(),
            password: hex::encode(password),
            failure: Mutex::default(),
        });
        let (router, stop) = (Router::new().fallback(handle).with_state(relay.clone()), CancellationToken::new());
        tokio::spawn(
            axum::serve(listener, router).with_graceful_shutdown(stop.clone().cancelled_owned()).into_future(),
        );
        self.0.push((relay.clone(), stop.drop_guard()));
        Ok(relay)
    }

    /// Rewrites the links to the indexes in `text`, so that they lead through the relays.
    pub fn rewrite_links(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, (relay, _)| relay.rewrite_links(&text))
    }

    /// Rewrites an installer's error to name the indexes instead of their relays, and adds why an index did not answer.
    pub fn rewrite_error(&self, error_text: &str) -> String {
        self.0.iter().fold(program::without_credentials(error_text), |error_text, (relay, _)| {
            let error_text = error_text.replace(&format!("http://{}", relay.address), &relay.index_origin);
            format!("{error_text}\n{}", relay.failure.lock().unwrap().as_deref().unwrap_or_default())
        })
    }
}

/// Builds a client that connects as the installer would have, with its certificates, proxy and trusted hosts.
fn client_for(index: &Url, settings: &InstallerSettings) -> anyhow::Result<reqwest::Client> {
    let read = |path: &str| fs::read(path).with_context(|| format!("cannot read {path}"));
    let mut client = client::builder_for(index).connect_timeout(std::time::Duration::from_secs(30));
    for path in
        CA_VARIABLES.iter().filter_map(|name| settings.get(name)).filter(|path| std::path::Path::new(path).is_file())
    {
        client = client.tls_certs_merge(reqwest::Certificate::from_pem_bundle(&read(path)?)?);
    }
    if let Some(path) = settings.get("PIP_CLIENT_CERT") {
        client = client.identity(reqwest::Identity::from_pem(&read(path)?)?);
    }
    let proxy = format!("{}_proxy", index.scheme());
    if let Some(proxy) =
        settings.get(&proxy).filter(|_| !crate::client::is_loopback(&index[Position::BeforeHost..Position::AfterPort]))
    {
        client = client.proxy(reqwest::Proxy::all(proxy)?.no_proxy(reqwest::NoProxy::from_env()));
    }
    let names = [index.host_str().unwrap_or_default(), &index[Position::BeforeHost..Position::AfterPort]];
    let trusted = [settings.list("PIP_TRUSTED_HOST"), settings.list("UV_INSECURE_HOST")].concat();
    let is_trusted = trusted.iter().any(|host| names.contains(&host.rsplit("://").next().unwrap_or(host)));
    Ok(client.tls_danger_accept_invalid_certs(is_trusted).build()?)
}

async fn handle(State(relay): State<Arc<Relay>>, request: Request) -> Response {
    let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("{USER}:{}", relay.password)));
    if request.headers().get(header::AUTHORIZATION).is_none_or(|sent| *sent != expected) {
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic")]).into_response();
    }
    if ![Method::GET, Method::HEAD].contains(request.method()) || !request.uri().path().starts_with('/') {
        return StatusCode::METHOD_NOT_ALLOWED.into_response();
    }
    relay.forward(request).await.unwrap_or_else(|error| {
        *relay.failure.lock().unwrap() = Some(format!("{} did not answer: {}", relay.index_origin, error.root_cause()));
        StatusCode::BAD_GATEWAY.into_response()
    })
}

impl Relay {
    async fn forward(&self, request: Request) -> anyhow::Result<Response> {
        let (request, _) = request.into_parts();
        let target = request.uri.path_and_query().map_or("/", |target| target.as_str());
        // The builder moves a URL's user and password into an `Authorization` header.
        let mut outgoing = self.client.request(request.method.clone(), format!("{}{target}", self.origin_with_login));
        for (name, value) in request.headers.iter().filter(|(name, _)| [header::ACCEPT, header::RANGE].contains(name)) {
            outgoing = outgoing.header(name, value);
        }
        let (mut reply, body) = axum::http::Response::from(outgoing.send().await?).into_parts();
        let headers = &mut reply.headers;
        for name in [header::CONNECTION, header::TRANSFER_ENCODING, header::SET_COOKIE] {
            headers.remove(name);
        }
        if let Some(location) = headers.get_mut(header::LOCATION) {
            *location = HeaderValue::try_from(self.rewrite_links(location.to_str()?))?;
        }
        let media_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let is_page = request.method == Method::GET && ["html", "json"].iter().any(|kind| media_type.contains(kind));
        if !is_page {
            return Ok(Response::from_parts(reply, Body::new(body)));
        }
        headers.remove(header::CONTENT_LENGTH);
        let page = axum::body::to_bytes(Body::new(body), MAX_PAGE_BYTES).await?;
        // Some servers label every file as a page.
        let page = str::from_utf8(&page).map_or_else(|_| page.clone().into(), |text| self.rewrite_links(text).into());
        Ok(Response::from_parts(reply, page))
    }

    fn rewrite_links(&self, text: &str) -> String {
        self.index_link.replace_all(text, format!("http://{}/", self.address)).into()
    }
}
