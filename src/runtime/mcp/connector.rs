//! Opens sessions: it starts a local server in the sandbox or addresses a remote one, and shakes hands.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use reqwest::Method;
use serde_json::{Map, Value, json};
use tokio::{
    sync::{OwnedSemaphorePermit, broadcast},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{
    http::HttpLink,
    message::{LinkEvents, RequestError},
    server_log::ServerLog,
    server_of,
    session::{AskError, Link, Session},
    stdio::StdioLink,
    target::Target,
};
use crate::{
    config::Config,
    executor::Context,
    memory::Memory,
    runtime::{
        http::{
            endpoint,
            error::{BuildError, refuse_per_call_secrets},
            headers::HeaderTemplates,
            request::Request,
            url_template::UrlTemplate,
        },
        launch::{Launcher, cannot_start},
        one_shot,
        operator_values::OperatorValues,
    },
    skill::{Diagnostic, McpTransport, SessionScope, Skill, collection::Definition},
    template::{JsonTemplate, text_of},
    text::clip,
    trust::ProxyVariables,
};

/// How long a gateway that stops waits for its sessions to end in good order.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);
/// A session lists its tools no more often than this, however often its server says that they have changed.
const LIST_PAUSE: Duration = Duration::from_millis(500);
const MAX_REMEMBERED_ERAS: usize = 4096;

pub struct Connector {
    pub launcher: Arc<Launcher>,
    pub client: reqwest::Client,
    /// The budget for lists and handshakes, which are small and belong to no call.
    memory: Memory,
    /// The collections whose servers are known to be legacy ones, which need not be asked again.
    legacy_sources: Mutex<HashSet<String>>,
    pub announcements: broadcast::Sender<Arc<Announcement>>,
    /// Tracks every link until it has ended.
    goodbyes: TaskTracker,
}

/// The tools that a session has listed by itself, because it is new or because its server said that they had changed.
#[derive(Clone)]
pub struct Announcement {
    pub source: String,
    pub values: OperatorValues,
    /// Whether the session is one principal's, whose own calls may have changed its tools.
    pub is_personal: bool,
    /// Tells the session from others, and shows when it has ended.
    pub events: Arc<LinkEvents>,
    /// It is `None` if the listing failed.
    pub tools: Option<Vec<Definition>>,
}

/// What a session is opened for. One with no project only lists tools.
pub struct Opening {
    pub skill: Arc<Skill>,
    pub values: OperatorValues,
    /// The target of the call that opens it, if each call has its own.
    pub target: Option<Arc<Target>>,
    pub project: Option<String>,
    /// The settings whose grants of paths a local server gets.
    pub config: Arc<Config>,
    /// Whose `data_dir` a local server gets, unless it is the project's.
    pub data_owner: Option<String>,
    /// The right to one of `workers.max` processes, which lasts as long as the process.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// Why no session with a server was opened.
pub struct ConnectError {
    pub diagnostic: Diagnostic,
    pub logs: String,
    /// The status 401 or 403, if a remote server has answered with one of them.
    pub refusal_status: Option<u16>,
}

impl From<Diagnostic> for ConnectError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { diagnostic, logs: String::new(), refusal_status: None }
    }
}

/// Tells one revision of a collection from any other.
pub fn source_id(skill: &Skill) -> String {
    format!("{} {}", skill.snapshot.dir.display(), collection_name(skill))
}

pub fn collection_name(skill: &Skill) -> &str {
    skill.function.as_ref().map_or("", |function| &function.collection.name)
}

impl Connector {
    pub fn new(launcher: Arc<Launcher>, client: reqwest::Client) -> Self {
        let (memory, announcements) = (Memory::for_config(&launcher.config), broadcast::Sender::new(64));
        Self { launcher, client, memory, legacy_sources: Mutex::default(), announcements, goodbyes: TaskTracker::new() }
    }

    pub async fn open(self: &Arc<Self>, opening: Opening) -> Result<Arc<Session>, ConnectError> {
        let Opening { skill, values, target, project, config, data_owner, permit } = opening;
        let server = server_of(&skill);
        let (source, permit) = (source_id(&skill), permit.map(Arc::new));
        let mut is_legacy = server.prefers_legacy || self.legacy_sources.lock().unwrap().contains(&source);
        let mut is_last_try = false;
        let session = loop {
            let events = Arc::<LinkEvents>::default();
            let link = match &server.transport {
                McpTransport::Http { url, headers } => {
                    let target = target.clone().map_or_else(|| self.fixed_target(&skill, url, headers, &values), Ok)?;
                    let (client, config) = (self.client.clone(), self.launcher.config.clone());
                    Link::Http(Arc::new(HttpLink::new(client, target, config, events.clone(), self.goodbyes.token())))
                }
                McpTransport::Stdio { command, env } => {
                    let process = LocalProcess {
                        skill: &skill,
                        command,
                        env,
                        values: &values,
                        project: project.as_deref(),
                        config: &config,
                        data_owner: data_owner.as_deref(),
                    };
                    self.launch(process, &events, permit.clone()).await?
                }
            };
            let mut session = Session::new(link, events, self.memory.clone());
            let Err(error) = session.handshake(is_legacy, self.launcher.config.workers.start_timeout).await else {
                break session;
            };
            // Some legacy servers exit on any first message but `initialize`, and a server may have been upgraded.
            let may_be_other_era = match &error {
                AskError::Request(RequestError::Lost(_)) => server.is_local() && !is_legacy,
                AskError::Rpc(_) | AskError::Request(RequestError::Status(..)) => is_legacy,
                AskError::Request(_) => false,
            };
            if std::mem::replace(&mut is_last_try, true) || !may_be_other_era {
                return Err(self.explain(&skill, project.as_deref(), &error, session.take_start_logs()));
            }
            is_legacy = !is_legacy;
        };
        self.remember_era(&source, session.is_modern);
        let session = Arc::new(session);
        // Listening and listing would go on between calls, when the session must not have the user's credential.
        if target.is_some_and(|target| target.has_user_credential) {
            return Ok(session);
        }
        session.listen(project.is_none());
        // A server may fix its tools when it starts or when a session opens, and nothing else would ask it then.
        if project.is_some() && (server.is_local() || session.is_kept_by_server()) {
            session.events.tools_changed.notify_one();
        }
        let is_personal = project.is_some() && server.session != SessionScope::Shared;
        self.announce_changes(
            &session,
            Announcement { source, values, is_personal, events: session.events.clone(), tools: None },
        );
        Ok(session)
    }

    /// Says why a server gave no session or no list, with the last that it printed.
    pub fn explain(&self, skill: &Skill, project: Option<&str>, error: &AskError, logs: String) -> ConnectError {
        let last_lines: Vec<_> = logs.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let cause = last_lines.iter().rev().find(|line| line.contains("Error")).or(last_lines.last());
        let printed = cause.map(|line| format!(": {}", clip(line, 400))).unwrap_or_default();
        let message = format!("the MCP server {}{printed}", error.describe());
        let diagnostic = match error {
            _ if skill.run.is_local_server() => {
                let hint = self.launcher.sandbox.explain_denial(skill, project, &logs);
                Diagnostic::error("cannot-start", message)
                    .hint(hint.unwrap_or("the gateway's log has all that it printed".into()))
            }
            AskError::Request(RequestError::Status(response, _)) => {
                let hint = match response.status().as_u16() {
                    401 | 403 => "give it a token in `headers`, which may be a secret from `oauth`",
                    _ => "`url` must be a Streamable HTTP endpoint, which usually ends in /mcp and not in /sse",
                };
                Diagnostic::error("source-unreachable", message).hint(hint).transient()
            }
            _ => Diagnostic::error("source-unreachable", message).transient(),
        };
        let status = match error {
            AskError::Request(RequestError::Status(response, _)) => Some(response.status().as_u16()),
            _ => None,
        };
        ConnectError { diagnostic, logs, refusal_status: status.filter(|status| matches!(status, 401 | 403)) }
    }

    pub async fn wait_for_goodbyes(&self) {
        self.goodbyes.close();
        _ = timeout(GOODBYE_TIMEOUT, self.goodbyes.wait()).await;
    }

    fn remember_era(&self, source: &str, is_modern: bool) {
        let mut legacy = self.legacy_sources.lock().unwrap();
        if legacy.len() >= MAX_REMEMBERED_ERAS {
            legacy.clear();
        }
        _ = if is_modern { legacy.remove(source) } else { legacy.insert(source.into()) };
    }

    /// The address and the headers of a call's requests, unless they are the same for all the calls of a session.
    pub fn target_of_call(&self, skill: &Skill, context: &Context) -> Result<Option<Arc<Target>>, BuildError> {
        let McpTransport::Http { url, headers } = &server_of(skill).transport else { return Ok(None) };
        let reads_context = endpoint::reads_context(headers);
        if !reads_context && context.per_call_secrets().next().is_none() {
            return Ok(None);
        }
        let (url, headers) = compile(skill, url, headers).map_err(|error| BuildError::Setup(error.message))?;
        refuse_per_call_secrets(&url.secrets_in_origin().chain(headers.secrets_in_host()).collect(), context)?;
        let request = self.render(&url, &headers, &OperatorValues::of_call(context, reads_context))?;
        Ok(Some(Target::new(request, !context.user_secrets.is_empty())))
    }

    fn fixed_target(
        &self,
        skill: &Skill,
        url: &str,
        headers: &Map<String, Value>,
        values: &OperatorValues,
    ) -> Result<Arc<Target>, Diagnostic> {
        let (url, headers) = compile(skill, url, headers)?;
        Ok(Target::new(self.render(&url, &headers, values).map_err(invalid)?, false))
    }

    fn render(
        &self,
        url: &UrlTemplate,
        headers: &HeaderTemplates,
        values: &OperatorValues,
    ) -> Result<Request, BuildError> {
        let scope = values.scope(&self.launcher.config.limits);
        endpoint::request(&self.client, Method::POST, url.render(&scope)?, headers, &scope)
    }

    async fn launch(
        &self,
        process: LocalProcess<'_>,
        events: &Arc<LinkEvents>,
        permit: Option<Arc<OwnedSemaphorePermit>>,
    ) -> Result<Link, Diagnostic> {
        let (LocalProcess { skill, values, .. }, limits) = (process, &self.launcher.config.limits);
        let mut launch = self.launcher.launch(skill, process.project, process.config.clone()).await?;
        process.data_owner.map(|owner| launch.use_data_dir_of(owner)).transpose()?;
        let scope = values.scope_with(json!({"data_dir": launch.data_dir}).into(), limits);
        let tree = JsonTemplate::compile(&json!([process.command, process.env]))
            .map_err(|error| endpoint::invalid_key("mcp", error))?;
        let rendered = endpoint::render(&tree, &scope).map_err(invalid)?.unwrap_or_default();
        let [words, env] = [0, 1].map(|position| rendered.view().items().nth(position).expect("both are rendered"));
        let words: Vec<_> = words.items().map(text_of).collect();
        if words.is_empty() {
            return Err(endpoint::invalid_key("command", "it comes out empty"));
        }
        let mut command = one_shot::command_for_words(&launch, skill, &words)?;
        command.envs(&values.secrets).envs(env.entries().map(|(name, value)| (name.into_owned(), text_of(value))));
        let log = ServerLog::new(
            collection_name(skill).into(),
            server_of(skill).session == SessionScope::Shared,
            values.secrets.values().cloned().chain(ProxyVariables::read(process.config).passwords()).collect(),
            limits.logs.as_u64(),
        );
        let (link, task) =
            StdioLink::start(launch, command, log, events.clone(), limits, &self.memory).map_err(cannot_start)?;
        self.goodbyes.spawn(async move {
            task.await;
            drop(permit);
        });
        Ok(Link::Stdio(link))
    }

    /// Lists the session's tools whenever its server says that they have changed, since that may hold for this one alone.
    fn announce_changes(self: &Arc<Self>, session: &Arc<Session>, heading: Announcement) {
        let (connector, events, session) = (self.clone(), session.events.clone(), Arc::downgrade(session));
        let closed = events.closed.clone();
        tokio::spawn(async move {
            while closed.run_until_cancelled(events.tools_changed.notified()).await.is_some() {
                let (Some(session), config) = (session.upgrade(), &connector.launcher.config) else { return };
                let tools =
                    closed.run_until_cancelled(session.list_tools(config.workers.start_timeout, &config.limits)).await;
                let announcement = Announcement { tools: tools.and_then(Result::ok), ..heading.clone() };
                _ = connector.announcements.send(announcement.into());
                drop(session);
                sleep(LIST_PAUSE).await;
            }
        });
    }
}

#[derive(Clone, Copy)]
struct LocalProcess<'a> {
    skill: &'a Arc<Skill>,
    command: &'a [String],
    env: &'a Map<String, Value>,
    values: &'a OperatorValues,
    project: Option<&'a str>,
    config: &'a Arc<Config>,
    data_owner: Option<&'a str>,
}

fn compile(
    skill: &Skill,
    url: &str,
    headers: &Map<String, Value>,
) -> Result<(UrlTemplate, HeaderTemplates), Diagnostic> {
    endpoint::require_network(skill)?;
    Ok((endpoint::compile_url("url", url)?, endpoint::compile_headers(headers)?))
}

fn invalid(error: BuildError) -> Diagnostic {
    endpoint::invalid_key("mcp", error.problem())
}
