//! Databases that earlier builds wrote open whole. `tests/stored/build.py` makes them.

use crate::support::*;

/// A site with the database of that directory, and what its build answered from it.
pub fn restore(dir: &Path) -> (Site, Value) {
    let site = Site::new();
    let store = if site.setting("database_url").is_null() { "sqlite" } else { "postgres" };
    if store == "sqlite" {
        site.write(".skillgate/skillgate.db", "");
    }
    let read = |extension| fs::read_to_string(dir.join(store).with_extension(extension)).unwrap();
    site.sql(&read("sql"));
    let expected = parse(&read("json"));
    if expected["settings"].is_object() {
        site.set(expected["settings"].clone());
    }
    (site, expected)
}

/// Starts a gateway on the site, and expects the answers and the keys of its stored database.
pub fn check_stored_answers(site: &Site, expected: &Value) {
    let forever = "36500d";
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
    assert_eq!((&lost["error"]["details"]["may_have_run"], &lost["meta"]["replayed"]), (&json!(true), &json!(true)));
    has!(client.call("credit", json!({"order": 7})).ok(), {"data": {"credited": 7}, "meta": {"replayed": true}});
    // Only the turn's own key can know that it came with other calls.
    client.key("turn").turn(&[("credit", json!({"order": 9}))]).fails(422, "idempotency_key_reused");
    has!(client.key("turn").turn(&[("credit", json!({"order": 8}))]).ok()["results"][0], {"meta": {"replayed": true}});
    assert_eq!(client.key("later").call("refund", json!({"order": 82})).data(), json!({"refunded": 82}));
}

#[test]
fn every_stored_format_opens_whole_and_its_keys_still_hold() {
    let formats = fs::read_dir(format!("{ROOT}/tests/stored")).unwrap().map(|entry| entry.unwrap().path());
    let formats: Vec<_> = formats.filter(|dir| dir.join("sqlite.sql").exists()).collect();
    assert!(!formats.is_empty());
    for dir in formats {
        let (site, expected) = restore(&dir);
        check_stored_answers(&site, &expected);
    }
}

#[test]
fn a_write_in_doubt_in_format_1_keeps_its_upstream_key_unless_another_caller_used_it() {
    for is_shared in [false, true] {
        let (site, stored) = restore(&Path::new(ROOT).join("tests/stored/1"));
        if is_shared {
            site.sql(
                "UPDATE invocations SET caller = 'other', idempotency_key = 'lost' WHERE idempotency_key = 'paid'",
            );
        }
        let gateway = site.python("ship", "readonly: false", "effect(context['idempotency_key'])").start();
        let client = gateway.bearer(text(&stored["key"])).key("lost");
        let doubt = client.run("ship");
        has!(doubt["error"], {"details": {"may_have_run": true}});
        has!(client.record(&doubt), {"forwarded_key": "lost"});
        client
            .post(&format!("/invocations/{}/resolve", doubt.id()), json!({"outcome": "not_applied", "note": "seen"}))
            .ok();
        client.run("ship").data();
        let keys = site.effects();
        assert!(keys.len() == 1 && (keys[0] == "lost") != is_shared, "{keys:?}");

        site.sql("UPDATE idempotency_keys SET expires_at_ms = 1");
        client.with("x-on-behalf-of", "another user").run("ship").data();
        assert!(!["lost", &keys[0]].contains(&&*site.effects()[1]));
    }
}

#[test]
fn the_business_keys_of_format_1_last_for_good_even_if_they_had_expired() {
    let (site, stored) = restore(&Path::new(ROOT).join("tests/stored/1"));
    site.sql("UPDATE idempotency_keys SET expires_at_ms = 1 WHERE expires_at_ms IS NOT NULL");
    site.sql("DELETE FROM idempotency_keys WHERE id IN (SELECT business_key_id FROM invocations WHERE key_id IS NULL)");
    let keys = "readonly: false\nidempotency: {by: [order]}\nparameters: [{name: order, type: integer}]";
    let gateway = site.python("credit", keys, "effect()").start();
    let credit = |order: u32| gateway.bearer(text(&stored["key"])).call("credit", json!({"order": order}));
    credit(7).fails(409, "repeated_call");
    has!(credit(8), {"data": {"credited": 8}, "meta": {"replayed": true}});
    assert!(site.effects().is_empty());
}

#[test]
fn the_files_budgets_switches_pins_erasures_and_users_of_format_2_still_hold() {
    let (site, stored) = restore(&Path::new(ROOT).join("tests/stored/2"));
    let changed = json!([{"skills": ["remote*"], "values": {"description": "Has changed since."}}]);
    let gateway = site.set(json!({"skills": [format!("{ROOT}/tests/stored/2/skills")], "settings": changed})).start();
    let admin = gateway.bearer(text(&stored["key"]));

    let files = stored["files"].as_object().unwrap();
    assert_eq!(files.len(), 2);
    for (path, content) in files {
        assert_eq!(admin.get(path).text, text(content));
    }
    let tip = admin.key("more").call("shop:tip", json!({"amount": 3}));
    has!(tip["error"], {"code": "budget_exceeded", "details": {"spent": 8}});
    has!(admin.run("retired")["error"], {"details": {"disabled": true}});
    assert_eq!(admin.run("shipping").data(), json!(5));
    has!(admin.until("remote:find", "stale"), {"description": "Finds an order."});

    let erased = admin.with("x-on-behalf-of", "ben").key("ben").call("shop:tip", json!({"amount": 1}));
    has!(erased["error"], {"code": "repeated_call", "details": {"erased": true}});
    has!(admin.record(&erased), {"erased": true, "arguments": null});

    let users_call = gateway.bearer(text(&stored["users_key"])).run("shipping");
    has!(admin.record(&users_call), {"on_behalf_of": "ann"});
}
