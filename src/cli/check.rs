//! `skillgate check`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result};
use clap::Args;

use super::{print, settings::Settings};
use crate::{
    catalog::{Entry, Loader, Status},
    client,
    runtime::Runtime,
    trust::Grants,
};

#[derive(Args)]
pub struct Check {
    /// Directories of skills, or single skills [default: those that `serve` would scan]
    #[arg(value_name = "DIR")]
    skills: Vec<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Check {
    /// Fails if any skill would not serve.
    pub async fn run(self) -> Result<ExitCode> {
        let mut config = self.settings.load(Vec::new(), None)?;
        let resolve = |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot read {}", path.display()));
        let focus: Vec<_> = self.skills.iter().map(resolve).collect::<Result<_>>()?;
        if !focus.is_empty() {
            config.skills = roots_around(&focus, &config.skills);
            config.git.clear();
        }
        let state = tempfile::tempdir()?;
        config.state_dir = state.path().into();
        config.gate.enabled = false;
        config.scan.ready_timeout = config.dependencies.install_timeout + config.workers.start_timeout;
        let config = Arc::new(config);
        let runtime = Runtime::start(config.clone(), client::builder().build()?)?;
        let catalog = Loader::inspect(config.clone(), runtime, Arc::new(Grants::new(&config)?), focus.clone()).await?;
        let is_asked = |entry: &&Entry| {
            focus.is_empty()
                || Path::new(&entry.path).canonicalize().is_ok_and(|path| focus.iter().any(|it| path.starts_with(it)))
        };
        let entries: Vec<_> = catalog.entries().iter().filter(is_asked).collect();

        for problem in catalog.problems() {
            print::line(&print::plain(&format!("{}: {}", problem.root, problem.message)));
        }
        for entry in entries.iter().filter(|it| it.status != Status::Ready || !it.diagnostics.is_empty()) {
            print::line(&print::plain(&format!("{} ({}) is {}", entry.name, entry.path, entry.status)));
            for diagnostic in &entry.diagnostics {
                let severity = if diagnostic.is_error() { "error" } else { "warning" };
                print::line(&print::plain(&format!("  {severity}[{}]: {diagnostic}", diagnostic.rule)));
                diagnostic.hint.iter().for_each(|hint| print::line(&print::plain(&format!("    hint: {hint}"))));
            }
        }
        let (found, ready) = (entries.len(), entries.iter().filter(|entry| entry.serving.is_some()).count());
        print::line(&format!("{ready} of {found} skills are ready."));
        Ok(if found > 0 && ready == found { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// A skill's links may lead anywhere in its root, so it is loaded as part of that.
fn roots_around(paths: &[PathBuf], configured: &[PathBuf]) -> Vec<PathBuf> {
    let configured: Vec<_> = configured.iter().filter_map(|root| root.canonicalize().ok()).collect();
    let around = |path: &PathBuf| match configured.iter().find(|root| path.starts_with(root)) {
        Some(root) => root.clone(),
        None => path.parent().filter(|_| path.is_file()).unwrap_or(path).to_owned(),
    };
    paths.iter().map(around).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
