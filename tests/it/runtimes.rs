//! Node workers, commands and output schemas.

use crate::support::*;

#[test]
fn a_command_reads_json_and_prints_json_or_text() {
    let site = Site::new();
    site.shell("json", "", "cat; echo note >&2").shell("text", "", "echo 库存充足").shell(
        "cut",
        "",
        "printf '{\"a\": '",
    );
    site.shell("fails", "", "echo 'no such order' >&2; exit 4");
    site.manifest("bundled", "run: {command: [./lookup, --json]}").file("bundled/lookup", "#!/bin/sh\necho \"$1\"");
    let gateway = site.manifest("absent", "run: {command: [not-a-program]}").start();
    has!(gateway.record(&gateway.call("json", json!({"a": [1]}))), {"result": {"a": [1]}, "logs": "note\n"});
    assert_eq!((gateway.run("text").data(), gateway.run("bundled").data()), ("库存充足".into(), "--json".into()));
    gateway.run("cut").fails(502, "invalid_output");
    let failed = gateway.run("fails");
    says!(failed.fails(200, "skill_error"), "no such order");
    has!(failed["error"]["details"], {"exit_code": 4});
    has!(gateway.skill("absent"), {"status": "unavailable", "diagnostics": [{"rule": "missing-program"}]});
}

#[test]
fn a_result_must_fit_its_output_schema() {
    let gateway = Site::new()
        .echo("stock", "output: {type: object, required: [left], properties: {left: {type: integer}}}")
        .start();
    gateway.call("stock", json!({"left": 3})).data();
    says!(gateway.call("stock", json!({"left": "3"})).fails(502, "invalid_output"), "The skill ran", "`left`");
}

#[cfg(target_os = "linux")]
#[test]
fn commands_leave_no_zombies_or_descriptors() {
    let gateway = Site::new().shell("orphans", "", "sleep 0.1 & exit 0").start();
    let proc = format!("/proc/{}", gateway.pid());
    let held = || {
        let threads = fs::read_dir(format!("{proc}/task")).unwrap().flatten();
        let children = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
        let links =
            fs::read_dir(format!("{proc}/fd")).unwrap().flatten().filter_map(|fd| fs::read_link(fd.path()).ok());
        let pipes = links.filter(|link| link.to_string_lossy().starts_with("pipe:"));
        (children.map(|pids| pids.split_whitespace().count()).sum::<usize>(), pipes.count())
    };
    let before = held();
    together(4, |_| (0..25).for_each(|_| _ = gateway.run("orphans").data()));
    eventually("all is given back", || held() == before);
}

#[test]
fn a_command_whose_program_was_killed_is_in_doubt() {
    let gateway = Site::new().manifest("pay", "run: {command: [sh, -c, 'sh -c \"kill -9 \\$\\$\"; exit $?']}").start();
    has!(gateway.run("pay")["error"], {"code": "skill_crashed", "details": {"may_have_run": true}});
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn node_workers_stay_warm_in_both_module_systems() {
        programs::require("node");
        let site = Site::new();
        let body = "{ console.log('hi'); return {calls: ++calls, params, project: context.project}; }";
        site.manifest("common", "")
            .file("common/run.js", &format!("let calls = 0; exports.run = (params, context) => {body}"));
        site.manifest("module", "")
            .file("module/run.mjs", &format!("let calls = 0; export async function run(params, context) {body}"));
        let gateway = site.start();
        let arguments = parse(r#"{"id": 18446744073709551617, "s": "库存😀\u0000"}"#);
        for (name, calls) in [("common", 1), ("module", 1), ("common", 2), ("module", 2)] {
            let reply = gateway.call(name, arguments.clone());
            has!(gateway.record(&reply), {"result": {"calls": calls, "params": arguments, "project": "default"}, "logs": "hi\n"});
        }
    }

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn node_faults_are_explained() {
        programs::require("node");
        let site = Site::new();
        site.manifest("give", "").file("give/run.js", "exports.run = (params) => eval(params.code)");
        site.manifest("syntax", "").file("syntax/run.mjs", "\n\nconst a = 1;\nexport function run( {");
        let gateway = site.manifest("missing", "").file("missing/run.js", "require('left-pad')").start();
        let give = |code: &str| gateway.call("give", json!({"code": code}));
        assert_eq!(
            give("[new Date(0), new Set([1]), new Map([['a', 2n]])]").data(),
            json!(["1970-01-01T00:00:00.000Z", [1], {"a": 2}])
        );
        assert_eq!(give("throw new Error('no')").fails(200, "skill_error"), "no");
        says!(give("({x: NaN})").fails(502, "invalid_output"), "`/x` is NaN");
        give("process.exit(1)").fails(502, "skill_crashed");
        has!(gateway.skill("syntax"), {"status": "unavailable", "diagnostics": [{"file": "run.mjs"}]});
        says!(gateway.skill("missing")["diagnostics"], "`left-pad`", "package.json");
    }
}
