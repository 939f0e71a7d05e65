//! What a skill says of its progress reaches its record and its MCP client.

use crate::support::{mcp_client::McpClient, *};

fn notices(client: &McpClient, tool: &str, arguments: Value) -> (Value, Value) {
    let mut messages =
        client.messages("tools/call", json!({"name": tool, "arguments": arguments, "_meta": {"progressToken": "p"}}));
    let response = messages.pop().unwrap();
    assert!(messages.iter().all(|it| it["method"] == "notifications/progress" && it["params"]["progressToken"] == "p"));
    (each(&messages.into(), "/params"), response["result"].clone())
}

#[test]
fn progress_reaches_the_client_and_the_record_from_every_kind_of_worker() {
    let site = Site::new();
    let reports =
        "context.progress(1, 3, 'one 一'); context.progress(2.5, total=3); context.progress(3); return {'a': 1}";
    site.python("alone", "readonly: true", reports).python("threads", "readonly: true\ncalls_per_worker: 4", reports);
    let awaited = format!("async def run(params, context):\n    {}", reports.replace("context.", "await context."));
    site.manifest("tasks", "readonly: true\ncalls_per_worker: 4").file("tasks/run.py", &awaited);
    let node = "exports.run = (_, context) => { context.progress(1, 3, 'one 一'); context.progress(2.5, 3); context.progress(3); return {a: 1} }";
    let gateway = site.manifest("node", "readonly: true").file("node/run.js", node).start();
    for client in McpClient::of_both_eras(&gateway, json!({})) {
        for skill in ["alone", "threads", "tasks", "node"] {
            let (reports, result) = notices(&client, skill, json!({}));
            has!(reports, [{"progress": 1, "total": 3, "message": "one 一"}, {"progress": 2.5, "total": 3}, {"progress": 3, "total": null}]);
            has!(result, {"structuredContent": {"a": 1}});
            has!(gateway.audit("")[0], {"skill": skill, "progress": {"progress": 3}});
            assert_eq!(client.messages("tools/call", json!({"name": skill})).len(), 1, "there is no token");
        }
    }
}

#[test]
fn a_running_call_shows_its_progress_with_nothing_secret_in_it() {
    let site = Site::new();
    let keys = "secrets: [TOKEN]\nparameters: {properties: {pin: {type: string, x-sensitive: true}}}";
    site.python("job", keys, "context.progress(1, 2, f\"{context.secrets['TOKEN']} {params['pin']}\"); gate()");
    site.env("TOKEN", "token-value").set(json!({"secrets": [{"name": "TOKEN", "env": "TOKEN", "skills": "*"}]}));
    let gateway = site.python("long", keys, "context.progress(1, message='x' * 492 + params['pin'])").start();
    let params = json!({"name": "job", "arguments": {"pin": "pin-value"}, "_meta": {"progressToken": 5}});
    let mut call = McpClient::modern(&gateway, json!({})).open_call(params);
    has!(call.next_message()["params"], {"progressToken": 5, "message": "*** pin-value"});
    eventually("the record has the progress", || gateway.audit("")[0]["progress"].is_object());
    has!(gateway.audit("")[0], {"status": "running", "progress": {"progress": 1, "total": 2, "message": "*** ***"}});
    site.open_gate();
    has!(call.next_message()["result"], {"isError": false});
    has!(gateway.audit("")[0], {"status": "success", "progress": {"message": "*** ***"}});
    let cut = gateway.record(&gateway.call("long", json!({"pin": "pin-value"})));
    assert_eq!(text(&cut["progress"]["message"]).trim_start_matches('x'), "***");
}

#[test]
fn progress_always_rises_and_a_flood_or_an_odd_value_costs_the_call_nothing() {
    let site = Site::new();
    let odd = "
        for n in [5, 5, 2, float('nan'), float('inf')]: context.progress(n, float('inf'), '\\ud800' + 'x' * 100000)
        return 'x' * 200000";
    site.python("odd", "readonly: true\nresult_chars: 300000", odd).python(
        "wrong",
        "readonly: true",
        "context.progress('half')",
    );
    let gateway = site.python("flood", "readonly: true", "for n in range(1, 20001): context.progress(n)").start();
    let client = McpClient::modern(&gateway, json!({}));
    let (reports, result) = notices(&client, "odd", json!({}));
    let numbers: Vec<_> = items(&reports).iter().map(|report| report["progress"].as_f64().unwrap()).collect();
    assert!(numbers.len() == 3 && numbers.is_sorted_by(|a, b| a < b) && numbers[2] < 5.001, "{numbers:?}");
    assert_eq!(
        (text(&reports[0]["message"]).chars().count(), text(&result["structuredContent"]).len()),
        (500, 200_000)
    );
    let (flood, _) = notices(&client, "flood", json!({}));
    has!(items(&flood).last().unwrap(), {"progress": 20_000});
    says!(gateway.run("wrong").fails(200, "skill_error"), "takes a number");
}

#[test]
fn an_upstream_servers_progress_is_passed_on() {
    for (is_remote, era) in [(false, "legacy"), (false, "modern"), (true, "legacy"), (true, "modern")] {
        let site = Site::new();
        let _server = mcp_server::either(&site, is_remote, era, "", "");
        let gateway = site.start();
        let reports = json!([{"progress": 1, "total": 2, "message": "half"}, {"progress": 9, "progressToken": 999}, {"progress": 2}]);
        let (passed_on, _) = notices(&McpClient::legacy(&gateway, json!({})), "up__echo", json!({"progress": reports}));
        has!(passed_on, [{"progress": 1, "total": 2, "message": "half"}, {"progress": 2}]);
        has!(gateway.audit("")[0], {"status": "success", "progress": {"progress": 2}});
    }
}
