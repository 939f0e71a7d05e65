//! Keys, roles, projects, allow lists and rate limits.

use reqwest::Method;

use crate::support::*;

/// Who may use each route besides an admin. `anyone` needs no key.
const RULES: &str = "
    GET /healthz anyone
    GET /readyz anyone
    GET /tools agent
    POST /invoke agent
    POST /route agent
    POST /mcp agent
    GET /skills agent approver auditor
    GET /skills/{name} agent approver auditor
    POST /skills/reload
    POST /skills/{name}/accept
    POST /skills/{name}/disable
    POST /skills/{name}/enable
    POST /skills/{name}/pin
    POST /skills/{name}/unpin
    GET /config
    POST /config/reload
    POST /erase
    GET /events agent approver auditor
    GET /audit agent auditor
    GET /audit/stats agent auditor
    GET /audit/totals agent auditor
    GET /feedback agent auditor
    GET /audit/cases agent auditor
    GET /conversations/{id} agent auditor
    GET /conversations/{id}/summary agent auditor
    GET /learned auditor
    DELETE /learned
    GET /metrics auditor
    GET /policies auditor
    POST /policies/try
    GET /budgets auditor
    POST /invocations/{id}/cancel agent
    POST /invocations/{id}/replay agent
    POST /invocations/{id}/feedback agent auditor
    GET /invocations/{id} agent auditor
    GET /invocations/{id}/result agent auditor
    GET /invocations/{id}/files/{name} agent auditor
    POST /invocations/{id}/resolve
    POST /files agent
    GET /files/{id} agent approver auditor
    DELETE /files/{id} agent approver auditor
    GET /approvals agent approver
    GET /approvals/{id} agent approver
    POST /approvals/{id}/approve approver
    POST /approvals/{id}/deny approver";

#[test]
fn every_route_has_a_rule_for_every_role() {
    let gateway = Site::new().closed().start();
    let rules: Vec<Vec<_>> = RULES.trim().lines().map(|line| line.split_whitespace().collect()).collect();
    for (path, operations) in gateway.get("/openapi.json")["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            assert!(
                rules.iter().any(|rule| rule[..2] == [&method.to_uppercase(), path]),
                "{method} {path} has no rule"
            );
        }
    }
    let mut callers = vec![("nobody", gateway.without("authorization")), ("nobody", gateway.bearer("wrong"))];
    callers.extend(
        ["agent", "approver", "auditor", "admin"]
            .map(|role| (role, gateway.caller(&format!("an-{role}"), &format!("--role {role}")))),
    );
    for (rule, (role, caller)) in rules.iter().flat_map(|rule| callers.iter().map(move |caller| (rule, caller))) {
        let path = rule[1].replace(['{', '}'], "");
        let reply = caller.try_send(rule[0].parse().unwrap(), &path, Vec::new()).unwrap();
        let expected = match *role {
            _ if rule.contains(role) || rule.contains(&"anyone") => None,
            "admin" => None,
            "nobody" => Some(401),
            _ => Some(403),
        };
        assert_eq!(Some(reply.status).filter(|status| matches!(status, 401 | 403)), expected, "{role} {rule:?}");
    }
}

#[test]
fn a_gateway_with_no_keys_serves_only_its_own_machine() {
    let site = Site::new();
    let gateway = site.echo("echo", "").start();
    gateway.bearer("a placeholder").with("host", "localhost").run("echo").data();
    for (header, value) in
        [("host", "site.example"), ("origin", "https://site.example"), ("x-forwarded-for", "192.0.2.1")]
    {
        gateway.with(header, value).run("echo").fails(403, "forbidden");
        gateway.with(header, value).mcp("tools/list", json!({})).fails(403, "forbidden");
    }
    says!(site.cli(&["serve", "--listen", "0.0.0.0:0"]).unwrap_err(), "refusing to listen", "SKILLGATE_ADMIN_KEY");
}

#[test]
fn keys_are_made_rotated_and_revoked_with_no_restart() {
    let site = Site::new();
    let gateway = site.python("pay", "readonly: false", "effect()").start();
    let old = site.create_key("bot", "--role agent");
    gateway.run("pay").fails(401, "unauthenticated");
    gateway.bearer(&old).key("k").run("pay").data();
    assert!(!site.cli(&["keys", "list", "--json"]).unwrap().contains(&old));
    assert!(!site.sql("SELECT hash FROM api_keys").concat().contains(&old[old.len() - 16..]));

    let new = site.cli(&["keys", "rotate", "bot"]).unwrap();
    eventually("the old key ends", || gateway.bearer(&old).get("/tools").status == 401);
    has!(gateway.bearer(new.trim()).key("k").run("pay"), {"meta": {"replayed": true}});
    site.cli(&["keys", "revoke", "bot"]).unwrap();
    eventually("the new key ends", || gateway.bearer(new.trim()).get("/tools").status == 401);
    gateway.restart().get("/tools").fails(401, "unauthenticated");
}

#[test]
fn an_allow_list_holds_everywhere_and_a_request_can_only_narrow_it() {
    let site = Site::new();
    site.echo("a", "name: shop:stock")
        .echo("b", "name: shop:price")
        .file("payroll/notes.md", "")
        .file("payroll/a.sh", "");
    let gateway = site.file("payroll/SKILL.md", "---\ndescription: Salaries\n---\n").closed().start();
    let bot = gateway.caller("bot", "--role agent --allow shop:*");
    for reply in [
        bot.get("/tools"),
        bot.get("/tools?q=salaries"),
        bot.get("/skills"),
        bot.get("/skills?view=index"),
        bot.mcp("tools/list", json!({})),
        bot.run("payrol"),
        bot.call("skillgate_search", json!({"query": "salaries"})),
        bot.with("x-allow-skills", "*").get("/tools"),
    ] {
        assert!(!reply.text.contains("payroll"), "{}", reply.text);
    }
    bot.run("payroll").fails(403, "forbidden");
    for (builtin, more) in [("call", json!({})), ("describe", json!({})), ("read_file", json!({"path": "notes.md"}))] {
        let mut arguments = more;
        arguments["skill"] = "payroll".into();
        bot.call(&format!("skillgate_{builtin}"), arguments).fails(403, "forbidden");
    }
    has!(bot.mcp("tools/call", json!({"name": "payroll"}))["result"], {"isError": true});
    let user = bot.with("x-allow-skills", "shop:price, payroll");
    has!(user.tool_names("builtins=false"), ["shop__price"]);
    user.run("shop__stock").fails(403, "forbidden");
    has!(bot.with("x-allow-skills", "").tool_names(""), []);
}

#[test]
fn records_are_read_by_their_caller_and_their_projects_auditor() {
    let gateway = Site::new().echo("echo", "").closed().start();
    let [a, b, c] = [("a", "shop"), ("b", "shop"), ("c", "bank")].map(|(name, project)| {
        let caller = gateway.caller(name, &format!("--role agent --project {project}"));
        (caller.run("echo"), caller)
    });
    let auditor = gateway.caller("auditor", "--role auditor --project shop");
    has!(each(&a.1.audit(""), "/caller"), ["a"]);
    has!(each(&auditor.audit(""), "/caller"), ["b", "a"]);
    has!(each(&gateway.audit(""), "/caller"), ["c", "b", "a"]);
    assert_eq!([a.1.audit("caller=b"), auditor.audit("project=bank")], [json!([]), json!([])]);
    a.1.get(&format!("/invocations/{}", b.0.id())).fails(404, "not_found");
    auditor.get(&format!("/invocations/{}/result", c.0.id())).fails(404, "not_found");
}

#[test]
fn rate_limits_count_per_caller_and_per_skill() {
    let limits = json!([{"per": "caller", "calls": 3, "every": "1h"}, {"per": "skill", "skills": "mail", "calls": 1, "every": "1h"}]);
    let gateway = Site::new().echo("echo", "").echo("mail", "").closed().set(json!({"rate_limits": limits})).start();
    let bot = gateway.caller("bot", "--role agent");
    assert_eq!(["mail", "echo", "echo", "echo"].map(|skill| bot.run(skill).status), [200, 200, 200, 429]);
    gateway.run("echo").data();
    let limited = gateway.run("mail");
    limited.fails(429, "rate_limited");
    assert!(limited.header("retry-after").unwrap().parse::<u32>().unwrap() > 3000);
    has!(gateway.record(&limited), {"status": "rate_limited", "executed": false});
}

#[test]
fn cors_is_off_unless_configured() {
    let site = Site::new();
    let allows = |gateway: &Gateway, origin: &str| {
        let client = gateway.with("origin", origin).with("access-control-request-method", "POST");
        client.try_send(Method::OPTIONS, "/invoke", Vec::new()).unwrap().header("access-control-allow-origin").is_some()
    };
    assert!(!allows(&site.start(), "https://app.example"));
    let gateway = site.set(json!({"http": {"cors_origins": ["https://app.example"]}})).start();
    assert!(allows(&gateway, "https://app.example") && !allows(&gateway, "https://other.example"));
}
