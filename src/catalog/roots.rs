//! The state of each root. It tells a source that was deleted from one that the mount merely fails to show.

use std::{io, path::Path};

use super::{
    git::Checkout,
    location::{Location, Root},
    recorded::RecordedRevisions,
    scan::RootState,
    view::Problem,
};
use crate::config::Config;

const MAX_UNREADABLE: usize = 20;

pub struct Roots {
    roots: Vec<Root>,
    /// What the last scan found at each root.
    states: Vec<RootState>,
    /// The volume that each root was on when it last held anything.
    volumes: Vec<Option<String>>,
}

impl Roots {
    /// The configured directories come first, and then the git checkouts.
    pub fn new(config: &Config, checkouts: &[Checkout]) -> io::Result<Self> {
        let mut roots = Vec::new();
        for path in &config.skills {
            let path = std::path::absolute(path)?.components().collect::<std::path::PathBuf>();
            roots.push(Root { label: path.to_string_lossy().into(), path, is_git: false });
        }
        for (checkout, settings) in checkouts.iter().zip(&config.git) {
            let label = format!("{}/{}", checkout.label(), settings.path.display()).trim_end_matches('/').into();
            roots.push(Root { label, path: checkout.root(), is_git: true });
        }
        Ok(Self { volumes: vec![None; roots.len()], states: Vec::new(), roots })
    }

    pub fn all(&self) -> &[Root] {
        &self.roots
    }

    /// Takes in a scan. A root that has been empty since the start gets its volume from the store's rows.
    pub fn update(&mut self, states: Vec<RootState>, recorded: &RecordedRevisions) {
        for (root, (state, volume)) in states.iter().zip(&mut self.volumes).enumerate() {
            if !state.is_empty && state.volume.is_some() {
                volume.clone_from(&state.volume);
            } else if volume.is_none() {
                let rows = recorded.rows().filter(|(id, _)| id.source.root == root);
                *volume = rows.max_by_key(|(_, row)| row.since_ms).map(|(_, row)| row.volume.clone());
            }
        }
        self.states = states;
    }

    pub fn volume(&self, location: &Location) -> String {
        self.volumes[location.root].clone().unwrap_or_default()
    }

    /// Why the last scan could not have seen a source at this location.
    pub fn obstacle(&self, location: &Location) -> Option<String> {
        let unreadable = &self.states.get(location.root)?.unreadable;
        let around = unreadable.iter().find(|(path, _)| Path::new(&location.path).starts_with(path));
        around.map(|(_, reason)| reason.clone()).or_else(|| self.sign_of_lost_volume(location.root).map(str::to_owned))
    }

    /// What is wrong with the roots themselves, for `GET /skills` and the log.
    pub fn problems(&self, checkouts: &[Checkout]) -> Vec<Problem> {
        let mut checkouts = checkouts.iter();
        let mut problems = Vec::new();
        for (position, (root, state)) in self.roots.iter().zip(&self.states).enumerate() {
            let pull = root.is_git.then(|| checkouts.next()?.error()).flatten();
            let unreadable = state.unreadable.iter().take(MAX_UNREADABLE).map(|(path, reason)| match path.as_str() {
                "" if root.is_git => "there is no checkout yet, or it lacks the configured `path`".into(),
                "" => format!("cannot read the directory: {reason}"),
                path => format!("cannot read `{path}`: {reason}"),
            });
            let lost = self.sign_of_lost_volume(position).filter(|_| state.is_empty);
            let lost = lost.map(|lost| format!("{lost}; if its skills were really deleted, put any file in it"));
            let messages = pull.into_iter().chain(unreadable).chain(lost).chain(state.left_out.iter().cloned());
            problems.extend(messages.map(|message| Problem { root: root.label.clone(), message }));
        }
        problems
    }

    /// Why a readable root with no sources seems to have lost its volume, rather than to have had its skills deleted.
    fn sign_of_lost_volume(&self, root: usize) -> Option<&'static str> {
        let state = &self.states[root];
        let is_replaced = self.volumes[root].as_ref().is_some_and(|volume| Some(volume) != state.volume.as_ref());
        if self.roots[root].is_git {
            None
        } else if state.is_empty && is_replaced {
            Some("an empty directory is in the place of the one that held skills, as when a volume is not mounted")
        } else {
            state
                .has_dangling_link_and_no_sources
                .then_some("the directory has no skills, and a link that leads nowhere")
        }
    }
}
