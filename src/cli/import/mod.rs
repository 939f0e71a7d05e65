//! `skillgate import`: writes a collection's manifest for an OpenAPI document, an MCP server's URL, or each server in a
//! client's `mcpServers` block.

mod credentials;
pub mod draft;
mod local_command;
pub mod mcp_servers;
mod openapi;
mod server_paths;
mod trial;

use std::{
    collections::HashSet,
    io::Read,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use draft::Draft;
use serde_json::{Map, Value, json};
use trial::Trial;
use url::Url;

use super::{print, settings::SettingsFlags};
use crate::{client, config::Config, file_info::last_part, openapi::parse, text::first_free_name};

#[derive(Args)]
pub struct ImportCommand {
    /// An OpenAPI document, the URL of one or of an MCP server, or a file with `mcpServers`. `-` reads standard input
    #[arg(value_name = "FILE|URL")]
    source: String,
    /// The collection's name [default: from the document's title, the host, or the server's key]
    #[arg(long)]
    name: Option<String>,
    /// The address of the OpenAPI service, in place of the servers that its document names
    #[arg(long, value_name = "URL")]
    url: Option<Url>,
    /// A header for the server, such as "Authorization: Bearer TOKEN". A credential in it becomes a secret
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The directory of skills to put it in
    #[arg(long, value_name = "DIR", default_value = "skills")]
    skills: PathBuf,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl ImportCommand {
    pub async fn run(self) -> Result<ExitCode> {
        let config = self.settings.load(Vec::new(), None)?;
        let headers = self.header.iter().map(|header| {
            let (name, value) = header.split_once(':').context("write --header as \"NAME: VALUE\"")?;
            Ok((name.trim().to_owned(), value.trim().into()))
        });
        let headers: Map<_, _> = headers.collect::<Result<_>>()?;
        let drafts = match Url::parse(&self.source).ok().filter(client::is_web_url) {
            Some(url) => vec![Ok(self.of_url(&url, &headers, &config).await?)],
            None => self.of_file(&headers, &config).await?,
        };
        let mut status = ExitCode::SUCCESS;
        for draft in drafts {
            if let Err(error) = draft.and_then(|draft| draft.save(&self.skills)) {
                print::error(&error);
                status = ExitCode::FAILURE;
            }
        }
        Ok(status)
    }

    /// Only its answers tell a document's URL from a server's.
    async fn of_url(&self, url: &Url, headers: &Map<String, Value>, config: &Config) -> Result<Draft> {
        let is_server_likely = url.path().trim_end_matches('/').ends_with("/mcp");
        let name = self.name.clone().unwrap_or_else(|| name_from_host(url));
        let as_server = async || {
            let mut draft = mcp_servers::draft(&name, &json!({"url": url.as_str(), "headers": headers}))?;
            draft.expose_tools(&Trial::start(&draft, config)?.definitions().await?);
            Ok(draft)
        };
        let as_document = async || openapi::of_url(url, self, headers, config).await;
        let first: Result<Draft> = if is_server_likely { as_server().await } else { as_document().await };
        let Err(first) = first else { return first };
        let second = if is_server_likely { as_document().await } else { as_server().await };
        second.map_err(|second| {
            anyhow!("it cannot be imported as an OpenAPI document or as an MCP server: {first:#}; and {second:#}")
        })
    }

    async fn of_file(&self, headers: &Map<String, Value>, config: &Config) -> Result<Vec<Result<Draft>>> {
        let (path, is_piped) = (Path::new(&self.source), self.source == "-");
        let reader: Box<dyn Read> = match is_piped {
            true => Box::new(std::io::stdin()),
            false => Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?),
        };
        let bytes = read_within_limit(reader, config)?;
        let parsed = parse(bytes.clone());
        if let Some(document) = parsed.as_ref().ok().filter(|it| it.get("openapi").or(it.get("swagger")).is_some()) {
            let file = (!is_piped).then_some(path);
            return Ok(vec![Ok(openapi::of_file(document.clone(), bytes, file, self, headers, config)?)]);
        }
        let parsed = parse(mcp_servers::without_comments(&bytes))
            .map_err(|problem| anyhow!("cannot read {}: {problem}", self.source))?;
        let mut servers = mcp_servers::find(&parsed);
        if servers.is_empty() {
            bail!("{} is not an OpenAPI document, and has no `mcpServers`", self.source);
        }
        for (key, _) in servers.extract_if(.., |(_, server)| server["disabled"] == true) {
            print::line(&print::plain(&format!("Skipped `{key}`, which is disabled")));
        }
        ensure!(
            self.name.is_none() || servers.len() <= 1,
            "--name names one collection, and there are {} servers",
            servers.len()
        );
        let (mut drafts, mut taken) = (Vec::new(), HashSet::new());
        for (key, server) in servers {
            // Some clients name a server by its repository, as in `github.com/acme/servers/time`.
            let is_address = key.split_once('/').is_some_and(|(host, _)| host.contains('.'));
            let title = last_part(key).filter(|_| is_address).unwrap_or(key);
            let stem = self.name.clone().unwrap_or_else(|| draft::name_from(title));
            let name = first_free_name(&stem, |name| taken.insert(name.clone()));
            drafts.push(
                mcp_servers::import(&name, server, config).await.with_context(|| format!("`{key}` was not imported")),
            );
        }
        Ok(drafts)
    }
}

fn read_within_limit(reader: impl Read, config: &Config) -> Result<Vec<u8>> {
    let (limit, mut bytes) = (config.limits.definitions, Vec::new());
    reader.take(limit.as_u64() + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit.as_u64(), "it is larger than {limit} (the `limits.definitions` setting)");
    Ok(bytes)
}

/// `mcp.linear.app` gives `linear`.
fn name_from_host(url: &Url) -> String {
    let mut labels = url.domain().unwrap_or_default().split('.');
    draft::name_from(labels.find(|label| !["mcp", "api", "www", "localhost", ""].contains(label)).unwrap_or("server"))
}
