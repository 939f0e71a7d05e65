//! How a client gets to `/mcp`: its URL, its origin, and finding out where to sign in.

use crate::support::*;

const METADATA: &str = "/.well-known/oauth-protected-resource";

fn list_at(client: &Client, path: &str) -> Reply {
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"});
    client.with("accept", "application/json, text/event-stream").post(path, request)
}

#[test]
fn a_stray_slash_changes_nothing() {
    let gateway = Site::new().echo("echo", "tags: [a]").echo("other", "").start();
    for path in ["/mcp?tags=a", "/mcp/?tags=a", "//mcp?tags=a"] {
        has!(list_at(&gateway, path).ok()["result"]["tools"][0], {"name": "echo"});
    }
    assert_eq!(gateway.get("/tools/").ok(), gateway.get("//tools").ok());
    gateway.post("/invoke/", json!({"skill": "echo"})).ok();
    assert_eq!([gateway.get("/docs/").status, gateway.get("/ui/").status], [200, 200]);
}

#[test]
fn only_the_configured_origins_reach_the_server() {
    let site = Site::new();
    let gateway = site.closed().set(json!({"http": {"cors_origins": ["https://app.example"]}})).start();
    let page = gateway.with("origin", "https://app.example");
    for (client, status) in [(page.clone(), 200), (page.without("authorization"), 401)] {
        let reply = list_at(&client, "/mcp");
        let shared = ["access-control-allow-origin", "access-control-expose-headers"].map(|name| reply.header(name));
        assert_eq!((reply.status, shared), (status, [Some("https://app.example"), Some("*")]));
    }
    let other = gateway.with("origin", "https://other.example");
    let rebound = gateway.with("origin", "http://other.example").with("host", "other.example");
    for client in [other.without("authorization"), other.clone(), rebound, gateway.with("origin", "null")] {
        says!(list_at(&client, "/mcp").fails(403, "forbidden"), "http.cors_origins");
    }
    let for_any_page = site.set(json!({"http": {"cors_origins": ["*"]}})).replica("any");
    list_at(&for_any_page.with("origin", "https://other.example"), "/mcp").ok();
}

#[test]
fn the_challenge_and_the_metadata_name_the_address_that_the_client_used() {
    let (site, login) = (Site::new(), Server::start(|_, _| respond(404, &[], json!({}))));
    let issuer = |name: &str, audience: &str| json!({"issuer": format!("{}/{name}", login.url), "audience": audience});
    let issuers =
        [issuer("cluster", "skillgate"), issuer("people", "https://ai.example/gate/mcp"), issuer("cluster", "other")];
    let gateway = site.set(json!({"oidc": issuers})).start();
    let check = |client: &Client, base: &str| {
        let refusal = list_at(client, "/mcp");
        let challenge = format!(r#"Bearer resource_metadata="{base}{METADATA}/mcp""#);
        assert_eq!((refusal.status, refusal.header("www-authenticate")), (401, Some(&*challenge)));
        let documents = ["", "/mcp", "/gate/mcp"].map(|path| client.get(&format!("{METADATA}{path}")).ok());
        assert!(documents.iter().all(|document| document["resource"] == format!("{base}/mcp")), "{documents:?}");
        documents[0]["authorization_servers"].clone()
    };
    has!(check(&gateway, &gateway.url), [issuers[0]["issuer"], issuers[1]["issuer"]]);
    let proxied = gateway.with("x-forwarded-proto", "https, http").with("x-forwarded-host", "AI.example:443, inner");
    has!(
        check(&proxied.with("x-forwarded-prefix", "/gate/"), "https://ai.example/gate"),
        [issuers[1]["issuer"], issuers[0]["issuer"]]
    );
    check(
        &gateway.with("forwarded", r#"for=192.0.2.1;Proto=https;host="ai.example:8443", host=inner"#),
        "https://ai.example:8443",
    );
    assert_eq!(
        list_at(&gateway.with("x-forwarded-host", r#"a",error="b"#), "/mcp").header("www-authenticate"),
        Some("Bearer")
    );
    says!(
        list_at(&gateway.bearer("stale"), "/mcp").header("www-authenticate").unwrap(),
        r#"error="invalid_token", resource_metadata="#
    );

    check(&gateway.with("x-forwarded-host", "ai.example").with("x-forwarded-port", "8000"), "http://ai.example:8000");

    let pinned = site.set(json!({"http": {"public_url": "https://gate.example/"}})).replica("pinned");
    check(&pinned.with("x-forwarded-host", "other.example"), "https://gate.example");
    says!(site.set(json!({"http": {"public_url": "gate.example"}})).cli(&["serve"]).unwrap_err(), "http.public_url");
}

#[test]
fn a_gateway_with_only_keys_offers_no_sign_in() {
    let stranger = Site::new().closed().start();
    let client = stranger.without("authorization");
    assert_eq!(list_at(&client, "/mcp").header("www-authenticate"), Some("Bearer"));
    says!(client.get(&format!("{METADATA}/mcp")).fails(404, "not_found"), "Send a key");
}
