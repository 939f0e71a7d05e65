//! The executor of `command` skills, which start a program for each call and give it the arguments on its input.

use std::{os::unix::process::ExitStatusExt, path::Path, process::ExitStatus, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    files::{self, InputCopies, OutputDir},
    launch::{Launcher, cannot_start},
    not_started,
    one_shot::{self, ProcessOutput},
    output::{self, exception, traceback},
    process,
    worker::pool::Pools,
};
use crate::{
    config::Limits,
    effect::Effect,
    envelope::{Code, Failure},
    executor::{Attempt, Executor, Host, Outcome},
    json::JsonText,
    skill::{Diagnostic, Run, Skill},
    task::off_async_threads,
    text,
};

/// The exit code of the `timeout` program when it has stopped its command.
const TIMED_OUT: i32 = 124;
/// The starts of Java's lines that say nothing of a failure: its notice of the gateway's options, and stack frames.
const JAVA_NOISE: [&str; 3] = ["Picked up JAVA_TOOL_OPTIONS", "\tat ", "\t... "];

pub struct CommandExecutor {
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
}

impl CommandExecutor {
    pub fn new(launcher: Arc<Launcher>, pools: Arc<Pools>) -> Self {
        Self { launcher, pools }
    }

    async fn run_process(&self, skill: &Arc<Skill>, attempt: &Attempt<'_>) -> Result<Outcome, Diagnostic> {
        let mut launch =
            self.launcher.launch(skill, Some(attempt.context.project), attempt.host.config().clone()).await?;
        let mut command = one_shot::command_for_words(&launch, skill, command_line(skill))?;
        let output_dir = OutputDir::create(&launch.output_path()).map_err(cannot_start)?;
        command.env("SKILL_OUTPUT_DIR", launch.output_path());
        let input_dir = (!attempt.host.given_files().is_empty()).then(|| launch.make_input_dir()).transpose()?;
        let copies = match &input_dir {
            Some(dir) => match InputCopies::make(dir, attempt).await {
                Ok(copies) => copies,
                Err(failure) => return Ok(Outcome::not_started(failure)),
            },
            None => InputCopies::default(),
        };
        if !attempt.host.may_start() {
            return Ok(not_started::lease_lost());
        }
        let stdin = format!("{}\n", copies.with_paths(skill, attempt.arguments).json());
        let limits = &self.launcher.config.limits;
        let is_curl = Path::new(command.as_std().get_program()).ends_with("curl");
        let output = one_shot::run(launch, command, &stdin, &copies, *attempt, limits).await?;
        let outcome = outcome_of(output, &output_dir, is_curl, attempt.host, limits).await;
        Ok(self.launcher.sandbox.explain_outcome(skill, attempt.context.project, outcome))
    }
}

impl Executor for CommandExecutor {
    /// Installs the skill's dependencies, and checks that its program exists.
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move {
            let mut diagnostics = self.launcher.sandbox.check(skill);
            diagnostics.extend(command_line(skill).iter().filter_map(|word| one_shot::check_line_endings(skill, word)));
            let launch = self.launcher.launch(skill, None, self.launcher.settings.config()).await;
            diagnostics.extend(
                launch.and_then(|launch| one_shot::command_for_words(&launch, skill, command_line(skill))).err(),
            );
            diagnostics
        })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let run = self.run_process(skill, &attempt);
            one_shot::with_permit(&self.pools, skill, &attempt, run).await
        })
    }

    fn default_concurrency(&self, _: &Skill) -> usize {
        self.launcher.config.workers.per_skill
    }
}

/// The program and its arguments, as the manifest's `command` gives them.
fn command_line(skill: &Skill) -> &[String] {
    let Run::Command(words) = &skill.run else { unreachable!("this executor gets only `command` skills") };
    words
}

async fn outcome_of(
    ProcessOutput { exit, mut stdout, stderr, memory, process: _keeps_output_dir }: ProcessOutput,
    output_dir: &OutputDir,
    is_curl: bool,
    host: &dyn Host,
    limits: &Limits,
) -> Outcome {
    let (is_cut, stdout) = (stdout.is_cut(), stdout.take_bytes());
    let is_binary = off_async_threads(stdout.len(), || crate::files::is_binary(&stdout));
    let mut outcome = match exit {
        Err(failure) => Outcome::unknown(failure),
        Ok(_) if is_cut && is_binary => {
            let mut failure = output::too_large(limits);
            failure.message += " The skill's author can have it write a larger file to `SKILL_OUTPUT_DIR`.";
            Outcome::unusable(failure)
        }
        Ok(_) if is_cut => Outcome::unusable(output::too_large(limits)),
        // A shell exits with 128 plus the signal's number when a signal killed the program that it ran.
        Ok(code @ 129..=159) => {
            Outcome::unknown(process::crashed(&process::describe_exit(Some(ExitStatus::from_raw(code - 128)))))
        }
        Ok(0) if is_binary => match files::attach_printed(&stdout, host).await {
            Ok(file) => Outcome::success(JsonText::of(&file)),
            Err(failure) => Outcome::file_not_stored(&failure),
        },
        Ok(0) => off_async_threads(stdout.len(), || parse_stdout(&stdout, limits)),
        Ok(code) if is_binary => nonzero_exit(code, is_curl, b"", &stderr, limits),
        Ok(code) => off_async_threads(stdout.len(), || nonzero_exit(code, is_curl, &stdout, &stderr, limits)),
    };
    // A program that was stopped may have written only half of a file.
    let was_stopped = outcome.failure().is_some_and(|it| matches!(it.code, Code::Timeout | Code::SkillCrashed));
    if !was_stopped && let Err(failure) = output_dir.attach_all(host).await {
        match &mut outcome.result {
            Ok(_) => outcome = Outcome::file_not_stored(&failure),
            Err(own) => own.message += &format!(" One of its files was not stored. {}", failure.message),
        }
    }
    outcome.with_logs(stderr).with_memory(memory)
}

/// The result is the output as JSON if it parses, and as text otherwise. Output that starts like JSON but does not
/// parse is unusable, since it has probably been cut short.
fn parse_stdout(stdout: &[u8], limits: &Limits) -> Outcome {
    let printed = String::from_utf8_lossy(stdout);
    let trimmed = printed.trim();
    match JsonText::read(trimmed.as_bytes(), limits.nesting) {
        Ok(value) => output::interpret(value),
        Err(error) if ["{", "[{", "[\"", "[["].iter().any(|start| trimmed.starts_with(start)) => {
            Outcome::unusable(output::unusable(error))
        }
        Err(_) if trimmed.is_empty() => Outcome::success(JsonText::NULL),
        Err(_) => output::text(printed.trim_end(), limits).map_or_else(Outcome::unusable, Outcome::success),
    }
}

/// Uses the failure that the skill printed as an envelope, or else its last line. The effect is unknown if the output
/// shows that a request of the skill's own may have arrived.
fn nonzero_exit(code: i32, is_curl: bool, stdout: &[u8], stderr: &str, limits: &Limits) -> Outcome {
    let (failure, may_have_run) = match output::parse(stdout, limits) {
        Outcome { result: Err(reported), effect: Effect::Unknown, .. } => (reported, true),
        Outcome { result: Err(reported), effect: Effect::NoEffect, .. } => (reported, false),
        _ => {
            let stdout = String::from_utf8_lossy(stdout);
            let last_line = last_line(&stdout, stderr).map(|line| format!(": {}", text::clip(line, 1000)));
            let message = format!("The skill exited with code {code}{}", last_line.as_deref().unwrap_or("."));
            let chains = traceback::chains(stderr);
            let was_interrupted = code == TIMED_OUT
                || curl_was_interrupted(is_curl.then_some(code), stderr)
                || exception::leaves_doubt(&chains);
            (Failure { is_accident: !chains.is_empty(), ..Failure::new(Code::SkillError, message) }, was_interrupted)
        }
    };
    output::failed(failure.raised().with("exit_code", code), may_have_run)
}

/// The last line that may say why a program failed.
fn last_line<'a>(stdout: &'a str, stderr: &'a str) -> Option<&'a str> {
    let is_noise = |line: &str| JAVA_NOISE.iter().any(|start| line.starts_with(start));
    let lines = stdout.lines().chain(stderr.lines()).filter(|line| !is_noise(line));
    // Python draws a frame around the members of an exception group.
    let is_frame = |line: &str| line.trim_start_matches(['+', '-']).is_empty();
    lines.map(|line| line.trim().trim_start_matches("| ")).rfind(|line| !is_frame(line)).map(str::trim)
}

/// Whether curl failed after its request may have arrived. This goes by curl's last error, such as
/// `curl: (52) Empty reply from server`. If it printed none, `exit_code` decides, which is given only when curl is the
/// skill's own program.
fn curl_was_interrupted(exit_code: Option<i32>, stderr: &str) -> bool {
    let printed = stderr.lines().rev().find_map(|line| {
        let (code, message) = line.split_once("curl: (")?.1.split_once(") ")?;
        Some((code.parse().ok()?, message))
    });
    match printed.or(exit_code.map(|code| (code, ""))) {
        // The reply was cut short or empty, or the connection broke while sending or receiving.
        Some((18 | 52 | 55 | 56, _)) => true,
        // A timeout leaves doubt, unless it came before there was a connection.
        Some((28, message)) => {
            !["Failed to connect", "Connection time", "Resolving"].iter().any(|it| message.starts_with(it))
        }
        // With `--fail`, the message has the reply's status.
        Some((22, message)) => exception::stated_status_leaves_doubt(message),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_java_failure_quotes_the_exception_and_not_a_stack_frame() {
        let stderr = "Picked up JAVA_TOOL_OPTIONS: -Xmx1g\n\
            Exception in thread \"main\" java.lang.RuntimeException: no report\n\tat Main.main(Main.java:5)\n\
            Caused by: java.io.IOException: no rows\n\tat Main.read(Main.java:9)\n\t... 1 more\n";
        assert_eq!(last_line("", stderr), Some("Caused by: java.io.IOException: no rows"));
    }
}
