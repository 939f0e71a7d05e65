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
    libraries::{LibraryFinder, Surroundings},
    listing::{FileListing, Libraries},
    location::{Location, Root},
    mount::{DirectoryEntry, FileStamp, Mount, VisitedPaths},
    stamped::StampedCache,
};
use crate::{
    config::Config,
    settings::LiveSettings,
    skill::{
        Diagnostic, manifest,
        near_miss::{self, Candidate, Content},
    },
};

const MAX_LEFT_OUT: usize = 20;
const MAX_NEAR_MISSES: usize = 100;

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
    pub libraries: Arc<Libraries>,
}

impl ScannedSource {
    pub fn list(&self, config: &Config, visited_paths: &mut VisitedPaths) -> FileListing {
        let Self { path, file_name, libraries, mount, .. } = self;
        FileListing::with_libraries(path, file_name.as_deref(), libraries, mount, &config.limits, visited_paths)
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
    /// A message for each name outside any source that was skipped, or that is a near miss of a manifest's name.
    pub left_out: Vec<String>,
}

/// Walks the roots, and remembers enough to tell cheaply whether another walk is needed.
pub struct Walker {
    config: Arc<Config>,
    settings: LiveSettings,
    roots: Vec<Root>,
    pub visited_paths: VisitedPaths,
    /// Whether each YAML file outside a skill is a skill.
    yaml_verdicts: StampedCache<bool>,
    /// What each file whose name is close to a manifest's holds.
    near_misses: StampedCache<Content>,
    library_finder: LibraryFinder,
}

struct Walk {
    mount: Arc<Mount>,
    scan: ScanResult,
    visited: HashSet<PathBuf>,
}

/// A file that seems to be meant as its directory's manifest.
struct NearMiss {
    dir: Location,
    message: String,
    may_be_index: bool,
}

struct QueuedDirectory {
    location: Location,
    name: String,
    path: PathBuf,
    is_in_source: bool,
}

impl Walker {
    pub fn new(settings: LiveSettings, roots: Vec<Root>) -> Self {
        let (visited_paths, yaml_verdicts, near_misses, library_finder) = Default::default();
        Self { config: settings.config(), settings, roots, visited_paths, yaml_verdicts, near_misses, library_finder }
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
        let mount = Arc::new(Mount::new(self.visited_paths.directories.clone(), &self.settings.config()));
        let mut walk = Walk { mount, scan: ScanResult::default(), visited: HashSet::new() };
        for (root, resolved) in resolved.into_iter().enumerate() {
            let state = match resolved {
                Ok((path, volume)) => RootState { volume: Some(volume), ..self.walk_root(&mut walk, root, path) },
                Err(error) => RootState { unreadable: vec![(String::new(), error.to_string())], ..Default::default() },
            };
            walk.scan.roots.push(state);
        }
        self.yaml_verdicts.end_walk();
        self.near_misses.end_walk();
        self.library_finder.end_walk();
        walk.scan
    }

    /// Visits each directory once, by its own path if it has one that is not skipped, and otherwise by a link.
    fn walk_root(&mut self, walk: &mut Walk, root: usize, path: PathBuf) -> RootState {
        let mut state = RootState::default();
        let name = self.roots[root].path.file_name().or(path.file_name()).unwrap_or_default().to_string_lossy().into();
        let top = QueuedDirectory { location: Location { root, path: String::new() }, name, path, is_in_source: false };
        let (mut direct, mut linked) = (VecDeque::from([top]), VecDeque::new());
        let (mut has_sources, mut near_misses) = (false, Vec::new());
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
                near_misses.extend(self.near_misses_in(&dir.location, &directory.children));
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
        let has_skills_below = |dir: &Location| {
            let is_below = |at: &Location| at.root == root && Path::new(&at.path).starts_with(&dir.path);
            walk.scan.sources.iter().any(|(at, source)| source.file_name.is_none() && is_below(at))
        };
        let near_misses = near_misses.into_iter().filter(|it| !it.may_be_index || !has_skills_below(&it.dir));
        state.left_out.extend(near_misses.map(|it| it.message).take(MAX_NEAR_MISSES));
        state
    }

    /// Finds the files that were meant as the manifest of a directory that has none.
    fn near_misses_in(&mut self, dir: &Location, children: &[DirectoryEntry]) -> Vec<NearMiss> {
        let files = || children.iter().filter(|child| !child.is_dir);
        let has_entry_point = files().any(|file| near_miss::is_entry_point(&file.name));
        let near_miss = |file: &DirectoryEntry| {
            let candidate = Candidate::named(&file.name).filter(|it| it.is_worth_reading(has_entry_point))?;
            let stamp = FileStamp::of(&self.visited_paths.stat(&file.path).ok()?);
            // A single-file skill may have any name, but an entry point beside it is not one of its files.
            let is_yaml = manifest::is_yaml_name(&file.name) && !file.name.starts_with('.');
            if is_yaml && !has_entry_point && self.is_single_file_skill(file, stamp).ok()? {
                return None;
            }
            let content = self.near_misses.get(&file.path, stamp, || candidate.read(&file.path, &self.config.limits));
            let message = format!(
                "`{}` looks like a skill's manifest, and is not read as one because of its name; rename it to `{}`",
                Path::new(&dir.path).join(&file.name).display(),
                candidate.right_name(content)
            );
            let found = NearMiss { dir: dir.clone(), message, may_be_index: candidate.may_be_index() };
            candidate.is_manifest(content, has_entry_point).then_some(found)
        };
        files().filter_map(near_miss).collect()
    }

    fn is_single_file_skill(&mut self, file: &DirectoryEntry, stamp: FileStamp) -> io::Result<bool> {
        self.yaml_verdicts
            .try_get(&file.path, stamp, || manifest::is_single_file_skill(&file.path, &self.config.limits))
    }

    /// Returns `None` for a file that the walk has already reached by another path.
    fn single_file(&mut self, walk: &mut Walk, file: DirectoryEntry) -> io::Result<Option<ScannedSource>> {
        if !walk.visited.insert(file.path.clone()) {
            return Ok(None);
        }
        let stamp = FileStamp::of(&self.visited_paths.stat(&file.path)?);
        let is_skill = self.is_single_file_skill(&file, stamp)?;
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
        let (mount, limits, single_file) = (&*walk.mount, &self.config.limits, file_name.as_deref());
        let mut listing = FileListing::of(&path, single_file, mount, limits, &mut self.visited_paths);
        let mut libraries = Libraries::default();
        if listing.error().is_none() {
            let dir = path.parent().filter(|_| single_file.is_some()).unwrap_or(&path);
            let around = Surroundings { dir, single_file, mount, limits, visited: &mut self.visited_paths };
            libraries = self.library_finder.find(&listing, around);
        }
        let mut list = |libraries: &Libraries| {
            FileListing::with_libraries(&path, single_file, libraries, mount, limits, &mut self.visited_paths)
        };
        if !libraries.is_empty() {
            listing = list(&libraries);
        }
        // A library that was only detected may serve one script of many, and must not cost the skill its other uses.
        if let Some(error) = listing.error().filter(|_| !libraries.are_declared && !libraries.is_empty()) {
            libraries = Libraries { diagnostics: vec![libraries_left_out(&libraries, error)], ..Libraries::default() };
            listing = list(&libraries);
        }
        ScannedSource {
            mount: walk.mount.clone(),
            path,
            file_name,
            default_name,
            fingerprint: listing.fingerprint,
            age: listing.age,
            file_count: listing.files.len(),
            looks_like_skill: true,
            libraries: libraries.into(),
        }
    }
}

fn libraries_left_out(libraries: &Libraries, error: &Diagnostic) -> Diagnostic {
    let places: Vec<_> = libraries.found.iter().map(|library| format!("`{}`", library.place.display())).collect();
    let message = format!("the skill's code refers to {}, and runs without: {error}", places.join(", "));
    Diagnostic::warning("left-out", message).hint("name the part that it needs under `libraries`")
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
