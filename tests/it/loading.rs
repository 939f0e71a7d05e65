//! What loads, what does not, and what its author is told.

use crate::support::*;

#[test]
fn a_broken_skill_says_where_and_stops_no_other() {
    let site = Site::new();
    site.echo("good", "").echo("trains", "name: 12306\nversion: 1.10");
    site.echo("yaml", "tags: [a\nversion: 1").echo("guard", "confirmation_requried: true");
    site.echo("schema", "parameters:\n  type: object\n  properties:\n    a: {type: strnig}");
    site.manifest("syntax", "").file("syntax/run.py", "x = 1\ndef run(params:\n");
    site.manifest("module", "").file("module/run.py", "import not_a_module");
    site.manifest("nothing", "").echo("reserved", "name: skillgate_search");
    site.echo("deep", &format!("tags: {}", "[".repeat(60_000))).echo("large", &"# padding\n".repeat(120_000));
    site.write("skills/wide/SKILL.md", "\u{FEFF}---\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let gateway = site.start();
    for (name, file, cause) in [
        ("yaml", "skill.yaml", "invalid-yaml"),
        ("guard", "skill.yaml", "confirmation_required"),
        ("schema", "skill.yaml", "strnig"),
        ("syntax", "run.py", "SyntaxError"),
        ("module", "run.py", "`not_a_module`"),
        ("nothing", "skill.yaml", "nothing-to-run"),
        ("skillgate_search", "skill.yaml", "reserved-name"),
        ("deep", "skill.yaml", "limits.nesting"),
        ("large", "skill.yaml", "limits.manifest"),
        ("wide", "SKILL.md", "UTF-16"),
    ] {
        let skill = gateway.skill(name);
        has!(skill, {"status": "unavailable"});
        let diagnostic = &skill["diagnostics"][0];
        has!(diagnostic, {"severity": "error", "file": file});
        says!(diagnostic, cause);
        assert!(diagnostic["hint"].is_string(), "{diagnostic}");
    }
    assert_eq!(["syntax", "guard", "schema"].map(|it| gateway.skill(it)["diagnostics"][0]["line"].take()), [2, 2, 5]);
    says!(gateway.run("syntax").fails(503, "skill_unavailable"), "SyntaxError");
    has!(gateway.run("12306"), {"success": true, "meta": {"skill_version": "1.10"}});
    assert_eq!(items(&gateway.tool_names("builtins=false")).len(), 2);
}

#[test]
fn packages_load_as_people_write_them() {
    let site = Site::new();
    site.file("colon/SKILL.md", "---\ndescription: Two modes: fast and slow\n---\nBody\n\n---\n\nMore");
    site.write("skills/windows/SKILL.md", "\u{FEFF}--- \r\ndescription: Saved on Windows\r\n---\r\nBody\r\n");
    site.file("bare/skill.md", "# Title\n\nNo front matter here.");
    site.file(
        ".curated/a/b/deep/SKILL.md",
        "---\nname: Excel / XLSX\ndescription: d\ntags: a, b\nmetadata: {a: {b: 1}}\n---\n",
    );
    site.file("colon/inner/SKILL.md", &format!("---\ndescription: {}\nallowed-tools: Bash\n---\n", "测".repeat(400)));
    site.file("both/SKILL.md", "---\ndescription: Loses\nversion: 1\n---\nBody")
        .file("both/skill.yaml", "description: Wins");
    site.file("tools/one.yaml", "description: One file\nRead-Only: yes\nrun: {command: [echo, '1']}");
    site.file("tools/compose.yaml", "services: {db: {image: postgres}}");
    site.write("more/other/SKILL.md", "---\ndescription: In a second root\n---\n");
    let gateway = site.set(json!({"skills": ["skills", "more"]})).start();
    let skills = gateway.get("/skills").ok()["skills"].take();
    has!(each(&skills, "/name"), ["Excel / XLSX", "bare", "both", "colon", "inner", "one", "other", "windows"]);
    assert_eq!(each(&skills, "/status"), json!(vec!["ready"; 8]));
    has!(gateway.skill("colon"), {"description": "Two modes: fast and slow", "diagnostics": [{"severity": "warning"}]});
    has!(gateway.run("colon").data(), {"instructions": "Body\n\n---\n\nMore"});
    has!(gateway.skill("windows"), {"description": "Saved on Windows", "diagnostics": []});
    has!(gateway.skill("both"), {"description": "Wins", "version": "1"});
    has!(gateway.skill("one"), {"kind": "read"});
    says!(gateway.get("/tools").text, "测".repeat(400));
}

#[test]
fn any_name_gets_a_legal_and_stable_tool_name() {
    let site = Site::new();
    let names = ["Excel / XLSX", "Excel . XLSX", "库存", &"long".repeat(19), &"long".repeat(20)];
    names.iter().enumerate().for_each(|(n, name)| _ = site.shell(&n.to_string(), &format!("name: {name}"), "true"));
    let gateway = site.start();
    let legal = regex::Regex::new("^[A-Za-z_][A-Za-z0-9_-]{0,54}_[0-9a-f]{8}$").unwrap();
    let mut called = Vec::new();
    for tool in items(&gateway.tool_names("builtins=false")) {
        assert!(legal.is_match(text(tool)), "{tool}");
        called.push(gateway.run(text(tool))["meta"]["skill"].clone());
    }
    assert!(names.iter().all(|name| called.contains(&json!(name))), "{called:?}");
}

#[test]
fn a_duplicate_name_has_a_fixed_winner_that_no_newcomer_displaces() {
    let site = Site::new();
    let gateway = site.shell("m", "name: deploy", "echo m").shell("z", "name: deploy", "echo z").start();
    assert_eq!(gateway.run("deploy").data(), "m");
    site.shell("a", "name: deploy", "echo a");
    gateway.reload();
    assert_eq!(gateway.run("deploy").data(), "m");
    let gateway = gateway.restart();
    assert_eq!(gateway.run("deploy").data(), "m");
    let skills = gateway.get("/skills").ok()["skills"].take();
    has!(each(&skills, "/status"), ["ready", "unavailable", "unavailable"]);
    says!(skills[1]["diagnostics"], "duplicate-name", "skills/m", "skills/a");
    fs::remove_dir_all(site.path("skills/m")).unwrap();
    eventually("the next takes over", || gateway.run("deploy")["data"] == "a");
}

#[test]
fn a_broken_edit_leaves_the_last_good_revision_serving_also_after_a_restart() {
    let site = Site::new();
    let gateway = site.python("v", "", "return 1").start();
    let good = gateway.skill("v")["revision"].take();
    site.code("v", "return (");
    has!(gateway.until("v", "stale"), {"revision": good, "diagnostics": [{"file": "run.py"}]});
    assert_eq!(gateway.run("v").data(), 1);
    let gateway = gateway.restart();
    has!(gateway.skill("v"), {"status": "stale", "revision": good});
    assert_eq!(gateway.run("v").data(), 1);
    site.code("v", "return 1");
    has!(gateway.until("v", "ready"), {"revision": good, "diagnostics": []});
}

#[test]
fn edits_go_live_with_no_failed_call() {
    let site = Site::new();
    let gateway = site.python("v", "readonly: true\nretries: 0", "return 0").start();
    for version in 1..4 {
        site.code("v", &format!("return {version}"));
        together(3, |_| eventually("the edit is live", || gateway.run("v").data() == version));
    }
    eventually("the history has them", || items(&gateway.skill("v")["history"]).len() == 4);
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    let site = Site::new();
    let gateway = site.python("v", "", "import helper; return helper.V").file("v/helper.py", "V=1").start();
    let helper = site.path("skills/v/helper.py");
    let modified = helper.metadata().unwrap().modified().unwrap();
    programs::run(std::process::Command::new(programs::python()).args(["-m", "py_compile"]).arg(&helper));
    assert_eq!(gateway.run("v").data(), 1);
    site.file("v/helper.py", "V=2");
    fs::File::options().write(true).open(&helper).unwrap().set_modified(modified).unwrap();
    eventually("the new helper runs", || gateway.run("v").data() == 2);
}

#[test]
fn the_gateway_writes_nothing_to_the_mount() {
    let site = Site::new();
    let gateway = site.python("v", "", "import helper; return os.getpid()").file("v/helper.py", "").start();
    let (revision, pid) = (gateway.skill("v")["revision"].take(), gateway.run("v").data());
    gateway.reload();
    assert_eq!((gateway.skill("v")["revision"].take(), gateway.run("v").data()), (revision, pid));
    assert_eq!(fs::read_dir(site.path("skills/v")).unwrap().count(), 3);
}

#[test]
fn the_state_directory_is_private() {
    use std::os::unix::fs::MetadataExt;
    let site = Site::new();
    let _gateway = site.start();
    assert_eq!(fs::metadata(site.path(".skillgate")).unwrap().mode() & 0o777, 0o700);
}

#[test]
fn the_index_follows_the_catalog() {
    let site = Site::new();
    let gateway = site.echo("stock", "description: Live stock. Use it often.\ntrigger_keywords: [库存]").start();
    let revision = gateway.skill("stock")["revision"].take();
    let line = json!({"name": "stock", "summary": "Live stock.", "keywords": ["库存"], "revision": revision});
    assert_eq!(gateway.get("/skills?view=index").ok(), json!({"skills": [line]}));
    fs::remove_dir_all(site.path("skills/stock")).unwrap();
    eventually("it is gone", || gateway.get("/skills?view=index")["skills"] == json!([]));
}

#[test]
fn a_manifest_under_a_near_miss_of_its_name_is_reported() {
    let site = Site::new();
    let (yaml, markdown) = ("description: Refunds an order", "---\nname: a\ndescription: A guide\n---\nText");
    let misnamed = [
        ("a/skills.yaml", yaml),
        ("b/skill.yaml.txt", yaml),
        ("c/SKILL.md.txt", "Only text"),
        ("d/SKILLS.md", markdown),
        ("e/skil.yaml", yaml),
        ("f/skill.json", r#"{"description": "d"}"#),
        ("g/Skill .md", markdown),
        ("h/manifest.yaml", yaml),
        ("i/SKILL (1).md", markdown),
        ("j/skill.toml", "description = \"d\""),
        ("k/refund.yml", "description: d\nreadonly: false"),
        ("l/skill.ymal", yaml),
        ("m/SKILL.txt", markdown),
        ("n/SKIL.md", "Only text"),
        ("o/SKILLS.md", "---\ndescription: d\n---\n"),
    ];
    let ordinary = [
        ("SKILLS.md", markdown),
        ("docs/skills.md", "---\ntitle: Skills\ndescription: What they are\n---\n"),
        ("docs/skill.mdx", "# What a skill is"),
        ("docs/skill-1.md", "# Lesson one"),
        (".claude/commands/skills.md", "---\ndescription: Lists the skills\n---\n"),
        ("docs/skill.png", ""),
        ("docs/spill.md", "# Spills"),
        ("deploy/manifest.yaml", "kind: Service\ndescription: d"),
        ("site/skills.json", r#"{"skills": []}"#),
        ("off/SKILL.md.disabled", markdown),
        ("tools/skill.py", ""),
        ("tools/skills.yaml", "description: d\nrun: {command: [echo]}"),
        ("h/action.yml", "description: d\nruns: {}"),
        ("real/SKILL.md", markdown),
        ("real/assets/SKILL.md.txt", markdown),
    ];
    misnamed.iter().chain(&ordinary).for_each(|(name, content)| _ = site.file(name, content));
    let gateway = site.file("h/run.py", "").file("k/run.js", "").start();
    let problems = || each(&gateway.get("/skills")["problems"], "/message");
    let named: Vec<_> = items(&problems()).iter().map(|it| text(it).split('`').nth(1).unwrap().to_owned()).collect();
    assert_eq!(named, misnamed.map(|(name, _)| name));
    says!(site.cli(&["check"]).unwrap_err(), "`a/skills.yaml`", "rename it to `skill.yaml`", "rename it to `SKILL.md`");
    fs::rename(site.path("skills/c/SKILL.md.txt"), site.path("skills/c/SKILL.md")).unwrap();
    gateway.until("c", "ready");
    assert_eq!(items(&problems()).len(), misnamed.len() - 1);
}

#[test]
fn a_guard_in_a_misnamed_file_beside_the_manifest_is_never_dropped() {
    let site = Site::new();
    let cases = [
        ("skills.yaml", "confirmation_required: true", json!([{"rule": "misplaced-guard", "file": "skills.yaml"}])),
        ("skill.yaml.txt", "timeout: 5s", json!([{"rule": "misplaced-guard"}])),
        ("manifest.yaml", "permissions: {network: false}", json!([{"rule": "misplaced-guard"}])),
        ("skill.json", r#"{"requiresApproval": true}"#, json!([{"rule": "misplaced-guard"}])),
        ("skil.yaml", "tags: [a]", json!([{"rule": "misnamed-manifest", "severity": "warning"}])),
        ("skill.json", r#"{"name": "a", "permissions": ["network"], "timeout": 5}"#, json!([])),
        ("skill.yaml.bak", "confirmation_required: true", json!([])),
    ];
    for (number, (file, content, _)) in cases.iter().enumerate() {
        site.file(&format!("s{number}/SKILL.md"), "---\ndescription: d\n---\n")
            .file(&format!("s{number}/{file}"), content);
    }
    let gateway = site.start();
    for (number, (_, _, diagnostics)) in cases.iter().enumerate() {
        let status = if number < 4 { "unavailable" } else { "ready" };
        has!(gateway.skill(&format!("s{number}")), {"status": status, "diagnostics": diagnostics});
    }
}

#[test]
fn a_list_of_allowed_tools_is_said_not_to_be_enforced() {
    let site = Site::new();
    let spellings = [
        "allowed-tools: Bash(git: *) Read",
        "allowedTools: [Read]",
        "disallowed_tools: Bash",
        "metadata: {allowed-tools: Read}",
    ];
    for (number, keys) in spellings.iter().enumerate() {
        site.file(&format!("s{number}/SKILL.md"), &format!("---\ndescription: d\n{keys}\n---\n"));
    }
    let gateway = site.echo("s4", "allowed-tools: Read").start();
    for number in 0..=spellings.len() {
        let skill = gateway.skill(&format!("s{number}"));
        has!(skill, {"status": "ready"});
        says!(skill["diagnostics"], "not-enforced", "ools` is not enforced", "`permissions`");
        assert!(!skill.to_string().contains("unknown-key"), "{skill}");
    }
}

#[test]
fn secrets_declared_in_another_agents_way_are_given_when_granted_and_else_warned_of() {
    let site = Site::new();
    let forms = [
        "metadata: {openclaw: {requires: {env: [TOKEN], bins: [curl]}, primaryEnv: TOKEN}}",
        "metadata: {clawdbot: {primaryEnv: TOKEN}}",
        r#"metadata: '{"moltbot": {"requires": {"env": ["TOKEN"],},}}'"#,
        r#"metadata: {openclaw: '{"envVars": [{"name": "TOKEN"}, {"name": "EXTRA", "required": false}]}'}"#,
        "required_environment_variables: [{name: TOKEN, prompt: Your token}]",
        "prerequisites: {env_vars: [TOKEN]}",
    ];
    let groups = ["granted", "refused"];
    for (group, (number, keys)) in
        groups.iter().flat_map(|group| forms.iter().enumerate().map(move |form| (group, form)))
    {
        site.file(&format!("{group}{number}/SKILL.md"), &format!("---\ndescription: d\n{keys}\n---\nText"));
        site.file(
            &format!("{group}{number}/a.sh"),
            r#"echo "${#TOKEN} ${#OTHER} $TOKEN" >&2; echo "${#TOKEN} ${#OTHER}""#,
        );
    }
    site.file("strict/SKILL.md", &format!("---\ndescription: d\nsecrets: [TOKEN]\n{}\n---\n", forms[0]));
    let secrets = json!([
        {"name": "TOKEN", "env": "VALUE", "skills": "granted*"},
        {"name": "OTHER", "env": "VALUE", "skills": "*"},
    ]);
    site.env("VALUE", "hunter2-hunter2").set(json!({"secrets": secrets, "sandbox": {"unconfined_scripts": true}}));
    let gateway = site.start();
    let run = |skill: &str| gateway.call("skillgate_run_script", json!({"skill": skill, "script": "a.sh"}));
    for number in 0..forms.len() {
        let [granted, refused] = groups.map(|group| format!("{group}{number}"));
        has!(gateway.skill(&granted), {"status": "ready", "diagnostics": []});
        let reply = run(&granted);
        has!(reply.data(), {"stdout": "15 0\n"});
        assert!(!gateway.record(&reply).to_string().contains("hunter2"));
        has!(gateway.skill(&refused), {"status": "ready", "diagnostics": [{"rule": "secret-not-granted"}]});
        has!(gateway.run(&refused).data(), {"instructions": "Text"});
        has!(run(&refused).data(), {"stdout": "0 0\n"});
    }
    has!(gateway.skill("strict"), {"status": "unavailable"});
}
