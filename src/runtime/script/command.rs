//! Builds the command that starts a script, with the places that its Python imports come from.

use std::{
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use tokio::process::Command;

use crate::{
    runtime::{
        environment::Venvs,
        launch::{Launch, cannot_start},
        one_shot,
    },
    skill::{Diagnostic, Skill},
};

/// Runs a module as `python -m` does, except that it imports from the script's directory and not from the working one,
/// where a caller's file could pose as a module.
const RUN_AS_MODULE: &str = "import sys; sys.path[0] = sys.argv.pop(1); import runpy; \
                             runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";
/// A script's imports are looked for in this much of its start.
const HEAD_BYTES: u64 = 32 * 1024;

/// `guarded_dir` is the working directory, if it holds code that is not the skill's.
pub fn build(
    launch: &Launch,
    skill: &Skill,
    script: &str,
    venvs: &Venvs,
    guarded_dir: Option<&Path>,
) -> Result<Command, Diagnostic> {
    let path = skill.snapshot.dir.join(script);
    let mut command = match module_name(script).filter(|_| has_relative_import(&path)) {
        Some(module) => {
            let mut command = launch.command(launch.python()?);
            command.args(["-c", RUN_AS_MODULE]).arg(path.parent().unwrap_or(&path)).arg(module);
            command
        }
        None => one_shot::command_for_file(launch, skill, script)?,
    };
    let mut import_dirs = one_shot::import_dirs(skill);
    if !venvs.lower.is_empty() {
        command.env("SKILL_VENVS", env::join_paths(venvs).unwrap_or_default());
    }
    if let Some(dir) = guarded_dir {
        command.env("SKILL_GUARDED_DIR", dir);
    }
    if !venvs.lower.is_empty() || guarded_dir.is_some() {
        import_dirs.insert(0, write_startup_module(launch.temporary_dir()).map_err(cannot_start)?);
    }
    command.env("PYTHONPATH", env::join_paths(import_dirs).unwrap_or_default());
    Ok(command)
}

/// The name by which Python imports a script that is in a package, such as `scripts.report`.
fn module_name(script: &str) -> Option<String> {
    script.strip_suffix(".py").filter(|name| name.contains('/') && !name.contains('.')).map(|it| it.replace('/', "."))
}

/// Whether a script has a line such as `from .utils import load`, which works only when it is run as a module.
fn has_relative_import(path: &Path) -> bool {
    let mut head = Vec::new();
    _ = fs::File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    head.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"from ."))
}

/// Writes the module that adjusts Python's path at its start, and returns its directory.
fn write_startup_module(home: &Path) -> io::Result<PathBuf> {
    let dir = home.join(".python-startup");
    fs::create_dir(&dir)?;
    fs::write(dir.join("sitecustomize.py"), include_str!("sitecustomize.py")).map(|()| dir)
}
