//! `skillgate resolve`: says what became of a write in doubt.

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Method;
use serde_json::json;

use super::{print, remote::RemoteGateway};
use crate::json::exact::Exact;

#[derive(Args)]
pub struct ResolveCommand {
    /// The call's id, which `skillgate audit --in-doubt` lists
    id: String,
    /// Whether the write took effect. After not_applied, a retry runs it
    #[arg(value_parser = ["applied", "not_applied"])]
    outcome: String,
    /// How you checked, for the record
    #[arg(long)]
    note: String,
    /// With applied: the result that a retry gets from now on
    #[arg(long, value_name = "JSON")]
    data: Option<String>,
    /// Print the whole record as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl ResolveCommand {
    pub async fn run(self) -> Result<()> {
        let mut verdict = json!({"outcome": self.outcome, "note": self.note});
        if let Some(data) = &self.data {
            verdict["data"] = serde_json::from_str::<Exact>(data).context("--data is not JSON")?.0;
        }
        let request = self.remote.request(Method::POST, &["invocations", &self.id, "resolve"])?.json(&verdict);
        let record = self.remote.send(request).await?;
        if self.json {
            print::json(&record);
        } else {
            let [skill, outcome] = [&record["skill"], &record["resolution"]["outcome"]].map(print::cell);
            print::line(&format!("The call of {skill} is resolved as {outcome}."));
        }
        Ok(())
    }
}
