//! Approvals that depend on a call's arguments.

use super::*;

const ABOVE_200: &str = "confirmation_required: params.amount > 200";

#[test]
fn a_condition_asks_only_for_the_calls_that_meet_it_and_sees_normalized_arguments() {
    let gateway = refunds(ABOVE_200).start();
    has!(gateway.skill("refund"), {"confirmation_required": false, "confirmation_when": "params.amount > 200"});
    [json!(200), json!("199.99")].into_iter().for_each(|amount| _ = refund(&gateway, amount).data());
    refund(&gateway, 200.01).fails(428, "confirmation_required");
    has!(approve(&gateway, &refund(&gateway, "201")), {"arguments": {"amount": 201}});
    has!(gateway.record(&refund(&gateway.key("k"), 201)), {"status": "success", "approval": {"decided_by": "local"}});
    has!(refund(&gateway.key("k"), 201), {"data": "paid", "meta": {"replayed": true}});
    refund(&gateway, 201).fails(428, "confirmation_required");
    assert_eq!(gateway.site.effects(), ["200", "199.99", "201"]);
}

#[test]
fn a_condition_that_cannot_be_evaluated_asks() {
    let site = Site::new();
    let keys = "confirmation_required: '{{ params.amount > settings.limit }}'\nparameters: {properties: {amount: {}}}";
    site.python("pay", keys, "effect()").closed();
    let gateway = site.set(json!({"settings": [{"projects": "default", "values": {"limit": 200}}]})).start();
    for arguments in [json!({}), json!({"amount": null}), json!({"amount": "all of it"}), json!({"amount": [500]})] {
        gateway.call("pay", arguments).fails(428, "confirmation_required");
    }
    let without_limit = gateway.caller("other", "--role agent --project other");
    without_limit.call("pay", json!({"amount": 1})).fails(428, "confirmation_required");
    assert!(site.effects().is_empty());
    gateway.call("pay", json!({"amount": 1})).data();
}

#[test]
fn a_mistake_in_a_condition_keeps_its_skill_from_loading() {
    let site = Site::new();
    let mistakes = [
        ("params.amuont > 200", "did you mean `amount`?"),
        ("params['amuont'] | default(0) > 200", "`params.amuont`, which is not a parameter"),
        ("amount > 200", "an argument is `params.amount`"),
        ("params.amount >", "syntax error"),
        ("1 > 2", "reads neither"),
    ];
    for (number, (condition, _)) in mistakes.iter().enumerate() {
        site.python(&format!("s{number}"), &format!("{PARAMETERS}\nconfirmation_required: {condition}"), "effect()");
    }
    site.python("indented", &format!("{PARAMETERS}\nmetadata:\n  {ABOVE_200}"), "effect()");
    let gateway = site.start();
    for (number, (_, advice)) in mistakes.iter().enumerate() {
        let skill = gateway.skill(&format!("s{number}"));
        has!(skill, {"status": "unavailable", "diagnostics": [{"rule": "invalid-condition", "line": 2}]});
        says!(skill["diagnostics"], *advice);
    }
    says!(gateway.skill("indented")["diagnostics"], "misplaced-guard");
}

#[test]
fn it_holds_in_a_turn_over_mcp_and_for_an_imported_operation() {
    let (site, service) = (refunds(ABOVE_200), Server::start(|_, _| respond(200, &[], "ok")));
    let document = "openapi: 3.0.3\npaths: {/pay: {get: {operationId: pay, parameters: [{name: amount, in: query, schema: {type: number}}]}}}";
    let manifest = format!("from: {{openapi: api.yaml, url: '{}'}}\nexpose:\n  pay:\n    {ABOVE_200}", service.url);
    let gateway = site.file("api/api.yaml", document).file("api/skill.yaml", &manifest).start();
    let turn = gateway.key("t").turn(&[("refund", json!({"amount": 5})), ("refund", json!({"amount": "201"}))]).ok();
    assert_eq!(items(&turn["pending_approvals"]).len(), 1);
    says!(gateway.tool("refund", json!({"amount": 300})), "confirmation_required");
    gateway.call("api:pay", json!({"amount": 201})).fails(428, "confirmation_required");
    gateway.call("api:pay", json!({"amount": 200})).data();
    assert_eq!((site.effects(), service.requests().len()), (vec!["5".into()], 1));
}

#[test]
fn a_nested_call_that_needs_an_approval_is_refused() {
    let site = refunds(ABOVE_200);
    let policy = json!({"name": "vip", "skills": "refund", "when": "params.amount == 7", "then": "require_approval"});
    let gateway = with_nested_calls(&site).set(json!({"policies": [policy]})).start();
    for amount in [201, 7] {
        has!(call_nested(&gateway, "refund", json!({"amount": amount})), {"error": {"code": "forbidden"}});
    }
    has!(call_nested(&gateway, "refund", json!({"amount": 200})), {"data": "paid"});
    assert_eq!((site.effects(), gateway.get("/approvals").ok()["items"].take()), (vec!["200".into()], json!([])));
}

#[test]
fn a_pipeline_whose_step_may_need_an_approval_asks_once_before_it_starts() {
    let policy =
        json!({"name": "large", "skills": "refund", "when": "params.amount > 200", "then": "require_approval"});
    for (keys, policies, names) in [(ABOVE_200, json!([]), json!(null)), ("", json!([policy]), json!(["large"]))] {
        let site = refunds(keys);
        site.python("price", "readonly: false\nidempotency: optional", "effect('priced'); return 300");
        let steps = "[{skill_id: price, output_alias: price}, {skill_id: refund, for_each: [1, 2], \
                     input_template: {amount: '{{ price.data * item }}'}}]";
        site.manifest("inner", &format!("pipeline: {steps}")).manifest("outer", "pipeline: [{skill_id: inner}]");
        let gateway = site.set(json!({"policies": policies})).start();
        let asked = gateway.key("k").run("outer");
        assert!(site.effects().is_empty());
        has!(approve(&gateway, &asked), {"skill": "outer", "policies": names});
        gateway.key("k").run("outer").data();
        assert_eq!(site.effects(), ["priced", "300", "600"]);
        assert_eq!(items(&gateway.get("/approvals").ok()["items"]).len(), 1);
    }
}

#[test]
fn a_pipeline_does_not_ask_for_a_step_whose_condition_is_known_to_be_false() {
    let site = refunds("");
    let policy = json!({"name": "new", "skills": "refund", "when": "context.on_behalf_of == 'trainee'", "then": "require_approval"});
    site.manifest("flow", "idempotency: optional\npipeline: [{skill_id: refund, input_template: {amount: 1}}]");
    let gateway = site.set(json!({"policies": [policy]})).start();
    for_user(&gateway, "trainee").run("flow").fails(428, "confirmation_required");
    for_user(&gateway, "ann").run("flow").data();
    assert_eq!(site.effects(), ["1"]);
}

#[test]
fn a_cached_read_still_needs_its_approval() {
    let site = Site::new();
    let gateway = site.echo("look", &format!("cache: 1h\n{PARAMETERS}\n{ABOVE_200}")).start();
    let look = || gateway.call("look", json!({"amount": 500}));
    approve(&gateway, &look());
    look().data();
    approve(&gateway, &look());
    has!(look(), {"meta": {"cached": true}});
}

#[test]
fn a_made_up_credential_cannot_hide_an_argument_from_the_approver() {
    let site = refunds(ABOVE_200);
    let gateway = site.set(json!({"secrets": [{"name": "TOKEN", "header": "X-User-Token", "skills": "crm"}]})).start();
    let call =
        |token| gateway.with("x-user-token", token).call("refund", json!({"amount": 900, "user": "mallory-smith"}));
    says!(call("mallory-smith").fails(422, "invalid_arguments"), "credential");
    assert_eq!(gateway.get("/approvals").ok()["items"], json!([]));
    has!(approve(&gateway, &call("a-real-token")), {"arguments": {"user": "mallory-smith"}});
}

#[test]
fn a_policy_opens_no_approval_whose_arguments_would_all_be_masked() {
    let site = Site::new();
    site.python("unlock", "parameters: {properties: {pin: {type: string, x-sensitive: true}}}", "effect()");
    site.manifest("flow", "pipeline: [{skill_id: unlock, input_template: {pin: '{{ params | tojson }}'}}]");
    let gateway =
        site.set(json!({"policies": [{"name": "ask", "skills": "unlock", "then": "require_approval"}]})).start();
    says!(gateway.call("flow", json!({"to": "ann"})).fails(503, "skill_unavailable"), "would see none");
    assert!(site.effects().is_empty());
}
