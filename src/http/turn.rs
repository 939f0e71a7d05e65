//! `/invoke?provider=P`: runs the calls of a model's reply, and writes their results in the provider's format.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    images::{ImageContents, ImageLoader},
    large_reply::{self, BrokenOff, PIECE_BYTES, ReplyWriter},
    reply::envelope_parts,
};
use crate::{
    call::{Call, DryRunMode, Origin, TurnAnswer},
    envelope::{Code, Envelope, Failure},
    gateway::Gateway,
    json::JsonText,
    memory::CALL_BYTES,
    provider::{self, Provider, ResultOptions, ResultWriter, ToolCall},
    task::compute,
};

/// The answer to a turn.
#[derive(Serialize, ToSchema)]
pub struct Turn {
    /// The tool results, ready to append to the conversation.
    messages: Vec<Value>,
    /// One envelope per call, in order.
    results: Vec<Envelope>,
    pending_approvals: Vec<PendingApproval>,
}

#[derive(Serialize, ToSchema)]
struct PendingApproval {
    approval_id: String,
    skill: Option<String>,
    /// The call's place in `results`.
    position: usize,
}

pub struct TurnRequest {
    pub provider: Provider,
    pub output: JsonText,
    pub key: Option<String>,
    pub error_status: bool,
    pub wants_images: bool,
    pub dry_run: DryRunMode,
}

pub async fn invoke(gateway: &Arc<Gateway>, origin: &Arc<Origin>, request: TurnRequest) -> Result<Response, Failure> {
    let TurnRequest { provider, output, key, error_status, wants_images, dry_run } = request;
    let is_before_gemini_3 = matches!(provider, Provider::Gemini | Provider::GeminiInteractions)
        && compute(output.size(), || provider::is_before_gemini_3(output.view())).await;
    let mut calls = read_calls(gateway, provider, output).await?;
    let answers_a_program = calls.iter().any(|call| call.program.is_some());
    let options = ResultOptions { error_status, is_before_gemini_3, answers_a_program };
    // The request's own memory covers one call.
    let memory = match calls.len() {
        0 | 1 => None,
        count => Some(gateway.memory.for_caller(&origin.caller.name).hold((count - 1) * CALL_BYTES).await?),
    };
    let skill_calls = take_skill_calls(gateway, origin, &mut calls, dry_run).await;
    let answers = match gateway.calls.turn(origin, key, skill_calls, memory).await {
        Ok(answers) => answers,
        Err(refusal) => return Ok(refusal.into_response()),
    };
    let is_replay = !answers.is_empty() && answers.iter().all(|answer| answer.envelope.meta.replayed);
    let is_short = answers.iter().all(|answer| !answer.is_parked() && answer.envelope.files.is_empty())
        && answers.iter().map(|answer| answer.envelope.size()).sum::<usize>() <= PIECE_BYTES / 2;
    let reply =
        TurnReply { gateway: gateway.clone(), origin: origin.clone(), provider, options, wants_images, calls, answers };
    let response = if is_short {
        let mut json = Vec::new();
        reply.write(&mut ReplySink::Buffer(&mut json)).await.ok().expect("nothing is read, and a buffer takes all");
        ([(axum::http::header::CONTENT_TYPE, "application/json")], json).into_response()
    } else {
        large_reply::written_by(async move |writer| reply.write(&mut ReplySink::Client(writer)).await)
    };
    Ok((is_replay.then_some([("idempotent-replayed", "true")]), response).into_response())
}

async fn read_calls(gateway: &Gateway, provider: Provider, output: JsonText) -> Result<Vec<ToolCall>, Failure> {
    let size = compute(output.size(), || output.view().tree_size()).await;
    let _tree = gateway.memory.reserve(size.bytes).await?;
    compute(output.size(), || provider.calls(&output.view().to_value(), gateway.config.limits.turn_calls)).await
}

/// Makes the calls for the call path, which take over the arguments.
async fn take_skill_calls(
    gateway: &Gateway,
    origin: &Origin,
    calls: &mut [ToolCall],
    dry_run: DryRunMode,
) -> Vec<Call> {
    // What a name in a group means depends on which skills exist, so such a call waits for the first scan.
    let has_group = calls.iter().any(|call| call.group.is_some());
    let catalog = if has_group { gateway.loader.loaded().await } else { gateway.loader.catalog() };
    let take = |call: &mut ToolCall| {
        let skill = call.skill_name(|name| catalog.find(name).is_some_and(|entry| origin.caller.allows(&entry.name)));
        Call { refusal: call.refusal.take(), dry_run, ..Call::new(&skill, std::mem::take(&mut call.arguments)) }
    };
    calls.iter_mut().map(take).collect()
}

struct TurnReply {
    gateway: Arc<Gateway>,
    /// The calls' ids and names are held by the request's memory.
    origin: Arc<Origin>,
    provider: Provider,
    options: ResultOptions,
    wants_images: bool,
    calls: Vec<ToolCall>,
    answers: Vec<TurnAnswer>,
}

enum ReplySink<'a> {
    Buffer(&'a mut Vec<u8>),
    Client(ReplyWriter),
}

impl ReplySink<'_> {
    async fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<(), BrokenOff> {
        match self {
            Self::Buffer(buffer) => buffer.extend_from_slice(bytes.as_ref()),
            Self::Client(writer) => writer.write(bytes).await?,
        }
        Ok(())
    }

    /// Only a reply that goes to the client piece by piece has images.
    async fn write_with(&mut self, json: &str, images: &mut ImageContents) -> Result<(), BrokenOff> {
        match self {
            Self::Client(writer) => images.write(json.as_bytes(), writer).await,
            Self::Buffer(_) => self.write(json).await,
        }
    }
}

impl TurnReply {
    /// Writes a `Turn`. Only one message with its images, and only one result that was parked, is in memory at a time.
    async fn write(self, to: &mut ReplySink<'_>) -> Result<(), BrokenOff> {
        let Gateway { store, memory, .. } = &*self.gateway;
        let mut results = ResultWriter::new(self.provider, self.options);
        let mut loader = ImageLoader::new(&self.gateway, &self.origin.caller, self.provider, self.wants_images);
        let (mut contents, has_calls) = (ImageContents::default(), !self.calls.is_empty());
        let comma = |position| if position > 0 { "," } else { "" };
        to.write([r#"{"messages":["#, if has_calls { results.start() } else { "" }].concat()).await?;
        for (position, (call, answer)) in self.calls.iter().zip(&self.answers).enumerate() {
            // The images come first, because a result that has grown must wait for no other memory.
            let has_place = results.has_place_for_images(call, !answer.envelope.success);
            let images = loader.load(if has_place { &answer.envelope.files } else { &[] }, &mut contents).await;
            let mut envelope = answer.read(store).await?;
            if let ReplySink::Client(_) = to {
                let working_bytes = results.working_bytes(call, &envelope);
                memory.grow(&mut envelope.memory, working_bytes).await;
            }
            let write = || results.result(position, call, &envelope, &images);
            let message = compute(envelope.size(), write).await;
            to.write(comma(position)).await?;
            to.write_with(message.json(), &mut contents).await?;
        }
        let end = if has_calls { results.end() } else { String::new() };
        to.write_with(&(end + r#"],"results":["#), &mut contents).await?;
        let pending: Vec<_> = self.answers.iter().enumerate().filter_map(pending_approval).collect();
        for (position, answer) in self.answers.into_iter().enumerate() {
            let envelope = answer.read(store).await?;
            to.write(comma(position)).await?;
            for part in envelope_parts(&envelope) {
                to.write(part).await?;
            }
        }
        to.write([r#"],"pending_approvals":"#, JsonText::of(&pending).json(), "}"].concat()).await
    }
}

fn pending_approval((position, TurnAnswer { envelope, .. }): (usize, &TurnAnswer)) -> Option<PendingApproval> {
    let failure = envelope.error.as_ref().filter(|failure| failure.code == Code::ConfirmationRequired)?;
    let approval_id = failure.approval_id()?.into();
    Some(PendingApproval { approval_id, skill: envelope.meta.skill.clone(), position })
}
