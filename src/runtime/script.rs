//! A bundled script's run: its scratch directory, the files that go in, and those that come out.

use std::{
    collections::HashMap,
    fs,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Component, Path},
    sync::Arc,
};

use serde_json::json;

use super::{
    command::{self, Ended},
    launch::{Launcher, cannot_start},
};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, File, Outcome},
    skill::{Diagnostic, Skill},
    task::blocking,
    text,
};

/// A run of one bundled script.
pub struct Script {
    /// Relative to the skill.
    pub path: String,
    pub args: Vec<String>,
    pub stdin: String,
    /// Put in the scratch directory first.
    pub files: Vec<File>,
}

const MAX_FILES: usize = 1000;
/// Linux refuses a longer argument.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

pub fn check(script: &Script) -> Result<(), Failure> {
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

pub async fn run(
    launcher: &Launcher,
    skill: &Arc<Skill>,
    script: Script,
    Attempt { context, timeout, host, .. }: Attempt<'_>,
) -> Result<Outcome, Diagnostic> {
    let (limits, scratch) = (&launcher.config.limits, launcher.dirs.scratch().map_err(cannot_start)?);
    let dir = scratch.path().to_owned();
    let given = match blocking(move || put(&dir, script.files)).await {
        Ok(given) => given,
        Err(failure) => return Ok(Outcome::not_started(failure)),
    };
    let mut launch = launcher.launch(skill, Some(context.project)).await?;
    launch.work_dir = Some(scratch.path().into());
    let mut command = command::bundled(&launch, skill, &script.path)?;
    command.args(script.args);
    if !host.may_start() {
        return Ok(super::lease_lost());
    }
    let Ended { exit, mut stdout, stderr } =
        command::run(launch, command, &script.stdin, context, timeout, limits).await?;
    let exit_code = match exit {
        Ok(code) => code,
        Err(failure) => return Ok(Outcome::unknown(failure).with_logs(stderr)),
    };

    let room = limits.result.as_u64();
    let produced = blocking(move || collect(scratch.path(), &given, room));
    let (files, left_out) = produced.await;
    let mut data = json!({"exit_code": exit_code, "stdout": stdout.take_text(), "stderr": stderr});
    if left_out > 0 {
        data["note"] = format!(
            "{left_out} more files were not kept: a run keeps {MAX_FILES} files and {} (`limits.result`).",
            limits.result
        )
        .into();
    }
    Ok(Outcome { logs: stderr, files, ..Outcome::success(data) })
}

type Given = HashMap<std::path::PathBuf, Vec<u8>>;

fn put(dir: &Path, files: Vec<File>) -> Result<Given, Failure> {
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

/// The regular files that are new or changed, and how many of them did not fit. The gateway reads outside the
/// sandbox, so it follows no link.
fn collect(dir: &Path, given: &Given, mut room: u64) -> (Vec<File>, usize) {
    let (mut files, mut left_out) = (Vec::new(), 0);
    let entries = walkdir::WalkDir::new(dir).follow_root_links(false).sort_by_file_name().into_iter().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_file()) {
        let known = given.get(entry.path());
        let most = room.max(known.map_or(0, |content| content.len() as u64));
        let mut content = Vec::new();
        let is_read = files.len() < MAX_FILES
            && entry.metadata().is_ok_and(|file| file.len() <= most)
            && (fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(entry.path()))
                .and_then(|file| file.take(most).read_to_end(&mut content))
                .is_ok();
        if is_read && known == Some(&content) {
            continue;
        }
        match room.checked_sub(content.len() as u64).filter(|_| is_read) {
            Some(left) => {
                let name = entry.path().strip_prefix(dir).unwrap_or(entry.path()).to_string_lossy().into_owned();
                files.push(File { name, content });
                room = left;
            }
            None => left_out += 1,
        }
    }
    (files, left_out)
}
