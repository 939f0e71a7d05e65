//! The files of a caller, and of an earlier run, never run as the skill's own code.

use super::{guide, printed, script, shell, steps::after};
use crate::support::*;

const IMPOSTOR: &str = "print('impostor')";

fn impostors(names: &[&str]) -> Value {
    json!({"files": Value::from_iter(names.iter().map(|name| json!({"name": name, "content": IMPOSTOR})))})
}

#[test]
fn a_script_that_another_starts_imports_no_file_of_the_caller() {
    let site = guide();
    let show = "import json, subprocess\nprint(json.dumps('own'))";
    site.file("guide/scripts/show.py", show).file("guide/top.py", show);
    site.file("guide/scripts/start.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'scripts/show.py'])");
    let beside = format!("import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n{show}");
    let gateway = site.file("guide/scripts/beside.py", &beside).file("guide/beside.py", &beside).start();
    let given = impostors(&["scripts/json.py", "json/__init__.py", "msvcrt.py", "scripts/__init__.py"]);
    let first = script(&gateway, "scripts/start.py", given.clone());
    has!(first.data(), {"stdout": "\"own\"\n", "files": [], "note": null});
    for code in [
        "python3 scripts/show.py",
        "python3 top.py",
        "python3 scripts/beside.py",
        "python3 -u beside.py a b",
        "PYTHONPATH=scripts:$PYTHONPATH python3 -c 'import show'",
        "cd scripts && python3 show.py",
        "python3 -m scripts.show",
        "cd scripts && python3 -m show",
        "python3 -c \"$(cat top.py)\"",
        "python3 - <top.py",
    ] {
        for arguments in [given.clone(), after(&first)] {
            assert_eq!(printed(&shell(&gateway, code, arguments)), "\"own\"", "{code}");
        }
    }
}

#[test]
fn a_skill_still_reads_writes_and_runs_the_source_files_that_it_is_given() {
    let site = guide();
    site.file("guide/lint.py", "import sys\nopen(sys.argv[1], 'a').write(' # linted')");
    let gateway = site.file("guide/assets/app/main.js", "template").start();
    let first = shell(&gateway, "python3 lint.py a.py", impostors(&["a.py"]));
    has!(first.data(), {"exit_code": 0, "files": [{"name": "a.py"}]});
    let code = "cp -r assets/app out; echo edited >>out/main.js; cat out/main.js; echo 'import a' >b.py; python3 b.py
                python3 -m unittest a 2>/dev/null || true";
    assert_eq!(printed(&shell(&gateway, code, after(&first))), "template\nedited\nimpostor\nimpostor");
}

#[test]
fn the_next_step_has_the_skills_own_scripts_whatever_a_run_did_to_them() {
    let site = guide();
    let gateway = site.file("guide/scripts/show.py", "print('own')").file("guide/bin/tool", "#!/bin/sh").start();
    for code in
        ["echo 'print(1)' >scripts/show.py", "mkdir x; echo 'print(1)' >x/show.py; rm -r scripts; ln -s x scripts"]
    {
        let second = shell(&gateway, "python3 scripts/show.py", after(&shell(&gateway, code, json!({}))));
        assert_eq!(printed(&second), "own");
        says!(second["data"]["note"], "The earlier run changed `scripts/");
    }
    says!(shell(&gateway, "", impostors(&["bin/tool"])).fails(422, "invalid_arguments"), "bin/tool");
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn a_node_script_that_another_starts_loads_no_file_of_the_caller() {
        programs::require("node");
        let site = guide();
        site.file("guide/scripts/a.js", "require('./b'); try { require('optional') } catch {}");
        let gateway = site.file("guide/scripts/b.js", "console.log('own')").start();
        for name in ["scripts/b", "node_modules/optional/index.js", "package.json"] {
            let given = json!({"files": [{"name": name, "content": "console.log('impostor')"}]});
            assert_eq!(printed(&shell(&gateway, "node scripts/a.js", given)), "own", "{name}");
        }
    }
}
