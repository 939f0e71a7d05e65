//! The packages of instruction skills' scripts, and packages that a skill brings along.

use std::process::Command;

use super::installers::{backend, pack, with_pip, with_uv};
use crate::{
    scripts::{add_guide, printed, script, shell},
    support::*,
};

/// Puts a wheel in `folder`. Its one module has the package's name and a `VERSION`.
fn wheel(site: &Site, folder: &str, name: &str, version: u32, requires: &str) {
    let build = r#"
import sys, zipfile
name, version, requires = sys.argv[1:]
with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as wheel:
    info, requires = f"{name}-{version}.dist-info", requires and f"Requires-Dist: {requires}\n"
    wheel.writestr(f"{name}.py", f"VERSION = {version}")
    wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
    wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr(f"{info}/RECORD", "")
"#;
    fs::create_dir_all(site.path(folder)).unwrap();
    let arguments = ["-c", build, name, &version.to_string(), requires];
    programs::run(Command::new(programs::python()).args(arguments).current_dir(site.path(folder)));
}

/// A site with the skill `guide`, whose wheelhouse has versions 1 to 3 of `lib`, and `extra`, which needs `lib>=2`.
fn with_wheelhouse() -> Site {
    let site = with_uv();
    (1..=3).for_each(|version| wheel(&site, "wheels", "lib", version, ""));
    wheel(&site, "wheels", "extra", 1, "lib>=2");
    wheel(&site, "wheels", "plain", 1, "");
    add_guide(&site, "guide");
    site.set(json!({"dependencies": {"wheelhouse": "wheels", "install_wait": "80s"}})).clone()
}

/// A script that prints the versions of `modules`. With `requirements`, it has a PEP 723 block.
fn versions(requirements: Option<&str>, modules: &str) -> String {
    let block = requirements.map(|it| format!("# /// script\n# dependencies = [{it}]\n# ///\n")).unwrap_or_default();
    format!("{block}import {modules}\nprint(*[it.VERSION for it in [{modules}]])")
}

#[track_caller]
fn run(gateway: &Client, skill: &str, name: &str) -> String {
    printed(&script(gateway, name, json!({"skill": skill})))
}

#[track_caller]
fn warnings(gateway: &Client, skill: &str) -> Value {
    eventually("the skill warns", || gateway.skill(skill)["diagnostics"] != json!([]));
    has!(gateway.skill(skill), {"status": "ready"});
    gateway.skill(skill)["diagnostics"].take()
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn each_script_gets_its_own_pins_and_a_failed_install_stops_only_its_own() {
    let site = with_wheelhouse();
    site.file("guide/one.py", &versions(Some("'lib==1'"), "lib"));
    site.file("guide/two.py", &versions(Some("'lib==2'"), "lib"));
    site.file("guide/broken.py", &versions(Some("'absent'"), "absent"));
    site.file(
        "guide/helpers/shared.py",
        "# /// script\n# dependencies = ['lib==3', 'plain']\n# ///\nfrom lib import *",
    );
    site.file("guide/user.py", "from helpers import shared\nprint(shared.VERSION)");
    site.file("guide/pinned_user.py", &format!("{}\nimport helpers.shared", versions(Some("'lib==1'"), "lib, plain")));
    site.file("guide/wrapper.sh", "python two.py").file("guide/silent.py", &versions(None, "plain"));
    let gateway = site.start();
    let scripts = ["one.py", "two.py", "user.py", "pinned_user.py", "wrapper.sh", "silent.py"];
    assert_eq!(scripts.map(|name| run(&gateway, "guide", name)), ["1", "2", "3", "1 1", "2", "1"]);
    says!(script(&gateway, "broken.py", json!({})).fails(503, "skill_unavailable"), "`absent`", "broken.py");
    has!(warnings(&gateway, "guide"), [{"severity": "warning", "rule": "install-failed", "file": "broken.py"}]);
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn a_block_adds_to_the_skills_requirements_and_wins_a_conflict() {
    let site = with_wheelhouse();
    site.file("guide/requirements.txt", "lib==1\nplain").file("guide/silent.py", &versions(None, "lib, plain"));
    site.file("guide/loose.py", &versions(Some("'lib'"), "lib, plain"));
    site.file("guide/pinned.py", &versions(Some("'lib==2'"), "lib, plain"));
    let gateway = site.start();
    assert_eq!(["silent.py", "loose.py", "pinned.py"].map(|name| run(&gateway, "guide", name)), ["1 1", "1 1", "2 1"]);
    assert!(!site.cli(&["check"]).unwrap().contains("install-failed"));
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn base_packages_reach_every_script_and_lose_to_a_skills_own() {
    let site = with_wheelhouse();
    add_guide(&site, "pinned");
    site.file("pinned/requirements.txt", "lib==1").file("pinned/a.py", &versions(None, "lib, extra"));
    site.file("guide/a.py", &versions(None, "lib, extra")).file("guide/unlisted.py", "import plain");
    let gateway = site.set(json!({"dependencies": {"base_packages": {"python": ["extra", "lib==2"]}}})).start();
    assert_eq!(["guide", "pinned"].map(|skill| run(&gateway, skill, "a.py")), ["2 1", "1 1"]);
    assert_eq!(printed(&shell(&gateway, "python3 a.py", json!({"skill": "pinned"}))), "1 1");
    says!(script(&gateway, "unlisted.py", json!({})).data()["hint"], "`plain`", "base_packages");

    site.set(json!({"dependencies": {"base_packages": {"python": ["absent"]}}}));
    let gateway = gateway.restart();
    assert_eq!(printed(&shell(&gateway, "echo runs", json!({}))), "runs");
    says!(script(&gateway, "a.py", json!({})).data()["hint"], "`lib`", "cannot install `absent`");
    says!(warnings(&gateway, "guide"), "`absent`", "dependencies.base_packages.python");
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn the_text_serves_during_an_install_and_a_needed_install_goes_ahead_of_the_queue() {
    let site = with_wheelhouse();
    let project = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    let gate = "next('built' for _ in iter(int, 1) if os.path.exists('$OUT/gate') or __import__('time').sleep(0.05))";
    for name in (0..8).map(|number| format!("slow{number}")) {
        add_guide(&site, &name);
        site.manifest(&name, "").file(&format!("{name}/requirements.txt"), "./slow");
        site.file(&format!("{name}/slow/pyproject.toml"), project);
        site.file(&format!("{name}/slow/backend.py"), backend("slow", gate).trim_start());
        site.file(&format!("{name}/a.py"), "import slow\nprint(slow.VALUE)");
    }
    let gateway = site.set(json!({"dependencies": {"install_wait": "100ms"}})).start();
    has!(gateway.skill("slow7"), {"status": "ready", "diagnostics": []});
    has!(gateway.run("slow7").data(), {"instructions": "Do this."});

    site.python("worker", "", "import plain; return plain.VERSION").file("worker/requirements.txt", "plain");
    gateway.until("worker", "ready");
    site.file("guide/requirements.txt", "lib==1").file("guide/a.py", &versions(None, "lib"));
    eventually("the called script is installed", || script(&gateway, "a.py", json!({}))["data"]["stdout"] == "1\n");

    let call = || script(&gateway.key("k"), "a.py", json!({"skill": "slow7"}));
    let refused = call();
    says!(refused.fails(503, "skill_unavailable"), "still being installed");
    assert!(refused["error"]["retryable"] == true && refused.header("retry-after").is_some());
    site.open_gate();
    eventually("the script runs under the same key", || call()["data"]["stdout"] == "built\n");
}

#[test]
#[ignore = "needs uv and npm; run with `cargo test-system`"]
fn an_index_that_hangs_stops_only_the_scripts_that_declare_its_packages() {
    programs::require("npm");
    let (site, silent) = (with_uv(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    ["guide", "bundled", "waits"].iter().for_each(|name| add_guide(&site, name));
    wheel(&site, "skills/bundled/wheels", "lib", 1, "");
    site.file("bundled/requirements.txt", "--no-index\n-f wheels\nlib").file("bundled/a.py", &versions(None, "lib"));
    site.file("waits/requirements.txt", "remote")
        .file("waits/a.py", "")
        .file("waits/a.js", "console.log(require('a'))");
    site.file("waits/package.json", r#"{"dependencies": {"a": "file:./vendor/a"}}"#);
    site.file("waits/vendor/a/package.json", r#"{"name": "a", "version": "1.0.0"}"#);
    site.file("waits/vendor/a/index.js", "module.exports = 'own'");
    let index = format!("http://{}/simple", silent.local_addr().unwrap());
    let settings = json!({"python_index": index, "npm_registry": index, "install_wait": "200ms",
                          "base_packages": {"python": ["base"], "npm": ["base"]}});
    let gateway = site.set(json!({"dependencies": settings})).start();
    let reply = shell(&gateway, "echo hi", json!({}));
    assert_eq!(printed(&reply), "hi");
    says!(reply["data"]["note"], "still being installed");
    for (skill, name, output) in [("bundled", "a.py", "1\n"), ("waits", "a.js", "own\n")] {
        eventually("the script runs", || script(&gateway, name, json!({"skill": skill}))["data"]["stdout"] == output);
    }
    says!(script(&gateway, "a.py", json!({"skill": "waits"})).fails(503, "skill_unavailable"), "still being installed");
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn a_failed_install_is_a_warning_until_another_try_works() {
    let site = with_wheelhouse();
    site.file("guide/requirements.txt", "late").file("guide/a.py", &versions(None, "late"));
    says!(site.cli(&["check"]).unwrap(), "requirements.txt:1: warning[install-failed]", "1 of 1 skills are ready");
    let gateway = site.start();
    says!(warnings(&gateway, "guide"), "install-failed", "`late`");
    wheel(&site, "wheels", "late", 1, "");
    gateway.reload();
    eventually("the warning is gone", || gateway.skill("guide")["diagnostics"] == json!([]));
    assert_eq!(run(&gateway, "guide", "a.py"), "1");
    remove_while_in_use(&site.path(".skillgate/environments"));
    assert_eq!(run(&gateway, "guide", "a.py"), "1");
}

/// Gives each skill its own wheels, and one way to name them. `plain` is a dependency that only the folder supplies.
fn installs_own_wheels(site: &Site, files: &[(&str, &str)]) {
    for (number, (file, content)) in files.iter().enumerate() {
        let name = format!("skill{number}");
        add_guide(site, &name);
        wheel(site, &format!("skills/{name}/wheels"), "lib", 1, "plain");
        wheel(site, &format!("skills/{name}/wheels"), "plain", 1, "");
        site.file(&format!("{name}/a.py"), &versions(None, "lib, plain")).file(&format!("{name}/{file}"), content);
        site.file(&format!("{name}/more/nested.txt"), "--find-links ../wheels\nlib");
    }
    site.python("worker", "", "import plain; return plain.VERSION").file("worker/requirements.txt", "-f wheels\nplain");
    wheel(site, "skills/worker/wheels", "plain", 1, "");
    let down = format!("http://127.0.0.1:{}/simple", free_port());
    let gateway = site.set(json!({"dependencies": {"python_index": down, "install_wait": "80s"}})).start();
    assert_eq!(gateway.run("worker").data(), 1);
    (0..files.len()).for_each(|number| assert_eq!(run(&gateway, &format!("skill{number}"), "a.py"), "1 1"));
}

const BY_PATH: &str = "./wheels/lib-1-py3-none-any.whl\nplain @ file:wheels/plain-1-py3-none-any.whl";

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn uv_installs_a_skills_own_wheels_while_the_index_is_down() {
    let block = "# /// script\n# dependencies = ['lib']\n# [tool.uv]\n# find-links = ['../wheels']\n# ///";
    let project = "[project]\ndependencies = ['lib']\n[tool.uv]\nfind-links = ['wheels']\n\
                   sources.lib = {path = 'wheels/lib-1-py3-none-any.whl'}";
    let files = [
        ("requirements.txt", "--find-links ./wheels\nlib"),
        ("requirements.txt", "--find-links=wheels\nlib==1"),
        ("requirements.txt", "--no-index\n-f wheels\nlib"),
        ("scripts/requirements.txt", "-f ./wheels\nlib"),
        ("requirements.txt", "-r more/nested.txt"),
        ("requirements.txt", BY_PATH),
        ("scripts/b.py", block),
        ("pyproject.toml", project),
    ];
    installs_own_wheels(&with_uv(), &files);
}

#[test]
#[ignore = "needs pip; run with `cargo test-system`"]
fn pip_installs_a_skills_own_wheels_while_the_index_is_down() {
    installs_own_wheels(&with_pip(), &[("requirements.txt", "-r more/nested.txt"), ("requirements.txt", BY_PATH)]);
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn the_index_supplies_what_a_skill_lacks_and_the_wheelhouse_serves_when_it_is_down() {
    let site = with_wheelhouse();
    site.write("index/plain/index.html", r#"<a href="../../wheels/plain-1-py3-none-any.whl">plain</a>"#);
    wheel(&site, "skills/guide/wheels", "own", 1, "plain");
    site.file("guide/requirements.txt", "-f wheels\nown").file("guide/a.py", &versions(None, "own, plain"));
    let index = format!("file://{}", site.path("index").display());
    let gateway = site.set(json!({"dependencies": {"wheelhouse": null, "python_index": index}})).start();
    assert_eq!(run(&gateway, "guide", "a.py"), "1 1");
    gateway.stop();

    let down = format!("http://127.0.0.1:{}/simple", free_port());
    site.file("guide/requirements.txt", "lib==2").file("guide/a.py", &versions(None, "lib"));
    let gateway = site.set(json!({"dependencies": {"wheelhouse": "wheels", "python_index": down}})).start();
    assert_eq!(run(&gateway, "guide", "a.py"), "2");
}

#[test]
#[ignore = "needs uv and npm; run with `cargo test-system`"]
fn npm_base_packages_lose_to_a_skills_own_and_local_ones_need_no_registry() {
    programs::require("npm");
    let site = with_wheelhouse();
    let archive = |name: &str, word: &str, path: &str| {
        site.write("package/package.json", json!({"name": name, "version": "1.0.0"}).to_string());
        site.write("package/index.js", format!("module.exports = '{word}'"));
        pack(&site, "package", path);
    };
    archive("word", "base", "out/word.tgz");
    archive("other", "other", "out/other.tgz");
    archive("word", "own", "skills/own/vendor/word.tgz");
    for name in ["guide", "own"] {
        add_guide(&site, name);
        site.manifest(name, "").file(&format!("{name}/missing.js"), "require('absent')");
        site.file(
            &format!("{name}/a.mjs"),
            "import word from 'word'; import other from 'other'; console.log(word, other)",
        );
    }
    site.file("own/scripts/package.json", r#"{"dependencies": {"word": "file:../vendor/word.tgz"}}"#);
    let base = ["word", "other"].map(|name| format!("{name}@file:{}/{name}.tgz", site.path("out").display()));
    let down = format!("http://127.0.0.1:{}", free_port());
    let gateway = site.set(json!({"dependencies": {"npm_registry": down, "base_packages": {"npm": base}}})).start();
    assert_eq!(["guide", "own"].map(|skill| run(&gateway, skill, "a.mjs")), ["base other", "own other"]);
    says!(script(&gateway, "missing.js", json!({})).data()["hint"], "`absent`", "package.json", "base_packages.npm");
}

#[test]
#[ignore = "needs uv and npm; run with `cargo test-system`"]
fn a_local_npm_package_can_depend_on_another() {
    programs::require("npm");
    let site = with_wheelhouse();
    site.file("guide/package.json", r#"{"dependencies": {"a": "file:./vendor/a"}}"#);
    site.file(
        "guide/vendor/a/package.json",
        r#"{"name": "a", "version": "1.0.0", "dependencies": {"b": "file:../b"}}"#,
    );
    site.file("guide/vendor/b/package.json", r#"{"name": "b", "version": "1.0.0"}"#);
    site.file("guide/vendor/a/index.js", "module.exports = require('b')");
    site.file("guide/vendor/b/index.js", "module.exports = 'from b'");
    site.file("guide/a.cjs", "console.log(require('a'))").file("guide/a.mjs", "import a from 'a'; console.log(a)");
    let down = format!("http://127.0.0.1:{}", free_port());
    let gateway = site.set(json!({"dependencies": {"npm_registry": down}})).start();
    assert_eq!(["a.cjs", "a.mjs"].map(|name| run(&gateway, "guide", name)), ["from b"; 2]);
}
