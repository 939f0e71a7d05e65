//! A long call as a task, which any replica answers for.

use crate::support::{
    mcp_client::{McpClient, TASKS, error_code},
    *,
};

fn taking_tasks(client: &Client) -> McpClient {
    McpClient::modern(client, json!({"extensions": {TASKS: {}}}))
}

fn site() -> Site {
    let (site, body) = (Site::new(), "effect(params); context.progress(1, 4, 'packing'); gate(); return params");
    site.python("ship", "readonly: false", body).python("scan", "readonly: true", body);
    site.set(json!({"calls": {"task_after": "0s"}})).with_shared_database().clone()
}

#[track_caller]
fn start(client: &McpClient, tool: &str, arguments: Value) -> Value {
    let created = client.call(tool, arguments);
    has!(created, {"resultType": "task", "status": "working"});
    json!({"taskId": created["taskId"]})
}

fn ended(client: &McpClient, task: &Value) -> Value {
    eventually("the task has ended", || client.result("tasks/get", task.clone())["status"] != "working");
    client.result("tasks/get", task.clone())
}

#[test]
fn a_task_is_followed_cancelled_and_read_on_another_replica() {
    let site = site();
    let (one, two) = (site.replica("one"), site.replica("two"));
    let (first, second) = (taking_tasks(&one), taking_tasks(&two));
    let arguments = json!({"n": parse("18446744073709551617")});
    let (started, read) = (start(&first, "ship", arguments.clone()), start(&first, "scan", json!({})));
    eventually("the task has its progress", || {
        second.result("tasks/get", started.clone())["statusMessage"] == "1 of 4: packing"
    });
    site.await_effects(2);
    let waiting = start(&first, "ship", json!({"n": 2}));
    for task in [&waiting, &read, &started] {
        has!(second.result("tasks/cancel", task.clone()), {"resultType": "complete"});
    }
    for task in [&waiting, &read] {
        has!(ended(&second, task), {"status": "cancelled", "result": null});
    }
    site.open_gate();
    has!(ended(&second, &started), {"status": "completed", "result": {"isError": false, "structuredContent": arguments}});
    assert_eq!(error_code(&second.call("ship", arguments)), "repeated_call");
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn a_task_has_the_result_that_the_call_would_have_had() {
    let site = site();
    let chart =
        "gate(); return context.attach(open(os.path.dirname(__file__) + '/chart.png', 'rb').read(), 'chart.png')";
    site.python("chart", "readonly: true", chart)
        .write("skills/chart/chart.png", include_bytes!("../../images/chart.png"));
    site.python("large", "readonly: true\noutput: {type: object}", "gate(); return {'text': 'x' * 100000}");
    let gateway = site.python("fails", "readonly: true", "gate(); raise ValueError('no such order')").start();
    let client = taking_tasks(&gateway);
    let tasks = ["chart", "large", "fails"].map(|tool| start(&client, tool, json!({})));
    site.open_gate();
    let [chart, large, fails] = tasks.map(|task| ended(&client, &task));
    says!(items(&chart["result"]["content"]).last().unwrap(), "image/png", "iVBORw0KGgo");
    says!(large["result"]["structuredContent"]["skillgate_text"], "Large result", text(&large["taskId"]));
    has!(fails, {"status": "completed", "result": {"isError": true}});
    says!(fails, "no such order");
}

#[test]
fn a_repeat_of_another_users_write_waits_for_its_result_since_it_cannot_have_its_task() {
    let site = site();
    site.python(
        "close",
        "readonly: false\nidempotency: {by: [n]}\nparameters: {properties: {n: {}}}",
        "effect(); gate(); return params",
    );
    let gateway = site.set(json!({"calls": {"key_wait": "80s"}})).start();
    let [ann, bob] = ["ann", "bob"].map(|user| taking_tasks(&gateway).with("x-on-behalf-of", user));
    let task = start(&ann, "close", json!({"n": 1}));
    assert_eq!(start(&ann, "close", json!({"n": 1})), task);
    let mut repeat = bob.open_call(json!({"name": "close", "arguments": {"n": 1}}));
    gateway.await_calls_in_progress(2);
    site.open_gate();
    has!(repeat.next_message()["result"], {"structuredContent": {"n": 1}});
}

#[test]
fn a_task_belongs_to_its_principal() {
    let site = site();
    let gateway = site.closed().start();
    let owner = taking_tasks(&gateway.caller("agent", "--role agent")).with("x-on-behalf-of", "ann");
    let task = start(&owner, "scan", json!({}));
    let others = [owner.with("x-on-behalf-of", "bob"), owner.with("x-allow-skills", "ship"), taking_tasks(&gateway)];
    for other in others.into_iter().chain([taking_tasks(&gateway.caller("other", "--role agent"))]) {
        for method in ["tasks/get", "tasks/cancel"] {
            has!(other.request(method, task.clone()), {"error": {"code": -32602}});
        }
    }
    has!(owner.result("tasks/get", task), {"status": "working"});
}

#[test]
fn a_call_is_no_task_unless_its_client_asks_and_its_record_has_the_whole_result() {
    let site = site();
    site.echo("login", "parameters: {properties: {pin: {type: string, x-sensitive: true}}}").open_gate();
    let gateway = site.start();
    has!(McpClient::modern(&gateway, json!({})).call("scan", json!({})), {"resultType": "complete"});
    has!(McpClient::legacy(&gateway, json!({"extensions": {TASKS: {}}})).call("scan", json!({})), {"isError": false});
    let (client, pin) = (taking_tasks(&gateway), json!({"pin": "pin-value"}));
    has!(client.call("login", pin.clone()), {"structuredContent": pin});
    has!(client.call("skillgate_call", json!({"skill": "login", "arguments": pin})), {"structuredContent": pin});
}
