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
    has!(gateway.audit("skill=transfer")[0], {"reason": "step 1", "arguments": shown});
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
    let card = json!({"type": "object", "properties": {"number": {"x-sensitive": true}, "owner": {}}});
    let account = json!({"type": "object", "properties": {"number": {}}});
    let schema = json!({"type": "object", "properties": {"card": card, "account": account, "amount": {}}});
    site.echo("charge", &format!("parameters: {schema}"));
    site.manifest("inner", "pipeline: [{skill_id: charge, input_template: {card: {number: '{{ params.n }}'}}}]");
    let plain = json!({
        "card": {"number": "zq4711", "owner": "Ada"}, "card-code": "zq4712", "account": {"number": "A-1"},
        "amount": 30, "payments": [{"code": "zq4713", "amount": 31}], "to": "{shipping}",
        "orders": [{"payment": {"code": "zq4714", "amount": 32}}],
    });
    let number =
        |template: &str| json!({"input_template": {"card": {"number": template}, "amount": "{{ params.amount }}"}});
    let each = |list: &str, field: &str| json!({"for_each": list, "input_template": {"card": {"number": format!("{{{{ item.{field} }}}}")}}});
    let cases = [
        (number("{{ params['card-code'] }}"), "/card-code"),
        (number("{{ params[\"card-code\"] | trim }}"), "/card-code"),
        (number("no. {{ params['card']['number'] }}"), "/card/number"),
        (number("{% if true %}{{ params.card.number }}{% endif %}"), "/card/number"),
        (number("{{ params.payments[0].code }}"), "/payments/0/code"),
        (number("{{ params.payments.0.code }}"), "/payments/0/code"),
        (number("{{ params.payments[params.amount].code }}"), "/payments/0/code"),
        (number("{{ (params.payments | first).code }}"), "/payments/0/code"),
        (number("{{ params.payments | map(attribute='code') | first }}"), "/payments/0/code"),
        (number("{{ params.card.number if params.amount > 10 else '' }}"), "/card/number"),
        (each("{{ params.payments | selectattr('amount', 'le', params.amount) | list }}", "code"), "/payments/0/code"),
        (each("{{ params.orders | map(attribute='payment') | list }}", "code"), "/orders/0/payment/code"),
        (each("{{ [params.card] }}", "number"), "/card/number"),
        (each("{{ params.payments }}", "code"), "/payments/0/code"),
        (json!({}), "/card/number"),
        (json!({"input_template": {"card": "{{ params.card }}", "account": "{{ params.account }}"}}), "/card/number"),
        (json!({"input_template": {"card": "{{ params.card if params.amount else none }}"}}), "/card/number"),
        (
            json!({"input_template": {"card": "{{ {'owner': params.to, 'number': params['card-code']} }}"}}),
            "/card-code",
        ),
        (json!({"input_template": {"card": "{{ dict(number=params['card-code'], owner=params.to) }}"}}), "/card-code"),
        (
            json!({
                "for_each": [{"number": "{{ params['card-code'] }}", "owner": "{{ params.to }}"}],
                "input_template": {"card": "{{ item }}"},
            }),
            "/card-code",
        ),
        (json!({"skill_id": "inner", "input_template": {"n": "{{ params.card.number }}"}}), "/card/number"),
    ];
    for (number, (step, _)) in cases.iter().enumerate() {
        let mut step = step.clone();
        step.as_object_mut().unwrap().entry("skill_id").or_insert("charge".into());
        site.manifest(&format!("p{number}"), &format!("confirmation_required: true\npipeline: [{step}]"));
    }
    let mut unknowable = number("{{ params[params.to] }}");
    unknowable["skill_id"] = "charge".into();
    let gateway = site.manifest("blind", &format!("confirmation_required: true\npipeline: [{unknowable}]")).start();
    for (number, (step, masked)) in cases.iter().enumerate() {
        let mut shown = plain.clone();
        *shown.pointer_mut(masked).unwrap() = "***".into();
        let asked = gateway.call(&format!("p{number}"), plain.clone());
        assert_eq!(gateway.get(&approval_of(&asked))["arguments"], shown, "{step}");
    }
    says!(gateway.get("/skills/blind").text, "the approver would see none of them");
}

#[test]
fn a_parent_keeps_the_arguments_that_only_resemble_a_value_that_it_passed_on() {
    let site = Site::new();
    let body = "
        for _ in range(2): context.call('transfer', {'amount': params['amount'], 'pin': params['code']})";
    let gateway = site.python("transfer", TRANSFER, "pass").python("pay", "confirmation_required: true", body).start();
    let sent = json!({"to": "acct-12345678", "amount": 12345678, "code": "12345678"});
    let approval = approval_of(&gateway.call("pay", sent.clone()));
    decide(&gateway, &approval, "approve").ok();
    gateway.call("pay", sent).data();
    let shown = json!({"arguments": {"to": "acct-12345678", "amount": 12345678, "code": "***"}});
    has!(gateway.get(&approval).ok(), shown);
    has!(gateway.audit("skill=pay"), [shown, shown]);
}

#[test]
fn a_refused_repeat_does_not_keep_a_value_that_the_first_call_passed_on() {
    let site = Site::new();
    let gateway = site.echo("card", CARD).python("pay", "", "context.call('card', {'pin': params['code']})").start();
    gateway.tool("pay", json!({"code": "zq4711"}));
    has!(gateway.tool("pay", json!({"code": "zq4711"})), {"error": {"code": "repeated_call"}});
    assert!(!kept(&gateway).contains("zq4711"), "{}", kept(&gateway));
}

#[test]
fn a_call_does_not_change_the_questions_of_other_users_or_conversations() {
    let gateway = Site::new().echo("card", CARD).start();
    let asking = |user, chat| gateway.with("x-on-behalf-of", user).with("x-conversation-id", chat);
    for client in [asking("bob", "one"), asking("ada", "two")] {
        client.call("skillgate_search", json!({"query": "refund my order"})).data();
    }
    asking("ada", "one").call("card", json!({"pin": "refund"})).data();
    asking("bob", "one").call("skillgate_search", json!({"query": "refund my order"})).data();
    gateway.get("/conversations/one").ok();
    assert_eq!(gateway.site.sql("SELECT query FROM questions"), ["refund my order"; 3]);
    assert!(!gateway.audit("skill=skillgate_search").to_string().contains("***"));
}

#[test]
fn only_the_sensitive_field_is_masked_in_text_that_looks_like_json() {
    let site = Site::new();
    let keys = "parameters: [{name: options, type: object}, {name: pin, sensitive: true}]\nconfirmation_required: true";
    let card = json!({"type": "object", "properties": {"pin": {"x-sensitive": true}}});
    site.echo("pay", keys).echo("charge", &format!("parameters: {}", json!({"properties": {"card": card}})));
    let step = json!({"skill_id": "charge", "input_template": {"card": "{{ params.card | default({}) }}"}});
    let gateway = site.manifest("steps", &format!("pipeline: [{step}]")).start();
    let asked =
        gateway.call("pay", json!({"options": {"a": r#"to Eve {"pin""#, "b": r#"{"pin": 4711, "to": "Eve"}"#}}));
    let shown = json!({"a": r#"to Eve {"pin""#, "b": r#"{"pin": ***, "to": "Eve"}"#});
    assert_eq!(gateway.get(&approval_of(&asked))["arguments"]["options"], shown);
    gateway.call("steps", json!({"card": r#"{"no": "1", "pin": "zq4711"}"#})).data();
    assert!(!kept(&gateway).contains("zq4711"), "{}", kept(&gateway));
}

#[test]
fn items_and_inner_steps_lose_only_the_field_that_feeds_a_sensitive_argument() {
    let site = Site::new();
    site.python("transfer", TRANSFER, "pass");
    site.python("lookup", "readonly: true", "return {'to': 'acct-1', 'amount': 30, 'pin': 'zq' + '4711'}");
    site.manifest("inner", "pipeline: [{skill_id: lookup}]");
    let each = "
        pipeline:
          - {skill_id: lookup, for_each: [1, 2], output_alias: found}
          - {skill_id: transfer, for_each: '{{ found.data }}', input_template: {to: '{{ item.to }}', pin: '{{ item.pin }}'}}";
    let outer = "
        pipeline:
          - {skill_id: inner, output_alias: found}
          - {skill_id: transfer, when: 'false', input_template: {pin: '{{ found.data.pin }}'}}";
    let gateway = site.manifest("each", each).manifest("outer", outer).start();
    ["each", "outer"].iter().for_each(|skill| _ = gateway.run(skill).data());
    let shown = json!({"result": {"to": "acct-1", "amount": 30, "pin": "***"}});
    has!(gateway.audit("skill=lookup"), [shown, shown, shown]);
    assert!(!kept(&gateway).contains("zq4711"), "{}", kept(&gateway));
}

#[test]
fn sensitive_values_that_have_no_name_of_their_own_are_masked() {
    let site = Site::new();
    site.echo("list", "parameters: {type: object, properties: {pins: {type: array, items: {x-sensitive: true}}}}");
    site.echo("map", "parameters: {type: object, additionalProperties: {x-sensitive: true}}");
    let gateway =
        site.manifest("piped", "pipeline: [{skill_id: list, input_template: {pins: '{{ params.pins }}'}}]").start();
    for skill in ["list", "map", "piped"] {
        says!(gateway.call(skill, json!({"pins": ["pin-zq47"]})).data(), "pin-zq47");
    }
    gateway.call("lists", json!({"pins": ["pin-zq47"]})).fails(404, "unknown_skill");
    let records = gateway.audit("");
    assert!(items(&records).len() == 5 && !records.to_string().contains("zq47"), "{records}");
}
