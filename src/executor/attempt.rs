//! What goes into one attempt at a skill.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;
use serde_json::{Map, Value};

use super::host::Host;
use crate::json::{JsonText, json_text};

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
    pub on_behalf_of: Option<&'a str>,
    /// The claims of the caller's verified token, or null.
    pub claims: &'a JsonText,
    pub conversation_id: Option<&'a str>,
    /// Numbers the attempts of one call, starting at 1.
    pub attempt: u32,
    pub secrets: &'a BTreeMap<String, String>,
    /// The secrets that are the same for every call, and so the only ones that a process or a session may keep.
    #[serde(skip)]
    pub lasting_secrets: &'a BTreeMap<String, String>,
    /// The secrets that the end user has sent with this request.
    #[serde(skip)]
    pub user_secrets: &'a BTreeMap<String, String>,
    pub settings: &'a Map<String, Value>,
    /// This and `tracestate` are the W3C Trace Context headers, for the skill to pass on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracestate: Option<&'a str>,
}

impl<'a> Context<'a> {
    /// The names of the secrets that are for this call alone: the end user's credentials, and OAuth tokens.
    pub fn per_call_secrets(&self) -> impl Iterator<Item = &'a String> {
        self.secrets.keys().filter(|name| !self.lasting_secrets.contains_key(*name))
    }

    /// An object with the fields in `principal::CONTEXT_FIELDS`.
    pub fn who_is_asking(&self) -> JsonText {
        let Self { caller, project, on_behalf_of, claims, .. } = self;
        json_text!({"caller": caller, "project": project, "on_behalf_of": on_behalf_of, "claims": claims})
    }

    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &'a str)> {
        [("traceparent", self.traceparent), ("tracestate", self.tracestate)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
    }
}
