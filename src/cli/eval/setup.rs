//! What an evaluation needs before it scores anything: a gateway of its own, its skills, their cases, and the router's
//! model.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use tempfile::TempDir;

use crate::{
    catalog::{self, Catalog},
    cli::{print, remote::RemoteGateway, settings::SettingsFlags},
    config::{Limits, SecretString},
    gateway::Gateway,
    quality::cases::{self, Case, Expect},
    route::Status,
    skill::Diagnostic,
    text::nearest,
};

/// A gateway that only one command uses. It has an empty database, and learns nothing from traffic.
pub struct OwnGateway {
    pub gateway: Arc<Gateway>,
    address: SocketAddr,
    admin_key: String,
    _state: TempDir,
}

impl OwnGateway {
    pub async fn start(settings: &SettingsFlags, skills: &[String], is_lexical: bool) -> Result<Self> {
        let (state, key) = (tempfile::tempdir()?, uuid::Uuid::now_v7().to_string() + &fastrand::u128(..).to_string());
        let mut config = settings.load(skills.to_vec(), Some("127.0.0.1:0".into()))?;
        config.prepare_for_one_command(state.path());
        (config.is_evaluation, config.admin_key, config.routing.preload) = (true, Some(SecretString::new(&key)), false);
        // A case that taught the router would make the later ones easier.
        config.routing.learn = false;
        // The router gets a long timeout, because a query that fell back to words would be scored as a mistake of the
        // embedding model.
        config.routing.timeout = config.dependencies.install_timeout;
        if is_lexical {
            config.routing.model = "none".into();
        }
        if !skills.is_empty() {
            config.git.clear();
        }
        let (gateway, address) = crate::server::serve_in_background(Arc::new(config)).await?;
        Ok(Self { gateway, address, admin_key: key, _state: state })
    }

    /// The same gateway over HTTP, as its admin.
    pub fn remote(&self) -> RemoteGateway {
        RemoteGateway::new(self.address.to_string(), self.admin_key.clone())
    }
}

/// Waits until the skills have loaded, and fails if one of their directories cannot be read.
pub async fn loaded_catalog(gateway: &Gateway) -> Result<Arc<Catalog>> {
    let catalog = gateway.loader.loaded().await;
    if let Some(problem) = catalog.problems().first() {
        bail!("{}: {}", problem.root, problem.message);
    }
    Ok(catalog)
}

/// Reads the cases of every skill and of further `files`. With `only`, it keeps those that expect that skill, and the
/// skill's own cases that expect no skill.
pub fn collect_cases(catalog: &Catalog, files: &[PathBuf], only: Option<&str>, limits: &Limits) -> Result<Vec<Case>> {
    let mut all = Vec::new();
    for entry in catalog.entries() {
        let with_full_path = |error: &Diagnostic| Diagnostic {
            file: Some(print::path(&entry.path, error.file.as_deref())),
            ..error.clone()
        };
        if entry.status == catalog::Status::Disabled {
            ensure!(only != Some(&entry.name), "`{}` is disabled", entry.name);
            continue;
        }
        // A skill that does not load is an error. Otherwise its cases would be left out, and the rest could pass.
        let Some(skill) = &entry.serving else {
            let cause = entry.diagnostics.first().map(with_full_path).map(|it| it.to_string()).unwrap_or_default();
            ensure!(only.is_some_and(|only| only != entry.name), "`{}` does not load: {cause}", entry.name);
            continue;
        };
        for case in cases::read_for_skill(skill, limits).map_err(|error| anyhow!("{}", with_full_path(&error)))? {
            let is_own_negative = only == Some(&skill.name) && case.expect == Expect::Nothing;
            all.push((Case { file: print::path(&entry.path, Some(&case.file)), ..case }, is_own_negative));
        }
    }
    // Several members of a collection may have brought the same case.
    let mut seen = std::collections::HashSet::new();
    all.retain(|(case, is_own_negative)| seen.insert(format!("{case:?}")) || *is_own_negative);
    for path in files {
        let cases = cases::read(path, &path.display().to_string(), None, limits).map_err(|error| anyhow!("{error}"))?;
        all.extend(cases.into_iter().map(|case| (case, false)));
    }
    all.retain(|(case, is_own_negative)| only.is_none_or(|only| *is_own_negative || case.expects(only)));
    let mut cases: Vec<_> = all.into_iter().map(|(case, _)| case).collect();
    for case in &mut cases {
        let at = format!("{}:{}", case.file, case.line.unwrap_or(1));
        let expected = if let Expect::Skill(name) = &mut case.expect { Some(name) } else { None };
        if let Some(name) = expected {
            *name = canonical_name(catalog, name).unwrap_or_else(|_| name.clone());
        }
        // A rejected skill must exist, because a case with a mistyped name there would always pass.
        case.reject.iter().try_for_each(|name| canonical_name(catalog, name).map(drop)).context(at)?;
    }
    Ok(cases)
}

/// Returns the name of the skill that `name` refers to, which may be a tool name. The error suggests a similar name.
pub fn canonical_name(catalog: &Catalog, name: &str) -> Result<String> {
    catalog.find(name).map(|entry| entry.name.clone()).with_context(|| {
        let near = nearest(name, catalog.entries().iter().map(|entry| entry.name.as_str()), 1);
        format!(
            "there is no skill `{name}`{}",
            near.first().map(|it| format!("; did you mean `{it}`?")).unwrap_or_default()
        )
    })
}

/// Has the router load its embedding model, if it uses one, and waits until that is ready.
pub async fn await_embedding_model(gateway: &Gateway, progress: &ProgressBar) -> Result<()> {
    let mut states = gateway.router.state();
    gateway.router.prepare_model();
    loop {
        let state = states.borrow_and_update().clone();
        let detail = state.detail.unwrap_or_default();
        match state.status {
            Status::Off | Status::Ready => return Ok(()),
            Status::Failed => bail!("cannot use the embedding model: {detail}. With --lexical, none is needed"),
            Status::Preparing if progress.is_hidden() => eprintln!("{}", print::plain(&detail)),
            Status::Idle | Status::Preparing => progress.set_message(detail),
        }
        states.changed().await?;
    }
}
