//! Feedback adds up, and is listed in the API, the command line and the console.

use crate::{stored::restore, support::*};

#[test]
fn feedback_adds_up_and_is_listed_to_those_who_may_read_its_call() {
    let site = Site::new();
    let gateway = site.echo("stock", "").echo("price", "").closed().start();
    let bot = gateway.person("bot", "--role agent");
    let (own, other) = (bot.run("stock"), gateway.run("price"));
    let give = |client: &Client, call: &Reply, opinion: Value| {
        client.post(&format!("/invocations/{}/feedback", call.id()), opinion).ok()
    };
    let first = together(4, |_| give(&bot, &own, json!({"rating": "good", "note": "first"}))).remove(0);
    give(&gateway, &own, json!({"expected_skill": "price", "note": "second"}));
    assert_eq!(give(&bot, &own, json!({"rating": "good", "note": "first"})), first, "a retry adds nothing");
    let page = bot.submit(&format!("/ui/invocations/{}/feedback", own.id()), &[("rating", "bad"), ("note", "third")]);
    says!(page.words(), "first", "second", "third");
    site.env("SKILLGATE_KEY", text(&site.setting("admin_key")));
    site.cli(&["feedback", "--url", &gateway.url, "give", other.id(), "--rating", "good", "--note", "fourth"]).unwrap();
    site.env("SKILLGATE_URL", &gateway.url);
    let misplaced = site.cli(&["feedback", "--expected-skill", "stock", "give", other.id(), "--rating", "bad"]);
    says!(misplaced.unwrap_err(), "--expected-skill", "after `give`");
    has!(gateway.record(&own), {"feedback": [{"given_by": "bot", "note": "third"}, {"given_by": "admin"}]});

    let notes =
        |client: &Client, filters: &str| each(&client.get(&format!("/feedback?{filters}")).ok()["items"], "/note");
    has!(notes(&gateway, ""), ["fourth", "third", "second", "first"]);
    has!(notes(&gateway, "rating=bad&given_by=bot&since=1h"), ["third"]);
    has!(notes(&gateway, "expected_skill=price&skill=stock&caller=bot"), ["second"]);
    has!(notes(&gateway, "until=1h"), []);
    let cursor = gateway.get("/feedback?limit=3").ok()["next_cursor"].take();
    has!(notes(&gateway, &format!("cursor={}", text(&cursor))), ["first"]);
    says!(gateway.get("/feedback?ratin=bad").fails(400, "invalid_request"), "rating");

    has!(notes(&bot, ""), ["third", "second", "first"]);
    has!(notes(&gateway.caller("far", "--role auditor --project other"), ""), []);
    let narrowed = gateway.with("x-allow-skills", "stock");
    has!(each(&narrowed.get("/feedback").ok()["items"], "/expected_skill"), [null, null, null]);
    has!(notes(&narrowed, "expected_skill=price"), []);

    let listed = gateway.get("/ui/feedback?rating=bad");
    says!(listed.words(), "third", "Should have used price. second");
    assert!(!listed.words().contains("fourth") && listed.link("stock").ends_with(own.id()));
    says!(site.cli(&["feedback", "--skill", "price"]).unwrap(), other.id(), "fourth");
}

#[test]
fn feedback_that_the_first_release_stored_is_listed_at_its_time() {
    let (site, stored) = restore(&Path::new(ROOT).join("tests/stored/1"));
    let gateway = site.start();
    let client = gateway.bearer(text(&stored["key"]));
    let old = client.get("/feedback").ok()["items"][0].take();
    has!(old, {"rating": "good", "note": "Quick"});
    client.post(&format!("/invocations/{}/feedback", text(&old["invocation_id"])), json!({"rating": "bad"})).ok();
    let since = format!("/feedback?since={}", text(&old["given_at"]));
    has!(client.get(&since).ok()["items"], [{"rating": "bad"}, {"note": "Quick"}]);
    has!(client.get(&since.replace("since", "until")).ok()["items"], []);
}
