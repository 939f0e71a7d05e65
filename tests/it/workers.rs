//! Python workers: warm, bounded, and harmless to others when their skill misbehaves.

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

#[test]
fn a_worker_stays_warm_and_is_reaped_when_idle() {
    let site = Site::new();
    let gateway = site.python("pid", "readonly: true", "return os.getpid()").start();
    assert_eq!(gateway.run("pid").data(), gateway.run("pid").data());
    site.set(json!({"workers": {"idle_timeout": "200ms"}}));
    let gateway = gateway.restart();
    let pid = gateway.run("pid").data();
    eventually("the worker is reaped", || !is_running(&pid));
    assert_ne!(gateway.run("pid").data(), pid);
}

#[test]
fn workers_are_bounded_per_skill_and_overall() {
    let site = Site::new();
    for name in ["a", "b", "c", "d", "e"] {
        site.python(name, "readonly: true", "time.sleep(0.05); return os.getpid()");
    }
    let gateway = site.set(json!({"workers": {"per_skill": 2, "max": 3}})).start();
    let pids = together(10, |_| gateway.run("a").data().to_string());
    assert!(pids.iter().collect::<std::collections::HashSet<_>>().len() <= 2, "{pids:?}");
    let pids = together(5, |n| gateway.run(["a", "b", "c", "d", "e"][n]).data());
    eventually("three are left", || pids.iter().filter(|pid| is_running(pid)).count() <= 3);
}

#[test]
fn run_takes_a_context_or_none_and_may_be_async() {
    let site = Site::new();
    site.manifest("plain", "").file("plain/run.py", "def run(params): return params");
    let code = "
        import asyncio
        async def run(params, context):
            await asyncio.sleep(0)
            with open(context['data_dir'] + '/calls', 'a') as calls: calls.write('x')
            return dict(context, calls=open(context.data_dir + '/calls').read())";
    let gateway = site.manifest("async", "").file("async/run.py", code).start();
    assert_eq!(gateway.run("plain").data(), json!({}));
    let reply = gateway.key("k").with("x-conversation-id", "c").run("async");
    let key = text(&gateway.record(&reply)["forwarded_key"]).to_owned();
    has!(reply.data(), {
        "invocation_id": reply.id(), "idempotency_key": key, "caller": "local", "project": "default",
        "conversation_id": "c", "attempt": 1, "secrets": {}, "settings": {}, "calls": "x",
    });
    site.manifest("async", "version: 2");
    gateway.reload();
    has!(gateway.run("async"), {"data": {"calls": "xx"}, "meta": {"skill_version": "2"}});
}

#[test]
fn stray_output_becomes_the_calls_logs() {
    let site = Site::new();
    let code = r#"
        import os, subprocess
        print("at import")
        def run(params):
            print("hi"); os.write(1, b"{"); os.write(2, b"oops\n")
            subprocess.run(["sh", "-c", "cat; echo child"], check=True)
            return params"#;
    let gateway = site.manifest("noisy", "").file("noisy/run.py", code).start();
    for n in 0..2 {
        let reply = gateway.call("noisy", json!({"n": n}));
        has!(gateway.record(&reply), {"result": {"n": n}, "logs": "hi\n{oops\nchild\n"});
    }
}

#[test]
fn a_timeout_kills_the_whole_process_group() {
    let site = Site::new();
    site.python(
        "worker",
        "timeout: 2s",
        "import subprocess; effect(*subprocess.Popen(['sleep', f'300.{os.getpid()}']).args[1:]); gate()",
    );
    site.shell("waits", "timeout: 2s\nretries: 0", "sleep 300.$$ & echo 300.$$ >> $OUT/effects; wait");
    let gateway = site.shell("leaves", "", "sleep 300.$$ & echo 300.$$ >> $OUT/effects; echo done").start();
    together(2, |n| gateway.run(["worker", "waits"][n]).fails(504, "timeout"));
    assert_eq!(gateway.run("leaves").data(), "done");
    for pid in site.await_effects(3) {
        eventually("the grandchild is gone", || !is_running(&pid));
    }
}

#[test]
fn floods_are_cut_at_characters_and_harm_no_other_call() {
    let site = Site::new();
    site.python("chatty", "", "print('a' * params['lead'] + '测' * 400_000); return 'done'").echo("echo", "");
    site.python("endless", "timeout: 1s", "while True: print('x' * 1000)").python("huge", "", "return 'x' * 3_000_000");
    site.shell("both", "", "head -c 1000000 /dev/zero >&2; wc -c");
    let gateway = site.set(json!({"limits": {"result": "2 MiB"}})).start();
    for lead in 0..3 {
        let logs = gateway.record(&gateway.call("chatty", json!({"lead": lead})))["logs"].take();
        says!(logs, "limits.logs");
        assert!(text(&logs).len() < 66_000 && !text(&logs).contains('\u{FFFD}'));
    }
    gateway.run("endless").fails(504, "timeout");
    says!(gateway.run("huge").fails(502, "invalid_output"), "The skill ran", "limits.result");
    assert_eq!(gateway.call("both", json!({"s": "x".repeat(1_000_000)})).data(), 1_000_009);
    gateway.run("echo").data();
}

#[test]
fn values_convert_by_the_documented_rule_or_name_their_field() {
    let body = "
        import dataclasses, datetime, decimal, enum, pathlib, uuid
        return eval(params['code'])";
    let gateway = Site::new().python("give", "readonly: true", body).start();
    let give = |code: &str| gateway.call("give", json!({"code": code}));
    for (code, expected) in [
        ("datetime.date(2024, 2, 29)", json!("2024-02-29")),
        ("datetime.timedelta(milliseconds=1500)", json!(1.5)),
        ("decimal.Decimal('1.10')", json!("1.10")),
        ("{3, 1}", json!([1, 3])),
        ("b'\\xff'", json!("/w==")),
        ("{1: (2, pathlib.Path('a'))}", json!({"1": [2, "a"]})),
        ("enum.Enum('E', 'a').a", json!(1)),
        ("dataclasses.make_dataclass('P', ['x'])(1)", json!({"x": 1})),
    ] {
        assert_eq!(give(code).data(), expected, "{code}");
    }
    says!(give("{'rows': [{'x': float('nan')}]}").fails(502, "invalid_output"), "The skill ran", "`/rows/0/x` is NaN");
    says!(give("{'f': open}").fails(502, "invalid_output"), "`/f`");
    says!(give("eval('[' * 70 + ']' * 70)").fails(502, "invalid_output"), "limits.nesting");
    says!(give("sys.exit(3)").fails(200, "skill_error"), "exit(3)");
}

#[test]
fn skills_do_not_share_modules() {
    let site = Site::new();
    for name in ["a", "b"] {
        site.python(name, "", "import utils; return utils.NAME")
            .file(&format!("{name}/utils.py"), &format!("NAME = '{name}'"));
    }
    site.python("c", "", "import datetime, json; return [json.NAME, datetime.date(2024, 1, 2)]");
    let gateway = site.file("c/json.py", "NAME = 'own'").start();
    assert_eq!(["a", "b", "a"].map(|name| gateway.run(name).data()), ["a", "b", "a"]);
    assert_eq!(gateway.run("c").data(), json!(["own", "2024-01-02"]));
}

#[test]
fn a_worker_that_died_while_idle_costs_a_write_nothing() {
    let site = Site::new();
    let gateway = site.python("write", "", "effect(); return os.getpid()").start();
    let pid = gateway.run("write").data();
    kill_process(Pid::from_raw(pid.as_i64().unwrap() as i32).unwrap(), Signal::KILL).unwrap();
    eventually("it is dead", || !is_running(&pid));
    assert_ne!(gateway.run("write").data(), pid);
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn a_crash_loop_backs_off() {
    let site = Site::new();
    let gateway = site.python("crash", "", "effect(); os._exit(1)").echo("echo", "").start();
    let mut replies = (0..60).map(|n| gateway.call("crash", json!({"n": n})));
    let paused = replies.find(|reply| reply.code() != "skill_crashed").unwrap();
    says!(paused.fails(503, "skill_unavailable"), "keeps crashing");
    assert!(paused.header("retry-after").is_some());
    has!(gateway.record(&paused), {"executed": false});
    gateway.run("echo").data();
}

#[test]
fn a_hangup_ends_neither_the_gateway_nor_its_calls() {
    let site = Site::new();
    let gateway = site.python("slow", "", "effect(); gate(); return 'done'").start();
    let id = gateway.start("slow", json!({}));
    site.await_effects(1);
    gateway.signal(Signal::HUP);
    eventually("the signal is logged", || {
        assert!(is_running(gateway.pid()), "the gateway ended");
        gateway.log().contains("SIGHUP")
    });
    site.open_gate();
    has!(gateway.ended(&id), {"status": "success"});
    gateway.get("/readyz").ok();
    assert_eq!(gateway.run("slow").data(), "done");
    gateway.stop();
}

#[test]
fn a_worker_that_lost_its_directories_is_replaced() {
    let site = Site::new();
    let uses_all = "
        for folder in context['data_dir'], os.environ['TMPDIR']: open(folder + '/file', 'w').close()
        open('run.py').close()
        return os.getpid()";
    let gateway = site.python("a", "readonly: true", uses_all).start();
    for dir in ["data", "scratch", "runners", "snapshots"] {
        let old = gateway.run("a").data();
        remove_while_in_use(&site.path(".skillgate").join(dir));
        eventually(&format!("a new worker serves after the loss of {dir}"), || {
            let reply = gateway.run("a");
            reply["success"] == true && reply.data() != old
        });
        eventually("the old worker has ended", || !is_running(&old));
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn deleted_runners_come_back() {
        programs::require("node");
        let site = Site::new();
        site.echo("python", "").manifest("node", "").file("node/run.js", "exports.run = params => params");
        let gateway = site.start();
        fs::remove_dir_all(site.path(".skillgate/runners")).unwrap();
        for skill in ["python", "node"] {
            assert_eq!(gateway.call(skill, json!({"a": 1})).data(), json!({"a": 1}));
        }
    }
}
