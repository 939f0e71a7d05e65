//! Searching the records, and how long they are kept.

use crate::support::*;

#[test]
fn every_filter_narrows_the_records() {
    let gateway = Site::new().echo("a", "name: shop:a").python("b", "", "return {'success': False}").start();
    let first = gateway.with("x-conversation-id", "it's; --").call("shop:a", json!({"order": 81, "paid": true}));
    thread::sleep(Duration::from_millis(5));
    let second = gateway.key("k").with("x-on-behalf-of", "u").call("b", json!({"order": "81", "a.b\"'": 1}));
    let third = gateway.call("nobody", json!({"order": 810}));
    let (time, [first, second, third]) =
        (gateway.record(&second)["started_at"].take(), [&first, &second, &third].map(Reply::id));
    for (filters, expected) in [
        ("", &[third, second, first][..]),
        ("skill=shop:a", &[first]),
        ("skill=shop__a", &[first]),
        ("status=skill_error", &[second]),
        ("caller=local&project=default&limit=2", &[third, second]),
        ("caller=other", &[]),
        ("conversation_id=it's; --", &[first]),
        ("on_behalf_of=u", &[second]),
        ("idempotency_key=k", &[second]),
        ("executed=false", &[third]),
        ("arg.order=81", &[second, first]),
        ("arg.order=81&arg.paid=true", &[first]),
        ("arg.a.b\"'=1", &[second]),
        ("parent_id=none", &[]),
        (&format!("since={}", text(&time)), &[third, second]),
        (&format!("until={}", text(&time)), &[first]),
        ("since=1h&until=2999-01-01", &[third, second, first]),
        ("until=1h", &[]),
    ] {
        assert_eq!(each(&gateway.audit(filters), "/id"), json!(expected), "{filters}");
    }
}

#[test]
fn the_cursor_visits_each_record_once_while_calls_arrive() {
    let gateway = Site::new().echo("echo", "").start();
    let mut expected: Vec<_> = (0..7).map(|_| json!(gateway.run("echo").id())).collect();
    expected.reverse();
    let (mut seen, mut cursor) = (Vec::new(), json!(""));
    while let Some(next) = cursor.as_str() {
        let page = gateway.get(&format!("/audit?limit=3&cursor={next}")).ok();
        seen.extend_from_slice(items(&each(&page["items"], "/id")));
        cursor = page["next_cursor"].clone();
        gateway.run("echo");
    }
    assert_eq!(seen, expected);
}

#[test]
fn retention_frees_keys_and_results_but_keeps_records_until_told() {
    let site = Site::new();
    site.python("big", "", "effect(); return 'x' * 100_000").python("crash", "", "os._exit(1)");
    let gateway = site.set(json!({"retention": {"keys": "300ms", "results": "300ms", "interval": "50ms"}})).start();
    let (doubt, big) = (gateway.key("d").run("crash"), gateway.key("k").run("big"));
    let result = format!("/invocations/{}/result", big.id());
    eventually("the result is gone", || gateway.get(&result).code() == "not_found");
    has!(gateway.record(&big), {"status": "success", "result_is_digest": true});
    has!(gateway.key("k").run("big"), {"meta": {"replayed": false}});

    site.set(json!({"retention": {"records": "300ms"}}));
    let gateway = gateway.restart();
    eventually("only the doubt is left", || each(&gateway.audit(""), "/id") == json!([doubt.id()]));
    has!(gateway.key("d").run("crash"), {"meta": {"replayed": true}});
}
