//! Conditional approval, policies and budgets.

mod approval;
pub mod budgets;
mod insight;
mod policies;

use crate::support::*;

const PARAMETERS: &str = "parameters: [{name: amount, type: number}, {name: user}]";

/// A site with the write `refund`, which notes each amount that it pays. `keys` has more of its manifest.
fn refunds(keys: &str) -> Site {
    let site = Site::new();
    let body = "
        if params.get('user') == 'declined': return {'success': False, 'error': 'declined'}
        effect(params.get('amount'))
        if params.get('user') == 'lost': return {'success': False, 'may_have_run': True}
        return 'paid'";
    site.python(
        "refund",
        &format!("readonly: false\nidempotency: optional\nconcurrency: 8\n{PARAMETERS}\n{keys}"),
        body,
    );
    site
}

fn refund(client: &Client, amount: impl Into<Value>) -> Reply {
    client.call("refund", json!({"amount": amount.into()}))
}

fn for_user(client: &Client, user: &str) -> Client {
    client.with("x-on-behalf-of", user)
}

fn dry_run(client: &Client, skill: &str, arguments: Value) -> Reply {
    client.post("/invoke", json!({"skill": skill, "arguments": arguments, "dry_run": true}))
}

/// Approves the call that got this reply.
fn approve(client: &Client, asked: &Reply) -> Value {
    asked.fails(428, "confirmation_required");
    let approval = format!("/approvals/{}", text(&asked["error"]["details"]["approval_id"]));
    crate::approvals::decide(client, &approval, "approve").ok()
}

/// Writes the skill `caller`, which calls the skill that its argument `skill` names, and returns that call's envelope.
fn with_nested_calls(site: &Site) -> &Site {
    site.python("caller", "", "return {'inner': context.call(params['skill'], params['arguments'])}")
}

fn call_nested(client: &Client, skill: &str, arguments: Value) -> Value {
    client.call("caller", json!({"skill": skill, "arguments": arguments})).data()["inner"].take()
}
