//! Lists a server's tools for the catalog, and passes on the changes that any session with that server hears of.

use std::sync::Arc;

use tokio::sync::broadcast::Receiver;

use super::{
    connector::{Announcement, Connector, Opening, source_id},
    session::Session,
};
use crate::{
    runtime::operator_values::OperatorValues,
    skill::{Diagnostic, Run, Skill, collection::Definition},
};

pub struct ToolWatch {
    connector: Arc<Connector>,
    stand_in: Arc<Skill>,
    announcements: Receiver<Arc<Announcement>>,
    /// Stays open with a remote server, to hear its notices. A local server is not kept running for that.
    session: Option<Arc<Session>>,
}

impl ToolWatch {
    pub fn new(connector: Arc<Connector>, stand_in: Arc<Skill>) -> Self {
        Self { announcements: connector.announcements.subscribe(), connector, stand_in, session: None }
    }

    /// It takes a new session each time, because a server may fix a session's tools when it opens.
    pub async fn list(&mut self, values: &OperatorValues) -> Result<Vec<Definition>, Diagnostic> {
        let (connector, skill) = (&self.connector, self.stand_in.clone());
        let (config, is_local) = (&connector.launcher.config, self.is_local());
        let opening = Opening { skill, values: values.clone(), project: None, data_owner: None, permit: None };
        let session = connector.open(opening).await.map_err(|error| error.diagnostic)?;
        let listed = session.list_tools(config.workers.start_timeout, &config.limits).await;
        let listed = listed.map_err(|error| connector.explain(&self.stand_in, None, &error, String::new()).diagnostic);
        self.session = (!is_local).then_some(session);
        listed
    }

    /// A session with other credentials may see other tools, so its list only prompts a new one. This is cancel-safe.
    pub async fn announced(&mut self, values: &OperatorValues) -> Option<Vec<Definition>> {
        let source = source_id(&self.stand_in);
        loop {
            match self.announcements.recv().await {
                Ok(heard) if heard.source != source => {}
                Ok(heard) if heard.tools.is_some() && heard.values.are_within(values) => return heard.tools.clone(),
                _ if self.is_local() => {}
                _ => return None,
            }
        }
    }

    fn is_local(&self) -> bool {
        matches!(&self.stand_in.run, Run::Mcp(server) if server.is_local())
    }
}
