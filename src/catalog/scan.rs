//! One walk over every root, which finds where the skills are.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use super::{
    listing::Listing,
    mount::{Child, Mount, Probes, Stamp},
};
use crate::{config::Config, skill::manifest};

const MAX_PROBLEMS: usize = 20;

/// A directory to scan.
#[derive(Debug, Clone)]
pub struct Root {
    /// Names it in the store and in messages, and is the same on every replica.
    pub label: String,
    pub path: PathBuf,
    pub is_git: bool,
}

/// Where a skill is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// The root's position among the roots.
    pub root: usize,
    /// Relative to the root.
    pub path: String,
}

/// A skill as the walk saw it.
#[derive(Debug, Clone)]
pub struct Found {
    pub mount: Arc<Mount>,
    pub path: PathBuf,
    /// Set for a single-file skill.
    pub file_name: Option<String>,
    pub default_name: String,
    pub fingerprint: u64,
    pub age: Duration,
    pub file_count: usize,
    /// False for a YAML file that does not look like a skill. It is one only if it was one before.
    pub is_skill: bool,
}

impl Found {
    pub fn list(&self, config: &Config, probes: &mut Probes) -> Listing {
        Listing::of(&self.path, self.file_name.as_deref(), &self.mount, &config.limits, probes)
    }
}

#[derive(Default)]
pub struct Scan {
    pub found: HashMap<Place, Found>,
    pub roots: Vec<RootState>,
}

#[derive(Debug, Default)]
pub struct RootState {
    /// Tells this directory from another one that is later at the same path.
    pub volume: String,
    pub is_bare: bool,
    /// It has no skills, and a link that leads nowhere.
    pub is_unlinked: bool,
    /// Paths that could not be read, with the reason. An empty path is the root itself.
    pub unreadable: Vec<(String, String)>,
    pub left_out: Vec<String>,
}

/// Walks the roots, and remembers enough to tell cheaply whether another walk is needed.
pub struct Walker {
    config: Arc<Config>,
    roots: Vec<Root>,
    pub probes: Probes,
    /// Whether each YAML file outside a skill was a skill, so that it is read again only after a change.
    verdicts: HashMap<PathBuf, (Stamp, bool)>,
}

struct Walk {
    mount: Arc<Mount>,
    scan: Scan,
    visited: HashSet<PathBuf>,
    verdicts: HashMap<PathBuf, (Stamp, bool)>,
}

struct Pending {
    place: Place,
    name: String,
    path: PathBuf,
    is_in_skill: bool,
}

impl Walker {
    pub fn new(config: Arc<Config>, roots: Vec<Root>) -> Self {
        Self { config, roots, probes: Probes::default(), verdicts: HashMap::new() }
    }

    pub fn walk(&mut self) -> Scan {
        self.probes = Probes::default();
        // Resolved anew each time, since a root may pass through a link that gets replaced.
        let resolve = |root: &Root| {
            let metadata = self.probes.stat(&root.path)?;
            Ok((root.path.canonicalize()?, volume(&metadata)))
        };
        let resolved: Vec<io::Result<_>> = self.roots.iter().map(resolve).collect();
        self.probes.directories = resolved.iter().flatten().map(|(path, _)| path.clone()).collect();
        let mount = Arc::new(Mount::new(self.probes.directories.clone(), &self.config));
        let mut walk = Walk { mount, scan: Scan::default(), visited: HashSet::new(), verdicts: HashMap::new() };
        for (root, resolved) in resolved.into_iter().enumerate() {
            let state = match resolved {
                Ok((path, volume)) => RootState { volume, ..self.walk_root(&mut walk, root, path) },
                Err(error) => RootState { unreadable: vec![(String::new(), error.to_string())], ..Default::default() },
            };
            walk.scan.roots.push(state);
        }
        self.verdicts = walk.verdicts;
        walk.scan
    }

    /// Visits each directory once, by its own path if it has one that is not skipped, and otherwise by a link.
    fn walk_root(&mut self, walk: &mut Walk, root: usize, path: PathBuf) -> RootState {
        let mut state = RootState::default();
        let name = self.roots[root].path.file_name().or(path.file_name()).unwrap_or_default().to_string_lossy().into();
        let top = Pending { place: Place { root, path: String::new() }, name, path, is_in_skill: false };
        let (mut direct, mut linked) = (VecDeque::from([top]), VecDeque::new());
        let mut has_skills = false;
        while let Some(dir) = direct.pop_front().or_else(|| linked.pop_front()) {
            if !walk.visited.insert(dir.path.clone()) {
                continue;
            }
            let mut directory = match walk.mount.read(&dir.path, &mut self.probes) {
                Ok(directory) => directory,
                Err(error) => {
                    state.unreadable.push((dir.place.path, error.to_string()));
                    continue;
                }
            };
            state.is_bare = dir.place.path.is_empty() && directory.is_bare;
            state.is_unlinked |= directory.has_dangling_link;
            let is_skill = directory.children.iter().any(|c| !c.is_dir && manifest::is_manifest_name(&c.name));
            let is_in_skill = is_skill || dir.is_in_skill;
            let below =
                |name: &str| Place { root, path: format!("{}/{name}", dir.place.path).trim_matches('/').into() };
            if !is_in_skill {
                let notes =
                    directory.left_out.iter().map(|(name, why)| format!("`{}` is skipped: {why}", below(name).path));
                state.left_out.extend(notes.take(MAX_PROBLEMS - state.left_out.len()));
            }
            directory.children.sort_by_key(|child| child.is_link);
            for child in directory.children {
                let place = below(&child.name);
                if child.is_dir && !is_commit(&child.name) {
                    let queue = if child.is_link { &mut linked } else { &mut direct };
                    queue.push_back(Pending { place, name: child.name, path: child.path, is_in_skill });
                } else if !child.is_dir
                    && !is_in_skill
                    && manifest::is_yaml_name(&child.name)
                    && !child.name.starts_with('.')
                {
                    match self.single_file(walk, child) {
                        Ok(Some(found)) => {
                            has_skills |= found.is_skill;
                            walk.scan.found.insert(place, found);
                        }
                        Ok(None) => {}
                        Err(error) => state.unreadable.push((place.path, error.to_string())),
                    }
                }
            }
            if is_skill {
                has_skills = true;
                let found = self.found(walk, dir.path, None, dir.name);
                walk.scan.found.insert(dir.place, found);
            }
        }
        state.is_unlinked &= !has_skills;
        state
    }

    fn single_file(&mut self, walk: &mut Walk, file: Child) -> io::Result<Option<Found>> {
        if !walk.visited.insert(file.path.clone()) {
            return Ok(None);
        }
        let stamp = Stamp::of(&self.probes.stat(&file.path)?);
        let is_skill = match self.verdicts.get(&file.path) {
            Some((known, verdict)) if *known == stamp => *verdict,
            _ => manifest::is_single_file_skill(&file.path, &self.config.limits)?,
        };
        walk.verdicts.insert(file.path.clone(), (stamp, is_skill));
        let stem = Path::new(&file.name).file_stem().unwrap_or_default().to_string_lossy();
        let name = stem.strip_suffix(".skill").unwrap_or(&stem).to_owned();
        Ok(Some(Found { is_skill, ..self.found(walk, file.path, Some(file.name), name) }))
    }

    fn found(&mut self, walk: &Walk, path: PathBuf, file_name: Option<String>, default_name: String) -> Found {
        let Listing { files, fingerprint, age, .. } =
            Listing::of(&path, file_name.as_deref(), &walk.mount, &self.config.limits, &mut self.probes);
        let mount = walk.mount.clone();
        Found { mount, path, file_name, default_name, fingerprint, age, file_count: files.len(), is_skill: true }
    }
}

/// git-sync names a checkout for its commit, and offers a stable link to the current one.
fn is_commit(name: &str) -> bool {
    let hash = name.strip_prefix("rev-").unwrap_or(name);
    hash.len() == 40 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// An inode's number is soon reused, so its time of birth is part of it.
fn volume(metadata: &Metadata) -> String {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    format!("{}:{}:{}", metadata.dev(), metadata.ino(), born.as_nanos())
}
