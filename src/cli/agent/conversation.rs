//! The agent's loop, as any client of the HTTP API could write it: route, ask the model, invoke, and repeat.

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::model::{Api, Model};
use crate::{
    cli::remote::Remote,
    envelope::{Envelope, Failure},
    json::exact::Exact,
    provider::Provider,
    result,
    text::clip,
};

const SYSTEM: &str = "Answer the user with the tools where they fit. Never invent an argument: ask for what is missing. \
    Answer briefly, in the user's language.";
/// An older result that is longer becomes a digest.
const KEPT_CHARS: usize = 500;

pub struct Conversation<'a> {
    pub gateway: &'a Remote,
    pub model: &'a Model,
    pub rounds: usize,
    /// Skills to offer the model.
    pub limit: usize,
    /// A glob of the only skills that are routed to.
    pub only: Option<String>,
    pub spares_writes: bool,
}

/// Who follows a conversation.
pub trait Witness {
    fn routed(&mut self, _route: &Value) {}
    fn called(&mut self, _call: &Called) {}
    /// True if the approval has been decided, either way.
    async fn decide(&mut self, approval_id: &str) -> Result<bool>;
}

pub struct Called {
    pub name: String,
    /// As the model sent them.
    pub arguments: Value,
    pub answer: Envelope,
}

#[derive(Default)]
pub struct Transcript {
    /// What the router offered. If that is nothing, the model was not asked.
    pub candidates: Vec<String>,
    pub calls: Vec<Called>,
    /// The model's last words, or why there are none.
    pub answer: Option<Result<String, String>>,
    pub tokens: u64,
}

#[derive(Deserialize)]
struct Turn {
    messages: Vec<Value>,
    results: Vec<Envelope>,
    pending_approvals: Vec<Value>,
}

impl Conversation<'_> {
    pub async fn hold(&self, question: &str, witness: &mut impl Witness) -> Result<Transcript> {
        let (id, api) = (Uuid::now_v7().to_string(), self.model.api);
        let request = self.gateway.request(Method::POST, &["route"])?.header("x-conversation-id", &id);
        let request = self.only.iter().fold(request, |request, only| request.header("x-allow-skills", only.as_bytes()));
        let body = json!({"query": question, "provider": api.to_string(), "limit": self.limit, "builtins": true});
        let route = self.gateway.send(request.json(&body)).await?;
        witness.routed(&route);
        let candidates =
            route["candidates"].as_array().into_iter().flatten().filter_map(|found| found["skill"].as_str());
        let mut transcript = Transcript { candidates: candidates.map(String::from).collect(), ..Transcript::default() };
        if transcript.candidates.is_empty() {
            return Ok(transcript);
        }

        let (mut messages, mut last_results) = (vec![json!({"role": "user", "content": question})], 0..0);
        for _ in 0..self.rounds {
            let reply = self.model.ask(SYSTEM, &messages, &route["tools"]).await?;
            transcript.tokens += reply.tokens;
            let turn = match self.turn(&id, &reply.response, witness).await? {
                Ok(turn) if !turn.results.is_empty() => turn,
                ended => {
                    let answer =
                        ended.map(|_| reply.text).map_err(|refusal| format!("its calls were refused: {refusal}"));
                    let answer = answer.and_then(|text| {
                        if text.trim().is_empty() { Err("its answer is empty".into()) } else { Ok(text) }
                    });
                    return Ok(Transcript { answer: Some(answer), ..transcript });
                }
            };
            compact(&mut messages[last_results], &transcript.calls, api);
            messages.push(reply.message);
            last_results = messages.len()..messages.len() + turn.messages.len();
            messages.extend(turn.messages);
            let provider = if api == Api::Openai { Provider::Openai } else { Provider::Anthropic };
            for (call, answer) in provider.calls(&reply.response)?.into_iter().zip(turn.results) {
                let decoded =
                    call.arguments.as_str().and_then(|text| serde_json::from_str(text).ok()).map(|Exact(it)| it);
                let name = answer.meta.skill.clone().unwrap_or(call.name);
                transcript.calls.push(Called { name, arguments: decoded.unwrap_or(call.arguments), answer });
                witness.called(transcript.calls.last().expect("it was just pushed"));
            }
        }
        Ok(Transcript { answer: Some(Err(format!("it had no answer after {} rounds", self.rounds))), ..transcript })
    }

    /// Posts the turn again under its key after each decision. The inner error is the model's fault.
    async fn turn(&self, id: &str, response: &Value, witness: &mut impl Witness) -> Result<Result<Turn, Failure>> {
        let key = Uuid::now_v7().to_string();
        let options =
            [("provider", Some(self.model.api.to_string())), ("dry_run", self.spares_writes.then(|| "writes".into()))];
        loop {
            let request = self.gateway.request(Method::POST, &["invoke"])?.query(&options).json(response);
            let request = request.header("idempotency-key", &key).header("x-conversation-id", id);
            let turn: Turn = match self.gateway.exchange(request).await? {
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
                Some(approval) if witness.decide(approval).await? => {}
                _ => return Ok(Ok(turn)),
            }
        }
    }
}

/// Shortens the results that the model has already acted on. They are those of the last of `calls`.
fn compact(messages: &mut [Value], calls: &[Called], api: Api) {
    let results: Vec<_> = match api {
        Api::Openai => messages.iter_mut().collect(),
        Api::Anthropic => {
            messages.iter_mut().filter_map(|message| message["content"].as_array_mut()).flatten().collect()
        }
    };
    for (result, Called { answer, .. }) in results.into_iter().rev().zip(calls.iter().rev()) {
        let Some(text) = result["content"].as_str().filter(|text| text.chars().nth(KEPT_CHARS).is_some()) else {
            continue;
        };
        result["content"] = match answer.meta.invocation_id.as_deref().filter(|_| answer.success) {
            Some(id) => result::digest(&answer.data, id).into(),
            None => clip(text, KEPT_CHARS).into(),
        };
    }
}
