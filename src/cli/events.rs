//! `skillgate events`: lists and follows the event feed of a running gateway.

use std::{
    io::{Write, stdout},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};

const DEFAULT_LIMIT: u16 = 20;
const MAX_PAGE: u16 = 1000;
/// It is shorter than the time after which proxies commonly end a request.
const WAIT_SECONDS: u64 = 25;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct EventsCommand {
    /// Only these types, such as 'approval.*'. Repeat it for several
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',')]
    types: Vec<String>,
    /// Start with this many of the latest events [default: 20]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_PAGE)), conflicts_with_all = ["after", "all"])]
    limit: Option<u16>,
    /// Start after this cursor, which --json prints, or `now`
    #[arg(long, value_name = "CURSOR", conflicts_with = "all")]
    after: Option<String>,
    /// Start at the oldest event that is kept
    #[arg(long)]
    all: bool,
    /// Keep printing events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Print JSON: one object with the items and the next cursor, or with --follow a line for each event
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl EventsCommand {
    pub async fn run(self) -> Result<()> {
        let first = match self.all || self.after.is_some() {
            true => self.request_after(self.after.as_deref().unwrap_or_default())?,
            false => self.request()?.query(&[("last", self.limit.unwrap_or(DEFAULT_LIMIT))]),
        };
        let (mut page, mut all_items) = (self.remote.send(first).await?, Vec::new());
        loop {
            let mut items = std::mem::take(page["items"].as_array_mut().context("the reply has no `items`")?);
            if self.json && !self.follow {
                all_items.append(&mut items);
            } else if !items.iter().all(|event| self.print(event)) {
                return Ok(());
            }
            let cursor = page["next_cursor"].as_str().context("the reply has no `next_cursor`")?;
            page = match (self.follow, page["has_more"] == true) {
                (true, _) => self.wait_for_page(cursor).await?,
                (false, true) => self.remote.send(self.request_after(cursor)?).await?,
                (false, false) => break,
            };
        }
        if self.json {
            print::json(&json!({"items": all_items, "next_cursor": page["next_cursor"]}));
        }
        Ok(())
    }

    fn request(&self) -> Result<RequestBuilder> {
        Ok(self.remote.request(Method::GET, &["events"])?.query(&[("type", self.types.join(","))]))
    }

    fn request_after(&self, cursor: &str) -> Result<RequestBuilder> {
        Ok(self.request()?.query(&[("after", cursor)]).query(&[("limit", MAX_PAGE)]))
    }

    /// Asks again for as long as that may help, as during a restart of the gateway. The cursor stays, so nothing is missed.
    async fn wait_for_page(&self, cursor: &str) -> Result<Value> {
        let mut is_reported = false;
        loop {
            let request = self.request_after(cursor)?.query(&[("wait", WAIT_SECONDS)]);
            let error = match self.remote.send_unchecked(request.timeout(Duration::from_secs(3 * WAIT_SECONDS))).await {
                Ok((true, page)) => {
                    // A gateway that is stopping answers at once.
                    if page["items"] == json!([]) && page["has_more"] == false {
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                    return Ok(page);
                }
                Ok((false, reply)) => {
                    let message = reply["error"]["message"].as_str().unwrap_or("the gateway refused");
                    if reply["error"]["retryable"] == false {
                        bail!("{message}");
                    }
                    anyhow!("{message}")
                }
                Err(error) => error,
            };
            if !std::mem::replace(&mut is_reported, true) {
                print::error(&error);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns false once nobody reads the output.
    fn print(&self, event: &Value) -> bool {
        let line = if self.json { print::one_line(event) } else { describe(event) };
        writeln!(stdout(), "{line}").is_ok()
    }
}

/// The time, the type, and then each field that says something.
fn describe(event: &Value) -> String {
    let names = ["by", "skill", "project", "caller", "on_behalf_of"].map(|name| (name, &event[name]));
    let names = names.into_iter().filter(|(name, value)| *name != "caller" || **value != event["by"]);
    let details = event["details"].as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
    let fields = names.chain(details.filter(|(name, _)| *name != "project"));
    let fields = fields.filter(|(_, value)| !value.is_null() && **value != false && **value != json!([]));
    let fields: Vec<_> = fields.map(|(name, value)| format!("{}={}", print::plain(name), word(value))).collect();
    format!("{:24}  {:17}  {}", print::cell(&event["at"]), print::cell(&event["type"]), fields.join(" "))
}

/// A text that a caller chose is in quotes unless it is one plain word, so that it cannot pass for further fields.
fn word(value: &Value) -> String {
    let is_plain = |text: &&str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c));
    value.as_str().filter(is_plain).map_or_else(|| print::one_line(value), String::from)
}
