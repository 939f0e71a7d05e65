//! Who decided an approval or resolved a call, what the second person is told, and going on from "Try it".

use crate::support::*;

const TYPED: &str = "Mine <b>\"& more";

fn refunds() -> Gateway {
    let keys = "
        readonly: false
        confirmation_required: true
        parameters: [{name: order, type: integer}, {name: pin, sensitive: true}]";
    Site::new().python("refund", keys, "effect(params['order'])").python("ship", "", "os._exit(1)").closed().start()
}

fn approval_of(refusal: &Reply) -> &str {
    text(&refusal["error"]["details"]["approval_id"])
}

#[test]
fn an_auditor_sees_who_denied_a_call_and_the_note() {
    let gateway = refunds();
    let asked = gateway.key("k").call("refund", json!({"order": 81}));
    let auditor = gateway.caller("ada", "--role auditor");
    has!(auditor.record(&asked), {"requested_approval": {"id": approval_of(&asked), "status": "pending"}});
    let approver = gateway.caller("bob", "--role approver");
    approver.post(&format!("/approvals/{}/deny", approval_of(&asked)), json!({"note": TYPED})).ok();
    let repeated = gateway.key("k").call("refund", json!({"order": 81}));

    for call in [&asked, &repeated] {
        says!(auditor.get(&format!("/ui/invocations/{}", call.id())).words(), "enied by bob", TYPED);
    }
    says!(auditor.get("/ui/audit").words(), "then denied by bob");
    has!(auditor.record(&asked), {"requested_approval": {"status": "denied", "decided_by": "bob", "note": TYPED}});
    says!(auditor.get("/audit?status=confirmation_required&format=csv").text, "bob");
    says!(approver.get("/ui/approvals/history?status=denied").words(), "bob", TYPED);
}

#[test]
fn whoever_decides_second_is_told_who_was_first_and_what_stands() {
    let gateway = refunds();
    let [first, second] = ["ann", "bob"].map(|name| gateway.person(name, "--role approver"));
    let asked = gateway.key("k").call("refund", json!({"order": 81}));
    let page = format!("/ui/approvals/{}", approval_of(&asked));
    for _ in 0..2 {
        assert_eq!(first.submit(&page, &[("choice", "approve"), ("note", "Seen the photo")]).status, 200);
    }
    for choice in ["deny", "approve"] {
        let late = second.submit(&page, &[("choice", choice), ("note", TYPED)]);
        assert_eq!(late.status, 400);
        says!(late.words(), "already approved by `ann`", "Seen the photo", "stands", "not saved", TYPED);
    }
    let late = second.post(&format!("/approvals/{}/deny", approval_of(&asked)), Value::Null);
    has!(late["error"], {"details": {"status": "approved", "decided_by": "ann", "note": "Seen the photo"}});
}

#[test]
fn whoever_resolves_second_is_told_who_was_first_and_what_stands() {
    let gateway = refunds();
    let (doubt, second) = (gateway.run("ship"), gateway.person("bob", "--role admin"));
    let action = format!("/ui/invocations/{}/resolve", doubt.id());
    for _ in 0..2 {
        let fields = [("outcome", "applied"), ("note", "It left"), ("data", r#"{"parcel": 7}"#)];
        assert_eq!(gateway.admin().submit(&action, &fields).status, 200);
    }
    for outcome in ["not_applied", "applied"] {
        let late = second.submit(&action, &[("outcome", outcome), ("note", TYPED)]);
        assert_eq!(late.status, 400);
        says!(late.words(), "already resolved as `applied` by `admin`", "It left", "stands", "not saved", TYPED);
    }
    has!(gateway.record(&doubt), {"result": {"parcel": 7}, "resolution": {"resolved_by": "admin", "note": "It left"}});
}

#[test]
fn a_tried_write_links_to_its_approval_and_then_runs_once_from_either_page() {
    let gateway = refunds();
    let (site, agent) = (&gateway.site, gateway.person("ann", "--role agent"));
    let send = |fields: &[(&str, &str)]| agent.submit("/ui/skills/refund", &[&[("key", "form")], fields].concat());
    let approve = |page: &str| assert_eq!(gateway.admin().submit(page, &[("choice", "approve")]).status, 200);

    let approval = send(&[("arg.order", "81")]).link("its approval");
    let run = format!("{approval}/run");
    says!(agent.submit(&run, &[]).words(), "is pending, so the call has not run");
    assert_eq!(send(&[("arg.order", "81")]).link("its approval"), approval);
    approve(&approval);
    says!(gateway.admin().submit(&run, &[]).words(), "only be repeated from where it was made");
    assert!(site.effects().is_empty());
    says!(agent.get(&approval).words(), "Run it now");
    for _ in 0..2 {
        says!(agent.submit(&run, &[]).words(), "refund success");
    }
    says!(send(&[("arg.order", "81")]).words(), "did not run again");
    assert_eq!(site.effects(), ["81"]);

    // The approval has only a mask in place of the pin, so the form alone can go on.
    let waiting = send(&[("arg.order", "82"), ("arg.pin", "S3CRT")]);
    let approval = waiting.link("its approval");
    approve(&approval);
    assert_eq!(agent.submit(&format!("{approval}/run"), &[]).status, 400);
    let kept = waiting.field("kept.arg.pin");
    says!(send(&[("arg.order", "82"), ("kept.arg.pin", &kept)]).words(), "Answer success");
    assert_eq!(site.effects(), ["81", "82"]);

    let approval = send(&[("arg.order", "83")]).link("its approval");
    gateway.admin().submit(&approval, &[("choice", "deny"), ("note", TYPED)]);
    says!(send(&[("arg.order", "83")]).words(), "denied by admin", TYPED);

    let approval = send(&[("arg.order", "84")]).link("its approval");
    approve(&approval);
    site.code("refund", "effect('edited')");
    gateway.reload();
    says!(agent.submit(&format!("{approval}/run"), &[]).words(), "has changed since", "Ask again");
}
