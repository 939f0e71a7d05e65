//! Databases that earlier builds wrote open whole. `tests/stored/build.py` makes them.

use crate::support::*;

#[test]
fn every_stored_format_opens_whole_and_its_keys_still_hold() {
    let formats = fs::read_dir(format!("{ROOT}/tests/stored")).unwrap().map(|entry| entry.unwrap().path());
    let formats: Vec<_> = formats.filter(|dir| dir.join("sqlite.sql").exists()).collect();
    assert!(!formats.is_empty());
    for dir in formats {
        let site = Site::new();
        let store = if site.setting("database_url").is_null() { "sqlite" } else { "postgres" };
        if store == "sqlite" {
            site.write(".skillgate/skillgate.db", "");
        }
        let read = |extension| fs::read_to_string(dir.join(store).with_extension(extension)).unwrap();
        site.sql(&read("sql"));
        let (expected, forever) = (parse(&read("json")), "36500d");
        site.set(json!({"retention": {"keys": forever, "results": forever, "questions": forever}}));
        let gateway = site.python("refund", "readonly: false", "effect()").python("ship", "", "effect()").start();
        let client = gateway.with("authorization", &format!("Bearer {}", text(&expected["key"])));
        for (path, answer) in expected["answers"].as_object().unwrap() {
            has!(client.get(path).ok(), (answer));
        }
        let repeated = client.key("paid").call("refund", json!({"order": 81}));
        has!(repeated.ok(), {"data": {"refunded": 81}, "meta": {"replayed": true}});
        has!(client.key("lost").run("ship")["error"], {"details": {"may_have_run": true}});
        assert!(site.effects().is_empty());
    }
}
