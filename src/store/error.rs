//! The error of any operation on the database, and what a client is told about it.

use std::{sync::Arc, time::Duration};

use crate::{
    envelope::{Code, Failure},
    memory::NoMemory,
};

/// Postgres's code for a write to a server that only reads, as a demoted primary does.
const READ_ONLY: &str = "25006";

/// The database failed or did not answer. A write that ends in this error may still have been committed.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(super) message: Arc<str>,
    /// Whether the server refused a write because it only reads, which is a sign of a failover.
    pub(super) is_read_only: bool,
    /// Whether the database was never asked, because there was no memory for its answer.
    lacks_memory: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn new(message: impl Into<Arc<str>>) -> Self {
        Self { message: message.into(), is_read_only: false, lacks_memory: false }
    }

    /// The error for a database that has lost what was committed to it.
    pub(super) fn lost(cause: &str) -> Self {
        Self::new(format!(
            "{cause}, so records and idempotency keys may be gone. Restore a backup if you need them, and restart the \
             gateway"
        ))
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let code = error.as_database_error().and_then(|error| error.code());
        Self { is_read_only: code.as_deref() == Some(READ_ONLY), ..Self::new(error.to_string()) }
    }
}

impl From<NoMemory> for Error {
    fn from(_: NoMemory) -> Self {
        Self { lacks_memory: true, ..Self::new("no memory is free for the rows") }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if error.lacks_memory {
            return NoMemory.into();
        }
        Failure::new(Code::StoreUnavailable, "The gateway's database is not answering. Try again in a few seconds.")
            .with_retry_after(Duration::from_secs(1))
    }
}
