//! Why the request of an `http` skill or an operation could not be built, and whether the caller or the operator has to fix that.

use std::collections::BTreeSet;

use super::variables::is_argument;
use crate::{
    envelope::{Code, Failure},
    file_info::MAX_FILES_PER_CALL,
    skill::Diagnostic,
    template::{self, TemplateScope},
};

pub const RULE: &str = "invalid-http";

/// The diagnostic for a mistake under `run.http.KEY` in the manifest.
pub fn invalid_key(key: &str, problem: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::error(RULE, format!("`run.http.{key}` is wrong: {problem}"))
}

#[derive(Debug)]
pub enum BuildError {
    /// The arguments name files too often, counting each repetition of one.
    TooManyFiles,
    /// A template rendered to more than the limits allow.
    TooLarge(template::Error),
    /// One of these variables has a value that cannot go where it is used. The text says what is wrong.
    Value(BTreeSet<String>, String),
    /// An argument has a value that cannot go where the operation takes it.
    Argument(String),
    /// The manifest or a setting is wrong, which only the skill's author or the operator can fix.
    Setup(String),
}

/// The innermost cause of a request's failure. It leaves out the URL, which may hold a secret.
pub fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

impl BuildError {
    /// What is wrong, for a request that no argument goes into.
    pub fn problem(self) -> String {
        match self {
            Self::Value(_, problem) | Self::Argument(problem) | Self::Setup(problem) => problem,
            other => Failure::from(other).message,
        }
    }

    /// Classifies a template's error. `variables` are those that the template reads.
    pub fn from_template(error: template::Error, variables: &BTreeSet<String>, scope: &TemplateScope) -> Self {
        match error {
            template::Error::TooLarge | template::Error::TooMuchWork => Self::TooLarge(error),
            template::Error::Invalid(problem) => Self::Value(variables.clone(), problem),
            // A missing setting is not the caller's fault, even where an argument is missing too.
            template::Error::Undefined(_) => {
                match variables.iter().any(|path| !is_argument(path) && scope.get(path).is_none()) {
                    true => Self::Setup(error.to_string()),
                    false => Self::Value(variables.clone(), error.to_string()),
                }
            }
        }
    }
}

impl From<BuildError> for Failure {
    fn from(error: BuildError) -> Self {
        let (is_callers_fault, problem) = match error {
            BuildError::TooLarge(error) => {
                return Self::new(Code::TooLarge, format!("The request was not sent: {error}. Send less."));
            }
            BuildError::TooManyFiles => {
                let message = format!("The request was not sent: it may name {MAX_FILES_PER_CALL} files. Send fewer.");
                return Self::new(Code::TooLarge, message);
            }
            BuildError::Value(variables, problem) => (variables.iter().any(|path| is_argument(path)), problem),
            BuildError::Argument(problem) => (true, problem),
            BuildError::Setup(problem) => (false, problem),
        };
        if is_callers_fault {
            let message = format!("The request was not sent: {problem}. Correct the arguments and call again.");
            Self::new(Code::InvalidArguments, message)
        } else {
            Self::new(
                Code::SkillUnavailable,
                format!("The skill is not set up correctly: {problem}. Tell its operator."),
            )
        }
    }
}
