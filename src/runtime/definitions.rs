//! Gets the definitions of an MCP server's tools or an OpenAPI document's operations, and learns when they change.

use std::{collections::BTreeMap, future::pending, sync::Arc, time::Duration};

use super::{
    described_secrets::{explain_failure, remove_secrets},
    launch::Launcher,
    mcp::{Connector, SessionTools, ToolWatch},
    openapi,
    operator_values::OperatorValues,
};
use crate::{
    openapi::Documents,
    settings::Settings,
    skill::{Diagnostic, Run, Skill, collection::Definition},
    task::blocking,
    trust::{Mask, ProxyVariables, SkillSecrets},
};

pub struct DefinitionSource {
    stand_in: Arc<Skill>,
    launcher: Arc<Launcher>,
    client: reqwest::Client,
    /// Only an MCP server has one. It keeps every announcement until it has been read.
    tools: Option<ToolWatch>,
    /// The OAuth tokens with which the source was last asked, by their secrets' names.
    tokens: BTreeMap<String, String>,
    /// Stand in for what the configuration grants. `skillgate import` has them from its input.
    pub values: Option<OperatorValues>,
}

impl DefinitionSource {
    pub(super) fn new(stand_in: Arc<Skill>, connector: &Arc<Connector>) -> Self {
        let (launcher, client) = (connector.launcher.clone(), connector.client.clone());
        Self {
            tools: matches!(stand_in.run, Run::Mcp(_)).then(|| ToolWatch::new(connector.clone(), stand_in.clone())),
            stand_in,
            launcher,
            client,
            tokens: BTreeMap::new(),
            values: None,
        }
    }

    /// Asks the source now. Its definitions always come in the same order.
    pub async fn list(&mut self) -> Result<Vec<Definition>, Vec<Diagnostic>> {
        let secrets = self.settings().grants.secrets_for_listing(&self.stand_in);
        let mut listed = self.ask(&secrets).await;
        if listed.as_ref().is_err_and(|error| was_answered(error, 401))
            && secrets.drop_tokens(&self.tokens, Duration::ZERO)
        {
            listed = self.ask(&secrets).await;
        }
        let values = self.values();
        let mask = self.mask(&values);
        match listed {
            Ok(definitions) => Ok(blocking(move || tidy(definitions, &mask)).await),
            Err(error) => {
                let refusals = self.launcher.sandbox.check(&self.stand_in);
                let error = self.with_hint_on_listing_grant(error);
                Err([explain_failure(error, &self.stand_in, &self.settings().grants, &mask), refusals].concat())
            }
        }
    }

    async fn ask(&mut self, secrets: &SkillSecrets) -> Result<Vec<Definition>, Diagnostic> {
        let mut tokens = BTreeMap::new();
        for (name, source) in &secrets.oauth {
            let token = source.token(name).await;
            tokens.insert(name.clone(), token.map_err(|it| Diagnostic::error("no-token", it.message).transient())?);
        }
        self.tokens = tokens;
        let values = self.values();
        match &self.stand_in.run {
            Run::OpenApi(service) => openapi::definitions(self.documents().await?, service.clone()).await,
            _ => self.tools.as_mut().expect("the source is an MCP server").list(&values).await,
        }
    }

    /// Says how a source that takes only end users' credentials can be listed, if that may be why it was not.
    fn with_hint_on_listing_grant(&self, error: Diagnostic) -> Diagnostic {
        let may_be_cause = |name: &&String| {
            was_answered(&error, 401) || was_answered(&error, 403) || error.message.contains(&format!("secrets.{name}"))
        };
        let Some(name) = self.settings().grants.secret_only_users_have(&self.stand_in).filter(may_be_cause) else {
            return error;
        };
        error.hint(format!(
            "no end user is asking when the gateway lists it; after the grant of `{name}` from `header`, add one from \
             `env`, `file` or `oauth`, which is used only for listing"
        ))
    }

    /// The OpenAPI document, with those that it refers to.
    pub async fn documents(&self) -> Result<Documents, Diagnostic> {
        openapi::read_documents(&self.stand_in, &self.values(), &self.client, &self.launcher.config).await
    }

    /// Waits until an MCP server says that its tools have changed. It gives them if a session has listed them already,
    /// and otherwise the caller has to `list`. This is cancel-safe.
    pub async fn announced(&mut self) -> Option<SessionTools> {
        let values = self.values();
        let Some(watch) = &mut self.tools else { return pending().await };
        let mut heard = watch.announced(&values).await?;
        heard.tools = tidy(heard.tools, &self.mask(&values));
        Some(heard)
    }

    fn settings(&self) -> Arc<Settings> {
        self.launcher.settings.current()
    }

    fn values(&self) -> OperatorValues {
        self.values
            .clone()
            .unwrap_or_else(|| OperatorValues::for_listing(&self.settings().grants, &self.stand_in, &self.tokens))
    }

    fn mask(&self, values: &OperatorValues) -> Mask {
        self.settings().grants.mask(&values.secrets, ProxyVariables::are_used_by(&self.stand_in))
    }
}

/// Whether a source could not be listed because its server answered with this status. Both kinds of source word it so.
fn was_answered(error: &Diagnostic, status: u16) -> bool {
    error.message.contains(&format!("server answered {status}"))
}

/// Takes out the secrets, and all but the first of several definitions with one name.
fn tidy(mut definitions: Vec<Definition>, mask: &Mask) -> Vec<Definition> {
    // A member's name has `_` for each colon.
    definitions.sort_by_cached_key(|it| (it.name.replace(':', "_"), it.name.contains(':')));
    definitions.dedup_by_key(|it| it.name.replace(':', "_"));
    for definition in definitions.iter_mut().filter(|it| mask.finds_in(it.json.json())) {
        let mut json = definition.json.view().to_value();
        remove_secrets(&mut json, mask);
        definition.json = json.into();
    }
    definitions
}
