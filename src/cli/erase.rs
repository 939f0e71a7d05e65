//! `skillgate erase`: removes an end user's data on a running gateway.

use std::io::{IsTerminal, stdin};

use anyhow::{Result, ensure};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};

const COUNTS: [&str; 5] = ["records", "in_doubt", "approvals", "questions", "files"];

#[derive(Args)]
pub struct EraseCommand {
    /// The end user, exactly as the records name them
    user: String,
    /// The project [default: the key's]
    #[arg(long)]
    project: Option<String>,
    /// Only count what would be erased
    #[arg(long)]
    dry_run: bool,
    /// Compact SQLite's file however large it is. Calls wait or are refused meanwhile
    #[arg(long)]
    compact: bool,
    /// Do not compact SQLite's file. When you erase many users, use it for all but the last
    #[arg(long, conflicts_with = "compact")]
    no_compact: bool,
    /// Do not ask for confirmation. Without a terminal, the command never asks
    #[arg(long, short)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl EraseCommand {
    pub async fn run(self) -> Result<()> {
        if !self.dry_run && !self.yes && stdin().is_terminal() {
            eprintln!("{}", summary(&self.send(true).await?));
            eprint!("That cannot be undone. To go on, type the user's name: ");
            let typed = stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(typed.trim() == self.user, "that is not the user's name, so nothing was erased");
        }
        let erased = self.send(self.dry_run).await?;
        if self.json {
            print::json(&erased);
        } else {
            print::line(&summary(&erased));
        }
        if erased["needs_compaction"] == true {
            let is = if self.dry_run { "would not be" } else { "was not" };
            let advice = match self.compact {
                true => "The gateway's log says why",
                false => "Erase with --compact at a time when calls can wait",
            };
            eprintln!("warning: SQLite's file {is} compacted, so pieces of the data may stay in it. {advice}.");
        }
        Ok(())
    }

    async fn send(&self, dry_run: bool) -> Result<Value> {
        let compact = (self.compact || self.no_compact).then_some(self.compact);
        let body = json!({"on_behalf_of": self.user, "project": self.project, "dry_run": dry_run, "compact": compact});
        self.remote.send(self.remote.request(Method::POST, &["erase"])?.json(&body)).await
    }
}

fn summary(erased: &Value) -> String {
    let [user, project] = ["on_behalf_of", "project"].map(|field| print::one_line(&erased[field]));
    if COUNTS.iter().all(|count| erased[count] == 0) {
        return format!("Nothing is stored of {user} in the project {project}.");
    }
    let verb = if erased["dry_run"] == true { "Would erase" } else { "Erased" };
    let counts = COUNTS.map(|count| format!("\n  {:<10} {}", count.replace('_', " "), erased[count]));
    format!("{verb} the data of {user} in the project {project}:{}", counts.concat())
}
