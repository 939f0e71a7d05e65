//! A process that serves one call and ends: a `command` skill, or a bundled script.

use std::{
    io::{self, BufRead, BufReader, Read},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use serde_json::Value;
use tokio::{io::AsyncWriteExt, net::unix::pipe::Sender, process::Command, time::sleep};

use super::{
    capture::{Capture, Excerpt},
    context::FullContext,
    launch::{Launch, cannot_start},
    output::{self, exception, traceback},
    process,
};
use crate::{
    config::Limits,
    effect::Effect,
    envelope::{Code, Failure},
    executor::{Attempt, Context, Outcome},
    json,
    skill::{Diagnostic, Language, Skill},
    text,
};

/// The exit code of the `timeout` program when it has stopped its command.
const TIMED_OUT: i32 = 124;

/// How a process ended, and what it wrote.
pub struct Ended {
    /// Its exit code, or why it has none.
    pub exit: Result<i32, Failure>,
    pub stdout: Excerpt,
    pub stderr: String,
}

/// A bundled file goes through its language's interpreter, so that neither its mode nor its first line matters.
pub fn bundled(launch: &Launch, skill: &Skill, file: &str) -> Result<Command, Diagnostic> {
    let path = skill.snapshot.dir.join(file);
    let interpreter = match Language::of(file) {
        Some(Language::Python) => launch.python()?,
        Some(Language::Node) => launch.node()?,
        Some(Language::Shell) => launch.find("bash").or_else(|_| launch.find("sh"))?,
        None => return Ok(launch.command(path)),
    };
    let mut command = launch.command(interpreter);
    // Packages expect to be run from their own directory, as in `from scripts.utils import load`.
    command.env("PYTHONPATH", &skill.snapshot.dir);
    command.arg(path);
    Ok(command)
}

/// Python and Node read any line ending, but a shell and the kernel take the carriage return for part of a word.
pub fn line_endings(skill: &Skill, file: &str) -> Option<Diagnostic> {
    let language = Language::of(file);
    let mut first = Vec::new();
    let content = std::fs::File::open(skill.snapshot.file(file)?).ok()?;
    BufReader::new(content.take(1024)).read_until(b'\n', &mut first).ok()?;
    let is_affected = language == Some(Language::Shell) || language.is_none() && first.starts_with(b"#!");
    (is_affected && first.ends_with(b"\r\n")).then(|| {
        Diagnostic::warning("line-endings", "the script has Windows line endings, which a shell cannot read")
            .at(file, Some(1))
            .hint("save it with LF line endings")
    })
}

/// The process that a manifest's `command` names.
pub fn of(launch: &Launch, skill: &Skill, words: &[String]) -> Result<Command, Diagnostic> {
    let mut command = match skill.snapshot.file(&words[0]).filter(|_| words[0].contains('/')) {
        Some(_) => bundled(launch, skill, &words[0])?,
        None => launch.command(launch.find(&words[0])?),
    };
    command.args(&words[1..]);
    Ok(command)
}

pub async fn call(
    launch: Launch<'_>,
    command: Command,
    attempt: &Attempt<'_>,
    limits: &Limits,
) -> Result<Outcome, Diagnostic> {
    let stdin = format!("{}\n", attempt.arguments);
    let is_curl = Path::new(command.as_std().get_program()).ends_with("curl");
    let ended = run(launch, command, &stdin, attempt.context, attempt.timeout, limits).await?;
    let Ended { exit, mut stdout, stderr } = ended;
    let outcome = match exit {
        Err(failure) => Outcome::unknown(failure),
        Ok(_) if stdout.is_cut() => Outcome::unusable(output::too_large(limits)),
        // How a shell reports that a signal killed the program that it ran.
        Ok(code @ 129..=159) => {
            Outcome::unknown(process::crashed(&process::ending(Some(ExitStatus::from_raw(code - 128)))))
        }
        Ok(0) => result(&stdout.take_bytes(), limits),
        Ok(code) => failure(code, is_curl, &stdout.take_bytes(), &stderr, limits),
    };
    Ok(outcome.with_logs(stderr))
}

/// JSON if it is, and otherwise text, unless it sets out to be JSON and breaks off.
fn result(stdout: &[u8], limits: &Limits) -> Outcome {
    let printed = String::from_utf8_lossy(stdout);
    let trimmed = printed.trim();
    match json::parse(trimmed.as_bytes(), limits.nesting) {
        Ok(value) => output::interpret(value),
        Err(error) if ["{", "[{", "[\"", "[["].iter().any(|start| trimmed.starts_with(start)) => {
            Outcome::unusable(output::unusable(error))
        }
        Err(_) if trimmed.is_empty() => Outcome::success(Value::Null),
        Err(_) => Outcome::success(printed.trim_end().into()),
    }
}

fn failure(code: i32, is_curl: bool, stdout: &[u8], stderr: &str, limits: &Limits) -> Outcome {
    let (failure, may_have_run) = match output::parse(stdout, limits) {
        Outcome { result: Err(reported), effect: Effect::Unknown, .. } => (reported, true),
        Outcome { result: Err(reported), effect: Effect::NoEffect, .. } => (reported, false),
        _ => {
            let stdout = String::from_utf8_lossy(stdout);
            let said = stdout.lines().chain(stderr.lines()).rfind(|line| !line.trim().is_empty());
            let said = said.map(|line| format!(": {}", text::clip(line.trim(), 1000)));
            let message = format!("The skill exited with code {code}{}", said.as_deref().unwrap_or("."));
            let was_interrupted = code == TIMED_OUT
                || curl_was_interrupted(is_curl.then_some(code), stderr)
                || exception::leaves_doubt(&traceback::chains(stderr));
            (Failure::new(Code::SkillError, message), was_interrupted)
        }
    };
    output::failed(failure.raised().with("exit_code", code), may_have_run)
}

/// Goes by curl's last line, such as `curl: (52) Empty reply from server`, or by its exit code if it was silent.
fn curl_was_interrupted(exit_code: Option<i32>, stderr: &str) -> bool {
    let printed = stderr.lines().rev().find_map(|line| {
        let (code, message) = line.split_once("curl: (")?.1.split_once(") ")?;
        Some((code.parse().ok()?, message))
    });
    match printed.or(exit_code.map(|code| (code, ""))) {
        // The reply was cut short or empty, or the connection broke while sending or receiving.
        Some((18 | 52 | 55 | 56, _)) => true,
        // A timeout, which may have come before there was a connection.
        Some((28, message)) => {
            !["Failed to connect", "Connection time", "Resolving"].iter().any(|it| message.starts_with(it))
        }
        // With `--fail`, the message has the reply's status.
        Some((22, message)) => exception::stated_status_leaves_doubt(message),
        _ => false,
    }
}

/// Feeds the process and drains both its outputs at once, so that no pipe can fill and stall it.
pub async fn run(
    launch: Launch<'_>,
    mut command: Command,
    stdin: &str,
    context: Context<'_>,
    timeout: Duration,
    limits: &Limits,
) -> Result<Ended, Diagnostic> {
    let data_dir = launch.data_dir.to_string_lossy();
    // Variables are easily printed, so each secret stands alone and this one holds none.
    let public = FullContext { context: Context { secrets: &Default::default(), ..context }, data_dir: &data_dir };
    command.envs(context.trace_headers().map(|(name, value)| (name.to_uppercase(), value)));
    command.envs(context.secrets).env("SKILL_CONTEXT", serde_json::json!(public).to_string());
    let spawn = || {
        let (stdout, to_stdout) = Capture::new(Excerpt::new(limits.result.0, "limits.result"))?;
        let (stderr, to_stderr) = Capture::new(Excerpt::new(limits.logs.0, "limits.logs"))?;
        let (from_input, input) = io::pipe()?;
        command.stdin(Stdio::from(from_input)).stdout(to_stdout).stderr(to_stderr);
        Ok((Sender::from_owned_fd(input.into())?, stdout, stderr, launch.spawn(command, None)?))
    };
    let (mut input, mut stdout, mut stderr, mut process) = spawn().map_err(cannot_start)?;

    let mut feed_then_expire = std::pin::pin!(async {
        // A process need not read its input.
        let feed = async move { _ = input.write_all(stdin.as_bytes()).await };
        tokio::select! {
            () = async { feed.await; std::future::pending().await } => {}
            () = sleep(timeout) => {}
        }
    });
    let exit = loop {
        tokio::select! {
            status = process.exited() => break code(status),
            () = &mut feed_then_expire => break Err(process::timed_out(timeout)),
            () = stdout.read() => {}
            () = stderr.read() => {}
        }
    };
    process.kill();
    stdout.drain();
    Ok(Ended { exit, stdout: stdout.kept, stderr: stderr.take_text() })
}

fn code(status: Option<ExitStatus>) -> Result<i32, Failure> {
    status.and_then(|status| status.code()).ok_or_else(|| process::crashed(&process::ending(status)))
}
