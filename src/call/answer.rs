//! How a call is answered without running its skill, and the channel that carries any answer to the caller.

use tokio::sync::oneshot;

use super::draft::Draft;
use crate::{
    envelope::{Envelope, Failure},
    json::JsonText,
    store::Record,
};

/// What a stage returns in place of the next stage's input. The call then goes straight to the record stage.
pub struct EarlyAnswer {
    pub draft: Box<Draft>,
    pub answer: Answer,
}

pub enum Answer {
    Refusal(Failure),
    /// The call was only to be validated.
    DryRun {
        normalized: JsonText,
        needs_approval: bool,
    },
    /// An earlier call has the same key, and its outcome is this call's too. It may still be running.
    Replay(Box<Record>),
    /// The same write has just taken effect, for a client that sends no keys. The caller gets an error, which names
    /// the argument that runs the write again.
    Repeat {
        first: Box<Record>,
        repeat_argument: &'static str,
    },
}

impl From<Failure> for Answer {
    fn from(failure: Failure) -> Self {
        Self::Refusal(failure)
    }
}

/// Only the first reply reaches the caller. A call that was answered `in_progress` still runs to its end, and its
/// second reply is dropped.
pub struct ReplySender(Option<oneshot::Sender<Envelope>>);

impl ReplySender {
    pub fn new() -> (Self, oneshot::Receiver<Envelope>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), receiver)
    }

    pub fn send(&mut self, envelope: Envelope) {
        if let Some(sender) = self.0.take() {
            // The caller may have disconnected.
            _ = sender.send(envelope);
        }
    }
}
