//! Approving a call through a form in the MCP client.

use crate::support::{
    mcp_client::{McpClient, error_code},
    *,
};

const BOTH_ROLES: &str = "--role agent --role approver";

fn site() -> Site {
    let site = Site::new();
    site.python("refund", "readonly: false\nconfirmation_required: true", "effect(params['n']); return params");
    site.python("wipe", "confirmation_required: true\nrisk: high", "effect()");
    site.with_shared_database().clone()
}

fn forms() -> Value {
    json!({"elicitation": {}})
}

fn says_yes(approve: Value) -> Value {
    json!({"action": "accept", "content": {"approve": approve}})
}

fn answering(question: &Value, arguments: Value, answer: Value) -> Value {
    json!({"name": "refund", "arguments": arguments, "requestState": question["requestState"], "inputResponses": {"approval": answer}})
}

#[test]
fn nobody_is_asked_by_default_and_no_answer_counts() {
    let site = site();
    let open = site.start();
    let closed = site.closed().replica("closed");
    for caller in [(*open).clone(), (*closed).clone()] {
        for client in McpClient::of_both_eras(&caller, forms()) {
            let result = client.result(
                "tools/call",
                json!({"name": "refund", "arguments": {"n": 1}, "inputResponses": {"approval": says_yes(true.into())}}),
            );
            assert_eq!(error_code(&result), "confirmation_required");
        }
    }
    assert!(site.effects().is_empty());
}

#[test]
fn only_a_caller_that_may_approve_the_call_is_asked_and_only_what_it_can_see() {
    let site = site();
    let gateway = site.closed().set(json!({"approvals": {"elicit_from": "desk-*"}})).start();
    let desk = gateway.caller("desk-1", BOTH_ROLES);
    for (caller, capabilities, tool, arguments) in [
        (&gateway.caller("desk-2", "--role agent"), forms(), "refund", json!({"n": 1})),
        (&gateway.caller("bot", BOTH_ROLES), forms(), "refund", json!({"n": 1})),
        (&desk, json!({"sampling": {}}), "refund", json!({"n": 1})),
        (&desk, json!({"elicitation": {"url": {}}}), "refund", json!({"n": 1})),
        (&desk, forms(), "wipe", json!({})),
        (&desk, forms(), "refund", json!({"n": "x".repeat(5000)})),
    ] {
        for client in McpClient::of_both_eras(caller, capabilities) {
            assert_eq!(error_code(&client.call(tool, arguments.clone())), "confirmation_required");
        }
    }
    let question = McpClient::modern(&desk, forms())
        .with("x-on-behalf-of", "ann")
        .call("refund", json!({"n": "5\nto: me\u{202e}"}));
    has!(question["inputRequests"]["approval"]["params"], {"message": "Approve this call to refund for \"ann\"?\nn: \"5\\nto: me\\u202e\""});
    assert!(site.effects().is_empty());
}

#[test]
fn a_modern_client_answers_on_any_replica_and_its_yes_covers_one_exact_call() {
    let site = site();
    site.closed().set(json!({"approvals": {"elicit_from": "desk"}}));
    let (one, two) = (site.replica("one"), site.replica("two"));
    let first = McpClient::modern(&one.caller("desk", BOTH_ROLES), forms());
    let (second, question) = (first.at(&two), first.call("refund", json!({"n": 1})));
    let answer =
        |client: &McpClient, n: u8, answer| client.request("tools/call", answering(&question, json!({"n": n}), answer));
    has!(answer(&second.with("x-on-behalf-of", "bob"), 1, says_yes(true.into())), {"error": {"code": -32602}});
    for no_decision in [json!({"action": "cancel"}), json!({"action": "accept"}), says_yes("true".into())] {
        assert_eq!(error_code(&answer(&second, 1, no_decision)["result"]), "confirmation_required");
    }
    has!(answer(&second, 99, says_yes(true.into()))["result"], {"resultType": "input_required"});
    assert!(site.effects().is_empty());

    has!(answer(&second, 1, says_yes(true.into()))["result"], {"structuredContent": {"n": 1}});
    has!(one.audit("status=success")[0]["approval"], {"decided_by": "desk", "note": "Answered in the MCP client."});
    assert_eq!(error_code(&answer(&second, 1, says_yes(true.into()))["result"]), "repeated_call");
    let again = json!({"n": 1, "repeat_of": one.audit("status=success")[0]["id"]});
    has!(second.result("tools/call", answering(&question, again, says_yes(true.into()))), {"resultType": "input_required"});

    for (n, no) in [(2, says_yes(false.into())), (3, json!({"action": "decline"}))] {
        let question = first.call("refund", json!({"n": n}));
        for answer in [no, says_yes(true.into())] {
            assert_eq!(
                error_code(&second.result("tools/call", answering(&question, json!({"n": n}), answer))),
                "approval_denied"
            );
        }
    }
    assert_eq!(site.effects(), ["1"]);
}

#[test]
fn a_legacy_client_is_asked_on_its_stream_and_answers_on_any_replica() {
    let site = site();
    site.set(json!({"approvals": {"elicit_from": "local"}}));
    let (one, two) = (site.replica("one"), site.replica("two"));
    let client = McpClient::legacy(&one, forms());
    let ask = |n: u8, mut response: Value| {
        let mut call = client.open_call(json!({"name": "refund", "arguments": {"n": n}}));
        let request = call.next_message();
        has!(request, {"method": "elicitation/create", "params": {"requestedSchema": {"required": ["approve"]}}});
        response["id"] = request["id"].clone();
        client.at(&two).tell(response);
        call.next_message()["result"].clone()
    };
    assert_eq!(error_code(&ask(1, json!({"result": {"action": "cancel"}}))), "confirmation_required");
    assert_eq!(error_code(&ask(1, json!({"error": {"code": -32601, "message": "No forms"}}))), "confirmation_required");
    has!(ask(1, json!({"result": says_yes(true.into())})), {"structuredContent": {"n": 1}});
    assert_eq!(error_code(&ask(2, json!({"result": {"action": "decline"}}))), "approval_denied");
    assert_eq!(site.effects(), ["1"]);
}
