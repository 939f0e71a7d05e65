//! What a worker is started for, and the command line that tells it so.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use serde::Serialize;
use tokio::process::Command;

use crate::{
    config::Config,
    runtime::launch::{Launch, Launcher},
    skill::{Diagnostic, Run, Skill},
};

/// Starts the Python runner. The last argument is the runners' directory.
const PYTHON_MAIN: &str = "import sys; sys.path.append(sys.argv.pop()); import skillgate_worker as w; w.main()";
/// Linux refuses to start a process with a longer variable, counting its name.
const MAX_VARIABLE_BYTES: usize = 128 * 1024 - 2;

#[derive(Clone, Copy)]
pub struct WorkerStart<'a> {
    /// It is `None` for a check, whose worker has no project's data and must not be given calls.
    pub project: Option<&'a str>,
    pub secrets: &'a BTreeMap<String, String>,
    /// The settings whose grants of paths the worker gets.
    pub config: &'a Arc<Config>,
    /// Asks a collection's worker to describe its public functions, and these others.
    pub describe: Option<&'a [String]>,
}

/// The runner's one argument.
#[derive(Serialize)]
struct Setup<'a> {
    entry: &'a Path,
    /// The most calls that the worker gets at once.
    places: usize,
    is_collection: bool,
    describe: Option<&'a [String]>,
    /// Where the packages are that the runner needs for this skill. It is empty if there are none.
    support: &'a Path,
    /// Where `context.attach` puts its copies.
    output_dir: &'a Path,
    /// `limits.file`, past which `context.attach` stops copying.
    max_file_bytes: u64,
}

impl WorkerStart<'_> {
    pub fn command(&self, launch: &Launch, skill: &Skill, launcher: &Launcher) -> Result<Command, Diagnostic> {
        let runners = &launcher.dirs.runners;
        let entry = skill.entry().expect("only Python and Node skills have workers");
        let setup = serde_json::to_string(&Setup {
            entry,
            places: skill.worker_places(),
            is_collection: skill.function.is_some(),
            describe: self.describe,
            support: launch.support_dir().unwrap_or(Path::new("")),
            output_dir: &launch.output_path(),
            max_file_bytes: launcher.config.limits.file.as_u64(),
        });
        let setup = setup.map_err(|error| Diagnostic::error("cannot-start", error.to_string()))?;
        let mut command;
        if matches!(skill.run, Run::Python(_)) {
            command = launch.command(launch.python()?);
            command.args(["-I", "-B", "-u", "-X", "utf8", "-c", PYTHON_MAIN, &setup]).arg(runners);
        } else {
            command = launch.node_command(&entry.to_string_lossy())?;
            command.arg(runners.join("worker.cjs")).arg(setup);
        }
        // A secret that no variable can hold still reaches the skill in its context.
        let fits = |(name, value): &(&String, &String)| {
            !name.contains(['=', '\0']) && !value.contains('\0') && name.len() + value.len() <= MAX_VARIABLE_BYTES
        };
        command.envs(self.secrets.iter().filter(fits));
        Ok(command)
    }
}
