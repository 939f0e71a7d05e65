//! Tests of how manifests load.

use std::{fs, sync::Arc, time::Duration};

use proptest::prelude::*;
use serde_json::json;

use super::{manifest::LoadedManifest, *};
use crate::config::Config;

const RUN: (&str, &str) = ("run.py", "def run(params):\n    return params\n");

fn load(files: &[(&str, &str)]) -> LoadedManifest {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    let snapshot = Snapshot {
        dir: dir.path().into(),
        files: files.iter().map(|(name, _)| name.to_string()).collect(),
        libraries: None,
    };
    static CONFIG: std::sync::LazyLock<Config> = std::sync::LazyLock::new(Config::defaults);
    manifest::load(Arc::new(snapshot), "digest", "folder", &CONFIG.limits)
}

/// Loads a Python skill whose `skill.yaml` has these keys, starting on line 2.
fn python(keys: &str) -> LoadedManifest {
    load(&[("skill.yaml", &format!("description: Does it.\n{keys}")), RUN])
}

/// Loads a `SKILL.md` whose front matter has these keys, starting on line 3.
fn package(keys: &str) -> LoadedManifest {
    load(&[("SKILL.md", &format!("---\ndescription: Does it.\n{keys}\n---\nBody."))])
}

#[track_caller]
fn serves(loaded: LoadedManifest, warnings: &[&str]) -> Skill {
    let rules: Vec<_> = loaded.diagnostics.iter().map(|diagnostic| diagnostic.rule.as_str()).collect();
    assert!(rules == warnings && loaded.skill.is_some(), "{:#?}", loaded.diagnostics);
    loaded.skill.unwrap()
}

#[track_caller]
fn fails(loaded: LoadedManifest, rule: &str, line: usize) -> Diagnostic {
    let first = loaded.diagnostics.first().expect("a diagnostic");
    assert!(loaded.skill.is_none() && first.is_error() && first.rule == rule && first.line == Some(line), "{first:#?}");
    assert!(first.file.is_some() && first.hint.is_some(), "{first:#?}");
    first.clone()
}

#[test]
fn only_the_description_is_required() {
    let skill = serves(python(""), &[]);
    assert_eq!(
        (skill.name.as_str(), skill.kind, &skill.idempotency),
        ("folder", Kind::Unstated, &Idempotency::Optional)
    );
    assert!(matches!(skill.run, Run::Python(_)) && skill.permissions.network);
    fails(load(&[("skill.yaml", "name: a"), RUN]), "no-description", 1);
    fails(load(&[("skill.yaml", "\n"), RUN]), "empty-manifest", 1);
    assert_eq!(load(&[("skill.yaml", "description: a")]).diagnostics[0].rule, "nothing-to-run");
}

#[test]
fn keys_match_in_any_spelling() {
    let keys = "Skill-ID: a:b\nreadOnly: 'No'\nCONFIRMATION_REQUIRED: yes\ntimeout: 1.5\nresultChars: '90'\ntags: x, y";
    let skill = serves(python(keys), &[]);
    assert_eq!((skill.tool_name.as_str(), skill.kind, skill.idempotency), ("a__b", Kind::Write, Idempotency::Required));
    assert_eq!((skill.timeout, skill.result_chars), (Some(Duration::from_millis(1500)), Some(90)));
    assert!(skill.confirmation_required && skill.tags == ["x", "y"]);
    fails(python("readonly: true\nread_only: false"), "duplicate-key", 3);
}

#[test]
fn name_and_version_are_read_as_typed() {
    for (name, version) in [("12306", "1.10"), ("0x1F", "1e3"), ("true", "2024-01-01")] {
        let skill = serves(python(&format!("name: {name}\nversion: {version}")), &[]);
        assert_eq!((skill.name.as_str(), skill.version.as_deref()), (name, Some(version)));
    }
    fails(python("name: SkillGate_search"), "reserved-name", 2);
    fails(python("name: \"a\\nb\""), "invalid-name", 2);
}

#[test]
fn a_guard_is_never_dropped() {
    for misspelled in ["confirmation_requried: true", "requires_approval: true", "confirm: true"] {
        fails(python(misspelled), "misspelled-guard", 2);
        fails(package(misspelled), "misspelled-guard", 3);
    }
    for misspelled in ["readonyl: false", "idempotence: required", "permission: {network: false}", "paramters: []"] {
        fails(python(misspelled), "misspelled-guard", 2);
    }
    let unreadable = ["confirmation_required: maybe", "confirmation_required:", "readonly: 2", "idempotency: true"];
    let more = [
        "idempotency: {by: []}",
        "idempotency: {by: [absent]}",
        "timeout: soon",
        "timeout: 0",
        "concurrency: 0",
        "concurrency: {by: []}",
        "concurrency: {by: [absent]}",
        "concurrency: {per: [a]}",
    ];
    for keys in unreadable.into_iter().chain(more).chain(["permissions: {netwrok: false}", "permissions: [network]"]) {
        fails(python(keys), "invalid-value", 2);
    }
    fails(package("risk: hgih\nconfirmation_required: true"), "invalid-value", 3);
    fails(package("metadata:\n  confirmation_required: true"), "misplaced-guard", 4);
    fails(python("parameters:\n  type: object\n  readonly: false"), "misplaced-guard", 4);
    fails(python("run:\n  python: run.py\n  confirmation_required: true"), "invalid-run", 4);
    fails(package("  confirmation_required: true"), "invalid-yaml", 3);
    fails(load(&[("SKILL.md", "# Title\n---\nconfirmation_required: true\n---\nBody.")]), "misplaced-guard", 3);
    fails(load(&[("SKILL.md", "---\ndescription: a\n---\nBody."), ("skill.yaml", "")]), "empty-manifest", 1);
}

#[test]
fn keys_with_no_effect_warn() {
    let loaded = python("descriptoin: x\nretries: 2\ncache: 30s\ndepends_on: [a]\nx-team: a\nlicense: MIT");
    assert_eq!(loaded.diagnostics[0].hint.as_deref(), Some("did you mean `description`?"));
    assert_eq!(serves(loaded, &["unknown-key", "no-effect", "no-effect"]).retries, None);
}

#[test]
fn every_parameter_style_gives_the_same_schema() {
    let properties = json!({"sku": {"type": "string"}, "n": {"type": "integer", "default": 1}});
    let expected = json!({"type": "object", "properties": properties, "required": ["sku"]});
    for style in [
        expected.to_string().as_str(),
        "[{name: sku, type: str, required: yes}, {Name: n, type: int, default: 1, required: false}]",
        "{sku: {type: string, required: true}, n: {type: integer, default: 1}}",
    ] {
        let visible = serves(python(&format!("parameters: {style}")), &[]).parameters.visible().clone();
        assert_eq!((&visible["properties"], &visible["required"]), (&properties, &expected["required"]), "{style}");
    }
    assert!(!serves(python("parameters: [{name: pin, sensitive: true}]"), &[]).parameters.sensitive_names().is_empty());
    fails(python("parameters:\n- name: a\n- name: a"), "invalid-value", 4);
    fails(python("parameters:\n- name: a\n  requried: true"), "invalid-value", 4);
    fails(python("parameters:\n- name: a\n- name: b\n  type: strnig"), "invalid-schema", 5);
}

#[test]
fn reads_each_kind_of_run_block() {
    let run = |block: &str| serves(python(&format!("run: {block}")), &[]).run;
    assert!(matches!(run("./run.py"), Run::Python(file) if file.as_os_str() == "run.py"));
    assert!(matches!(run("{command: [sleep, 1.50]}"), Run::Command(words) if words == ["sleep", "1.50"]));
    assert!(matches!(run("{http: {url: 'http://a', method: put}}"), Run::Http(request) if request.method == "PUT"));
    assert!(fails(python("run: {python: rnu.py}"), "missing-entry-point", 2).hint.unwrap().contains("run.py"));
    fails(python("run: {python: ../other/run.py}"), "missing-entry-point", 2);
    fails(python("run: {command: 'a | b'}"), "invalid-value", 2);
    fails(python("run: {python: run.py, command: [a]}"), "invalid-run", 2);
    fails(python("run:\n  http:\n    url: x\n    header: {}"), "invalid-run", 5);
}

#[test]
fn front_matter_survives_how_it_was_typed() {
    let clean = "---\nname: a\ndescription: Does it.\n---\nOne\n\n---\nTwo\n";
    let variants =
        [format!("\u{feff}{clean}"), clean.replace("---\nname", "\n--- \nname"), clean.replace('\n', "\r\n")];
    for text in variants {
        let skill = serves(load(&[("skill.md", &text)]), &[]);
        assert!(matches!(&skill.run, Run::Instructions(body) if body == "One\n\n---\nTwo"));
        assert_eq!((skill.name.as_str(), skill.kind), ("a", Kind::Read));
    }
    for description in
        ["Two modes: fast and slow", "`jq` made easy", "\"Ship\" it: now", "[Beta] Does it", "*Very* good"]
    {
        let text =
            format!("---\ndescription: {description}\n  and more\nconfirmation_required: true\nodd: 1\n---\nBody.");
        let loaded = load(&[("SKILL.md", &text)]);
        assert_eq!(loaded.diagnostics.last().unwrap().line, Some(5));
        let skill = serves(loaded, &["unquoted-value", "unknown-key"]);
        assert!(skill.confirmation_required && skill.description == format!("{description} and more"));
    }
    fails(load(&[("SKILL.md", "---\nname: a\ndescription: [cut\n---\n")]), "invalid-yaml", 4);
    fails(load(&[("SKILL.md", "---\nname: a\ndescription: cut")]), "invalid-manifest", 1);
}

#[test]
fn a_missing_description_comes_from_the_body() {
    let bare = load(&[("SKILL.md", "# Title\n\n```\ncode\n```\nFirst line\nand second.\n\nMore.")]);
    assert_eq!(serves(bare, &["no-front-matter", "no-description"]).description, "First line and second.");
    assert_eq!(serves(load(&[("SKILL.md", "---\n---\n# Title")]), &["no-description"]).description, "Title");
}

#[test]
fn other_tools_uses_of_our_keys_only_warn_in_a_package() {
    for keys in ["version: {major: 1}", "risk: unknown", "run: npm test", "parameters: a, b", "timeout: long"] {
        assert!(matches!(serves(package(keys), &["invalid-value"]).run, Run::Instructions(_)), "{keys}");
    }
    assert!(!serves(package("permissions: [files]"), &["invalid-value"; 2]).permissions.network);
    assert!(serves(package("permissions: [files, network]"), &["invalid-value"]).permissions.network);
    assert!(!serves(package("permissions: {network: false, shell: true}"), &["invalid-value"]).permissions.network);
}

#[test]
fn run_py_beside_skill_md_is_an_entry_point_only_if_it_looks_like_one() {
    let front = ("SKILL.md", "---\ndescription: a\n---\nBody.");
    assert!(matches!(serves(load(&[front, RUN]), &[]).run, Run::Python(_)));
    for script in ["print('hello')", "def run(cmd):\n    pass\nif __name__ == '__main__':\n    run(1)"] {
        let skill = serves(load(&[front, ("run.py", script)]), &["not-an-entry-point"]);
        assert!(matches!(skill.run, Run::Instructions(_)));
    }
}

#[test]
fn skill_yaml_adds_to_front_matter_and_wins() {
    let front = ("SKILL.md", "---\nname: a\ndescription: Old.\ntags: [kept]\n---\nBody.");
    let skill = serves(load(&[front, ("skill.yaml", "Description: New.\nconfirmation_required: true")]), &[]);
    assert!(skill.description == "New." && skill.tags == ["kept"] && skill.confirmation_required);
}

#[test]
fn tool_names_follow_the_published_rule() {
    assert_eq!(tool_name("inventory:query:stock"), "inventory__query__stock");
    assert_eq!(tool_name("12306"), "_12306_e17cbf7d");
    assert_eq!(tool_name("Excel / XLSX"), "Excel___XLSX_789452f6");
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_tool_name_is_legal_and_maps_to_itself(name in "[a-c0-9:_ ./测-]{1,80}") {
        let tool = tool_name(&name);
        prop_assert!(tool.len() <= 64 && tool.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)));
        prop_assert!(tool.starts_with(|c: char| c == '_' || c.is_ascii_alphabetic()));
        prop_assert_eq!(tool_name(&tool), tool);
    }

    #[test]
    fn no_single_typo_drops_the_confirmation(at in 0..28usize, cut in 0..2usize, typed in "[a-z :_\t：]?", in_package: bool) {
        let mut line = String::from("confirmation_required: true\n");
        line.replace_range(at..at + cut, &typed);
        let loaded = if in_package { package(&line) } else { python(&line) };
        prop_assert!(loaded.skill.is_none_or(|skill| skill.confirmation_required), "{line:?}");
    }

    #[test]
    fn any_manifest_serves_or_says_why_not(
        text in r"(---\n|\n|\n  |name: |description: |run: |parameters: |permissions: |- |\[|\]|\{|\}|a|测|1|: |'|`|#){0,24}",
        file in prop::sample::select(&["SKILL.md", "skill.yaml"]),
    ) {
        let loaded = load(&[(file, &text), RUN]);
        prop_assert_eq!(loaded.skill.is_none(), loaded.diagnostics.iter().any(Diagnostic::is_error));
    }
}

#[test]
fn the_published_schema_has_every_key() {
    let schema: serde_json::Value = serde_json::from_str(include_str!("../../config/skill.schema.json")).unwrap();
    let mut published: Vec<_> = schema["properties"].as_object().unwrap().keys().map(String::as_str).collect();
    let mut read: Vec<_> =
        <super::ManifestKey as strum::VariantArray>::VARIANTS.iter().map(|key| key.as_str()).collect();
    published.sort_unstable();
    read.sort_unstable();
    assert_eq!(published, read);
}
