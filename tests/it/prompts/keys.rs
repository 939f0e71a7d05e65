//! A model's key stays in the gateway, and only the skills that it is granted to can ask it.

use super::*;

#[test]
fn no_skill_finds_the_key_in_its_environment_or_its_context() {
    let (site, model) = site_with(json!({"api_key_env": "SKILLGATE_LLM_KEY"}));
    site.env("SKILLGATE_LLM_KEY", KEY).shell("shell", "", "env");
    let gateway =
        site.python("looks", "readonly: true", "context.complete('Hi'); return repr([os.environ, context])").start();
    for skill in ["looks", "shell"] {
        let seen = gateway.run(skill).data().to_string();
        assert!(seen.contains("PATH") && !seen.contains(KEY) && !seen.contains("LLM_KEY"), "{seen}");
    }
    assert_eq!(model.requests()[0].headers["authorization"], format!("Bearer {KEY}"));
}

#[test]
fn a_key_that_the_endpoint_quotes_reaches_no_skill_record_or_log() {
    let (site, model) = site();
    // The text comes back reversed, so that no mask on the skill's result could hide that it has seen the key.
    let reverses = "
        try:
            return str(context.complete('Hi', params.get('schema')))[::-1]
        except context.ModelError as error:
            return repr(error)[::-1]";
    site.set(json!({"calls": {"retries": 0}, "log": {"level": "debug"}})).python(
        "reverses",
        "readonly: true",
        reverses,
    );
    let gateway = say(&site, "say", "").start();
    let answer = |content: &str| Says::body(200, json!({"choices": [{"message": {"content": content}}]}));
    let (start, escaped) = (&KEY[..12], KEY.replace('-', r"\u002d"));
    let mut seen = String::new();
    for says in [
        answer(&format!("Your key is {KEY}")),
        Says::error(401, &format!("Incorrect API key provided: {start}***789")),
        Says::error(400, &format!("{} {KEY}", "x".repeat(280))),
        Says::body(500, format!(r#"{{"error": {{"message": "{} {escaped}"}}}}"#, "x".repeat(280))),
        Says::body(200, format!("Authorization: Bearer {KEY}")),
    ] {
        model.will([says.clone(), says]);
        seen += &gateway.run("say").text;
        seen.extend(text(&gateway.run("reverses").data()).chars().rev());
    }
    model.will([answer(&format!(r#"{{"key": "{escaped}"}}"#))]);
    seen.extend(text(&gateway.call("reverses", json!({"schema": {"type": "object"}})).data()).chars().rev());
    says!(seen, "Your key is ***", "{'key': '***'}");

    eventually("the failures are logged", || gateway.log().matches("a model's endpoint failed").count() == 8);
    let pages = ["/audit", "/config", "/skills/say", "/metrics"].map(|path| gateway.get(path).text).concat();
    for shown in [seen, pages, gateway.log(), site.cli(&["config"]).unwrap()] {
        assert!(!shown.contains(start), "{shown}");
    }
}

#[test]
fn a_redirect_is_not_followed() {
    let ((site, model), elsewhere) = (site(), Endpoint::start());
    model.will([Says::Raw(307, ("location", elsewhere.url()), String::new())]);
    says!(say(&site, "say", "").start().run("say").fails(503, "skill_unavailable"), "redirects");
    assert_eq!(elsewhere.count(), 0);
}

#[test]
fn a_keys_file_may_rotate() {
    let (site, model) = site_with(json!({"api_key_env": null, "api_key_file": "key.txt"}));
    let gateway = say(site.write("key.txt", "\u{FEFF}the-first-key\r\n"), "say", "").start();
    let sent = || {
        gateway.run("say").data();
        model.requests().pop().unwrap().headers["authorization"].clone()
    };
    assert_eq!(sent(), "Bearer the-first-key");
    site.write("key.new", "the-second-key\n");
    fs::rename(site.path("key.new"), site.path("key.txt")).unwrap();
    eventually("the new key is sent", || sent() == "Bearer the-second-key");
}

#[test]
fn a_model_serves_only_its_skills_and_projects() {
    let (site, model) = site();
    site.closed().set(json!({"models": [
        entry(&model, json!({"name": "large", "model": "m-large", "skills": "hr:*"})),
        entry(&model, json!({"model": "m-legal", "skills": ["say", "asks"], "projects": "legal"})),
        entry(&model, json!({"skills": ["say", "asks"], "projects": "default"})),
    ]}));
    let asks = "return context.complete('Hi', model=params.get('model'))";
    site.python("asks", "readonly: true", asks).python("hr", "name: hr:asks\nreadonly: true", asks);
    let gateway = say(site.python("outsider", "readonly: true", asks), "say", "").start();
    let [legal, sales] = ["legal", "sales"].map(|it| gateway.caller(it, &format!("--role agent --project {it}")));
    for reply in [gateway.run("hr:asks"), gateway.run("asks"), legal.run("say")] {
        reply.data();
    }
    for reply in [gateway.run("outsider"), gateway.call("asks", json!({"model": "large"})), sales.run("say")] {
        says!(reply.fails(503, "skill_unavailable"), "`models` setting");
    }
    let asked = Vec::from_iter((0..model.count()).map(|number| model.body(number)["model"].take()));
    assert_eq!(asked, ["m-large", "m-1", "m-legal"]);
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Landlock; run with `cargo test-system`"]
    fn no_skill_can_read_the_keys_file_even_in_a_granted_directory() {
        let (site, _model) = site_with(json!({"api_key_env": null, "api_key_file": "out/key"}));
        site.write("out/key", KEY).python("reads", "readonly: true", "return open(OUT + '/key').read()");
        let reply = site.start().run("reads");
        assert!(reply["success"] == false && !reply.text.contains(KEY), "{}", reply.text);
    }
}
