//! Why the request of an `http` skill or an operation could not be built, and whether the caller or the operator has to fix that.

use std::collections::BTreeSet;

use super::variables::{is_argument, is_of_end_user};
use crate::{
    envelope::{Code, Failure},
    executor::Context,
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
    /// The call has nothing at this path, which is below `context.claims`.
    NoClaim(String),
    /// An argument has a value that cannot go where the operation takes it.
    Argument(String),
    /// The manifest or a setting is wrong, which only the skill's author or the operator can fix.
    Setup(String),
}

/// Fails if one of the variables that choose a request's server is a secret whose value the operator does not decide.
pub fn refuse_per_call_secrets(choose_server: &BTreeSet<String>, context: &Context) -> Result<(), BuildError> {
    let is_read = |name: &&String| choose_server.iter().any(|path| path.split('.').nth(1).is_none_or(|it| it == *name));
    context.per_call_secrets().find(is_read).map_or(Ok(()), |name| {
        let problem = format!("the secret `{name}` comes from `header` or `oauth`, so it may not choose the server");
        Err(BuildError::Setup(problem))
    })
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
                match variables.iter().find(|path| !is_argument(path) && scope.get(path).is_none()) {
                    Some(path) if is_of_end_user(path) => Self::NoClaim(path.clone()),
                    Some(_) => Self::Setup(error.to_string()),
                    None => Self::Value(variables.clone(), error.to_string()),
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
            BuildError::NoClaim(path) => {
                let message = format!("The request was not sent: it needs `{path}`. Call with a token that has that.");
                return Self::new(Code::Forbidden, message);
            }
            BuildError::Value(variables, problem)
                if variables.iter().any(|it| is_of_end_user(it)) && !variables.iter().any(|it| is_argument(it)) =>
            {
                return Self::invalid(format!("The request was not sent: {problem}. Check whom the call is made for."));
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
