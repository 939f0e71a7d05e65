//! The link to a remote server, over Streamable HTTP. Each request is one POST, which is never sent again.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use reqwest::{
    Client, Method, Response, StatusCode,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    events::{Events, TooLarge},
    message::{self, Answer, Ended, Incoming, LinkEvents, Outgoing, RequestError, Wait},
    target::{Target, Targets},
};
use crate::{
    client,
    config::Config,
    executor::ProgressFeed,
    json::JsonText,
    memory::{Deadline, Memory},
    runtime::{
        capture::Excerpt,
        http::{
            body_reader::{BodyReader, Interruption, ReadError},
            redirect,
            request::Request,
        },
    },
};

pub const SESSION_HEADER: &str = "mcp-session-id";
pub const VERSION_HEADER: &str = "mcp-protocol-version";
/// How long a message that needs no answer may take, and a stream to end after its answer.
const BRIEF: Duration = Duration::from_secs(2);
/// The pause before a stream is resumed, unless its server asks for another.
const RESUME_PAUSE: Duration = Duration::from_millis(250);
const MAX_ERROR_BODY_BYTES: u64 = 16 * 1024;
/// A stream of notices is opened again after this long, in case it has died without a sign.
const LISTEN_TIME: Duration = Duration::from_hours(1);

pub struct HttpLink {
    client: Client,
    config: Arc<Config>,
    events: Arc<LinkEvents>,
    targets: Mutex<Targets>,
    /// The headers that the handshake adds to every later request.
    session_headers: Mutex<HeaderMap>,
    /// A gateway that stops waits for the link to be dropped, so that the message which ends its session can leave.
    _in_use: TaskTrackerToken,
}

/// Cancels a request that was not answered. In the modern protocol, closing its stream has done that already.
struct CancelOnDrop<'a>(&'a Arc<HttpLink>, u64);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if self.0.has_session() {
            self.0.send_in_background(Method::POST, Some(message::cancellation(self.1)));
        }
    }
}

impl HttpLink {
    pub fn new(
        client: Client,
        target: Arc<Target>,
        config: Arc<Config>,
        events: Arc<LinkEvents>,
        in_use: TaskTrackerToken,
    ) -> Self {
        let mut targets = Targets::default();
        targets.add(target);
        Self { client, config, events, targets: targets.into(), session_headers: Mutex::default(), _in_use: in_use }
    }

    pub fn add_target(&self, target: Arc<Target>) -> Arc<Target> {
        self.targets.lock().unwrap().add(target)
    }

    fn latest_target(&self) -> Option<Arc<Target>> {
        self.targets.lock().unwrap().latest()
    }

    pub fn set_header(&self, name: &'static str, value: HeaderValue) {
        self.session_headers.lock().unwrap().insert(name, value);
    }

    pub fn has_session(&self) -> bool {
        self.session_headers.lock().unwrap().contains_key(SESSION_HEADER)
    }

    /// `opens_session` is for `initialize`, whose response names the session.
    pub async fn request(self: &Arc<Self>, outgoing: Outgoing, opens_session: bool, wait: Wait<'_>) -> Ended {
        let (mut logs, unanswered) =
            (Excerpt::of_logs(self.config.limits.logs.as_u64()), CancelOnDrop(self, outgoing.id));
        let exchange = async {
            let sent = self.send(wait.target, Method::POST, outgoing.headers, Some(outgoing.message));
            let response = timeout_at(wait.deadline.at, sent).await.unwrap_or(Err(RequestError::TimedOut))?;
            if let Some(id) =
                response.headers().get(SESSION_HEADER).filter(|_| opens_session && response.status().is_success())
            {
                self.set_header(SESSION_HEADER, id.clone());
            }
            self.read_answer(response, outgoing.id, wait, &mut logs).await
        };
        let answer = exchange.await;
        if !matches!(answer, Err(RequestError::TimedOut)) {
            std::mem::forget(unanswered);
        }
        Ended { answer, logs: logs.take_text(), late_answer: None }
    }

    pub async fn notify(&self, message: JsonText) {
        _ = timeout(BRIEF, self.send(None, Method::POST, HeaderMap::new(), Some(message))).await;
    }

    pub fn send_in_background(self: &Arc<Self>, method: Method, message: Option<JsonText>) {
        // The target is taken now, because the call that has lent it may end before the task runs.
        let (link, Some(target)) = (self.clone(), self.latest_target()) else { return };
        let send = async move { link.send(Some(&target), method, HeaderMap::new(), message).await };
        tokio::spawn(async move { _ = timeout(BRIEF, send).await });
    }

    /// Reads what the server sends by itself, until the stream ends. `subscription` is the modern protocol's request for
    /// that. Returns false if the server has no such stream.
    pub async fn listen(self: &Arc<Self>, subscription: Option<Outgoing>, memory: &Memory) -> bool {
        let (method, headers, message) = match subscription {
            Some(Outgoing { headers, message, .. }) => (Method::POST, headers, Some(message)),
            None => (Method::GET, HeaderMap::new(), None),
        };
        let deadline = Deadline::after(LISTEN_TIME, memory);
        match timeout_at(deadline.at, self.send(None, method, headers, message)).await {
            Ok(Ok(response)) if is_event_stream(&response) => {
                let (mut reader, mut events) = (BodyReader::new(response, deadline, memory), self.new_events());
                _ = self.read_events(&mut reader, &mut events, None, None, &mut Excerpt::of_logs(0)).await;
                true
            }
            Ok(Ok(response)) => matches!(response.status().as_u16(), 502..=504),
            _ => true,
        }
    }

    /// Follows only the redirects that say that the request was not handled, and only within its origin. A request
    /// with no target of its own takes the session's latest.
    async fn send(
        &self,
        target: Option<&Target>,
        method: Method,
        headers: HeaderMap,
        message: Option<JsonText>,
    ) -> Result<Response, RequestError> {
        let latest = target.is_none().then(|| self.latest_target()).flatten();
        let target = target.or(latest.as_deref()).ok_or(RequestError::Closed)?;
        let (url, mut all_headers) = (target.url.lock().unwrap().clone(), target.headers.clone());
        all_headers.extend(self.session_headers.lock().unwrap().clone());
        all_headers.extend(headers);
        all_headers.extend(message.as_ref().map(|_| (CONTENT_TYPE, HeaderValue::from_static("application/json"))));
        let (mut request, mut redirects) = (Request { method, url, headers: all_headers, body: None }, 0);
        loop {
            let mut outgoing = reqwest::Request::new(request.method.clone(), request.url.clone());
            (*outgoing.headers_mut(), *outgoing.body_mut()) =
                (request.headers.clone(), message.clone().map(|it| it.into_bytes().into()));
            let response = self.client.execute(outgoing).await.map_err(|error| match error.is_connect() {
                true => RequestError::Unreachable(client::root_cause(error)),
                false => broke(error),
            })?;
            if !redirect::is_redirect(response.status()) {
                return Ok(response);
            } else if let Err(refusal) = redirect::follow(&mut request, &response, redirects, true) {
                return Err(RequestError::Status(
                    response.into(),
                    format!("the redirect was not followed, because {refusal}"),
                ));
            }
            (*target.url.lock().unwrap(), redirects) = (request.url.clone(), redirects + 1);
        }
    }

    async fn read_answer(
        self: &Arc<Self>,
        response: Response,
        id: u64,
        wait: Wait<'_>,
        logs: &mut Excerpt,
    ) -> Result<Answer, RequestError> {
        let (status, is_stream, limits) = (response.status(), is_event_stream(&response), &self.config.limits);
        let (mut reader, mut body) = (BodyReader::new(response, wait.deadline, wait.memory), Vec::new());
        if is_stream {
            return self.read_stream(reader, id, wait, logs).await;
        } else if !status.is_success() {
            _ = reader.read_within(MAX_ERROR_BODY_BYTES, &mut body).await;
            let page = String::from_utf8_lossy(&body).trim().to_owned();
            // The protocol has 404 for a session that is gone, and many servers answer 400.
            let is_gone = status == StatusCode::NOT_FOUND
                || status == StatusCode::BAD_REQUEST && page.to_lowercase().contains("session");
            if is_gone && self.has_session() {
                self.events.closed.cancel();
                return Err(RequestError::Expired);
            }
            return Err(RequestError::Status(reader.response.into(), page));
        } else if !reader.read_within(limits.result.as_u64(), &mut body).await.map_err(read_error)? {
            return Err(RequestError::Unusable(message::too_large(limits)));
        }
        match Incoming::read(&body, limits) {
            Ok(Incoming::Response { result, .. }) => Ok(Answer { result, memory: reader.take_memory(body.len()) }),
            Err(problem) if message::id_at_either_end(&body) == Some(id) => Err(RequestError::Unusable(problem)),
            _ => Err(RequestError::Lost(format!("answered {status} with something that is not an MCP response"))),
        }
    }

    /// A server that numbers its events may end a stream early. Asking for the rest sends no request again.
    async fn read_stream(
        self: &Arc<Self>,
        mut reader: BodyReader,
        id: u64,
        wait: Wait<'_>,
        logs: &mut Excerpt,
    ) -> Result<Answer, RequestError> {
        let mut events = self.new_events();
        loop {
            let lost = match self.read_events(&mut reader, &mut events, Some(id), wait.progress, logs).await {
                Err(lost @ RequestError::Lost(_)) => lost,
                Ok(answer) => {
                    // A connection is used again only once its stream has been read to the end.
                    tokio::spawn(timeout(BRIEF, async move { while let Ok(Some(_)) = reader.next().await {} }));
                    return Ok(answer);
                }
                other => return other,
            };
            let Some(last_id) = events.last_id.as_ref().and_then(|id| HeaderValue::try_from(id).ok()) else {
                return Err(lost);
            };
            let resume = async {
                sleep(events.retry.unwrap_or(RESUME_PAUSE).max(RESUME_PAUSE / 5)).await;
                let headers = HeaderMap::from_iter([("last-event-id".parse().unwrap(), last_id)]);
                self.send(wait.target, Method::GET, headers, None).await
            };
            let response = tokio::select! {
                response = resume => response.ok().filter(is_event_stream).ok_or(lost)?,
                () = sleep_until(wait.deadline.at) => return Err(RequestError::TimedOut),
            };
            reader = BodyReader::new(response, wait.deadline, wait.memory);
            events.restart();
        }
    }

    /// Handles a stream's messages until the answer to the request `id` comes.
    async fn read_events(
        self: &Arc<Self>,
        reader: &mut BodyReader,
        events: &mut Events,
        id: Option<u64>,
        progress: Option<&ProgressFeed>,
        logs: &mut Excerpt,
    ) -> Result<Answer, RequestError> {
        // A server with no sessions may have no way to hand a refusal to the call that waits for it.
        let (limits, mut refused) = (&self.config.limits, None::<(Instant, String)>);
        loop {
            reader.make_room_for(events.unfinished_bytes()).await.map_err(read_error)?;
            let chunk = match &refused {
                Some((gives_up, note)) => {
                    timeout_at(*gives_up, reader.next()).await.map_err(|_| RequestError::Stuck(note.clone()))?
                }
                None => reader.next().await,
            };
            let chunk = chunk.map_err(read_error)?;
            events.push(&chunk.ok_or_else(|| RequestError::Lost("ended its stream".into()))?);
            for event in &mut *events {
                let data = event.map_err(|TooLarge| RequestError::Unusable(message::too_large(limits)))?;
                let memory = reader.take_memory(data.len());
                match Incoming::read(&data, limits) {
                    Ok(Incoming::Response { id: answered, result }) if id.is_some() && answered.or(id) == id => {
                        return Ok(Answer { result, memory });
                    }
                    Ok(Incoming::Request { reply, note }) => {
                        logs.push(note.as_deref().unwrap_or_default().as_bytes());
                        refused = note
                            .filter(|_| id.is_some() && !self.has_session())
                            .map(|note| (Instant::now() + BRIEF, note));
                        self.notify(reply).await;
                    }
                    Ok(Incoming::ToolsChanged) => self.events.tools_changed.notify_one(),
                    Ok(Incoming::Progress { id: reported, report }) if reported == id => {
                        progress.inspect(|progress| progress.report(report.view()));
                    }
                    Ok(Incoming::Log(line)) => logs.push(line.as_bytes()),
                    Err(problem) if id.is_some() && message::id_at_either_end(&data) == id => {
                        return Err(RequestError::Unusable(problem));
                    }
                    _ => {}
                }
            }
        }
    }

    fn new_events(&self) -> Events {
        Events::new(self.config.limits.result.as_u64() as usize)
    }
}

fn is_event_stream(response: &Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    response.status().is_success() && media_type.is_some_and(|it| crate::file_info::essence(it) == "text/event-stream")
}

fn broke(error: reqwest::Error) -> RequestError {
    RequestError::Lost(format!("broke the connection ({})", client::root_cause(error)))
}

fn read_error(error: ReadError) -> RequestError {
    match error {
        ReadError::Interrupted(Interruption::Transport(error)) => broke(error),
        ReadError::Interrupted(Interruption::TimedOut) => RequestError::TimedOut,
        ReadError::Undecodable(error) => RequestError::Lost(format!("sent a reply that cannot be read ({error})")),
    }
}
