//! Operators see and delete what was learned, in the API, on the command line and in the console.

use super::*;
use crate::console::{signed_in, token};

#[test]
fn auditors_see_their_projects_examples_and_only_an_admin_deletes() {
    let site = shop();
    let gateway = site.closed().start();
    let bot = gateway.caller("bot", "--role agent --project shop").with(USER, "ann");
    let id = confirm(&bot, MONEY_BACK, "refund");
    confirm(&bot, "any gizmos left", "stock");
    confirm(&gateway, "how dear is that", "price");
    await_review(&gateway);

    bot.get("/learned").fails(403, "forbidden");
    let auditor = gateway.caller("auditor", "--role auditor --project shop");
    let page = auditor.get("/learned?limit=1").ok();
    let rest = auditor.get(&format!("/learned?cursor={}", text(&page["next_cursor"]))).ok();
    has!(rest, {"next_cursor": null, "items": [
        {"skill": "refund", "query": MONEY_BACK, "project": "shop", "caller": "bot", "on_behalf_of": "ann", "invocation_id": id}
    ]});
    assert_eq!(learned(&auditor, "project=default"), [""; 0]);
    assert_eq!(learned(&auditor.with("x-allow-skills", "stock"), ""), ["any gizmos left"]);
    auditor.delete("/learned?skill=refund").fails(403, "forbidden");
    for unclear in ["", "?limit=1&skill=refund", "?skil=refund"] {
        assert_eq!(gateway.delete(&format!("/learned{unclear}")).status, 400, "{unclear}");
    }

    await_first(&bot, MONEY_BACK, Some("refund"));
    has!(gateway.delete("/learned?project=shop&skill=refund").ok(), {"deleted": 1});
    await_first(&bot, MONEY_BACK, None);
    has!(auditor.get("/events?type=learned.*").ok(), {"items": [{"skill": "refund", "details": {"count": 1}}]});

    // A start reviews the latest calls again, and so does feedback.
    let gateway = gateway.restart();
    gateway.post(&format!("/invocations/{id}/feedback"), json!({"rating": "good"})).ok();
    await_review(&gateway);
    assert_eq!(learned(&gateway, ""), ["any gizmos left", "how dear is that"]);
}

#[test]
fn the_command_line_and_the_console_list_and_delete_examples() {
    let site = shop();
    let gateway = site.closed().start();
    confirm(&gateway, "<b>bold</b> \u{1b}[2J refund", "refund");
    confirm(&gateway, "any gizmos left", "stock");
    await_review(&gateway);
    let key = site.create_key("operator", "--role admin");
    site.env("SKILLGATE_URL", &format!("http://{}", gateway.address())).env("SKILLGATE_KEY", &key);

    let listed = site.cli(&["learned"]).unwrap();
    assert!(listed.contains("any gizmos left") && !listed.contains('\u{1b}'), "{listed}");
    says!(site.cli(&["learned", "delete"]).unwrap_err(), "Say which examples");
    says!(site.cli(&["learned", "--skill", "stock", "delete"]).unwrap(), "deleted: 1");

    let browser = signed_in(&gateway, &key);
    let page = browser.get("/ui/learned?skill=refund").text;
    assert!(page.contains("&lt;b&gt;bold") && !page.contains("<b>bold"), "{page}");
    let id = gateway.get("/learned").ok()["items"][0]["id"].take();
    let deleted = browser.post_raw("/ui/learned", format!("token={}&id={}&skill=refund", token(&browser), text(&id)));
    assert_eq!(deleted.header("location"), Some("/ui/learned?skill=refund"));
    says!(browser.get("/ui/learned").text, "Nothing learned yet");
}
