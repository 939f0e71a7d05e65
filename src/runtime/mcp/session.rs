//! One conversation with a server, in whichever era of the protocol it speaks. Any number of requests share it.
//!
//! The *legacy* era, through 2025-11-25, opens with `initialize`. The *modern* one has no handshake, and each request
//! says in its `_meta` what that would have said.

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{
    Method,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use serde_json::{Map, Value, json};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{
    http::{HttpLink, VERSION_HEADER},
    message::{self, Ended, KEY_FIELD, LinkEvents, Outgoing, RequestError, RpcError, Wait},
    stdio::StdioLink,
    target::Target,
};
use crate::{
    config::Limits,
    executor::Context,
    json::{JsonText, json_text},
    memory::{Deadline, Memory},
    runtime::{dirs::Scratch, process::Killer},
    skill::{RemoteTarget, Skill, collection::Definition},
    template::text_of,
    text::clip,
};

const MODERN_VERSION: &str = "2026-07-28";
const LEGACY_VERSION: &str = "2025-11-25";
/// A legacy server may ignore `server/discover`, so `initialize` follows after this long.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);
/// A server may have forgotten a session that has been idle for this long.
const MAY_BE_FORGOTTEN_AFTER: Duration = Duration::from_secs(1);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_TOOLS: usize = 20_000;

pub enum Link {
    Stdio(StdioLink),
    Http(Arc<HttpLink>),
}

pub struct Session {
    link: Link,
    pub events: Arc<LinkEvents>,
    pub is_modern: bool,
    /// Whether the server says that it gives notice when its tools change.
    announces_changes: bool,
    /// The budget for the requests that belong to no call.
    memory: Memory,
    next_id: AtomicU64,
    last_answer: Mutex<Instant>,
    /// What the server printed while it started, until the first call takes it.
    start_logs: Mutex<String>,
    is_crash_reported: AtomicBool,
}

/// Why a request of the gateway's own gave no result.
pub enum AskError {
    Request(RequestError),
    Rpc(RpcError),
}

impl AskError {
    /// Completes a sentence that begins with the server.
    pub fn describe(&self) -> String {
        match self {
            Self::Rpc(error) => format!("answered with the error {}: {}", error.code, clip(&error.message, 300)),
            Self::Request(RequestError::Unreachable(cause)) => format!("cannot be reached ({cause})"),
            Self::Request(RequestError::Closed | RequestError::Expired) => "ended its session".into(),
            Self::Request(RequestError::Status(response, page)) => {
                format!("answered {}: {}", response.status(), clip(page, 300)).trim_end_matches([':', ' ']).into()
            }
            Self::Request(RequestError::Lost(how) | RequestError::Stuck(how)) => how.clone(),
            Self::Request(RequestError::TimedOut) => "did not answer within `workers.start_timeout`".into(),
            Self::Request(RequestError::Unusable(problem)) => {
                format!("gave an answer that cannot be used: {problem}")
            }
        }
    }
}

impl Session {
    pub fn new(link: Link, events: Arc<LinkEvents>, memory: Memory) -> Self {
        let (next_id, last_answer, start_logs) = (1.into(), Instant::now().into(), Mutex::default());
        Self {
            link,
            events,
            is_modern: false,
            announces_changes: false,
            memory,
            next_id,
            last_answer,
            start_logs,
            is_crash_reported: false.into(),
        }
    }

    /// Finds out the server's era, and opens the session if that era has one.
    pub async fn handshake(&mut self, is_known_legacy: bool, time: Duration) -> Result<(), AskError> {
        let greeting =
            if is_known_legacy { self.initialize(time).await.map(|it| (it, false)) } else { self.probe(time).await };
        if let Link::Stdio(link) = &self.link {
            self.start_logs = link.start_output().await.into();
        }
        let (greeting, is_modern) = greeting?;
        self.is_modern = is_modern;
        self.announces_changes =
            greeting.view().field("capabilities").field("tools").field("listChanged").as_bool() == Some(true);
        let initialized = message::notification("notifications/initialized", json!({}));
        match &self.link {
            Link::Stdio(link) if is_modern => self.subscription().into_iter().for_each(|it| link.notify(it.message)),
            Link::Stdio(link) => link.notify(initialized),
            Link::Http(_) if is_modern => {}
            Link::Http(link) => {
                let version = text_of(greeting.view().field("protocolVersion")).try_into();
                link.set_header(VERSION_HEADER, version.unwrap_or(HeaderValue::from_static(LEGACY_VERSION)));
                link.notify(initialized).await;
            }
        }
        Ok(())
    }

    /// The server's answer to `server/discover` or to `initialize`, and whether it is modern.
    async fn probe(&self, time: Duration) -> Result<(JsonText, bool), AskError> {
        let mut discover =
            Box::pin(self.ask(self.outgoing("server/discover", JsonText::from(json!({})), Map::new(), true), time));
        let is_modern =
            |found: &JsonText| found.view().field("supportedVersions").items().any(|it| text_of(it) == MODERN_VERSION);
        let patience = if matches!(self.link, Link::Stdio(_)) { PROBE_PATIENCE } else { time * 2 };
        match timeout(patience, &mut discover).await {
            Ok(Ok(found)) if is_modern(&found) => Ok((found, true)),
            Ok(Err(AskError::Request(RequestError::Status(response, page))))
                if matches!(response.status().as_u16(), 401 | 403) =>
            {
                Err(AskError::Request(RequestError::Status(response, page)))
            }
            Ok(Err(error @ AskError::Request(RequestError::Unreachable(_) | RequestError::TimedOut))) => Err(error),
            Ok(_) => Ok((self.initialize(time).await?, false)),
            // A modern server that was only slow to start answers the first request, and refuses the second.
            Err(_) => match self.initialize(time).await {
                Ok(greeting) => Ok((greeting, false)),
                Err(error) => timeout(PROBE_PATIENCE, discover)
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .filter(is_modern)
                    .map(|it| (it, true))
                    .ok_or(error),
            },
        }
    }

    async fn initialize(&self, time: Duration) -> Result<JsonText, AskError> {
        let params = json!({"protocolVersion": LEGACY_VERSION, "capabilities": {}, "clientInfo": client_info()});
        let outgoing = self.outgoing("initialize", params.into(), Map::new(), false);
        result_of(match &self.link {
            Link::Http(link) => link.request(outgoing, true, self.wait(time)).await,
            Link::Stdio(link) => link.request(outgoing, self.wait(time)).await,
        })
    }

    fn outgoing(
        &self,
        method: &'static str,
        params: JsonText,
        mut meta: Map<String, Value>,
        is_modern: bool,
    ) -> Outgoing {
        let (id, mut headers) = (self.next_id.fetch_add(1, Ordering::Relaxed), HeaderMap::new());
        if method == "tools/call" {
            meta.insert("progressToken".into(), id.into());
        }
        if is_modern {
            let stated = [
                ("protocolVersion", MODERN_VERSION.into()),
                ("clientInfo", client_info()),
                ("clientCapabilities", json!({})),
            ];
            meta.extend(stated.map(|(name, value)| (format!("io.modelcontextprotocol/{name}"), value)));
            headers.insert(VERSION_HEADER, HeaderValue::from_static(MODERN_VERSION));
            headers.insert("mcp-method", HeaderValue::from_static(method));
        }
        let params =
            if meta.is_empty() { params } else { params.with_field("_meta", Some(JsonText::of(&meta).view())) };
        Outgoing { id, message: json_text!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}), headers }
    }

    fn subscription(&self) -> Option<Outgoing> {
        let params = json!({"notifications": {"toolsListChanged": true}});
        self.announces_changes.then(|| self.outgoing("subscriptions/listen", params.into(), Map::new(), true))
    }

    fn wait(&self, time: Duration) -> Wait<'_> {
        let (deadline, memory) = (Deadline::after(time, &self.memory), &self.memory);
        Wait {
            deadline,
            memory,
            progress: None,
            is_possible_write: false,
            keeps_running: false,
            sensitive: &[],
            target: None,
        }
    }

    async fn request(&self, outgoing: Outgoing, wait: Wait<'_>) -> Ended {
        let ended = match &self.link {
            Link::Stdio(link) => link.request(outgoing, wait).await,
            Link::Http(link) => link.request(outgoing, false, wait).await,
        };
        if ended.answer.is_ok() {
            *self.last_answer.lock().unwrap() = Instant::now();
        }
        ended
    }

    async fn ask(&self, outgoing: Outgoing, time: Duration) -> Result<JsonText, AskError> {
        result_of(self.request(outgoing, self.wait(time)).await)
    }

    pub async fn call(&self, skill: &Skill, arguments: &JsonText, context: &Context<'_>, wait: Wait<'_>) -> Ended {
        let function = skill.function.as_ref().expect("a tool is a member of a collection");
        let meta = context.trace_headers().chain(context.idempotency_key.map(|key| (KEY_FIELD, key)));
        let meta = meta.map(|(name, value)| (name.into(), value.into())).collect();
        let params = JsonText::object([("name", JsonText::of(&function.name).view()), ("arguments", arguments.view())]);
        let mut outgoing = self.outgoing("tools/call", params, meta, self.is_modern);
        if let (Some(RemoteTarget::Tool(mirrored)), true) = (&function.target, self.is_modern) {
            outgoing.headers.insert("mcp-name", encode_header(&function.name));
            for argument in mirrored.iter() {
                let value = argument.path.iter().fold(arguments.view(), |value, name| value.field(name));
                let name =
                    HeaderName::try_from(format!("mcp-param-{}", argument.header)).expect("it was checked at load");
                outgoing.headers.extend((!value.is_null()).then(|| (name, encode_header(&text_of(value)))));
            }
        }
        self.request(outgoing, wait).await
    }

    /// Reads every page of the server's tools.
    pub async fn list_tools(&self, time: Duration, limits: &Limits) -> Result<Vec<Definition>, AskError> {
        let (mut tools, mut cursors, mut params) = (Vec::new(), HashSet::new(), json!({}));
        let (ends, mut bytes) = (Instant::now() + time, 0);
        let unusable = |problem: String| Err(AskError::Request(RequestError::Unusable(problem)));
        loop {
            let outgoing = self.outgoing("tools/list", params.into(), Map::new(), self.is_modern);
            let page = self.ask(outgoing, ends.saturating_duration_since(Instant::now())).await?;
            tools.extend(page.view().field("tools").items().filter_map(Definition::of_tool));
            bytes += page.size() as u64;
            if bytes > limits.definitions.as_u64() || tools.len() > MAX_TOOLS {
                return unusable(format!("its tools are more than {MAX_TOOLS}, or larger than `limits.definitions`"));
            }
            match page.view().field("nextCursor").as_text().filter(|cursor| !cursor.is_empty()) {
                None => return Ok(tools),
                Some(cursor) if cursors.insert(cursor.to_string()) => params = json!({"cursor": cursor}),
                Some(_) => return unusable("the pages of its tools go round in a circle".into()),
            }
        }
    }

    /// Whether the server gives any answer to a request that costs it nothing.
    async fn responds(&self, time: Duration) -> bool {
        let method = if self.is_modern { "server/discover" } else { "ping" };
        match self.ask(self.outgoing(method, json!({}).into(), Map::new(), self.is_modern), time).await {
            Ok(_) | Err(AskError::Rpc(_)) => true,
            Err(AskError::Request(error)) => matches!(error, RequestError::Status(..) | RequestError::Unusable(_)),
        }
    }

    /// Lets the session's own requests use a call's target too, and returns the one that the call is to hold.
    pub fn add_target(&self, target: Arc<Target>) -> Arc<Target> {
        if let Link::Http(link) = &self.link { link.add_target(target) } else { target }
    }

    /// Whether a remote server has given the session an id.
    pub fn is_kept_by_server(&self) -> bool {
        matches!(&self.link, Link::Http(link) if link.has_session())
    }

    /// A write that meets an expired session is in doubt, so an idle session is tried first with a request that is not.
    /// So is one under a user's credential, since the server may know the session only under an earlier one.
    pub async fn is_still_known(&self, time: Duration, has_user_credential: bool) -> bool {
        let is_idle = self.last_answer.lock().unwrap().elapsed() >= MAY_BE_FORGOTTEN_AFTER;
        if (is_idle || has_user_credential) && self.is_kept_by_server() {
            self.responds(time.min(HEALTH_TIMEOUT)).await;
        }
        !self.events.closed.is_cancelled()
    }

    /// After a timeout, gives up a local server that answers nothing any more. It is killed when its other calls have
    /// ended.
    pub async fn close_if_stuck(self: Arc<Self>) {
        if matches!(self.link, Link::Stdio(_)) && !self.responds(HEALTH_TIMEOUT).await {
            self.events.closed.cancel();
        }
    }

    /// Ends when a write that has timed out has really stopped. If it is not answered within `grace`, its server gets
    /// no more calls, and is killed when the others have ended. Dropping the future kills the server at once.
    pub fn stop_unless_answered(
        self: Arc<Self>,
        mut late_answer: oneshot::Receiver<Ended>,
        grace: Duration,
    ) -> impl Future<Output = ()> {
        struct KillOnDrop(Option<Killer>);
        impl Drop for KillOnDrop {
            fn drop(&mut self) {
                self.0.iter().for_each(Killer::kill);
            }
        }
        let mut killer = KillOnDrop(if let Link::Stdio(link) = &self.link { Some(link.killer.clone()) } else { None });
        async move {
            if timeout(grace, &mut late_answer).await.is_err() {
                self.events.closed.cancel();
                drop(self);
                _ = late_answer.await;
            }
            killer.0.take();
            drop(killer);
        }
    }

    /// Reads a remote server's notices and requests until the session is closed. A stream that breaks may mean that the
    /// server has been replaced, so that counts as a change of its tools.
    pub fn listen(self: &Arc<Self>, is_for_watch: bool) {
        let Link::Http(link) = &self.link else { return };
        let is_wanted = link.has_session() || is_for_watch && self.announces_changes;
        let (link, session, events, memory) =
            (link.clone(), Arc::downgrade(self), self.events.clone(), self.memory.clone());
        let listen = async move {
            let mut pause = Duration::from_secs(1);
            while let Some(subscription) = session.upgrade().map(|it| it.subscription().filter(|_| it.is_modern)) {
                let opened = Instant::now();
                if !link.listen(subscription, &memory).await {
                    return;
                }
                pause = if opened.elapsed() > pause * 4 {
                    Duration::from_secs(1)
                } else {
                    (pause * 2).min(Duration::from_mins(1))
                };
                sleep(pause).await;
                if is_for_watch {
                    events.tools_changed.notify_one();
                }
            }
        };
        if is_wanted {
            tokio::spawn(self.events.closed.clone().run_until_cancelled_owned(listen));
        }
    }

    /// It is true once for a local server, and never for a remote one.
    pub fn is_first_to_report_crash(&self) -> bool {
        matches!(self.link, Link::Stdio(_)) && !self.is_crash_reported.swap(true, Ordering::Relaxed)
    }

    pub fn input_dir(&self) -> Option<&Scratch> {
        if let Link::Stdio(link) = &self.link { Some(&link.input_dir) } else { None }
    }

    pub fn take_start_logs(&self) -> String {
        std::mem::take(&mut self.start_logs.lock().unwrap())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.events.closed.cancel();
        if let Link::Http(link) = &self.link
            && link.has_session()
        {
            link.send_in_background(Method::DELETE, None);
        }
    }
}

fn client_info() -> Value {
    json!({"name": "skillgate", "version": env!("CARGO_PKG_VERSION")})
}

fn result_of(ended: Ended) -> Result<JsonText, AskError> {
    ended.answer.map_err(AskError::Request)?.result.map_err(AskError::Rpc)
}

/// Text that a header cannot hold as it is travels in the protocol's own Base64 form.
fn encode_header(text: &str) -> HeaderValue {
    let is_plain = text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
        && text.trim() == text
        && !text.starts_with("=?base64?");
    let value = if is_plain { text.into() } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(text)) };
    value.try_into().expect("it is visible ASCII")
}
