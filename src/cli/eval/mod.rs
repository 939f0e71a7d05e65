//! `skillgate eval`. It starts a gateway of its own, so that cases meet the real router and the real call path.

mod calibrate;
mod report;
mod score;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use report::Report;
use score::Bench;

use super::{agent::model::Endpoint, print, remote::Remote, settings::Settings};
use crate::{
    catalog::Catalog,
    config::{Config, Hidden, Limits},
    gateway::Gateway,
    quality::cases::{self, Case, Expect},
    route::Status,
    skill::Diagnostic,
    text::nearest,
};

/// For an evaluation that could not be made, as opposed to one that fails.
const NOT_EVALUATED: u8 = 2;

#[derive(Args)]
pub struct Eval {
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
    endpoint: Endpoint,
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
    settings: Settings,
}

/// `95`, `95%` or `0.95`.
fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|number| (0.0..=100.0).contains(number));
    let is_share = |number: f64| number <= 1.0 && text.contains('.') && !text.ends_with('%');
    number.map(|number| if is_share(number) { 100.0 * number } else { number }).ok_or("it must be from 0 to 100")
}

impl Eval {
    pub async fn run(self) -> ExitCode {
        self.start().await.inspect_err(print::error).unwrap_or(NOT_EVALUATED.into())
    }

    async fn start(self) -> Result<ExitCode> {
        let (state, key) = (tempfile::tempdir()?, uuid::Uuid::now_v7().to_string() + &fastrand::u128(..).to_string());
        let mut config = self.settings.load(self.skills.clone(), Some("127.0.0.1:0".into()))?;
        config.prepare_for_one_command(state.path());
        self.adapt(&mut config, &key);
        let (gateway, address) = crate::server::serve_in_background(Arc::new(config)).await?;
        let outcome = self.evaluate(&gateway, Remote::new(address.to_string(), key)).await;
        gateway.stop().await;
        outcome
    }

    fn adapt(&self, config: &mut Config, key: &str) {
        (config.evaluates, config.admin_key, config.routing.preload) = (true, Some(Hidden::new(key)), false);
        // A query that fell back to words would be scored as the model's mistake.
        config.routing.timeout = config.dependencies.install_timeout;
        if self.lexical {
            config.routing.model = "none".into();
        }
        if !self.skills.is_empty() {
            config.git.clear();
        }
    }

    async fn evaluate(&self, gateway: &Arc<Gateway>, remote: Remote) -> Result<ExitCode> {
        let models: Vec<_> = self.model.iter().map(|spec| self.endpoint.model(spec)).collect::<Result<_>>()?;
        let baseline = self.baseline.as_deref().map(Report::read).transpose()?;
        let progress = ProgressBar::new(0).with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
        progress.set_message("loading the skills");
        let catalog = gateway.loader.loaded().await;
        if let Some(problem) = catalog.problems().first() {
            bail!("{}: {}", problem.root, problem.message);
        }
        let only = self.only.as_deref().map(|name| known(&catalog, name)).transpose()?;
        let cases = self.gather(&catalog, only.as_deref(), &gateway.config.limits)?;
        if cases.iter().any(|case| case.question().is_some()) {
            await_model(gateway, &progress).await?;
        }

        let limit = self.limit.map_or(if models.is_empty() { 1 } else { 5 }, usize::from);
        let (jobs, allows_writes) = (self.jobs.get(), self.allow_writes);
        let bench = Bench { gateway, remote, catalog, only, limit, allows_writes, jobs, progress };
        let (questions, calls): (Vec<_>, Vec<_>) = cases.into_iter().partition(|case| case.question().is_some());
        let mut report = Report::default();
        if self.calibrate {
            report.calibration = Some(calibrate::propose(&bench, &questions).await?);
        }
        let called = bench.call_all(&calls).await?;
        if models.is_empty() {
            report.add("router", bench.route_all(&questions).await?);
        }
        for (model, spec) in models.iter().zip(&self.model) {
            let is_unique = models.iter().filter(|other| other.name == model.name).count() == 1;
            let name = if is_unique { &model.name } else { spec };
            report.add(name, bench.converse_all(model, &questions).await?);
            if self.paraphrase {
                report.add(&format!("{name}, reworded"), bench.reword_all(model, &questions).await?);
            }
        }
        // A run of their own, so that they cannot make up for a model that chooses badly.
        report.add(report::CALLS, called);
        bench.progress.finish_and_clear();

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

    fn gather(&self, catalog: &Catalog, only: Option<&str>, limits: &Limits) -> Result<Vec<Case>> {
        let mut all = Vec::new();
        for entry in catalog.entries() {
            let placed = |error: &Diagnostic| Diagnostic {
                file: Some(print::path(&entry.path, error.file.as_deref())),
                ..error.clone()
            };
            // Its cases would be left out, and the rest could pass.
            let Some(skill) = &entry.serving else {
                let cause = entry.diagnostics.first().map(placed).map(|it| it.to_string()).unwrap_or_default();
                ensure!(only.is_some_and(|only| only != entry.name), "`{}` does not load: {cause}", entry.name);
                continue;
            };
            for case in cases::of(skill, limits).map_err(|error| anyhow!("{}", placed(&error)))? {
                let is_own = only == Some(&skill.name) && case.expect == Expect::Nothing;
                all.push((Case { file: print::path(&entry.path, Some(&case.file)), ..case }, is_own));
            }
        }
        for path in &self.cases {
            let cases =
                cases::read(path, &path.display().to_string(), None, limits).map_err(|error| anyhow!("{error}"))?;
            all.extend(cases.into_iter().map(|case| (case, false)));
        }
        all.retain(|(case, is_own)| only.is_none_or(|only| *is_own || case.expects(only)));
        let mut cases: Vec<_> = all.into_iter().map(|(case, _)| case).collect();
        for case in &mut cases {
            let at = format!("{}:{}", case.file, case.line.unwrap_or(1));
            let expected = if let Expect::Skill(name) = &mut case.expect { Some(name) } else { None };
            if let Some(name) = expected {
                *name = known(catalog, name).unwrap_or_else(|_| name.clone());
            }
            // With a slip in it, the case would always pass.
            case.reject.iter().try_for_each(|name| known(catalog, name).map(drop)).context(at)?;
        }
        Ok(cases)
    }
}

/// A skill's own name.
fn known(catalog: &Catalog, name: &str) -> Result<String> {
    catalog.find(name).map(|entry| entry.name.clone()).with_context(|| {
        let near = nearest(name, catalog.entries().iter().map(|entry| entry.name.as_str()), 1);
        format!(
            "there is no skill `{name}`{}",
            near.first().map(|it| format!("; did you mean `{it}`?")).unwrap_or_default()
        )
    })
}

async fn await_model(gateway: &Gateway, progress: &ProgressBar) -> Result<()> {
    let mut states = gateway.router.state();
    gateway.router.want();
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
