//! The errors and warnings that loading and checking a skill report to its author.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Diagnostic {
    pub severity: Severity,
    /// A stable name for this kind of finding, such as `unknown-key`.
    pub rule: String,
    pub message: String,
    /// Relative to the skill's directory.
    pub file: Option<String>,
    pub line: Option<usize>,
    pub hint: Option<String>,
    /// The cause may pass by itself, as a network failure does, so the loader soon tries again.
    #[serde(skip)]
    pub is_transient: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The revision does not serve.
    Error,
    Warning,
}

impl Diagnostic {
    pub fn error(rule: &str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            rule: rule.into(),
            message: message.into(),
            file: None,
            line: None,
            hint: None,
            is_transient: false,
        }
    }

    pub fn warning(rule: &str, message: impl Into<String>) -> Self {
        Self::error(rule, message).into_warning()
    }

    pub fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    pub fn at(self, file: impl Into<String>, line: Option<usize>) -> Self {
        Self { file: Some(file.into()), line, ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn transient(self) -> Self {
        Self { is_transient: true, ..self }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(formatter, "{file}:{line}: {}", self.message),
            (Some(file), None) => write!(formatter, "{file}: {}", self.message),
            (None, _) => formatter.write_str(&self.message),
        }
    }
}
