//! Takes each kind of skill through the invariants that depend on how a skill is loaded or run.

mod kinds;

use std::{collections::BTreeMap, io::Write, net::TcpStream, path::PathBuf, time::SystemTime};

use kinds::Kind;

use crate::support::*;

const NO_HURRY: &str = "80s";

/// Makes a module with a test for each invariant. A kind that can only read is marked `read`, and has none for writes.
macro_rules! invariants {
    ($(#[$ignore:meta])? $module:ident: read $kind:ident) => {
        invariants!($(#[$ignore])? $module, $kind,);
    };
    ($(#[$ignore:meta])? $module:ident: $kind:ident) => {
        invariants!(
            $(#[$ignore])? $module, $kind,
            a_write_is_recorded_before_it_starts_and_outlives_its_client
            a_killed_gateway_leaves_doubt_and_no_process
        );
    };
    ($(#[$ignore:meta])? $module:ident, $kind:ident, $($for_writes:ident)*) => {
        mod $module {
            invariants!(@tests [$(#[$ignore])?] $kind
                every_way_in_passes_the_same_guards
                a_timeout_or_a_crash_fails_only_its_own_call_and_leaves_a_write_in_doubt
                a_bad_edit_leaves_the_last_good_revision_and_the_mount_is_never_written
                $($for_writes)*
            );
        }
    };
    (@tests $attributes:tt $kind:ident $($name:ident)*) => {
        $(invariants!(@test $attributes $kind $name);)*
    };
    (@test [$($attribute:tt)*] $kind:ident $name:ident) => {
        #[test]
        $($attribute)*
        fn $name() {
            crate::invariants::$name(crate::invariants::Kind::$kind);
        }
    };
}

invariants!(python: Python);
invariants!(shared_thread: SharedThread);
invariants!(shared_task: SharedTask);
invariants!(command: Command);
invariants!(http: Http);
invariants!(local_mcp: LocalMcp);
invariants!(remote_mcp: RemoteMcp);
invariants!(openapi_operation: OpenApi);
invariants!(prompt: read Prompt);

mod system {
    invariants!(#[ignore = "needs PyPI; run with `cargo test-system`"] python_function: PythonFunction);
    invariants!(#[ignore = "needs Node; run with `cargo test-system`"] node_function: NodeFunction);
    invariants!(#[ignore = "needs Node and npm; run with `cargo test-system`"] typescript_function: TypeScriptFunction);
}

/// Calls `up:write` by one way in, and returns the text of the answer.
type WayIn = fn(&Client, Value) -> String;

const WAYS_IN: [(&str, WayIn); 5] = [
    ("REST", |client, arguments| client.call("up:write", arguments).text),
    ("a turn", |client, arguments| client.turn(&[("up__write", arguments)]).text),
    ("MCP", |client, arguments| client.without("idempotency-key").tool("up__write", arguments).to_string()),
    ("a step", |client, arguments| client.call("flow", arguments).text),
    ("skillgate_call", |client, arguments| {
        client.call("skillgate_call", json!({"skill": "up:write", "arguments": arguments})).text
    }),
];

fn every_way_in_passes_the_same_guards(kind: Kind) {
    let fixture = kind.install(NO_HURRY);
    let site = &fixture.site;
    site.manifest("flow", "parameters: {properties: {amount: {}}}\npipeline: [{skill_id: 'up:write'}]").set(json!({
        "policies": [{"name": "large", "skills": "up:write", "when": "params.amount > 200", "then": "deny"}],
        "budgets": [{"name": "daily", "skills": "up:write", "sum": "params.amount", "max": 100, "every": "24h"}],
    }));
    let gateway = fixture.start();
    gateway.until("flow", "ready");
    let fresh = || gateway.key(&uuid::Uuid::now_v7().to_string());
    let refuse_everywhere = |arguments: Value, code: &str| {
        let before = fixture.effects();
        for (way, call) in WAYS_IN {
            let answer = call(&fresh(), arguments.clone());
            assert!(answer.contains(code), "{way} did not refuse {arguments} with {code}: {answer}");
        }
        assert_eq!(fixture.effects(), before);
    };
    refuse_everywhere(json!({"amount": "much"}), "invalid_arguments");
    refuse_everywhere(json!({"amount": 201}), "policy_denied");
    refuse_everywhere(json!({"amount": 101}), "budget_exceeded");
    // The budget cannot count this amount.
    refuse_everywhere(json!({"amount": -1}), "invalid_arguments");
    // The policy cannot be evaluated without an amount.
    refuse_everywhere(json!({}), "policy_denied");
    gateway.post("/skills/up:write/disable", json!({})).ok();
    refuse_everywhere(json!({"amount": 1}), "skill_unavailable");
    gateway.post("/skills/up:write/enable", json!({})).ok();

    // Each way does reach the skill, and the record is there by the time that the answer is.
    let successes = "SELECT id FROM invocations WHERE skill = 'up:write' AND status = 'success'";
    for (count, (way, call)) in (1..).zip(WAYS_IN) {
        let answer = call(&fresh(), json!({"amount": count}));
        assert_eq!((site.sql(successes).len(), fixture.effects().len()), (count, count), "{way}: {answer}");
    }
    has!(gateway.get("/budgets").ok()["items"], [{"accounts": [{"spent": 15}]}]);

    // This comes last, because a pipeline asks for a step's approval before that step meets any other guard.
    site.reconfigure(json!({"policies": [{"name": "ask", "skills": "up:write", "then": "require_approval"}]}));
    let probe = || fresh().call("up:write", json!({"amount": 201}));
    eventually("the first policy is gone", || probe().code() != "policy_denied");
    refuse_everywhere(json!({"amount": 6}), "confirmation_required");
}

fn a_write_is_recorded_before_it_starts_and_outlives_its_client(kind: Kind) {
    let fixture = kind.install(NO_HURRY);
    let (site, gateway) = (&fixture.site, fixture.start());
    let mut client = TcpStream::connect(gateway.address()).unwrap();
    let body = r#"{"skill": "up:wait", "idempotency_key": "k"}"#;
    write!(client, "POST /invoke HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    site.await_effects(1);
    let id = site.sql("SELECT id FROM invocations WHERE status = 'running'").concat();
    assert!(!id.is_empty(), "the write has started with no record");
    drop(client);
    // A cancellation, which must not come, gets the time to come.
    thread::sleep(Duration::from_millis(200));
    site.open_gate();
    has!(gateway.ended(&id), {"status": "success"});
    has!(gateway.key("k").run("up:wait"), {"success": true, "meta": {"replayed": true}});
    assert_eq!(fixture.effects(), ["wait"]);
}

fn a_timeout_or_a_crash_fails_only_its_own_call_and_leaves_a_write_in_doubt(kind: Kind) {
    let fixture = kind.install("2s");
    fixture.site.echo("bystander", "");
    let gateway = fixture.start();
    // This opens any session, which would otherwise count against the timeout.
    gateway.key("before").run("up:write").data();
    let timed_out = gateway.key("up:wait").run("up:wait");
    timed_out.fails(504, "timeout");
    fixture.site.open_gate();
    gateway.key("between").run("up:write").data();
    let crashed = gateway.key("up:crash").run("up:crash");
    has!(crashed, {"success": false});

    for (skill, first) in [("up:wait", timed_out), ("up:crash", crashed)] {
        has!(gateway.record(&first), {"in_doubt": kind != Kind::Prompt});
        if kind != Kind::Prompt {
            for reply in [first, gateway.key(skill).run(skill)] {
                has!(reply["error"], {"retryable": false, "details": {"may_have_run": true}});
            }
        }
    }
    // A read may be tried again.
    if kind != Kind::Prompt {
        assert_eq!(fixture.effects(), ["write", "wait", "write", "crash"]);
    }
    gateway.run("bystander").data();
    // A remote MCP server that has died is not the gateway's to start again.
    if kind != Kind::RemoteMcp {
        gateway.key("after").run("up:write").data();
    }
}

fn a_killed_gateway_leaves_doubt_and_no_process(kind: Kind) {
    let fixture = kind.install(NO_HURRY);
    let (site, arguments) = (&fixture.site, json!({"child": kind.has_processes()}));
    site.set(json!({"calls": {"lease": "3s"}}));
    let gateway = fixture.start();
    let id = gateway.key("k").start("up:wait", arguments.clone());
    site.await_effects(1);
    let processes = mcp_server::noted(site, "processes");
    assert_eq!(processes.len(), if kind.has_processes() { 2 } else { 0 });
    eventually("the skill and its child run", || processes.iter().all(is_running));
    drop(gateway);
    eventually("the skill and its child are gone", || !processes.iter().any(is_running));

    site.open_gate();
    let gateway = fixture.start();
    has!(gateway.ended(&id), {"status": "outcome_unknown", "in_doubt": true});
    let repeat = gateway.key("k").call("up:wait", arguments);
    repeat.fails(409, "outcome_unknown");
    has!(repeat["error"], {"retryable": false, "details": {"may_have_run": true}});
    // The dead gateway's lock is free again.
    gateway.key("another").run("up:wait").data();
    assert_eq!(fixture.effects(), ["wait", "wait"]);
}

fn a_bad_edit_leaves_the_last_good_revision_and_the_mount_is_never_written(kind: Kind) {
    let fixture = kind.install(NO_HURRY);
    let (site, mount) = (&fixture.site, fixture.site.path("skills"));
    let untouched = modification_times(&mount);
    let gateway = fixture.start();
    let revision = gateway.record(&gateway.key("first").run("up:write"))["revision"].take();
    assert_eq!(modification_times(&mount), untouched);

    site.file(fixture.source, "{{ (");
    let edited = modification_times(&mount);
    gateway.until("up:write", "stale");
    let serves_the_last_good = |gateway: &Gateway, key| {
        has!(gateway.record(&gateway.key(key).run("up:write")), {"status": "success", "revision": text(&revision)});
    };
    serves_the_last_good(&gateway, "second");
    // After a restart no warm process is left, so the code has to come from the snapshot.
    let gateway = gateway.restart();
    gateway.until("up:write", "stale");
    serves_the_last_good(&gateway, "third");
    assert_eq!(fixture.effects(), ["write"; 3]);
    assert_eq!(modification_times(&mount), edited);
}

/// When a path and all below it were last changed. A file that came and went shows in its directory's time.
fn modification_times(path: &Path) -> BTreeMap<PathBuf, SystemTime> {
    let below = fs::read_dir(path).into_iter().flatten().flat_map(|entry| modification_times(&entry.unwrap().path()));
    below.chain([(path.into(), path.metadata().unwrap().modified().unwrap())]).collect()
}
