//! Serves `context.complete`, and words the outcome of a call that lets one of its errors escape.

use std::{collections::VecDeque, sync::Arc};

use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    config::Limits,
    envelope::{Code, Envelope, Failure, Meta},
    executor::{CompletionRequest, Host},
    json::JsonText,
    memory::Reservation,
    runtime::output::exception::MODEL_ERROR,
    schema::{OutputSchema, SchemaProblem},
    skill::Skill,
    task::off_async_threads,
};

/// An older failure that escapes is answered like any other exception.
const KEPT_FAILURES: usize = 256;

/// The latest failures of a call's completions, by the numbers of their messages. A worker only names the one that has
/// escaped, so a skill cannot make up a code or a detail that the gateway acts on.
pub struct FailedCompletions {
    failures: VecDeque<(u64, Failure)>,
    is_possible_write: bool,
}

impl FailedCompletions {
    pub fn of(skill: &Skill) -> Self {
        Self { failures: VecDeque::new(), is_possible_write: skill.is_possible_write() }
    }

    pub fn note(&mut self, number: u64, reply: &Envelope) {
        self.failures.extend(reply.error.clone().map(|failure| (number, failure)));
        if self.failures.len() > KEPT_FAILURES {
            self.failures.pop_front();
        }
    }

    /// A read fails as its completion did. A write has stopped halfway, as after a bug, and the failure's own code
    /// would say that nothing has run. If it `may_have_run`, the call path adds what to do about that.
    pub fn escaped(&self, number: u64, may_have_run: bool) -> Option<Failure> {
        let (_, failure) = self.failures.iter().find(|(own, _)| *own == number)?;
        let failure = failure.clone().raised().with("exception", MODEL_ERROR);
        let mut failure = Failure { is_accident: true, is_from_completion: true, ..failure };
        if self.is_possible_write {
            failure.details.shift_remove("retry_after_ms");
            let cause = failure.message.trim_end_matches(" Try again later.");
            failure.message = match may_have_run {
                true => format!("The skill stopped halfway, at this error: {cause}"),
                false => format!(
                    "The skill stopped halfway, and whatever it had done by then is not undone. Tell the user before \
                     you call it again. It stopped at this error: {cause}"
                ),
            };
            (failure.code, failure.retryable) = (Code::SkillError, false);
        }
        Some(failure)
    }
}

/// `json` is absent if it was larger than the limit.
pub fn start<'a>(
    json: Option<&[u8]>,
    memory: Reservation,
    host: &'a dyn Host,
    limits: &Limits,
) -> BoxFuture<'a, Envelope> {
    let request = match json.filter(|json| json.len() as u64 <= limits.request_body.as_u64()) {
        Some(json) => off_async_threads(json.len(), || read(json, memory, limits)).map_err(|problem| {
            let message = format!("The skill's `context.complete` is wrong: {problem}. Its author must fix this.");
            Failure::new(Code::SkillError, message).with("reason", "invalid_request")
        }),
        None => {
            let message = format!("A prompt may have {} (`limits.request_body`).", limits.request_body);
            Err(Failure::new(Code::TooLarge, message).with("reason", "prompt_too_long"))
        }
    };
    Box::pin(async move {
        let outcome = match request {
            Ok(request) => host.complete(request).await,
            Err(failure) => return failure.into(),
        };
        Envelope { memory: outcome.memory, ..Envelope::new(outcome.result.map(|output| output.data), Meta::default()) }
    })
}

fn read(json: &[u8], memory: Reservation, limits: &Limits) -> Result<CompletionRequest, String> {
    #[derive(Deserialize)]
    struct Request {
        prompt: String,
        model: Option<String>,
    }
    let whole = JsonText::read(json, limits.nesting).map_err(|error| error.to_string())?;
    let Request { prompt, model } =
        serde_json::from_str(whole.json()).map_err(|_| "the prompt and the model's name must be text")?;
    if prompt.trim().is_empty() {
        return Err("the prompt is empty".into());
    }
    let schema = match whole.view().field("schema") {
        schema if schema.is_null() => None,
        schema if !schema.is_object() => return Err("the schema must be a JSON Schema object".into()),
        schema if schema.json().len() as u64 > limits.manifest.as_u64() => {
            return Err(format!("a schema may have {} (`limits.manifest`)", limits.manifest));
        }
        schema => Some(compile(schema.to_value())?),
    };
    Ok(CompletionRequest { model, prompt, data_tag: None, schema, memory })
}

fn compile(schema: Value) -> Result<Arc<OutputSchema>, String> {
    OutputSchema::compile(schema)
        .map(Arc::new)
        .map_err(|SchemaProblem { pointer, message, hint }| format!("at `#{pointer}` of the schema, {message}; {hint}"))
}
