//! Why a call gets no process, and what its caller is told.

use std::{sync::Arc, time::Duration};

use crate::{
    envelope::{Code, Failure},
    executor::{Outcome, WORKERS_ARE_BUSY},
    runtime::{not_started::paused, worker::handle::StartError},
};

pub enum PoolRefusal {
    /// The call waited for longer than `calls.queue_timeout`.
    QueueTimeout { waited_for_worker: bool },
    /// The gateway is shutting down.
    Stopping,
    /// The skill keeps crashing, and is paused.
    Crashing { retry_after: Duration },
    /// The skill has no worker, and the last one did not start.
    StartFailed { error: Arc<StartError>, retry_after: Duration },
}

impl From<PoolRefusal> for Outcome {
    fn from(refusal: PoolRefusal) -> Self {
        match refusal {
            PoolRefusal::QueueTimeout { waited_for_worker } => {
                let message = match waited_for_worker {
                    true => format!(
                        "No worker became free within `calls.queue_timeout`. Try again shortly. {WORKERS_ARE_BUSY}"
                    ),
                    false => "No process could start within `calls.queue_timeout`. Try again shortly.".into(),
                };
                Self::not_started(Failure::new(Code::Overloaded, message).with_retry_after(Duration::from_secs(1)))
            }
            PoolRefusal::Stopping => {
                Self::not_started(Failure::new(Code::Overloaded, "The gateway is shutting down. Try again."))
            }
            PoolRefusal::Crashing { retry_after } => {
                paused("The skill keeps crashing, so this call was not started.", retry_after)
            }
            PoolRefusal::StartFailed { error, retry_after } => {
                let reason = format!("The skill cannot start: {}.", error.diagnostic.message);
                paused(&reason, retry_after).with_logs(error.logs.clone())
            }
        }
    }
}
