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
