//! The console: its guards over HTTP, and its pages in a browser.

use std::process::Command;

use crate::support::*;

fn signed_in(gateway: &Gateway, key: &str) -> Client {
    let stranger = gateway.without("authorization");
    let reply = stranger.post_raw("/ui/login", format!("key={key}&next=//elsewhere.example"));
    let cookie = reply.header("set-cookie").unwrap();
    assert!(reply.header("location") == Some("/ui") && cookie.contains("HttpOnly") && !cookie.contains(key));
    stranger.with("cookie", cookie.split(';').next().unwrap())
}

fn token(client: &Client) -> String {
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
fn an_operator_gets_through_every_page_in_chromium() {
    let chromium =
        need!(["chromium", "chromium-browser", "google-chrome"].into_iter().find_map(programs::find), "Chromium");
    let python = need!(programs::python_with_clients(), "Python's venv module, or uv");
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
    let gateway = site.set(json!({"skills": ["skills", format!("{ROOT}/skills")]})).closed().start();
    let mut browse = Command::new(python);
    browse.arg(format!("{ROOT}/tests/console/browse.py")).arg(chromium).arg(&gateway.url);
    let keys = [text(&site.setting("admin_key")).into(), site.create_key("support-bot", "--role agent")];
    says!(
        programs::run(browse.args(keys).env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1")),
        "pages are sound"
    );
}
