//! `skillgate agent`, with a scripted model.

use std::{io::Write, process::Stdio};

use crate::{
    images::{sample, upload},
    support::{model::*, *},
};

fn ask(gateway: &Gateway, model: &str, question: &str, typed: &str) -> (bool, String) {
    ask_with(gateway, model, question, typed, &[])
}

fn ask_with(gateway: &Gateway, model: &str, question: &str, typed: &str, flags: &[&str]) -> (bool, String) {
    let mut command = gateway.site.command();
    command.args(["agent", question, "--model", model, "--url", &gateway.url]).args(flags);
    let mut agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    _ = agent.stdin.take().unwrap().write_all(typed.as_bytes());
    let output = agent.wait_with_output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn it_prints_each_step_and_compacts_old_results() {
    let site = Site::new();
    let gateway =
        site.python("orders", "description: Lists orders\nreadonly: true", "return list(range(1000))").start();
    for api in MODEL_APIS {
        let server =
            scripted(|asked| if asked.round < 2 { Says::Call("orders", "{}") } else { Says::Text("\u{1b}[2JMany.") });
        let (succeeded, printed) = ask(&gateway, &format!("{api}:m@{}/v1", server.url), "List my orders", "");
        assert!(succeeded && !printed.contains('\u{1b}'), "{printed}");
        says!(printed, "route  orders", "call  orders {}", "result  [0,1,2", "Many.");
        let last = server.requests().pop().unwrap().body;
        assert_eq!(last.matches(",500,").count(), 1);
        says!(last, "invocation_id");
    }
    let conversations = each(&gateway.audit(""), "/conversation_id");
    assert!(conversations[0] == conversations[1] && conversations[1] != conversations[2]);
}

#[test]
fn it_shows_an_image_once_and_does_without_for_a_model_that_refuses_it() {
    let gateway = Site::new().echo("orders", "description: Lists orders").start();
    let id = upload(&gateway, "chart.png", "image/png", &sample("chart.png"));
    let arguments: &str = json!({"id": id}).to_string().leak();
    for api in MODEL_APIS {
        for (refuses, images_sent) in [(false, &[0, 1, 1][..]), (true, &[0, 1, 0, 0])] {
            let server = scripted(move |asked| match asked.round {
                _ if refuses && asked.number == 1 => Says::Raw(400, "This model takes only text."),
                0 | 1 => Says::Call("skillgate_read_file", arguments),
                _ => Says::Text("Three bars."),
            });
            let (succeeded, printed) = ask(&gateway, &format!("{api}:m@{}/v1", server.url), "List my orders", "");
            assert!(succeeded && printed.contains("retry  without images") == refuses, "{printed}");
            says!(printed, format!("file  /files/{id} chart.png"), "Three bars.");
            let sent: Vec<_> = server.requests().iter().map(|request| request.body.matches("iVBOR").count()).collect();
            assert_eq!(sent, images_sent);
        }
    }
}

#[test]
fn it_sends_reasoning_back_untouched_and_edits_nothing_that_came_before_it() {
    // The result is long enough to be shortened, which would break the signature of Claude's next thinking block.
    let gateway =
        Site::new().python("date_utils", "description: Works out dates\nreadonly: true", "return 'x' * 600").start();
    let (_process, url) = strict_model();
    for model in [
        "gpt-6.2-sol",
        "openai-responses:gpt-6.2-sol",
        "openai-responses:gpt-4.1",
        "deepseek-reasoner",
        "anthropic:claude-sonnet-5-6",
        "gemini-interactions:gemini-3-flash",
    ] {
        let (succeeded, printed) = ask(&gateway, &format!("{model}@{url}/v1"), "Work out these dates", "");
        assert!(succeeded && printed.matches("call  date_utils").count() == 3, "{model}: {printed}");
        assert!(printed.contains("\nThe tools said:") && !printed.contains("I should"), "{model}: {printed}");
    }
}

#[test]
fn it_sends_the_effort_and_the_token_limit_only_when_asked_and_in_each_apis_words() {
    let gateway = Site::new().echo("orders", "description: Lists orders").start();
    let plain = [json!({}), json!({"store": false}), json!({"max_tokens": 16000}), json!({"store": false})];
    let asked = [
        json!({"reasoning_effort": "high", "max_completion_tokens": 900}),
        json!({"store": false, "reasoning": {"effort": "high"}, "max_output_tokens": 900}),
        json!({"output_config": {"effort": "high"}, "max_tokens": 900}),
        json!({"store": false, "generation_config": {"thinking_level": "high", "max_output_tokens": 900}}),
    ];
    for (flags, settings) in [(&[][..], plain), (&["--effort", "high", "--max-tokens", "900"], asked)] {
        for (api, expected) in MODEL_APIS.into_iter().zip(settings) {
            let server = scripted(|_| Says::Text("<think>Hm.</think>\nNone."));
            let printed = ask_with(&gateway, &format!("{api}:m@{}/v1", server.url), "List my orders", "", flags).1;
            assert!(printed.ends_with(")\nNone.\n"), "{printed}");
            let mut body = parse(&server.requests()[0].body);
            let content =
                ["model", "messages", "input", "system", "instructions", "system_instruction", "tools", "include"];
            body.as_object_mut().unwrap().retain(|key, _| !content.contains(&key.as_str()));
            assert_eq!(body, expected, "{api}");
        }
    }
}

#[test]
fn it_says_what_to_change_when_reasoning_uses_up_the_tokens() {
    let gateway = Site::new().echo("orders", "description: Lists orders").start();
    let replies = [
        r#"{"choices": [{"finish_reason": "length", "message": {"role": "assistant", "content": "<think>Hm"}}]}"#,
        r#"{"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"},
            "output": [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}]}"#,
        r#"{"role": "assistant", "stop_reason": "max_tokens", "content": [{"type": "thinking", "thinking": "Hm"}]}"#,
        r#"{"status": "incomplete"}"#,
    ];
    for (api, reply) in MODEL_APIS.into_iter().zip(replies) {
        let server = scripted(move |_| Says::Raw(200, reply));
        let (succeeded, printed) = ask(&gateway, &format!("{api}:m@{}/v1", server.url), "List my orders", "");
        assert!(!succeeded && printed.contains("Raise --max-tokens"), "{api}: {printed}");
    }
}

#[test]
fn an_answer_that_was_cut_off_is_a_failure_and_a_refusal_is_shown() {
    let gateway = Site::new().echo("orders", "description: Lists orders").start();
    let cut = r#"{"choices": [{"finish_reason": "length", "message": {"role": "assistant", "content": "You have"}}]}"#;
    let refusal =
        r#"{"choices": [{"finish_reason": "stop", "message": {"role": "assistant", "refusal": "I will not."}}]}"#;
    for (reply, succeeds, shown) in [(cut, false, "It had written: You have"), (refusal, true, "I will not.")] {
        let server = scripted(move |_| Says::Raw(200, reply));
        let (succeeded, printed) = ask(&gateway, &format!("openai:m@{}/v1", server.url), "List my orders", "");
        assert!(succeeded == succeeds && printed.contains(shown), "{printed}");
    }
}

#[test]
fn it_stops_when_nothing_fits_or_after_five_rounds() {
    let gateway = Site::new().echo("orders", "description: Lists orders").start();
    let server = scripted(|_| Says::Call("orders", "{}"));
    let model = format!("m@{}/v1", server.url);
    says!(ask(&gateway, &model, "Tell me a joke", "").1, "No skill fits");
    assert!(server.requests().is_empty());
    let (succeeded, printed) = ask(&gateway, &model, "List my orders", "");
    assert_eq!((succeeded, server.requests().len()), (false, 5));
    says!(printed, "after 5 rounds");
}

#[test]
fn it_asks_before_an_approval() {
    let site = Site::new();
    let gateway = site.python("refund", "readonly: false\nconfirmation_required: true", "effect(params['id'])").start();
    for (arguments, typed, outcome) in [
        (r#"{"id": 0}"#, "", "stays pending"),
        (r#"{"id": 1}"#, "\n", "approval_denied"),
        (r#"{"id": 2}"#, "y\n", "result"),
    ] {
        let server =
            scripted(move |asked| if asked.round == 0 { Says::Call("refund", arguments) } else { Says::Text("Done.") });
        says!(ask(&gateway, &format!("m@{}/v1", server.url), "refund it", typed).1, "Approve refund {\"id\":", outcome);
    }
    assert_eq!(site.effects(), ["2"]);
}

/// A provider's whole response, which calls `refund` twice and ends for this reason.
fn response(provider: &str, reason: &str) -> Value {
    let twice = |call: Value| json!([call, call]);
    match provider {
        "openai" => {
            let message = turn_of(&[("refund", json!({})), ("refund", json!({}))]);
            json!({"choices": [{"finish_reason": reason, "message": message}]})
        }
        "openai-responses" => {
            let call = json!({"type": "function_call", "call_id": "c", "name": "refund", "arguments": "{}", "status": "completed"});
            let (status, details) =
                reason.split_once(':').map_or((reason, None), |(it, why)| (it, Some(json!({"reason": why}))));
            json!({"status": status, "incomplete_details": details, "output": twice(call)})
        }
        "anthropic" => {
            let call = json!({"type": "tool_use", "id": "c", "name": "refund", "input": {}});
            json!({"role": "assistant", "stop_reason": reason, "content": twice(call)})
        }
        "gemini" => {
            let parts = twice(json!({"functionCall": {"name": "refund", "args": {}}}));
            json!({"candidates": [{"finishReason": reason, "content": {"role": "model", "parts": parts}}]})
        }
        "gemini-interactions" => {
            let call = json!({"type": "function_call", "id": "c", "name": "refund", "arguments": {}});
            json!({"status": reason, "steps": twice(call)})
        }
        _ => {
            let content = twice(json!({"toolUse": {"toolUseId": "c", "name": "refund", "input": {}}}));
            json!({"stopReason": reason, "output": {"message": {"role": "assistant", "content": content}}})
        }
    }
}

fn refunds() -> Gateway {
    Site::new().python("refund", "description: Refunds an order", "effect()").start()
}

#[test]
fn no_call_runs_from_a_reply_that_the_provider_says_to_discard() {
    let gateway = refunds();
    for (provider, reasons) in [
        ("openai", "content_filter error"),
        ("openai-responses", "incomplete:content_filter failed cancelled in_progress queued"),
        ("anthropic", "refusal schema_enforcement_failed a_reason_of_next_year"),
        ("gemini", "SAFETY RECITATION OTHER PROHIBITED_CONTENT SPII MALFORMED_FUNCTION_CALL UNEXPECTED_TOOL_CALL"),
        ("gemini-interactions", "failed cancelled in_progress queued budget_exceeded"),
        ("bedrock", "guardrail_intervened content_filtered malformed_model_output malformed_tool_use"),
    ] {
        for reason in reasons.split(' ') {
            let turn = gateway.post(&format!("/invoke?provider={provider}"), response(provider, reason)).ok();
            let refused = json!({"error": {"code": "skipped", "retryable": false}});
            has!(turn["results"], [refused, refused]);
            says!(turn["messages"], reason.rsplit(':').next().unwrap());
        }
    }
    has!(gateway.audit("")[0], {"skill": "refund", "status": "skipped", "executed": false});
    assert!(gateway.site.effects().is_empty());
}

#[test]
fn no_call_runs_beside_a_models_own_refusal() {
    let gateway = refunds();
    let codes = |provider: &str, output: Value| {
        each(&gateway.post(&format!("/invoke?provider={provider}"), output).ok()["results"], "/error/code")
    };
    let mut message = response("openai", "stop")["choices"][0]["message"].take();
    message["refusal"] = "I cannot help with that.".into();
    has!(codes("openai", message), ["skipped", "skipped"]);
    let mut output = response("openai-responses", "completed");
    output["output"][1] =
        json!({"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]});
    has!(codes("openai-responses", output), ["skipped"]);
    let mut interaction = response("gemini-interactions", "completed");
    interaction["steps"][1] = json!({"type": "model_output", "error": {"code": 3, "message": "Blocked."}});
    has!(codes("gemini-interactions", interaction), ["skipped"]);
    assert!(gateway.site.effects().is_empty());

    let mut handed_over = response("anthropic", "tool_use");
    handed_over["content"].as_array_mut().unwrap().insert(1, json!({"type": "fallback"}));
    has!(codes("anthropic", handed_over), ["skipped", null]);
    assert_eq!(gateway.site.effects().len(), 1);
}

#[test]
fn the_calls_of_a_reply_that_ended_as_usual_all_run() {
    let (gateway, mut expected) = (refunds(), 0);
    for (provider, reasons) in [
        ("openai", &["tool_calls", "stop", "function_call", "eos", ""][..]),
        ("openai-responses", &["completed", "incomplete:max_output_tokens"]),
        ("anthropic", &["tool_use", "end_turn", "stop_sequence", "pause_turn"]),
        ("gemini", &["STOP", "FINISH_REASON_UNSPECIFIED"]),
        ("gemini-interactions", &["requires_action", "completed"]),
        ("bedrock", &["tool_use", "end_turn", "stop_sequence"]),
    ] {
        for reason in reasons {
            gateway.post(&format!("/invoke?provider={provider}"), response(provider, reason)).ok();
            expected += 2;
            assert_eq!(gateway.site.effects().len(), expected, "{provider} {reason}");
        }
    }
}

/// A model whose first reply is filtered, and whose second is plain text.
fn filtered_model() -> Server {
    Server::start(|request, number| {
        let reply = match (&*request.target, number) {
            ("/v1/messages", 0) => response("anthropic", "refusal"),
            ("/v1/responses", 0) => response("openai-responses", "incomplete:content_filter"),
            (_, 0) => response("openai", "content_filter"),
            _ => {
                let message = json!({"role": "assistant", "content": "Sorry."});
                json!({"choices": [{"message": message}], "output": [], "role": "assistant", "content": [{"type": "text", "text": "Sorry."}]})
            }
        };
        respond(200, &[("content-type", "application/json")], reply)
    })
}

#[test]
fn it_runs_no_call_of_a_filtered_reply() {
    let gateway = refunds();
    for (api, reason) in
        [("openai", "content_filter"), ("openai-responses", "content_filter"), ("anthropic", "refusal")]
    {
        let model = filtered_model();
        says!(ask(&gateway, &format!("{api}:m@{}/v1", model.url), "Refund my order", "").1, "skipped", reason);
    }
    assert!(gateway.site.effects().is_empty());
}

mod sdks {
    use super::*;
    use crate::support::programs::example;

    #[test]
    #[ignore = "needs curl, jq, and clients from PyPI and npm; run with `cargo test-sdks`"]
    fn the_example_agents_send_their_effort_and_their_models_reasoning() {
        let (python, packages) =
            (programs::python_with_clients(), programs::node_packages("examples/agents/package.json"));
        fs::copy(example("agent.ts"), packages.join("reasoning.ts")).unwrap();
        let gateway = Site::new().echo("date_utils", "").start();
        let (_process, url) = strict_model();
        for (program, file, model) in [
            ("bash".into(), example("agent.sh"), "deepseek-reasoner"),
            (python.clone(), example("openai_chat.py"), "deepseek-reasoner"),
            (python.clone(), example("openai_responses.py"), "gpt-6.2-sol"),
            (python.clone(), example("anthropic_messages.py"), "claude-sonnet-5-6"),
            (packages.join("node_modules/.bin/tsx"), packages.join("reasoning.ts"), "claude-sonnet-5-6"),
        ] {
            let mut agent = programs::agent(program, &gateway, &url);
            says!(programs::run(agent.arg(&file).env("MODEL", model).env("EFFORT", "high")), "The tools said");
            let refused = agent.env("EFFORT", "extreme").output().unwrap();
            says!(String::from_utf8(refused.stderr).unwrap(), "unknown effort");
        }
    }

    #[test]
    #[ignore = "needs curl, jq, and clients from PyPI and npm; run with `cargo test-sdks`"]
    fn the_example_agents_run_no_call_of_a_filtered_reply() {
        programs::require("curl");
        programs::require("jq");
        let python = programs::python_with_clients();
        let packages = programs::node_packages("examples/agents/package.json");
        // The copy finds the installed packages. Its name keeps it apart from the copy that another test runs.
        fs::copy(example("agent.ts"), packages.join("filtered.ts")).unwrap();
        let gateway = refunds();
        for (program, file) in [
            ("bash".into(), example("agent.sh")),
            (python.clone(), example("openai_chat.py")),
            (python.clone(), example("openai_responses.py")),
            (python.clone(), example("anthropic_messages.py")),
            (packages.join("node_modules/.bin/tsx"), packages.join("filtered.ts")),
        ] {
            let model = filtered_model();
            programs::run(programs::agent(program, &gateway, &model.url).arg(&file));
            assert!(!model.requests().is_empty() && gateway.site.effects().is_empty(), "{file:?}");
        }
    }
}
