//! Reaches a draft's source as a gateway would, with the credentials that were imported, and in the sandbox.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use super::draft::Draft;
use crate::{
    client,
    config::{Config, Globs, PathGrant},
    openapi::Documents,
    runtime::{DefinitionSource, OperatorValues, Runtime},
    settings::LiveSettings,
    skill::{
        Diagnostic, Snapshot,
        collection::{CollectionManifest, Definition},
    },
};

/// Stands in for a secret that the input only names. Many servers list their tools without looking at it.
const NO_VALUE: &str = "not-given";

pub struct Trial {
    source: DefinitionSource,
    runtime: Arc<Runtime>,
    _dirs: [TempDir; 2],
}

impl Trial {
    pub fn start(draft: &Draft, config: &Config) -> Result<Self> {
        let (skill, state, mut config) = (tempfile::tempdir()?, tempfile::tempdir()?, config.clone());
        config.prepare_for_one_command(state.path());
        // The server gets the paths that its own command names.
        let grant = |path: &std::path::PathBuf| PathGrant {
            path: path.clone(),
            write: true,
            skills: Globs::all(),
            projects: Globs::all(),
        };
        config.sandbox.paths.extend(draft.paths.iter().map(grant));
        let mut files = draft.write_to(skill.path())?;
        files.sort();
        let snapshot = Arc::new(Snapshot { dir: skill.path().canonicalize()?, files, libraries: None });
        let manifest = CollectionManifest::load(snapshot, "", &draft.name, &config).map_err(first_error)?;
        let client = client::builder().build()?;
        let runtime = Runtime::start(LiveSettings::new(config.into(), client.clone())?, client)?;
        let mut source = runtime.definitions(&manifest.stand_in);
        let secrets =
            draft.secrets.values.iter().map(|(name, value)| (name.clone(), value.clone().unwrap_or(NO_VALUE.into())));
        source.values = Some(OperatorValues { secrets: secrets.collect(), ..OperatorValues::default() });
        Ok(Self { source, runtime, _dirs: [skill, state] })
    }

    pub async fn definitions(mut self) -> Result<Vec<Definition>> {
        let listed = self.source.list().await;
        drop(self.source);
        self.runtime.stop().await;
        listed.map_err(first_error)
    }

    pub async fn documents(self) -> Result<Documents> {
        self.source.documents().await.map_err(|error| first_error(vec![error]))
    }
}

/// No secret is granted here, which is no fault.
fn first_error(diagnostics: Vec<Diagnostic>) -> anyhow::Error {
    let error = diagnostics.into_iter().find(|it| it.is_error() && !it.rule.starts_with("secret-"));
    anyhow!(error.map_or("it cannot be read".into(), |error| error.message))
}
