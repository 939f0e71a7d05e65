//! An answer is checked against its schema, with one chance to repair it.

use super::*;

const OSLO: &str = r#"{"city": "Oslo"}"#;

#[test]
fn json_is_found_in_fences_in_prose_and_after_reasoning() {
    let (site, model) = site();
    let gateway = say(&site, "city", CITY).start();
    for answer in [
        OSLO,
        "```json\n{\"city\": \"Oslo\"}\n```",
        "Sure! Here it is [as asked]: {\"city\": \"Oslo\"} Anything else?",
        "<think>It could be {\"city\": \"Bergen\"}.</think>\n\n{\"city\": \"Oslo\"}",
        "It could be {\"city\": \"Bergen\"}.\n</think>\n\n{\"city\": \"Oslo\"}",
    ] {
        model.will([Says::Text(answer)]);
        let reply = gateway.run("city");
        assert_eq!(reply.data(), json!({"city": "Oslo"}), "{answer}");
        has!(gateway.record(&reply), {"usage": {"requests": 1}});
    }
}

#[test]
fn a_wrong_answer_gets_one_repair_and_both_requests_count() {
    for provider in PROVIDERS {
        let (site, model) = site_with(json!({"provider": provider}));
        let gateway = say(&site, "city", CITY).start();
        model.will([Says::Text(r#"{"town": "Oslo"}"#), Says::Text(OSLO)]);
        let repaired = gateway.run("city");
        assert_eq!(repaired.data(), json!({"city": "Oslo"}));
        let messages = model.messages(1);
        let [.., prompt, answer, repair] = items(&messages) else { panic!("{messages}") };
        has!(json!([prompt, answer]), [{"content": "Say Hi"}, {"role": "assistant", "content": r#"{"town": "Oslo"}"#}]);
        says!(repair["content"], "`city`");

        model.will([Says::Text(r#"{"city": "Os"#), Says::Text(r#"{"city": 5}"#)]);
        let failed = gateway.run("city");
        says!(failed.fails(502, "invalid_output"), "even when asked to repair it", "`city`");
        has!(failed, {"error": {"retryable": false, "details": {"reason": "invalid_answer", "violations": [{"path": "/city"}]}}});
        for reply in [repaired, failed] {
            has!(gateway.record(&reply), {"usage": {"input_tokens": 14, "output_tokens": 6, "total_tokens": 20, "requests": 2}});
        }
        assert_eq!(model.count(), 4);
    }
}

#[test]
fn a_server_is_asked_to_enforce_only_a_schema_that_it_can() {
    let places = ["/response_format/json_schema", "/text/format", "/output_config/format"];
    for (provider, place) in PROVIDERS.into_iter().zip(places) {
        let (site, model) = site_with(json!({"provider": provider}));
        say(&site, "optional", "output: {type: object, properties: {n: {type: integer}}}");
        say(&site, "list", "output: {type: array, items: {type: integer}}");
        say(&site, "any", "output: {type: object}");
        say(&site, "named", "output: {type: object, required: [城市], properties: {城市: {type: string}}}");
        let gateway = say(&site, "city", CITY).start();
        let skills =
            [("city", OSLO), ("optional", "{}"), ("list", "[1]"), ("any", OSLO), ("named", r#"{"城市": "A"}"#)];
        for (number, (skill, answer)) in skills.into_iter().enumerate() {
            model.will([Says::Text(answer)]);
            assert_eq!(gateway.run(skill).data(), parse(answer));
            says!(model.body(number), "fits this JSON Schema");
            assert_eq!(
                model.body(number).pointer(place).is_some(),
                number < 2 || provider == "openai",
                "{provider} {skill}"
            );
        }
        has!(model.body(0).pointer(place).unwrap().clone(), {"schema": {"required": ["city"], "additionalProperties": false}});
        assert_eq!(model.body(1).pointer(place).unwrap()["schema"]["properties"], json!({"n": {"type": "integer"}}));
    }
}

#[test]
fn a_pattern_is_told_to_the_model_and_checked_but_not_left_to_its_server() {
    let (site, model) = site();
    let output = r"output: {type: object, properties: {pattern: {type: string, pattern: '^\d$'}}}";
    let gateway = say(&site, "code", output).start();
    model.will([Says::Text(r#"{"pattern": "a"}"#), Says::Text(r#"{"pattern": "1"}"#)]);
    assert_eq!(gateway.run("code").data(), json!({"pattern": "1"}));
    says!(text(&model.messages(0)[0]["content"]), r"^\\d$");
    let sent = model.body(0)["response_format"]["json_schema"]["schema"].take();
    assert_eq!(sent["properties"], json!({"pattern": {"type": "string"}}));
}

#[test]
fn a_server_that_refuses_a_schema_is_asked_without_it() {
    let (site, model) = site();
    let gateway = say(&site, "city", CITY).start();
    model.will([Says::error(400, "This response_format type is unavailable now"), Says::Text("?"), Says::Text(OSLO)]);
    let reply = gateway.run("city");
    assert_eq!(reply.data(), json!({"city": "Oslo"}));
    has!(gateway.record(&reply), {"attempts": 1, "usage": {"requests": 2}});
    assert_eq!([0, 1, 2].map(|number| model.body(number).get("response_format").is_some()), [true, false, false]);

    site.set(json!({"models": [entry(&model, json!({"structured_output": false}))]}));
    model.will([Says::Text(OSLO)]);
    gateway.restart().run("city").data();
    has!(model.body(3), {"response_format": null});
}

#[test]
fn a_model_that_is_only_in_the_responses_api_is_asked_there() {
    let (site, model) = site();
    let gateway = say(&site, "say", "").start();
    model.will([Says::error(404, "This model is only supported in v1/responses")]);
    assert_eq!([gateway.run("say").data(), gateway.run("say").data()], ["Say Hi", "Say Hi"]);
    let paths = Vec::from_iter(model.requests().into_iter().map(|request| request.target));
    assert_eq!(paths, ["/v1/chat/completions", "/v1/responses", "/v1/responses"]);
}
