//! `/route`, and the models behind it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crate::support::*;

fn skill(site: &Site, name: &str, keys: &str) {
    site.manifest(name, &format!("readonly: true\nrun: {{command: [cat]}}\n{keys}"));
}

fn shop() -> Site {
    let site = Site::new();
    let sku = "parameters: [{name: sku, type: string, required: true}]";
    skill(&site, "stock", &format!("description: Stock of a product\ntrigger_keywords: [库存]\ntags: [shop]\n{sku}"));
    skill(&site, "price", "description: Price of a product\nnegative_examples: [Is the product in stock?]\ncost: high");
    skill(&site, "pay", "description: Pays for a product\nrequires_entities: [cart, card]\nrequires_state: [checkout]");
    site
}

fn route(client: &Client, request: Value) -> Value {
    client.post("/route", request).ok()
}

fn names(client: &Client, request: Value) -> Value {
    each(&route(client, request)["candidates"], "/skill")
}

fn await_hybrid(gateway: &Gateway) {
    eventually("routing is hybrid", || route(gateway, json!({"query": "anything"}))["mode"] == "hybrid");
}

/// Embeds a text by which of three topics it mentions, and lists the vectors backwards.
fn embeddings(inputs: &[Value]) -> Value {
    let topics = [["stock", "shelf"], ["price", "dear"], ["pays", "checkout"]];
    let item = |(index, input): (usize, &Value)| {
        let mentions = topics.map(|words| words.iter().any(|word| text(input).to_lowercase().contains(word)));
        let [a, b, c] = mentions.map(f32::from);
        json!({"index": index, "embedding": [a, b, c, 0.1]})
    };
    json!({"data": inputs.iter().enumerate().rev().map(item).collect::<Value>()})
}

fn endpoint(is_down: Arc<AtomicBool>) -> Server {
    Server::start(move |request, _| {
        let status = if is_down.load(Ordering::SeqCst) { 503 } else { 200 };
        respond(status, &[], embeddings(items(&parse(&request.body)["input"])))
    })
}

/// Answers `status` to more than `max_texts` texts, or to a text of more than 300 characters.
fn limited_endpoint(max_texts: usize, status: u16) -> Server {
    Server::start(move |request, _| {
        let body = parse(&request.body);
        let inputs = items(&body["input"]);
        match inputs.len() > max_texts || inputs.iter().any(|input| text(input).chars().count() > 300) {
            true => respond(status, &[], "too large"),
            false => respond(200, &[], embeddings(inputs)),
        }
    })
}

fn batch_sizes(endpoint: &Server) -> Vec<usize> {
    endpoint.requests().iter().map(|request| items(&parse(&request.body)["input"]).len()).collect()
}

#[test]
fn a_match_has_tools_reasons_and_an_intent_that_invoke_takes() {
    let gateway = shop().start();
    let routed = route(&gateway, json!({"query": "查一下库存", "provider": "anthropic"}));
    has!(routed, {"decision": "match", "mode": "lexical", "candidates": [{"skill": "stock"}], "tools": [{"name": "stock"}]});
    says!(routed["candidates"][0]["reason"], "trigger keyword", "库存");

    let schema = jsonschema::validator_for(&routed["intent_schema"]).unwrap();
    let mut intent = json!({"skill": "stock", "reason": "They ask for stock.", "arguments": {}});
    assert!(schema.is_valid(&intent));
    assert!(!schema.is_valid(&json!({"skill": "pay", "reason": "", "arguments": {}})));
    assert!(!schema.is_valid(&json!({"skill": "stock", "reason": "", "arguments": {"sku": 1}})));
    intent["dry_run"] = true.into();
    has!(gateway.post("/invoke", intent)["error"], {"details": {"missing": ["sku"]}});
}

#[test]
fn below_the_threshold_every_way_in_says_unknown() {
    let gateway = shop().start();
    let routed = route(&gateway, json!({"query": "tell me a joke"}));
    has!(routed, {"decision": "unknown", "candidates": [], "tools": [], "intent_schema": null});
    says!(routed["message"], "No skill fits");
    has!(gateway.tool_names("q=joke"), []);
    has!(gateway.call("skillgate_search", json!({"query": "joke"})).data(), {"skills": []});
    assert_eq!(items(&names(&gateway, json!({"query": "joke", "threshold": 0, "limit": 2}))).len(), 2);

    let score = route(&gateway, json!({"query": "stock levels"}))["candidates"][0]["score"].as_f64().unwrap();
    has!(names(&gateway, json!({"query": "stock levels", "threshold": score})), ["stock"]);
    has!(names(&gateway, json!({"query": "stock levels", "threshold": score + 0.01})), []);
}

#[test]
fn rules_apply_before_the_cut_and_only_when_their_field_is_sent() {
    let gateway = shop().start();
    let best = |client: &Client, query: &str, mut rules: Value| {
        (rules["query"], rules["limit"], rules["threshold"]) = (query.into(), 1.into(), 0.into());
        names(client, rules)[0].take()
    };
    for (rules, is_kept) in [
        (json!({}), true),
        (json!({"entities": {"cart": 7, "card": "x"}, "state": "checkout"}), true),
        (json!({"entities": ["card", "cart", "user"]}), true),
        (json!({"entities": {"cart": 7, "card": null}}), false),
        (json!({"entities": []}), false),
        (json!({"state": "browsing"}), false),
        (json!({"tags": ["shop"]}), false),
    ] {
        let found = best(&gateway, "pays for product", rules.clone());
        assert!(found.is_string() && (found == "pay") == is_kept, "{rules}: {found}");
    }
    assert_eq!(best(&gateway, "the price", json!({})), "price");
    assert_ne!(best(&gateway, "the price", json!({"max_cost": "medium"})), "price");
    assert_eq!(best(&gateway.with("x-allow-skills", "stock"), "the price", json!({})), "stock");
}

#[test]
fn a_negative_example_pushes_its_skill_down() {
    let site = Site::new();
    skill(&site, "a_lookup", "description: Orders\nnegative_examples: [Cancel my order]");
    skill(&site, "b_change", "description: Orders");
    let gateway = site.start();
    has!(names(&gateway, json!({"query": "where is the order now, exactly"})), ["a_lookup", "b_change"]);
    let routed = route(&gateway, json!({"query": "cancel the order"}));
    has!(each(&routed["candidates"], "/skill"), ["b_change", "a_lookup"]);
    says!(routed["candidates"][1]["reason"], "negative example");
}

#[test]
fn bad_requests_are_named_and_a_long_query_is_cut() {
    let gateway = shop().start();
    for (request, cause) in [
        (json!({}), "query"),
        (json!({"query": " \n"}), "empty"),
        (json!({"query": "a", "limit": 0}), "limit"),
        (json!({"query": "a", "threshold": 2}), "threshold"),
        (json!({"query": "a", "entities": "sku"}), "entities"),
        (json!({"query": "a", "limt": 1}), "limt"),
    ] {
        says!(gateway.post("/route", request).fails(400, "invalid_request"), cause);
    }
    has!(names(&gateway, json!({"query": format!("库存{}price", " the".repeat(500_000))})), ["stock"]);
}

#[test]
fn an_endpoint_is_asked_only_once_for_each_text_and_only_after_a_first_route() {
    let (server, site) = (endpoint(Arc::default()), shop());
    site.set(json!({"routing": {"model": "m", "endpoint": format!("{}/v1/", server.url), "api_key": "k", "batch": 2}}));
    let texts = || -> Vec<_> {
        let inputs = server.requests().into_iter().flat_map(|request| items(&parse(&request.body)["input"]).to_vec());
        inputs.filter(|input| !["anything", "on the shelf?"].contains(&text(input))).collect()
    };
    let gateway = site.start();
    gateway.get("/tools").ok();
    has!(gateway.get("/skills")["routing"], {"status": "idle"});
    assert!(server.requests().is_empty());

    await_hybrid(&gateway);
    assert_eq!(names(&gateway, json!({"query": "on the shelf?"}))[0], "stock");
    for request in server.requests() {
        assert_eq!(
            (&*request.target, &request.headers["authorization"]),
            ("/v1/embeddings", &"Bearer k".parse().unwrap())
        );
        assert!(items(&parse(&request.body)["input"]).len() <= 2);
    }
    let first = texts().len();
    let gateway = gateway.restart();
    await_hybrid(&gateway);
    assert_eq!(texts().len(), first);

    skill(&site, "pay", "description: Pays the bill");
    gateway.reload();
    has!(route(&gateway, json!({"query": "on the shelf?"})), {"mode": "hybrid"});
    assert_eq!(texts()[first..], ["pay: Pays the bill"]);
}

#[test]
fn the_default_batch_suits_a_limit_of_32_and_a_lower_limit_is_found_once() {
    for (max_texts, status, refused) in [(32, 422, &[][..]), (10, 400, &[32, 16]), (1, 413, &[32, 16, 8, 4, 2])] {
        let (server, site) = (limited_endpoint(max_texts, status), shop());
        for name in ["a", "b", "c"] {
            let scenes: Value = (0..25).map(|number| format!("Scene {name}{number}")).collect();
            skill(&site, name, &format!("applicable_scenes: {scenes}"));
        }
        let gateway = site.set(json!({"routing": {"model": "m", "endpoint": server.url}})).start();
        await_hybrid(&gateway);
        assert_eq!(names(&gateway, json!({"query": "on the shelf?"}))[0], "stock");
        assert_eq!(names(&gateway, json!({"query": "how dear?"}))[0], "price");
        assert_eq!(batch_sizes(&server).into_iter().filter(|size| *size > max_texts).collect::<Vec<_>>(), refused);
    }
}

#[test]
fn a_text_that_is_too_long_for_the_endpoint_is_cut_and_leaves_the_batch_size_alone() {
    // This is llama.cpp's status for it.
    let (server, site) = (limited_endpoint(32, 500), shop());
    let padding = "很长".repeat(400);
    skill(&site, "pay", &format!("description: Pays {padding}"));
    let gateway = site.set(json!({"routing": {"model": "m", "endpoint": server.url}})).start();
    await_hybrid(&gateway);
    assert_eq!(names(&gateway, json!({"query": "checkout"}))[0], "pay");
    says!(gateway.log(), "only the start of it");
    has!(route(&gateway, json!({"query": format!("shelf {padding}")})), {"mode": "hybrid"});

    let before = server.requests().len();
    skill(&site, "pay", "description: Pays\napplicable_scenes: [One, Two, Three, Four, Five, Six, Seven]");
    gateway.reload();
    await_hybrid(&gateway);
    assert_eq!(batch_sizes(&server)[before..].iter().max(), Some(&8));
}

#[test]
fn an_endpoint_that_refuses_even_one_short_text_is_reported() {
    let server = limited_endpoint(0, 400);
    let gateway = shop().set(json!({"routing": {"model": "m", "endpoint": server.url, "preload": true}})).start();
    eventually("the failure shows", || gateway.get("/skills")["routing"]["status"] == "failed");
    says!(gateway.get("/skills")["routing"]["detail"], "400");
}

#[test]
fn while_the_model_fails_routing_is_lexical_and_it_recovers_by_itself() {
    let is_down = Arc::new(AtomicBool::new(true));
    let server = endpoint(is_down.clone());
    let gateway = shop().set(json!({"routing": {"model": "m", "endpoint": server.url}})).start();
    has!(route(&gateway, json!({"query": "库存"})), {"mode": "lexical", "decision": "match"});
    eventually("the failure shows", || gateway.get("/skills")["routing"]["status"] == "failed");
    says!(gateway.get("/skills")["routing"]["detail"], "503");
    is_down.store(false, Ordering::SeqCst);
    await_hybrid(&gateway);
    is_down.store(true, Ordering::SeqCst);
    has!(route(&gateway, json!({"query": "stock"})), {"mode": "lexical", "decision": "match"});
    has!(gateway.get("/skills")["routing"], {"status": "failed"});
}

#[cfg(feature = "embeddings")]
#[test]
fn a_model_that_cannot_be_had_says_why() {
    let hub = Server::start(|_, _| respond(404, &[], ""));
    for (model, cause) in
        [("owner/absent", "404 Not Found for config.json"), ("./absent", "no folder"), ("out", "config.json")]
    {
        let gateway = shop().set(json!({"routing": {"model": model, "hub": hub.url, "preload": true}})).start();
        eventually("the failure shows", || gateway.get("/skills")["routing"]["status"] == "failed");
        says!(gateway.get("/skills")["routing"]["detail"], cause);
        has!(route(&gateway, json!({"query": "库存"})), {"mode": "lexical", "decision": "match"});
    }
}

#[cfg(all(feature = "embeddings", target_os = "linux"))]
mod system {
    use super::*;

    #[test]
    #[ignore = "needs openssl; run with `cargo test-system`"]
    fn a_download_is_not_redirected_away_from_tls() {
        let (site, plain) = (shop(), Server::start(|_, _| respond(404, &[], "")));
        tls::write_certificates(&site);
        let target = plain.url.clone();
        let hub = Server::start(move |_, _| respond(302, &[("location", &target)], ""));
        let proxy = tls::TlsProxy::to(&hub, &site, false);
        site.env("SSL_CERT_FILE", site.path("ca.crt").to_str().unwrap());
        let gateway = site.set(json!({"routing": {"model": "owner/model", "hub": proxy.url, "preload": true}})).start();
        eventually("the failure shows", || gateway.get("/skills")["routing"]["status"] == "failed");
        assert!(!hub.requests().is_empty() && plain.requests().is_empty());
    }
}

#[cfg(feature = "embeddings")]
mod models {
    use super::*;

    #[test]
    #[ignore = "needs the default embedding model; run with `cargo test-models`"]
    fn the_default_model_routes_the_samples_in_two_languages() {
        let site = Site::new();
        let gateway = site
            .set(json!({"skills": [format!("{ROOT}/skills")], "routing": {"preload": true}}))
            .with_default_model()
            .start();
        let status = || gateway.get("/skills").ok()["routing"].take();
        // The wait has no limit, as a first run downloads the model. It ends when the gateway succeeds or gives up.
        while matches!(text(&status()["status"]), "idle" | "preparing") {
            thread::sleep(Duration::from_millis(200));
        }
        has!(status(), {"status": "ready"});
        for (query, skill) in [
            ("还有货吗", json!("inventory:query:stock")),
            ("这双鞋还有码吗", json!("inventory:query:stock")),
            ("这个多少钱", json!("inventory:query:price")),
            ("How expensive are those boots?", json!("inventory:query:price")),
            ("Wie teuer ist das?", json!("inventory:query:price")),
            ("Sing me a song about penguins", json!(null)),
        ] {
            assert_eq!(names(&gateway, json!({"query": query}))[0], skill, "{query}");
        }
        // These repeat no scene or keyword.
        says!(names(&gateway, json!({"query": "这件外套卖完了没有"})), "inventory:query:stock");
        says!(names(&gateway, json!({"query": "那个水壶贵不贵"})), "inventory:query:price");
    }
}
