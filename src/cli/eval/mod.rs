//! `skillgate eval`: scores the router, the skills and models on the skills' cases.
//!
//! It starts a gateway of its own, so that the cases meet the real router and the real call path.

mod calibrate;
mod report;
mod score;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use report::Report;
use score::CaseRunner;

use super::{agent::model::EndpointFlags, print, remote::RemoteGateway, settings::SettingsFlags};
use crate::{
    catalog::{self, Catalog},
    config::{Config, Limits, SecretString},
    gateway::Gateway,
    quality::cases::{self, Case, Expect},
    route::Status,
    skill::Diagnostic,
    text::nearest,
};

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
    /// The skills that the router offers [default: 1, or 5 with a model]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// Route by words alone, with no embedding model
    #[arg(long)]
    lexical: bool,
    /// Propose a `routing.threshold`
    #[arg(long)]
    calibrate: bool,
    /// Fail if fewer of the cases pass
    #[arg(long, value_name = "PERCENT", default_value = "95", value_parser = percentage)]
    min_pass: f64,
    /// Fail if fewer cases ran
    #[arg(long, value_name = "N", default_value = "1")]
    min_cases: usize,
    /// An earlier --json report, to list the cases that have stopped passing
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write it as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Cases that run at once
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
        let (state, key) = (tempfile::tempdir()?, uuid::Uuid::now_v7().to_string() + &fastrand::u128(..).to_string());
        let mut config = self.settings.load(self.skills.clone(), Some("127.0.0.1:0".into()))?;
        config.prepare_for_one_command(state.path());
        self.adjust_settings(&mut config, &key);
        let (gateway, address) = crate::server::serve_in_background(Arc::new(config)).await?;
        let outcome = self.evaluate(&gateway, RemoteGateway::new(address.to_string(), key)).await;
        gateway.stop().await;
        outcome
    }

    /// Adjusts the settings for a gateway that only this command uses, with `key` as its admin key.
    fn adjust_settings(&self, config: &mut Config, key: &str) {
        (config.is_evaluation, config.admin_key, config.routing.preload) = (true, Some(SecretString::new(key)), false);
        // The router gets a long timeout, because a query that fell back to words would be scored as a mistake of the
        // embedding model.
        config.routing.timeout = config.dependencies.install_timeout;
        if self.lexical {
            config.routing.model = "none".into();
        }
        if !self.skills.is_empty() {
            config.git.clear();
        }
    }

    async fn evaluate(&self, gateway: &Arc<Gateway>, remote: RemoteGateway) -> Result<ExitCode> {
        let models: Vec<_> = self.model.iter().map(|spec| self.endpoint.model(spec)).collect::<Result<_>>()?;
        let baseline = self.baseline.as_deref().map(Report::read).transpose()?;
        let progress = ProgressBar::new(0).with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
        progress.set_message("loading the skills");
        let catalog = gateway.loader.loaded().await;
        if let Some(problem) = catalog.problems().first() {
            bail!("{}: {}", problem.root, problem.message);
        }
        let only = self.only.as_deref().map(|name| canonical_name(&catalog, name)).transpose()?;
        let cases = self.collect_cases(&catalog, only.as_deref(), &gateway.config.limits)?;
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

    /// Reads the cases of every skill and of `--cases`. With `only`, it keeps those that expect that skill, and the
    /// skill's own cases that expect no skill.
    fn collect_cases(&self, catalog: &Catalog, only: Option<&str>, limits: &Limits) -> Result<Vec<Case>> {
        let mut all = Vec::new();
        for entry in catalog.entries() {
            let with_full_path = |error: &Diagnostic| Diagnostic {
                file: Some(print::path(&entry.path, error.file.as_deref())),
                ..error.clone()
            };
            if entry.status == catalog::Status::Disabled {
                ensure!(only != Some(&entry.name), "`{}` is disabled", entry.name);
                continue;
            }
            // A skill that does not load is an error. Otherwise its cases would be left out, and the rest could pass.
            let Some(skill) = &entry.serving else {
                let cause = entry.diagnostics.first().map(with_full_path).map(|it| it.to_string()).unwrap_or_default();
                ensure!(only.is_some_and(|only| only != entry.name), "`{}` does not load: {cause}", entry.name);
                continue;
            };
            for case in cases::read_for_skill(skill, limits).map_err(|error| anyhow!("{}", with_full_path(&error)))? {
                let is_own_negative = only == Some(&skill.name) && case.expect == Expect::Nothing;
                all.push((Case { file: print::path(&entry.path, Some(&case.file)), ..case }, is_own_negative));
            }
        }
        // Several members of a collection may have brought the same case.
        let mut seen = std::collections::HashSet::new();
        all.retain(|(case, is_own_negative)| seen.insert(format!("{case:?}")) || *is_own_negative);
        for path in &self.cases {
            let cases =
                cases::read(path, &path.display().to_string(), None, limits).map_err(|error| anyhow!("{error}"))?;
            all.extend(cases.into_iter().map(|case| (case, false)));
        }
        all.retain(|(case, is_own_negative)| only.is_none_or(|only| *is_own_negative || case.expects(only)));
        let mut cases: Vec<_> = all.into_iter().map(|(case, _)| case).collect();
        for case in &mut cases {
            let at = format!("{}:{}", case.file, case.line.unwrap_or(1));
            let expected = if let Expect::Skill(name) = &mut case.expect { Some(name) } else { None };
            if let Some(name) = expected {
                *name = canonical_name(catalog, name).unwrap_or_else(|_| name.clone());
            }
            // A rejected skill must exist, because a case with a mistyped name there would always pass.
            case.reject.iter().try_for_each(|name| canonical_name(catalog, name).map(drop)).context(at)?;
        }
        Ok(cases)
    }
}

/// Returns the name of the skill that `name` refers to, which may be a tool name. The error suggests a similar name.
fn canonical_name(catalog: &Catalog, name: &str) -> Result<String> {
    catalog.find(name).map(|entry| entry.name.clone()).with_context(|| {
        let near = nearest(name, catalog.entries().iter().map(|entry| entry.name.as_str()), 1);
        format!(
            "there is no skill `{name}`{}",
            near.first().map(|it| format!("; did you mean `{it}`?")).unwrap_or_default()
        )
    })
}

/// Has the router load its embedding model, if it uses one, and waits until that is ready.
async fn await_embedding_model(gateway: &Gateway, progress: &ProgressBar) -> Result<()> {
    let mut states = gateway.router.state();
    gateway.router.prepare_model();
    loop {
        let state = states.borrow_and_update().clone();
        let detail = state.detail.unwrap_or_default();
        match state.status {
            Status::Off | Status::Ready => return Ok(()),
            Status::Failed => bail!("cannot use the embedding model: {detail}. With --lexical, none is needed"),
            Status::Preparing if progress.is_hidden() => eprintln!("{}", print::plain(&detail)),
            Status::Idle | Status::Preparing => progress.set_message(detail),
        }
        states.changed().await?;
    }
}
