//! `calls_per_worker`: many calls in one process, each with its own logs, context, timeout and outcome.

use std::collections::HashSet;

use crate::support::*;

/// The three fixtures are the same skill. A call does the `steps` in its arguments, and returns who it was.
const PYTHON_HELPERS: &str = r#"
import asyncio, contextlib, contextvars, gc, io, logging, os, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
logging.basicConfig(format="%(message)s")
POOL = ThreadPoolExecutor(1)
if os.path.exists("$OUT/slow import"): time.sleep(2.5)
def effect(line):
    with open("$OUT/effects", "a") as effects: effects.write(f"{line}\n")
def is_open(gate): return os.path.exists(f"$OUT/{gate}")
def block(gate):
    while not is_open(gate): time.sleep(0.01)
def print_later(name):
    block("later"); print(f"<{name} later>"); effect("printed later")
def common(step, name, context):
    if step == "effect": effect(name)
    elif step == "print":
        print(f"<{name}>"); logging.warning(f"<{name} logging>")
        thread = threading.Thread(target=print, args=[f"<{name} thread>"]); thread.start(); thread.join()
        POOL.submit(print, f"<{name} job>").result()
    elif step == "secret": print(context.secrets["TOKEN"])
    elif step == "print later": threading.Thread(target=print_later, args=[name]).start()
    elif step == "redirect":
        with contextlib.redirect_stdout(io.StringIO()) as caught: print(name); effect(name); block("gate")
        print(repr(caught.getvalue()))
    elif step == "unowned": contextvars.Context().run(threading.Thread(target=print_later, args=[name]).start)
    elif step == "hand over":
        contextvars.Context().run(threading.Thread(target=common, args=["block", name, context]).start)
    elif step == "descriptor": os.write(1, f"<{name} descriptor>".encode())
    elif step == "raise": raise ValueError(f"<{name} raised>")
    elif step == "crash": os._exit(3)
    elif step == "crash once" and context.attempt == 1: os._exit(3)
    elif step == "block": effect(os.getpid()); block("unblock"); effect(f"{name} went on")
def result(params, context, nested):
    padding = "x" * 3_000_000 if "large" in params["steps"] else ""
    return {"pid": os.getpid(), "name": params["name"], "id": context.invocation_id, "user": context.conversation_id,
            "trace": context.get("traceparent"), "nested": nested, "padding": padding}
"#;

const ASYNC_PYTHON: &str = r#"
KEPT = []
async def wait(gate):
    while not is_open(gate): await asyncio.sleep(0.01)
async def fail(name): raise ValueError(f"<{name} abandoned>")
async def run(params, context):
    name, nested = params["name"], None
    for step in params["steps"]:
        if step == "gate": await wait("gate")
        elif step == "hang":
            effect(os.getpid())
            try: await wait("never")
            finally: effect("cleaned up")
        elif step == "block": await asyncio.to_thread(common, step, name, context)
        elif step == "block the loop": common("block", name, context)
        elif step == "child": await asyncio.create_subprocess_exec("sleep", mark := f"300.{os.getpid()}"); effect(mark); await wait("never")
        elif step == "abandon": gc.disable(); cycle = [asyncio.create_task(fail(name))]; cycle.append(cycle)
        elif step == "keep": KEPT.append(asyncio.create_task(fail(name))); await asyncio.sleep(0)
        elif step == "collect": KEPT.clear(); gc.collect()
        elif step == "share":
            KEPT[:] = KEPT or [asyncio.create_task(wait("never"))]
            effect(name); await KEPT[0]
        elif step == "wait": await wait("never")
        elif step == "nested":
            envelopes = await asyncio.gather(*(context.call("echo", {"name": name, "n": n}) for n in range(40)))
            nested = [envelope.data for envelope in envelopes]
        elif step == "no await": context.call("echo", {}).data
        else: common(step, name, context)
    return result(params, context, nested)
"#;

const PLAIN_PYTHON: &str = r#"
def run(params, context):
    name, nested = params["name"], None
    for step in params["steps"]:
        if step == "gate": block("gate")
        elif step == "nested": nested = [context.call("echo", {"name": name, "n": n}).data for n in range(40)]
        else: common(step, name, context)
    return result(params, context, nested)
"#;

const NODE: &str = r#"
const fs = require("node:fs"), { setTimeout: sleep } = require("node:timers/promises");
if (fs.existsSync("$OUT/slow import")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2500);
const effect = (line) => fs.appendFileSync("$OUT/effects", `${line}\n`);
const wait = async (gate, signal) => { while (!fs.existsSync(`$OUT/${gate}`)) await sleep(10, null, { signal }); };
const printLater = (name) => wait("later").then(() => { console.log(`<${name} later>`); effect("printed later"); });
const startUnowned = require("node:async_hooks").AsyncResource.bind(printLater);
exports.run = async ({ name, steps }, context) => {
  let nested = null;
  for (const step of steps) {
    if (step === "effect") effect(name);
    else if (step === "gate") await wait("gate");
    else if (step === "print") {
      console.log(`<${name}>`); console.error(`<${name} logging>`);
      await new Promise((done) => setTimeout(() => process.stdout.write(`<${name} thread>\n`, done)));
      await sleep(1).then(() => console.log(`<${name} job>`));
    } else if (step === "secret") console.log(context.secrets.TOKEN);
    else if (step === "print later") printLater(name);
    else if (step === "descriptor") fs.writeSync(1, `<${name} descriptor>`);
    else if (step === "raise") throw new Error(`<${name} raised>`);
    else if (step === "crash" || (step === "crash once" && context.attempt === 1)) process.exit(3);
    else if (step === "uncaught") { setTimeout(() => { throw new Error(`<${name} uncaught>`); }); await wait("never"); }
    else if (step === "block") { effect(process.pid); await wait("unblock"); effect(`${name} went on`); }
    else if (step === "hang") {
      // The second promise is rejected too, and nothing handles that.
      const waits = [wait("never", context.signal), wait("never", context.signal)];
      effect(process.pid);
      await waits[0].finally(() => effect("cleaned up"));
    } else if (step === "unowned") startUnowned(name);
    else if (step === "nested") {
      const calls = Array.from({ length: 40 }, (_, n) => context.call("echo", { name, n }));
      nested = (await Promise.all(calls)).map((envelope) => envelope.data);
    }
  }
  return { pid: process.pid, name, id: context.invocation_id, user: context.conversation_id, trace: context.traceparent,
           nested, padding: steps.includes("large") ? "x".repeat(3_000_000) : "" };
};
"#;

#[derive(Clone, Copy)]
pub enum Style {
    Async,
    Threads,
    Node,
}

/// A site whose skill `s` has these keys, and eight calls per worker unless they say otherwise.
pub fn site(style: Style, keys: &str) -> Site {
    with_skill(Site::new(), style, keys)
}

pub fn with_skill(site: Site, style: Style, keys: &str) -> Site {
    match style {
        Style::Async => site.file("s/run.py", &[PYTHON_HELPERS, ASYNC_PYTHON].concat()),
        Style::Threads => site.file("s/run.py", &[PYTHON_HELPERS, PLAIN_PYTHON].concat()),
        Style::Node => {
            programs::require("node");
            site.file("s/run.js", NODE)
        }
    };
    let calls_per_worker = if keys.contains("calls_per_worker") { "" } else { "calls_per_worker: 8" };
    site.manifest("s", &format!("{keys}\n{calls_per_worker}")).echo("echo", "");
    site
}

pub fn steps(name: impl ToString, steps: &[&str]) -> Value {
    json!({"name": name.to_string(), "steps": steps})
}

/// Calls `s` with a limit of its own, so that the calls beside it have all the time they need.
fn time_out(gateway: &Gateway, arguments: Value) -> Reply {
    gateway.post("/invoke", json!({"skill": "s", "arguments": arguments, "timeout_ms": 1000}))
}

fn each_call_keeps_what_is_its_own(style: Style) {
    let site = site(style, "readonly: true\nsecrets: [TOKEN]");
    site.env("TOKEN", "a-secret-token").set(json!({"secrets": [{"name": "TOKEN", "env": "TOKEN", "skills": "*"}]}));
    let gateway = site.set(json!({"limits": {"result": "2 MiB"}})).start();
    let ended = gateway.call("s", steps("ended", &["print later"]));
    let trace = |n: usize| format!("00-{:032x}-00f067aa0ba902b7-01", n + 1);
    let replies = thread::scope(|scope| {
        scope.spawn(|| {
            site.await_effects(8);
            site.write("out/later", "").await_effects(9);
            site.open_gate();
        });
        together(8, |n| {
            let last = ["raise", "large"].get(n).unwrap_or(&"nested");
            let client = gateway.with("x-conversation-id", &n.to_string()).with("traceparent", &trace(n));
            client.call("s", steps(n, &["print", "descriptor", "effect", "gate", "print", "secret", last]))
        })
    });
    for (n, reply) in replies.iter().enumerate() {
        let logs = gateway.record(reply)["logs"].take();
        let printed = format!("<{n}>\n<{n} logging>\n<{n} thread>\n<{n} job>\n").repeat(2) + "***\n";
        let traceback = text(&logs).strip_prefix(&printed).unwrap_or_else(|| panic!("call {n} has the logs {logs}"));
        assert_eq!(traceback.is_empty(), n != 0, "{logs}");
        match n {
            0 => says!(traceback, reply.fails(200, "skill_error"), "<0 raised>"),
            1 => says!(reply.fails(502, "invalid_output"), "limits.result"),
            _ => {
                let nested = Vec::from_iter((0..40).map(|nth| json!({"name": n.to_string(), "n": nth})));
                has!(reply.data(), {
                    "pid": ended.data()["pid"], "id": reply.id(), "user": n.to_string(), "trace": trace(n), "nested": nested,
                });
                let sql = format!("SELECT conversation_id FROM invocations WHERE parent_id = '{}'", reply.id());
                assert_eq!(site.sql(&sql), vec![n.to_string(); 40]);
            }
        }
    }
    has!(gateway.record(&ended), {"logs": null});
}

fn a_lone_call_gets_nothing_of_an_earlier_one(style: Style) {
    let site = site(style, "readonly: true\ncalls_per_worker: 1");
    let gateway = site.start();
    gateway.call("s", steps("first", &["print", "print later"])).data();
    gateway.call("s", steps("nobody", &["unowned"])).data();
    let second = gateway.start("s", steps(2, &["effect", "gate", "print", "descriptor"]));
    site.await_effects(1);
    site.write("out/later", "").await_effects(3);
    site.open_gate();
    has!(gateway.ended(&second), {"logs": "<nobody later>\n<2>\n<2 logging>\n<2 thread>\n<2 job>\n<2 descriptor>"});
}

fn a_timeout_cancels_only_its_call(style: Style) {
    let site = site(style, "readonly: true");
    let gateway = site.set(json!({"workers": {"per_skill": 1}})).start();
    let other = gateway.start("s", steps("other", &["effect", "gate"]));
    site.await_effects(1);
    let timed_out = time_out(&gateway, steps("slow", &["print", "hang"]));
    timed_out.fails(504, "timeout");
    says!(gateway.record(&timed_out)["logs"], "<slow job>");
    let effects = site.await_effects(3);
    assert_eq!(effects[2], "cleaned up");
    assert_eq!(gateway.call("s", steps("next", &[])).data()["pid"].to_string(), effects[1]);
    site.open_gate();
    has!(gateway.ended(&other), {"status": "success", "attempts": 1, "logs": null});
}

fn a_call_that_will_not_stop_retires_its_worker(style: Style, step: &str) {
    let site = site(style, "readonly: true");
    let gateway = site.set(json!({"workers": {"per_skill": 1}})).start();
    let other = gateway.start("s", steps("other", &["effect", "gate"]));
    site.await_effects(1);
    time_out(&gateway, steps("stuck", &[step])).fails(504, "timeout");
    let (stuck_pid, next_pid) = (&site.effects()[1], gateway.call("s", steps("next", &[])).data()["pid"].take());
    assert!(is_running(stuck_pid));
    site.open_gate();
    let other = gateway.ended(&other);
    has!(other, {"status": "success", "attempts": 1});
    assert_ne!(other["result"]["pid"], next_pid);
    eventually("the stuck process is gone", || !is_running(stuck_pid));
}

fn after_a_crash_reads_are_retried(style: Style) {
    let site = site(style, "readonly: true");
    let gateway = site.start();
    let others = [0, 1, 2].map(|n| gateway.start("s", steps(n, &["effect", "gate"])));
    site.await_effects(3);
    has!(gateway.call("s", steps("crasher", &["crash once"])), {"success": true, "meta": {"attempts": 2}});
    site.await_effects(6);
    // From here on a worker takes longer to start than a call would wait for a busy one, as with a large library.
    site.write("out/slow import", "");
    // This call crashes on every attempt. The others have then been in two crashes, and get workers of their own.
    says!(gateway.call("s", steps("poison", &["crash"])).fails(502, "skill_crashed"), "code 3");
    site.await_effects(9);
    site.open_gate();
    let records = others.map(|id| gateway.ended(&id));
    records.iter().for_each(|record| has!(record, {"status": "success", "attempts": 3}));
    assert_eq!(HashSet::<_>::from_iter(records.iter().map(|record| &record["result"]["pid"])).len(), 3);
}

fn after_a_crash_writes_are_in_doubt(style: Style, step: &str) -> Value {
    let site = site(style, "readonly: false\nconcurrency: 8");
    let gateway = site.start();
    let others = [0, 1].map(|n| gateway.key(&n.to_string()).start("s", steps(n, &["print", "effect", "gate"])));
    site.await_effects(2);
    let crashed = gateway.key("crasher").call("s", steps("crasher", &[step]));
    crashed.fails(502, "skill_crashed");
    for (n, id) in others.iter().enumerate() {
        let logs = format!("<{n}>\n<{n} logging>\n<{n} thread>\n<{n} job>\n");
        has!(gateway.ended(id), {"status": "skill_crashed", "in_doubt": true, "attempts": 1, "logs": logs});
    }
    has!(gateway.key("0").call("s", steps(0, &["print", "effect", "gate"])), {"meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 2);
    gateway.record(&crashed)
}

#[test]
fn each_task_keeps_its_own_logs_context_trace_nested_calls_and_outcome() {
    each_call_keeps_what_is_its_own(Style::Async);
}

#[test]
fn each_thread_keeps_its_own_logs_context_trace_nested_calls_and_outcome() {
    each_call_keeps_what_is_its_own(Style::Threads);
}

#[test]
fn with_one_call_per_worker_an_earlier_calls_thread_prints_into_no_record() {
    a_lone_call_gets_nothing_of_an_earlier_one(Style::Threads);
}

#[test]
fn the_exception_of_an_abandoned_task_reaches_no_other_record() {
    for keys in ["readonly: true", "readonly: true\ncalls_per_worker: 1"] {
        let gateway = site(Style::Async, keys).start();
        gateway.call("s", steps("first", &["abandon", "keep"])).data();
        has!(gateway.record(&gateway.call("s", steps("second", &["collect"]))), {"status": "success", "logs": null});
    }
}

#[test]
fn a_redirection_catches_only_its_own_calls_output() {
    let site = site(Style::Threads, "readonly: true");
    let gateway = site.start();
    let redirecting = gateway.start("s", steps("own", &["redirect"]));
    site.await_effects(1);
    says!(gateway.record(&gateway.call("s", steps("other", &["print"])))["logs"], "<other>");
    site.open_gate();
    has!(gateway.ended(&redirecting), {"logs": "'own\\n'\n"});
}

#[test]
fn a_write_whose_shared_task_another_calls_timeout_has_cancelled_is_in_doubt() {
    let site = site(Style::Async, "readonly: false\nconcurrency: 8\ntimeout: 3s");
    let gateway = site.start();
    gateway.key("first").start("s", steps("first", &["share"]));
    site.await_effects(1);
    // The second call must still have time left when the first has none.
    thread::sleep(Duration::from_secs(1));
    let second = gateway.key("second").call("s", steps("second", &["share"]));
    has!(gateway.record(&second), {"in_doubt": true, "error": {"details": {"exception": "CancelledError"}}});
}

#[test]
fn a_call_that_was_alone_gets_the_last_words_of_its_worker() {
    let gateway = site(Style::Threads, "").start();
    has!(gateway.record(&gateway.call("s", steps("a", &["descriptor", "crash"]))), {"logs": "<a descriptor>"});
}

#[test]
fn a_skills_own_module_may_have_the_name_of_one_that_the_worker_uses() {
    let site = Site::new();
    site.python("s", "calls_per_worker: 2", "import queue; return queue.NAME").file("s/queue.py", "NAME = 'own'");
    assert_eq!(site.start().run("s").data(), "own");
}

#[test]
fn a_nested_call_that_is_not_awaited_says_so() {
    let gateway = site(Style::Async, "readonly: true").start();
    says!(gateway.call("s", steps("a", &["no await"])).fails(200, "skill_error"), "await context.call");
}

#[test]
fn a_timeout_cancels_its_own_task_and_keeps_the_worker() {
    a_timeout_cancels_only_its_call(Style::Async);
}

#[test]
fn a_stuck_thread_retires_its_worker() {
    a_call_that_will_not_stop_retires_its_worker(Style::Threads, "block");
}

#[test]
fn a_task_that_leaves_a_thread_or_a_process_behind_retires_its_worker() {
    together(2, |n| a_call_that_will_not_stop_retires_its_worker(Style::Async, ["block", "child"][n]));
}

#[test]
fn after_a_crash_reads_are_retried_and_one_bad_input_fails_alone() {
    together(2, |n| after_a_crash_reads_are_retried([Style::Async, Style::Threads][n]));
}

#[test]
fn after_a_crash_started_writes_are_in_doubt() {
    together(2, |n| after_a_crash_writes_are_in_doubt([Style::Async, Style::Threads][n], "crash"));
}

#[test]
fn a_write_that_a_dead_worker_never_read_runs_in_another() {
    let site = site(Style::Async, "readonly: false\nconcurrency: 8");
    let gateway = site.start();
    let started = gateway.key("started").start("s", steps("started", &["block the loop"]));
    let pid = site.await_effects(1)[0].parse().unwrap();
    let unread = gateway.key("unread").start("s", steps("unread", &["effect"]));
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), rustix::process::Signal::KILL).unwrap();
    has!(gateway.ended(&started), {"in_doubt": true});
    has!(gateway.ended(&unread), {"status": "success", "attempts": 1});
    assert_eq!(site.effects()[1..], ["unread"]);
}

#[test]
fn concurrency_and_the_order_of_writes_still_bound_the_total() {
    for (keys, at_once) in [("readonly: true\nconcurrency: 3", 3), ("readonly: false", 1)] {
        let site = site(Style::Async, keys);
        let gateway = site.set(json!({"calls": {"queue_timeout": "2s"}})).start();
        (0..at_once).for_each(|n| _ = gateway.key(&n.to_string()).start("s", steps(n, &["effect", "gate"])));
        gateway.key("more").call("s", steps("more", &["effect"])).fails(503, "overloaded");
        assert_eq!(site.await_effects(at_once).len(), at_once);
    }
}

#[test]
fn a_thousand_calls_wait_at_once_with_the_default_settings() {
    let site = site(Style::Async, "readonly: true\ncalls_per_worker: 256");
    let code = "
        import asyncio, os
        async def run(params):
            open('$OUT/effects', 'a').write('waiting\\n')
            while not os.path.exists('$OUT/gate'): await asyncio.sleep(0.5)
            return os.getpid()";
    let gateway = site.file("s/run.py", code).start();
    let turns = thread::scope(|scope| {
        scope.spawn(|| {
            site.await_effects(1024);
            site.open_gate();
        });
        together(8, |_| each(&gateway.turn(&vec![("s", json!({})); 128]).ok()["results"], "/data"))
    });
    let pids: HashSet<_> = turns.iter().flat_map(items).map(|pid| pid.as_u64().unwrap()).collect();
    assert_eq!(pids.len(), 4);
}

#[test]
fn a_wait_for_a_worker_names_the_setting() {
    // The first call waits for its skill's slot, and the second for room among all the workers.
    for workers in [json!({"per_skill": 1}), json!({"max": 1})] {
        let site = site(Style::Threads, "readonly: true\ncalls_per_worker: 1");
        let gateway = site.set(json!({"workers": workers, "calls": {"queue_timeout": "300ms"}})).start();
        gateway.start("s", steps("first", &["effect", "gate"]));
        site.await_effects(1);
        says!(gateway.call("s", steps("second", &[])).fails(503, "overloaded"), "`calls_per_worker`");
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn each_node_call_keeps_its_own_logs_context_trace_nested_calls_and_outcome() {
        each_call_keeps_what_is_its_own(Style::Node);
        a_lone_call_gets_nothing_of_an_earlier_one(Style::Node);
    }

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn a_node_call_is_cancelled_by_its_signal_or_else_retires_its_worker() {
        a_timeout_cancels_only_its_call(Style::Node);
        a_call_that_will_not_stop_retires_its_worker(Style::Node, "block");
    }

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn after_a_node_crash_reads_are_retried_and_started_writes_are_in_doubt() {
        after_a_crash_reads_are_retried(Style::Node);
        says!(after_a_crash_writes_are_in_doubt(Style::Node, "uncaught")["logs"], "<crasher uncaught>");
    }
}
