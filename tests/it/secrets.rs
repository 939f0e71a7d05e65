//! Secrets, settings and sensitive arguments.

use crate::support::*;

/// Everything that the gateway has stored or logged about calls.
pub fn kept(gateway: &Gateway) -> String {
    let columns = ["arguments", "normalized", "result", "error", "logs", "reason", "repairs", "progress"];
    let columns = columns.map(|column| format!("coalesce(CAST({column} AS text), '')")).join(" || ");
    let approvals = gateway.site.sql("SELECT CAST(arguments AS text) FROM approvals");
    [gateway.site.sql(&format!("SELECT {columns} FROM invocations")), approvals, vec![gateway.log()]].concat().concat()
}

#[test]
fn a_skill_starts_from_a_clean_environment() {
    let site = Site::new();
    site.env("DATABASE_URL", "dummy").env("A", "first").env("B", "second").closed();
    site.set(json!({"secrets": [{"name": "A", "env": "A", "skills": "*"}, {"name": "B", "env": "B", "skills": "*"}]}));
    site.python("worker", "secrets: [A]", "return [*os.environ, *context['secrets']]");
    let gateway = site.shell("command", "secrets: [A]", "env | cut -d= -f1").start();
    for skill in ["worker", "command"] {
        let names = gateway.run(skill).data().to_string().replace("\\n", " ");
        let names: Vec<_> = names.split(['"', ' ']).collect();
        let is_foreign = |name: &&str| ["B", "DATABASE_URL"].contains(name) || name.starts_with("SKILLGATE");
        assert!(names.contains(&"A") && !names.iter().any(is_foreign), "{names:?}");
    }
}

#[test]
fn each_project_gets_its_own_secret_settings_and_worker() {
    let site = Site::new();
    let body = "return [context['secrets']['TOKEN'][::-1], context['settings'], os.getpid(), context['data_dir']]";
    site.python("translate", "secrets: [TOKEN]", body).python("other", "secrets: [TOKEN]", body);
    site.write("token", "shop-one\n").env("BANK", "bank-one").closed().set(json!({
        "secrets": [
            {"name": "TOKEN", "file": "token", "skills": "translate", "projects": "shop"},
            {"name": "TOKEN", "env": "BANK", "skills": "translate", "projects": "bank"},
        ],
        "settings": [{"values": {"tone": "dry"}}, {"projects": "bank", "values": {"glossary": {"tort": "侵权"}}}],
    }));
    let gateway = site.start();
    let [shop, bank] = ["shop", "bank"].map(|name| gateway.caller(name, &format!("--role agent --project {name}")));
    let (ours, theirs) = (shop.run("translate").data(), bank.run("translate").data());
    assert_eq!(items(&ours)[..2], [json!("eno-pohs"), json!({"tone": "dry"})]);
    assert_eq!(items(&theirs)[..2], [json!("eno-knab"), json!({"tone": "dry", "glossary": {"tort": "侵权"}})]);
    assert!(ours[2] != theirs[2] && ours[3] != theirs[3]);
    says!(gateway.run("translate").fails(503, "skill_unavailable"), "`TOKEN`", "`default`");
    says!(gateway.skill("other"), "unavailable", "secret-not-granted", "`TOKEN`");
    site.write("token", "shop-two");
    eventually("the file is read again", || shop.run("translate").data()[0] == "owt-pohs");
}

#[test]
fn a_secret_is_masked_in_results_errors_and_logs() {
    let site = Site::new();
    let body = "
        token = context['secrets']['TOKEN']
        print('using', token)
        if params: raise ValueError(f'{token} was refused')
        return {'url': f'/?t={token}', token: 1}";
    site.env("T", "s3cret-\"value\"").set(json!({"secrets": {"name": "TOKEN", "env": "T", "skills": "*"}}));
    let gateway = site.python("leak", "secrets: [TOKEN]", body).start();
    assert_eq!(gateway.run("leak").data(), json!({"url": "/?t=***", "***": 1}));
    assert_eq!(gateway.call("leak", json!({"fail": 1})).fails(200, "skill_error"), "*** was refused");
    says!(kept(&gateway), "using ***");
    assert!(!kept(&gateway).contains("s3cret"));
}

#[test]
fn a_sensitive_argument_reaches_the_skill_and_is_stored_nowhere() {
    let site = Site::new();
    let keys = "parameters: [{name: pin, type: string, maxLength: 12, x-sensitive: true}]";
    site.python("card", keys, "print(params); effect(params['pin']); raise ValueError('bad pin ' + params['pin'])");
    let gateway = site.echo("guarded", &format!("{keys}\nconfirmation_required: true")).start();
    let pin = json!({"pin": "zq4711"});
    gateway.key("k").post("/invoke", json!({"skill": "card", "arguments": pin, "reason": "zq4711 was given"}));
    gateway.key("k").call("card", json!({"pin": "zq4712"})).fails(422, "idempotency_key_reused");
    gateway.call("card", json!({"pin": "zq4711-and-far-too-long"})).fails(422, "invalid_arguments");
    gateway.call("card", r#"{"pin": "zq4711"#.into()).fails(422, "invalid_arguments");
    gateway.call("crad", pin.clone()).fails(404, "unknown_skill");
    gateway.call("skillgate_call", json!({"skill": "card", "arguments": pin.to_string()}));
    gateway.call("guarded", pin.clone()).fails(428, "confirmation_required");
    gateway.post("/invoke", json!({"skill": "card", "arguments": pin, "dry_run": true})).data();
    assert_eq!(site.effects(), ["zq4711", "zq4711"]);
    says!(kept(&gateway), "bad pin ***");
    assert!(!kept(&gateway).contains("zq471"), "{}", kept(&gateway));
}

#[test]
fn a_sensitive_argument_stays_masked_when_its_skill_is_broken_or_gone() {
    let site = Site::new();
    let keys = "parameters: [{name: pin, type: string, maxLength: 99, x-sensitive: true}, {name: memo}]";
    site.echo("card", keys).echo("guarded", &format!("{keys}\nconfirmation_required: true"));
    let gateway = site.python("broken", "parameters: [{name: cvv, x-sensitive: true}]", "return (").start();
    let pin = json!({"pin": "zq4711"});
    gateway.call("broken", json!({"cvv": "zq4711"})).fails(503, "skill_unavailable");
    gateway.call("guarded", json!({"pin": ["zq4711"], "memo": "with zq4711"})).fails(422, "invalid_arguments");
    gateway.call("card", json!({"pin": "zq4711-".repeat(50)})).fails(422, "invalid_arguments");
    gateway.key("k").call("card", pin.clone()).data();
    ["card", "guarded"].iter().for_each(|name| fs::remove_dir_all(site.path("skills").join(name)).unwrap());
    gateway.reload();
    gateway.call("card", json!({"PIN": "zq4711"})).fails(404, "unknown_skill");
    let gateway = gateway.restart();
    gateway.key("k").call("card", pin).data();
    assert!(!kept(&gateway).contains("zq471"), "{}", kept(&gateway));
}
