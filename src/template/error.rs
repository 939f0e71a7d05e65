//! Why a template could not be compiled or rendered.

use minijinja::ErrorKind;

use super::{
    FUEL,
    engine_values::{MAX_IMPORTED_BYTES, MAX_TIME},
};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{0}` uses a value that is not defined")]
    Undefined(String),
    #[error("the result is larger than the `limits.request_body` or `limits.nesting` setting allows")]
    TooLarge,
    #[error("it goes through more values than one template may ({} MiB or {} s)", MAX_IMPORTED_BYTES >> 20, MAX_TIME.as_secs())]
    TooMuchWork,
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Converts an error of the engine, and quotes the start of the `source` that caused it.
    pub(super) fn from_engine(source: &str, error: &minijinja::Error) -> Self {
        let source = crate::text::clip(source.trim(), 100);
        match (error.kind(), error.detail()) {
            (ErrorKind::UndefinedError, _) => Self::Undefined(source.into()),
            (ErrorKind::WriteFailure, _) => Self::TooLarge,
            (ErrorKind::OutOfFuel, _) => Self::Invalid(format!("`{source}` takes more than {FUEL} steps")),
            (kind, Some(detail)) => Self::Invalid(format!("`{source}`: {kind}: {detail}")),
            (kind, None) => Self::Invalid(format!("`{source}`: {kind}")),
        }
    }
}
