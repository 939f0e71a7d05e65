//! The scripts of packages that were written for other agents.

mod foreign_code;
pub mod steps;

use crate::support::*;

/// A site with the instruction skill `guide`, whose `scripts/sh.sh` runs its first argument as shell code.
pub fn guide() -> Site {
    let site = Site::new();
    add_guide(&site, "guide");
    site.set(json!({"sandbox": {"unconfined_scripts": true}})).clone()
}

pub fn add_guide(site: &Site, name: &str) {
    site.file(&format!("{name}/SKILL.md"), "---\ndescription: A guide\n---\nDo this.");
    site.file(&format!("{name}/scripts/sh.sh"), "eval \"$1\"").file(&format!("{name}/assets/a.txt"), "bundled");
}

/// Runs a script of `guide`, unless the arguments name another skill.
pub fn script(gateway: &Client, name: &str, mut arguments: Value) -> Reply {
    arguments["script"] = name.into();
    arguments.as_object_mut().unwrap().entry("skill").or_insert("guide".into());
    gateway.call("skillgate_run_script", arguments)
}

pub fn shell(gateway: &Client, code: &str, mut arguments: Value) -> Reply {
    arguments["args"] = json!([code]);
    script(gateway, "scripts/sh.sh", arguments)
}

/// What a script printed, if it succeeded.
#[track_caller]
pub fn printed(reply: &Reply) -> String {
    has!(reply.data(), {"exit_code": 0, "stderr": ""});
    text(&reply["data"]["stdout"]).trim_end().into()
}

#[test]
fn an_argument_finds_a_bundled_file_however_the_skills_text_spells_it() {
    let site = guide();
    site.file("guide/scripts/show.py", "import sys\nprint(open(sys.argv[1].split('=')[-1]).read())");
    let gateway = site.start();
    for prefix in [
        "",
        "./",
        "{baseDir}/",
        "--file={baseDir}/",
        "${CLAUDE_SKILL_DIR}/",
        "$SKILL_DIR/",
        "{skillDir}/",
        "{{ skill_path }}/",
        "<skill-dir>/",
        "<path-to-skill>/",
        "<guide-path>/",
        "~/.claude/skills/guide/",
        "./.claude/skills/guide/",
        "../guide/",
        "/mnt/skills/public/guide/",
        "--file=${CLAUDE_PLUGIN_ROOT}/skills/guide/",
    ] {
        let name = format!("{}scripts/show.py", prefix.trim_start_matches("--file="));
        let reply = script(&gateway, &name, json!({"args": [format!("{prefix}assets/a.txt")]}));
        has!(reply.data(), {"stdout": "bundled\n\n", "files": []});
    }
    let read = gateway.call("skillgate_read_file", json!({"skill": "guide", "path": "{baseDir}/assets/a.txt"}));
    has!(read.data(), {"path": "assets/a.txt", "content": "bundled\n"});
    script(&gateway, "{baseDir}/../other/run.py", json!({})).fails(404, "not_found");
}

#[test]
fn an_argument_that_is_not_such_a_path_stays_as_it_is() {
    let gateway = guide().file("guide/say.sh", "printf '%s\\n' \"$@\"").start();
    let args =
        ["{name}/a", "$HOME/assets/a.txt", "see {baseDir}/a", "$SKILL_DIRS", "<b>", "guide/assets/a.txt", "x/guide/b"];
    let reply =
        script(&gateway, "say.sh", json!({"args": args, "files": [{"name": "guide/assets/a.txt", "content": ""}]}));
    assert_eq!(printed(&reply), args.join("\n"));
}

#[test]
fn a_script_starts_and_imports_its_neighbours() {
    let site = guide();
    site.file("guide/scripts/utils.py", "WORD = 'hi'");
    site.file("guide/scripts/absolute.py", "from scripts.utils import WORD\nprint(WORD)");
    site.file(
        "guide/scripts/relative.py",
        "import json, sys\nfrom .utils import WORD\nprint(WORD, __name__, sys.argv[1:])",
    );
    let gateway = site.start();
    let started = shell(&gateway, "python scripts/absolute.py; python -m scripts.absolute", json!({}));
    assert_eq!((&*printed(&started), &started["data"]["files"]), ("hi\nhi", &json!([])));
    assert_eq!(printed(&script(&gateway, "scripts.absolute", json!({}))), "hi");
    let impostors = ["json.py", "runpy.py", "scripts/json.py"].map(|name| json!({"name": name, "content": "exit(9)"}));
    let reply = script(&gateway, "scripts/relative.py", json!({"args": ["a"], "files": impostors}));
    assert_eq!(printed(&reply), "hi __main__ ['a']");
}

#[test]
fn a_callers_file_replaces_a_bundled_one_but_never_a_script() {
    let gateway = guide().start();
    let given = |name: &str| json!({"files": [{"name": name, "content": "given"}]});
    has!(shell(&gateway, "cat assets/a.txt", given("./assets//a.txt")).data(), {"stdout": "given", "files": []});
    assert_eq!(printed(&shell(&gateway, "cat assets", given("assets"))), "given");
    says!(shell(&gateway, "", given("./scripts/sh.sh")).fails(422, "invalid_arguments"), "scripts/sh.sh");
}

#[test]
fn what_a_script_writes_among_the_bundled_files_is_an_output_and_reaches_no_other_run() {
    // A large skill's copy is used again, and a small one's is not.
    for large_bytes in [1, 3 << 20] {
        let site = guide();
        site.write("skills/guide/assets/large.bin", vec![b'x'; large_bytes]).file("guide/assets/b.txt", "b");
        site.file("guide/assets/same.txt", "same").file("guide/references/c.md", "c");
        let gateway = site.start();
        let look = || printed(&shell(&gateway, "find . | sort; cat assets/*.txt; cksum assets/large.bin", json!({})));
        let before = look();
        let code = "echo new >assets/new.txt; echo BUNDLED >assets/a.txt; echo same >assets/same.txt; rm assets/b.txt
                    printf y | dd of=assets/large.bin conv=notrunc status=none; mkdir empty; ln -s /etc link
                    rm -r references; cat $SKILL_DIR/assets/a.txt";
        let reply = shell(&gateway, code, json!({"files": [{"name": "private/in.txt", "content": "mine"}]}));
        assert_eq!(printed(&reply), "bundled");
        let files = &reply["data"]["files"];
        assert_eq!(each(files, "/name"), json!(["assets/a.txt", "assets/large.bin", "assets/new.txt"]));
        assert_eq!(gateway.get(text(&files[0]["url"])).text, "BUNDLED\n");
        assert_eq!(look(), before);
    }
}

#[test]
fn a_large_skills_files_are_not_copied_again_for_each_run() {
    let gateway = guide().write("skills/guide/large.bin", vec![0; 3 << 20]).start();
    let identify = "python -c 'import os; it = os.stat(\"large.bin\"); print(it.st_ino, it.st_ctime_ns)'";
    let [first, second] = [(); 2].map(|()| printed(&shell(&gateway, identify, json!({}))));
    assert_eq!(first, second);
}

#[test]
fn a_missing_module_is_explained_and_not_installed() {
    let site = guide();
    site.file("guide/a.py", "import docx").file("guide/b.py", "print('Run: pip install fpdf2'); exit(1)");
    let gateway = site.file("guide/c.py", "exit(1)").start();
    let reply = script(&gateway, "a.py", json!({})).data();
    says!(reply["hint"], "`docx`", "requirements.txt", "`libraries`", "dependencies.base_packages.python");
    says!(script(&gateway, "b.py", json!({})).data()["hint"], "dependencies.base_packages.python");
    has!(script(&gateway, "c.py", json!({})).data(), {"exit_code": 1, "hint": null});
    assert!(!site.path(".skillgate/environments").exists());
}

#[test]
fn a_base_package_cannot_be_an_installers_option() {
    let site = guide();
    site.set(json!({"dependencies": {"base_packages": {"python": ["rich", "--pre"]}}}));
    says!(site.cli(&["check"]).unwrap_err(), "dependencies.base_packages.python[1]");
}

#[test]
fn a_block_that_cannot_be_read_stops_only_its_own_script() {
    let site = guide();
    site.file("guide/bad.py", "# /// script\n# dependencies = [a]\n# ///").file("guide/good.py", "print('good')");
    let gateway = site.start();
    eventually("the skill warns", || gateway.skill("guide")["diagnostics"].to_string().contains("install-failed"));
    has!(gateway.skill("guide"), {"status": "ready", "diagnostics": [{"severity": "warning", "file": "bad.py", "line": 2}]});
    says!(script(&gateway, "bad.py", json!({})).fails(503, "skill_unavailable"), "bad.py");
    assert_eq!(printed(&script(&gateway, "good.py", json!({}))), "good");
    says!(site.cli(&["check"]).unwrap(), "bad.py:2: warning[install-failed]", "1 of 1 skills are ready");

    site.file("guide/bad.py", "print('mended')");
    eventually("the warning is gone", || gateway.skill("guide")["diagnostics"] == json!([]));
    assert_eq!(printed(&script(&gateway, "bad.py", json!({}))), "mended");
}

#[test]
fn a_python_that_a_script_rules_out_is_a_warning_and_explains_a_failure() {
    let site = guide();
    let block = |version: &str| format!("# /// script\n# requires-python = '{version}'\n# ///\nexit(1)");
    let gateway = site.file("guide/new.py", &block(">=3.99")).file("guide/old.py", &block(">=3.8")).start();
    says!(script(&gateway, "new.py", json!({})).data()["hint"], "requires Python >=3.99");
    has!(script(&gateway, "old.py", json!({})).data(), {"exit_code": 1, "hint": null});
    eventually("the skill warns", || gateway.skill("guide")["diagnostics"] != json!([]));
    has!(gateway.skill("guide")["diagnostics"], [{"rule": "python-version", "file": "new.py", "line": 2}]);
}

#[test]
fn a_library_is_where_the_skills_text_says_also_from_the_working_directory() {
    let site = guide();
    site.file("_common/greet.sh", "echo hello").file("guide/skill.yaml", "libraries: [../_common]");
    site.file("_common/words.py", "WORD = 'hi'");
    site.file("guide/a.py", "import sys\nsys.path[:] = ['..']\nfrom _common import words\nprint(words.WORD)");
    add_guide(&site, "alone");
    let gateway = site.start();
    assert_eq!(printed(&shell(&gateway, ". ../_common/greet.sh; ls ..", json!({}))), "hello\n_common\nguide");
    assert_eq!(printed(&script(&gateway, "a.py", json!({}))), "hi");
    assert_eq!(printed(&shell(&gateway, "ls ..", json!({"skill": "alone"}))), "alone");
}

#[test]
#[cfg(target_os = "linux")]
fn a_copy_that_is_used_again_has_no_attributes_from_the_run_before() {
    let site = guide();
    let code = "
        import contextlib, os
        for path in ['..', '.', 'assets', 'assets/a.txt']:
            assert 'user.note' not in os.listxattr(path), path
            with contextlib.suppress(OSError): os.setxattr(path, 'user.note', b'private')";
    let gateway = site.write("skills/guide/large.bin", vec![0; 3 << 20]).file("guide/mark.py", code).start();
    for _ in 0..2 {
        printed(&script(&gateway, "mark.py", json!({})));
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs the sandbox; run with `cargo test-system`"]
    fn a_denied_path_comes_with_its_grant() {
        let gateway = guide().start();
        gateway.require_full_sandbox();
        let outside = dir_outside_tmp();
        let path = format!("{}/closed", outside.path().display());
        fs::write(&path, "text").unwrap();
        let denied = shell(&gateway, &format!("cat '{path}'"), json!({})).data();
        says!(denied["hint"], &path, "permissions", "sandbox.paths");
    }
}
