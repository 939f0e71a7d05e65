//! `skillgate check`: loads and lints skills without serving them.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{print, settings::SettingsFlags};
use crate::{
    catalog::Status,
    catalog::{Catalog, CatalogEntry, Loader},
    client,
    config::Config,
    quality::{case_files, cases, changes, lint, rules as rule_checks},
    route::SkillIndex,
    rules::{self, Rules},
    runtime::Runtime,
    settings::LiveSettings,
    skill::{Diagnostic, ManifestLines, Run, Severity, fold_key},
};

const MANIFEST_SCHEMA: &str = include_str!("../../config/skill.schema.json");

#[derive(Args)]
pub struct CheckCommand {
    /// Directories of skills, or single skills [default: those that `serve` would scan]
    #[arg(value_name = "DIR")]
    skills: Vec<PathBuf>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// A directory with an earlier version of the skills, to find breaking and unannounced changes
    #[arg(long, value_name = "DIR")]
    against: Option<PathBuf>,
    /// How to print the findings
    #[arg(long, value_enum, default_value = "text")]
    format: OutputFormat,
    /// Short for --format json
    #[arg(long)]
    json: bool,
    /// Only print the JSON Schema of a manifest, for editors
    #[arg(long)]
    schema: bool,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OutputFormat {
    Text,
    Json,
}

/// A diagnostic that is ready to print: its `file` includes the path of the skill's directory.
struct CheckFinding {
    skill: Option<String>,
    diagnostic: Diagnostic,
}

impl CheckCommand {
    pub async fn run(self) -> Result<ExitCode> {
        if self.schema {
            print::line(MANIFEST_SCHEMA.trim_end());
            return Ok(ExitCode::SUCCESS);
        }
        let mut config = self.settings.load(Vec::new(), None)?;
        let resolve = |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot read {}", path.display()));
        let focus: Vec<_> = self.skills.iter().map(resolve).collect::<Result<_>>()?;
        let against = self.against.as_ref().map(resolve).transpose()?;
        let state = tempfile::tempdir()?;
        config.prepare_for_one_command(state.path());
        let (catalog, runtime) = inspect(&config, &focus, focus.clone()).await?;
        // The focus for the old skills is the state directory, which holds none of them, so none of their code runs.
        let earlier = match against {
            Some(against) => Some(inspect(&config, &[against], vec![state.path().into()]).await?.0),
            None => None,
        };
        ensure!(earlier.iter().all(|earlier| !earlier.entries().is_empty()), "there is no skill in --against");

        let is_in_focus = |entry: &&CatalogEntry| {
            let path = Path::new(&entry.path).canonicalize();
            focus.is_empty() || path.is_ok_and(|path| focus.iter().any(|it| path.starts_with(it)))
        };
        let entries: Vec<_> = catalog.entries().iter().filter(is_in_focus).collect();
        let index = SkillIndex::new(catalog.entries().iter().filter_map(|entry| entry.newest.clone()));
        let without_skill = |diagnostic| CheckFinding { skill: None, diagnostic };
        let problems = catalog.problems().iter().map(|it| Diagnostic::error("mount", &it.message).at(&it.root, None));
        let mut findings: Vec<_> = problems.map(without_skill).collect();
        let install = async |entry: &&CatalogEntry| match &entry.newest {
            Some(skill) => runtime.install_for_scripts(skill).await,
            None => Vec::new(),
        };
        // A manifest that disables its skill is not read any further.
        let enabled: Vec<_> = entries.iter().copied().filter(|entry| entry.status != Status::Disabled).collect();
        for (entry, from_install) in enabled.iter().zip(join_all(enabled.iter().map(install)).await) {
            let diagnostics = diagnose(entry, from_install, &catalog, &index, earlier.as_deref(), &config).into_iter();
            findings.extend(diagnostics.map(|diagnostic| CheckFinding::of(entry, diagnostic)));
        }
        // A skill can be reported as removed only when the whole catalog is being checked.
        let is_one_skill = |path: &PathBuf| entries.iter().any(|entry| Path::new(&entry.path) == path);
        let checks_whole_catalog = entries.len() == catalog.entries().len() && !focus.iter().any(is_one_skill);
        let is_gone = |old: &&CatalogEntry| checks_whole_catalog && catalog.find(&old.name).is_none();
        for old in earlier.iter().flat_map(|earlier| earlier.entries()).filter(is_gone) {
            let removed = Diagnostic::warning("removed-skill", "the skill is gone").hint("tell those who call it");
            findings.push(CheckFinding::of(old, removed));
        }
        // With directories named, a rule may be for skills that the gateway has from elsewhere.
        let severity = if focus.is_empty() { Severity::Error } else { Severity::Warning };
        for rule in Rules::new(&config)?.all().filter(|_| checks_whole_catalog) {
            let file = config.file.as_ref().map(|file| print::path(&file.to_string_lossy(), None));
            let located = |problem| without_skill(Diagnostic { severity, file: file.clone(), ..problem });
            findings.extend(rule_checks::problems(rule, &catalog, &config).into_iter().map(located));
        }
        if entries.is_empty() {
            let hint = "a skill is a directory with a skill.yaml or a SKILL.md; `skillgate new` writes one";
            findings.push(without_skill(Diagnostic::error("no-skills", "there is no skill here").hint(hint)));
        }

        let errors = findings.iter().filter(|finding| finding.diagnostic.is_error()).count();
        let (found, ready) = (enabled.len(), enabled.iter().filter(|entry| entry.serving.is_some()).count());
        let warnings = findings.len() - errors;
        if self.json || self.format == OutputFormat::Json {
            let diagnostics: Value = findings.iter().map(CheckFinding::json).collect();
            print::json(
                &json!({"skills": found, "ready": ready, "errors": errors, "warnings": warnings, "diagnostics": diagnostics}),
            );
        } else {
            findings.iter().for_each(CheckFinding::print);
            print::line(&format!("{ready} of {found} skills are ready. Errors: {errors}. Warnings: {warnings}."));
        }
        Ok(ExitCode::from(u8::from(errors > 0 || ready < found || self.strict && warnings > 0)))
    }
}

/// Loads all the skills in the roots that hold `paths`. Only the skills in `focus` have their code loaded as a test, or
/// all of them if `focus` is empty.
async fn inspect(config: &Config, paths: &[PathBuf], focus: Vec<PathBuf>) -> Result<(Arc<Catalog>, Arc<Runtime>)> {
    let mut config = config.clone();
    if !paths.is_empty() {
        (config.skills, config.git) = (enclosing_roots(paths, &config.skills), Vec::new());
    }
    let client = client::builder().build()?;
    let settings = LiveSettings::new(config.into(), client.clone())?;
    let runtime = Runtime::start(settings.clone(), client)?;
    Ok((Loader::inspect(settings, runtime.clone(), focus).await?, runtime))
}

/// Collects the loader's diagnostics and the lints of one skill, errors first. A manifest can switch lints off, but not
/// the loader's errors.
fn diagnose(
    entry: &CatalogEntry,
    from_install: Vec<Diagnostic>,
    catalog: &Catalog,
    index: &SkillIndex,
    earlier: Option<&Catalog>,
    config: &Config,
) -> Vec<Diagnostic> {
    // The gateway serves a skill that a rule does not fit, and only stops its calls, but nobody wants to deploy that.
    let diagnostics = entry.diagnostics.iter().cloned().map(|it| match it.rule == rules::UNKNOWN_PARAMETER {
        true => Diagnostic { severity: Severity::Error, ..it },
        false => it,
    });
    let (mut errors, mut found): (Vec<_>, Vec<_>) = diagnostics.partition(Diagnostic::is_error);
    found.extend(from_install);
    let Some(skill) = &entry.newest else { return [errors, found].concat() };
    let lines = ManifestLines::of(skill, &config.limits);
    let cases = cases::read_for_skill(skill, &config.limits).unwrap_or_else(|error| {
        let severity = if matches!(skill.run, Run::Instructions(_)) { Severity::Warning } else { Severity::Error };
        found.push(Diagnostic { severity, ..error });
        Vec::new()
    });
    found.extend(cases::unknown_names(&cases, |name| catalog.find(name).is_some()));
    found.extend(case_files::missing(skill, &cases));
    found.extend(lint::check_skill(skill, &cases, &lines));
    found.extend(lint::competing_skills(skill, &cases, index, &lines));
    if let Some(old) = earlier.and_then(|earlier| earlier.find(&skill.name)?.newest.as_ref()) {
        found.extend(changes::breaking(old, skill, &lines));
        found.extend(changes::unversioned_change(old, skill, &lines));
    }
    found.retain(|diagnostic| !skill.ignored_lints.iter().any(|rule| fold_key(rule) == fold_key(&diagnostic.rule)));
    errors.extend(found);
    errors.sort_by_key(|diagnostic| (!diagnostic.is_error(), diagnostic.file.clone(), diagnostic.line));
    errors
}

impl CheckFinding {
    fn of(entry: &CatalogEntry, diagnostic: Diagnostic) -> Self {
        let file = Some(print::path(&entry.path, diagnostic.file.as_deref()));
        Self { skill: Some(entry.name.clone()), diagnostic: Diagnostic { file, ..diagnostic } }
    }

    fn json(&self) -> Value {
        let mut fields = json!(self.diagnostic);
        fields["skill"] = self.skill.clone().into();
        fields
    }

    /// Prints the finding in the format of a compiler's message, so that editors can jump to the line.
    fn print(&self) {
        let Diagnostic { rule, message, hint, .. } = &self.diagnostic;
        let severity = if self.diagnostic.is_error() { "error" } else { "warning" };
        let skill = self.skill.as_ref().map(|skill| format!("{skill}: ")).unwrap_or_default();
        let line = Diagnostic { message: format!("{severity}[{rule}]: {skill}{message}"), ..self.diagnostic.clone() };
        print::line(&print::plain(&line.to_string()));
        hint.iter().for_each(|hint| print::line(&print::plain(&format!("    hint: {hint}"))));
    }
}

/// Returns the directories to scan for `paths`. A path inside a configured root stands for that whole root, because a
/// skill's symbolic links may lead anywhere in it.
fn enclosing_roots(paths: &[PathBuf], configured: &[PathBuf]) -> Vec<PathBuf> {
    let configured: Vec<_> = configured.iter().filter_map(|root| root.canonicalize().ok()).collect();
    let enclosing = |path: &PathBuf| match configured.iter().find(|root| path.starts_with(root)) {
        Some(root) => root.clone(),
        None => path.parent().filter(|_| path.is_file()).unwrap_or(path).to_owned(),
    };
    paths.iter().map(enclosing).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
