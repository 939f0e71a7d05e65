//! The router learns from the requests that calls confirm.

mod embeddings;
mod operators;

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

const USER: &str = "x-on-behalf-of";
/// No manifest of `shop` has any of these words.
const MONEY_BACK: &str = "reimburse my zeppelin purchase";

fn shop() -> Site {
    let site = Site::new();
    for (name, description) in
        [("refund", "Pays an order back"), ("stock", "Stock of a product"), ("price", "Price of a product")]
    {
        site.python(name, &format!("readonly: true\ndescription: {description}"), "assert not params.get('fails')");
    }
    site
}

/// The client in a new conversation, in which it has routed a request.
fn asking(client: &Client, query: &str) -> Client {
    static CONVERSATIONS: AtomicUsize = AtomicUsize::new(0);
    let client = client.with("x-conversation-id", &format!("c{}", CONVERSATIONS.fetch_add(1, Ordering::Relaxed)));
    client.post("/route", json!({"query": query})).ok();
    client
}

/// Routes a request and calls a skill for it. Returns the call's id.
fn confirm(client: &Client, query: &str, skill: &str) -> String {
    let reply = asking(client, query).run(skill);
    reply.data();
    reply.id().into()
}

fn offered(client: &Client, query: &str) -> Value {
    each(&client.post("/route", json!({"query": query})).ok()["candidates"], "/skill")
}

fn await_first(client: &Client, query: &str, skill: Option<&str>) {
    eventually(&format!("{query:?} is routed to {skill:?}"), || offered(client, query)[0] == json!(skill));
}

/// The requests that have been learned, oldest first.
fn learned(admin: &Client, filters: &str) -> Vec<String> {
    let queries = each(&admin.get(&format!("/learned?limit=1000&{filters}")).ok()["items"], "/query");
    items(&queries).iter().rev().map(|query| text(query).into()).collect()
}

/// Waits until every call so far has been reviewed. Calls are reviewed in order, so it waits for one more.
fn await_review(admin: &Client) {
    let id = confirm(&admin.with(USER, "last"), "a final request", "price");
    let filter = "/learned?on_behalf_of=last";
    eventually("the last call is reviewed", || admin.get(filter).ok()["items"][0]["invocation_id"] == id);
    admin.delete(filter).ok();
}

#[test]
fn a_successful_call_teaches_every_way_of_routing_and_no_reply_has_the_example() {
    let gateway = shop().start();
    has!(offered(&gateway, MONEY_BACK), []);
    confirm(&gateway, &format!("{MONEY_BACK} from Quedlinburg"), "refund");
    await_first(&gateway, "please reimburse the zeppelin", Some("refund"));

    let answers = [
        gateway.post("/route", json!({"query": MONEY_BACK, "expected_skill": "stock"})),
        gateway.get("/tools?q=reimburse+zeppelin"),
        gateway.call("skillgate_search", json!({"query": MONEY_BACK})),
        gateway.call("skillgate_describe", json!({"skill": "refund"})),
        gateway.get("/skills/refund"),
        gateway.mcp("tools/list", json!({})),
    ];
    for answer in &answers {
        assert!(
            answer.text.contains("refund") && !answer.text.to_lowercase().contains("quedlinburg"),
            "{}",
            answer.text
        );
    }
    assert_eq!(answers[0]["candidates"][0]["reason"], "compared with earlier requests for it");
    has!(offered(&gateway, "tell me a joke"), []);
    assert_eq!(offered(&gateway, "is the product in stock")[0], "stock");
}

#[test]
fn a_failure_or_an_ambiguous_conversation_confirms_nothing() {
    let site = shop();
    let gateway = site.closed().start();
    let (bot, other) = (gateway.caller("bot", "--role agent"), gateway.caller("other", "--role agent"));
    let route = |client: &Client, query: &str| client.post("/route", json!({"query": query})).ok();

    asking(&bot, "failed").call("refund", json!({"fails": true})).fails(200, "skill_error");
    asking(&bot, "dry run").post("/invoke", json!({"skill": "refund", "dry_run": true})).ok();
    asking(&bot, "two skills at once").turn(&[("refund", json!({})), ("stock", json!({}))]).ok();
    let two_requests = asking(&bot, "first of two requests");
    route(&two_requests, "second of two requests");
    two_requests.run("refund").data();
    asking(&bot.with(USER, "ann"), "another user's call").with(USER, "bob").run("refund").data();
    route(&bot.with("x-conversation-id", "shared"), "another caller's call");
    other.with("x-conversation-id", "shared").run("refund").data();
    let tried = asking(&bot, "a request that was only tried");
    tried.post("/invoke", json!({"skill": "refund", "dry_run": true})).ok();
    route(&tried, "the request after a dry run");
    tried.run("stock").data();
    confirm(&bot, "Yes please!", "refund");
    route(&bot, "no conversation");
    bot.run("refund").data();

    let retried = asking(&bot, "a retry");
    retried.call("refund", json!({"fails": true})).fails(200, "skill_error");
    route(&retried, "a retry");
    retried.call("skillgate_describe", json!({"skill": "refund"})).data();
    retried.run("refund").data();
    route(&retried, "the next request");
    retried.run("stock").data();
    await_review(&gateway);
    assert_eq!(learned(&gateway, ""), ["a retry", "the next request"]);

    // A second skill makes it ambiguous after all, even though the request was routed again before that.
    route(&retried, "the next request");
    retried.run("price").data();
    eventually("the example is taken back", || learned(&gateway, "") == ["a retry"]);
}

#[test]
fn a_slow_call_of_another_skill_takes_the_example_back_when_it_ends() {
    let site = shop();
    let gateway = site.python("slow", "readonly: true", "effect(); gate()").start();
    let conversation = asking(&gateway, MONEY_BACK);
    thread::scope(|scope| {
        scope.spawn(|| conversation.run("slow").data());
        site.await_effects(1);
        conversation.run("refund").data();
        await_review(&gateway);
        site.open_gate();
    });
    eventually("no example is left", || learned(&gateway, "").is_empty());
}

#[test]
fn feedback_takes_an_example_back_until_it_is_withdrawn() {
    let gateway = shop().start();
    let give = |id: &str, opinion: Value| gateway.post(&format!("/invocations/{id}/feedback"), opinion).ok();
    give(&confirm(&gateway, "rated at once", "stock"), json!({"rating": "bad"}));
    let first = confirm(&gateway, MONEY_BACK, "refund");
    let repeat = confirm(&gateway, "Reimburse my zeppelin purchase!", "refund");
    await_review(&gateway);
    assert_eq!(learned(&gateway, ""), ["Reimburse my zeppelin purchase!"]);
    await_first(&gateway, MONEY_BACK, Some("refund"));

    give(&first, json!({"expected_skill": "price"}));
    assert_eq!(learned(&gateway, ""), [""; 0]);
    await_first(&gateway, MONEY_BACK, None);

    // A start reviews the repeat again, which has no feedback of its own.
    let gateway = gateway.restart();
    await_review(&gateway);
    assert_eq!(learned(&gateway, ""), [""; 0]);
    gateway.post(&format!("/invocations/{first}/feedback"), json!({"rating": "good"})).ok();
    gateway.post(&format!("/invocations/{repeat}/feedback"), json!({"rating": "good"})).ok();
    await_first(&gateway, MONEY_BACK, Some("refund"));
}

#[test]
fn examples_belong_to_a_project_and_outlast_edits_and_restarts_on_every_replica() {
    let site = shop();
    let (one, two) = (site.closed().with_shared_database().replica("one"), site.replica("two"));
    let [bot, colleague, bank] = [("bot", "shop"), ("colleague", "shop"), ("teller", "bank")]
        .map(|(name, project)| site.create_key(name, &format!("--role agent --project {project}")));
    confirm(&one.caller("first", "--role agent --project shop"), MONEY_BACK, "refund");
    await_first(&two.bearer(&colleague), MONEY_BACK, Some("refund"));
    has!(offered(&two.bearer(&bank), MONEY_BACK), []);
    has!(offered(&two.bearer(&bot).with("x-allow-skills", "stock"), MONEY_BACK), []);

    site.python("refund", "readonly: true\ndescription: Gives the money back", "").echo("a_new_skill", "");
    two.reload();
    two.until("a_new_skill", "ready");
    await_first(&two.bearer(&bot), MONEY_BACK, Some("refund"));

    // The gateway is stopped before it has had the time to review this call.
    confirm(&one.bearer(&bot), "any gizmos left", "stock");
    one.stop();
    two.stop();
    let restarted = site.replica("three");
    await_first(&restarted.bearer(&bot), MONEY_BACK, Some("refund"));
    await_first(&restarted.bearer(&bot), "any gizmos left", Some("stock"));
}

#[test]
fn one_caller_can_neither_crowd_out_anothers_examples_nor_hide_a_skill() {
    let site = shop();
    let gateway = site.closed().start();
    let (honest, flooder) = (gateway.caller("honest", "--role agent"), gateway.caller("flooder", "--role agent"));
    confirm(&honest, MONEY_BACK, "refund");
    together(4, |thread| {
        (0..30).for_each(|n| _ = confirm(&flooder, &format!("is product {thread}-{n} in stock"), "refund"));
    });
    await_review(&gateway);
    assert_eq!(learned(&gateway, "skill=refund").len(), 100);
    assert_eq!(learned(&gateway, "caller=honest"), [MONEY_BACK]);

    confirm(&honest, "any gizmos left", "price");
    await_first(&honest, "any gizmos left", Some("price"));
    assert_eq!(offered(&honest, MONEY_BACK)[0], "refund");
    assert_eq!(offered(&honest, "pay my order back")[0], "refund");
    let wordy =
        "I was told I could get a refund for the broken vase that arrived yesterday from your warehouse in Leeds";
    assert_eq!(offered(&honest, wordy)[0], "refund");
    let two_best = honest.post("/route", json!({"query": "is the product in stock", "limit": 2})).ok();
    says!(each(&two_best["candidates"], "/skill"), "stock");
}

#[test]
fn erasure_retention_and_masking_remove_examples() {
    let site = shop();
    let card = "parameters: {type: object, properties: {card: {type: string, x-sensitive: true}}}";
    let gateway = site.echo("charge", card).set(json!({"retention": {"interval": "200ms"}})).start();
    confirm(&gateway.with(USER, "ann"), MONEY_BACK, "refund");
    asking(&gateway, "any gizmos left").with(USER, "ann").run("stock").data();
    let bobs = asking(&gateway.with(USER, "bob"), "what does it cost on 4111222233334444");
    bobs.run("price").data();
    confirm(&gateway.with(USER, "bob"), "how dear is that", "price");
    await_first(&gateway, "how dear is that", Some("price"));

    has!(offered(&gateway, "4111222233334444"), []);

    gateway.post("/erase", json!({"on_behalf_of": "ann"})).ok();
    assert_eq!(learned(&gateway, "").len(), 2);
    await_first(&gateway, MONEY_BACK, None);
    await_first(&gateway, "any gizmos left", None);

    bobs.post("/route", json!({"query": "charge it"})).ok();
    bobs.call("charge", json!({"card": "4111222233334444"})).data();
    assert_eq!(learned(&gateway, "skill=price"), ["how dear is that"]);
    await_first(&gateway, "what does it cost", None);

    site.set(json!({"retention": {"questions": "1s"}}));
    let gateway = gateway.restart();
    await_first(&gateway, "how dear is that", None);
    eventually("no example is left", || site.sql("SELECT id FROM learned_examples").is_empty());
}

#[test]
fn with_learning_off_nothing_is_learned_or_used() {
    let site = shop();
    let gateway = site.start();
    confirm(&gateway, MONEY_BACK, "refund");
    await_first(&gateway, MONEY_BACK, Some("refund"));
    site.set(json!({"routing": {"learn": false}}));
    let gateway = gateway.restart();
    let id = confirm(&gateway, "any gizmos left", "stock");
    // Feedback has a call reviewed at once, if any is.
    gateway.post(&format!("/invocations/{id}/feedback"), json!({"rating": "good"})).ok();
    assert_eq!(learned(&gateway, ""), [MONEY_BACK]);
    has!(offered(&gateway, MONEY_BACK), []);
}
