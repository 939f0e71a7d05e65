//! A chat model that follows a script, in the format of each API that `skillgate agent` speaks.

use super::*;

pub const MODEL_APIS: [&str; 4] = ["openai", "openai-responses", "anthropic", "gemini-interactions"];

/// What the script sees of a request.
pub struct Asked {
    pub model: String,
    pub question: String,
    pub has_tools: bool,
    /// The model's turns so far.
    pub round: usize,
    /// The requests before this one.
    pub number: usize,
    pub path: String,
    pub body: Value,
}

pub enum Says {
    Text(&'static str),
    /// A tool's name, and the text of its arguments.
    Call(&'static str, &'static str),
    /// A status and a body.
    Raw(u16, &'static str),
}

/// Each reply counts ten tokens.
pub fn scripted(script: impl Fn(&Asked) -> Says + Send + Sync + 'static) -> Server {
    Server::start(move |request, number| {
        let body = parse(&request.body);
        let history = items(body.get("messages").unwrap_or(&body["input"]));
        let question = &history.iter().find(|item| item["role"] != "system").unwrap()["content"];
        let asked = Asked {
            model: text(&body["model"]).into(),
            question: text(question.pointer("/0/text").unwrap_or(question)).into(),
            has_tools: body["tools"].is_array(),
            round: history.iter().filter(|item| item["role"] == "assistant" || item["type"] == "function_call").count(),
            number,
            path: request.target.clone(),
            body: body.clone(),
        };
        let chat =
            |message| json!({"choices": [{"message": message}], "usage": {"prompt_tokens": 7, "completion_tokens": 3}});
        let usage = json!({"input_tokens": 7, "output_tokens": 3});
        let message = |block| json!({"role": "assistant", "content": [block], "usage": usage});
        let response = |item| json!({"status": "completed", "output": [item], "usage": usage});
        let interaction = |status, step| json!({"status": status, "steps": [step], "usage": {"total_tokens": 10}});
        let reply = match (script(&asked), &*request.target) {
            (Says::Raw(status, body), _) => return respond(status, &[("retry-after", "0")], body),
            (Says::Text(text), "/v1/messages") => message(json!({"type": "text", "text": text})),
            (Says::Call(name, input), "/v1/messages") => {
                message(json!({"type": "tool_use", "id": "c", "name": name, "input": parse(input)}))
            }
            (Says::Text(text), "/v1/responses") => response(
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}),
            ),
            (Says::Call(name, arguments), "/v1/responses") => {
                response(json!({"type": "function_call", "call_id": "c", "name": name, "arguments": arguments}))
            }
            (Says::Text(text), "/v1/interactions") => {
                interaction("completed", json!({"type": "model_output", "content": [{"type": "text", "text": text}]}))
            }
            (Says::Call(name, input), "/v1/interactions") => {
                let step = json!({"type": "function_call", "id": "c", "name": name, "arguments": parse(input)});
                interaction("requires_action", step)
            }
            (Says::Text(text), _) => chat(json!({"role": "assistant", "content": text})),
            (Says::Call(name, arguments), _) => {
                let call = json!({"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}});
                chat(json!({"role": "assistant", "tool_calls": [call]}))
            }
        };
        respond(200, &[], reply)
    })
}

/// Starts the examples' scripted model, which reasons and refuses what the real APIs refuse, and returns its address.
pub fn strict_model() -> (programs::Background, String) {
    use std::{io::BufRead, process::Stdio};

    let mut command = std::process::Command::new(programs::python());
    command.arg(programs::example("scripted_model.py")).arg("0").stdout(Stdio::piped()).stderr(Stdio::null());
    let mut process = programs::Background(command.spawn().unwrap());
    let url = std::io::BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (process, url)
}
