//! `skillgate learned`: lists and deletes the examples that a running gateway's router has learned.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use reqwest::Method;

use super::{
    print,
    remote::{RemoteGateway, given_filters},
};

const COLUMNS: [&str; 6] = ["id", "learned_at", "project", "skill", "caller", "query"];

#[derive(Args)]
pub struct LearnedCommand {
    #[command(subcommand)]
    action: Option<LearnedAction>,
    #[command(flatten)]
    filters: Filters,
    /// The most examples to list [default: 50]
    #[arg(long)]
    limit: Option<NonZeroUsize>,
    /// Print JSON, with whole requests
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

#[derive(Subcommand)]
enum LearnedAction {
    /// Delete the examples that match the filters. At least one filter is required
    Delete,
}

#[derive(Args)]
struct Filters {
    /// Only the example with this id
    #[arg(long, global = true)]
    id: Option<String>,
    /// Only examples of this skill
    #[arg(long, global = true)]
    skill: Option<String>,
    /// Only examples of this project
    #[arg(long, global = true)]
    project: Option<String>,
    /// Only examples that a call by this caller confirmed
    #[arg(long, global = true)]
    caller: Option<String>,
    /// Only examples from this end user
    #[arg(long, global = true, value_name = "USER")]
    on_behalf_of: Option<String>,
}

impl Filters {
    fn pairs(self) -> Vec<(String, String)> {
        let Self { id, skill, project, caller, on_behalf_of } = self;
        given_filters([
            ("id", id),
            ("skill", skill),
            ("project", project),
            ("caller", caller),
            ("on_behalf_of", on_behalf_of),
        ])
    }
}

impl LearnedCommand {
    pub async fn run(self) -> Result<()> {
        let Self { action, filters, limit, json: as_json, remote } = self;
        if let Some(LearnedAction::Delete) = action {
            ensure!(limit.is_none(), "--limit is for listing. `delete` takes all that the filters fit");
            let answer = remote.send(remote.request(Method::DELETE, &["learned"])?.query(&filters.pairs())).await?;
            match as_json {
                true => print::json(&answer),
                false => print::line(&format!("Examples deleted: {}", answer["deleted"])),
            }
            return Ok(());
        }
        let page = remote.list("learned", &filters.pairs(), limit.map_or(50, usize::from)).await?;
        print::page(page, as_json, &COLUMNS, "There are older examples. Raise --limit to see them.");
        Ok(())
    }
}
