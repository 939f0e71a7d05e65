//! What goes into one attempt at a skill.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::envelope::Envelope;

#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    /// Normalized and valid.
    pub arguments: &'a Value,
    pub context: Context<'a>,
    /// Counted from when the skill gets the call.
    pub timeout: Duration,
}

/// What a skill learns about its call. The runtime adds `data_dir`.
#[derive(Clone, Copy, Serialize)]
pub struct Context<'a> {
    pub invocation_id: &'a str,
    pub idempotency_key: Option<&'a str>,
    pub caller: &'a str,
    pub project: &'a str,
    #[serde(skip)]
    pub on_behalf_of: Option<&'a str>,
    pub conversation_id: Option<&'a str>,
    /// From 1.
    pub attempt: u32,
    pub secrets: &'a BTreeMap<String, String>,
    pub settings: &'a Map<String, Value>,
    /// W3C Trace Context, for the skill to pass on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracestate: Option<&'a str>,
    /// Asked just before the skill gets the call, since the wait for a worker may have outlasted the call's lease.
    #[serde(skip)]
    pub may_start: &'a (dyn Fn() -> bool + Sync),
    /// Starts a nested call of a skill with these arguments.
    #[serde(skip)]
    pub call: &'a (dyn Fn(String, Value) -> BoxFuture<'static, Envelope> + Sync),
    /// How many workers above this call wait for it.
    #[serde(skip)]
    pub level: usize,
}

impl<'a> Context<'a> {
    pub(super) fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &'a str)> {
        [("traceparent", self.traceparent), ("tracestate", self.tracestate)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
    }
}

/// The context as a skill sees it.
#[derive(Serialize)]
pub(super) struct FullContext<'a> {
    #[serde(flatten)]
    pub context: Context<'a>,
    pub data_dir: &'a str,
}

/// A run of one bundled script.
pub struct Script {
    /// Relative to the skill.
    pub path: String,
    pub args: Vec<String>,
    pub stdin: String,
    /// Put in the scratch directory first.
    pub files: Vec<File>,
}

#[derive(Debug, Clone)]
pub struct File {
    /// Relative to the scratch directory.
    pub name: String,
    pub content: Vec<u8>,
}
