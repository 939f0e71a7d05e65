//! `skillgate feedback`: lists and gives feedback on the calls of a running gateway.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{
    print,
    remote::{RemoteGateway, given_filters},
};

const COLUMNS: [&str; 7] = ["given_at", "invocation_id", "skill", "rating", "expected_skill", "given_by", "note"];

#[derive(Args)]
pub struct FeedbackCommand {
    #[command(subcommand)]
    action: Option<FeedbackAction>,
    #[command(flatten)]
    filters: Filters,
    /// Print JSON, with whole notes
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

#[derive(Subcommand)]
enum FeedbackAction {
    /// Add feedback to a call
    Give {
        /// The call's invocation id
        id: String,
        /// Whether the call was right
        #[arg(long, value_parser = ["good", "bad"], required_unless_present = "expected_skill")]
        rating: Option<String>,
        /// The skill that should have been used
        #[arg(long, value_name = "SKILL")]
        expected_skill: Option<String>,
        /// A remark to keep with the feedback
        #[arg(long)]
        note: Option<String>,
    },
}

#[derive(Args)]
struct Filters {
    /// Only feedback with this rating
    #[arg(long, value_parser = ["good", "bad"])]
    rating: Option<String>,
    /// Only feedback on calls of this skill
    #[arg(long)]
    skill: Option<String>,
    /// Only feedback that says this skill should have been used
    #[arg(long, value_name = "SKILL")]
    expected_skill: Option<String>,
    /// Only feedback that this caller gave
    #[arg(long, value_name = "CALLER")]
    given_by: Option<String>,
    /// Only feedback on this call
    #[arg(long, value_name = "ID")]
    invocation_id: Option<String>,
    /// Only feedback on calls by this caller
    #[arg(long)]
    caller: Option<String>,
    /// Only feedback on calls in this project
    #[arg(long)]
    project: Option<String>,
    /// Only feedback on calls for this end user
    #[arg(long, value_name = "USER")]
    on_behalf_of: Option<String>,
    /// Only feedback given since this time, date or age: 2026-03-01T09:00:00Z, 2026-03-01 or 2h
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only feedback given before this time, date or age
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// The most entries to list
    #[arg(long, default_value = "50")]
    limit: NonZeroUsize,
}

impl Filters {
    /// The filters that were given, under their names in the API.
    fn query(&self) -> Vec<(String, String)> {
        given_filters([
            ("rating", self.rating.as_ref()),
            ("skill", self.skill.as_ref()),
            ("expected_skill", self.expected_skill.as_ref()),
            ("given_by", self.given_by.as_ref()),
            ("invocation_id", self.invocation_id.as_ref()),
            ("caller", self.caller.as_ref()),
            ("project", self.project.as_ref()),
            ("on_behalf_of", self.on_behalf_of.as_ref()),
            ("since", self.since.as_ref()),
            ("until", self.until.as_ref()),
        ])
    }
}

impl FeedbackCommand {
    pub async fn run(self) -> Result<()> {
        let Self { action, filters, json: as_json, remote } = self;
        let Some(FeedbackAction::Give { id, rating, expected_skill, note }) = action else {
            return list(&remote, &filters, as_json).await;
        };
        if let Some((name, _)) = filters.query().first() {
            let flag = name.replace('_', "-");
            bail!("before `give`, --{flag} filters the list. Put what you want to say of the call after `give`");
        }
        let opinion = json!({"rating": rating, "expected_skill": expected_skill, "note": note});
        let given =
            remote.send(remote.request(Method::POST, &["invocations", &id, "feedback"])?.json(&opinion)).await?;
        if as_json {
            print::json(&given);
        } else {
            print::line(&format!("The call is rated {}.", print::cell(&given["rating"])));
        }
        Ok(())
    }
}

async fn list(remote: &RemoteGateway, filters: &Filters, as_json: bool) -> Result<()> {
    let page = remote.list("feedback", &filters.query(), filters.limit.into()).await?;
    print::page(page, as_json, &COLUMNS, "There is older feedback. Raise --limit to see it.");
    Ok(())
}
