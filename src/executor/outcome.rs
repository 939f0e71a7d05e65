//! What comes out of one attempt at a skill.

use crate::{effect::Effect, envelope::Failure, json::JsonText, memory::Reservation, trust::Mask};

/// There is one constructor for each effect, so that an executor cannot return a failure without stating its effect.
pub struct Outcome {
    pub result: Result<Output, Failure>,
    pub effect: Effect,
    /// What the skill printed, and any traceback, within `limits.logs`.
    pub logs: String,
    /// The files that a script produced.
    pub files: Vec<File>,
    /// What else must be stored so that a later script can continue in this one's files. It holds no secret in the
    /// clear, and is stored as it is.
    pub continuation: Vec<File>,
    /// What has been reserved for the result and the files.
    pub memory: Reservation,
}

/// What a skill returned.
pub struct Output {
    pub data: JsonText,
    /// The fields that the skill returned beside its `data`.
    pub extra: Option<JsonText>,
}

#[derive(Debug, Clone)]
pub struct File {
    /// The path relative to the script's working directory, or the path of a file in its `/tmp`.
    pub name: String,
    pub content: Vec<u8>,
}

impl Outcome {
    pub fn success(data: JsonText) -> Self {
        Self::success_with_extra(data, None)
    }

    pub fn success_with_extra(data: JsonText, extra: Option<JsonText>) -> Self {
        Self::new(Ok(Output { data, extra }), Effect::TookEffect)
    }

    /// The skill certainly did not get the call.
    pub fn not_started(failure: Failure) -> Self {
        Self::new(Err(failure), Effect::NotStarted)
    }

    /// The skill ran to its end and failed, and is taken to have had no effect.
    pub fn failed(failure: Failure) -> Self {
        Self::new(Err(failure), Effect::NoEffect)
    }

    /// The skill did its work, but its result cannot be used.
    pub fn unusable(failure: Failure) -> Self {
        Self::new(Err(failure), Effect::TookEffect)
    }

    /// The skill got the call, and nobody knows what it did.
    pub fn unknown(failure: Failure) -> Self {
        Self::new(Err(failure), Effect::Unknown)
    }

    pub fn new(result: Result<Output, Failure>, effect: Effect) -> Self {
        Self {
            result,
            effect,
            logs: String::new(),
            files: Vec::new(),
            continuation: Vec::new(),
            memory: Reservation::default(),
        }
    }

    pub fn with_logs(self, logs: String) -> Self {
        Self { logs, ..self }
    }

    pub fn with_memory(self, memory: Reservation) -> Self {
        Self { memory, ..self }
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.result.as_ref().err()
    }

    /// Masks values in the result or the failure. The logs and the files are left as they are.
    pub fn mask_result(&mut self, mask: &Mask) {
        match &mut self.result {
            Ok(Output { data, extra }) => {
                mask.json(data);
                extra.iter_mut().for_each(|extra| mask.fields(extra));
            }
            Err(failure) => mask.failure(failure),
        }
    }
}
