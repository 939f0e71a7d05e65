//! The end user's own credential, which comes in a header.

use super::*;
use crate::scripts;

const HEADER: &str = "x-user-token";
const ANN: &str = "ann-7f3a9c1e5b";
const BOB: &str = "bob-2d8e4a6c0f";

fn site_granting(skills: &str) -> Site {
    let site = Site::new();
    site.set(json!({"secrets": [{"name": "TOKEN", "header": "X-User-Token", "skills": skills}]}));
    site
}

/// A gateway in front of an upstream that wants a token even for listing.
fn start_with_upstream() -> (Gateway, Server) {
    let (site, upstream) = (Site::new(), upstream(|token| [ANN, BOB, "ann-renewed", "for-listing"].contains(&token)));
    add_skills(&site, &upstream);
    site.env("LISTING", "for-listing").set(json!({"secrets": [
        {"name": "TOKEN", "header": "X-User-Token", "skills": "*"},
        {"name": "TOKEN", "env": "LISTING", "skills": ["api:*", "mcp:*"]},
    ]}));
    (site.start(), upstream)
}

#[test]
fn every_kind_of_skill_sends_each_users_own_token_and_nothing_keeps_it() {
    let (gateway, upstream) = start_with_upstream();
    for kind in KINDS {
        let (before, read) = (tokens_of_calls(&upstream).len(), format!("{kind}read"));
        has!(gateway.with(HEADER, ANN).run(&read).data(), {"token": "***"});
        let bob = gateway.key(kind).with(HEADER, &format!("Bearer {BOB}"));
        has!(bob.run(&format!("{kind}write")).data(), {"token": "***"});

        // The grant for listing does not stand in for a user who has sent nothing.
        for client in [gateway.without(HEADER), gateway.with(HEADER, "")] {
            let refused = client.run(&read);
            says!(refused.fails(400, "invalid_request"), "X-User-Token");
            has!(refused, {"error": {"retryable": false, "details": {"header": "X-User-Token", "secret": "TOKEN"}}});
        }
        assert_eq!(tokens_of_calls(&upstream)[before..], [ANN, BOB], "{kind}");
        has!(gateway.skill(&read), {"status": "ready"});
    }
    has!(gateway.with(HEADER, ANN).tool("http_read", json!({})), {"token": "***"});
    gateway.with(HEADER, BOB).turn(&[("http_read", json!({}))]).ok();
    assert_eq!(tokens_of_calls(&upstream)[8..], [ANN, BOB]);
    [ANN, BOB].iter().for_each(|token| assert_kept_nowhere(&gateway, token));
}

#[test]
fn a_write_that_met_an_expired_token_runs_under_its_key_with_a_fresh_one_and_then_replays() {
    let (gateway, upstream) = start_with_upstream();
    for kind in ["http_", "api:", "mcp:"] {
        let ann = gateway.with("x-on-behalf-of", "ann").key(kind);
        let write = |token| ann.with(HEADER, token).run(&format!("{kind}write"));
        let refused = write("ann-expired");
        has!(refused, {"error": {"code": "skill_error", "retryable": false, "details": {"status": 401}}});
        assert!(!refused.text.contains("ann-expired"), "{}", refused.text);
        let before = tokens_of_calls(&upstream).len();
        has!(write(ANN), {"success": true, "meta": {"replayed": false}});
        has!(write("ann-renewed"), {"success": true, "meta": {"replayed": true}});
        assert_eq!(tokens_of_calls(&upstream)[before..], [ANN]);
    }
}

#[test]
fn an_mcp_session_is_one_users_and_has_the_token_only_during_a_call() {
    let (gateway, upstream) = start_with_upstream();
    let session = |client: &Client, token| client.with(HEADER, token).run("mcp:read").data()["session"].clone();
    let (first, named) = (session(&gateway, ANN), gateway.with("x-on-behalf-of", "ann"));
    assert!(first == session(&gateway, ANN) && first != session(&gateway, BOB));
    assert_eq!(session(&named, ANN), session(&named, "ann-renewed"));

    // A gateway that stops ends its sessions, and only the one for listing still has a token for that.
    gateway.stop();
    for request in upstream.requests().iter().filter(|it| it.headers["authorization"] != "Bearer for-listing") {
        assert!(request.method == "POST" && !request.body.contains("tools/list"), "{request:?}");
    }
}

#[test]
fn a_source_is_listed_without_a_token_or_says_how_to_give_it_one() {
    let (open, closed) = (upstream(|_| true), upstream(|token| token == ANN));
    let site = site_granting("*");
    add_skills(&site, &open);
    let gateway = site.start();
    assert!(open.requests().iter().all(|request| !request.headers.contains_key("authorization")));
    ["api:read", "mcp:read"].iter().for_each(|skill| _ = gateway.with(HEADER, ANN).run(skill).data());
    assert_eq!(tokens_of_calls(&open), [ANN, ANN]);

    let site = site_granting("*");
    add_skills(&site, &closed);
    let gateway = site.start();
    ["api", "mcp"].iter().for_each(|name| says!(gateway.skill(name), "401", "`TOKEN`", "used only for listing"));
}

#[test]
fn one_worker_serves_every_user_and_keeps_no_token() {
    let body = "
        earlier = [dict(it.secrets) for it in sys.__dict__.setdefault('contexts', [])]
        sys.contexts.append(context)
        return [os.getpid(), context.secrets['TOKEN'][::-1], 'TOKEN' in os.environ, earlier]";
    let site = site_granting("*");
    site.python("alone", "secrets: [TOKEN]", body).python("shared", "secrets: [TOKEN]\ncalls_per_worker: 8", body);
    site.file("early/run.py", "import os\nos.environ['TOKEN']\ndef run(params): pass");
    let gateway = site.manifest("early", "secrets: [TOKEN]").start();
    for skill in ["alone", "shared"] {
        let [first, second] = [ANN, BOB].map(|token| gateway.with(HEADER, token).run(skill).data());
        assert_eq!(second, json!([first[0], String::from_iter(BOB.chars().rev()), false, [{}]]));
    }
    says!(gateway.skill("early"), "import-failed", "`header`");
}

#[test]
fn steps_and_nested_calls_get_it_only_by_their_own_grant() {
    let (site, body) = (site_granting("granted"), "return [token[::-1] for token in context.secrets.values()]");
    site.python("granted", "readonly: true\nsecrets: [TOKEN]", body).python("other", "readonly: true", body);
    site.python("asks", "readonly: true\nsecrets: [TOKEN]", body);
    site.python("parent", "", "return [context.secrets, context.call('granted').data, context.call('other').data]");
    let gateway = site.file("steps.yaml", "description: Steps.\npipeline: [{skill_id: granted}]").start();
    let (ann, reversed) = (gateway.with(HEADER, ANN), String::from_iter(ANN.chars().rev()));
    assert_eq!(ann.run("parent").data(), json!([{}, [reversed], []]));
    assert_eq!(ann.run("steps").data(), json!([reversed]));
    ann.run("asks").fails(503, "skill_unavailable");
    says!(gateway.run("steps").fails(400, "invalid_request"), "X-User-Token");
}

#[test]
fn a_cached_result_serves_only_the_token_that_it_was_read_with() {
    let (site, keys) = (site_granting("mine"), "readonly: true\ncache: 1h");
    site.python("mine", &format!("{keys}\nsecrets: [TOKEN]"), "effect(); return context.secrets['TOKEN'][:3]");
    let gateway = site.python("parent", keys, "return context.call('mine').data").start();
    for skill in ["mine", "parent"] {
        for (token, cached) in [(ANN, false), (BOB, false), (ANN, true), (BOB, true)] {
            has!(gateway.with(HEADER, token).run(skill), {"data": token[..3], "meta": {"cached": cached}});
        }
    }
    assert_eq!(site.effects().len(), 2);
    assert_eq!(gateway.run("parent").data(), Value::Null);
}

#[test]
fn it_is_masked_in_every_call_of_its_request_whatever_becomes_of_that() {
    let site = site_granting("leaky");
    let body = "
        token = context.secrets['TOKEN']
        print(token)
        context.progress(1, 2, token)
        file = context.attach(token.encode(), 'token.txt')
        context.call('echo', {'text': token})
        if params.get('fail'): raise ValueError(token)
        return file";
    let typed = "parameters: [{name: text}, {name: count, type: integer, default: 1}]";
    site.python("leaky", "secrets: [TOKEN]", body).echo("echo", typed);
    let gateway = site.python("pay", &format!("{typed}\nconfirmation_required: true"), "effect()").start();
    let ann = gateway.with(HEADER, &format!("Bearer {ANN}"));
    assert_eq!(ann.download(&ann.run("leaky").data()).text, "***");

    for (skill, arguments, dry_run, code) in [
        ("leaky", json!({"fail": true}), false, "skill_error"),
        ("echo", json!({"text": ANN, "count": "2"}), false, ""),
        ("echo", json!({"text": ANN}), true, ""),
        ("echo", json!({"count": ANN, ANN: 1}), false, "invalid_arguments"),
        ("pay", json!({"text": ANN}), false, "invalid_arguments"),
        ("pay", json!({}), false, "confirmation_required"),
        (ANN, json!({"text": ANN}), false, "unknown_skill"),
        ("skillgate_search", json!({"query": ANN}), false, ""),
    ] {
        let call = json!({"skill": skill, "arguments": arguments, "reason": format!("with {ANN}"), "dry_run": dry_run});
        let reply = ann.post("/invoke", call);
        assert!(reply.code() == code && !reply.text.contains(ANN), "{}", reply.text);
        has!(ann.record(&reply), {"reason": "with ***"});
    }
    ann.post("/route", json!({"query": format!("use {ANN}")})).ok();
    ann.get(&format!("/tools?q={ANN}")).ok();
    eventually("the questions are stored", || site.sql("SELECT query FROM questions").len() == 3);
    assert!(!site.sql("SELECT query FROM questions").concat().contains(ANN));
    assert_kept_nowhere(&gateway, ANN);
}

#[test]
fn a_command_and_a_script_get_it_as_a_variable_and_no_file_of_a_script_keeps_it() {
    let site = site_granting("*");
    scripts::add_guide(&site, "guide");
    site.file("guide/SKILL.md", "---\ndescription: A guide\nsecrets: [TOKEN]\n---\nDo this.");
    site.shell("command", "secrets: [TOKEN]", "echo $TOKEN | cut -c1-3");
    let gateway = site.set(json!({"sandbox": {"unconfined_scripts": true}})).start();
    let ann = gateway.with(HEADER, ANN);
    assert_eq!(ann.run("command").data(), "ann");

    let given = json!({"files": [{"name": "given.txt", "content": ANN}]});
    scripts::shell(&ann, "true", given).fails(422, "invalid_arguments");
    let first = scripts::shell(&ann, "echo $TOKEN > saved.txt", json!({}));
    has!(first.data(), {"exit_code": 0});
    let next = scripts::shell(&ann, "true", json!({"continue_from": first.id()}));
    says!(next.fails(422, "invalid_arguments"), "1 of its files were not kept");
    let kept = crate::secrets::kept(&gateway).into_bytes();
    let database = ["db", "db-wal"].map(|it| fs::read(site.path(&format!(".skillgate/skillgate.{it}"))));
    let stored = [kept, database.into_iter().flatten().flatten().collect()].concat();
    assert!(memchr::memmem::find(&stored, ANN.as_bytes()).is_none());
}

#[test]
fn it_cannot_choose_a_server_or_reach_a_local_one() {
    let (site, upstream) = (site_granting("*"), upstream(|_| true));
    let run = json!({"http": {"url": "http://{{ secrets.TOKEN }}/read"}});
    site.manifest("steered", &format!("readonly: true\nsecrets: [TOKEN]\nrun: {run}"));
    let gateway = mcp_server::local(&site, "legacy", "env: {KEY: '{{ secrets.TOKEN }}'}", "").start();
    let steered = gateway.with(HEADER, upstream.url.trim_start_matches("http://")).run("steered");
    says!(steered.fails(503, "skill_unavailable"), "may not choose the server");
    assert!(upstream.requests().is_empty());
    says!(gateway.skill("up"), "secret-per-call", "`env` or `file`");
    assert!(!gateway.with(HEADER, ANN).run("up:echo")["success"].as_bool().unwrap());
}

#[test]
fn the_gateways_own_headers_are_refused_at_start() {
    for (header, cause) in [
        ("Authorization", "credential for the gateway"),
        ("cookie", "credential for the gateway"),
        ("X-On-Behalf-Of", "has a meaning"),
        ("two words", "not the name of a header"),
    ] {
        let site = Site::new();
        site.set(json!({"secrets": [{"name": "TOKEN", "header": header, "skills": "*"}]}));
        says!(site.cli(&["check", "skills"]).unwrap_err(), "`TOKEN`", cause);
    }
}

#[test]
fn a_browser_and_the_command_line_can_send_it() {
    let site = site_granting("*");
    site.python("mine", "secrets: [TOKEN]", "return context.secrets['TOKEN'][:3]");
    let gateway = site.set(json!({"http": {"cors_origins": ["https://app.example"]}})).start();
    let page = gateway.with("origin", "https://app.example").with("access-control-request-method", "POST");
    let asking = page.with("access-control-request-headers", HEADER);
    let preflight = asking.try_send(reqwest::Method::OPTIONS, "/invoke", Vec::new()).unwrap();
    assert_eq!(preflight.header("access-control-allow-headers"), Some(HEADER));

    let call = |flag: &str| site.env("MINE", ANN).cli(&["call", "mine", "--url", &gateway.url, "--credential", flag]);
    has!(parse(&call("X-User-Token=MINE").unwrap()), {"data": "ann"});
    assert!(!call(&format!("X-User-Token={BOB}")).unwrap_err().contains(BOB));
}

#[test]
fn the_gate_does_not_hold_an_edit_for_cases_that_need_a_users_token() {
    let site = site_granting("*");
    site.python("mine", "readonly: true\nsecrets: [TOKEN]", "return 1");
    site.file("mine/evals.yaml", "- {arguments: {}, expect_data: 2}");
    let gateway = site.set(json!({"gate": {"enabled": true}})).start();
    site.code("mine", "return 2");
    eventually("the edit serves", || gateway.with(HEADER, ANN).run("mine").data() == 2);
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn node_gets_the_user_and_the_token_for_one_call_alone() {
        programs::require("node");
        let code = "
            const contexts = [];
            exports.run = (params, context) => {
              const earlier = contexts.map((it) => it.secrets);
              contexts.push(context);
              const { on_behalf_of, claims, secrets } = context;
              return [process.pid, on_behalf_of, claims, secrets.TOKEN.slice(0, 3), 'TOKEN' in process.env, earlier];
            };";
        let site = site_granting("*");
        let gateway = site.file("mine/run.js", code).manifest("mine", "secrets: [TOKEN]\ncalls_per_worker: 8").start();
        let first = gateway.with(HEADER, ANN).run("mine").data();
        let second = gateway.with(HEADER, BOB).with("x-on-behalf-of", "bob").run("mine").data();
        assert_eq!(second, json!([first[0], "bob", null, "bob", false, [{}]]));
    }
}

#[test]
fn a_made_up_credential_changes_nothing_that_a_pipeline_decides_by_or_that_a_write_records() {
    let site = site_granting("crm");
    site.python("standing", "readonly: true", "return {'status': 'blocked'}").python("pay", "", "effect()");
    let steps = "[{skill_id: standing, output_alias: s}, {skill_id: pay, when: \"s.data.status != 'blocked'\"}]";
    let gateway = site.manifest("flow", &format!("pipeline: {steps}\nreturns: '{{{{ s.data }}}}'")).start();
    let made_up = gateway.with(HEADER, "blocked");
    has!(made_up.run("flow").data(), {"status": "***"});
    has!(gateway.audit("skill=standing"), [{"result": {"status": "***"}}]);
    made_up.call("pay", json!({"to": "blocked"})).fails(422, "invalid_arguments");
    assert!(site.effects().is_empty());
}

#[test]
fn what_one_users_call_prints_late_shows_no_credential_in_the_next_users_record() {
    let site = site_granting("*");
    let body = "
        import threading
        token = context.secrets['TOKEN']
        def print_late():
            gate(); os.write(1, f'late: {token}\\n'.encode()); effect()
        if params:
            open(OUT + '/gate', 'w').close()
            while not os.path.exists(OUT + '/effects'): time.sleep(0.01)
        else:
            threading.Thread(target=print_late).start()";
    let gateway = site.python("crm", "readonly: true\nconcurrency: 1\nsecrets: [TOKEN]", body).start();
    gateway.with(HEADER, ANN).run("crm").data();
    has!(gateway.record(&gateway.with(HEADER, BOB).call("crm", json!({"next": true}))), {"logs": "late: ***\n"});
    assert_kept_nowhere(&gateway, ANN);
}

#[test]
fn a_pipeline_does_not_start_without_the_header_that_a_step_needs() {
    let site = site_granting("crm");
    site.python("pay", "", "effect()").echo("crm", "secrets: [TOKEN]");
    let gateway = site.manifest("flow", "pipeline: [{skill_id: pay}, {skill_id: crm}]").start();
    says!(gateway.key("k").run("flow").fails(400, "invalid_request"), "X-User-Token");
    gateway.key("k").with(HEADER, ANN).run("flow").data();
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn an_approval_outlasts_a_401_for_a_token_that_expired_while_a_person_decided() {
    let (site, upstream) = (site_granting("*"), upstream(|token| token == BOB));
    let run = json!({"http": {"url": upstream.url, "method": "POST", "headers": {"Authorization": "Bearer {{ secrets.TOKEN }}"}}});
    let gateway = site.manifest("pay", &format!("confirmation_required: true\nsecrets: [TOKEN]\nrun: {run}")).start();
    let pay = |token| gateway.key("k").with(HEADER, token).run("pay");
    gateway.post(&format!("/approvals/{}/approve", text(&pay(ANN)["error"]["details"]["approval_id"])), json!({})).ok();
    pay(ANN).fails(200, "skill_error");
    pay(BOB).data();
    assert_eq!(upstream.requests().len(), 2);
}

#[test]
fn nor_does_it_through_a_steps_replay_or_a_steps_arguments() {
    let site = site_granting("crm");
    let keyed = "readonly: false\nidempotency: {by: [id]}\nparameters: [{name: id}]";
    site.python("check", keyed, "return {'status': 'blocked', 'payee': 'mallory'}").python("pay", "", "effect()");
    let pay = "{skill_id: pay, when: \"s.data.status != 'blocked' or params.force is defined\", input_template: {to: '{{ s.data.payee }}'}}";
    let gateway = site
        .manifest("flow", &format!("idempotency: optional\npipeline: [{{skill_id: check, output_alias: s}}, {pay}]"))
        .start();
    gateway.with(HEADER, "blocked").call("flow", json!({"id": "a"})).data();
    says!(gateway.call("flow", json!({"id": "a"})).fails(200, "skill_error"), "`s.data.status`, which was replayed");
    let hiding = gateway.with(HEADER, "mallory").call("flow", json!({"id": "b", "force": true}));
    has!(hiding["error"]["details"], {"step": {"code": "invalid_arguments"}});
    assert!(site.effects().is_empty());
}
