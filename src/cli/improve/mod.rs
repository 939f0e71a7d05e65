//! `skillgate improve`: proposes edits to the skills from a running gateway's log, and prints them as a patch.
//!
//! 1. `log` reads the `questions` and the refused calls. Only text that is `quotable` may enter a `proposal`.
//! 2. `search` makes proposals from wrong choices, and `arguments` from refusals. The `model` may reword a description.
//! 3. `review` tries each proposal alone and then all `together`, on the `evaluation`'s router and on the model.
//! 4. Those that remain are written into a copy of their `files`, which `reload` loads, and `report` prints.

mod arguments;
mod cases;
mod diff;
mod evaluation;
mod files;
mod log;
mod manifest;
mod model;
mod proposal;
mod questions;
mod quotable;
mod reload;
mod report;
mod review;
mod search;
mod together;

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::Result;
use clap::Args;
use evaluation::Evaluation;
use files::Checkout;
use indicatif::ProgressBar;
use log::Log;
use model::ModelJudge;
use review::Review;

use super::{
    agent::model::EndpointFlags,
    eval::setup::{OwnGateway, await_embedding_model, canonical_name, collect_cases, loaded_catalog},
    remote::{RemoteGateway, given_filters},
    settings::SettingsFlags,
};
use crate::{gateway::Gateway, result::count};

#[derive(Args)]
pub struct ImproveCommand {
    /// A directory of skills in your checkout, which is only read. Repeat it for several [default: ./skills]
    #[arg(long, value_name = "DIR")]
    skills: Vec<String>,
    /// A file of further cases, which no edit may break. Repeat it for several
    #[arg(long, value_name = "FILE")]
    cases: Vec<PathBuf>,
    /// Propose edits to this skill alone. The others are still checked. Repeat it for several
    #[arg(long, value_name = "SKILL")]
    only: Vec<String>,
    /// Read only this project's requests
    #[arg(long)]
    project: Option<String>,
    /// Read only this caller's requests
    #[arg(long)]
    caller: Option<String>,
    /// Read only the requests since then: 2026-03-01T09:00:00Z, 2026-03-01 or 7d
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The most questions to read, and the most refused calls, newest first
    #[arg(long, value_name = "N", default_value = "2000")]
    limit: NonZeroUsize,
    /// Have this model reword descriptions and try each proposal, as NAME, PROVIDER:NAME or NAME@URL. It is sent
    /// users' questions
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    endpoint: EndpointFlags,
    /// Also offer the hints on parameters that no model has tried, and whose gain is therefore unknown
    #[arg(long)]
    untried_hints: bool,
    /// Route by words alone, with no embedding model
    #[arg(long)]
    lexical: bool,
    #[command(flatten)]
    remote: RemoteGateway,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl ImproveCommand {
    pub async fn run(self) -> Result<()> {
        let model = self.model.as_deref().map(|spec| self.endpoint.model(spec)).transpose()?;
        let filters = given_filters([
            ("project", self.project.as_ref()),
            ("caller", self.caller.as_ref()),
            ("since", self.since.as_ref()),
        ]);
        let log = Log { remote: &self.remote, filters, limit: self.limit.get() };
        // The log is read first, so that a wrong address or key is reported before the skills have loaded.
        let logged = log.questions().await?;
        let own = OwnGateway::start(&self.settings, &self.skills, self.lexical).await?;
        let judge = model.map(|model| ModelJudge::new(model, own.gateway.config.limits.clone()));
        let outcome = self.propose(&own.gateway, &log, logged, judge).await;
        own.gateway.stop().await;
        outcome
    }

    async fn propose(
        &self,
        gateway: &Gateway,
        log: &Log<'_>,
        logged: log::LoggedQuestions,
        model: Option<ModelJudge>,
    ) -> Result<()> {
        let catalog = loaded_catalog(gateway).await?;
        let only: Vec<_> = self.only.iter().map(|name| canonical_name(&catalog, name)).collect::<Result<_>>()?;
        let skills: Vec<_> =
            catalog.serving().filter(|it| only.is_empty() || only.contains(&it.name)).cloned().collect();
        let cases = collect_cases(&catalog, &self.cases, None, &gateway.config.limits)?;
        let questions = questions::gather(cases, logged, &catalog);
        let corrections = log.corrections(&skills, model.is_some()).await?;

        eprintln!(
            "Routing {} among {}.",
            count(questions.len(), "question"),
            count(catalog.serving().count(), "skill")
        );
        await_embedding_model(gateway, &ProgressBar::new_spinner()).await?;
        let evaluation = Evaluation::start(gateway.router.clone(), &catalog, questions).await?;
        let checkout = Checkout::new(catalog, gateway.config.clone())?;
        let mut review =
            Review { evaluation, model, checkout, offers_untried_hints: self.untried_hints, held_back: Vec::new() };

        eprintln!("Looking for edits.");
        let mut proposals = search::propose(&mut review, &skills).await?;
        for skill in &skills {
            proposals.extend(arguments::propose(skill, &corrections, &mut review.held_back));
        }
        let patch = review.patch(proposals, &skills).await?;
        report::print(&review, &patch)
    }
}
