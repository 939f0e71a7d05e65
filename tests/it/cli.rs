//! The commands, and the settings.

mod files;

use crate::support::*;

#[test]
fn a_new_skill_works_as_it_is_and_its_call_is_in_the_audit_log() {
    let site = Site::new();
    let gateway = site.start();
    site.env("SKILLGATE_URL", &gateway.url);
    says!(site.cli(&["new", "shop:greet"]).unwrap(), "skillgate call shop:greet");
    site.cli(&["new", "guide", "--kind", "instructions"]).unwrap();
    site.cli(&["new", "guide"]).unwrap_err();
    site.cli(&["new", "../up"]).unwrap_err();
    says!(site.cli(&["check"]).unwrap(), "2 of 2 skills are ready");
    site.cli(&["check", "--strict", "skills/shop_greet"]).unwrap();
    site.cli(&["eval", "--min-pass", "100"]).unwrap();
    gateway.reload();
    has!(gateway.skill("shop:greet"), {"status": "ready", "diagnostics": []});

    let envelope = parse(&site.cli(&["call", "shop:greet", r#"{"name": "\u001b[31m世界"}"#]).unwrap());
    says!(envelope["data"], "世界");
    says!(site.cli(&["call", "shop:greet", r#"{"name": []}"#]).unwrap_err(), "invalid_arguments");
    says!(site.cli(&["call", "shop:greet", "{name: 1}"]).unwrap_err(), "not JSON");
    let table = site.cli(&["audit", "--status", "success", "--caller", "local"]).unwrap();
    says!(table, text(&envelope["meta"]["invocation_id"]), "世界");
    assert!(table.lines().count() == 2 && !table.contains('\u{1b}'), "{table}");
    has!(parse(&site.cli(&["audit", "--json", "--arg", "name=nobody"]).unwrap()), {"items": []});
    gateway.stop();
    says!(site.cli(&["audit"]).unwrap_err(), "no gateway answers");
}

#[test]
fn skills_lists_each_status_with_the_errors_behind_it() {
    let site = Site::new();
    let gateway = site.echo("good", "").set(json!({"skills": ["skills", "absent"]})).closed().start();
    site.env("SKILLGATE_URL", &gateway.url).env("SKILLGATE_KEY", text(&site.setting("admin_key")));
    site.echo("bad", "timeout: \"\\e[31m\"");
    let printed = site.cli(&["skills", "--reload"]).unwrap();
    let rows: Vec<Vec<_>> = printed.lines().map(|line| line.split_whitespace().take(2).collect()).collect();
    assert_eq!(rows[..3], [["NAME", "STATUS"], ["bad", "unavailable"], ["good", "ready"]]);
    says!(printed, "bad: skill.yaml:2: ", "`timeout`", "absent: ");
    assert!(!printed.contains('\u{1b}'), "{printed}");

    let agent = site.create_key("bot", "--role agent --allow good");
    has!(parse(&site.cli(&["skills", "--json", "--key", &agent]).unwrap()), {"skills": [{"name": "good"}]});
    says!(site.cli(&["skills", "--reload", "--key", &agent]).unwrap_err(), "admin");
}

#[test]
fn a_write_in_doubt_is_marked_in_each_table_until_it_is_resolved() {
    let site = Site::new();
    let gateway = site.python("pay", "readonly: false", "effect(); raise TimeoutError()").start();
    site.env("SKILLGATE_URL", &gateway.url);
    let pay = |key| gateway.key(key).with("x-conversation-id", "chat").run("pay");
    let [paid, lost] = ["paid", "lost"].map(|key| pay(key).id().to_owned());
    let marks = |words: &[&str]| site.cli(words).unwrap().matches("skill_error (in doubt)").count();
    assert_eq!([marks(&["audit"]), marks(&["audit", "--conversation-id", "chat"])], [2, 2]);
    has!(parse(&site.cli(&["audit", "--json"]).unwrap())["items"][0], {"status": "skill_error"});

    let resolve = |id, more: &[&str]| site.cli(&[&["resolve", id, "--note", "Checked"], more].concat());
    says!(resolve(&paid, &["applied", "--data", "{receipt"]).unwrap_err(), "not JSON");
    says!(resolve(&paid, &["applied", "--data", r#"{"paid": 1.10}"#]).unwrap(), "pay is resolved as applied");
    says!(resolve(&paid, &["not_applied"]).unwrap_err(), "already resolved");
    says!(resolve(&lost, &["not_applied"]).unwrap(), "resolved as not_applied");
    assert_eq!(marks(&["audit"]), 0);
    says!(pay("paid").text, r#""paid":1.10"#);
    pay("lost");
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn a_settings_file_that_is_not_named_stops_the_start_and_a_new_database_is_announced() {
    let site = Site::new();
    let output = site.serve(".skillgate").env_remove("SKILLGATE_CONFIG").output().unwrap();
    assert!(!output.status.success() && !site.path(".skillgate").exists());
    says!(String::from_utf8_lossy(&output.stderr), "--config skillgate.yaml");

    let create = |name| {
        let output =
            site.command().env_remove("SKILLGATE_CONFIG").args(["keys", "create", name, "--role=agent"]).output();
        String::from_utf8(output.unwrap().stderr).unwrap().contains("makes a new one")
    };
    assert_eq!([create("first"), create("second")], [true, false]);
}

#[test]
fn check_fails_with_the_file_and_line() {
    let site = Site::new();
    site.echo("good", "").echo("bad", "timeout: soon");
    says!(site.cli(&["check"]).unwrap_err(), "skill.yaml:2", "`timeout`", "1 of 2");
    site.file("shared.py", "").file("good/run.py", "import shared\ndef run(params): pass");
    std::os::unix::fs::symlink("../shared.py", site.path("skills/good/shared.py")).unwrap();
    says!(site.cli(&["check", "skills/good"]).unwrap(), "1 of 1");
    site.write("elsewhere/one.yaml", "description: d\nrun: {command: ['true']}");
    says!(site.cli(&["check", "elsewhere/one.yaml"]).unwrap(), "1 of 1");
}

#[test]
fn a_flag_beats_a_variable_and_a_variable_the_file() {
    let site = Site::new();
    for root in ["file", "variable", "flag"] {
        site.write(&format!("{root}/{root}.yaml"), "description: d\nrun: {command: ['true']}");
    }
    let served = |flags: &[&str]| {
        let gateway = Gateway::launch(&site, site.serve(".skillgate").args(flags)).ready();
        each(&gateway.get("/skills")["skills"], "/name")
    };
    site.set(json!({"skills": ["file"]}));
    has!(served(&[]), ["file"]);
    site.env("SKILLGATE_SKILLS", "variable");
    has!(served(&[]), ["variable"]);
    has!(served(&["--skills", "flag"]), ["flag"]);
}

#[test]
fn a_wrong_setting_stops_the_start_and_is_named() {
    for (settings, cause) in [
        ("limits: {request_bdy: 1 MiB}", "did you mean `request_body`"),
        ("calls: {timeout: soon}", "calls.timeout"),
        ("limits: {nesting: '32', logs: big}", "like 64 KiB"),
        ("listen: everywhere", "listen"),
        ("database_url: mysql://user:hunter2@db/x", "postgres://"),
        ("admin_key: short", "at least 16"),
        ("secrets: [{name: A, env: A}]", "skills"),
    ] {
        let site = Site::new();
        let error = site.write("my.yaml", format!("{settings}\n")).env("SKILLGATE_CONFIG", "my.yaml");
        let flags = if settings.starts_with("listen") { &["serve"][..] } else { &["serve", "--listen", "127.0.0.1:0"] };
        let error = error.cli(flags).unwrap_err();
        says!(error, cause);
        assert!(!error.contains("hunter2"));
    }
}

#[cfg(feature = "embeddings")]
mod models {
    use super::*;

    #[test]
    #[ignore = "needs the default embedding model; run with `cargo test-models`"]
    fn a_new_skill_passes_its_cases_with_the_default_model() {
        let site = Site::new();
        site.with_default_model().cli(&["new", "greet"]).unwrap();
        says!(site.cli(&["eval", "--min-pass", "100"]).unwrap(), "100.0%");
    }
}
