//! Requests to a gateway.

use std::{ops::Deref, sync::LazyLock};

use reqwest::{Method, blocking, header::HeaderMap};

use super::*;

static HTTP: LazyLock<blocking::Client> = LazyLock::new(|| {
    blocking::Client::builder()
        .no_proxy()
        // A large body may wait unread until the gateway has memory for it.
        .tcp_user_timeout(None)
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .build()
        .unwrap()
});

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub(super) headers: Vec<(String, String)>,
    pub patience: Duration,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    headers: HeaderMap,
    pub bytes: Vec<u8>,
    pub text: String,
    /// Null unless the text is JSON.
    pub body: Value,
}

impl Client {
    pub fn new(url: String) -> Self {
        Self { url, headers: Vec::new(), patience: Duration::from_secs(120) }
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        let mut client = self.without(header);
        client.headers.push((header.into(), value.into()));
        client
    }

    pub fn without(&self, header: &str) -> Self {
        let mut client = self.clone();
        client.headers.retain(|(name, _)| name != header);
        client
    }

    pub fn bearer(&self, key: &str) -> Self {
        self.with("authorization", &format!("Bearer {key}"))
    }

    /// With an idempotency key.
    pub fn key(&self, key: &str) -> Self {
        self.with("idempotency-key", key)
    }

    pub fn try_send(&self, method: Method, path: &str, body: Vec<u8>) -> reqwest::Result<Reply> {
        let request = HTTP.request(method, format!("{}{path}", self.url)).timeout(self.patience).body(body);
        let has_type = self.headers.iter().any(|(name, _)| name == "content-type");
        let request = if has_type { request } else { request.header("content-type", "application/json") };
        let response = self.headers.iter().fold(request, |it, (name, value)| it.header(name, value)).send()?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let bytes = Vec::from(response.bytes()?);
        let text = String::from_utf8_lossy(&bytes).into_owned();
        Ok(Reply { status, headers, body: serde_json::from_str(&text).unwrap_or_default(), bytes, text })
    }

    pub fn get(&self, path: &str) -> Reply {
        self.try_send(Method::GET, path, Vec::new()).unwrap()
    }

    pub fn post_raw(&self, path: &str, body: impl Into<Vec<u8>>) -> Reply {
        self.try_send(Method::POST, path, body.into()).unwrap()
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.post_raw(path, body.to_string())
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.try_send(Method::DELETE, path, Vec::new()).unwrap()
    }

    /// Uploads a file with no stated type.
    pub fn try_upload(&self, name: &str, content: impl Into<Vec<u8>>) -> Reply {
        self.try_upload_as(name, "application/octet-stream", content)
    }

    fn try_upload_as(&self, name: &str, media_type: &str, content: impl Into<Vec<u8>>) -> Reply {
        let name = String::from_iter(url::form_urlencoded::byte_serialize(name.as_bytes()));
        self.with("content-type", media_type).post_raw(&format!("/files?name={name}"), content)
    }

    /// Uploads a file with no stated type, and returns its object.
    #[track_caller]
    pub fn upload(&self, name: &str, content: impl Into<Vec<u8>>) -> Value {
        self.upload_as(name, "application/octet-stream", content)
    }

    #[track_caller]
    pub fn upload_as(&self, name: &str, media_type: &str, content: impl Into<Vec<u8>>) -> Value {
        let reply = self.try_upload_as(name, media_type, content);
        assert_eq!(reply.status, 201, "{}", reply.text);
        reply.body
    }

    /// Gets a file by the id in its object.
    pub fn download(&self, file: &Value) -> Reply {
        self.get(&format!("/files/{}", text(&file["id"])))
    }

    pub fn try_call(&self, skill: &str, arguments: Value) -> reqwest::Result<Reply> {
        self.try_send(Method::POST, "/invoke", json!({"skill": skill, "arguments": arguments}).to_string().into())
    }

    pub fn call(&self, skill: &str, arguments: Value) -> Reply {
        self.try_call(skill, arguments).unwrap()
    }

    /// Calls a skill with no arguments.
    pub fn run(&self, skill: &str) -> Reply {
        self.call(skill, json!({}))
    }

    /// Starts a call and returns its invocation id without waiting for its end.
    pub fn start(&self, skill: &str, arguments: Value) -> String {
        let reply = self.with("prefer", "respond-async").call(skill, arguments);
        reply.fails(202, "in_progress");
        reply.id().into()
    }

    pub fn turn(&self, calls: &[(&str, Value)]) -> Reply {
        self.post("/invoke?provider=openai", turn_of(calls))
    }

    /// One request of MCP's revisions with a handshake.
    pub fn mcp(&self, method: &str, params: Value) -> Reply {
        self.try_mcp(method, params).unwrap()
    }

    pub fn try_mcp(&self, method: &str, params: Value) -> reqwest::Result<Reply> {
        let client = self.with("accept", "application/json, text/event-stream");
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        client.with("mcp-protocol-version", "2025-11-25").try_send(Method::POST, "/mcp", request.to_string().into())
    }

    /// Calls a tool over MCP with no key, and returns what the model is shown.
    pub fn tool(&self, name: &str, arguments: Value) -> Value {
        let reply = self.mcp("tools/call", json!({"name": name, "arguments": arguments})).ok();
        let shown = &reply["result"]["content"][0]["text"];
        serde_json::from_str(text(shown)).unwrap_or_else(|_| shown.clone())
    }

    pub fn record(&self, reply: &Reply) -> Value {
        self.get(&format!("/invocations/{}", reply.id())).ok()
    }

    /// The record, once the call has ended.
    pub fn ended(&self, id: &str) -> Value {
        self.get(&format!("/invocations/{id}?wait=90")).ok()
    }

    pub fn audit(&self, filters: &str) -> Value {
        self.get(&format!("/audit?{filters}")).ok()["items"].take()
    }

    pub fn reload(&self) {
        self.post("/skills/reload", Value::Null).ok();
    }

    pub fn skill(&self, name: &str) -> Value {
        self.get(&format!("/skills/{name}")).body
    }

    /// Waits for the skill to have this status.
    #[track_caller]
    pub fn until(&self, name: &str, status: &str) -> Value {
        let mut skill = Value::Null;
        eventually(&format!("{name} is {status}"), || {
            skill = self.skill(name);
            skill["status"] == status
        });
        skill
    }

    /// The names in a tool list of OpenAI's format.
    pub fn tool_names(&self, options: &str) -> Value {
        each(&self.get(&format!("/tools?{options}")).ok()["tools"], "/function/name")
    }
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.body
    }

    #[track_caller]
    pub fn data(&self) -> Value {
        assert!(self.status == 200 && self.body["success"] == true, "{} {}", self.status, self.text);
        self.body["data"].clone()
    }

    /// The error's message.
    #[track_caller]
    pub fn fails(&self, status: u16, code: &str) -> String {
        assert_eq!((self.status, self.code()), (status, code), "{}", self.text);
        has!(self.body, {"success": false, "data": null, "meta": {}});
        text(&self.body["error"]["message"]).into()
    }

    pub fn code(&self) -> &str {
        self.body["error"]["code"].as_str().unwrap_or_default()
    }

    #[track_caller]
    pub fn id(&self) -> &str {
        self.body["meta"]["invocation_id"].as_str().unwrap_or_else(|| panic!("no invocation id: {}", self.text))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl Deref for Reply {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.body
    }
}
