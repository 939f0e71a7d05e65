//! The rules of `expose`, which need no interpreter.

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Map, Value, json};

use super::*;

const FUNCTIONS: [&str; 5] = ["get_trip", "get_secrets", "book", "delete_trip", "delete_draft"];

fn members(manifest: &str) -> Result<Vec<Skill>, Vec<Diagnostic>> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("skill.yaml"), format!("from: {{python: trips}}\n{manifest}")).unwrap();
    let snapshot = Arc::new(Snapshot { dir: dir.path().into(), files: vec!["skill.yaml".into()], libraries: None });
    let describe = |name: &str| DescribedFunction {
        name: name.into(),
        is_public: name != "get_secrets",
        description: Some("Does it.".into()),
        ..DescribedFunction::default()
    };
    let config = Config::defaults();
    let members =
        CollectionManifest::load(snapshot, "", "trips", &config)?.members(&FUNCTIONS.map(describe), &[], &config)?;
    members.into_iter().map(|(_, loaded)| loaded.skill.ok_or(loaded.diagnostics)).collect()
}

fn served(expose: &str) -> String {
    let names = members(&format!("expose: {expose}")).unwrap().into_iter().map(|skill| skill.function.unwrap().name);
    names.collect::<Vec<_>>().join(" ")
}

#[test]
fn only_a_narrower_entry_serves_what_an_earlier_one_hides() {
    assert_eq!(served(r#"{"*": false, "get_*": {}}"#), "get_trip");
    assert_eq!(served(r#"{"delete_*": false, "get_s*": no, "*": {}}"#), "get_trip book");
    assert_eq!(served(r#"{delete_draft: , "*": true, "*_*": false}"#), "book delete_draft");
    assert_eq!(served("[book, \"get_t*\"]"), "get_trip book");
    assert_eq!(served("book, get_trip"), "get_trip book");
}

#[test]
fn a_globs_guard_holds_for_a_function_that_only_its_exact_name_serves() {
    let members = members(r#"expose: {"get_s*": {confirmation_required: true}, get_secrets: {timeout: 2s}}"#).unwrap();
    assert!(members.len() == 1 && members[0].confirmation_required);
}

#[test]
fn an_entry_that_grants_a_path_does_not_bring_the_network_back() {
    let book = members("permissions: {network: false, read: [/a]}\nexpose: {book: {permissions: {read: [/b]}}}");
    let permissions = &book.unwrap()[0].permissions;
    assert_eq!((permissions.network, &permissions.read[..]), (false, &["/b".into()][..]));
}

#[test]
fn a_misspelled_name_is_an_error_only_where_a_function_could_go_unguarded() {
    for (entry, is_error) in [
        ("bok: {confirmation_required: true}", true),
        ("bok: {requires_approval: true}", true),
        ("delete_trp: false", true),
        ("bok: {tags: [a]}", false),
        ("purge: false", false),
    ] {
        assert_eq!(members(&format!("expose:\n  \"*\": {{}}\n  {entry}")).is_err(), is_error, "{entry}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn an_exact_name_has_the_last_word_wherever_it_stands(
        globs in vec((select(vec!["*", "b*", "*k", "bo?k", "*_*"]), any::<Option<bool>>()), 0..5),
        position in 0..5usize,
        is_served: bool,
    ) {
        let keys = |asks: Option<bool>| asks.map_or(json!(false), |asks| json!({"confirmation_required": asks}));
        let mut entries: Vec<_> = globs.into_iter().map(|(glob, asks)| (glob.to_owned(), keys(asks))).collect();
        entries.insert(position.min(entries.len()), ("book".into(), keys(is_served.then_some(true))));
        entries.push(("get_trip".into(), json!({})));
        let members = members(&format!("expose: {}", Value::from(Map::from_iter(entries)))).unwrap();
        let book = members.iter().find(|skill| skill.name == "trips:book");
        prop_assert_eq!(book.map(|skill| skill.confirmation_required), is_served.then_some(true));
    }
}
