//! `skillgate audit`.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Method;
use serde_json::json;

use super::{print, remote::Remote};

#[derive(Args)]
pub struct Audit {
    /// Show this one record in full
    id: Option<String>,
    #[arg(long)]
    skill: Option<String>,
    #[arg(long)]
    caller: Option<String>,
    #[arg(long)]
    project: Option<String>,
    /// running, success or an error code
    #[arg(long)]
    status: Option<String>,
    #[arg(long, value_name = "ID")]
    conversation_id: Option<String>,
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Only calls that ran, or only those that did not
    #[arg(long, value_name = "BOOL")]
    executed: Option<bool>,
    /// Only writes that wait to be resolved
    #[arg(long)]
    in_doubt: bool,
    /// An argument's value, such as order=81. Repeat it for several
    #[arg(long, value_name = "NAME=VALUE")]
    arg: Vec<String>,
    /// A time, a date or an age: 2026-03-01T09:00:00Z, 2026-03-01 or 2h
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    #[arg(long, default_value = "20")]
    limit: NonZeroUsize,
    /// Print whole records as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Audit {
    pub async fn run(self) -> Result<()> {
        let remote = &self.remote;
        if let Some(id) = &self.id {
            print::json(&remote.send(remote.request(Method::GET, &["invocations", id])?).await?);
            return Ok(());
        }
        let named = [
            ("skill", self.skill),
            ("caller", self.caller),
            ("project", self.project),
            ("status", self.status),
            ("conversation_id", self.conversation_id),
            ("idempotency_key", self.idempotency_key),
            ("executed", self.executed.map(|executed| executed.to_string())),
            ("in_doubt", self.in_doubt.then(|| "true".into())),
            ("since", self.since),
            ("until", self.until),
        ];
        let mut filters: Vec<_> = named.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        for pair in &self.arg {
            let (name, value) = pair.split_once('=').context("--arg takes NAME=VALUE, such as order=81")?;
            filters.push((format!("arg.{name}"), value.into()));
        }
        let (items, next_cursor) = remote.page("audit", &filters, self.limit.get()).await?;
        if self.json {
            print::json(&json!({"items": items, "next_cursor": next_cursor}));
            return Ok(());
        }
        print::table(&["started_at", "id", "skill", "caller", "status", "duration_ms", "arguments"], &items);
        if next_cursor.is_some() {
            eprintln!("There are older records. Raise --limit to see them.");
        }
        Ok(())
    }
}
