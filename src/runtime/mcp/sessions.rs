//! Gives each call the session that it may use, and keeps the sessions few and recent.
//!
//! A server may keep state, so a session belongs to one principal unless the manifest says otherwise. When there is no room
//! for another, an idle one is ended: the oldest of the caller who has the most.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, Semaphore, SetOnce},
    time::{sleep, timeout, timeout_at},
};

use super::{
    connector::{ConnectError, Connector, Opening},
    server_of,
    session::Session,
    target::Target,
};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    hash,
    json::JsonText,
    runtime::{
        backoff::{Backoff, CrashBackoff},
        dirs,
        http::endpoint,
        not_started::{paused, unreachable},
        operator_values::OperatorValues,
        sandbox,
    },
    skill::{McpServer, McpTransport, SessionScope, Skill},
};

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, PartialEq, Eq, Hash)]
struct SessionKey {
    /// The members that have the same grants, in one revision of a collection.
    group: String,
    project: String,
    /// The caller and the end user, unless the project shares the session.
    owner: Option<(String, Option<String>)>,
    conversation: Option<String>,
    /// A digest of the lasting secrets and the settings, so that a rotated secret gets a new session.
    values: String,
    /// A local server's sandbox is fixed at its start, so other grants of paths get a new session too.
    path_grants: u64,
}

/// A session that is being opened, or the outcome of that. It is in use while anything but its slot holds it.
type Opened = Arc<SetOnce<Result<Arc<Session>, Arc<NoSession>>>>;

enum NoSession {
    NoRoom,
    Failed(ConnectError),
}

struct Slot {
    opened: Option<Opened>,
    is_local: bool,
    idle_timeout: Duration,
    last_used: Instant,
    /// Why a local server last failed to start, and when it may be tried again.
    failure: Option<Arc<NoSession>>,
    starts: Backoff,
    crashes: CrashBackoff,
}

impl Slot {
    /// Lets go of a session that has ended or failed, and returns the one that is left.
    fn live(&mut self) -> Option<&Opened> {
        self.opened.take_if(|opened| {
            opened.get().is_some_and(|it| it.as_ref().map_or(true, |it| it.events.closed.is_cancelled()))
        });
        self.opened.as_ref()
    }

    fn is_idle(&self) -> bool {
        self.opened.as_ref().is_some_and(|opened| Arc::strong_count(opened) == 1)
    }
}

pub struct Sessions {
    connector: Arc<Connector>,
    slots: Mutex<HashMap<SessionKey, Slot>>,
    /// Counts processes until they are gone, which can be well after their slots have let go of them.
    processes: Arc<Semaphore>,
    became_idle: Notify,
}

/// A call's use of a session.
pub struct Lease {
    sessions: Arc<Sessions>,
    key: SessionKey,
    opened: Option<Opened>,
    pub session: Arc<Session>,
    /// The call's own address and headers, if it has any.
    pub target: Option<Arc<Target>>,
}

impl Sessions {
    pub fn start(connector: Arc<Connector>) -> Arc<Self> {
        let processes = Arc::new(Semaphore::new(connector.launcher.config.workers.max));
        let sessions = Arc::new(Self { connector, slots: Mutex::default(), processes, became_idle: Notify::new() });
        tokio::spawn(end_idle_sessions(Arc::downgrade(&sessions)));
        sessions
    }

    /// Ends the sessions of other groups than these, once their calls have ended.
    pub fn retain(&self, is_live: impl Fn(&str) -> bool) {
        self.slots.lock().unwrap().retain(|key, _| is_live(&key.group));
    }

    /// Ends an end user's sessions, once their calls have ended.
    pub fn end_those_of(&self, project: &str, user: &str) {
        let is_users = |key: &SessionKey| key.owner.as_ref().is_some_and(|(_, owner)| owner.as_deref() == Some(user));
        self.slots.lock().unwrap().retain(|key, _| key.project != project || !is_users(key));
    }

    pub async fn lease(self: &Arc<Self>, skill: &Arc<Skill>, attempt: &Attempt<'_>) -> Result<Lease, Outcome> {
        let server = server_of(skill);
        let key = key_of(skill, server, attempt);
        let target = self.connector.target_of_call(skill, &attempt.context);
        let target = target.map_err(|error| Outcome::not_started(error.into()))?;
        let gives_up = tokio::time::Instant::now() + self.connector.launcher.config.calls.queue_timeout;
        // A local server's start is the gateway's work, and a remote one's silence is what the skill's timeout is for.
        let patience = if server.is_local() { Duration::MAX } else { attempt.timeout };
        let silent = |_| unreachable("The call was not sent: the MCP server did not open a session in time.");
        let (opened, session) = loop {
            let became_idle = self.became_idle.notified();
            let Some((opened, is_own)) = self.find_or_open(&key, skill, target.as_ref(), attempt)? else {
                timeout_at(gives_up, became_idle).await.map_err(|_| NoSession::NoRoom.outcome(None))?;
                continue;
            };
            let error = match timeout(patience, opened.wait()).await.map_err(silent)?.clone() {
                Ok(session) => break (opened, session),
                Err(error) => error,
            };
            match target.as_ref().and_then(|_| error.refusal()) {
                // The server has refused the token of the call that began the opening, which may not be this one's.
                Some(_) if !is_own && tokio::time::Instant::now() < gives_up => {}
                refusal => return Err(refusal.unwrap_or_else(|| error.outcome(None))),
            }
        };
        let target = target.map(|target| session.add_target(target));
        Ok(Lease { sessions: self.clone(), key, opened: Some(opened), session, target })
    }

    /// Also says whether this call began the opening. It is `None` if there is no room, and no idle session to make
    /// some.
    #[expect(clippy::result_large_err, reason = "the outcome is returned at once")]
    fn find_or_open(
        self: &Arc<Self>,
        key: &SessionKey,
        skill: &Arc<Skill>,
        target: Option<&Arc<Target>>,
        attempt: &Attempt,
    ) -> Result<Option<(Opened, bool)>, Outcome> {
        let server = server_of(skill);
        let (mut slots, now, config) = (self.slots.lock().unwrap(), Instant::now(), &self.connector.launcher.config);
        if let Some(slot) = slots.get_mut(key) {
            if let Some(pause) = slot.crashes.pause_for(&(&skill.name, attempt.arguments), now) {
                return Err(paused("The skill's server keeps crashing, so this call was not started.", pause));
            } else if let Some(opened) = slot.live() {
                return Ok(Some((opened.clone(), false)));
            } else if let Some((failure, pause)) = slot.failure.as_ref().zip(slot.starts.remaining(now)) {
                return Err(failure.outcome(Some(pause)));
            }
        }
        let most = if server.is_local() { config.workers.max } else { config.limits.mcp_sessions };
        if !make_room(&mut slots, &key.group, server.is_local(), most) {
            return Ok(None);
        }
        let opened = Opened::default();
        let slot = slots.entry(key.clone()).or_insert_with(|| Slot {
            opened: None,
            is_local: server.is_local(),
            idle_timeout: server.idle_timeout.unwrap_or(config.workers.idle_timeout),
            last_used: now,
            failure: None,
            starts: Backoff::default(),
            crashes: CrashBackoff::default(),
        });
        (slot.opened, slot.last_used) = (Some(opened.clone()), now);
        let mut values = OperatorValues::of_call(&attempt.context, tells_who_is_asking(server));
        if server.is_local() {
            // A process outlives the call that starts it.
            values.secrets.clone_from(attempt.context.lasting_secrets);
        }
        let (target, project) = (target.cloned(), Some(key.project.clone()));
        let data_owner = key.owner.as_ref().map(|(caller, user)| dirs::personal_owner(caller, user.as_deref()));
        let config = attempt.host.config().clone();
        let opening = Opening { skill: skill.clone(), values, target, project, config, data_owner, permit: None };
        // It has a task of its own, so that a caller who gives up does not undo the start for the others.
        tokio::spawn(self.clone().open(key.clone(), opening, server.is_local(), opened.clone()));
        Ok(Some((opened, true)))
    }

    async fn open(self: Arc<Self>, key: SessionKey, mut opening: Opening, is_local: bool, opened: Opened) {
        let patience = self.connector.launcher.config.calls.queue_timeout;
        if is_local {
            opening.permit = timeout(patience, self.processes.clone().acquire_owned()).await.ok().and_then(Result::ok);
        }
        let result = match is_local && opening.permit.is_none() {
            true => Err(Arc::new(NoSession::NoRoom)),
            false => self.connector.open(opening).await.map_err(|error| Arc::new(NoSession::Failed(error))),
        };
        if let Some(slot) = self.slots.lock().unwrap().get_mut(&key) {
            slot.last_used = Instant::now();
            match &result {
                Ok(_) => (slot.failure, slot.starts) = Default::default(),
                Err(failure) if is_local && matches!(**failure, NoSession::Failed(_)) => {
                    slot.failure = Some(failure.clone());
                    slot.starts.pause(Instant::now());
                }
                Err(_) => {}
            }
        }
        _ = opened.set(result);
        drop(opened);
        self.became_idle.notify_waiters();
    }
}

impl NoSession {
    /// The outcome if the server has refused the call's own token. That says nothing of the server's health, so one
    /// user's expired token does not count against the circuit breaker that all users share.
    fn refusal(&self) -> Option<Outcome> {
        let Self::Failed(ConnectError { diagnostic, refusal_status: Some(status), .. }) = self else { return None };
        let message = format!("The call was not sent: {}.", diagnostic.message.trim_end_matches('.'));
        Some(Outcome::not_started(Failure::new(Code::SkillError, message).with("status", *status)))
    }

    fn outcome(&self, pause: Option<Duration>) -> Outcome {
        let Self::Failed(ConnectError { diagnostic, logs, .. }) = self else {
            let message = "Every session that the gateway may have with MCP servers is busy. Try again shortly.";
            return Outcome::not_started(
                Failure::new(Code::Overloaded, message).with_retry_after(Duration::from_secs(1)),
            );
        };
        let reason = format!("The call was not sent: {}.", diagnostic.message.trim_end_matches('.'));
        pause.map_or_else(|| unreachable(&reason), |pause| paused(&reason, pause)).with_logs(logs.clone())
    }
}

impl Lease {
    pub fn answered(&self) {
        self.with_slot(|slot| slot.crashes = CrashBackoff::default());
    }

    /// Counts a crash of a local server once, however many calls it had.
    pub fn lost(&self, skill: &Skill, arguments: &JsonText) {
        if self.session.is_first_to_report_crash() {
            self.with_slot(|slot| slot.crashes.record(Some(&(&skill.name, arguments)), Instant::now()));
        }
    }

    fn with_slot(&self, change: impl FnOnce(&mut Slot)) {
        self.sessions.slots.lock().unwrap().get_mut(&self.key).map(change);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.with_slot(|slot| slot.last_used = Instant::now());
        self.opened = None;
        self.sessions.became_idle.notify_waiters();
    }
}

fn key_of(skill: &Skill, server: &McpServer, Attempt { context, host, .. }: &Attempt) -> SessionKey {
    let (principal, scope) = (host.principal(), server.session);
    // A server that learns who is asking may tie the session to the first who does, so it is never shared.
    let is_personal = scope != SessionScope::Shared || !context.user_secrets.is_empty() || tells_who_is_asking(server);
    // Where a request names no end user, only the credential tells one from another.
    let credentials = Vec::from_iter(context.user_secrets.values().filter(|_| principal.on_behalf_of.is_none()));
    SessionKey {
        group: skill.workers_id().into(),
        project: principal.project.into(),
        owner: is_personal.then(|| (principal.caller.into(), principal.on_behalf_of.map(String::from))),
        conversation: context.conversation_id.filter(|_| scope == SessionScope::Conversation).map(String::from),
        values: hash::of_parts([JsonText::of(&(context.lasting_secrets, context.settings, credentials)).json()]),
        path_grants: sandbox::grants_digest(host.config(), skill, principal.project),
    }
}

fn tells_who_is_asking(server: &McpServer) -> bool {
    matches!(&server.transport, McpTransport::Http { headers, .. } if endpoint::reads_context(headers))
}

/// Ends an idle session if there are `most` of this kind. One group may have three quarters of them, so that a slow server
/// leaves room for the others. Returns whether there is room now.
fn make_room(slots: &mut HashMap<SessionKey, Slot>, group: &str, is_local: bool, most: usize) -> bool {
    slots.values_mut().for_each(|slot| _ = slot.live());
    let all: Vec<_> = slots.iter().filter(|(_, slot)| slot.is_local == is_local && slot.opened.is_some()).collect();
    let own: Vec<_> = all.iter().copied().filter(|(key, _)| key.group == group).collect();
    let rivals = match (own.len() >= most - most / 4, all.len() >= most) {
        (true, _) => own,
        (false, true) => all,
        (false, false) => return true,
    };
    let caller = |key: &'_ SessionKey| (key.project.clone(), key.owner.as_ref().map(|(caller, _)| caller.clone()));
    let mut counts = HashMap::<_, usize>::new();
    rivals.iter().for_each(|(key, _)| *counts.entry(caller(key)).or_default() += 1);
    let idle = rivals.into_iter().filter(|(_, slot)| slot.is_idle());
    let ended =
        idle.min_by_key(|(key, slot)| (usize::MAX - counts[&caller(key)], slot.last_used)).map(|(key, _)| key.clone());
    ended.and_then(|key| slots.remove(&key)).is_some()
}

async fn end_idle_sessions(sessions: Weak<Sessions>) {
    while let Some(sessions) = sessions.upgrade() {
        let now = Instant::now();
        sessions.slots.lock().unwrap().retain(|_, slot| match slot.live().is_some() {
            true => !slot.is_idle() || now - slot.last_used < slot.idle_timeout,
            // A slot with no session is kept only while it remembers a failure, or a call has yet to report one.
            false => {
                slot.starts.has_recent_failure(now)
                    || slot.crashes.has_recent_crash(now)
                    || now - slot.last_used < SWEEP_INTERVAL * 8
            }
        });
        drop(sessions);
        sleep(SWEEP_INTERVAL).await;
    }
}
