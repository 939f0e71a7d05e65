//! Policies hold on every way in.

use super::*;
use crate::support::mcp_client::McpClient;

fn own_orders(skills: &str) -> Value {
    json!({"policies": [{"name": "own-orders", "skills": skills, "when": "params.user != context.on_behalf_of", "then": "deny"}]})
}

fn orders(keys: &str) -> Site {
    let site = Site::new();
    site.python("orders", &format!("readonly: true\n{PARAMETERS}\n{keys}"), "effect(params['user']); return [81]");
    site
}

#[test]
fn a_rule_that_names_a_collection_covers_its_members() {
    let site = Site::new();
    crate::support::mcp_server::local(&site, "modern", "", "").echo("up_alone", "").set(json!({
        "policies": [{"name": "none", "skills": ["up"], "when": "context.on_behalf_of == 'ann'", "then": "deny"}],
        "budgets": [{"name": "once", "skills": ["up"], "max": 1, "every": "1h"}],
    }));
    let gateway = site.start();
    gateway.until("up:echo", "ready");
    for_user(&gateway, "ann").run("up:echo").fails(403, "policy_denied");
    gateway.run("up:echo").data();
    gateway.call("up:echo", json!({"again": true})).fails(429, "budget_exceeded");
    for_user(&gateway, "ann").run("up_alone").data();
    assert!(!gateway.log().contains("matches no skill"));
}

#[test]
fn a_denial_names_its_policy_on_every_way_in() {
    let site = orders("");
    site.manifest("flow", "parameters: [{name: user}]\npipeline: [{skill_id: orders}]");
    let gateway = with_nested_calls(&site).set(own_orders("ord*")).start();
    let (ann, bobs) = (for_user(&gateway, "ann"), json!({"user": "bob"}));

    let refused = ann.call("orders", bobs.clone());
    says!(refused.fails(403, "policy_denied"), "`own-orders`", "has not run");
    has!(refused["error"], {"retryable": false, "details": {"policy": "own-orders"}});
    has!(gateway.record(&refused), {"status": "policy_denied", "executed": false, "policies": ["own-orders"]});
    gateway.call("orders", bobs.clone()).fails(403, "policy_denied");
    ann.call("flow", bobs.clone()).fails(403, "policy_denied");
    ann.call("skillgate_call", json!({"skill": "orders", "arguments": bobs})).fails(403, "policy_denied");
    says!(ann.turn(&[("orders", bobs.clone())]).ok(), "policy_denied");
    says!(ann.tool("orders", bobs.clone()), "policy_denied");
    has!(call_nested(&ann, "orders", bobs), {"error": {"code": "policy_denied"}});
    let form = gateway.get("/ui/skills/orders").text;
    let token = form.split("name=\"token\" value=\"").nth(1).unwrap().split('"').next().unwrap();
    let page = gateway.post_raw("/ui/skills/orders", format!("token={token}&key=k&arg.user=bob"));
    says!(page.text, "own-orders");
    assert!(site.effects().is_empty());

    let own = ann.call("orders", json!({"user": "ann"}));
    has!(gateway.record(&own), {"status": "success", "policies": []});
    assert_eq!(items(&gateway.audit("policy=own-orders")).len(), 8);
    assert_eq!(gateway.audit("policy=own"), json!([]));
    says!(gateway.get("/metrics").text, "skillgate_policy_matches_total{policy=\"own-orders\"} 8\n");
}

#[test]
fn a_policy_that_cannot_be_evaluated_applies_and_says_why_without_its_source() {
    let site = orders("");
    let when = "params.amount > 200 and context.on_behalf_of != 'the-boss'";
    let policy = json!({"name": "large", "skills": "orders", "when": when, "then": "deny", "message": "Ask for less."});
    let gateway = site.set(json!({"policies": [policy]})).start();
    let message = gateway.call("orders", json!({"user": "ann"})).fails(403, "policy_denied");
    says!(message, "`params.amount` is missing", "Ask for less.");
    assert!(!message.contains("the-boss") && site.effects().is_empty());
}

#[test]
fn a_denial_wins_over_an_approval_and_projects_and_callers_narrow_a_policy() {
    let site = refunds("");
    site.closed().set(json!({"policies": [
        {"name": "ask", "skills": "*", "projects": "support", "then": "require_approval"},
        {"name": "no-interns", "skills": "refund", "callers": "intern-*", "then": "deny"},
    ]}));
    let gateway = site.start();
    let [intern, bot] = ["intern-1", "bot"].map(|name| gateway.caller(name, "--role agent --project support"));
    has!(refund(&intern, 1)["error"]["details"], {"policy": "no-interns", "policies": ["ask", "no-interns"]});
    assert_eq!(gateway.get("/approvals").ok()["items"], json!([]));
    has!(approve(&gateway, &refund(&bot, 2)), {"policies": ["ask"]});
    has!(gateway.record(&refund(&bot, 2)), {"status": "success", "policies": ["ask"]});
    refund(&gateway, 3).data();
    bot.call("skillgate_describe", json!({"skill": "refund"})).data();
    assert_eq!(site.effects(), ["2", "3"]);
}

#[test]
fn a_new_policy_holds_for_a_stored_result_but_hides_no_doubt() {
    let site = refunds("");
    site.echo("orders", PARAMETERS);
    let gateway = site.start();
    let calls = |client: &Client| {
        [("orders", "bob"), ("refund", "bob"), ("refund", "lost"), ("refund", "ann")].map(|(skill, user)| {
            for_user(client, "ann").key(&format!("{skill}-{user}")).call(skill, json!({"user": user, "amount": 1}))
        })
    };
    let first = calls(&gateway);
    site.set(own_orders("*"));
    let gateway = gateway.restart();
    let [read, write, doubt, own] = calls(&gateway);
    read.fails(403, "policy_denied");
    says!(write.fails(403, "policy_denied"), "has already run");
    has!(doubt, {"error": {"details": {"may_have_run": true}}, "meta": {"replayed": true}});
    has!(own, {"data": "paid", "meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 3);
    let again = gateway.post(&format!("/invocations/{}/replay", first[0].id()), Value::Null).ok();
    has!(again, {"live": {"error": {"code": "policy_denied"}}});
}

#[test]
fn running_a_record_again_is_for_its_end_user_unless_the_request_names_another() {
    let gateway = orders("").set(own_orders("orders")).start();
    let path = format!("/invocations/{}/replay", for_user(&gateway, "ann").call("orders", json!({"user": "ann"})).id());
    has!(gateway.post(&path, Value::Null).ok(), {"same": true});
    has!(for_user(&gateway, "bob").post(&path, Value::Null).ok(), {"live": {"error": {"code": "policy_denied"}}});
}

#[test]
fn a_cache_hit_does_not_get_past_a_policy_of_its_own_or_of_a_step() {
    let site = orders("cache: 1h");
    site.manifest("flow", "cache: 1h\nparameters: [{name: user}]\npipeline: [{skill_id: orders}]");
    let policy = json!({"name": "c", "skills": "orders", "when": "context.conversation_id != 'open'", "then": "deny"});
    let gateway = site.set(json!({"policies": [policy]})).start();
    for skill in ["orders", "flow"] {
        let call = |conversation| gateway.with("x-conversation-id", conversation).call(skill, json!({"user": skill}));
        call("open").data();
        has!(call("open"), {"meta": {"cached": true}});
        call("closed").fails(403, "policy_denied");
    }
}

#[test]
fn a_packages_policy_holds_for_its_scripts_its_files_and_its_mcp_resources() {
    let site = Site::new();
    site.file("forms/SKILL.md", "---\ndescription: Fills forms.\n---\nBody.").file("forms/notes.txt", "private");
    site.file("forms/fill.py", "print('filled')").set(json!({"sandbox": {"unconfined_scripts": true}}));
    let policy = json!({"name": "staff", "skills": "forms", "when": "context.on_behalf_of != 'ann'", "then": "deny"});
    let gateway = site.set(json!({"policies": [policy]})).start();
    for (user, status, resources) in [("ann", 200, 3), ("bob", 403, 0)] {
        let client = for_user(&gateway, user);
        let replies = [
            client.run("forms"),
            client.call("skillgate_read_file", json!({"skill": "forms", "path": "notes.txt"})),
            client.call("skillgate_run_script", json!({"skill": "forms", "script": "fill.py"})),
        ];
        assert_eq!(replies.map(|reply| reply.status), [status; 3]);
        let listed = McpClient::modern(&client, json!({})).result("resources/list", json!({}));
        assert_eq!(items(&listed["resources"]).len(), resources);
    }
}

#[test]
fn an_outer_package_is_no_way_around_the_guards_of_a_skill_inside_it() {
    let site = Site::new();
    site.file("kit/SKILL.md", "---\ndescription: Holds others.\n---\nBody.").closed();
    for (name, keys) in [("open", ""), ("hidden", ""), ("asks", "confirmation_required: true\n"), ("denied", "")] {
        site.file(&format!("kit/{name}/SKILL.md"), &format!("---\ndescription: Is inside.\n{keys}---\nBody."));
        site.file(&format!("kit/{name}/go.py"), "print('ran')");
    }
    let policies = json!([{"name": "never", "skills": "denied", "then": "deny"}]);
    let gateway = site.set(json!({"policies": policies, "sandbox": {"unconfined_scripts": true}})).start();
    let agent = gateway.caller("agent", "--role agent --allow kit --allow open --allow asks --allow denied");
    for (name, status) in [("open", 200), ("hidden", 403), ("asks", 403), ("denied", 403)] {
        let path = format!("./{name}/go.py");
        assert_eq!(agent.call("skillgate_read_file", json!({"skill": "kit", "path": path})).status, status, "{name}");
        assert_eq!(
            agent.call("skillgate_run_script", json!({"skill": "kit", "script": path})).status,
            status,
            "{name}"
        );
    }
}

#[test]
fn the_gate_does_not_hold_a_revision_for_cases_that_a_policy_refuses() {
    let site = orders("");
    site.file("orders/evals.yaml", "cases: [{arguments: {user: ann}, expect_data: [81]}]");
    let gateway = site.set(own_orders("orders")).start();
    site.code("orders", "return [81, 82]");
    gateway.reload();
    assert_eq!(for_user(&gateway, "ann").call("orders", json!({"user": "ann"})).data(), json!([81, 82]));
}

#[test]
fn an_argument_that_is_null_does_not_pass_for_the_end_user_of_a_request_that_has_none() {
    let site = Site::new();
    site.python(
        "orders",
        "readonly: true\nparameters: {properties: {user: {type: [string, 'null'], default: null}}}",
        "effect()",
    );
    let gateway = site.set(own_orders("orders")).start();
    for arguments in [json!({}), json!({"user": null})] {
        gateway.call("orders", arguments).fails(403, "policy_denied");
    }
    assert!(site.effects().is_empty());
}

#[test]
fn a_pipeline_does_not_start_if_a_step_that_it_needs_is_certain_to_be_denied() {
    let site = refunds("");
    let flow = |more| format!("idempotency: optional\npipeline: [{{skill_id: refund}}, {{skill_id: closed{more}}}]");
    site.echo("closed", "").manifest("always", &flow("")).manifest("perhaps", &flow(", when: false"));
    let gateway = site.set(json!({"policies": [{"name": "off", "skills": "closed", "then": "deny"}]})).start();
    says!(gateway.run("always").fails(403, "policy_denied"), "a step of `always`, so nothing has run");
    dry_run(&gateway, "always", json!({})).fails(403, "policy_denied");
    assert!(site.effects().is_empty());
    gateway.run("perhaps").data();
}
