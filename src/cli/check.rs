//! `skillgate check`.

use std::{process::ExitCode, sync::Arc};

use anyhow::Result;
use clap::Args;

use super::{print, settings::Settings};
use crate::{
    catalog::{Loader, Status},
    gateway::http_client,
    runtime::Runtime,
    trust::Grants,
};

#[derive(Args)]
pub struct Check {
    /// Directories of skills, or single skills [default: those that `serve` would scan]
    #[arg(value_name = "DIR")]
    skills: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

impl Check {
    /// Fails if any skill would not serve.
    pub async fn run(self) -> Result<ExitCode> {
        let is_own_choice = !self.skills.is_empty();
        let mut config = self.settings.load(self.skills, None)?;
        let state = tempfile::tempdir()?;
        config.state_dir = state.path().into();
        config.scan.ready_timeout = config.dependencies.install_timeout + config.workers.start_timeout;
        config.git.retain(|_| !is_own_choice);
        let config = Arc::new(config);
        let runtime = Runtime::start(config.clone(), http_client().build()?)?;
        let catalog = Loader::inspect(config.clone(), runtime, Arc::new(Grants::new(&config)?)).await?;

        for problem in catalog.problems() {
            print::line(&print::plain(&format!("{}: {}", problem.root, problem.message)));
        }
        for entry in catalog.entries().iter().filter(|it| it.status != Status::Ready || !it.diagnostics.is_empty()) {
            print::line(&print::plain(&format!("{} ({}) is {}", entry.name, entry.path, entry.status)));
            for diagnostic in &entry.diagnostics {
                let severity = if diagnostic.is_error() { "error" } else { "warning" };
                print::line(&print::plain(&format!("  {severity}[{}]: {diagnostic}", diagnostic.rule)));
                diagnostic.hint.iter().for_each(|hint| print::line(&print::plain(&format!("    hint: {hint}"))));
            }
        }
        let (found, ready) = (catalog.entries().len(), catalog.serving().count());
        print::line(&format!("{ready} of {found} skills are ready."));
        Ok(if found > 0 && ready == found { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
