//! A model's endpoint that says what a test has queued, and otherwise repeats the prompt. A reply counts 7 + 3 tokens.

use std::{
    collections::VecDeque,
    convert::Infallible,
    ops::Deref,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{body::Body, http::Response};
use futures_util::stream;

use crate::support::*;

#[derive(Clone)]
pub enum Says {
    Text(&'static str),
    CutOff(&'static str),
    Refusal(&'static str),
    /// A status, one header and a body.
    Raw(u16, (&'static str, String), String),
    /// The reply never ends.
    Nothing,
    /// It repeats the prompt once the endpoint has had this many requests.
    EchoAfter(usize),
}

impl Says {
    pub fn error(status: u16, message: &str) -> Self {
        Self::body(status, json!({"error": {"message": message}}))
    }

    pub fn body(status: u16, body: impl ToString) -> Self {
        Self::Raw(status, ("retry-after", "0".into()), body.to_string())
    }
}

pub struct Endpoint {
    server: Server,
    queue: Arc<Mutex<VecDeque<Says>>>,
    replies: Arc<Mutex<Vec<Value>>>,
}

impl Endpoint {
    pub fn start() -> Self {
        let (queue, replies) = (Arc::<Mutex<VecDeque<Says>>>::default(), Arc::<Mutex<Vec<Value>>>::default());
        let (queued, sent, count) = (queue.clone(), replies.clone(), Arc::new(AtomicUsize::new(0)));
        let server = Server::start(move |request, number| {
            count.store(number + 1, SeqCst);
            let says = queued.lock().unwrap().pop_front().unwrap_or(Says::EchoAfter(0));
            let messages = messages_in(&parse(&request.body));
            let (said, wanted) = match &says {
                Says::Raw(status, (name, value), body) => return respond(*status, &[(name, value)], body),
                Says::Text(text) | Says::CutOff(text) | Says::Refusal(text) => (*text, 0),
                Says::Nothing => ("", usize::MAX),
                Says::EchoAfter(wanted) => (text(&items(&messages).last().unwrap()["content"]), *wanted),
            };
            let (reply, count) = (reply(&request.target, &says, said), count.clone());
            sent.lock().unwrap().push(reply.clone());
            Response::new(Body::from_stream(stream::once(async move {
                while count.load(SeqCst) < wanted {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                Ok::<_, Infallible>(reply.to_string())
            })))
        });
        Self { server, queue, replies }
    }

    pub fn url(&self) -> String {
        format!("{}/v1", self.server.url)
    }

    pub fn will(&self, replies: impl IntoIterator<Item = Says>) {
        self.queue.lock().unwrap().extend(replies);
    }

    pub fn count(&self) -> usize {
        self.requests().len()
    }

    pub fn body(&self, number: usize) -> Value {
        parse(&self.requests()[number].body)
    }

    pub fn messages(&self, number: usize) -> Value {
        messages_in(&self.body(number))
    }

    pub fn replies(&self) -> Vec<Value> {
        self.replies.lock().unwrap().clone()
    }
}

impl Deref for Endpoint {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

fn messages_in(body: &Value) -> Value {
    body.get("messages").unwrap_or(&body["input"]).clone()
}

fn reply(path: &str, says: &Says, said: &str) -> Value {
    let (is_cut_off, is_refusal) = (matches!(says, Says::CutOff(_)), matches!(says, Says::Refusal(_)));
    match path {
        "/v1/messages" => json!({
            "id": "r", "type": "message", "role": "assistant", "model": "m-1",
            "content": [{"type": "text", "text": said}],
            "stop_reason": if is_cut_off { "max_tokens" } else if is_refusal { "refusal" } else { "end_turn" },
            "usage": {"input_tokens": 4, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 1, "output_tokens": 3},
        }),
        "/v1/responses" => {
            let part = match is_refusal {
                true => json!({"type": "refusal", "refusal": said}),
                false => json!({"type": "output_text", "text": said, "annotations": []}),
            };
            let status = if is_cut_off { "incomplete" } else { "completed" };
            json!({
                "id": "r", "object": "response", "created_at": 1.0, "model": "m-1", "status": status,
                "parallel_tool_calls": false, "tool_choice": "auto", "tools": [],
                "incomplete_details": is_cut_off.then(|| json!({"reason": "max_output_tokens"})),
                "output": [{"id": "m", "type": "message", "role": "assistant", "status": status, "content": [part]}],
                "usage": {
                    "input_tokens": 7, "output_tokens": 3, "total_tokens": 10,
                    "input_tokens_details": {"cached_tokens": 2, "cache_write_tokens": 0},
                    "output_tokens_details": {"reasoning_tokens": 1},
                },
            })
        }
        _ => {
            let (content, refusal) = ((!is_refusal).then_some(said), is_refusal.then_some(said));
            let message = json!({"role": "assistant", "content": content, "refusal": refusal});
            json!({
                "id": "r", "object": "chat.completion", "created": 1, "model": "m-1",
                "choices": [{"index": 0, "finish_reason": if is_cut_off { "length" } else { "stop" }, "message": message}],
                "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10},
            })
        }
    }
}
