//! Queues are bounded, and nobody starves the rest.

use crate::support::*;

#[test]
fn a_slow_skill_fills_its_own_queue_and_no_other() {
    let site = Site::new();
    site.python("slow", "readonly: false", "gate()").echo("quick", "").set(json!({"calls": {"max_queued": 8}}));
    let gateway = site.start();
    let replies = thread::scope(|scope| {
        let flood = scope.spawn(|| together(10, |n| gateway.key(&n.to_string()).run("slow")));
        eventually("the excess is refused", || items(&gateway.audit("status=overloaded")).len() == 7);
        gateway.run("quick").data();
        site.open_gate();
        flood.join().unwrap()
    });
    let (n, refused) = replies.iter().enumerate().find(|(_, reply)| reply.status != 200).unwrap();
    says!(refused.fails(503, "overloaded"), "calls.max_queued");
    assert!(refused.header("retry-after").is_some());
    gateway.key(&n.to_string()).run("slow").data();
}

#[test]
fn one_caller_cannot_take_every_slot() {
    let site = Site::new();
    site.python("a", "readonly: true", "effect(); gate()").python("b", "readonly: true", "effect(); gate()");
    let gateway = site.echo("quick", "").closed().set(json!({"calls": {"max_running": 4}})).start();
    let greedy = gateway.caller("greedy", "--role agent");
    thread::scope(|scope| {
        scope.spawn(|| together(8, |n| greedy.run(["a", "b"][n % 2]).data()));
        site.await_effects(3);
        gateway.run("quick").data();
        assert_eq!(site.effects().len(), 3);
        site.open_gate();
    });
}

#[test]
fn a_wait_for_a_slot_ends() {
    let site = Site::new();
    let gateway =
        site.python("slow", "readonly: false", "gate()").set(json!({"calls": {"queue_timeout": "500ms"}})).start();
    gateway.key("first").start("slow", json!({}));
    says!(gateway.key("second").run("slow").fails(503, "overloaded"), "calls.queue_timeout");
}

#[test]
fn a_quick_read_that_turns_slow_leaves_room_at_its_upstream() {
    let site = Site::new();
    site.set(json!({"workers": {"per_skill": 2}, "upstreams": [{"name": "depot", "concurrency": 8}]}));
    site.python("quick", "readonly: true\ndepends_on: [depot]", "if params['stuck']: effect(); gate()");
    let gateway = site.echo("other", "depends_on: [depot]").start();
    let turn = |calls, stuck| gateway.turn(&vec![("quick", json!({"stuck": stuck})); calls]);
    (0..10).for_each(|_| drop(turn(40, false)));
    thread::scope(|scope| {
        scope.spawn(|| turn(20, true));
        eventually("one is stuck", || !site.effects().is_empty());
        let other = gateway.post("/invoke", json!({"skill": "other", "timeout_ms": 60_000}));
        site.open_gate();
        other.data();
    });
}
