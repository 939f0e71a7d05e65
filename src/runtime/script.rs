//! Runs a bundled script in a scratch directory, with the files that the caller gives, and collects those it produces.

use std::{
    collections::HashMap,
    fs,
    io::{self, Read},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};

use super::{
    launch::{Launcher, cannot_start},
    not_started,
    one_shot::{self, ProcessOutput},
    output,
    worker::pool::Pools,
};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, File, Outcome},
    json::{JsonText, json_text},
    skill::{Diagnostic, Skill},
    task::{blocking, off_async_threads},
    text,
};

/// A request to run one bundled script.
pub struct Script {
    /// The script's path, relative to its skill's directory.
    pub path: String,
    pub args: Vec<String>,
    pub stdin: String,
    /// The files to write into the working directory before the script starts.
    pub files: Vec<File>,
}

/// The most files that are kept from one run.
const MAX_FILES: usize = 1000;
/// Linux refuses a longer argument.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

pub async fn run(
    launcher: &Launcher,
    pools: &Arc<Pools>,
    skill: &Arc<Skill>,
    script: Script,
    attempt: Attempt<'_>,
) -> Outcome {
    if let Err(failure) = validate(&script) {
        return Outcome::not_started(failure);
    }
    one_shot::with_permit(pools, skill, &attempt, run_process(launcher, skill, script, attempt)).await
}

/// Refuses arguments that no process can take, and file names that lead outside the working directory.
fn validate(script: &Script) -> Result<(), Failure> {
    let invalid = |message: String| Err(Failure::new(Code::InvalidArguments, message));
    if script.args.iter().any(|arg| arg.contains('\0') || arg.len() > MAX_ARGUMENT_BYTES) {
        return invalid("An entry of `args` holds a NUL or is over 128 KiB. Pass it in `stdin` or `files`.".into());
    }
    for File { name, .. } in &script.files {
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if name.contains('\0') || Path::new(name).file_name().is_none() || !Path::new(name).components().all(is_plain) {
            let name = text::clip(name, 100);
            return invalid(format!(
                "`{name}` cannot name a file. Use a relative path with no `..`, like data/in.csv."
            ));
        }
    }
    Ok(())
}

async fn run_process(
    launcher: &Launcher,
    skill: &Arc<Skill>,
    script: Script,
    attempt @ Attempt { context, host, .. }: Attempt<'_>,
) -> Result<Outcome, Diagnostic> {
    let (limits, scratch) = (&launcher.config.limits, launcher.dirs.scratch().map_err(cannot_start)?);
    let dir = scratch.path().to_owned();
    let inputs = match blocking(move || write_inputs(&dir, script.files)).await {
        Ok(inputs) => inputs,
        Err(failure) => return Ok(Outcome::not_started(failure)),
    };
    let mut launch = launcher.launch(skill, Some(context.project)).await?;
    launch.work_dir = Some(scratch.path().into());
    let mut command = one_shot::command_for_file(&launch, skill, &script.path)?;
    command.args(script.args);
    if !host.may_start() {
        return Ok(not_started::lease_lost());
    }
    let ProcessOutput { exit, mut stdout, stderr, mut memory } =
        one_shot::run(launch, command, &script.stdin, attempt, limits).await?;
    let exit_code = match exit {
        Ok(code) => code,
        Err(failure) => return Ok(Outcome::unknown(failure).with_logs(stderr)),
    };

    let bytes_left = limits.result.as_u64();
    let dir = scratch.path().to_owned();
    // A file that is text is held twice while it is masked.
    host.memory().grow(&mut memory, 2 * blocking(move || bytes_in(&dir, bytes_left)).await as usize).await;
    let produced = blocking(move || read_outputs(scratch.path(), &inputs, bytes_left));
    let (files, left_out) = produced.await;
    let stdout = match off_async_threads(stdout.kept_bytes(), || output::text(&stdout.take_text(), limits)) {
        Ok(stdout) => stdout,
        Err(failure) => return Ok(Outcome::unusable(failure).with_logs(stderr)),
    };
    let mut data = json_text!({"exit_code": exit_code, "stdout": stdout, "stderr": stderr});
    if left_out > 0 {
        let most = limits.result;
        let note =
            format!("{left_out} more files were not kept: a run keeps {MAX_FILES} files and {most} (`limits.result`).");
        data = data.with_field("note", Some(JsonText::of(&note).view()));
    }
    Ok(Outcome { logs: stderr, files, memory, ..Outcome::success(data) })
}

/// The size of the files in a directory, up to `most`.
fn bytes_in(dir: &Path, most: u64) -> u64 {
    let entries = walkdir::WalkDir::new(dir).follow_root_links(false).into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file()).filter_map(|entry| entry.metadata().ok());
    files.map(|file| file.len()).fold(0, u64::saturating_add).min(most)
}

/// The content of each file that the caller gave, by its full path.
type InputFiles = HashMap<PathBuf, Vec<u8>>;

fn write_inputs(dir: &Path, files: Vec<File>) -> Result<InputFiles, Failure> {
    let write = |File { name, content }| {
        let path = dir.join(&name);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, &content));
        written.map(|()| (path, content)).map_err(|error| {
            let message = format!("The file `{}` cannot be written: {}.", text::clip(&name, 100), error.kind());
            Failure::new(Code::InvalidArguments, message)
        })
    };
    files.into_iter().map(write).collect()
}

/// Returns the regular files that are new or changed, and the number of others that did not fit or could not be read.
/// The gateway reads them from outside the sandbox, so it follows no link.
fn read_outputs(dir: &Path, inputs: &InputFiles, mut bytes_left: u64) -> (Vec<File>, usize) {
    let (mut files, mut left_out) = (Vec::new(), 0);
    let entries = walkdir::WalkDir::new(dir).follow_root_links(false).sort_by_file_name().into_iter().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_file()) {
        let input = inputs.get(entry.path());
        // An input is read even when it does not fit, to find out whether the script has changed it.
        let max_bytes = bytes_left.max(input.map_or(0, |content| content.len() as u64));
        let mut content = Vec::new();
        let is_read = files.len() < MAX_FILES
            && entry.metadata().is_ok_and(|file| file.len() <= max_bytes)
            && open_output(entry.path()).and_then(|file| file.take(max_bytes).read_to_end(&mut content)).is_ok();
        if is_read && input == Some(&content) {
            continue;
        }
        match bytes_left.checked_sub(content.len() as u64).filter(|_| is_read) {
            Some(left) => {
                let name = entry.path().strip_prefix(dir).unwrap_or(entry.path()).to_string_lossy().into_owned();
                files.push(File { name, content });
                bytes_left = left;
            }
            None => left_out += 1,
        }
    }
    (files, left_out)
}

/// The flags keep the gateway from following a link, or waiting on a pipe, that has taken a listed file's place.
fn open_output(path: &Path) -> io::Result<fs::File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    Ok(rustix::io::retry_on_intr(|| rustix::fs::open(path, flags, Mode::empty()))?.into())
}
