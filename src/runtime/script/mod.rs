//! Runs the scripts that instruction skills bundle.
//!
//! A script runs from its skill's snapshot, so that no file of a caller can stand in for a module that it imports. Its
//! working directory (`work_dir`) has a writable copy of the skill, the files of the run that it continues, and the
//! caller's, which `foreign_code` keeps from posing as the skill's. `collect` finds out what the script made of them,
//! and `installs` supplies its packages.

mod collect;
mod command;
mod foreign_code;
mod hints;
mod installs;
mod listing;
mod skill_paths;
mod spare_dirs;
mod tmp_files;
mod work_dir;

use std::{
    collections::HashSet,
    path::{Component, Path},
    sync::Arc,
    time::SystemTime,
};

pub use collect::Leftovers;
use foreign_code::Protection;
use futures_util::future::BoxFuture;
use installs::Installs;
pub use listing::{KeptFile, Listing, ScriptFile, StoredAs};
pub use skill_paths::{bundled_name, script_name};
use spare_dirs::SpareDirs;
use work_dir::WorkDir;
pub use work_dir::unwritable;

use super::{
    environment::ScriptEnvironment,
    files::{self, InputCopies},
    launch::{Launcher, WorkPaths, cannot_start},
    not_started,
    one_shot::{self, ProcessOutput},
    output,
    worker::pool::Pools,
};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    files::is_binary,
    json::{JsonText, json_text},
    skill::{Diagnostic, Skill},
    task::{blocking, off_async_threads},
    text,
};

/// A request to run one bundled script.
pub struct Script<'a> {
    /// The script's path, relative to its skill's directory.
    pub path: String,
    pub args: Vec<String>,
    pub stdin: String,
    /// The files to write into the working directory before the script starts.
    pub files: Vec<ScriptFile>,
    /// The stored files to put there too, each as its name there and its id.
    pub stored_files: Vec<(String, String)>,
    /// What the run that this one continues has left. It is empty if there is none.
    pub earlier: Listing,
    pub kept: &'a dyn KeptContent,
}

/// Has the content of the files that a listing names.
pub trait KeptContent: Sync {
    /// Writes a file's content and returns its SHA-256. They come one at a time, so together they may exceed the memory.
    fn copy<'a>(&'a self, file: &'a KeptFile, to: &'a mut std::fs::File) -> BoxFuture<'a, Result<String, Failure>>;
}

/// Linux refuses a longer argument.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// A file that is text is held as it is, masked, and encrypted if masking changes it.
const FILE_COPIES: usize = 3;

pub struct Scripts {
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
    pub installs: Installs,
    spare_dirs: Arc<SpareDirs>,
}

impl Scripts {
    pub fn new(launcher: Arc<Launcher>, pools: Arc<Pools>) -> Self {
        Self { installs: Installs::new(launcher.clone()), spare_dirs: Arc::default(), launcher, pools }
    }

    /// Lets go of what is kept for the revisions that are not live.
    pub fn retain(&self, live_revisions: &HashSet<String>) {
        self.installs.retain(live_revisions);
        self.spare_dirs.retain(live_revisions);
    }

    /// A successful outcome comes with the files that the script wrote, and what a later run needs in order to continue in the same files.
    pub async fn run(
        &self,
        skill: &Arc<Skill>,
        mut script: Script<'_>,
        attempt: Attempt<'_>,
    ) -> (Outcome, Option<Leftovers>) {
        // The wait for packages comes before the wait for a process, so that it takes up none of `workers.max`.
        let ready = async {
            validate(&mut script)?;
            self.installs.wait_for(skill, &script.path).await
        };
        let environment = match ready.await {
            Ok(environment) => environment,
            Err(failure) => return (Outcome::not_started(failure), None),
        };
        let mut leftovers = None;
        let run = self.run_process(skill, script, &environment, attempt, &mut leftovers);
        let outcome = one_shot::with_permit(&self.pools, skill, &attempt, Box::pin(run)).await;
        (outcome, leftovers)
    }

    async fn run_process(
        &self,
        skill: &Arc<Skill>,
        script: Script<'_>,
        environment: &ScriptEnvironment,
        attempt @ Attempt { context, host, .. }: Attempt<'_>,
        leftovers: &mut Option<Leftovers>,
    ) -> Result<Outcome, Diagnostic> {
        let (launcher, limits) = (&self.launcher, &self.launcher.config.limits);
        let spare = self.spare_dirs.take(skill, context.project);
        let empty = WorkDir::create(launcher.dirs.scratch().map_err(cannot_start)?, skill).map_err(cannot_start)?;
        let stored_files = Vec::from_iter(script.stored_files.into_iter().map(|(name, id)| KeptFile {
            name,
            mode: work_dir::default_mode(false),
            modified: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            invocation_id: context.invocation_id.into(),
            stored_as: StoredAs::File(id),
        }));
        let given: HashSet<_> =
            script.files.iter().map(|it| &it.name).chain(stored_files.iter().map(|it| &it.name)).cloned().collect();
        let mut listing = script.earlier;
        let set_up = move || {
            let protection = Protection::plan(&empty.skill, &given, &mut listing)?;
            let dir = work_dir::with_bundled_files(spare, empty, &given, &listing, &protection.linked)?;
            Ok((dir, listing, protection))
        };
        let (mut dir, listing, protection) = match blocking(set_up).await {
            Ok(set_up) => set_up,
            Err(failure) => return Ok(Outcome::not_started(failure)),
        };
        let mut launch = launcher
            .launch_in(environment.installed.clone(), skill, Some(context.project), attempt.host.config().clone())
            .await?;
        let paths = WorkPaths { dir: dir.path.clone(), surroundings: dir.surroundings().into() };
        dir.tmp = launch.work_in(paths).map_err(cannot_start)?;
        let earlier_dirs = listing.work_dirs.clone();
        let dir = match work_dir::fill(dir, script.files, stored_files, listing, script.kept).await {
            Ok(dir) => dir,
            Err(failure) => return Ok(Outcome::not_started(failure)),
        };
        let guarded_dir = protection.has_foreign_code.then_some(&*dir.path);
        let mut command = command::build(&launch, skill, &script.path, &environment.installed.venv, guarded_dir)?;
        let args = script.args.iter().map(|arg| skill_paths::relocate(arg, &earlier_dirs, &dir.path));
        command.args(args.map(|arg| skill_paths::expand(&arg, skill, &dir.path)));
        if !host.may_start() {
            return Ok(not_started::lease_lost());
        }
        let ProcessOutput { exit, mut stdout, stderr, mut memory, process } =
            one_shot::run(launch, command, &script.stdin, &InputCopies::default(), attempt, limits).await?;
        let exit_code = match exit {
            Ok(code) => code,
            Err(failure) => return Ok(Outcome::unknown(failure).with_logs(stderr)),
        };

        let (max_bytes, id) =
            (limits.result.as_u64().min(host.files().max_total_size()), context.invocation_id.to_owned());
        let max_file_bytes = limits.file.as_u64();
        let survey = blocking(move || collect::Survey::of(dir, id, max_bytes, max_file_bytes, earlier_dirs)).await;
        host.memory().grow(&mut memory, FILE_COPIES * survey.bytes_to_store()).await;
        let (spare_dirs, project) = (self.spare_dirs.clone(), context.project.to_owned());
        let read = move || {
            let (left, dir) = survey.read_outputs();
            spare_dirs.offer(dir, project);
            left
        };
        let left = blocking(read).await;
        drop(process);

        let mut stdout_file = None;
        if !stdout.is_cut() && off_async_threads(stdout.kept_bytes(), || is_binary(stdout.bytes())) {
            match files::attach_printed(&stdout.take_bytes(), host).await {
                Ok(file) => stdout_file = Some(JsonText::of(&file)),
                Err(failure) => return Ok(Outcome::file_not_stored(&failure).with_logs(stderr)),
            }
        }
        let stdout = stdout.take_text();
        // A script may report a denial and still exit with 0, and many print their errors on standard output.
        let explain = |text: &str| launcher.sandbox.explain_denial(skill, Some(context.project), hints::end_of(text));
        let denial = explain(&stderr).or_else(|| explain(&stdout).filter(|_| exit_code != 0));
        let missing = (exit_code != 0).then(|| hints::for_failure(&script.path, [&stderr, &stdout], environment));
        let hint = denial.into_iter().chain(missing.flatten()).reduce(|first, second| format!("{first} {second}"));
        let stdout = match off_async_threads(stdout.len(), || output::text(&stdout, limits)) {
            Ok(stdout) => stdout,
            Err(failure) => return Ok(Outcome::unusable(failure).with_logs(stderr)),
        };
        let mut data = json_text!({"exit_code": exit_code, "stdout": stdout, "stderr": stderr});
        if let Some(file) = stdout_file {
            data = data.with_field("stdout_file", Some(file.view()));
        }
        let notes = environment.is_partial.then(|| installs::PARTIAL_NOTE.into()).into_iter().chain(protection.note());
        let note = notes.chain(left.notes(limits)).reduce(|first, second| format!("{first} {second}"));
        for (field, text) in [("hint", hint), ("note", note)] {
            if let Some(text) = text {
                data = data.with_field(field, Some(JsonText::of(&text).view()));
            }
        }
        *leftovers = Some(left);
        Ok(Outcome { logs: stderr, memory, ..Outcome::success(data) })
    }
}

/// Refuses arguments that no process can take, and files that lead outside the working directory and `/tmp`. It also
/// spells each file's name as a listing would.
fn validate(script: &mut Script) -> Result<(), Failure> {
    let invalid = |message: String| Err(Failure::new(Code::InvalidArguments, message));
    if script.args.iter().any(|arg| arg.contains('\0') || arg.len() > MAX_ARGUMENT_BYTES) {
        return invalid("An entry of `args` holds a NUL or is over 128 KiB. Pass it in `stdin` or `files`.".into());
    }
    for name in
        script.files.iter_mut().map(|file| &mut file.name).chain(script.stored_files.iter_mut().map(|(name, _)| name))
    {
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let (prefix, rest) =
            name.split_at(if name.starts_with(tmp_files::PREFIX) { tmp_files::PREFIX.len() } else { 0 });
        if rest.contains('\0') || Path::new(rest).file_name().is_none() || !Path::new(rest).components().all(is_plain) {
            let name = text::clip(name, 100);
            return invalid(format!(
                "`{name}` cannot name a file. Use a relative path with no `..`, like data/in.csv."
            ));
        }
        let parts: Vec<_> = rest.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        *name = format!("{prefix}{}", parts.join("/"));
    }
    Ok(())
}
