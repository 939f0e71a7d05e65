//! `/mcp` on the wire. `cancel` and `progress` test their subjects over MCP too.

mod connecting;
mod elicitation;
mod packages;
mod schemas;
mod sdks;
mod tasks;

use crate::support::{mcp_client::McpClient, *};

#[test]
fn a_call_over_mcp_takes_the_same_path() {
    let site = Site::new();
    site.python(
        "shop",
        "name: shop:pay\nreadonly: false\nparameters: [{name: n, type: integer}]",
        "effect(); return params",
    );
    let gateway = site.start();
    let client = json!({"name": "test", "version": "1"});
    let hello =
        gateway.mcp("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}));
    has!(hello["result"], {"protocolVersion": "2025-11-25", "capabilities": {"tools": {"listChanged": true}}});
    let tool = &gateway.mcp("tools/list", json!({}))["result"]["tools"][0];
    has!(tool, {"name": "shop__pay", "annotations": {"readOnlyHint": false, "destructiveHint": true}});

    let big = parse("18446744073709551617");
    let pay =
        |meta: Value| gateway.mcp("tools/call", json!({"name": "shop__pay", "arguments": {"n": big}, "_meta": meta}));
    has!(pay(json!({}))["result"], {"structuredContent": {"n": big}, "isError": false});
    for replayed in [false, true] {
        has!(pay(json!({"skillgate/idempotency-key": "k"}))["result"], {"_meta": {"skillgate/replayed": replayed}});
    }
    has!(gateway.mcp("tools/call", json!({"name": "shop__pay", "arguments": {"n": "x"}}))["result"], {"isError": true});
    has!(gateway.mcp("tools/call", json!({"name": "shop_pay"})), {"error": {"code": -32602}});
    has!(each(&gateway.audit(""), "/status"), ["unknown_skill", "invalid_arguments", "success", "success", "success"]);
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn the_stateless_revision_needs_no_handshake() {
    let gateway = Site::new().python("primes", "readonly: true", "return [2, 3]").start();
    let result = McpClient::modern(&gateway, json!({})).call("primes", json!({}));
    has!(result, {"structuredContent": [2, 3], "resultType": "complete"});
}
