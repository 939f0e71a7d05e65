//! Sensitive arguments are masked by position, and their values are not kept by whatever passed them on.

use crate::{approvals::decide, secrets::kept, support::*};

const TRANSFER: &str = "parameters: [{name: to}, {name: amount, type: integer}, {name: pin, sensitive: true}]";
const CARD: &str = "parameters: [{name: pin, type: string, maxLength: 8, sensitive: true}]";

fn approval_of(refusal: &Reply) -> String {
    format!("/approvals/{}", text(&refusal["error"]["details"]["approval_id"]))
}

#[test]
fn an_approver_and_the_log_see_the_other_arguments_as_they_run() {
    let site = Site::new();
    site.env("A", "acct").set(json!({"secrets": {"name": "PREFIX", "env": "A", "skills": "*"}}));
    site.python("transfer", &format!("{TRANSFER}\nconfirmation_required: true"), "return params['to']");
    site.python("with_secret", &format!("{TRANSFER}\nconfirmation_required: true\nsecrets: [PREFIX]"), "pass");
    let gateway = site.manifest("steps", &format!("{TRANSFER}\npipeline: [{{skill_id: transfer}}]")).start();
    let sent = json!({"to": "acct-12345678", "amount": 12345678, "pin": "12345678"});
    let shown = json!({"to": "acct-12345678", "amount": 12345678, "pin": "***"});
    for skill in ["with_secret", "transfer", "steps"] {
        let asked = gateway.call(skill, sent.clone());
        let approval = approval_of(&asked);
        assert_eq!(gateway.get(&approval)["arguments"], shown);
        decide(&gateway, &approval, "approve").ok();
    }
    for skill in ["transfer", "steps"] {
        has!(gateway.record(&gateway.call(skill, sent.clone())), {"arguments": shown, "result": "acct-12345678"});
    }
    has!(gateway.audit("skill=transfer")[0], {"reason": "step 1", "arguments": {"to": "acct-12345678", "pin": "***"}});
}

#[test]
fn a_parent_does_not_keep_a_value_that_it_passed_on() {
    let site = Site::new();
    site.python("card", CARD, "effect(params['pin']); gate()").echo("note", "");
    let body = "
        context.call('note', {'text': params['code']})
        return [context.call('card', {'pin': params['code']})['success'], params['code']]";
    site.python("pay", "", body).python("guarded", "confirmation_required: true", body);
    let gateway = site.start();
    let id = gateway.key("k").start("pay", json!({"code": "zq4711", "order": 81}));
    site.await_effects(1);
    has!(gateway.get(&format!("/invocations/{id}")), {"status": "running", "arguments": {"code": "***", "order": 81}});
    site.open_gate();
    gateway.ended(&id);

    let refused = gateway.call("pay", json!({"code": "zq4712-too-long"}));
    assert_eq!(refused.data(), json!([false, "zq4712-too-long"]));
    let asked = gateway.call("guarded", json!({"code": "zq4713"}));
    decide(&gateway, &approval_of(&asked), "approve").ok();
    gateway.call("guarded", json!({"code": "zq4713"})).data();
    assert_eq!(site.effects(), ["zq4711", "zq4713"]);
    assert!(!kept(&gateway).contains("zq471"), "{}", kept(&gateway));
}

#[test]
fn a_step_does_not_keep_a_result_that_feeds_a_sensitive_argument() {
    let site = Site::new();
    site.python("card", CARD, "effect(params['pin'])");
    site.python("vault", "readonly: true", "return {'code': 'zq' + '4711', 'owner': 'Ada', 'pad': 'x' * params['n']}");
    let steps = "
        pipeline:
          - {skill_id: vault, output_alias: found}
          - {skill_id: card, when: params.pay, input_template: {pin: '{{ found.data.code }}'}}";
    site.manifest("steps", steps);
    let body = "context.call('card', {'pin': context.call('vault', params)['data']['code']})";
    let gateway = site.python("code", "", body).start();
    for (skill, pay, n) in [("steps", true, 1), ("steps", false, 1), ("code", true, 1), ("code", true, 70_000)] {
        gateway.call(skill, json!({"pay": pay, "n": n})).data();
        let id = gateway.audit("skill=vault")[0]["id"].take();
        has!(gateway.get(&format!("/invocations/{}/result", text(&id))).data(), {"code": "***", "owner": "Ada"});
    }
    assert_eq!(site.effects(), ["zq4711"; 3]);
    assert!(!kept(&gateway).contains("zq4711"), "{}", kept(&gateway));
}

#[test]
fn a_routed_question_does_not_keep_a_value_that_a_call_shows_to_be_sensitive() {
    let gateway = Site::new().echo("card", CARD).start();
    let (chat, question) = (gateway.with("x-conversation-id", "chat"), "unlock my card, the pin is zq4711");
    for client in [&chat, &gateway] {
        client.post("/route", json!({"query": question})).ok();
        client.call("skillgate_search", json!({"query": question})).data();
    }
    chat.call("card", json!({"pin": "zq4711"})).data();
    chat.get(&format!("/tools?q={question}")).ok();
    chat.call("skillgate_search", json!({"query": question})).data();
    gateway.get("/conversations/chat").ok();
    assert_eq!(gateway.site.sql("SELECT query FROM questions"), ["unlock my card, the pin is ***"; 6]);
    assert!(!kept(&gateway).contains("zq4711"), "{}", kept(&gateway));
}

#[test]
fn a_mask_is_never_sent_to_a_skill() {
    let site = Site::new();
    site.python("card", &format!("readonly: true\n{CARD}"), "effect(params['pin'])");
    site.python("issue", &format!("{TRANSFER}\nidempotency: {{by: [to]}}"), "return {'pin': params['pin']}");
    let steps = "pipeline: [{skill_id: issue, output_alias: new}, {skill_id: card, input_template: '{{ new.data }}'}]";
    let gateway = site.manifest("steps", steps).start();
    let arguments = json!({"to": "ada", "pin": "zq4711"});
    gateway.call("steps", arguments.clone()).data();
    says!(gateway.call("steps", arguments).fails(200, "skill_error"), "`card` was not run", "replayed");
    let read = gateway.call("card", json!({"pin": "zq4711"}));
    gateway.post(&format!("/invocations/{}/replay", read.id()), Value::Null).fails(400, "invalid_request");
    assert_eq!(site.effects(), ["zq4711"; 2]);
}

#[test]
fn a_pipeline_masks_only_the_arguments_that_feed_a_sensitive_one() {
    let site = Site::new();
    let steps = r#"
        confirmation_required: true
        pipeline: [{skill_id: card, input_template: {pin: "{{ params['card-code'] }}"}}]"#;
    let gateway = site.echo("card", CARD).manifest("steps", steps).start();
    let asked = gateway.call("steps", json!({"card-code": "zq4711", "to": "{shipping}"}));
    assert_eq!(gateway.get(&approval_of(&asked))["arguments"], json!({"card-code": "***", "to": "{shipping}"}));
}
