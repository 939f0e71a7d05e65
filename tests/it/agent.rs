//! `skillgate agent`, with a scripted model.

use std::{io::Write, process::Stdio};

use crate::support::{model::*, *};

fn ask(gateway: &Gateway, model: &str, question: &str, typed: &str) -> (bool, String) {
    let mut command = gateway.site.command();
    command.args(["agent", question, "--model", model, "--url", &gateway.url]);
    let mut agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    _ = agent.stdin.take().unwrap().write_all(typed.as_bytes());
    let output = agent.wait_with_output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn it_prints_each_step_and_compacts_old_results() {
    let site = Site::new();
    let gateway =
        site.python("orders", "description: Lists orders\nreadonly: true", "return list(range(1000))").start();
    for api in ["openai", "anthropic"] {
        let server =
            scripted(|asked| if asked.round < 2 { Says::Call("orders", "{}") } else { Says::Text("\u{1b}[2JMany.") });
        let (succeeded, printed) = ask(&gateway, &format!("{api}:m@{}/v1", server.url), "List my orders", "");
        assert!(succeeded && !printed.contains('\u{1b}'), "{printed}");
        says!(printed, "route  orders", "call  orders {}", "result  [0,1,2", "Many.");
        let last = server.requests().pop().unwrap().body;
        assert_eq!(last.matches(",500,").count(), 1);
        says!(last, "invocation_id");
    }
    let conversations = each(&gateway.audit(""), "/conversation_id");
    assert!(conversations[0] == conversations[1] && conversations[1] != conversations[2]);
}

#[test]
fn it_stops_when_nothing_fits_or_after_five_rounds() {
    let gateway = Site::new().echo("orders", "description: Lists orders").start();
    let server = scripted(|_| Says::Call("orders", "{}"));
    let model = format!("m@{}/v1", server.url);
    says!(ask(&gateway, &model, "Tell me a joke", "").1, "No skill fits");
    assert!(server.requests().is_empty());
    let (succeeded, printed) = ask(&gateway, &model, "List my orders", "");
    assert_eq!((succeeded, server.requests().len()), (false, 5));
    says!(printed, "after 5 rounds");
}

#[test]
fn it_asks_before_an_approval() {
    let site = Site::new();
    let gateway = site.python("refund", "readonly: false\nconfirmation_required: true", "effect(params['id'])").start();
    for (arguments, typed, outcome) in [
        (r#"{"id": 0}"#, "", "stays pending"),
        (r#"{"id": 1}"#, "\n", "approval_denied"),
        (r#"{"id": 2}"#, "y\n", "result"),
    ] {
        let server =
            scripted(move |asked| if asked.round == 0 { Says::Call("refund", arguments) } else { Says::Text("Done.") });
        says!(ask(&gateway, &format!("m@{}/v1", server.url), "refund it", typed).1, "Approve refund {\"id\":", outcome);
    }
    assert_eq!(site.effects(), ["2"]);
}
