//! Turns a worker's report of an exception into a failure for the caller, or into a diagnostic for the skill's author.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use crate::{
    envelope::{Code, Failure},
    skill::Diagnostic,
    text::{self, pattern},
};

/// Matches the line that Node prints above an uncaught error in an ES module. Node gives the position of such a
/// module's syntax error nowhere else.
static MODULE_POSITION: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^file://\S*/([^/\s]+):(\d+)$"));

/// What a worker sends when the skill does not import, raises an exception, or returns something with no JSON form.
#[derive(Default, Deserialize)]
pub struct ErrorReport {
    pub message: String,
    /// The name of the exception's class.
    exception: Option<String>,
    /// The module that could not be found.
    module: Option<String>,
    file: Option<String>,
    line: Option<usize>,
    hint: Option<String>,
    /// Whether the skill's own code raised it with `raise` or `throw`.
    #[serde(default)]
    pub is_deliberate: bool,
    /// For a `ModelError`, the number of the `complete` message whose reply it stands for.
    pub completion: Option<u64>,
}

impl ErrorReport {
    /// Stands in for the report of a worker that ended without sending one. `how_it_ended` follows the word "it".
    pub fn from_exit(how_it_ended: &str, logs: &str) -> Self {
        let last_line = logs.lines().rfind(|line| !line.trim().is_empty()).map(|line| text::clip(line, 300));
        Self {
            message: format!(
                "its process {how_it_ended}{}",
                last_line.map(|it| format!(" after printing: {it}")).unwrap_or_default()
            ),
            ..Self::default()
        }
    }

    /// Whether `run` was awaiting a task that something else cancelled, such as the timeout of another call that
    /// awaited the same task. The task may have done its work by then.
    pub fn was_cancelled(&self) -> bool {
        self.exception.as_deref() == Some("CancelledError")
    }

    /// Words an exception from `run` for the model that called the skill.
    pub fn into_failure(self) -> Failure {
        let (is_retryable, exception) = (self.was_cancelled(), self.exception.unwrap_or_default());
        if let Some(module) = self.module {
            let message =
                format!("The skill needs the module `{module}`, which is not installed. Its author must declare it.");
            return Failure::new(Code::SkillError, message)
                .raised()
                .with("exception", exception)
                .with("module", module);
        }
        let message = match exception.as_str() {
            _ if self.message.trim().is_empty() => format!("The skill raised {exception}."),
            // A `KeyError`'s message is only the key, which says nothing by itself.
            "KeyError" => format!("KeyError: {}", self.message),
            _ => self.message,
        };
        Failure::new(Code::SkillError, message).raised().retryable(is_retryable).with("exception", exception)
    }

    /// Words a failed import for the skill's author. `entry` is the file that was imported.
    pub fn into_diagnostic(self, entry: &str, is_python: bool, logs: &str) -> Diagnostic {
        let printed = MODULE_POSITION.captures(logs).map(|position| {
            let name = percent_encoding::percent_decode_str(&position[1]).decode_utf8_lossy().into_owned();
            (if entry.ends_with(&format!("/{name}")) { entry.into() } else { name }, position[2].parse().ok())
        });
        let (file, line) = self.file.map(|file| (file, self.line)).or(printed).unwrap_or((entry.into(), None));
        if let Some(module) = self.module {
            let hint = match () {
                () if module.starts_with('.') => "add the file to the skill, or correct its path",
                () if is_python => {
                    "list its package in a requirements.txt beside the manifest, or its directory under `libraries`"
                }
                () => "list its package under `dependencies` in a package.json beside the manifest",
            };
            let message = format!("the module `{module}` is not installed");
            return Diagnostic::error("missing-module", message).at(file, line).hint(hint);
        }
        let exception = self.exception.as_deref().unwrap_or_default();
        let hint = self.hint.as_deref().unwrap_or(match exception {
            "SyntaxError" | "IndentationError" | "TabError" => "correct the syntax on that line",
            _ if exception == "PermissionError" || self.message.contains("EACCES") => {
                "the sandbox allows only the skill's own directories and what its `permissions` list"
            }
            _ => {
                "code outside functions runs at import, with only the declared `secrets` as variables, except \
                  those from `header` and `oauth`"
            }
        });
        let message = if exception.is_empty() { self.message } else { format!("{exception}: {}", self.message) };
        Diagnostic::error("import-failed", message).at(file, line).hint(hint)
    }
}
