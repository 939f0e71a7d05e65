//! The console: its guards over HTTP, and its pages in a browser.

mod decisions;
mod explanations;
mod feedback;
mod files;
mod forms;
mod reading;
mod totals;

use std::process::Command;

use crate::support::*;

pub fn signed_in(gateway: &Gateway, key: &str) -> Client {
    let stranger = gateway.without("authorization");
    let reply = stranger.post_raw("/ui/login", format!("key={key}&next=//elsewhere.example"));
    let cookie = reply.header("set-cookie").unwrap();
    assert!(reply.header("location") == Some("/ui") && cookie.contains("HttpOnly") && !cookie.contains(key));
    stranger.with("cookie", cookie.split(';').next().unwrap())
}

pub fn token(client: &Client) -> String {
    let page = client.get("/ui/skills").text;
    page.split("name=\"token\" value=\"").nth(1).unwrap().split('"').next().unwrap().into()
}

#[test]
fn pages_need_a_key_and_follow_its_roles() {
    let site = Site::new();
    let gateway = site.echo("echo", "").closed().start();
    let record = format!("/ui/invocations/{}", gateway.call("echo", json!({"note": "confidential"})).id());
    let stranger = gateway.without("authorization");
    for path in [
        "/ui",
        "/ui/skills",
        "/ui/skills/echo",
        "/ui/audit?format=csv",
        "/ui/approvals",
        "/ui/doubt",
        "/ui/routing",
        "/ui/rules",
        "/ui/feedback",
        "/ui/learned",
        "/ui/approvals/history",
        &record,
    ] {
        assert!(stranger.get(path).header("location").unwrap().starts_with("/ui/login?next="), "{path}");
    }
    assert_eq!(stranger.post_raw("/ui/login", "key=wrong").status, 401);

    let [agent, approver, auditor] = ["agent", "approver", "auditor"]
        .map(|role| signed_in(&gateway, &site.create_key(role, &format!("--role {role}"))));
    assert_eq!([&agent, &approver, &auditor].map(|client| client.get(&record).status), [404, 403, 200]);
    assert_eq!(
        [&agent, &approver, &auditor].map(|client| client.get("/ui/audit").text.contains("confidential")),
        [false, false, true]
    );
    assert_eq!([&agent, &approver, &auditor].map(|client| client.get("/ui/routing").status), [200, 403, 403]);
    says!(auditor.get(&record).header("content-security-policy").unwrap(), "default-src 'none'");
    // The cookie is for the console alone.
    auditor.get("/audit").fails(401, "unauthenticated");
    site.cli(&["keys", "revoke", "auditor"]).unwrap();
    eventually("the session ends", || auditor.get(&record).status == 303);
}

#[test]
fn a_form_counts_only_from_the_consoles_own_page_and_runs_once() {
    let site = Site::new();
    let gateway = site.python("pay", "readonly: false", "effect()").closed().start();
    let [own, other] = ["own", "other"].map(|name| signed_in(&gateway, &site.create_key(name, "--role agent")));
    let send = |client: &Client, token: &str| client.post_raw("/ui/skills/pay", format!("token={token}&key=k")).status;
    assert_eq!(
        [send(&own, ""), send(&own, &token(&other)), send(&own.with("sec-fetch-site", "same-site"), &token(&own))],
        [403; 3]
    );
    assert_eq!(send(&own.with("origin", "https://elsewhere.example"), &token(&own)), 403);
    assert!(site.effects().is_empty());
    assert_eq!(([send(&own, &token(&own)), send(&own, &token(&own))], site.effects().len()), ([200; 2], 1));
}

#[test]
fn typing_a_default_does_not_make_another_write() {
    let site = Site::new();
    let keys = "readonly: false\nparameters: [{name: currency, default: EUR}, {name: amount, type: integer}]";
    let gateway = site.python("pay", keys, "effect(); os._exit(1)").closed().start();
    let client = signed_in(&gateway, &site.create_key("own", "--role agent"));
    for fields in ["arg.amount=10", "arg.amount=10&arg.currency=EUR"] {
        assert_eq!(client.post_raw("/ui/skills/pay", format!("token={}&key=k&{fields}", token(&client))).status, 200);
    }
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn the_form_sends_digits_to_an_optional_string_and_shows_no_sensitive_value() {
    let site = Site::new();
    let schema = "parameters: {properties: {zip: {type: [string, 'null']}, pin: {type: string, x-sensitive: true}}}";
    let gateway = site.echo("echo", schema).closed().start();
    let own = signed_in(&gateway, &site.create_key("own", "--role agent"));
    let page =
        own.post_raw("/ui/skills/echo", format!("token={}&arg.zip=90210&arg.pin=S3CRT&dry_run=true", token(&own)));
    assert!(page.text.contains("Valid, as the skill would get it") && !page.text.contains("S3CRT"));
}

#[test]
fn a_session_ends_when_its_browser_signs_in_again_or_it_expires() {
    let site = Site::new();
    let gateway = site.closed().start();
    let key = site.create_key("ada", "--role auditor");
    let replaced = signed_in(&gateway, &key);
    replaced.post_raw("/ui/login", format!("key={key}"));
    assert_eq!(replaced.get("/ui/audit").status, 303);

    let expired = signed_in(&gateway, &key);
    site.sql("UPDATE console_sessions SET expires_at_ms = 1");
    assert_eq!(expired.get("/ui/audit").status, 303);
    signed_in(&gateway, &key);
    assert_eq!(site.sql("SELECT id FROM console_sessions").len(), 1);
}

#[test]
fn a_kept_sensitive_value_opens_only_for_its_caller_skill_and_field() {
    let site = Site::new();
    let schema = "parameters: {properties: {memo: {type: string}, pin: {type: string, x-sensitive: true}}}";
    let gateway = site.echo("echo", schema).echo("other", schema).closed().start();
    let [own, other] = ["own", "other"].map(|name| signed_in(&gateway, &site.create_key(name, "--role agent")));
    let run = |client: &Client, skill: &str, fields: &str| {
        client.post_raw(&format!("/ui/skills/{skill}"), format!("token={}&{fields}", token(client)))
    };
    let page = run(&own, "echo", "arg.pin=S3CRT&dry_run=true").text;
    let kept = page.split("name=\"kept.arg.pin\" value=\"").nth(1).unwrap().split('"').next().unwrap();
    for (client, skill, field) in [(&other, "echo", "pin"), (&own, "other", "pin"), (&own, "echo", "memo")] {
        assert_eq!(run(client, skill, &format!("kept.arg.{field}={kept}")).status, 400);
    }
    assert!(items(&gateway.audit("executed=true")).is_empty());
    says!(run(&own, "echo", &format!("kept.arg.pin={kept}")).text, "S3CRT");
}

mod postgres {
    use super::*;

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn signing_out_ends_that_session_on_every_replica() {
        let server = Postgres::start();
        let site = server.site();
        let (one, two) = (site.closed().replica("one"), site.replica("two"));
        let key = site.create_key("ada", "--role auditor");
        let (laptop, phone) = (signed_in(&one, &key), signed_in(&one, &key));
        let status_on_each = |client: &Client| {
            [&one, &two].map(|replica| {
                let mut client = client.clone();
                client.url = replica.url.clone();
                client.get("/ui/audit").status
            })
        };
        assert_eq!(status_on_each(&laptop), [200; 2]);
        assert_eq!(laptop.post_raw("/ui/logout", format!("token={}", token(&laptop))).status, 303);
        assert_eq!((status_on_each(&laptop), status_on_each(&phone)), ([303; 2], [200; 2]));
    }
}

mod browser {
    use super::*;

    /// Runs a script of `tests/console` against the site, and expects it to print `verdict`.
    fn browse(site: &Site, script: &str, arguments: &[&str], verdict: &str) {
        let python = programs::python_with_clients();
        let gateway = site.closed().start();
        let mut browse = Command::new(python);
        browse.arg(format!("{ROOT}/tests/console/{script}")).arg(programs::chromium()).arg(&gateway.url);
        browse
            .arg(text(&site.setting("admin_key")))
            .arg(site.create_key("support-bot", "--role agent"))
            .args(arguments);
        says!(programs::run(browse.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1")), verdict);
    }

    /// Runs one scenario of `clicks.py`. Paying 13 ends in doubt.
    fn click(scenario: &str) {
        let site = Site::new();
        let pay = "
            readonly: false
            parameters: {properties: {amount: {type: integer}, pin: {type: string, x-sensitive: true}}}";
        let body = "
            effect(f\"{params.get('amount')} {params.get('pin')}\")
            if params.get('amount') == 13: os._exit(1)";
        site.python("pay", pay, body).echo("refund", "confirmation_required: true").echo("echo", "");
        browse(&site, "clicks.py", &[site.path("out/effects").to_str().unwrap(), scenario], "done");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn a_budgets_warning_leads_to_its_account_and_a_policy_to_its_calls() {
        let site = Site::new();
        let policy = |name, when, then| json!({"name": name, "skills": "refund", "when": when, "then": then});
        site.echo("refund", "parameters: [{name: amount, type: number}]").set(json!({
            "policies": [
                policy("too-large", "params.amount > 5000", "deny"),
                policy("the-answer", "params.amount == 42", "require_approval"),
            ],
            "budgets": [{"name": "daily-refunds", "skills": "refund", "sum": "params.amount", "max": 300, "every": "24h", "per": "user"}],
        }));
        browse(&site, "rules.py", &[], "3 pages were seen");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn a_double_click_decides_one_approval() {
        click("decide");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn a_double_click_or_a_reload_runs_a_write_once() {
        click("run");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn going_back_to_the_form_repeats_no_write() {
        click("go_back");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn going_back_after_signing_out_shows_nothing_that_was_typed() {
        click("leave_nothing_behind");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn a_double_click_on_a_link_presses_no_button_of_the_next_page() {
        click("follow_a_link");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn run_sends_the_sensitive_value_that_was_validated() {
        click("keep_a_sensitive_value");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn nothing_on_the_form_repeats_a_write_in_doubt() {
        click("stay_in_doubt");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn a_double_click_resolves_or_replays_one_call() {
        click("resolve_and_replay");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn an_approver_sees_every_argument_as_it_will_run() {
        browse(Site::new().echo("refund", "confirmation_required: true"), "reading.py", &[], "done");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn each_page_answers_the_question_that_leads_to_it() {
        let site = Site::new();
        let refund = "
            description: Refunds one order.
            readonly: false
            confirmation_required: params.order > 100
            parameters: [{name: order, type: integer, required: true}, {name: end, type: string}]";
        let body = "
            if params.get('end') == 'crash': os._exit(1)
            return {'success': params.get('end') != 'fail'}";
        let note = "
            description: Leaves a note for a customer.
            parameters:
              properties:
                text: {type: string, description: What the customer reads}
                subject: {type: string}
                zip: {anyOf: [{type: string}, {type: 'null'}], default: none}
              allOf: [{properties: {copies: {type: integer}}}]";
        site.python("refund", refund, body).echo("note", note);
        site.python("clock", "readonly: true", "return [time.time()] * 101");
        browse(explanations::with_jobs(&site, 150), "questions.py", &[site.path("skills").to_str().unwrap()], "done");
    }

    /// Runs one scenario of `files.py`.
    fn use_files(scenario: &str) {
        let site = crate::scripts::guide();
        let parameters = "
            parameters:
              required: [scan]
              properties:
                scan: {type: file, description: The signed contract}
                pages: {type: array, items: {type: file}}
                cover: {type: [file, 'null']}
                secret: {type: file, x-sensitive: true}";
        site.python("keep", parameters, "return 'kept'").set(json!({"limits": {"file": "6 MiB"}}));
        site.echo("sign", &format!("{parameters}\n            confirmation_required: true"));
        browse(&site, "files.py", &[scenario], "done");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn files_that_were_chosen_once_are_validated_and_run() {
        use_files("try_it");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn a_calls_page_draws_its_image_files_and_no_svg() {
        use_files("see_what_a_call_made");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn an_approver_sees_and_opens_the_files() {
        use_files("approve");
    }

    #[test]
    #[ignore = "needs Chromium, and Playwright from PyPI; run with `cargo test-browser`"]
    fn an_operator_gets_through_every_page() {
        let site = Site::new();
        let refund = "
            name: orders:refund
            description: Refunds one order. <img src=x id=injected>
            readonly: false
            confirmation_required: true
            parameters: [{name: order, type: integer, required: true}, {name: note, type: string}]";
        site.python("refund", refund, "print(params.get('note')); return {'refunded': params['order']}");
        site.python("ship", "name: orders:ship\ndescription: Ships an order.", "os._exit(1)")
            .echo("broken", "timeout: soon");
        site.set(json!({"skills": ["skills", format!("{ROOT}/skills")]}));
        browse(&site, "browse.py", &[], "pages are sound");
    }
}
