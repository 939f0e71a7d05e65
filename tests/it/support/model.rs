//! A chat model that follows a script, in OpenAI's and Anthropic's formats.

use super::*;

/// What the script sees of a request.
pub struct Asked {
    pub model: String,
    pub question: String,
    pub has_tools: bool,
    /// The model's turns so far.
    pub round: usize,
    /// The requests before this one.
    pub number: usize,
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
        let of_role =
            |role: &'static str| items(&body["messages"]).iter().filter(move |message| message["role"] == role);
        let asked = Asked {
            model: text(&body["model"]).into(),
            question: text(&of_role("user").next().unwrap()["content"]).into(),
            has_tools: body["tools"].is_array(),
            round: of_role("assistant").count(),
            number,
        };
        let chat =
            |message| json!({"choices": [{"message": message}], "usage": {"prompt_tokens": 7, "completion_tokens": 3}});
        let message =
            |block| json!({"role": "assistant", "content": [block], "usage": {"input_tokens": 7, "output_tokens": 3}});
        let reply = match (script(&asked), &*request.target) {
            (Says::Raw(status, body), _) => return respond(status, &[("retry-after", "0")], body),
            (Says::Text(text), "/v1/messages") => message(json!({"type": "text", "text": text})),
            (Says::Call(name, input), "/v1/messages") => {
                message(json!({"type": "tool_use", "id": "c", "name": name, "input": parse(input)}))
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
