//! The schemas that MCP clients are given, and results that always fit them.

use crate::support::{
    mcp_client::{McpClient, error_code},
    *,
};

fn tool(client: &McpClient, name: &str) -> Value {
    items(&client.result("tools/list", json!({}))["tools"]).iter().find(|tool| tool["name"] == name).unwrap().clone()
}

/// Checks a result as a client does, and returns its structured content.
#[track_caller]
fn accepted(client: &McpClient, name: &str, result: &Value) -> Value {
    let validator =
        jsonschema::options().should_validate_formats(true).build(&tool(client, name)["outputSchema"]).unwrap();
    assert!(result["isError"] == false && validator.is_valid(&result["structuredContent"]), "{result}");
    result["structuredContent"].clone()
}

#[test]
fn an_input_schema_has_no_boolean_property_and_no_union_at_its_root() {
    let parameters = json!({"type": "object", "properties": {"any": true}, "oneOf": [
        {"properties": {"id": {"type": "integer"}}, "required": ["id"]},
        {"properties": {"name": {"type": "string"}}, "required": ["name"]},
    ]});
    let gateway = Site::new().echo("find", &format!("parameters: {parameters}")).start();
    let client = McpClient::legacy(&gateway, json!({}));
    let listed = tool(&client, "find")["inputSchema"].clone();
    has!(listed, {"type": "object", "oneOf": null, "anyOf": null, "properties": {"any": {}, "id": {"type": "integer"}, "name": {}}});
    has!(client.call("find", json!({"id": 1})), {"isError": false});
    assert_eq!(error_code(&client.call("find", json!({"id": 1, "name": "both"}))), "invalid_arguments");
}

#[test]
fn a_declared_output_does_not_defeat_the_digest() {
    let site = Site::new();
    let output =
        "output: {type: object, required: [rows], additionalProperties: false, properties: {rows: {type: array}}}";
    site.python("table", &format!("readonly: true\n{output}"), "return {'rows': list(range(params['n']))}");
    let gateway = site.python("list", "readonly: true\noutput: {type: array}", "return list(range(50000))").start();
    for client in McpClient::of_both_eras(&gateway, json!({})) {
        assert_eq!(accepted(&client, "table", &client.call("table", json!({"n": 2}))), json!({"rows": [0, 1]}));
        let (table, list) = (client.call("table", json!({"n": 50_000})), client.call("list", json!({})));
        assert_eq!(accepted(&client, "table", &table), json!({"skillgate_text": table["content"][0]["text"]}));
        assert!(table.to_string().len() < 2000 && list.to_string().len() < 2000 && list["structuredContent"].is_null());
    }
    let turn = gateway.post("/invoke?provider=mcp", json!({"name": "table", "arguments": {"n": 50_000}}));
    says!(turn.body["messages"][0]["structuredContent"]["skillgate_text"], "Large result");
}

#[test]
fn a_result_that_was_masked_or_stored_by_an_earlier_revision_still_fits_the_listed_schema() {
    let site = Site::new();
    let typed = |name: &str| {
        format!("readonly: true\nsecrets: [PIN]\noutput: {{type: object, properties: {{value: {{type: {name}}}}}}}")
    };
    site.python("masked", &typed("integer"), "return {'value': int(context.secrets['PIN'])}");
    site.python("edited", &typed("integer"), "return {'value': 1}");
    site.file("text/SKILL.md", "---\ndescription: Has only text.\noutput: {type: object, required: [a]}\n---\nBody.");
    let gateway =
        site.env("PIN", "48151623").set(json!({"secrets": [{"name": "PIN", "env": "PIN", "skills": "*"}]})).start();
    let client = McpClient::modern(&gateway, json!({}));
    has!(accepted(&client, "masked", &client.call("masked", json!({}))), {"skillgate_text": r#"{"value":"***"}"#});
    has!(tool(&client, "text"), {"outputSchema": null});

    let keyed = || client.result("tools/call", json!({"name": "edited", "_meta": {"skillgate/idempotency-key": "k"}}));
    for _ in 0..2 {
        assert_eq!(accepted(&client, "edited", &keyed()), json!({"value": 1}));
    }
    site.python("edited", &typed("string"), "return {'value': 'one'}");
    gateway.reload();
    assert_eq!(accepted(&client, "edited", &keyed()), json!({"skillgate_text": r#"{"value":1}"#}));
}
