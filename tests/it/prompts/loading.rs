//! Mistakes in a prompt skill or in `models` are found at load, and an edit of either takes effect.

use super::*;

#[test]
fn each_mistake_keeps_only_its_skill_from_serving_and_fails_check() {
    let (site, model) = site();
    let others = [json!({"name": "private", "skills": "hr:*"}), json!({"name": "keyless", "api_key_env": "UNSET_KEY"})];
    site.set(json!({"models": Vec::from_iter([json!({})].into_iter().chain(others).map(|keys| entry(&model, keys)))}));
    let file = "parameters: {type: object, properties: {doc: {type: file}}}";
    let mistakes = [
        ("{prompt: promt.md}", "Hi", "did you mean `prompt.md`?"),
        ("{prompt: ../good/prompt.md}", "Hi", "the skill has no file"),
        ("{prompt: prompt.md, model: smal}", "Hi", "did you mean `small`?"),
        ("{prompt: prompt.md, model: private}", "Hi", "may not use the model `private`"),
        ("{prompt: prompt.md, model: keyless}", "Hi", "UNSET_KEY is not set"),
        ("{prompt: prompt.md, temperature: 0}", "Hi", "`temperature` is not a key"),
        ("{prompt: prompt.md}", " \n", "the prompt is empty"),
        ("{prompt: prompt.md}", "Hi\n{% if %}", "not a valid template"),
        ("{prompt: prompt.md}", "{{ secrets.LLM_KEY }}", "sees `params` and `settings`, and nothing else"),
        ("{prompt: prompt.md}", "{{ doc }}", "write `params.doc`"),
        ("{prompt: prompt.md}", "{{ params.doc.name }}", "a file is its text"),
    ];
    for (number, (run, template, _)) in mistakes.iter().enumerate() {
        site.write(&format!("skills/bad{number}/prompt.md"), template);
        site.manifest(&format!("bad{number}"), &format!("run: {run}\n{file}"));
    }
    let (gateway, checked) = (say(&site, "good", "readonly: false").start(), site.cli(&["check"]).unwrap_err());
    for (number, (.., message)) in mistakes.iter().enumerate() {
        let skill = gateway.skill(&format!("bad{number}"));
        has!(skill, {"status": "unavailable"});
        says!(skill, *message);
        says!(checked, *message);
    }
    says!(checked, "bad7/prompt.md:2", "always a read", "1 of 12 skills are ready");
    assert_eq!(model.count(), 0);
    gateway.run("good").data();
}

#[test]
fn a_new_prompt_skill_works_as_it_is() {
    let (site, _model) = site();
    site.cli(&["new", "gist", "--kind", "prompt"]).unwrap();
    says!(site.cli(&["check"]).unwrap(), "Errors: 0");
    says!(site.start().call("gist", json!({"text": "The ferry leaves at nine."})).data(), "Summarize", "The ferry");
}

#[test]
fn a_bad_edit_of_the_template_leaves_the_last_good_one_serving() {
    let (site, _model) = site();
    let gateway = say(&site, "say", "").start();
    site.write("skills/say/prompt.md", "Shout {{ params.text");
    gateway.until("say", "stale");
    assert_eq!(gateway.run("say").data(), "Say Hi");
    site.write("skills/say/prompt.md", "Shout {{ params.text }}");
    gateway.until("say", "ready");
    assert_eq!(gateway.run("say").data(), "Shout Hi");
}

#[test]
fn the_gate_asks_the_model_with_a_new_revisions_cases() {
    let (site, model) = site();
    site.file("city/evals.yaml", "cases: [{arguments: {text: case}}]");
    let gateway = say(&site, "city", CITY).start();
    site.write("skills/city/prompt.md", "Shout {{ params.text }}");
    says!(gateway.until("city", "stale"), "case");
    assert!(model.requests().iter().any(|request| request.body.contains("Shout case")));
}

#[test]
fn models_follow_the_configuration_file() {
    let (site, model) = site();
    let gateway = say(site.set(json!({"models": []})), "say", "cache: 1h").start();
    says!(gateway.run("say").fails(503, "skill_unavailable"), "does not have the model `small`");
    site.reconfigure(json!({"models": [entry(&model, json!({}))]}));
    gateway.until("say", "ready");
    gateway.run("say").data();

    site.reconfigure(json!({"models": [entry(&model, json!({"model": "m-2"}))]}));
    eventually("the other model is asked", || gateway.run("say")["meta"]["cached"] == false);
    has!(model.body(1), {"model": "m-2"});
    site.reconfigure(json!({"models": [entry(&model, json!({"skills": ["other"]}))]}));
    gateway.until("say", "unavailable");
}

#[test]
fn a_wrong_entry_stops_the_start() {
    let (site, model) = site();
    for (keys, message) in [
        (json!({"provider": "opnai"}), "models[0].provider"),
        (json!({"url": "llm.example/v1"}), "is not a URL"),
        (json!({"url": null}), "`models[0].url` is wrong: it is empty"),
        (json!({"api_key_env": KEY}), "not the key itself"),
        (json!({"api_key": KEY}), "unknown field `api_key`"),
        (json!({"api_key_file": "key"}), "not both"),
        (json!({"name": "a\"b"}), "`name` takes"),
        (json!({"timeout": "0s"}), "more than zero"),
    ] {
        let printed = site.set(json!({"models": [entry(&model, keys)]})).cli(&["serve"]).unwrap_err();
        assert!(printed.contains(message) && !printed.contains(KEY), "{printed}");
    }
}
