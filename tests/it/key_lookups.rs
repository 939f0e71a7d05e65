//! A sent key means the same when its lookup is deferred, and when a brief read takes it only with its record.

use crate::support::*;

/// Makes a read answer often enough to count as brief. A busy machine can slow any call, so this may take a few tries.
fn until_brief(site: &Site, gateway: &Gateway) {
    eventually("the read needs no claim", || {
        gateway.turn(&vec![("read", json!({})); 70]).ok();
        let reply = gateway.key(&fastrand::u64(..).to_string()).run("read");
        // Only a claimed call has a lease.
        site.sql(&format!("SELECT id FROM invocations WHERE id = '{}' AND lease_ms IS NULL", reply.id())).len() == 1
    });
}

const READ: &str = "
    if 'name' in params: effect(params['name'])
    if 'gate' in params: gate()
    if 'fail' in params: raise ValueError('no')
    return [time.time_ns(), 'x' * params.get('size', 0)]";

#[test]
fn a_brief_reads_key_replays_is_refused_for_other_arguments_and_is_free_after_a_failure() {
    let site = Site::new();
    let gateway = site.python("read", "readonly: true", READ).start();
    // The sizes are those of a record in a group, one that goes alone, and one with an attachment.
    for size in [0, 40_000, 100_000] {
        until_brief(&site, &gateway);
        let (client, arguments) = (gateway.key(&size.to_string()), json!({"name": size, "size": size}));
        let replies = together(4, |_| client.call("read", arguments.clone()));
        assert!(replies.iter().all(|reply| reply.data() == replies[0].data() && reply.id() == replies[0].id()));
        client.call("read", json!({"name": "other"})).fails(422, "idempotency_key_reused");
    }
    assert_eq!(site.effects(), ["0", "40000", "100000"]);

    until_brief(&site, &gateway);
    let turn = |name: &str| gateway.key("turn").turn(&[("read", json!({"name": name}))]);
    let first = turn("turn").ok();
    has!(turn("turn"), {"results": [{"data": first["results"][0]["data"], "meta": {"replayed": true}}]});
    turn("other").fails(422, "idempotency_key_reused");
    gateway.key("failed").call("read", json!({"fail": true})).fails(200, "skill_error");
    gateway.key("failed").call("read", json!({"name": "again"})).data();
    assert_eq!(site.effects()[3..], ["turn", "again"]);
}

#[test]
fn an_expired_key_that_is_still_stored_serves_a_new_call() {
    let site = Site::new();
    site.python("read", "readonly: true", READ).python("write", "readonly: false", READ);
    let gateway = site.set(json!({"retention": {"interval": "1h"}})).start();
    for (skill, in_turn) in [("read", false), ("read", true), ("write", false), ("write", true)] {
        let client = gateway.key(&format!("{skill} {in_turn}"));
        let call = |name: &str| match in_turn {
            true => client.turn(&[(skill, json!({"name": name}))]).ok()["results"][0].take(),
            false => client.call(skill, json!({"name": name})).ok(),
        };
        until_brief(&site, &gateway);
        call("first");
        site.sql("UPDATE idempotency_keys SET expires_at_ms = 1");
        has!(call("second"), {"success": true, "meta": {"replayed": false}});
        has!(call("second"), {"success": true, "meta": {"replayed": true}});
    }
    assert_eq!(site.effects(), ["first", "second"].repeat(4));
}

#[test]
fn a_turn_of_one_call_is_refused_whole_when_its_key_belongs_to_another() {
    let site = Site::new();
    site.python("write", "readonly: false\nparameters: [{name: n, type: integer}]", "effect()").echo("echo", "");
    let gateway = site.start();
    // The first call of this turn is refused, so its position has no key of its own.
    gateway.key("k").turn(&[("echo", json!([])), ("echo", json!({}))]).ok();
    for arguments in [json!({"n": 2}), json!({"n": "no number"})] {
        let refused = gateway.key("k").turn(&[("write", arguments)]);
        refused.fails(422, "idempotency_key_reused");
        has!(gateway.record(&refused), {"status": "idempotency_key_reused", "executed": false});
    }
    assert!(site.effects().is_empty());
}

#[test]
fn a_new_turn_does_not_revive_what_retention_has_left_of_an_expired_one() {
    let site = Site::new();
    site.python("write", "readonly: false", "effect(params['n'])").set(json!({"retention": {"interval": "1h"}}));
    let gateway = site.start();
    let turn = || gateway.key("k").turn(&[("write", json!({"n": 0})), ("write", json!({"n": 1}))]).ok();
    let last = turn()["results"][1]["meta"]["invocation_id"].take();
    site.sql("UPDATE idempotency_keys SET expires_at_ms = 1");
    site.sql(&format!("DELETE FROM idempotency_keys WHERE coalesce(invocation_id, '') <> '{}'", text(&last)));
    turn();
    assert_eq!(site.effects(), ["0", "1", "0", "1"]);
}

#[test]
fn a_retry_is_replayed_although_its_arguments_are_no_longer_valid() {
    let site = Site::new();
    let gateway = site.python("write", "readonly: false", "effect(); return 1").start();
    gateway.key("k").run("write").data();
    site.manifest("write", "readonly: false\nparameters: [{name: order, required: true}]");
    gateway.reload();
    gateway.key("new").run("write").fails(422, "invalid_arguments");
    has!(gateway.key("k").run("write"), {"data": 1, "meta": {"replayed": true}});
}

#[test]
fn retries_among_new_writes_replay_and_keep_no_lock() {
    let site = Site::new();
    let keys = "readonly: false\nconcurrency: {by: [n]}\ncalls_per_worker: 32\nparameters: [{name: n}]";
    let gateway = site.python("write", keys, "effect(params['n']); return params['n']").start();
    let write = |n: usize| gateway.key(&n.to_string()).call("write", json!({"n": n}));
    together(12, |n| write(2 * n).data());
    for (n, reply) in together(24, write).iter().enumerate() {
        has!(reply, {"data": n, "meta": {"replayed": n % 2 == 0}});
    }
    assert!(site.effects().len() == 24 && site.sql("SELECT skill FROM locks").is_empty());
}

mod postgres {
    use super::*;

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_brief_read_that_two_replicas_run_under_one_key_has_two_records_and_one_replay() {
        let server = Postgres::start();
        let site = server.site();
        site.python("read", "readonly: true", READ);
        let replicas = together(2, |n| site.replica(&format!("r{n}")));
        replicas.iter().for_each(|replica| until_brief(&site, replica));
        let call = |n: usize| replicas[n].key("k").call("read", json!({"name": "raced", "gate": true}));
        let replies = thread::scope(|scope| {
            scope.spawn(|| {
                site.await_effects(2);
                site.open_gate();
            });
            together(2, call)
        });
        replies.iter().for_each(|reply| has!(replicas[0].record(reply), {"status": "success", "result": reply.data()}));
        let replays = together(2, call);
        assert!(replays[0].id() == replays[1].id() && replies.iter().any(|reply| reply.data() == replays[0].data()));
        assert_eq!(site.effects().len(), 2);
    }
}
