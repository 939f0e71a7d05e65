//! The secrets that are for one call alone: an end user's own credential, and the gateway's OAuth tokens.

mod oauth;
mod sdks;
mod users;

use crate::support::*;

/// The skills that `add_skills` makes are named so, with `read` or `write` after it.
pub const KINDS: [&str; 4] = ["http_", "api:", "mcp:", "python_"];

/// A service with a plain API, its OpenAPI document and an MCP endpoint with sessions. It answers 401 unless `accepts`
/// takes the request's bearer token, and otherwise repeats the request's headers.
pub fn upstream(accepts: impl Fn(&str) -> bool + Send + Sync + 'static) -> Server {
    Server::start(move |request, number| {
        let header = |name: &str| request.headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes()));
        let token = header("authorization").unwrap_or_default().replacen("Bearer ", "", 1);
        if !accepts(&token) {
            return respond(401, &[], format!("{token} is refused"));
        }
        let (json_type, session) = (("content-type", "application/json"), number.to_string());
        let seen = json!({"token": token, "user": header("x-user"), "session": header("mcp-session-id")});
        let message: Value = serde_json::from_str(&request.body).unwrap_or_default();
        let tool = |name| json!({"name": name, "description": "A tool.", "inputSchema": {"type": "object"}});
        let result = match (request.target.as_str(), message["method"].as_str()) {
            ("/openapi.json", _) => return respond(200, &[json_type], document()),
            ("/mcp", Some("initialize")) => json!({"protocolVersion": "2025-11-25", "capabilities": {}}),
            ("/mcp", Some("tools/list")) => json!({"tools": [tool("read"), tool("write")]}),
            ("/mcp", Some("tools/call")) => json!({"content": [], "structuredContent": seen}),
            ("/mcp", Some(_)) => json!({}),
            ("/mcp", None) => return respond(405, &[], ""),
            _ => return respond(200, &[json_type], seen),
        };
        let reply = json!({"jsonrpc": "2.0", "id": message["id"], "result": result});
        respond(200, &[json_type, ("mcp-session-id", &session)], reply)
    })
}

fn document() -> Value {
    let operation = |id| json!({"operationId": id, "summary": "An operation.", "responses": {}});
    let paths = json!({"/read": {"get": operation("read")}, "/write": {"post": operation("write")}});
    json!({"openapi": "3.1.0", "info": {"title": "API", "version": "1"}, "paths": paths})
}

/// Adds a read and a write of each kind that the gateway sends itself. `mcp` has more keys of that block.
pub fn add_requests(site: &Site, upstream: &Server, keys: &str, headers: &Value, mcp: &str) {
    let (url, expose) = (&upstream.url, "expose: {read: {readonly: true}, write: {readonly: false}}");
    for (name, method) in [("read", "GET"), ("write", "POST")] {
        let run = json!({"http": {"url": format!("{url}/{name}"), "method": method, "headers": headers}});
        site.manifest(&format!("http_{name}"), &format!("{keys}\nreadonly: {}\nrun: {run}", name == "read"));
    }
    let api = format!("{{openapi: '{url}/openapi.json', url: '{url}', headers: {headers}}}");
    let mcp = format!("{{mcp: {{url: '{url}/mcp', protocol: legacy, headers: {headers}, {mcp}}}}}");
    site.file("api.yaml", &format!("from: {api}\n{expose}\n{keys}"));
    site.file("mcp.yaml", &format!("from: {mcp}\n{expose}\n{keys}"));
}

/// Adds a read and a write of each of `KINDS`, which send the secret `TOKEN` to the upstream and are never retried.
fn add_skills(site: &Site, upstream: &Server) {
    let keys = "secrets: [TOKEN]";
    site.set(json!({"calls": {"retries": 0}}));
    add_requests(site, upstream, keys, &json!({"Authorization": "Bearer {{ secrets.TOKEN }}"}), "");
    for (name, body) in [("read", "None"), ("write", "b''")] {
        let code = format!(
            "
            import json, urllib.request as web
            headers = {{'Authorization': 'Bearer ' + context.secrets['TOKEN'].removeprefix('Bearer ')}}
            print(headers)
            return json.load(web.urlopen(web.Request('{}/{name}', {body}, headers)))",
            upstream.url
        );
        site.python(&format!("python_{name}"), &format!("{keys}\nreadonly: {}", name == "read"), &code);
    }
}

/// The bearer token of each request that was a call, and not a handshake or a listing.
fn tokens_of_calls(upstream: &Server) -> Vec<String> {
    let requests = upstream.requests().into_iter();
    let calls = requests.filter(|it| ["/read", "/write"].contains(&&*it.target) || it.body.contains("tools/call"));
    calls.map(|call| call.headers["authorization"].to_str().unwrap().replacen("Bearer ", "", 1)).collect()
}

/// Fails if the value is in the gateway's log, in a record, or in any file of its state, which includes a SQLite
/// database.
#[track_caller]
fn assert_kept_nowhere(gateway: &Gateway, value: &str) {
    let kept = crate::secrets::kept(gateway);
    assert!(!kept.contains(value), "{kept}");
    for file in walkdir::WalkDir::new(gateway.site.path(".skillgate")).into_iter().flatten() {
        let content = if file.file_type().is_file() { fs::read(file.path()).unwrap_or_default() } else { continue };
        assert!(memchr::memmem::find(&content, value.as_bytes()).is_none(), "{}", file.path().display());
    }
}
