//! A small open model drives the gateway, on a real OpenAI-compatible server.
//!
//! The default run replays the shapes that llama.cpp's server gave, and refuses what it refused.

use crate::support::{model::*, *};

/// The reply of llama.cpp's Chat Completions when its limit on tokens falls inside a call.
const CUT_CHAT_CALL: &str = r#"{"choices": [{"finish_reason": "length", "index": 0, "message": {"role": "assistant",
    "content": "", "tool_calls": [{"type": "function", "function": {"name": "stock", "arguments": "{\"sku\": \"A"},
    "id": "xSzU2vXO"}]}}], "object": "chat.completion", "usage": {"completion_tokens": 24, "prompt_tokens": 1913}}"#;
/// Its Responses API calls the same reply completed.
const CUT_RESPONSES_CALL: &str = r#"{"object": "response", "status": "completed", "output": [{"type": "function_call",
    "status": "completed", "arguments": "{\"sku\": \"A", "call_id": "fc_G8937BWo", "name": "stock"}],
    "usage": {"input_tokens": 202, "output_tokens": 22}}"#;
const UNPARSED_HISTORY: &str =
    r#"{"error": {"code": 500, "message": "Failed to parse tool call arguments as JSON", "type": "server_error"}}"#;
const CONTEXT_IS_FULL: &str = r#"{"error": {"code": 400, "type": "exceed_context_size_error", "n_ctx": 4096,
    "message": "request (11893 tokens) exceeds the available context size (4096 tokens), try increasing it"}}"#;

fn shop() -> Site {
    let site = Site::new();
    let keys = "description: Stock of a product\nreadonly: true\nparameters: [{name: sku, type: string}]";
    site.python("stock", keys, "effect(params.get('sku')); return {'left': 3}");
    site
}

/// The text of the arguments of each call in a request's conversation.
fn past_arguments(body: &Value) -> Vec<&str> {
    let messages = items(body.get("messages").unwrap_or(&body["input"])).iter();
    let calls = messages.map(|message| message.pointer("/tool_calls/0/function").unwrap_or(message));
    calls.filter_map(|call| call["arguments"].as_str()).collect()
}

#[test]
fn a_call_whose_arguments_are_not_json_does_not_break_the_rest_of_the_conversation() {
    for api in ["openai", "openai-responses"] {
        let server = scripted(move |asked| match asked.round {
            _ if past_arguments(&asked.body).iter().any(|text| serde_json::from_str::<Value>(text).is_err()) => {
                Says::Raw(500, UNPARSED_HISTORY)
            }
            0 => Says::Raw(200, if api == "openai" { CUT_CHAT_CALL } else { CUT_RESPONSES_CALL }),
            1 => Says::Call("stock", ""),
            2 => Says::Call("stock", "```json\n{\"sku\": \"B\"}\n```"),
            3 => Says::Call("stock", r#"{ "sku": "C" }"#),
            _ => Says::Text("Three are left."),
        });
        let (site, model) = (shop(), format!("{api}:m@{}/v1", server.url));
        let gateway = site.start();
        let printed = site.cli(&["agent", "Is A in stock?", "--model", &model, "--url", &gateway.url]).unwrap();
        says!(printed, "invalid_arguments", "Three are left.");
        assert_eq!(site.effects(), ["None", "B", "C"]);
        let last = parse(&server.requests().pop().unwrap().body);
        assert_eq!(past_arguments(&last), ["{}", "{}", r#"{"sku":"B"}"#, r#"{ "sku": "C" }"#]);
    }
}

#[test]
fn a_model_that_fills_its_context_fails_that_case_and_not_the_evaluation() {
    let server = scripted(|asked| match (&*asked.model, asked.round, &*asked.question) {
        ("tiny", ..) | (_, 1, "Is A in stock?") => Says::Raw(400, CONTEXT_IS_FULL),
        (_, 0, _) => Says::Call("stock", "{}"),
        _ => Says::Text("Three are left."),
    });
    let site = shop();
    site.file("stock/evals.yaml", "[{question: 'Is A in stock?'}, {question: 'Is B in stock?'}]");
    let eval = |name| site.cli(&["eval", "--min-pass", "50", "--model", &format!("{name}@{}/v1", server.url)]);
    says!(eval("small").unwrap(), "Is A in stock?", "filled its context", "50.0%");
    says!(eval("tiny").unwrap_err(), "the endpoint of `tiny`", "exceeds the available context size");
}

mod models {
    use std::{
        path::PathBuf,
        process::{Command, Stdio},
    };

    use super::*;

    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    fn model_file() -> PathBuf {
        programs::require_pip();
        let files = ["requirements.txt", "write_gguf.py"].map(|name| format!("{ROOT}/tests/real_model/{name}"));
        let recipe: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
        let dir = programs::installed(&(recipe + MODEL), |dir| {
            let tools = tempfile::tempdir_in(dir).unwrap();
            programs::run(Command::new(programs::python()).args(["-m", "venv"]).arg(tools.path()));
            let python = || Command::new(tools.path().join("bin/python"));
            programs::run(python().args(["-m", "pip", "install", "--quiet", "-r", &files[0]]));
            let mut write = python();
            programs::run(write.args([&files[1], MODEL]).arg(dir.join("model.gguf")).env("HF_HUB_CACHE", tools.path()));
        });
        dir.join("model.gguf")
    }

    /// Starts the server, and returns it with the address of its API.
    fn llama_server() -> (programs::Background, String) {
        let (mut command, port) = (Command::new(programs::require("llama-server")), free_port().to_string());
        command.args("--host 127.0.0.1 --ctx-size 2048 --parallel 1 --threads 1 --temp 0 --port".split(' ')).arg(&port);
        command.arg("--model").arg(model_file()).stdout(Stdio::null()).stderr(Stdio::null());
        let (server, url) = (programs::Background(command.spawn().unwrap()), format!("http://127.0.0.1:{port}"));
        let health = || Client::new(url.clone()).try_send(reqwest::Method::GET, "/health", Vec::new());
        eventually("llama-server is ready", || health().is_ok_and(|reply| reply.status == 200));
        (server, url + "/v1")
    }

    #[test]
    #[ignore = "needs llama-server, and downloads a model; run with `cargo test-models`"]
    fn a_small_model_answers_the_agent_a_prompt_skill_and_code() {
        let (_server, url) = llama_server();
        let (site, city) =
            (shop(), json!({"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}));
        let entry = |name, tokens| json!({"name": name, "provider": "openai", "url": url, "model": "m", "skills": ["*"], "max_tokens": tokens});
        site.set(json!({"models": [entry("small", 48), entry("brief", 2)]}));
        for (name, model) in [("extract", "small"), ("cut", "brief")] {
            let keys = format!("parameters: [{{name: text, type: string}}]\noutput: {city}");
            site.file(&format!("{name}/prompt.md"), "Which city is named here? {{ params.text }}")
                .manifest(name, &format!("{keys}\nrun: {{prompt: prompt.md, model: {model}}}"));
        }
        let body = format!("return context.complete('Which city is named here? ' + params['text'], schema={city})");
        let gateway = site.python("code", "readonly: true", &body).start();

        for skill in ["extract", "code"] {
            let reply = gateway.call(skill, json!({"text": "Ann moved to Lisbon in May."}));
            assert!(reply["data"]["city"].is_string() || reply["error"]["code"] == "invalid_output", "{}", reply.text);
            let usage = &gateway.record(&reply)["usage"];
            has!(usage, {"estimated_tokens": 0, "models": ["small"]});
            assert!(usage["input_tokens"].as_u64() > Some(20) && usage["output_tokens"].as_u64() > Some(0), "{usage}");
        }
        has!(gateway.call("cut", json!({"text": "Lisbon"})), {"error": {"details": {"reason": "cut_off"}}});
        let too_long = gateway.call("extract", json!({"text": "a b ".repeat(2000)}));
        has!(too_long, {"error": {"code": "too_large", "details": {"reason": "prompt_too_long"}}});

        for api in ["openai", "anthropic"] {
            let model = format!("{api}:m@{url}");
            let words = ["agent", "Is A in stock?", "--model", &model, "--max-tokens", "24", "--url", &gateway.url];
            match site.cli(&words) {
                Ok(printed) => assert!(printed.contains("route  stock") && printed.lines().count() > 1, "{printed}"),
                Err(printed) => says!(printed, "route  stock", "the model did not finish"),
            }
        }
    }
}
