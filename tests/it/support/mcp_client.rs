//! An MCP client on the wire, for either era, which can also read a stream event by event or close it early.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
};

use super::*;

pub const TASKS: &str = "io.modelcontextprotocol/tasks";

#[derive(Clone)]
pub struct McpClient {
    pub http: Client,
    /// A modern client sends its capabilities with each request.
    capabilities: Option<Value>,
}

/// A request whose reply has not been read. Dropping it closes the connection.
pub struct OpenRequest(BufReader<TcpStream>);

impl McpClient {
    pub fn modern(http: &Client, capabilities: Value) -> Self {
        Self { http: accepting(http, "2026-07-28"), capabilities: Some(capabilities) }
    }

    /// Makes the handshake, and keeps the session id.
    pub fn legacy(http: &Client, capabilities: Value) -> Self {
        let client = json!({"name": "test", "version": "1"});
        let hello = http.mcp(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": client}),
        );
        let http = accepting(http, "2025-11-25").with("mcp-session-id", hello.header("mcp-session-id").unwrap());
        Self { http, capabilities: None }
    }

    pub fn of_both_eras(http: &Client, capabilities: Value) -> [Self; 2] {
        [Self::legacy(http, capabilities.clone()), Self::modern(http, capabilities)]
    }

    /// The same client, whose requests reach another replica.
    pub fn at(&self, replica: &Gateway) -> Self {
        let mut moved = self.clone();
        moved.http.url.clone_from(&replica.url);
        moved
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        Self { http: self.http.with(header, value), ..self.clone() }
    }

    fn prepare(&self, method: &str, mut params: Value) -> (Client, Value) {
        let mut http = self.http.clone();
        if let Some(capabilities) = &self.capabilities {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = capabilities.clone();
            let name = ["name", "uri", "taskId"].into_iter().find_map(|field| params[field].as_str());
            http = name.into_iter().fold(http.with("mcp-method", method), |http, name| http.with("mcp-name", name));
        }
        (http, json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}))
    }

    /// Every message of the reply, of which the last is the response.
    pub fn messages(&self, method: &str, params: Value) -> Vec<Value> {
        let (http, request) = self.prepare(method, params);
        let reply = http.post("/mcp", request);
        let events: Vec<_> = reply.text.lines().filter_map(|line| line.strip_prefix("data: ")).map(parse).collect();
        if events.is_empty() { vec![reply.body] } else { events }
    }

    pub fn request(&self, method: &str, params: Value) -> Value {
        self.messages(method, params).pop().unwrap()
    }

    #[track_caller]
    pub fn result(&self, method: &str, params: Value) -> Value {
        let response = self.request(method, params);
        response.get("result").unwrap_or_else(|| panic!("no result: {response}")).clone()
    }

    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        self.result("tools/call", json!({"name": tool, "arguments": arguments}))
    }

    /// Sends a `tools/call` whose id is 7. HTTP/1.0 spares the reply its chunks.
    pub fn open_call(&self, params: Value) -> OpenRequest {
        let (http, request) = self.prepare("tools/call", params);
        let (address, body) = (http.url.trim_start_matches("http://"), request.to_string());
        let headers: String = http.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("POST /mcp HTTP/1.0\r\nhost: {address}\r\ncontent-type: application/json\r\n{headers}");
        let mut connection = TcpStream::connect(address).unwrap();
        connection.set_read_timeout(Some(http.patience)).unwrap();
        connection.write_all(format!("{head}content-length: {}\r\n\r\n{body}", body.len()).as_bytes()).unwrap();
        OpenRequest(BufReader::new(connection))
    }

    /// Posts a notification or a response.
    #[track_caller]
    pub fn tell(&self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        let reply = self.http.post("/mcp", message);
        assert_eq!(reply.status, 202, "{}", reply.text);
    }

    /// Cancels the request of `open_call`, as a legacy client does.
    #[track_caller]
    pub fn cancel(&self) {
        self.tell(json!({"method": "notifications/cancelled", "params": {"requestId": 7}}));
    }
}

impl OpenRequest {
    /// The next event, or the reply if it is plain JSON.
    pub fn next_message(&mut self) -> Value {
        // A stream that only says that it is alive would never reach the timeout.
        let lines = (&mut self.0).lines().take(30).map(Result::unwrap);
        lines
            .map(|line| line.trim_start_matches("data: ").to_owned())
            .find(|line| line.starts_with('{'))
            .map(|line| parse(&line))
            .unwrap()
    }
}

/// The code of the error that a tool's result shows to the model.
#[track_caller]
pub fn error_code(result: &Value) -> String {
    text(&parse(text(&result["content"][0]["text"]))["error"]["code"]).into()
}

fn accepting(http: &Client, version: &str) -> Client {
    http.with("accept", "application/json, text/event-stream").with("mcp-protocol-version", version)
}
