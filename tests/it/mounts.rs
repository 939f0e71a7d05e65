//! Volumes as Kubernetes, git-sync, editors and networks leave them.

use std::{os::unix::fs::symlink, process::Command};

use crate::support::*;

/// Points a link elsewhere in one step.
fn repoint(site: &Site, link: &str, target: &str) {
    symlink(target, site.path("skills/..tmp")).unwrap();
    fs::rename(site.path("skills/..tmp"), site.path(&format!("skills/{link}"))).unwrap();
}

#[test]
fn config_map_swaps_are_followed_with_and_without_events() {
    for events in [true, false] {
        let site = Site::new();
        let generation = |n: u32| {
            let dir = format!("..v{n}/demo");
            site.python(&dir, "readonly: true", &format!("import helper; return [{n}, helper.N]"));
            repoint(site.file(&format!("{dir}/helper.py"), &format!("N = {n}")), "..data", &format!("..v{n}"));
            _ = fs::remove_dir_all(site.path(&format!("skills/..v{}", n - 1)));
        };
        generation(1);
        for (target, link) in [("..data/demo", "demo"), ("loop", "loop"), ("gone", "dangling"), (".", "self")] {
            symlink(target, site.path(&format!("skills/{link}"))).unwrap();
        }
        let gateway = site.set(json!({"scan": {"events": events}})).start();
        has!(gateway.get("/skills"), {"skills": [{"name": "demo", "status": "ready"}]});
        for n in 2..4 {
            generation(n);
            eventually("the swap is live", || {
                let seen = gateway.run("demo").data();
                assert_eq!(seen[0], seen[1], "two generations were mixed");
                seen[0] == n
            });
        }
    }
}

#[test]
fn a_running_call_finishes_on_its_own_snapshot_which_is_then_collected() {
    let site = Site::new();
    for tree in ["a", "b"] {
        let dir = format!(".worktrees/{tree}/demo");
        site.python(&dir, "", "effect(os.getcwd()); params and gate(); import late; return late.TREE");
        site.file(&format!("{dir}/late.py"), &format!("TREE = '{tree}'"));
    }
    repoint(&site, "current", ".worktrees/a");
    let gateway = site.set(json!({"skills": ["skills/current"], "scan": {"keep_unused": "1ms"}})).start();
    let id = gateway.start("demo", json!({"wait": true}));
    let snapshot = site.await_effects(1).remove(0);
    repoint(&site, "current", ".worktrees/b");
    fs::remove_dir_all(site.path("skills/.worktrees/a")).unwrap();
    eventually("new calls get b", || gateway.run("demo").data() == "b");
    // Several scans get the chance to collect the snapshot too early.
    thread::sleep(Duration::from_millis(600));
    site.open_gate();
    has!(gateway.ended(&id), {"result": "a"});
    eventually("the old snapshot is collected", || !Path::new(&snapshot).exists());
}

#[test]
fn atomic_saves_all_take_effect_and_their_gaps_fail_no_call() {
    let site = Site::new();
    let gateway = site.echo("demo", "version: 0").set(json!({"scan": {"settle": "2s"}})).start();
    for version in 1..4 {
        fs::rename(site.path("skills/demo/skill.yaml"), site.path("skills/demo/skill.yaml~")).unwrap();
        // The gap is long enough for a scan to see it, and far shorter than `scan.settle`.
        thread::sleep(Duration::from_millis(150));
        site.manifest("demo", &format!("version: {version}"));
        eventually("the save is live", || {
            let reply = gateway.run("demo");
            reply.data();
            reply["meta"]["skill_version"] == json!(version.to_string())
        });
    }
}

#[test]
fn half_written_content_never_goes_live() {
    let site = Site::new();
    let gateway = site.echo("demo", "").start();
    for (content, rule) in [("", "empty-manifest"), ("description: x\nparameters: {type: ", "invalid-yaml")] {
        site.write("skills/demo/skill.yaml", content);
        eventually(rule, || gateway.skill("demo")["diagnostics"][0]["rule"] == rule);
        gateway.run("demo").data();
    }
    site.manifest("copied", "");
    gateway.until("copied", "unavailable");
    site.code("copied", "return 1");
    gateway.until("copied", "ready");
}

#[test]
fn a_root_that_vanishes_is_no_mass_deletion() {
    let site = Site::new();
    let gateway = site.echo("demo", "").start();
    fs::rename(site.path("skills"), site.path("away")).unwrap();
    has!(gateway.until("demo", "stale"), {"diagnostics": [{"rule": "mount-unreadable"}]});
    let gateway = gateway.restart();
    gateway.run("demo").data();
    assert_eq!(items(&gateway.get("/skills")["problems"]).len(), 1);
    fs::rename(site.path("away"), site.path("skills")).unwrap();
    gateway.until("demo", "ready");
}

#[test]
fn dependency_directories_are_skipped_and_limits_are_named_once() {
    let site = Site::new();
    site.echo("demo", "").echo("crowded", "").echo("heavy", "").write("skills/heavy/data", vec![0; 2 << 20]);
    for n in 0..60 {
        site.file(&format!("demo/.venv/{n}"), "").file(&format!("demo/node_modules/{n}"), "");
        site.file(&format!("crowded/{n}"), "");
    }
    let gateway = site.set(json!({"limits": {"skill_files": 50, "skill_size": "1 MiB"}})).start();
    gateway.run("demo").data();
    says!(gateway.skill("crowded"), "unavailable", "limits.skill_files");
    says!(gateway.skill("heavy"), "unavailable", "limits.skill_size");
    (0..3).for_each(|_| gateway.reload());
    assert_eq!(gateway.log().matches("limits.skill_files").count(), 1);
}

#[test]
fn a_link_out_of_the_mount_is_left_out() {
    let site = Site::new();
    site.file("demo/SKILL.md", "---\ndescription: d\n---\nBody").write("private.txt", "private");
    symlink(site.path("private.txt"), site.path("skills/demo/notes.txt")).unwrap();
    let gateway = site.start();
    has!(gateway.skill("demo"), {"status": "ready", "diagnostics": [{"rule": "left-out", "file": "notes.txt"}]});
    has!(gateway.run("demo").data(), {"files": []});
}

#[test]
fn deleted_snapshots_come_back_from_the_mount_or_the_database() {
    let site = Site::new();
    for name in ["current", "stale"] {
        site.shell(name, "", "cat notes/text").file(&format!("{name}/notes/text"), name);
    }
    let gateway = site.start();
    gateway.reload();
    site.write("skills/stale/skill.yaml", "");
    gateway.until("stale", "stale");
    let both_serve = || {
        for name in ["current", "stale"] {
            eventually(&format!("{name} serves"), || gateway.run(name)["data"] == name);
        }
    };
    remove_while_in_use(&site.path(".skillgate/snapshots"));
    both_serve();
    for snapshot in fs::read_dir(site.path(".skillgate/snapshots")).unwrap() {
        _ = fs::remove_file(snapshot.unwrap().path().join("notes/text"));
    }
    both_serve();
}

#[test]
fn a_state_directory_that_comes_back_is_private() {
    use std::os::unix::fs::MetadataExt;
    let site = Site::new();
    if site.setting("database_url").is_null() {
        site.set(json!({"database_url": format!("sqlite:{}", site.path("elsewhere.db").display())}));
    }
    let gateway = site.shell("a", "", "echo 1").start();
    fs::rename(site.path(".skillgate"), site.path("away")).unwrap();
    eventually("the skill serves", || gateway.run("a")["data"] == 1);
    assert_eq!(site.path(".skillgate").metadata().unwrap().mode() & 0o777, 0o700);
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs git; run with `cargo test-system`"]
    fn a_git_source_is_pulled_and_outlives_its_remote() {
        let git = programs::require("git");
        let site = Site::new();
        let commit = |version: u32| {
            site.write("repo/tools/v.yaml", format!("description: d\nrun: {{command: [echo, '{version}']}}"));
            site.write("repo/elsewhere/SKILL.md", "---\ndescription: Outside the path\n---\n");
            for words in ["init -q -b live", "add .", "-c user.name=t -c user.email=t@example.com commit -qm v"] {
                programs::run(Command::new(&git).args(words.split(' ')).current_dir(site.path("repo")));
            }
        };
        commit(1);
        let url = format!("file://{}", site.path("repo").display());
        let gateway =
            site.set(json!({"git": [{"url": url, "ref": "live", "path": "tools", "interval": "200ms"}]})).start();
        has!(gateway.get("/skills"), {"skills": [{"name": "v"}]});
        assert_eq!(gateway.run("v").data(), 1);
        commit(2);
        eventually("the commit is live", || gateway.run("v").data() == 2);
        let checkout = fs::read_dir(site.path(".skillgate/git")).unwrap().next().unwrap().unwrap().path();
        fs::rename(site.path(".skillgate/git"), site.path("deleted")).unwrap();
        eventually("a deleted checkout is pulled again", || checkout.join("current").exists());
        fs::remove_dir_all(site.path("repo")).unwrap();
        let gateway = gateway.restart();
        eventually("the failed pull is shown", || gateway.get("/skills")["problems"] != json!([]));
        assert_eq!(gateway.run("v").data(), 2);
    }
}
