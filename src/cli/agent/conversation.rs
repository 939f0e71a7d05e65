//! The agent's loop, as any client of the HTTP API could write it: route, ask the model, invoke, and repeat.

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{history::History, model::ChatModel};
use crate::{
    cli::remote::RemoteGateway,
    envelope::{Envelope, Failure},
    json::exact::Exact,
    model::ModelError,
    provider::Provider,
};

const SYSTEM_PROMPT: &str = "Answer the user with the tools where they fit. Never invent an argument: ask for what \
    is missing. Answer briefly, in the user's language.";
const OUT_OF_TOKENS: &str =
    "it ran out of tokens before it answered. Raise --max-tokens or its server's context size, or lower --effort";

/// The settings for answering a question with a model and a gateway's skills.
pub struct Conversation<'a> {
    pub gateway: &'a RemoteGateway,
    pub model: &'a ChatModel,
    /// The most times that the model is asked.
    pub rounds: usize,
    /// The most skills that the model is offered.
    pub limit: usize,
    /// A glob that limits which skills the router may offer.
    pub only: Option<String>,
    /// Whether possible writes are only validated. Reads run in either case.
    pub dry_run_writes: bool,
}

/// Is told of each step of a conversation, and decides the approvals that its calls need.
pub trait Observer {
    fn on_route(&mut self, _route: &Value) {}
    fn on_call(&mut self, _call: &AnsweredCall) {}
    /// The endpoint failed on a request with images, so the model is asked again without them.
    fn on_images_refused(&mut self, _error: &anyhow::Error) {}
    /// Returns true if the approval has been approved or denied, and false if it is still undecided.
    async fn decide(&mut self, approval_id: &str) -> Result<bool>;
}

/// A tool call that the model made, and the gateway's answer to it.
pub struct AnsweredCall {
    pub name: String,
    /// The arguments as the model sent them, before any repair.
    pub arguments: Value,
    pub answer: Envelope,
}

#[derive(Default)]
pub struct Transcript {
    /// The skills that the router offered.
    pub candidates: Vec<String>,
    pub calls: Vec<AnsweredCall>,
    pub end: ConversationEnd,
    pub tokens: u64,
}

#[derive(Default)]
pub enum ConversationEnd {
    /// The router offered no skill, so the model was not asked.
    #[default]
    NoSkill,
    /// The model gave this final answer.
    Answered(String),
    /// The model gave no final answer, for this reason.
    Failed(String),
}

/// The reply of `/invoke` to a turn.
#[derive(Deserialize)]
struct Turn {
    messages: Vec<Value>,
    results: Vec<Envelope>,
    pending_approvals: Vec<Value>,
}

impl Transcript {
    fn failed(self, reason: String) -> Self {
        Self { end: ConversationEnd::Failed(reason), ..self }
    }
}

impl Conversation<'_> {
    /// Answers one question. An error means that the gateway or the model's endpoint failed. A failure of the model
    /// itself is in the transcript.
    pub async fn run(&self, question: &str, observer: &mut impl Observer) -> Result<Transcript> {
        self.run_routed_by(question, question, observer).await
    }

    /// Routes by `query`, and gives the model `question`, which may say more.
    pub async fn run_routed_by(&self, query: &str, question: &str, observer: &mut impl Observer) -> Result<Transcript> {
        let (id, api) = (Uuid::now_v7().to_string(), self.model.api());
        let request = self.gateway.request(Method::POST, &["route"])?.header("x-conversation-id", &id);
        let request = self.only.iter().fold(request, |request, only| request.header("x-allow-skills", only.as_bytes()));
        let body =
            json!({"query": query, "provider": api.provider().to_string(), "limit": self.limit, "builtins": true});
        let route = self.gateway.send(request.json(&body)).await?;
        observer.on_route(&route);
        let candidates =
            route["candidates"].as_array().into_iter().flatten().filter_map(|found| found["skill"].as_str());
        let mut transcript = Transcript { candidates: candidates.map(String::from).collect(), ..Transcript::default() };
        if transcript.candidates.is_empty() {
            return Ok(transcript);
        }

        let tools = route["tools"].as_array().cloned().unwrap_or_default();
        let mut history = History::new(api, SYSTEM_PROMPT, question, tools);
        let mut wants_images = true;
        for _ in 0..self.rounds {
            let reply = match self.model.ask(&mut history).await {
                // No API says whether its model takes images, and each server refuses them in words of its own.
                Err(error) if history.withdraw_latest_images() => {
                    observer.on_images_refused(&error);
                    wants_images = false;
                    self.model.ask(&mut history).await
                }
                reply => reply,
            };
            let reply = match reply {
                // A context that cannot hold even the question is a fault of the setup, and stays an error.
                Err(error)
                    if error.downcast_ref().is_some_and(ModelError::is_too_long)
                        && !history.has_only_the_question() =>
                {
                    return Ok(
                        transcript.failed(format!("its replies and their results filled its context: {error:#}"))
                    );
                }
                reply => reply?,
            };
            transcript.tokens += reply.tokens;
            let provider = history.api.provider();
            let turn = match self.run_turn(&id, provider, &reply.response, wants_images, observer).await? {
                Ok(turn) if !turn.results.is_empty() => turn,
                Ok(_) if reply.text.trim().is_empty() => {
                    let reason = if reply.is_out_of_tokens { OUT_OF_TOKENS } else { "its answer is empty" };
                    return Ok(transcript.failed(reason.into()));
                }
                Ok(_) if reply.is_out_of_tokens => {
                    return Ok(transcript.failed(format!("{OUT_OF_TOKENS}. It had written: {}", reply.text)));
                }
                Ok(_) => return Ok(Transcript { end: ConversationEnd::Answered(reply.text), ..transcript }),
                Err(refusal) => return Ok(transcript.failed(format!("its calls were refused: {refusal}"))),
            };
            let calls = provider.calls(&reply.response, usize::MAX)?;
            history.append(reply, turn.messages, transcript.calls.iter().map(|call| &call.answer));
            for (call, answer) in calls.into_iter().zip(turn.results) {
                let decoded = call
                    .arguments
                    .view()
                    .as_text()
                    .and_then(|text| serde_json::from_str(&text).ok())
                    .map(|Exact(it)| it);
                let name = answer.meta.skill.clone().unwrap_or(call.name);
                transcript.calls.push(AnsweredCall {
                    name,
                    arguments: decoded.unwrap_or_else(|| call.arguments.view().to_value()),
                    answer,
                });
                observer.on_call(transcript.calls.last().expect("it was just pushed"));
            }
        }
        Ok(transcript.failed(format!("it had no answer after {} rounds", self.rounds)))
    }

    /// Posts the model's response as a turn, and posts it again under the same key after each approval is decided. The
    /// inner error is the gateway's refusal of a malformed or oversized turn, which is the model's fault.
    async fn run_turn(
        &self,
        id: &str,
        provider: Provider,
        response: &Value,
        wants_images: bool,
        observer: &mut impl Observer,
    ) -> Result<Result<Turn, Failure>> {
        let key = Uuid::now_v7().to_string();
        let options = [
            ("provider", Some(provider.to_string())),
            ("images", (!wants_images).then(|| "false".into())),
            ("dry_run", self.dry_run_writes.then(|| "writes".into())),
        ];
        loop {
            let request = self.gateway.request(Method::POST, &["invoke"])?.query(&options).json(response);
            let request = request.header("idempotency-key", &key).header("x-conversation-id", id);
            let turn: Turn = match self.gateway.send_unchecked(request).await? {
                (true, turn) => serde_json::from_value(turn)?,
                (false, mut refusal) => {
                    let failure: Failure = serde_json::from_value(refusal["error"].take())?;
                    return if matches!(failure.code.http_status(), 400 | 413) {
                        Ok(Err(failure))
                    } else {
                        Err(failure.into())
                    };
                }
            };
            match turn.pending_approvals.first().and_then(|pending| pending["approval_id"].as_str()) {
                Some(approval) if observer.decide(approval).await? => {}
                _ => return Ok(Ok(turn)),
            }
        }
    }
}
