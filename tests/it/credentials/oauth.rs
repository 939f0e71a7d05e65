//! The tokens that the gateway gets for an upstream with the client credentials grant.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use base64::prelude::*;

use super::*;

const CLIENT_SECRET: &str = "s3cret +/:%é";
const ENCODED_SECRET: &str = "s3cret%20%2B%2F%3A%25%C3%A9";

fn token(number: usize) -> String {
    format!("issued-{number}-9f2c")
}

/// A token endpoint that numbers its tokens from 0.
fn issuer(expires_in: Value) -> Server {
    Server::start(move |_, number| respond(200, &[], json!({"access_token": token(number), "expires_in": expires_in})))
}

/// `more` has further keys of `oauth`.
fn site_with(issuer: &Server, mut more: Value) -> Site {
    (more["token_url"], more["client_id"]) = (format!("{}/token", issuer.url).into(), "the gate".into());
    let site = Site::new();
    if more.get("client_secret_file").is_none() {
        more["client_secret_env"] = "SKILLGATE_ERP_SECRET".into();
        site.env("SKILLGATE_ERP_SECRET", CLIENT_SECRET);
    }
    site.set(json!({"secrets": [{"name": "TOKEN", "oauth": more, "skills": "*"}]}));
    site.python("show", "readonly: true\nsecrets: [TOKEN]", "return [context.secrets['TOKEN'][:8], os.getpid()]");
    site
}

/// A gateway with every kind of skill. Its upstream takes the tokens from the returned number on.
fn start_with_upstream(issuer: &Server) -> (Gateway, Server, Arc<AtomicUsize>) {
    let (site, oldest) = (site_with(issuer, json!({})), Arc::new(AtomicUsize::new(0)));
    let accepted_from = oldest.clone();
    let upstream = upstream(move |sent| (accepted_from.load(SeqCst)..100).any(|number| token(number) == sent));
    add_skills(&site, &upstream);
    (site.start(), upstream, oldest)
}

#[test]
fn one_token_serves_listing_and_every_kind_of_skill_and_nothing_keeps_it() {
    let issuer = issuer(json!("3600"));
    let (gateway, upstream, _) = start_with_upstream(&issuer);
    for kind in KINDS {
        has!(gateway.run(&format!("{kind}read")).data(), {"token": "***"});
        has!(gateway.key(kind).run(&format!("{kind}write")).data(), {"token": "***"});
    }
    assert_eq!((tokens_of_calls(&upstream), issuer.requests().len()), (vec![token(0); 8], 1));
    [&token(0), "s3cret"].iter().for_each(|value| assert_kept_nowhere(&gateway, value));
}

#[test]
fn concurrent_calls_wait_for_one_request_and_calls_that_do_not_run_make_none() {
    let is_open = Arc::new(AtomicBool::new(false));
    let may_answer = is_open.clone();
    let issuer = Server::start(move |_, number| {
        eventually("all the calls wait", || may_answer.load(SeqCst));
        respond(200, &[], json!({"access_token": token(number)}))
    });
    let more = json!({"scope": ["erp", "erp.write"], "audience": "urn:erp", "resource": "https://erp.example/"});
    let site = site_with(&issuer, more);
    site.python(
        "pay",
        "secrets: [TOKEN]\nconfirmation_required: true\nparameters: [{name: to, type: integer}]",
        "effect()",
    );
    let gateway = site.start();
    gateway.post("/invoke", json!({"skill": "show", "dry_run": true})).data();
    assert_eq!(gateway.call("pay", json!({"to": 1})).code(), "confirmation_required");
    assert_eq!(gateway.call("pay", json!({"to": {}})).code(), "invalid_arguments");
    assert!(issuer.requests().is_empty());

    let ids = together(8, |_| gateway.start("show", json!({})));
    is_open.store(true, SeqCst);
    ids.iter().for_each(|id| assert_eq!(gateway.ended(id)["result"][0], "issued-0"));
    let [request] = &issuer.requests()[..] else { panic!("{:?}", issuer.requests()) };
    let basic = BASE64_STANDARD.encode(format!("the%20gate:{ENCODED_SECRET}"));
    assert_eq!(request.headers["authorization"], format!("Basic {basic}"));
    assert_eq!(
        request.body,
        "grant_type=client_credentials&scope=erp+erp.write&audience=urn%3Aerp&resource=https%3A%2F%2Ferp.example%2F"
    );
}

#[test]
fn a_token_that_expires_is_replaced_in_the_same_worker() {
    let issuer = issuer(json!(1));
    let gateway = site_with(&issuer, json!({})).start();
    let first = gateway.run("show").data();
    eventually("there is a new token", || gateway.run("show").data()[0] != first[0]);
    assert_eq!(gateway.run("show").data()[1], first[1]);
}

#[test]
fn after_a_401_a_read_is_sent_once_more_with_a_fresh_token() {
    let issuer = issuer(json!(3600));
    let (gateway, upstream, oldest) = start_with_upstream(&issuer);
    let session = gateway.run("mcp:read").data()["session"].clone();
    for (number, kind) in KINDS.iter().enumerate() {
        let before = tokens_of_calls(&upstream).len();
        oldest.store(number + 1, SeqCst);
        has!(gateway.run(&format!("{kind}read")), {"success": true, "meta": {"attempts": 2}});
        assert_eq!(tokens_of_calls(&upstream)[before..], [token(number), token(number + 1)], "{kind}");
    }
    assert_eq!(gateway.run("mcp:read").data()["session"], session);

    // Reads that meet the same 401 share the next token, and a session that cannot be opened counts too.
    oldest.store(5, SeqCst);
    together(8, |user| gateway.with("x-on-behalf-of", &user.to_string()).run("mcp:read").data());
    assert_eq!(issuer.requests().len(), 6);

    oldest.store(100, SeqCst);
    let refused = gateway.run("http_read");
    has!(refused, {"error": {"details": {"status": 401}}, "meta": {"attempts": 2}});
    assert!(!refused.text.contains("issued-"), "{}", refused.text);
    (0..7).for_each(|number| assert_kept_nowhere(&gateway, &token(number)));
}

#[test]
fn after_a_401_a_write_is_not_sent_again_until_its_caller_asks() {
    let issuer = issuer(json!(3600));
    let (gateway, upstream, oldest) = start_with_upstream(&issuer);
    for (number, kind) in KINDS.iter().enumerate() {
        let write = |key: &str| gateway.key(&format!("{kind}{key}")).run(&format!("{kind}write"));
        write("opens a session").data();
        let before = tokens_of_calls(&upstream).len();
        oldest.store(number + 1, SeqCst);
        let refused = write("first");
        says!(refused.fails(200, "skill_error"), "401", "fresh one");
        has!(gateway.record(&refused), {"in_doubt": false, "attempts": 1});
        assert_eq!(tokens_of_calls(&upstream)[before..], [token(number)], "{kind}");

        // Code may have done more than that one request, so its key goes on replaying the failure.
        if *kind == "python_" {
            has!(write("first"), {"error": {"details": {"retry_under_new_key": true}}, "meta": {"replayed": true}});
            write("second").data();
        } else {
            has!(refused, {"error": {"retryable": true}});
            has!(write("first"), {"success": true, "meta": {"replayed": false}});
            has!(write("first"), {"success": true, "meta": {"replayed": true}});
        }
        assert_eq!(tokens_of_calls(&upstream)[before..], [token(number), token(number + 1)], "{kind}");
    }
}

#[test]
fn a_listing_that_meets_a_401_gets_a_fresh_token() {
    let (issuer, upstream) = (issuer(json!(3600)), upstream(|sent| sent != token(0)));
    let site = site_with(&issuer, json!({}));
    add_skills(&site, &upstream);
    let gateway = site.start();
    ["api:read", "mcp:read"].iter().for_each(|skill| _ = gateway.run(skill).data());
    assert_eq!(issuer.requests().len(), 2);
}

#[test]
fn code_can_report_a_401_and_its_children_store_none_of_its_tokens() {
    let issuer = issuer(json!(3600));
    let site = site_with(&issuer, json!({}));
    let body = "
        context.call('echo', {'text': context.secrets['TOKEN']})
        context.progress(1, 2, context.secrets['TOKEN'])
        print(sys.__dict__.setdefault('first_token', context.secrets['TOKEN']))
        return {'success': False, 'code': 401, 'error': 'No.'} if context.attempt == 1 else sorted(os.environ)";
    let gateway = site.python("parent", "readonly: true\nsecrets: [TOKEN]", body).echo("echo", "").start();
    let variables = gateway.run("parent").data().to_string();
    assert!(!variables.contains("TOKEN") && !variables.contains("SECRET"), "{variables}");
    assert_eq!(each(&gateway.audit("skill=echo"), "/arguments/text"), json!(["***", "***"]));
    // This call never has the first token, but its worker prints it.
    has!(gateway.record(&gateway.run("parent")), {"status": "success", "attempts": 2});
    (0..3).for_each(|number| assert_kept_nowhere(&gateway, &token(number)));
}

#[test]
fn a_server_that_wants_the_secret_in_the_form_gets_it_there_from_then_on() {
    let issuer = Server::start(|request, number| match request.body.ends_with("=the+gate&client_secret=from+file") {
        true => respond(200, &[], json!({"access_token": token(number), "expires_in": 0.001})),
        false => respond(401, &[], json!({"error": "invalid_client"})),
    });
    let has_basic = || Vec::from_iter(issuer.requests().iter().map(|it| it.headers.contains_key("authorization")));
    let start = |more| site_with(&issuer, more).write("secret", "from file\n").start();
    let gateway = start(json!({"client_secret_file": "secret"}));
    eventually("there is a second token", || gateway.run("show").data()[0] != "issued-1");
    assert_eq!(has_basic()[..3], [true, false, false]);

    let gateway = start(json!({"client_secret_file": "secret", "client_auth": "client_secret_basic"}));
    says!(gateway.run("show").fails(503, "skill_unavailable"), "invalid_client");
    assert_eq!(has_basic().last(), Some(&true));
}

#[test]
fn without_a_token_a_write_has_not_started_and_the_endpoint_gets_a_rest() {
    let is_down = Arc::new(AtomicBool::new(true));
    let fails = is_down.clone();
    let issuer = Server::start(move |request, number| match fails.load(SeqCst) {
        true => {
            let said = format!("{CLIENT_SECRET} in {:?}", request.headers["authorization"]);
            respond(503, &[], json!({"error": "temporarily_unavailable", "error_description": said}))
        }
        false => respond(200, &[], json!({"access_token": token(number)})),
    });
    let site = site_with(&issuer, json!({}));
    let gateway = site.python("pay", "readonly: false\nsecrets: [TOKEN]", "effect()").start();
    for _ in 0..20 {
        let refused = gateway.key("k").run("pay");
        says!(refused.fails(503, "skill_unavailable"), "`TOKEN`", "temporarily_unavailable: *** in \"Basic ***");
        assert!(refused["error"]["retryable"] == true && refused.header("retry-after").is_some());
    }
    assert!(issuer.requests().len() < 10 && site.effects().is_empty());
    assert_kept_nowhere(&gateway, "s3cret");
    is_down.store(false, SeqCst);
    eventually("the same key runs", || gateway.key("k").run("pay").status == 200);
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn a_redirect_is_not_followed_and_a_reply_is_bounded() {
    let elsewhere = issuer(json!(3600));
    let location = elsewhere.url.clone();
    let redirecting = Server::start(move |_, _| respond(307, &[("location", &location)], ""));
    let endless = Server::start(|_, _| respond(200, &[], json!({"access_token": "x".repeat(300_000)})));
    let empty = Server::start(|_, _| respond(200, &[], "<html>"));
    for (issuer, cause) in [(redirecting, "not followed"), (endless, "256 KiB"), (empty, "`access_token`")] {
        says!(site_with(&issuer, json!({})).start().run("show").fails(503, "skill_unavailable"), cause);
    }
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn a_client_that_cannot_work_is_refused_before_any_call() {
    let check = |grant: Value| {
        let site = Site::new();
        site.python("erp", "secrets: [TOKEN]", "pass").set(json!({"secrets": [grant]}));
        site.cli(&["check", "skills"]).unwrap_or_else(|printed| printed)
    };
    let grant = |url: &str, variable: Option<&str>| {
        let oauth = json!({"token_url": url, "client_id": 7, "client_secret_env": variable, "scope": "a b"});
        json!({"name": "TOKEN", "oauth": oauth, "skills": "*"})
    };
    says!(check(grant("http://login.example/token", Some("HOME"))), "needs https");
    says!(check(grant("http://127.0.0.1:9/token", None)), "`client_secret_env` or `client_secret_file`");
    says!(check(grant("http://127.0.0.1:9/token", Some("NOT_SET"))), "NOT_SET is not set");
    says!(check(json!({"name": "TOKEN", "env": "HOME", "header": "X-Token", "skills": "*"})), "exactly one of");
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs the full sandbox; run with `cargo test-system`"]
    fn a_skill_cannot_read_the_clients_secret_from_its_file() {
        let issuer = issuer(json!(3600));
        let site = site_with(&issuer, json!({"client_secret_file": "open/secret"}));
        site.write("open/secret", CLIENT_SECRET).write("open/other", "readable");
        site.set(json!({"sandbox": {"paths": [{"path": site.path("open"), "skills": "*"}]}}));
        let keys = format!("secrets: [TOKEN]\npermissions: {}", json!({"read": [site.path("open")]}));
        let gateway = site.python("nosy", &keys, "return open(params['path']).read()").start();
        gateway.require_full_sandbox();
        let read = |name| gateway.call("nosy", json!({"path": site.path(name)}));
        assert_eq!(read("open/other").data(), "readable");
        read("open/secret").fails(200, "skill_error");
        assert_eq!(issuer.requests().len(), 1);
    }
}

#[test]
fn one_users_expired_credential_does_not_cost_the_gateway_its_token() {
    let issuer = issuer(json!(3600));
    let site = site_with(&issuer, json!({}));
    let own = json!({"name": "OWN", "header": "X-User-Token", "skills": "*"});
    site.set(json!({"secrets": [site.setting("secrets")[0], own]}));
    let gateway = site.python("both", "secrets: [TOKEN, OWN]", "return {'success': False, 'code': 401}").start();
    for _ in 0..3 {
        has!(gateway.with("x-user-token", "long-expired").run("both"), {"error": {"retryable": false}});
    }
    assert_eq!(issuer.requests().len(), 1);
}
