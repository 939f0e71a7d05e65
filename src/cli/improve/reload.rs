//! Loads a temporary copy of the edited skills, to check that their files say what was evaluated.

use std::{
    fs,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;

use super::{
    files::{Checkout, EditedFiles, directory_of},
    proposal::{Change, Proposal, edited_skills},
};
use crate::{
    catalog::{Catalog, Loader},
    client,
    config::Config,
    quality::cases,
    route::routes_alike,
    runtime::Runtime,
    settings::LiveSettings,
    skill::Skill,
};

/// Returns the position of each proposal whose source does not load as it should, with the cause.
pub async fn failures(
    checkout: &Checkout,
    proposals: &[Proposal],
    files: &EditedFiles,
) -> Result<Vec<(usize, String)>> {
    if proposals.is_empty() {
        return Ok(Vec::new());
    }
    let scratch = tempfile::tempdir()?;
    let loaded = load_copy(checkout, proposals, files, &scratch.path().canonicalize()?).await?;
    let edited = edited_skills(proposals);
    let problem_with = |proposal: &Proposal| {
        // An edit of a collection must also leave its other members as they were.
        let source = checkout.source_of(&proposal.skill);
        for original in checkout.catalog.serving().filter(|skill| checkout.source_of(skill) == source) {
            let expected = edited.iter().find(|skill| skill.name == original.name).unwrap_or(original);
            let entry = loaded.find(&original.name);
            let Some(skill) = entry.and_then(|entry| entry.newest.as_ref()) else {
                let cause = entry.and_then(|it| it.diagnostics.first()).map(|it| format!(": {}", it.message));
                return Some(format!("`{}` would not load{}", original.name, cause.unwrap_or_default()));
            };
            let is_own = original.name == proposal.skill.name;
            if !routes_alike(skill, expected)
                || is_own && !proposal.changes.iter().all(|it| has(skill, it, &checkout.config))
            {
                return Some(format!("`{}` would not load with just these changes", original.name));
            }
        }
        None
    };
    Ok(proposals.iter().enumerate().filter_map(|(position, it)| Some((position, problem_with(it)?))).collect())
}

/// Whether a skill has a change that routing does not read.
fn has(skill: &Skill, change: &Change, config: &Config) -> bool {
    match change {
        Change::ParameterExample { parameter, example } => {
            skill.parameters.visible()["properties"][parameter]["examples"]
                .as_array()
                .is_some_and(|it| it.contains(example))
        }
        Change::Case(case) => cases::read_for_skill(skill, &config.limits)
            .is_ok_and(|all| all.iter().any(|it| it.question() == case["question"].as_str())),
        _ => true,
    }
}

async fn load_copy(
    checkout: &Checkout,
    proposals: &[Proposal],
    files: &EditedFiles,
    scratch: &Path,
) -> Result<Arc<Catalog>> {
    let copy_of = |path: &Path| scratch.join(below_root(path));
    let create = |path: &Path| path.parent().map_or(Ok(()), fs::create_dir_all);
    for (path, file) in files.values().flatten() {
        create(&copy_of(path)).and_then(|()| fs::write(copy_of(path), &file.after))?;
    }
    for Proposal { skill, .. } in proposals {
        let (source, snapshot) = (checkout.source_of(skill), &skill.snapshot);
        for name in snapshot.files.iter().chain(snapshot.libraries.iter().flat_map(|it| &it.files)) {
            let copy = copy_of(&directory_of(&source).join(name));
            if !copy.exists() {
                create(&copy).and_then(|()| fs::copy(snapshot.dir.join(name), &copy))?;
            }
        }
    }
    let skills = checkout.roots.iter().map(|root| copy_of(root)).filter(|root| root.exists()).collect();
    // The state directory stays the evaluation's, where a collection's dependencies are installed already.
    let mut config = Config::clone(&checkout.config);
    (config.skills, config.git) = (skills, Vec::new());
    // Only a collection needs its code run, to list its members. An empty focus would mean all skills.
    let collections = proposals.iter().filter(|it| it.skill.function.is_some());
    let focus =
        collections.map(|it| copy_of(&checkout.source_of(&it.skill))).chain([config.state_dir.clone()]).collect();
    let client = client::builder().build()?;
    let settings = LiveSettings::new(config.into(), client.clone())?;
    let runtime = Runtime::start(settings.clone(), client)?;
    let catalog = Loader::inspect(settings, runtime.clone(), focus).await;
    runtime.stop().await;
    catalog
}

/// An absolute path as a relative one with no `..`, so that it cannot lead out of the directory that it is joined to.
fn below_root(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut below, component| {
        match component {
            Component::Normal(name) => below.push(name),
            Component::ParentDir => _ = below.pop(),
            _ => {}
        }
        below
    })
}
