//! Lists a server's tools for the catalog, and passes on the changes that any session with that server hears of.

use std::sync::Arc;

use tokio::sync::broadcast::Receiver;

use super::{
    connector::{Announcement, Connector, Opening, source_id},
    message::LinkEvents,
    session::Session,
};
use crate::{
    runtime::operator_values::OperatorValues,
    skill::{Diagnostic, Skill, collection::Definition},
};

pub struct ToolWatch {
    connector: Arc<Connector>,
    stand_in: Arc<Skill>,
    announcements: Receiver<Arc<Announcement>>,
    /// Stays open with a remote server, to hear its notices. A local server is not kept running for that.
    session: Option<(Arc<Session>, OperatorValues)>,
}

/// The tools as one session has listed them.
pub struct SessionTools {
    pub tools: Vec<Definition>,
    pub hold_for: ToolsHoldFor,
    session: Arc<LinkEvents>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolsHoldFor {
    Everyone,
    /// The session is one principal's, whose own calls may have changed its tools.
    OnePrincipal,
    /// The session has other secrets or settings than those with which the catalog lists.
    OtherCredentials,
}

impl SessionTools {
    pub fn is_of_same_session(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.session, &other.session)
    }

    pub fn has_session_ended(&self) -> bool {
        self.session.closed.is_cancelled()
    }
}

impl ToolWatch {
    pub fn new(connector: Arc<Connector>, stand_in: Arc<Skill>) -> Self {
        Self { announcements: connector.announcements.subscribe(), connector, stand_in, session: None }
    }

    pub async fn list(&mut self, values: &OperatorValues) -> Result<Vec<Definition>, Diagnostic> {
        let (connector, skill) = (self.connector.clone(), self.stand_in.clone());
        let list = async |session: &Session| {
            let config = &connector.launcher.config;
            let listed = session.list_tools(config.workers.start_timeout, &config.limits).await;
            listed.map_err(|error| connector.explain(&skill, None, &error, String::new()).diagnostic)
        };
        if let Some((session, _)) = self.session.as_ref().filter(|(_, opened_with)| opened_with == values)
            && let Ok(tools) = list(session).await
        {
            return Ok(tools);
        }
        self.session = None;
        let opening = Opening {
            skill: skill.clone(),
            values: values.clone(),
            target: None,
            project: None,
            config: connector.launcher.settings.config(),
            data_owner: None,
            permit: None,
        };
        let session = connector.open(opening).await.map_err(|error| error.diagnostic)?;
        let listed = list(&session).await;
        self.session = (!self.stand_in.run.is_local_server()).then(|| (session, values.clone()));
        listed
    }

    /// Waits for a session's list. It is `None` if the tools may have changed and no list came. This is cancel-safe.
    pub async fn announced(&mut self, values: &OperatorValues) -> Option<SessionTools> {
        let source = source_id(&self.stand_in);
        loop {
            let heard = self.announcements.recv().await.ok()?;
            // A local session fails to list when it ends, which is no reason to start its server again.
            if heard.source != source || heard.tools.is_none() && self.stand_in.run.is_local_server() {
                continue;
            }
            let hold_for = match heard.is_personal {
                _ if heard.values != *values => ToolsHoldFor::OtherCredentials,
                true => ToolsHoldFor::OnePrincipal,
                false => ToolsHoldFor::Everyone,
            };
            return Some(SessionTools { tools: heard.tools.clone()?, hold_for, session: heard.events.clone() });
        }
    }
}
