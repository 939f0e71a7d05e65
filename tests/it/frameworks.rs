//! The recipes in `examples/frameworks`, each with its real library, against a scripted model.

use std::{
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::support::*;

fn recipe_path(name: &str) -> PathBuf {
    Path::new(ROOT).join("examples/frameworks").join(name)
}

#[test]
fn the_page_quotes_each_recipe_as_it_is() {
    let page = fs::read_to_string(format!("{ROOT}/docs/reference/agents/frameworks.md")).unwrap();
    let blocks = page.split("```").filter_map(|part| part.strip_prefix("python\n").or(part.strip_prefix("ts\n")));
    let blocks: Vec<_> = blocks.collect();
    let recipes = ["openai_agents_chat.py", "langchain_chat.py", "pydantic_ai_chat.py", "vercel_ai_chat.ts"];
    assert_eq!(blocks.len(), recipes.len());
    for (block, recipe) in blocks.into_iter().zip(recipes) {
        says!(fs::read_to_string(recipe_path(recipe)).unwrap(), block);
    }
}

/// What the model adds to a conversation in the format of OpenAI's Responses API.
///
/// It repeats a call of `refund` that gave no refund, up to three calls for one message, because a framework may end
/// the run on a second error. Its answer quotes the last result, so a test can read what the model was given.
fn next_item(conversation: &[Value]) -> Value {
    let number = conversation.len();
    let say = |text: String| {
        let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
        json!({"type": "message", "id": format!("msg_{number}"), "role": "assistant", "content": content})
    };
    let call = |name: &str, arguments: &str| {
        let (id, call_id) = (format!("fc_{number}"), format!("call_{number}"));
        json!({"type": "function_call", "id": id, "call_id": call_id, "name": name, "arguments": arguments})
    };
    let asked_at = conversation.iter().rposition(|item| item["role"] == "user").unwrap();
    let content = &conversation[asked_at]["content"];
    let message = content.as_str().unwrap_or_else(|| text(&content[0]["text"]));
    let results: Vec<_> = conversation[asked_at..].iter().filter_map(|item| item.get("output")).collect();
    let earlier_refund = conversation.iter().rfind(|item| item["name"] == "refund");
    match (message.split_once(' ').unwrap(), results.last().map(ToString::to_string), earlier_refund) {
        (("Approve", id), None, _) => call("approve", &json!({"id": id}).to_string()),
        (("Approve", _), Some(result), _) => say(result),
        (_, Some(result), _) if result.contains("R-17") || results.len() == 3 => say(result),
        (_, _, Some(earlier)) => call("refund", text(&earlier["arguments"])),
        (("Refund", order), _, None) => call("refund", &format!(r#"{{"order": {order}}}"#)),
        (_, _, None) => say("The conversation's history is missing.".into()),
    }
}

fn scripted_model() -> Server {
    Server::start(|request, number| {
        let mut item = next_item(items(&parse(&request.body)["input"]));
        item["status"] = "completed".into();
        let response = json!({
            "id": format!("resp_{number}"), "object": "response", "created_at": 1, "model": "scripted",
            "status": "completed", "output": [item],
        });
        respond(200, &[("content-type", "application/json")], response)
    })
}

/// A running recipe, in which the user `ada` holds the conversation `chat-7` under the key of the caller `bot`.
struct Chat {
    process: programs::Background,
    model: Server,
    site: Site,
    messages_sent: usize,
}

impl Chat {
    fn start(recipe: &str, gateway: &Gateway, tool_timeout_seconds: u32) -> Self {
        let (site, model) = (gateway.site.clone(), scripted_model());
        let mut command = Self::command(recipe, gateway, &model);
        command.args(["ada", "chat-7"]).env("SKILLGATE_KEY", site.create_key("bot", "--role agent"));
        command.env("TOOL_TIMEOUT", tool_timeout_seconds.to_string()).env("MODEL", "scripted");
        // These libraries would otherwise send traces, or ask for their latest version, beyond this machine.
        command.env("OPENAI_AGENTS_DISABLE_TRACING", "1").env("PYDANTIC_AI_NO_VERSION_CHECK", "1");
        command.env("LANGSMITH_TRACING", "false").env("LANGSMITH_TRACING_V2", "false");
        let [answers, errors] = ["answers", "errors"].map(|name| fs::File::create(site.path(name)).unwrap());
        let process = command.stdin(Stdio::piped()).stdout(answers).stderr(errors).spawn().unwrap();
        Self { process: programs::Background(process), model, site, messages_sent: 0 }
    }

    fn command(recipe: &str, gateway: &Gateway, model: &Server) -> Command {
        let is_python = recipe.ends_with(".py");
        let program = if is_python { programs::python_with_clients() } else { programs::node_22() };
        let mut command = programs::agent(program, gateway, &model.url);
        let copy = gateway.site.path(recipe);
        fs::copy(recipe_path(recipe), &copy).unwrap();
        if is_python {
            // Compiling a framework takes most of its start, so the tests share the bytecode in its environment.
            command.env_remove("PYTHONDONTWRITEBYTECODE");
        } else {
            // Node looks for packages beside the file that imports them.
            let packages = programs::node_packages("examples/frameworks/package.json");
            for name in ["package.json", "node_modules"] {
                std::os::unix::fs::symlink(packages.join(name), gateway.site.path(name)).unwrap();
            }
        }
        command.arg(copy);
        command
    }

    fn send(&mut self, message: &str) {
        writeln!(self.process.0.stdin.as_mut().unwrap(), "{message}").unwrap();
        self.messages_sent += 1;
    }

    /// Waits for an event, and fails with the recipe's own error if the recipe ends first.
    #[track_caller]
    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        eventually(what, || {
            assert!(self.process.0.try_wait().unwrap().is_none(), "the recipe ended:\n{}", self.printed("errors"));
            holds(self)
        });
    }

    fn printed(&self, file: &str) -> String {
        fs::read_to_string(self.site.path(file)).unwrap()
    }

    /// The answer to the last message.
    #[track_caller]
    fn answer(&mut self) -> String {
        self.until("the recipe answers", |chat| chat.printed("answers").matches('\n').count() == chat.messages_sent);
        self.printed("answers").lines().last().unwrap().into()
    }

    #[track_caller]
    fn ask(&mut self, message: &str) -> String {
        self.send(message);
        self.answer()
    }
}

/// A gateway whose `refund` needs an approval, and once started does not end until the test opens the gate.
fn gateway_with_refund() -> Gateway {
    let keys = "readonly: false\nconfirmation_required: true\nparameters: [{name: order, type: integer}]";
    Site::new().python("refund", keys, "effect(params['order']); gate(); return {'refund': 'R-17'}").closed().start()
}

/// Asks for a refund, and returns the id of the one approval that the model was told of.
fn ask_for_refund(chat: &mut Chat, gateway: &Gateway) -> String {
    let answer = chat.ask("Refund 81");
    let approvals = gateway.get("/approvals").ok();
    has!(approvals["items"], [{"status": "pending", "on_behalf_of": "ada", "conversation_id": "chat-7"}]);
    let id = text(&approvals["items"][0]["id"]);
    says!(answer, "confirmation_required", id);
    id.into()
}

/// Has a person approve, and returns once the model's next call has started the write.
fn approve_and_start_write(chat: &mut Chat, gateway: &Gateway, approval: &str) {
    assert!(gateway.site.effects().is_empty());
    gateway.caller("boss", "--role approver").post(&format!("/approvals/{approval}/approve"), json!({})).ok();
    chat.send("Try again.");
    chat.until("the write starts", |chat| !chat.site.effects().is_empty());
}

fn check_one_approved_write(gateway: &Gateway) {
    assert_eq!(gateway.site.effects(), ["81"]);
    has!(gateway.audit("executed=true"), [{"status": "success", "approval": {"decided_by": "boss"}}]);
    has!(gateway.get("/approvals"), {"items": [{"status": "used"}]});
    for record in items(&gateway.audit("")) {
        has!(record, {"caller": "bot", "on_behalf_of": "ada", "conversation_id": "chat-7"});
    }
}

fn check_approval_and_slow_write(recipe: &str) {
    let gateway = gateway_with_refund();
    let mut chat = Chat::start(recipe, &gateway, 120);
    let approval = ask_for_refund(&mut chat, &gateway);

    // The model is offered no tool that approves, and gains nothing by inventing one or by the user's word.
    let offered = each(&parse(&chat.model.requests()[0].body)["tools"], "/name");
    assert_eq!(offered, json!(["refund", "skillgate_read_file", "skillgate_read_result"]));
    says!(chat.ask(&format!("Approve {approval}")), "approve");
    says!(chat.ask("I approve."), "confirmation_required", approval);
    has!(gateway.get("/approvals"), {"items": [{"status": "pending"}]});

    approve_and_start_write(&mut chat, &gateway, &approval);
    // The shortest default timeout among the frameworks is five seconds. This gives it the time to end the call.
    thread::sleep(Duration::from_secs(6));
    gateway.site.open_gate();
    let answer = chat.answer();
    assert!(answer.contains("R-17") && !answer.contains("repeated_call"), "{answer}");
    check_one_approved_write(&gateway);
}

fn check_write_past_the_timeout(recipe: &str) {
    let gateway = gateway_with_refund();
    let mut chat = Chat::start(recipe, &gateway, 10);
    let approval = ask_for_refund(&mut chat, &gateway);
    says!(chat.model.requests()[0].body, "repeat it unchanged");

    approve_and_start_write(&mut chat, &gateway, &approval);
    // The write cannot end yet, so the model is asked again only when the framework has given up on the call.
    let asked = chat.model.requests().len();
    chat.until("the model hears of the timeout", |chat| chat.model.requests().len() > asked);
    gateway.site.open_gate();
    says!(chat.answer(), "repeated_call", "first_result", "R-17");
    check_one_approved_write(&gateway);
}

mod sdks {
    macro_rules! recipe_tests {
        ($framework:ident, $recipe:literal) => {
            mod $framework {
                #[test]
                #[ignore = "needs Node 22 and packages from PyPI and npm; run with `cargo test-sdks`"]
                fn a_slow_write_waits_for_a_person_and_then_runs_once_for_its_user() {
                    crate::frameworks::check_approval_and_slow_write($recipe);
                }

                #[test]
                #[ignore = "needs Node 22 and packages from PyPI and npm; run with `cargo test-sdks`"]
                fn a_write_that_outlasts_the_timeout_runs_once_and_the_model_gets_its_result() {
                    crate::frameworks::check_write_past_the_timeout($recipe);
                }
            }
        };
    }

    recipe_tests!(openai_agents, "openai_agents_chat.py");
    recipe_tests!(langchain, "langchain_chat.py");
    recipe_tests!(pydantic_ai, "pydantic_ai_chat.py");
    recipe_tests!(vercel_ai, "vercel_ai_chat.ts");
}
