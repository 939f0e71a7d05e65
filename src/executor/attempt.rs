//! What goes into one attempt at a skill.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;
use serde_json::{Map, Value};

use super::host::Host;
use crate::json::JsonText;

#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    /// The arguments, normalized and valid.
    pub arguments: &'a JsonText,
    pub context: Context<'a>,
    /// The time limit, counted from when the skill gets the call.
    pub timeout: Duration,
    /// How many of the call's earlier attempts have ended in a crash.
    pub crashes: u32,
    pub host: &'a dyn Host,
}

/// What a skill learns about its call. Executors that start a process add `data_dir`.
#[derive(Clone, Copy, Serialize)]
pub struct Context<'a> {
    pub invocation_id: &'a str,
    pub idempotency_key: Option<&'a str>,
    pub caller: &'a str,
    pub project: &'a str,
    pub conversation_id: Option<&'a str>,
    /// Numbers the attempts of one call, starting at 1.
    pub attempt: u32,
    pub secrets: &'a BTreeMap<String, String>,
    pub settings: &'a Map<String, Value>,
    /// This and `tracestate` are the W3C Trace Context headers, for the skill to pass on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracestate: Option<&'a str>,
}

impl<'a> Context<'a> {
    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &'a str)> {
        [("traceparent", self.traceparent), ("tracestate", self.tracestate)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
    }
}
