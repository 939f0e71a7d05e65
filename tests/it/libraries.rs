//! Code that several skills import from the mount.

use std::os::unix::fs::symlink;

use sha2::{Digest, Sha256};

use crate::support::*;

fn site() -> Site {
    Site::new().set(json!({"sandbox": {"unconfined_scripts": true}})).clone()
}

/// An instruction skill with one script.
fn package(site: &Site, name: &str, script: &str, code: &str) {
    site.file(&format!("{name}/SKILL.md"), "---\ndescription: A package\n---\nRun the script.");
    site.file(&format!("{name}/scripts/{script}"), code);
}

#[track_caller]
fn printed(gateway: &Client, skill: &str, script: &str) -> String {
    let data =
        gateway.call("skillgate_run_script", json!({"skill": skill, "script": format!("scripts/{script}")})).data();
    has!(data, {"exit_code": 0});
    text(&data["stdout"]).trim().into()
}

fn revision(gateway: &Client, skill: &str) -> Value {
    gateway.skill(skill)["revision"].clone()
}

/// Every file of every snapshot.
fn copied(site: &Site) -> String {
    let files = walkdir::WalkDir::new(site.path(".skillgate/snapshots")).into_iter().flatten();
    files.map(|file| format!("{}\n", file.path().display())).collect()
}

#[test]
fn an_edit_to_a_declared_library_gives_each_of_its_skills_a_new_revision() {
    let site = site();
    site.file("lib/rates.py", "RATE = 1").file("one.py", "ONE = 1").echo("other", "");
    site.python(
        "a",
        "readonly: true\nlibraries: [../lib, ../one.py]",
        "import rates, one; return rates.RATE * one.ONE",
    );
    site.python("deep/b", "readonly: true\nlibraries: ../../lib", "from lib.rates import RATE; return RATE");
    site.file("c.yaml", "description: d\nreadonly: true\nlibraries: ./lib\nrun: {command: [cut, -c8-, lib/rates.py]}");
    let gateway = site.start();
    let before = ["a", "b", "c", "other"].map(|skill| revision(&gateway, skill));
    assert_eq!(["a", "b", "c"].map(|skill| gateway.run(skill).data()), [1, 1, 1]);

    site.file("lib/rates.py", "RATE = 2");
    eventually("all have the edit", || ["a", "b", "c"].iter().all(|skill| gateway.run(skill).data() == 2));
    let is_new: Vec<_> =
        ["a", "b", "c", "other"].iter().zip(before).map(|(it, old)| revision(&gateway, it) != old).collect();
    assert_eq!(is_new, [true, true, true, false]);
}

#[test]
fn the_last_good_revision_keeps_its_library_on_a_replica_that_never_saw_it() {
    let site = site();
    site.file("lib/__init__.py", "RATE = 1");
    site.file("a/run.py", "from lib import RATE\ndef run(params): return RATE")
        .manifest("a", "readonly: true\nlibraries: [../lib]");
    site.with_shared_database();
    let gateway = site.start();
    let good = revision(&gateway, "a");
    site.file("lib/__init__.py", "\n\nRATE = (");
    has!(gateway.until("a", "stale"), {"diagnostics": [{"rule": "import-failed", "file": "../lib/__init__.py"}]});
    gateway.stop();

    fs::remove_dir_all(site.path("skills/lib")).unwrap();
    let replica = site.replica("second");
    has!(replica.until("a", "stale"), {"revision": good, "diagnostics": [{"rule": "missing-library", "line": 2}]});
    assert_eq!(replica.run("a").data(), 1);
}

#[test]
fn a_library_stays_within_the_roots_and_the_limits_and_holds_nothing_of_the_gateways() {
    let site = site();
    site.write("private/key.py", "")
        .file("big/data.txt", &"x".repeat(3000))
        .file("lib/token", "hunter2")
        .file("lib/a.py", "");
    symlink(site.path("private"), site.path("skills/link")).unwrap();
    for (name, path) in [
        ("outside", "../../private"),
        ("linked", "../link"),
        ("secret", "../lib/token"),
        ("large", "../big"),
        ("beside", "../lib"),
    ] {
        site.echo(name, &format!("libraries: [{path}]"));
    }
    site.file("foreign/SKILL.md", "---\ndescription: d\nlibraries: [pandas]\n---\n");
    package(
        &site,
        "detected",
        "a.py",
        "from pathlib import Path\n(Path(__file__).parents[2] / 'big/data.txt').read_text()",
    );
    let secrets = json!([{"name": "TOKEN", "file": site.path("skills/lib/token"), "skills": "nobody"}]);
    let gateway = site.set(json!({"limits": {"skill_size": "2KiB"}, "secrets": secrets})).start();
    for (name, status, rule) in [
        ("outside", "unavailable", "missing-library"),
        ("linked", "unavailable", "missing-library"),
        ("secret", "unavailable", "missing-library"),
        ("large", "unavailable", "too-large"),
        ("foreign", "ready", "invalid-value"),
        ("detected", "ready", "left-out"),
    ] {
        has!(gateway.skill(name), {"status": status, "diagnostics": [{"rule": rule}]});
    }
    let copied = copied(&site);
    assert!(copied.contains("lib/a.py") && !copied.contains("token") && !copied.contains("key.py"), "{copied}");
}

#[test]
fn unedited_packages_import_from_a_sibling_directory() {
    let site = site();
    site.file("_common/greet.py", "from pathlib import Path\nWORD = Path(__file__).with_name('word').read_text()");
    site.file("_common/word", "one").file("_common/greet.sh", r#"greet() { cat "${BASH_SOURCE[0]%/*}/word"; }"#);
    site.file("toolkit/py/shout.py", "from _common.greet import WORD");
    let inserting = |path: &str, module: &str| {
        format!(
            "import sys\nfrom pathlib import Path\nsys.path.insert(0, str({path}))\nfrom {module} import WORD\nprint(WORD)"
        )
    };
    package(&site, "path", "a.py", &inserting("Path(__file__).parent.parent.parent / '_common'", "greet"));
    package(&site, "top", "a.py", &inserting("Path(__file__).resolve().parents[3]", "skills._common.greet"));
    package(&site, "chain", "a.py", &inserting("Path(__file__).parents[2] / 'toolkit' / 'py'", "shout"));
    package(&site, "group/bare", "a.py", "from _common import greet\nprint(greet.WORD)");
    package(&site, "shell", "a.sh", "source \"$(dirname \"$0\")/../../_common/greet.sh\"\ngreet");
    package(&site, "moved", "a.sh", "cd \"$(dirname \"$0\")\"; . ../../_common/greet.sh\ngreet");
    let skills =
        [("moved", "a.sh"), ("path", "a.py"), ("top", "a.py"), ("chain", "a.py"), ("bare", "a.py"), ("shell", "a.sh")];
    let gateway = site.start();
    assert_eq!(skills.map(|(skill, script)| printed(&gateway, skill, script)), ["one"; 6]);
    has!(gateway.run("path").data(), {"files": ["scripts/a.py"], "scripts": ["scripts/a.py"]});

    let before = skills.map(|(skill, _)| revision(&gateway, skill));
    site.file("_common/word", "two");
    eventually("all have a new revision", || {
        skills.iter().zip(&before).all(|((it, _), old)| revision(&gateway, it) != *old)
    });
    assert_eq!(skills.map(|(skill, script)| printed(&gateway, skill, script)), ["two"; 6]);
}

#[test]
fn a_mere_word_takes_nothing_and_leaves_the_revision_as_it_was() {
    let site = site();
    let code = "# from _common import a\nimport config, inspect, docx, json, helper, office\nprint('../../_common')\n\
                from pathlib import Path\nTOP = Path(__file__).parents[2]\n\
                TOP / '.env'\nTOP / '.aws/keys'\nTOP / 'docx'\nTOP / 'output'";
    package(&site, "a", "a.py", code);
    site.file("a/scripts/helper.py", "");
    site.python("b", "libraries: []", "import _common");
    let gateway = site.start();
    let alone = ["a", "b"].map(|skill| revision(&gateway, skill));
    let files = ["SKILL.md", "scripts/a.py", "scripts/helper.py"].map(|name| {
        let content = fs::read_to_string(site.path(&format!("skills/a/{name}"))).unwrap();
        format!("{name}\0{}\0{content}", content.len())
    });
    // Stored revisions and `accepted_findings` rely on this hash of a skill that has no library.
    let digest = hex::encode(&Sha256::digest(files.concat())[..16]);
    assert_eq!(alone[0], hex::encode(&Sha256::digest(format!("{digest} a"))[..8]));
    package(&site, "docx", "a.py", "");
    package(&site, "office/word", "a.py", "");
    for file in [
        "_common/a.py",
        "json/a.py",
        "config.py",
        "inspect.py",
        "helper.py",
        "office/a.py",
        ".env",
        ".aws/keys",
        "output/a.txt",
    ] {
        site.file(file, "");
    }
    gateway.reload();
    assert_eq!(["a", "b"].map(|skill| revision(&gateway, skill)), alone);
    assert!(!copied(&site).contains("..layout.json"));
}

#[test]
fn a_library_may_be_a_volume_of_its_own_and_a_new_generation_alone_is_no_edit() {
    let site = site();
    site.write("lib/rates.py", "RATE = 1");
    let publish = |generation: &str| {
        site.python(
            &format!("{generation}/a"),
            "readonly: true\nlibraries: ../../lib",
            "import rates; return rates.RATE",
        );
        symlink(generation, site.path("skills/..next")).unwrap();
        fs::rename(site.path("skills/..next"), site.path("skills/..data")).unwrap();
    };
    publish("..2024_1");
    symlink("..data/a", site.path("skills/a")).unwrap();
    let gateway = site.set(json!({"skills": ["skills", "lib"]})).start();
    assert_eq!(gateway.run("a").data(), 1);
    let first = revision(&gateway, "a");
    publish("..2024_2");
    gateway.reload();
    has!(gateway.skill("a"), {"status": "ready", "revision": first});
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node and Landlock; run with `cargo test-system`"]
    fn node_code_loads_a_library_by_its_path_in_the_sandbox() {
        programs::require("node");
        let site = Site::new();
        site.file("_common/word.js", "module.exports = require('./word.json')").file("_common/word.json", "\"one\"");
        site.file("kit/fail.mjs", "export const fail = () => { throw Error(import.meta.url) }");
        package(&site, "script", "a.js", "console.log(require('../../_common/word'))");
        site.file("worker/run.mjs", "export { fail as run } from '../kit/fail.mjs'")
            .manifest("worker", "readonly: true");
        let gateway = site.start();
        gateway.require_full_sandbox();
        assert_eq!(printed(&gateway, "script", "a.js"), "one");
        assert_eq!(gateway.run("worker").fails(200, "skill_error"), "../kit/fail.mjs");
    }

    #[test]
    #[ignore = "needs uv and the network; run with `cargo test-system`"]
    fn a_librarys_requirements_are_installed_for_its_skills() {
        programs::require("uv");
        let site = Site::new();
        site.file("lib/requirements.txt", "-r more.txt").file("lib/more.txt", "idna==3.10");
        site.file("lib/names.py", "from idna import __version__");
        let gateway =
            site.python("a", "readonly: true\nlibraries: ../lib", "import names; return names.__version__").start();
        gateway.until("a", "ready");
        assert_eq!(gateway.run("a").data(), "3.10");
    }
}
