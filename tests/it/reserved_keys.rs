//! Keys that the JSON library reserves for itself are plain text, and a damaged row fails no page.

use crate::support::*;

#[test]
fn a_reserved_key_is_text_on_every_way_in_and_out() {
    let site = Site::new();
    site.python("echo", "readonly: true\ncache: 1h", "return params").python("write", "", "return params");
    let gateway = site.python("nested", "", "return context.call('echo', params)['data']").start();
    let deep = format!("{}{}", "[".repeat(127), "]".repeat(127));
    let cases = [("Number", "1"), ("Number", "not one"), ("RawValue", "[1]"), ("RawValue", &deep)];
    for (number, (name, content)) in cases.into_iter().enumerate() {
        let arguments = json!({"a": {format!("$serde_json::private::{name}"): content}});
        let (exact, keyed) = (arguments.to_string(), gateway.key(&number.to_string()));
        let as_data = format!(r#""data":{exact}"#);
        for reply in [
            gateway.call("echo", arguments.clone()),
            gateway.call("echo", arguments.clone()),
            gateway.call("nested", arguments.clone()),
            keyed.call("write", arguments.clone()),
            keyed.call("write", arguments.clone()),
            gateway.turn(&[("echo", arguments.clone())]),
        ] {
            says!(reply.text, as_data);
        }
        let over_mcp = gateway.mcp("tools/call", json!({"name": "write", "arguments": arguments, "_meta": arguments}));
        says!(over_mcp.text, format!(r#""structuredContent":{exact}"#));
        says!(gateway.get("/audit?limit=1").text, format!(r#""arguments":{exact}"#), format!(r#""result":{exact}"#));
        says!(site.cli(&["audit", "--url", &gateway.url, "--json", "--limit", "1"]).unwrap(), "$serde_json::private");
    }
}

#[test]
fn an_unreadable_row_fails_no_page() {
    let site = Site::new();
    let gateway = site.echo("echo", "").echo("guarded", "confirmation_required: true").start();
    let chat = gateway.with("x-conversation-id", "chat");
    let ids = [1, 2, 3, 4].map(|n| chat.call("echo", json!({"n": n})).id().to_owned());
    chat.run("guarded").fails(428, "confirmation_required");
    let deep = format!("{}{}", "[".repeat(3000), "]".repeat(3000));
    let is_sqlite = site.setting("database_url").is_null();
    let arguments = if is_sqlite { "arguments" } else { "arguments_exact" };
    let unreadable = if is_sqlite { "error = '{', started_at = 'soon', attempts = 'many'" } else { "attempts = -1" };
    site.sql(&format!("UPDATE invocations SET {arguments} = '{deep}' WHERE id = '{}'", ids[0]));
    site.sql(&format!("UPDATE invocations SET error = '7', approval = '7', extra = '7' WHERE id = '{}'", ids[1]));
    site.sql(&format!("UPDATE invocations SET status = 'invalid_arguments', {unreadable} WHERE id = '{}'", ids[2]));
    site.sql("UPDATE approvals SET arguments = '{'");

    let records = gateway.audit("skill=echo&order=oldest");
    assert_eq!(each(&records, "/id"), json!(ids));
    has!(records, [{"arguments": deep}, {"arguments": {"n": 2}}, {}, {"arguments": {"n": 4}}]);
    assert_eq!(each(&gateway.audit("arg.n=4"), "/id"), json!([ids[3]]));
    let pages =
        ["/audit?format=csv", "/audit/stats", "/conversations/chat", "/approvals", "/ui", "/ui/audit", "/ui/approvals"];
    for page in pages.map(String::from).into_iter().chain(ids.map(|id| format!("/invocations/{id}"))) {
        assert_eq!(gateway.get(&page).status, 200, "{page}");
    }
}
