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
        // An approval holds for one revision, so these are the very skills that the fixture was made with.
        let gateway = site.set(json!({"skills": [format!("{ROOT}/tests/stored/skills")]})).start();
        let client = gateway.with("authorization", &format!("Bearer {}", text(&expected["key"])));
        for (path, answer) in expected["answers"].as_object().unwrap() {
            has!(client.get(path).ok(), (answer));
        }
        let repeated = client.key("paid").call("refund", json!({"order": 81}));
        has!(repeated.ok(), {"data": {"refunded": 81}, "meta": {"replayed": true}});
        let lost = client.key("lost").run("ship");
        assert_eq!(
            (&lost["error"]["details"]["may_have_run"], &lost["meta"]["replayed"]),
            (&json!(true), &json!(true))
        );
        has!(client.call("credit", json!({"order": 7})).ok(), {"data": {"credited": 7}, "meta": {"replayed": true}});
        // Only the turn's own key can know that it came with other calls.
        client.key("turn").turn(&[("credit", json!({"order": 9}))]).fails(422, "idempotency_key_reused");
        has!(client.key("turn").turn(&[("credit", json!({"order": 8}))]).ok()["results"][0], {"meta": {"replayed": true}});
        assert_eq!(client.key("later").call("refund", json!({"order": 82})).data(), json!({"refunded": 82}));
    }
}
