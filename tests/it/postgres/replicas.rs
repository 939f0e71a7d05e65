//! Several gateways on one Postgres, with no sticky routing.

use crate::{
    approvals::{ask, decide},
    support::*,
};

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn replicas_start_together_and_share_keys_locks_approvals_results_and_revocations() {
    let server = Postgres::start();
    let site = server.site();
    site.python("pay", "readonly: false", "effect('in'); time.sleep(0.03); effect('out'); return 'x' * 100_000");
    site.python("refund", "confirmation_required: true", "effect('refund')").python("slow", "", "gate(); return 1");
    site.closed().set(json!({"calls": {"key_wait": "80s"}}));
    let replicas = together(3, |n| site.replica(&format!("r{n}")));
    let key = site.create_key("bot", "--role agent");
    let bot = |n: usize| replicas[n % 3].bearer(&key);

    let paid = together(12, |n| bot(n).key(&(n / 3).to_string()).run("pay"));
    assert_eq!(site.effects(), ["in", "out"].repeat(4));
    for n in 0..3 {
        assert_eq!(bot(n).get(&format!("/invocations/{}/result", paid[0].id())).data(), paid[n].data());
    }

    let approval = ask(&bot(0), 81);
    decide(&replicas[1], &approval, "approve").ok();
    together(6, |n| bot(n).call("refund", json!({"order": 81})));
    assert_eq!(site.effects()[8..], ["refund"]);

    let id = bot(0).start("slow", json!({}));
    site.open_gate();
    has!(bot(1).ended(&id), {"result": 1, "replica": "r0"});

    site.cli(&["keys", "revoke", "bot"]).unwrap();
    (0..3).for_each(|n| eventually("the key ends", || bot(n).get("/tools").status == 401));
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_new_replica_has_the_last_good_revision_while_the_mount_is_broken() {
    let server = Postgres::start();
    let site = server.site();
    let first = site.python("v", "", "import helper; return helper.V").file("v/helper.py", "V = 1").replica("first");
    let good = first.skill("v")["revision"].take();
    site.code("v", "return (");
    let second = site.replica("second");
    has!(second.skill("v"), {"status": "stale", "history": [{"revision": good}]});
    fs::rename(site.path("skills"), site.path("away")).unwrap();
    assert_eq!([second.run("v").data(), site.replica("third").run("v").data()], [1, 1]);
    eventually("each replica's revision is shown", || {
        let replicas = first.skill("v")["replicas"].take();
        let shows = |name| items(&replicas).iter().any(|it| includes(it, &json!({"replica": name, "revision": good})));
        shows("first") && shows("second")
    });
}
