//! Prompt skills and `context.complete` ask the models of the configuration.

mod answers;
mod budgets;
mod code;
mod endpoint;
mod failures;
mod keys;
mod loading;
mod templates;
mod usage;

use endpoint::{Endpoint, Says};

use crate::support::*;

const KEY: &str = "sk-the-key-of-the-model-0123456789";
const PROVIDERS: [&str; 3] = ["openai", "openai-responses", "anthropic"];
const TEXT: &str = "parameters: {type: object, properties: {text: {type: string, default: Hi}}}";
const CITY: &str = "output: {type: object, required: [city], properties: {city: {type: string}}}";

/// An entry of `models` named `small`, with these further keys.
fn entry(endpoint: &Endpoint, keys: Value) -> Value {
    let mut entry = json!({
        "name": "small", "provider": "openai", "url": endpoint.url(), "model": "m-1", "api_key_env": "LLM_KEY",
        "skills": ["*"],
    });
    entry.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    entry
}

/// A site with the model `small`.
fn site_with(keys: Value) -> (Site, Endpoint) {
    let (site, endpoint) = (Site::new(), Endpoint::start());
    site.env("LLM_KEY", KEY).set(json!({"models": [entry(&endpoint, keys)]}));
    (site, endpoint)
}

fn site() -> (Site, Endpoint) {
    site_with(json!({}))
}

fn prompt_skill<'a>(site: &'a Site, name: &str, keys: &str, template: &str) -> &'a Site {
    site.write(&format!("skills/{name}/prompt.md"), template)
        .manifest(name, &format!("run: {{prompt: prompt.md, model: small}}\n{keys}"))
}

/// A prompt skill whose prompt is `Say` and its argument `text`.
fn say<'a>(site: &'a Site, name: &str, keys: &str) -> &'a Site {
    prompt_skill(site, name, &format!("{TEXT}\n{keys}"), "Say {{ params.text }}")
}

#[test]
fn each_call_is_a_fresh_context_and_its_data_is_the_answer_alone() {
    for provider in PROVIDERS {
        let (site, model) = site_with(json!({"provider": provider}));
        let gateway = say(&site, "say", "").start();
        assert_eq!(gateway.call("say", json!({"text": "one"})).data(), "Say one");
        // Code's conventions for reporting a failure do not apply to a model's text.
        model.will([Says::Text(r#"<think>Hm.</think> {"success": false}"#)]);
        assert_eq!(gateway.call("say", json!({"text": "two"})).data(), r#"{"success": false}"#);
        assert_eq!(model.messages(1), json!([{"role": "user", "content": "Say two"}]), "{provider}");
        has!(model.body(1), {"model": "m-1", "tools": null, "system": null, "instructions": null});
        let (header, value) = match provider {
            "anthropic" => ("x-api-key", KEY.into()),
            _ => ("authorization", format!("Bearer {KEY}")),
        };
        assert_eq!(model.requests()[0].headers[header], *value);
    }
}

#[test]
fn a_prompt_skill_takes_every_way_in_and_passes_the_same_guards() {
    let (site, model) = site();
    site.set(json!({"policies": [{"name": "no", "skills": "say", "when": "params.text == 'no'", "then": "deny"}]}));
    site.manifest("both", "pipeline: [{skill_id: say, for_each: [a, b], input_template: {text: '{{ item }}'}}]");
    site.python("nested", "readonly: true", "return context.call('say', {'text': 'inside'}).data");
    let gateway = say(&site, "say", "").start();
    assert_eq!(gateway.tool("say", json!({"text": "MCP"})), "Say MCP");
    has!(gateway.turn(&[("say", json!({"text": "turn"}))]), {"results": [{"data": "Say turn"}]});
    says!(gateway.run("both").data(), "Say a", "Say b");
    assert_eq!(gateway.run("nested").data(), "Say inside");
    let tools = gateway.mcp("tools/list", json!({})).ok();
    let tool = items(&tools["result"]["tools"]).iter().find(|tool| tool["name"] == "say").unwrap();
    has!(tool, {"annotations": {"readOnlyHint": true}});

    gateway.call("say", json!({"text": "no"})).fails(403, "policy_denied");
    gateway.call("say", json!({"text": {}})).fails(422, "invalid_arguments");
    has!(gateway.post("/invoke", json!({"skill": "say", "dry_run": true})), {"meta": {"dry_run": true}});
    assert_eq!(model.count(), 5);
}

#[test]
fn a_cache_hit_and_a_replay_ask_no_model_and_have_no_usage() {
    let (site, model) = site();
    let gateway = say(say(&site, "cached", "cache: 1h"), "say", "").start();
    for (client, skill) in [(Client::clone(&gateway), "cached"), (gateway.key("k"), "say")] {
        let (first, again) = (client.run(skill), client.run(skill));
        assert_eq!(first.data(), again.data());
        has!(gateway.record(&first), {"usage": {"total_tokens": 10}});
    }
    assert_eq!(each(&gateway.audit(""), "/usage/total_tokens"), json!([null, 10, null, 10]));
    assert_eq!(model.count(), 2);
}

#[test]
fn a_model_gets_no_more_completions_at_once_than_its_concurrency() {
    let (site, model) = site_with(json!({"concurrency": 1}));
    let gateway = say(say(&site, "say", ""), "hasty", "timeout: 300ms").start();
    model.will([Says::Nothing]);
    let first = gateway.start("say", json!({}));
    eventually("the model is asked", || model.count() == 1);
    let second = gateway.run("hasty");
    second.fails(503, "overloaded");
    has!(gateway.record(&second), {"executed": false, "usage": null, "error": {"details": {"reason": "model_busy"}}});

    gateway.post(&format!("/invocations/{first}/cancel"), json!({})).ok();
    has!(gateway.ended(&first), {"status": "cancelled", "usage": {"requests": 1, "estimated_tokens": 2}});
    assert_eq!(gateway.run("say").data(), "Say Hi");
}

mod sdks {
    use super::*;

    #[test]
    #[ignore = "needs the network once, for the providers' SDKs; run with `cargo test-sdks`"]
    fn requests_and_the_replies_of_these_tests_fit_the_official_types() {
        let mut exchanges = Vec::new();
        for provider in PROVIDERS {
            let (site, model) = site_with(json!({"provider": provider, "max_tokens": 500, "effort": "low"}));
            say(&site, "optional", "output: {type: object, properties: {n: {type: integer, minimum: 1}}}");
            let gateway = say(say(&site, "say", ""), "city", CITY).start();
            model.will([Says::Text("Oslo"), Says::Text(r#"{"city": "Oslo"}"#), Says::Text("{}")]);
            model.will([Says::CutOff("Os"), Says::Refusal("No.")]);
            gateway.call("city", json!({"text": "Where, then?"})).data();
            gateway.run("optional").data();
            gateway.run("say").fails(502, "invalid_output");
            gateway.run("say").fails(200, "skill_error");
            let replies = model.replies().into_iter().enumerate();
            exchanges.extend(replies.map(|(number, reply)| json!([provider, model.body(number), reply])));
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, json!(exchanges).to_string()).unwrap();
        let mut check = std::process::Command::new(programs::python_with_clients());
        assert_eq!(programs::run(check.arg(format!("{ROOT}/tests/sdks/check_completions.py")).arg(file.path())), "15");
    }
}
