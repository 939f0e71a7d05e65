//! Cached and merged reads, and upstreams.

use crate::support::*;

const COUNT: &str = "effect(); return params";

fn is_cached(reply: Reply) -> bool {
    reply.data();
    reply["meta"]["cached"] == true
}

#[test]
fn a_hit_is_for_one_revision_caller_and_arguments_and_is_recorded() {
    let site = Site::new();
    let gateway = site.python("read", "readonly: true\ncache: 1h", COUNT).closed().start();
    let read = |client: &Client, arguments: &str| client.call("read", parse(arguments));
    assert!(!is_cached(read(&gateway, r#"{"a": 1, "b": 2}"#)));
    let hit = read(&gateway.key("k"), r#"{"b": 2, "a": 1}"#);
    has!(gateway.record(&hit), {"cached": true, "executed": false, "attempts": 0, "result": {"a": 1}});
    read(&gateway.key("k"), "{}").fails(422, "idempotency_key_reused");
    read(&gateway.with("x-allow-skills", "other"), r#"{"a": 1, "b": 2}"#).fails(403, "forbidden");
    assert!(!is_cached(read(&gateway, r#"{"a": 2, "b": 2}"#)));
    assert!(!is_cached(read(&gateway.caller("bot", "--role agent"), r#"{"a": 1, "b": 2}"#)));
    site.code("read", "effect(); return 'new'");
    gateway.reload();
    assert_eq!((read(&gateway, r#"{"a": 1, "b": 2}"#).data(), site.effects().len()), (json!("new"), 4));
}

#[test]
fn entries_expire_give_way_and_are_never_failures() {
    let site = Site::new();
    site.echo("brief", "cache: 200ms").echo("large", "cache: 1h");
    site.python("fail", "readonly: true\ncache: 1h", "effect(); raise ValueError('no')");
    let gateway = site.set(json!({"limits": {"cache": "25 KiB"}})).start();
    gateway.run("brief").data();
    eventually("it expires", || !is_cached(gateway.run("brief")));
    let large = |letter: &str| is_cached(gateway.call("large", json!({"text": letter.repeat(10_000)})));
    assert_eq!(["a", "b", "b", "c", "a"].map(large), [false, false, true, false, false]);
    for _ in 0..2 {
        gateway.run("fail").fails(200, "skill_error");
    }
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn identical_reads_at_once_run_once() {
    let site = Site::new();
    let gateway = site.python("read", "readonly: true\ncache: 1h", "effect(); time.sleep(1); return 7").start();
    let hits = together(20, |_| is_cached(gateway.run("read")));
    assert_eq!((site.effects().len(), hits.iter().filter(|hit| **hit).count()), (1, 19));
}

#[test]
fn a_cached_result_does_not_reach_past_an_allow_list() {
    let site = Site::new();
    site.python("outer", "readonly: true\ncache: 1h", "return context.call('payroll').success").echo("payroll", "");
    let gateway = site.start();
    assert_eq!(
        [gateway.run("outer").data(), gateway.with("x-allow-skills", "outer").run("outer").data()],
        [true, false]
    );
}

#[test]
fn a_write_drops_the_cached_reads_of_its_upstream() {
    let site = Site::new();
    site.echo("stock", "cache: 1h\ndepends_on: [shop]").echo("other", "cache: 1h\ndepends_on: [bank]");
    site.manifest("flow", "cache: 1h\npipeline: [{skill_id: stock}]").python("sell", "depends_on: shop", "return 1");
    let gateway = site.start();
    let hits = || ["stock", "flow", "other"].map(|skill| is_cached(gateway.run(skill)));
    assert_eq!([hits(), hits()], [[false; 3], [true; 3]]);
    gateway.run("sell").data();
    assert_eq!(hits(), [false, false, true]);
}

#[test]
fn skills_share_their_upstreams_limit() {
    let site = Site::new();
    site.python("a", "depends_on: [shop]", "effect(); gate()").echo("b", "depends_on: [shop]").echo("c", "");
    let gateway = site.set(json!({"upstreams": [{"name": "sh*", "concurrency": 1}]})).start();
    gateway.start("a", json!({}));
    site.await_effects(1);
    says!(gateway.post("/invoke", json!({"skill": "b", "timeout_ms": 300})).fails(504, "timeout"), "waited");
    gateway.run("c").data();
    site.open_gate();
    gateway.run("b").data();
}

#[test]
fn an_upstream_that_keeps_failing_is_spared_until_it_is_back() {
    let site = Site::new();
    let code = "
        effect()
        if not os.path.exists(OUT + '/gate'):
            raise ValueError('No such order.') if params else ConnectionError('Down.')";
    site.python("read", "readonly: true\ndepends_on: [shop]", code).python(
        "pay",
        "readonly: false\ndepends_on: [shop]",
        "effect()",
    );
    let gateway = site.set(json!({"upstreams": [{"name": "shop", "failures": 2, "pause": "3s"}]})).start();
    let state = || gateway.get("/skills")["upstreams"][0]["state"].clone();
    for arguments in [json!({}), json!({"order": 1}), json!({}), json!({})] {
        assert_eq!(state(), "closed");
        gateway.call("read", arguments).fails(200, "skill_error");
    }
    let refused = gateway.key("k").run("pay");
    says!(refused.fails(503, "skill_unavailable"), "`shop`");
    assert!(refused["error"]["retryable"] == true && refused.header("retry-after").is_some());
    assert_eq!((state(), site.effects().len()), (json!("open"), 4));
    site.open_gate();
    eventually("the pause ends", || state() == "half_open");
    gateway.key("k").run("pay").data();
    assert_eq!(state(), "closed");
}

#[test]
fn a_hit_follows_what_its_nested_calls_did() {
    let site = Site::new();
    site.echo("check", "depends_on: [bank]\nparameters: [{name: pin, type: string, sensitive: true}]");
    site.python("outer", "readonly: true\ncache: 1h", "return context.call('check', {'pin': params['code']})");
    let gateway = site.python("pay", "depends_on: [bank]", "return 1").start();
    let hit = || is_cached(gateway.call("outer", json!({"code": "pin-73519"})));
    assert_eq!([hit(), hit()], [false, true]);
    assert!(!gateway.get("/audit").text.contains("pin-73519"));
    gateway.run("pay").data();
    assert_eq!([hit(), hit()], [false, true]);
    site.code("check", "return 'new'");
    gateway.reload();
    assert!(!hit());
}

#[test]
fn once_a_write_has_answered_no_replica_serves_a_read_from_before_it() {
    let site = Site::new();
    let stock = "level = len(open(OUT + '/effects').read().split())\nif params: open(OUT + '/began', 'w'); gate()\nreturn level";
    site.python("stock", "readonly: true\ncache: 1h\ndepends_on: [shop]", stock).write("out/effects", "");
    site.manifest("flow", "cache: 1h\npipeline: [{skill_id: stock}]").echo("other", "cache: 1h\ndepends_on: [bank]");
    site.python("sell", "depends_on: shop", "effect()").with_shared_database();
    let (writer, reader) = (site.start(), site.replica("reader"));
    reader.run("other").data();
    for level in 0..10 {
        let read = || ["flow", "stock"].map(|skill| reader.run(skill)).map(|it| (it.data(), is_cached(it)));
        assert_eq!(
            [read()[0].clone(), read()[0].clone(), read()[1].clone()],
            [false, true, true].map(|hit| (json!(level), hit))
        );
        writer.run("sell").data();
    }
    assert!(is_cached(reader.run("other")));

    let slowly = || reader.call("stock", json!({"slowly": true}));
    thread::scope(|scope| {
        let overtaken = scope.spawn(slowly);
        eventually("the read has begun", || site.path("out/began").exists());
        writer.run("sell").data();
        site.open_gate();
        assert_eq!(overtaken.join().unwrap().data(), 10);
    });
    assert_eq!(slowly().data(), 11);
}

#[test]
fn a_write_whose_replica_has_died_drops_the_cached_reads_of_the_others() {
    let site = Site::new();
    site.echo("stock", "cache: 1h\ndepends_on: [shop]").python("sell", "depends_on: shop", "effect(); gate()");
    site.with_shared_database().set(json!({"calls": {"lease": "1s"}}));
    let (writer, reader) = (site.start(), site.replica("reader"));
    assert_eq!([0; 2].map(|_| is_cached(reader.run("stock"))), [false, true]);
    writer.start("sell", json!({}));
    site.await_effects(1);
    drop(writer);
    eventually("the read runs again", || !is_cached(reader.run("stock")));
}
