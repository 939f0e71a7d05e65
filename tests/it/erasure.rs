//! Erasing an end user's data.

mod running;
mod schema;
mod sqlite_file;

use schema::*;

use crate::{
    console::{signed_in, token},
    support::*,
};

const USER: &str = "x-on-behalf-of";
const ANNS: &str = "anns-own-words";

/// Puts its argument wherever a skill can.
const SPILL: &str = "
    effect()
    text = params['text']
    context.progress(1, 2, text)
    if params.get('waits'):
        gate()
    print(text, file=sys.stderr)
    context.attach(text.encode(), text + '.txt')
    if params.get('fails'):
        raise ValueError(text)
    return {'success': True, 'data': text * params.get('times', 1), 'aside': text}";

fn erase(admin: &Client, user: &str) -> Value {
    admin.post("/erase", json!({"on_behalf_of": user})).ok()
}

fn approval_of(refused: &Reply) -> String {
    refused.fails(428, "confirmation_required");
    format!("/approvals/{}", text(&refused["error"]["details"]["approval_id"]))
}

/// Has a user's words stored in every place that there is for them.
fn plant(admin: &Client, user: &Client, words: &str) {
    let user = user.with("x-conversation-id", &format!("about-{}", words.len()));
    user.post("/route", json!({"query": format!("spill {words}")})).ok();
    user.without(USER).post("/route", json!({"query": format!("again {words}")})).ok();
    user.call("skillgate_search", json!({"query": words})).data();
    let repaired = json!({"skill": "spill", "arguments": {"text": words, words: "7"}, "reason": words});
    let spilled = user.post("/invoke", repaired);
    admin.post(&format!("/invocations/{}/feedback", spilled.id()), json!({"rating": "bad", "note": words})).ok();
    for _first_and_replay in 0..2 {
        user.key(&format!("large-{}", words.len())).call("spill", json!({"text": words, "times": 9000})).data();
    }
    user.call("spill", json!({"text": words, "fails": true})).fails(200, "skill_error");
    user.call("flow", json!({"text": words})).data();
    let doubt = user.call("crash", json!({"text": words}));
    admin
        .post(
            &format!("/invocations/{}/resolve", doubt.id()),
            json!({"outcome": "applied", "note": words, "data": words}),
        )
        .ok();
    let file = user.upload(&format!("{words}.txt"), words);
    let ask = || user.post("/invoke", json!({"skill": "sign", "arguments": {"file": file["id"]}, "reason": words}));
    admin.post(&format!("{}/approve", approval_of(&ask())), json!({"note": words})).ok();
    ask().data();
    approval_of(&user.call("sign", json!({"text": words})));
}

#[test]
fn an_erasure_leaves_nothing_of_the_user_in_any_table_or_file_and_all_of_the_others() {
    let site = Site::new();
    let numbers =
        "parameters: {type: object, properties: {text: {}, fails: {}}, additionalProperties: {type: integer}}";
    site.python("spill", numbers, SPILL).python("crash", "", "os._exit(1)");
    site.manifest("flow", "pipeline: [{skill_id: spill, input_template: {text: '{{ input.text }}'}}]");
    let takes_file = "confirmation_required: true\nparameters: [{name: file, type: file}, {name: text, type: string}]";
    let gateway = site.python("sign", takes_file, "return open(params['file']).read()").closed().start();
    let (shop, bank) = (gateway.caller("shop", "--role agent"), gateway.caller("bank", "--role agent --project bank"));
    let users = [
        (shop.with(USER, "ann"), ANNS),
        (shop.with(USER, "bob"), "bobs-words"),
        (bank.with(USER, "ann"), "a-banks-words"),
    ];
    together(3, |at| plant(&gateway, &users[at].0, users[at].1));
    let counts = json!({"records": 11, "in_doubt": 0, "approvals": 2, "questions": 3, "files": 5});
    has!(gateway.post("/erase", json!({"on_behalf_of": "ann", "dry_run": true})).ok(), (counts));
    let everywhere = columns_to_erase(&site);
    assert_eq!(columns_with(&site, ANNS), everywhere);
    let others = || [gateway.audit("on_behalf_of=bob"), gateway.audit("project=bank")];
    let before = others();

    has!(erase(&gateway, "ann"), (counts));
    assert_gone(&site, ANNS);
    assert_eq!([columns_with(&site, users[1].1), columns_with(&site, users[2].1)], [everywhere.clone(), everywhere]);
    assert_eq!(others(), before);
    assert_eq!(each(&gateway.audit("on_behalf_of=ann&project=default"), "/erased"), json!(vec![true; 11]));
    let [event] = &site
        .sql("SELECT details FROM events WHERE type = 'user.erased' AND done_by = 'admin' AND project = 'default'")[..]
    else {
        panic!("there is not one event");
    };
    has!(parse(event), (counts));
    has!(parse(event), {"on_behalf_of": "ann"});
    let unused = "SELECT CAST(bytes - (SELECT sum(size + 1024) FROM files f WHERE f.project = u.project) AS text) FROM file_usage u";
    assert_eq!(site.sql(unused), ["0", "0"]);

    has!(erase(&gateway, "ann"), {"records": 0, "approvals": 0, "questions": 0, "files": 0});
    let later = users[0].0.call("spill", json!({"text": "later"}));
    has!(gateway.record(&later), {"erased": null, "result": "later"});
    assert_eq!(users[0].0.download(&later["files"][0]).text, "later");
}

#[test]
fn no_erased_write_runs_again_and_its_replay_says_so() {
    let site = Site::new();
    site.python("pay", "", "effect(); return params").python("crash", "", "effect(); os._exit(1)").echo("look", "");
    let by_order = "idempotency: {by: [order]}\nparameters: [{name: order, type: integer}]";
    let gateway = site.python("refund", by_order, "effect(); return context.on_behalf_of + 's-own-words'").start();
    let (ann, bob, words) = (gateway.with(USER, "ann"), gateway.with(USER, "bob"), json!({"text": ANNS}));
    let (pay, crash) = (|| ann.key("pay").call("pay", words.clone()), || ann.key("crash").call("crash", words.clone()));
    let refund = |user: &Client| user.call("refund", json!({"order": 81}));
    let (paid, doubt, looked) = (pay(), crash(), ann.call("look", words.clone()));
    assert_eq!([refund(&ann).data(), refund(&bob).data()], [ANNS; 2]);
    ann.tool("pay", words.clone());
    has!(erase(&gateway, "ann"), {"records": 5, "in_doubt": 1});

    for replay in [pay(), refund(&ann), refund(&bob)] {
        says!(replay.fails(409, "repeated_call"), "has run already, and succeeded", "erased");
        has!(replay, {"error": {"retryable": false, "details": {"erased": true}}, "meta": {"replayed": true}});
    }
    has!(crash(), {"error": {"retryable": false, "details": {"erased": true, "may_have_run": true}}});
    says!(ann.tool("pay", words.clone()), "repeated_call", "erased");
    assert_eq!(site.effects().len(), 4);
    has!(gateway.record(&paid), {"erased": true, "status": "success", "executed": true, "arguments": null, "result": null});
    says!(gateway.get(&format!("/invocations/{}/result", paid.id())).fails(404, "not_found"), "erased");
    says!(gateway.post(&format!("/invocations/{}/replay", looked.id()), Value::Null).fails(404, "not_found"), "erased");
    says!(ann.call("skillgate_read_result", json!({"invocation_id": looked.id()})).text, "erased");
    let form = gateway.get(&format!("/ui/invocations/{}", doubt.id()));
    let fields = format!("token={}&outcome=not_applied&note={ANNS}", form.field("token"));
    assert_eq!(gateway.post_raw(&format!("/ui/invocations/{}/resolve", doubt.id()), fields).status, 303);
    let resolved =
        gateway.post(&format!("/invocations/{}/resolve", doubt.id()), json!({"outcome": "not_applied", "note": ANNS}));
    has!(resolved.ok(), {"in_doubt": false, "erased": true, "resolution": {"outcome": "not_applied", "note": ""}});
    assert_gone(&site, ANNS);
}

#[test]
fn an_erased_approval_allows_nothing_and_an_erased_denial_stands() {
    let site = Site::new();
    let gateway = site.python("pay", "confirmation_required: true", "effect()").start();
    let ask = |order: u32| gateway.with(USER, "ann").call("pay", json!({"order": order}));
    let [pending, granted, denied] = [1, 2, 3].map(|order| approval_of(&ask(order)));
    gateway.post(&format!("{granted}/approve"), Value::Null).ok();
    gateway.post(&format!("{denied}/deny"), json!({"note": ANNS})).ok();
    erase(&gateway, "ann");
    assert_ne!(gateway.post(&format!("{pending}/approve"), Value::Null).status, 200);
    for (order, approval) in [(1, pending), (2, granted)] {
        has!(gateway.get(&approval).ok(), {"status": "expired", "erased": true, "arguments": null});
        let anew = approval_of(&ask(order));
        has!(gateway.get(&anew).ok(), {"status": "pending", "erased": null, "arguments": {"order": order}});
    }
    ask(3).fails(403, "approval_denied");
    assert_gone(&site, ANNS);
    assert!(site.effects().is_empty());
}

#[test]
fn only_an_admin_erases_and_only_the_user_and_project_that_are_named() {
    let site = Site::new();
    let gateway = site.echo("echo", "").closed().start();
    let bank = gateway.caller("bank", "--role agent --role auditor --role approver --project bank");
    let call = bank.with(USER, "o'neil %").call("echo", json!({"text": ANNS}));
    bank.post("/erase", json!({"on_behalf_of": "o'neil %"})).fails(403, "forbidden");
    for wrong in [
        json!({}),
        json!({"on_behalf_of": ""}),
        json!({"on_behalf_of": "x".repeat(257)}),
        json!({"on_behalf_of": "a", "project": ""}),
        json!({"on_behalf_of": "a", "projekt": "bank"}),
    ] {
        gateway.post("/erase", wrong).fails(400, "invalid_request");
    }
    let key = site.create_key("banker", "--role admin --project bank");
    let cli = |words: &[&str]| site.cli(&[&["erase", "--url", &gateway.url, "--key", &key], words].concat()).unwrap();
    says!(cli(&["o'neil %", "--project", "default", "--dry-run"]), "Nothing is stored");
    says!(cli(&["%", "--dry-run"]), "Nothing is stored");
    says!(cli(&["o'neil %", "--dry-run"]), "Would erase", "records    1");
    has!(gateway.record(&call), {"arguments": {"text": ANNS}});
    has!(parse(&cli(&["o'neil %", "--json"])), {"project": "bank", "records": 1, "dry_run": false});
    assert_gone(&site, ANNS);
}

#[test]
fn the_console_shows_what_is_stored_and_erases_it_once_the_name_is_typed() {
    let site = Site::new();
    let gateway = site.echo("echo", "").closed().start();
    let call = gateway.with(USER, "<ann>&").call("echo", json!({"text": ANNS}));
    let [admin, auditor] = ["admin", "auditor"]
        .map(|role| signed_in(&gateway, &site.create_key(&format!("an-{role}"), &format!("--role {role}"))));
    let user = "on_behalf_of=%3Cann%3E%26&project=default";
    let address = format!("/ui/erase?{user}");
    let send = |client: &Client, typed: &str| {
        client.post_raw("/ui/erase", format!("token={}&{user}&confirmation={typed}", token(client)))
    };
    assert_eq!([auditor.get(&address).status, send(&auditor, "%3Cann%3E%26").status], [403; 2]);
    says!(admin.get(&address).text, "&lt;ann&gt;&amp;", "<dt>Records</dt><dd>1</dd>");
    says!(send(&admin, "anne").text, "nothing was erased", "value=\"anne\"");
    has!(gateway.record(&call), {"arguments": {"text": ANNS}});
    assert_eq!(send(&admin, "%3Cann%3E%26").header("location"), Some(&*address));
    says!(admin.get(&address).text, "Erased by", "an-admin", "Nothing is stored.");
    says!(auditor.get(&format!("/ui/invocations/{}", call.id())).text, "have been erased");
    assert_gone(&site, ANNS);
}
