//! A client that repeats each write, on either gateway, until the answer is final.

use std::{io, time::Instant};

use fastrand::Rng;
use uuid::Uuid;

use super::{
    cluster::Cluster,
    connection::Connection,
    mix::{Kind, Write},
};
use crate::support::*;

const JSON: &str = "content-type: application/json\r\n";
const MCP: &str = "accept: application/json, text/event-stream\r\nmcp-protocol-version: 2025-11-25\r\n";

pub struct Answer {
    pub write: Write,
    pub outcome: Outcome,
    pub retries: u32,
}

pub enum Outcome {
    Success {
        invocation: Uuid,
        file: Option<String>,
    },
    Doubt {
        invocation: Uuid,
    },
    OverBudget {
        invocation: Uuid,
    },
    /// Any other final answer, or the last one of a write that never settled. It fails the run, but only at its end.
    Unexpected(String),
}

pub struct Writer<'a> {
    cluster: &'a Cluster,
    connections: [Option<Connection>; 2],
    /// How long the next attempt waits for its answer.
    patience: Duration,
    pub rng: Rng,
}

impl<'a> Writer<'a> {
    pub fn new(cluster: &'a Cluster, seed: u64) -> Self {
        Self { cluster, connections: [None, None], patience: Duration::ZERO, rng: Rng::with_seed(seed) }
    }

    pub fn settle(&mut self, write: Write) -> Answer {
        let (started, mut arguments, mut retries) = (Instant::now(), write.arguments(), 0);
        let outcome = loop {
            // A first attempt often gives up while its write is still running. Later ones wait longer, or on a busy
            // machine the retries would crowd out the writes.
            self.patience = Duration::from_secs(1 << retries.min(4));
            let attempt = self.attempt(write, &mut arguments);
            match attempt.as_ref().ok().and_then(|envelope| final_outcome(write, envelope)) {
                Some(outcome) => break outcome,
                None if started.elapsed() > Duration::from_secs(90) => {
                    break Outcome::Unexpected(format!("never settled: {attempt:?}"));
                }
                None => retries += 1,
            }
            // The pauses grow, so that retries leave the processors to whatever is recovering.
            thread::sleep(Duration::from_millis(self.rng.u64(5..50 * u64::from(retries.min(8)))));
        };
        Answer { write, outcome, retries }
    }

    /// Returns the envelope. A `File` write first uploads its document, unless an earlier attempt has.
    fn attempt(&mut self, write: Write, arguments: &mut Value) -> io::Result<Value> {
        let kind = write.kind();
        if kind == Kind::File && arguments["document"].is_null() {
            let mut upload = self.post("/files?name=document.bin", "", &write.document())?;
            if upload["id"].is_null() {
                return Ok(upload);
            }
            arguments["document"] = upload["id"].take();
        }
        let user = if kind == Kind::Budgeted { format!("x-on-behalf-of: {}\r\n", write.user()) } else { String::new() };
        if write.is_keyless() {
            let params = format!(r#"{{"name": "{}", "arguments": {arguments}}}"#, kind.skill().replace(':', "__"));
            let request = format!(r#"{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}"#);
            self.post("/mcp", &format!("{JSON}{MCP}{user}"), request.as_bytes()).map(envelope_of_mcp)
        } else {
            let request = format!(r#"{{"skill": "{}", "arguments": {arguments}}}"#, kind.skill());
            self.post("/invoke", &format!("{JSON}{user}idempotency-key: {}\r\n", write.0), request.as_bytes())
        }
    }

    /// A connection on which a request fails is dropped.
    fn post(&mut self, path: &str, headers: &str, body: &[u8]) -> io::Result<Value> {
        let gateway = self.cluster.choose_gateway(&mut self.rng);
        let kept = self.connections[gateway].take();
        let mut connection = kept.map_or_else(|| Connection::open(self.cluster.port(gateway)), Ok)?;
        let reply = connection.post(path, headers, body, self.patience)?;
        self.connections[gateway] = Some(connection);
        Ok(reply)
    }
}

/// Returns nothing for an answer that asks for a retry. A spent budget asks for one too, but only after a day.
fn final_outcome(write: Write, envelope: &Value) -> Option<Outcome> {
    let (data, error) = (&envelope["data"], &envelope["error"]);
    let invocation = envelope["meta"]["invocation_id"].as_str().and_then(|id| id.parse().ok());
    Some(match invocation {
        Some(invocation) if data["id"] == write.0 => {
            Outcome::Success { invocation, file: data["file"]["id"].as_str().map(String::from) }
        }
        Some(invocation) if error["code"] == "budget_exceeded" => Outcome::OverBudget { invocation },
        _ if error["retryable"] == true => return None,
        Some(invocation) if error["details"]["may_have_run"] == true => Outcome::Doubt { invocation },
        _ => Outcome::Unexpected(envelope.to_string()),
    })
}

/// A `repeated_call` stands for the success that it reports.
fn envelope_of_mcp(reply: Value) -> Value {
    // An error of the gateway's, such as a database that is down, can come before the protocol is spoken.
    let Some(shown) = reply["result"]["content"][0]["text"].as_str().map(parse) else { return reply };
    let (error, meta) =
        (&shown["error"], json!({"invocation_id": reply["result"]["_meta"]["skillgate/invocation-id"]}));
    match error["code"].as_str() {
        None => json!({"data": shown, "meta": meta}),
        Some("repeated_call") => json!({"data": error["first_result"], "meta": error}),
        Some(code) => json!({"error": {"code": code, "retryable": error["retryable"], "details": error}, "meta": meta}),
    }
}
