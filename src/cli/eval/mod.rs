//! `skillgate eval`: scores the router, the skills and models on the skills' cases.
//!
//! It starts a gateway of its own, so that the cases meet the real router and the real call path.

mod calibrate;
mod report;
mod score;
pub mod setup;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use report::Report;
use score::CaseRunner;
use setup::{OwnGateway, await_embedding_model, canonical_name, collect_cases, loaded_catalog};

use super::{agent::model::EndpointFlags, print, remote::RemoteGateway, settings::SettingsFlags};
use crate::gateway::Gateway;

/// The exit code when the evaluation could not be made. One that was made and fell short exits with 1.
const NOT_EVALUATED: u8 = 2;

#[derive(Args)]
pub struct EvalCommand {
    /// A directory of skills, each with its evals.yaml. Repeat it for several [default: ./skills]
    #[arg(long, value_name = "DIR")]
    skills: Vec<String>,
    /// A file of further cases. Repeat it for several
    #[arg(long, value_name = "FILE")]
    cases: Vec<PathBuf>,
    /// Run the agent's loop with this model, as NAME, PROVIDER:NAME or NAME@URL. Repeat it to compare several
    #[arg(long)]
    model: Vec<String>,
    #[command(flatten)]
    endpoint: EndpointFlags,
    /// Also try each question as the model rewords it
    #[arg(long, requires = "model")]
    paraphrase: bool,
    /// Really run possible writes, and approve what needs it. Otherwise they are dry runs
    #[arg(long)]
    allow_writes: bool,
    /// Route to this skill alone, on its own cases
    #[arg(long, value_name = "SKILL")]
    only: Option<String>,
    /// How many skills the router offers [default: 1, or 5 with a model]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// Route by words alone, with no embedding model
    #[arg(long)]
    lexical: bool,
    /// Propose a `routing.threshold`
    #[arg(long)]
    calibrate: bool,
    /// Fail if less than this percentage of the cases pass
    #[arg(long, value_name = "PERCENT", default_value = "95", value_parser = percentage)]
    min_pass: f64,
    /// Fail if fewer than this many cases ran
    #[arg(long, value_name = "N", default_value = "1")]
    min_cases: usize,
    /// An earlier --json report, to list the cases that have stopped passing
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// How many cases run at once
    #[arg(long, value_name = "N", default_value = "4")]
    jobs: NonZeroUsize,
    #[command(flatten)]
    settings: SettingsFlags,
}

/// Reads a percentage that is written as `95`, `95%` or `0.95`.
fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|number| (0.0..=100.0).contains(number));
    let is_fraction = |number: f64| number <= 1.0 && text.contains('.') && !text.ends_with('%');
    number.map(|number| if is_fraction(number) { 100.0 * number } else { number }).ok_or("it must be from 0 to 100")
}

impl EvalCommand {
    pub async fn run(self) -> ExitCode {
        self.start().await.inspect_err(print::error).unwrap_or(NOT_EVALUATED.into())
    }

    async fn start(self) -> Result<ExitCode> {
        let own = OwnGateway::start(&self.settings, &self.skills, self.lexical).await?;
        let outcome = self.evaluate(&own.gateway, own.remote()).await;
        own.gateway.stop().await;
        outcome
    }

    async fn evaluate(&self, gateway: &Arc<Gateway>, remote: RemoteGateway) -> Result<ExitCode> {
        let models: Vec<_> = self.model.iter().map(|spec| self.endpoint.model(spec)).collect::<Result<_>>()?;
        let baseline = self.baseline.as_deref().map(Report::read).transpose()?;
        let progress = ProgressBar::new(0).with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
        progress.set_message("loading the skills");
        let catalog = loaded_catalog(gateway).await?;
        let only = self.only.as_deref().map(|name| canonical_name(&catalog, name)).transpose()?;
        let cases = collect_cases(&catalog, &self.cases, only.as_deref(), &gateway.config.limits)?;
        if cases.iter().any(|case| case.question().is_some()) {
            await_embedding_model(gateway, &progress).await?;
        }

        let limit = self.limit.map_or(if models.is_empty() { 1 } else { 5 }, usize::from);
        let (jobs, allows_writes) = (self.jobs.get(), self.allow_writes);
        let runner = CaseRunner { gateway, remote, catalog, only, limit, allows_writes, jobs, progress };
        let (questions, calls): (Vec<_>, Vec<_>) = cases.into_iter().partition(|case| case.question().is_some());
        let mut report = Report::default();
        if self.calibrate {
            report.calibration = Some(calibrate::propose(&runner, &questions).await?);
        }
        let direct_calls = runner.call_all(&calls).await?;
        if models.is_empty() {
            report.add("router", runner.route_all(&questions).await?);
        }
        for (model, spec) in models.iter().zip(&self.model) {
            let is_unique = models.iter().filter(|other| other.name == model.name).count() == 1;
            let name = if is_unique { &model.name } else { spec };
            report.add(name, runner.converse_all(model, &questions).await?);
            if self.paraphrase {
                report.add(&format!("{name}, reworded"), runner.reword_all(model, &questions).await?);
            }
        }
        // The direct calls are a run of their own, so that their passes cannot make up for a model that chooses badly.
        report.add(report::DIRECT_CALLS_RUN, direct_calls);
        runner.progress.finish_and_clear();

        baseline.iter().for_each(|baseline| report.compare(baseline));
        report.print(baseline.is_some());
        for (path, text) in [(&self.json, serde_json::to_string_pretty(&report)?), (&self.junit, report.junit())] {
            path.iter().try_for_each(|path| {
                std::fs::write(path, &text).with_context(|| format!("cannot write {}", path.display()))
            })?;
        }
        let shortfalls = report.shortfalls(self.min_pass, self.min_cases);
        shortfalls.iter().for_each(|shortfall| print::line(&print::plain(shortfall)));
        Ok(ExitCode::from(u8::from(!shortfalls.is_empty())))
    }
}
