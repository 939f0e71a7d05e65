//! The state of each root. It tells a skill that was deleted from one that the mount merely fails to show.

use std::{io, path::Path};

use super::{
    git::Checkout,
    ledger::Ledger,
    scan::{Place, Root, RootState},
    view::Problem,
};
use crate::config::Config;

const MAX_UNREADABLE: usize = 20;

pub struct Roots {
    roots: Vec<Root>,
    /// From the last scan.
    states: Vec<RootState>,
    /// The volume that each root was on when it last held anything.
    volumes: Vec<Option<String>>,
}

impl Roots {
    /// The configured directories, and then the checkouts.
    pub fn new(config: &Config, checkouts: &[Checkout]) -> io::Result<Self> {
        let mut roots = Vec::new();
        for path in &config.skills {
            let path = std::path::absolute(path)?.components().collect::<std::path::PathBuf>();
            roots.push(Root { label: path.to_string_lossy().into(), path, is_git: false });
        }
        for (checkout, source) in checkouts.iter().zip(&config.git) {
            let label = format!("{}/{}", checkout.label(), source.path.display()).trim_end_matches('/').into();
            roots.push(Root { label, path: checkout.root(), is_git: true });
        }
        Ok(Self { volumes: vec![None; roots.len()], states: Vec::new(), roots })
    }

    pub fn all(&self) -> &[Root] {
        &self.roots
    }

    pub fn update(&mut self, states: Vec<RootState>, ledger: &Ledger) {
        for (root, (state, volume)) in states.iter().zip(&mut self.volumes).enumerate() {
            if !state.is_bare && !state.volume.is_empty() {
                *volume = Some(state.volume.clone());
            } else if volume.is_none() {
                let rows = ledger.rows().filter(|(place, _)| place.root == root);
                *volume = rows.max_by_key(|(_, last)| last.since_ms).map(|(_, last)| last.volume.clone());
            }
        }
        self.states = states;
    }

    pub fn volume(&self, place: &Place) -> String {
        self.volumes[place.root].clone().unwrap_or_default()
    }

    /// Why the last scan could not have seen a skill at this place.
    pub fn obstacle(&self, place: &Place) -> Option<String> {
        let unreadable = &self.states.get(place.root)?.unreadable;
        let around = unreadable.iter().find(|(path, _)| Path::new(&place.path).starts_with(path));
        around.map(|(_, reason)| reason.clone()).or_else(|| self.loss(place.root).map(str::to_owned))
    }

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
            let loss = self.loss(position).filter(|_| state.is_bare);
            let loss = loss.map(|loss| format!("{loss}; if its skills were really deleted, put any file in it"));
            let messages = pull.into_iter().chain(unreadable).chain(loss).chain(state.left_out.iter().cloned());
            problems.extend(messages.map(|message| Problem { root: root.label.clone(), message }));
        }
        problems
    }

    /// Why a root that can be read and has no skills is not believed.
    fn loss(&self, root: usize) -> Option<&'static str> {
        let state = &self.states[root];
        let is_replaced = self.volumes[root].as_ref().is_some_and(|volume| *volume != state.volume);
        if self.roots[root].is_git {
            None
        } else if state.is_bare && is_replaced {
            Some("an empty directory is in the place of the one that held skills, as when a volume is not mounted")
        } else {
            state.is_unlinked.then_some("the directory has no skills, and a link that leads nowhere")
        }
    }
}
