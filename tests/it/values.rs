//! The values and exceptions of existing code, as a model gets them.

use std::process::Command;

use crate::support::*;

/// The error of a read whose `run` is `body`.
fn raised(body: &str) -> Value {
    let reply = Site::new().python("fail", "readonly: true", body).start().run("fail");
    reply.fails(200, "skill_error");
    reply["error"].clone()
}

#[test]
fn a_model_reads_the_members_of_an_exception_group() {
    // Python 3.11 has the class itself. Before that, libraries bring one of this shape.
    let group = |members: &str| {
        let class = "class ExceptionGroup(Exception):\n    \
                     def __init__(self, *parts):\n        self.message, self.exceptions = parts";
        raised(&format!(
            "{class}\ndef tasks(*all): return ExceptionGroup('unhandled errors in a TaskGroup', all)\n{members}"
        ))
    };
    has!(group("raise tasks(tasks(ValueError('no such order')), ValueError('no such order'))"), {
        "message": "no such order", "details": {"exception": "ValueError"}
    });
    has!(group("raise tasks(ValueError('a'), tasks(KeyError('b')))"), {
        "message": "2 errors: ValueError: a; KeyError: 'b'"
    });
    has!(group("raise ExceptionGroup('bad rows', [ValueError('a')])"), {"message": "bad rows: a"});
    has!(group("it = tasks(ValueError('a'))\nraise OSError(f'sync: {it}') from it"), {"message": "sync: a"});
}

#[test]
fn a_commands_error_is_the_last_member_of_its_group_and_not_the_frame() {
    let traceback = "  +-+---------------- 1 ----------------\n    | ValueError: no such order\n    +----------\n";
    let site = Site::new();
    site.write("skills/fail/traceback", traceback).shell("fail", "", "cat traceback >&2; exit 1");
    says!(site.start().run("fail").fails(200, "skill_error"), "code 1: ValueError: no such order");
}

#[test]
fn a_result_whose_conversion_fails_is_not_taken_for_a_failed_write() {
    let site = Site::new();
    let body = "effect()\nclass Odd:\n    def tolist(self): raise ValueError('no way')\nreturn Odd()";
    let gateway = site.python("pay", "readonly: false", body).start();
    says!(gateway.key("k").run("pay").fails(502, "invalid_output"), "The skill ran", "no way");
    assert_eq!(site.effects().len(), 1);
}

mod system {
    use super::*;

    const PACKAGES: [&str; 7] = [
        "numpy==2.4.6",
        "pandas==3.1.2",
        "polars==2.2.0",
        "pyarrow==27.0.0",
        "pydantic==2.14.4",
        "anyio==4.17.0",
        "scipy==1.17.1",
    ];

    fn site_with_packages() -> Site {
        let uv = programs::require("uv");
        let dir = programs::installed(&format!("{} {PACKAGES:?}", programs::python()), |dir| {
            programs::run(Command::new(programs::python()).args(["-m", "venv", "--without-pip"]).arg(dir));
            programs::run(Command::new(uv).args(["pip", "install", "--quiet"]).args(PACKAGES).env("VIRTUAL_ENV", dir));
        });
        Site::new().set(json!({"workers": {"python": dir.join("bin/python"), "start_timeout": "80s"}})).clone()
    }

    #[test]
    #[ignore = "needs uv and the network once; run with `cargo test-system`"]
    fn scientific_values_and_models_become_the_right_json_or_are_refused() {
        let site = site_with_packages();
        site.write("skills/give/run.py", fs::read(format!("{ROOT}/tests/skills/scientific_values.py")).unwrap());
        let gateway = site.manifest("give", "readonly: true").start();
        let cases = gateway.run("give").data();
        assert!(cases[0].as_object().unwrap().len() > 30);
        for (name, expected) in cases[0].as_object().unwrap() {
            assert_eq!(gateway.call("give", json!({"name": name})).data(), *expected, "{name}");
        }
        for (name, part) in cases[1].as_object().unwrap() {
            says!(gateway.call("give", json!({"name": name})).fails(502, "invalid_output"), text(part));
        }
    }

    #[test]
    #[ignore = "needs uv, Python 3.11 and the network once; run with `cargo test-system`"]
    fn an_error_inside_real_task_groups_reaches_the_model_and_keeps_its_doubt() {
        let site = site_with_packages();
        let code = "
            import asyncio, anyio
            async def fail(params):
                raise TimeoutError('no answer') if params else ValueError('no such order')
            async def inner(params):
                async with anyio.create_task_group() as group:
                    group.start_soon(fail, params)
            async def run(params):
                async with asyncio.TaskGroup() as group:
                    group.create_task(asyncio.sleep(60))
                    group.create_task(inner(params))";
        let gateway = site.file("order/run.py", code).manifest("order", "").start();
        has!(gateway.run("order")["error"], {"message": "no such order", "details": {"exception": "ValueError"}});
        let timed_out = gateway.call("order", json!({"slow": true}));
        says!(timed_out["error"]["message"], "no answer");
        says!(timed_out["error"], r#""may_have_run":true"#);
    }

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn a_model_reads_the_causes_and_members_of_a_node_error() {
        programs::require("node");
        let site = Site::new();
        site.file("fail/run.js", "exports.run = async (params) => eval(params.code)")
            .manifest("fail", "readonly: true");
        let gateway = site.start();
        for (code, message) in [
            ("Promise.any([Promise.reject(Error('a')), Promise.reject('b')])", "All promises were rejected: a; b"),
            (
                "throw Error('lookup failed', {cause: AggregateError([Error('no such order')])})",
                "lookup failed: no such order",
            ),
            ("throw Error('failed: why', {cause: Error('why')})", "failed: why"),
            ("const loop = Error('again'); loop.cause = loop; throw loop", "again"),
        ] {
            assert_eq!(gateway.call("fail", json!({"code": code})).fails(200, "skill_error"), message);
        }
    }
}
