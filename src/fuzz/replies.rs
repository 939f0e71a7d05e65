//! Checks of what MCP servers and models send: event streams, messages, tools' definitions and replies.

use std::sync::Arc;

use clap::ValueEnum;
use serde_json::Value;

use super::{
    CONFIG,
    group::{Group, Parser, snapshot_of},
    tools,
};
use crate::{
    json::{self, JsonText, MAX_NESTING},
    model::ModelApi,
    runtime::mcp::{
        events::Events,
        message::{Incoming, id_at_either_end},
    },
    skill::{
        Diagnostic, Kind,
        collection::{CollectionManifest, Definition},
    },
};

pub const GROUP: Group = Group(&[
    Parser { check: event_stream, seeds: &[b": hi\r\nid: 1\r\nretry: 50\r\ndata: {\r\ndata:}\r\n\r\ndata: 2\n\ndata"] },
    Parser {
        check: mcp_message,
        seeds: &[
            br#"{"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "a"}]}}"#,
            br#"{"error": {"code": -32602, "message": "no", "data": [1]}, "id": 2, "jsonrpc": "2.0"}"#,
            br#"{"jsonrpc": "2.0", "id": "a", "method": "ping"}"#,
            br#"{"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": 1}}"#,
        ],
    },
    Parser {
        check: mcp_tool,
        seeds: &[br#"{"name": "find", "description": "Finds.", "annotations": {"readOnlyHint": true}, "inputSchema":
            {"properties": {"a": {"type": "string", "x-mcp-header": "A"}, "b": {"$ref": "\u0023/$defs/b"}},
            "required": ["a"], "$defs": {"b": {"enum": [1]}}}, "outputSchema": {"type": "object"}}"#],
    },
    Parser {
        check: model_reply,
        seeds: &[
            br#"{"choices": [{"message": {"role": "assistant", "content": "a"}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 9223372036854775807, "completion_tokens": 2, "total_tokens": 3}}"#,
            br#"{"status": "completed", "output": [{"type": "message", "content": [{"type": "output_text",
                "text": "a"}]}], "usage": {"input_tokens": 1, "input_tokens_details": {"cached_tokens": 1}}}"#,
            br#"{"role": "assistant", "content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn",
                "usage": {"input_tokens": 1, "output_tokens": 18446744073709551615, "cache_read_input_tokens": 3}}"#,
        ],
    },
]);

/// Checks that a stream gives the same events however it is cut, that they are those of its `data` lines, and that
/// no event passes the limit.
fn event_stream(bytes: &[u8]) -> Option<()> {
    let read = |max_bytes: usize, piece: usize| {
        let (mut events, mut found) = (Events::new(max_bytes), Vec::new());
        for piece in bytes.chunks(piece) {
            events.push(piece);
            found.extend(events.by_ref().map(Result::ok));
        }
        found
    };
    let limited = read(16, usize::MAX);
    assert_eq!(limited, read(16, 1 + bytes.len() % 5));
    // The line break that joins the last two lines is not counted.
    assert!(limited.iter().flatten().all(|event| event.len() <= 16 + 1));

    let (mut expected, mut data) = (Vec::new(), Vec::new());
    for line in str::from_utf8(bytes).ok()?.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let line = line.strip_suffix('\r').unwrap_or(line);
        match line.split_once(':').unwrap_or((line, "")) {
            _ if line.is_empty() => expected.push(std::mem::take(&mut data).join("\n")),
            ("data", value) => data.push(value.strip_prefix(' ').unwrap_or(value)),
            _ => {}
        }
    }
    // Blank lines at the start of an event mean nothing in JSON, and are dropped.
    let expected = expected.iter().map(|event| event.trim_start_matches('\n')).filter(|event| !event.is_empty());
    assert_eq!(read(bytes.len(), 3), Vec::from_iter(expected.map(|event| Some(event.as_bytes().to_vec()))));
    Some(())
}

/// Checks that a response has the message's own id and result, and that the reply to a request has the request's id.
fn mcp_message(bytes: &[u8]) -> Option<()> {
    let incoming = Incoming::read(bytes, &CONFIG.limits).ok()?;
    let message = json::parse(bytes, MAX_NESTING).unwrap();
    match incoming {
        Incoming::Response { id, result } => {
            let guessed = id_at_either_end(message.to_string().as_bytes());
            assert!(guessed.is_none() || guessed == id);
            let expected = message["error"].is_null().then(|| message["result"].clone());
            assert_eq!(result.ok().map(|result| result.view().to_value()), expected);
        }
        Incoming::Request { reply, .. } => assert_eq!(reply.view().field("id").to_value(), message["id"]),
        _ => assert!(message["method"].is_string()),
    }
    Some(())
}

/// Checks that a server's tool becomes a skill or says why not, and that nothing it says makes it count as a read.
fn mcp_tool(bytes: &[u8]) -> Option<()> {
    let definition = Definition::of_tool(JsonText::read(bytes, CONFIG.limits.nesting).ok()?.view())?;
    let (_dir, snapshot) = snapshot_of(&[("skill.yaml", b"from: {mcp: {url: 'http://127.0.0.1:9'}}\nexpose: ['*']")]);
    let collection = CollectionManifest::load(Arc::new(snapshot), "digest", "server", &CONFIG).unwrap();
    let (_, member) = collection.members(&[definition.describe(&collection.stand_in.run)], &[], &CONFIG).ok()?.pop()?;
    assert!(member.skill.is_some() || member.diagnostics.iter().any(Diagnostic::is_error));
    let skill = member.skill?;
    assert!(skill.kind != Kind::Read && skill.name.starts_with("server:"));
    assert!(tools(&skill).iter().all(Value::is_object));
    Some(())
}

/// Checks that the text of a model's reply is no more than the response held, in each API's format.
fn model_reply(bytes: &[u8]) -> Option<()> {
    let response = json::parse(bytes, MAX_NESTING).ok()?;
    let mut accepted = None;
    for api in ModelApi::value_variants() {
        let Some(reply) = api.parse_reply(response.clone()) else { continue };
        assert!(reply.text.len() <= bytes.len());
        _ = api.provider().calls(&reply.response, usize::MAX);
        accepted = Some(());
    }
    accepted
}
