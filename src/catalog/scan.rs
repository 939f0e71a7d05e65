//! One walk over every root, which finds the sources: directories with a manifest, and single YAML files.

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
    listing::FileListing,
    location::{Location, Root},
    mount::{DirectoryEntry, FileStamp, Mount, VisitedPaths},
};
use crate::{config::Config, skill::manifest};

const MAX_LEFT_OUT: usize = 20;

/// A source as the walk saw it.
#[derive(Debug, Clone)]
pub struct ScannedSource {
    pub mount: Arc<Mount>,
    pub path: PathBuf,
    /// The file's name, if the source is a single file rather than a directory.
    pub file_name: Option<String>,
    /// The name of the directory or file, for a manifest that states no name.
    pub default_name: String,
    /// This and `age` are those of the source's `FileListing`.
    pub fingerprint: u64,
    pub age: Duration,
    pub file_count: usize,
    /// False for a YAML file that does not look like a skill. Such a file is a source only if it has served before.
    pub looks_like_skill: bool,
}

impl ScannedSource {
    pub fn list(&self, config: &Config, visited_paths: &mut VisitedPaths) -> FileListing {
        FileListing::of(&self.path, self.file_name.as_deref(), &self.mount, &config.limits, visited_paths)
    }
}

#[derive(Default)]
pub struct ScanResult {
    pub sources: HashMap<Location, ScannedSource>,
    pub roots: Vec<RootState>,
}

/// What a walk learned about one root as a whole.
#[derive(Debug, Default)]
pub struct RootState {
    /// Tells this directory from another one that is later at the same path. `None` if the root cannot be reached.
    pub volume: Option<String>,
    pub is_empty: bool,
    /// Whether the root has no sources, and a link that leads nowhere.
    pub has_dangling_link_and_no_sources: bool,
    /// Paths that could not be read, with the reason. An empty path is the root itself.
    pub unreadable: Vec<(String, String)>,
    /// A message for each name outside any source that was skipped.
    pub left_out: Vec<String>,
}

/// Walks the roots, and remembers enough to tell cheaply whether another walk is needed.
pub struct Walker {
    config: Arc<Config>,
    roots: Vec<Root>,
    pub visited_paths: VisitedPaths,
    /// Whether each YAML file outside a skill was a skill, so that it is read again only after a change.
    yaml_verdicts: HashMap<PathBuf, (FileStamp, bool)>,
}

struct Walk {
    mount: Arc<Mount>,
    scan: ScanResult,
    visited: HashSet<PathBuf>,
    yaml_verdicts: HashMap<PathBuf, (FileStamp, bool)>,
}

struct QueuedDirectory {
    location: Location,
    name: String,
    path: PathBuf,
    is_in_source: bool,
}

impl Walker {
    pub fn new(config: Arc<Config>, roots: Vec<Root>) -> Self {
        Self { config, roots, visited_paths: VisitedPaths::default(), yaml_verdicts: HashMap::new() }
    }

    pub fn walk(&mut self) -> ScanResult {
        self.visited_paths = VisitedPaths::default();
        // The roots are resolved anew each time, since a root may pass through a link that gets replaced.
        let resolve = |root: &Root| {
            let metadata = self.visited_paths.stat(&root.path)?;
            Ok((root.path.canonicalize()?, volume(&metadata)))
        };
        let resolved: Vec<io::Result<_>> = self.roots.iter().map(resolve).collect();
        self.visited_paths.directories = resolved.iter().flatten().map(|(path, _)| path.clone()).collect();
        let mount = Arc::new(Mount::new(self.visited_paths.directories.clone(), &self.config));
        let mut walk =
            Walk { mount, scan: ScanResult::default(), visited: HashSet::new(), yaml_verdicts: HashMap::new() };
        for (root, resolved) in resolved.into_iter().enumerate() {
            let state = match resolved {
                Ok((path, volume)) => RootState { volume: Some(volume), ..self.walk_root(&mut walk, root, path) },
                Err(error) => RootState { unreadable: vec![(String::new(), error.to_string())], ..Default::default() },
            };
            walk.scan.roots.push(state);
        }
        self.yaml_verdicts = walk.yaml_verdicts;
        walk.scan
    }

    /// Visits each directory once, by its own path if it has one that is not skipped, and otherwise by a link.
    fn walk_root(&mut self, walk: &mut Walk, root: usize, path: PathBuf) -> RootState {
        let mut state = RootState::default();
        let name = self.roots[root].path.file_name().or(path.file_name()).unwrap_or_default().to_string_lossy().into();
        let top = QueuedDirectory { location: Location { root, path: String::new() }, name, path, is_in_source: false };
        let (mut direct, mut linked) = (VecDeque::from([top]), VecDeque::new());
        let mut has_sources = false;
        while let Some(dir) = direct.pop_front().or_else(|| linked.pop_front()) {
            if !walk.visited.insert(dir.path.clone()) {
                continue;
            }
            let mut directory = match walk.mount.read(&dir.path, &mut self.visited_paths) {
                Ok(directory) => directory,
                Err(error) => {
                    state.unreadable.push((dir.location.path, error.to_string()));
                    continue;
                }
            };
            state.is_empty = dir.location.path.is_empty() && directory.is_empty;
            state.has_dangling_link_and_no_sources |= directory.has_dangling_link;
            let is_source = directory.children.iter().any(|c| !c.is_dir && manifest::is_manifest_name(&c.name));
            let is_in_source = is_source || dir.is_in_source;
            let below =
                |name: &str| Location { root, path: format!("{}/{name}", dir.location.path).trim_matches('/').into() };
            if !is_in_source {
                let messages =
                    directory.left_out.iter().map(|(name, why)| format!("`{}` is skipped: {why}", below(name).path));
                state.left_out.extend(messages.take(MAX_LEFT_OUT - state.left_out.len()));
            }
            directory.children.sort_by_key(|child| child.is_link);
            for child in directory.children {
                let location = below(&child.name);
                if child.is_dir && !is_commit(&child.name) {
                    let queue = if child.is_link { &mut linked } else { &mut direct };
                    queue.push_back(QueuedDirectory { location, name: child.name, path: child.path, is_in_source });
                } else if !child.is_dir
                    && !is_in_source
                    && manifest::is_yaml_name(&child.name)
                    && !child.name.starts_with('.')
                {
                    match self.single_file(walk, child) {
                        Ok(Some(found)) => {
                            has_sources |= found.looks_like_skill;
                            walk.scan.sources.insert(location, found);
                        }
                        Ok(None) => {}
                        Err(error) => state.unreadable.push((location.path, error.to_string())),
                    }
                }
            }
            if is_source {
                has_sources = true;
                let found = self.scan_source(walk, dir.path, None, dir.name);
                walk.scan.sources.insert(dir.location, found);
            }
        }
        state.has_dangling_link_and_no_sources &= !has_sources;
        state
    }

    /// Returns `None` for a file that the walk has already reached by another path.
    fn single_file(&mut self, walk: &mut Walk, file: DirectoryEntry) -> io::Result<Option<ScannedSource>> {
        if !walk.visited.insert(file.path.clone()) {
            return Ok(None);
        }
        let stamp = FileStamp::of(&self.visited_paths.stat(&file.path)?);
        let is_skill = match self.yaml_verdicts.get(&file.path) {
            Some((known, verdict)) if *known == stamp => *verdict,
            _ => manifest::is_single_file_skill(&file.path, &self.config.limits)?,
        };
        walk.yaml_verdicts.insert(file.path.clone(), (stamp, is_skill));
        let stem = Path::new(&file.name).file_stem().unwrap_or_default().to_string_lossy();
        let name = stem.strip_suffix(".skill").unwrap_or(&stem).to_owned();
        Ok(Some(ScannedSource {
            looks_like_skill: is_skill,
            ..self.scan_source(walk, file.path, Some(file.name), name)
        }))
    }

    fn scan_source(
        &mut self,
        walk: &Walk,
        path: PathBuf,
        file_name: Option<String>,
        default_name: String,
    ) -> ScannedSource {
        let FileListing { files, fingerprint, age, .. } =
            FileListing::of(&path, file_name.as_deref(), &walk.mount, &self.config.limits, &mut self.visited_paths);
        let mount = walk.mount.clone();
        ScannedSource {
            mount,
            path,
            file_name,
            default_name,
            fingerprint,
            age,
            file_count: files.len(),
            looks_like_skill: true,
        }
    }
}

/// git-sync names each checkout for its commit. Those are skipped, since it offers a stable link to the current one.
fn is_commit(name: &str) -> bool {
    let hash = name.strip_prefix("rev-").unwrap_or(name);
    hash.len() == 40 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Identifies a directory. An inode's number is soon reused, so the time of its creation is included.
fn volume(metadata: &Metadata) -> String {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    format!("{}:{}:{}", metadata.dev(), metadata.ino(), born.as_nanos())
}
