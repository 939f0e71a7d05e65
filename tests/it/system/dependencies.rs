//! Dependencies, installed from packages that the tests build themselves.

use std::process::Command;

use crate::support::*;

/// A site whose wheelhouse has versions 1 and 2 of `greeting`.
fn with_wheelhouse() -> Site {
    let build = r#"
import zipfile
for version in "12":
    with zipfile.ZipFile(f"greeting-{version}-py3-none-any.whl", "w") as wheel:
        info = f"greeting-{version}.dist-info"
        wheel.writestr("greeting.py", f"VERSION = {version}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
"#;
    let site = Site::new();
    fs::create_dir(site.path("wheels")).unwrap();
    programs::run(Command::new(programs::python()).args(["-c", build]).current_dir(site.path("wheels")));
    site.with_system_python().set(json!({"dependencies": {"wheelhouse": "wheels"}})).clone()
}

const USES: &str = "import greeting; return [greeting.VERSION, sys.prefix]";

#[test]
#[ignore = "needs uv or pip; run with `cargo test-system`"]
fn each_way_to_declare_installs_and_equal_declarations_share() {
    let site = with_wheelhouse();
    site.python("a", "", USES).write("skills/a/requirements.txt", "\u{FEFF}greeting==1  # pinned\r\n");
    site.python("b", "", USES).file("b/requirements.txt", "greeting==1");
    site.python("c", "", USES).file("c/pyproject.toml", "[project]\nname = 'c'\ndependencies = ['greeting==2']");
    let script = "# /// script\n# dependencies = ['greeting<2']\n# ///\nimport greeting\ndef run(params): return [greeting.VERSION]";
    let gateway = site.manifest("d", "").file("d/run.py", script).start();
    let seen = ["a", "b", "c", "d"].map(|name| gateway.run(name).data());
    assert_eq!(seen.each_ref().map(|it| &it[0]), [1, 1, 2, 1]);
    assert!(seen[0][1] == seen[1][1] && seen[0][1] != seen[2][1]);

    fs::remove_dir_all(site.path("wheels")).unwrap();
    assert_eq!(gateway.restart().run("a").data(), seen[0]);
}

#[test]
#[ignore = "needs uv or pip; run with `cargo test-system`"]
fn the_old_revision_serves_until_an_install_works_and_its_environment_is_then_collected() {
    let site = with_wheelhouse();
    site.python("a", "", USES).file("a/requirements.txt", "greeting==1").set(json!({"scan": {"keep_unused": "1ms"}}));
    let gateway = site.start();
    let old = gateway.run("a").data();
    site.file("a/requirements.txt", "greeting==9");
    says!(gateway.until("a", "stale")["diagnostics"], "requirements.txt", "greeting");
    site.file("a/requirements.txt", "greeting==2");
    eventually("the new version serves", || gateway.run("a").data()[0] == 2);
    eventually("the old environment is collected", || !Path::new(text(&old[1])).exists());
}

#[test]
#[ignore = "needs pip; run with `cargo test-system`"]
fn pip_installs_from_a_configured_index_when_there_is_no_uv() {
    programs::require_pip();
    let site = with_wheelhouse();
    site.write("index/greeting/index.html", r#"<a href="../../wheels/greeting-2-py3-none-any.whl">greeting</a>"#);
    site.set(json!({"dependencies": {"wheelhouse": null, "python_index": format!("file://{}", site.path("index").display())}}));
    site.set(json!({"scan": {"ready_timeout": "1ms"}})).env("PATH", "/usr/bin:/bin");
    let gateway = site.python("a", "", USES).file("a/requirements.txt", "greeting").start();
    gateway.until("a", "preparing");
    has!(gateway.run("a")["error"], {"code": "skill_unavailable", "retryable": true});
    gateway.until("a", "ready");
    assert_eq!(gateway.run("a").data()[0], 2);
}

#[test]
#[ignore = "needs npm; run with `cargo test-system`"]
fn npm_packages_reach_both_module_systems() {
    programs::require("npm");
    let site = Site::new();
    for (name, file, code) in [
        ("common", "run.js", "exports.run = () => require('greeting')"),
        ("module", "run.mjs", "import greeting from 'greeting'; export const run = () => greeting"),
    ] {
        site.manifest(name, "").file(&format!("{name}/{file}"), code);
        site.file(&format!("{name}/package.json"), r#"{"dependencies": {"greeting": "file:vendor"}}"#);
        site.file(&format!("{name}/vendor/package.json"), r#"{"name": "greeting", "version": "1.0.0"}"#);
        site.file(&format!("{name}/vendor/index.js"), "module.exports = 'hello'");
    }
    let nowhere = format!("http://127.0.0.1:{}", free_port());
    let gateway = site.set(json!({"dependencies": {"npm_registry": nowhere}})).start();
    assert_eq!(["common", "module"].map(|name| gateway.run(name).data()), ["hello", "hello"]);
}

#[test]
#[ignore = "needs uv or pip; run with `cargo test-system`"]
fn a_deleted_environment_is_installed_again() {
    let site = with_wheelhouse();
    site.shell("command", "", "python -c 'import greeting; print(greeting.VERSION)'");
    site.file("command/requirements.txt", "greeting==1");
    let gateway = site.python("a", "", USES).file("a/requirements.txt", "greeting==1").start();
    let environment = gateway.run("a").data()[1].take();
    for deleted in [text(&environment).into(), site.path(".skillgate/environments")] {
        remove_while_in_use(&deleted);
        assert_eq!(gateway.run("command").data(), 1);
        assert_eq!(gateway.run("a").data(), json!([1, environment]));
    }
}
