//! Runs a process that serves one call and then exits. Both `command` skills and bundled scripts run this way.

use std::{
    env,
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Instant,
};

use tokio::{io::AsyncWriteExt, net::unix::pipe::Sender, process::Command, time::sleep_until};

use super::{
    capture::{Capture, Excerpt},
    context::ProcessContext,
    files::InputCopies,
    launch::{Launch, cannot_start},
    not_started,
    process::{self, Process},
    worker::pool::{Pools, ProcessKind},
};
use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::{Attempt, Context, Outcome},
    memory::{Deadline, Intake, Reservation},
    skill::{Diagnostic, Language, Skill},
};

/// `SKILL_CONTEXT` lists no files that would take it past this, because Linux refuses a variable of 128 KiB.
const MAX_CONTEXT_BYTES: usize = 120 * 1024;

/// How a process ended, and what it wrote.
pub struct ProcessOutput {
    /// The exit code, or the failure to report if the process timed out or a signal killed it.
    pub exit: Result<i32, Failure>,
    pub stdout: Excerpt,
    pub stderr: String,
    /// What has been reserved for the output.
    pub memory: Reservation,
    /// The process has ended, but its temporary directories stay on disk until this is dropped.
    pub process: Process,
}

/// Waits until the pools have room for one more process, awaits `run`, and tells them whether the skill crashed.
/// An error from `run` means that the process did not start.
pub async fn with_permit(
    pools: &Arc<Pools>,
    skill: &Arc<Skill>,
    attempt: &Attempt<'_>,
    run: impl Future<Output = Result<Outcome, Diagnostic>>,
) -> Outcome {
    let permit = match pools.acquire(skill, attempt, ProcessKind::OneShot).await {
        Ok(permit) => permit,
        Err(refusal) => return refusal.into(),
    };
    let started = Instant::now();
    let outcome = run.await.unwrap_or_else(|diagnostic| not_started::unavailable(&diagnostic.message));
    match outcome.failure() {
        Some(failure) if failure.code == Code::SkillCrashed => permit.crashed(Some(attempt.arguments)),
        _ => permit.answered(started.elapsed()),
    }
    outcome
}

/// As in a shell, a program is a file of the skill only if its name has a slash. Any other is looked up on the path,
/// and then among the npm packages.
pub fn command_for_words(launch: &Launch, skill: &Skill, words: &[String]) -> Result<Command, Diagnostic> {
    let (program, args) = (&words[0], &words[1..]);
    let installed =
        || launch.find_program(program).or_else(|error| launch.find_program_of_package(program).ok_or(error));
    let mut command = match skill.snapshot.file(program).filter(|_| program.contains('/')) {
        Some(_) => command_for_file(launch, skill, program)?,
        None => launch.command(installed()?),
    };
    command.args(args);
    Ok(command)
}

/// The command that runs a bundled file. A file in a known language goes through that language's interpreter, so that
/// neither its mode nor its `#!` line matters.
pub fn command_for_file(launch: &Launch, skill: &Skill, file: &str) -> Result<Command, Diagnostic> {
    let path = skill.snapshot.dir.join(file);
    let mut command = match Language::of(file) {
        Some(Language::Python) => launch.command(launch.python()?),
        // The TypeScript program of a command skill gets no tsx, and names its runtime in its `#!` line.
        Some(Language::Node) if !Language::is_typescript(file) || launch.support_dir().is_some() => {
            launch.node_command(file)?
        }
        Some(Language::Shell) => launch.command(launch.find_program("bash").or_else(|_| launch.find_program("sh"))?),
        Some(Language::Node) | None => return Ok(launch.command(path)),
    };
    command.env("PYTHONPATH", env::join_paths(import_dirs(skill)).unwrap_or_default());
    command.arg(path);
    Ok(command)
}

/// Where a bundled file's Python imports come from. The skill's directory is first, for `from scripts.utils import x`.
pub fn import_dirs(skill: &Skill) -> Vec<PathBuf> {
    [skill.snapshot.dir.clone()].into_iter().chain(skill.snapshot.import_dirs()).collect()
}

/// Warns of a bundled file that Windows line endings would break. Python and Node read any line ending, but a shell,
/// and the kernel on a `#!` line, take the carriage return for part of a word.
pub fn check_line_endings(skill: &Skill, file: &str) -> Option<Diagnostic> {
    let language = Language::of(file);
    let mut first_line = Vec::new();
    let content = std::fs::File::open(skill.snapshot.file(file)?).ok()?;
    BufReader::new(content.take(1024)).read_until(b'\n', &mut first_line).ok()?;
    let is_affected = language == Some(Language::Shell) || language.is_none() && first_line.starts_with(b"#!");
    (is_affected && first_line.ends_with(b"\r\n")).then(|| {
        Diagnostic::warning("line-endings", "the script has Windows line endings, which a shell cannot read")
            .at(file, Some(1))
            .hint("save it with LF line endings")
    })
}

/// Runs the process until it exits or times out. Its input is written while both of its outputs are read, so that no
/// pipe can fill up and stall it.
pub async fn run(
    launch: Launch<'_>,
    mut command: Command,
    stdin: &str,
    copies: &InputCopies,
    Attempt { context, timeout, host, .. }: Attempt<'_>,
    limits: &Limits,
) -> Result<ProcessOutput, Diagnostic> {
    let data_dir = launch.data_dir.to_string_lossy();
    // A skill may well print `SKILL_CONTEXT`, so it holds no secrets. Each secret gets a variable of its own.
    let without_secrets =
        ProcessContext { context: Context { secrets: &Default::default(), ..context }, data_dir: &data_dir };
    command.envs(context.trace_headers().map(|(name, value)| (name.to_uppercase(), value)));
    let mut described = serde_json::json!(without_secrets);
    let files = serde_json::json!(copies.files);
    if !copies.files.is_empty() && described.to_string().len() + files.to_string().len() <= MAX_CONTEXT_BYTES {
        described["files"] = files;
    }
    command.envs(context.secrets).env("SKILL_CONTEXT", described.to_string());
    let spawn = || {
        let (stdout, stdout_writer) = Capture::new(Excerpt::new(limits.result.0, "limits.result"))?;
        let (stderr, stderr_writer) = Capture::new(Excerpt::of_logs(limits.logs.0))?;
        let (stdin_reader, stdin_writer) = io::pipe()?;
        command.stdin(Stdio::from(stdin_reader)).stdout(stdout_writer).stderr(stderr_writer);
        Ok((Sender::from_owned_fd(stdin_writer.into())?, stdout, stderr, launch.spawn(command, None)?))
    };
    let (mut stdin_writer, mut stdout, mut stderr, mut process) = spawn().map_err(cannot_start)?;

    let mut write = std::pin::pin!(async move {
        // A process need not read its input, so a failed write is no error.
        _ = stdin_writer.write_all(stdin.as_bytes()).await;
        drop(stdin_writer);
        std::future::pending().await
    });
    let (mut intake, mut deadline) = (Intake::new(host.memory()), Deadline::after(timeout, host.memory()));
    let cancellation = host.watch_cancellation();
    let exit = loop {
        let has_time = intake.make_room_before(stdout.excerpt.kept_bytes(), &mut deadline).await;
        tokio::select! {
            status = process.exited() => break exit_code(status),
            () = sleep_until(deadline.at) => break Err(process::timed_out(timeout, "stopped")),
            () = cancellation.cancelled() => break Err(process::timed_out(timeout, "stopped")),
            () = &mut write => {}
            () = stdout.read(), if has_time => {}
            () = stderr.read() => {}
        }
    };
    process.kill();
    stdout.drain();
    let memory = intake.take(stdout.excerpt.kept_bytes());
    Ok(ProcessOutput { exit, stdout: stdout.excerpt, stderr: stderr.take_text(), memory, process })
}

fn exit_code(status: Option<ExitStatus>) -> Result<i32, Failure> {
    status.and_then(|status| status.code()).ok_or_else(|| process::crashed(&process::describe_exit(status)))
}
