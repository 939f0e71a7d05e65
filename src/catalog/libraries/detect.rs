//! Decides which of the things that a source's code refers to are its libraries.
//!
//! A wrong guess copies files that the skill has no use for, and gives it a new revision when they change. So each rule
//! takes as little as will make the code run.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    MAX_LIBRARIES, Surroundings, add_import_dir,
    references::{References, Syntax},
};
use crate::{
    catalog::{
        layout::{levels_up, normalize},
        listing::{FileListing, Libraries, Library},
        stamped::StampedCache,
    },
    skill::manifest,
    text::is_in,
};

/// A directory with one of these names, or with a name such as `_kit` or `office_common`, is there to be shared, and is taken whole.
const SHARED_NAMES: &str = "common shared lib libs utils helpers .shared .common";
/// Node adds each of these to a path that it is asked to load.
const NODE_EXTENSIONS: [&str; 7] = ["js", "mjs", "cjs", "json", "ts", "mts", "cts"];
/// A module that is imported with no path is looked for in this many directories above the skill.
const MAX_LEVELS_SEARCHED: usize = 4;

pub struct Detector<'a, 'b> {
    around: &'a mut Surroundings<'b>,
    cache: &'a mut StampedCache<Arc<References>>,
    libraries: Libraries,
    /// What the code that has been read refers to. Every path here is relative to the skill's directory.
    paths: BTreeSet<PathBuf>,
    imports: BTreeSet<String>,
    /// The places that the code may have added to Python's path.
    search_dirs: BTreeSet<PathBuf>,
    /// The names by which the Python files that have been read, and the directories around them, could be imported.
    known_modules: BTreeSet<String>,
}

impl<'a, 'b> Detector<'a, 'b> {
    pub fn new(around: &'a mut Surroundings<'b>, cache: &'a mut StampedCache<Arc<References>>) -> Self {
        let (paths, imports, search_dirs, known_modules) = Default::default();
        Self { around, cache, libraries: Libraries::default(), paths, imports, search_dirs, known_modules }
    }

    pub fn detect(mut self, own: &FileListing) -> Libraries {
        self.read_code(Path::new(""), own);
        // A library's code may refer to another library, so this goes on until a round finds nothing new.
        loop {
            let found_before = self.libraries.found.len();
            std::mem::take(&mut self.paths).iter().for_each(|place| self.follow_path(place));
            self.imports.clone().iter().for_each(|module| self.follow_import(module));
            if self.libraries.found.len() == found_before {
                return self.libraries;
            }
        }
    }

    /// Gathers the references of the files in `listing`, whose names start at `dir`.
    fn read_code(&mut self, dir: &Path, listing: &FileListing) {
        for file in &listing.files {
            let Some((syntax, stamp)) = Syntax::of(&file.name).zip(self.around.visited.stamp(&file.path)) else {
                continue;
            };
            let references = self.cache.get(&file.path, stamp, || References::read(&file.path, syntax).into());
            let places = references.paths.iter().map(|path| path.resolve(&dir.join(&file.name)));
            for place in places.filter(|place| levels_up(place) > 0) {
                if references.extends_import_path {
                    self.search_dirs.insert(place.clone());
                }
                self.paths.insert(place);
            }
            self.imports.extend(references.imports.iter().cloned());
            if syntax == Syntax::Python {
                self.known_modules.extend(file.name.trim_end_matches(".py").split('/').map(String::from));
            }
        }
    }

    /// Takes what a path in the code leads to. Code comes with its directory, and data comes alone.
    fn follow_path(&mut self, place: &Path) {
        let Some(name) = place.file_name().and_then(|name| name.to_str()) else { return };
        // TypeScript writes `x.js` for the file `x.ts`.
        let stem = name.strip_suffix(".js").unwrap_or(name);
        let modules = NODE_EXTENSIONS.iter().map(|extension| place.with_file_name(format!("{stem}.{extension}")));
        let entries = ["index.js", "index.ts"].iter().map(|entry| place.join(entry));
        let mut files = [place.to_owned()].into_iter().chain(modules).chain(entries);
        match files.find(|file| self.around.path_of(file).is_some_and(|path| path.is_file())) {
            Some(file) if Syntax::of(&file.to_string_lossy()).is_some() => {
                _ = self.take_shared_top(&file) || self.take(&normalize(&file.join(".."))) || self.take(&file);
            }
            Some(file) => _ = self.take_shared_top(&file) || !self.is_in_other_skill(&file) && self.take(&file),
            None => _ = self.exists(place) && self.take_shared_top(place),
        }
    }

    /// Takes the module that an import leads to, if that is outside the skill.
    fn follow_import(&mut self, module: &str) {
        let top_name = module.split('.').next().unwrap_or_default();
        for dir in self.search_dirs.clone() {
            if let Some(found) = self.find_module(&dir, module)
                && (self.take_shared_top(&found) || self.take(&dir) || self.take(&found))
            {
                return;
            }
        }
        if self.known_modules.contains(top_name) {
            return;
        }
        // Any other name may be that of an installed or a standard module, which a stray file must not replace.
        let is_shared = |found: &PathBuf| found.file_stem().and_then(|it| it.to_str()).is_some_and(is_shared_name);
        for levels in 1..=MAX_LEVELS_SEARCHED {
            let dir = PathBuf::from_iter(std::iter::repeat_n("..", levels));
            if self.find_module(&dir, module).filter(is_shared).is_some_and(|found| self.take(&found)) {
                return add_import_dir(&mut self.libraries.layout, dir);
            }
        }
    }

    /// The file or the directory in `dir` that Python would import first for `module`. A directory around the skill
    /// holds other skills too, so for `skills._common` that is the second name.
    fn find_module(&self, dir: &Path, module: &str) -> Option<PathBuf> {
        let mut place = dir.to_owned();
        for name in module.split('.').filter(|name| !name.is_empty()) {
            let file = place.join(format!("{name}.py"));
            if self.exists(&file) {
                return Some(file);
            }
            place.push(name);
            let path = self.around.path_of(&place).filter(|path| path.is_dir())?;
            if !self.is_around_skill(&path) {
                return has_python(&path).then_some(place);
            }
        }
        None
    }

    /// Takes the outermost directory on the way to `place` that is named as a shared one.
    fn take_shared_top(&mut self, place: &Path) -> bool {
        let is_shared = |dir: &&Path| dir.file_name().and_then(|name| name.to_str()).is_some_and(is_shared_name);
        let is_dir = |dir: &&Path| self.around.path_of(dir).is_some_and(|path| path.is_dir());
        place.ancestors().filter(is_shared).filter(is_dir).last().is_some_and(|top| self.take(top))
    }

    /// Makes a library of what is at `place`, if it may be one. Returns whether a library now holds it.
    fn take(&mut self, place: &Path) -> bool {
        if self.libraries.found.iter().any(|library| place.starts_with(&library.place)) {
            return true;
        }
        let Some(name) = place.file_name().and_then(|name| name.to_str()) else { return false };
        // Hidden files, such as `.env` and `.npmrc`, hold settings and credentials that are not this skill's.
        let is_hidden = |name: &str| name.starts_with('.') && name != ".." && !is_shared_name(name);
        if place.iter().any(|name| is_hidden(&name.to_string_lossy())) || self.libraries.found.len() == MAX_LIBRARIES {
            return false;
        }
        let Ok(library) = self.around.library_at(place) else { return false };
        let Library { path, is_dir, .. } = &library;
        if self.is_around_skill(path) || path.starts_with(self.around.dir) {
            return false;
        }
        let Surroundings { mount, limits, visited, .. } = self.around;
        let listing = FileListing::of(path, (!is_dir).then_some(name), mount, limits, visited);
        // Some collections give their `_shared` directory a `SKILL.md`, so that installers copy it.
        let is_skill = |file: &str| {
            manifest::is_manifest_name(file.rsplit('/').next().unwrap_or(file))
                && (file.contains('/') || !name.starts_with('_'))
        };
        if listing.files.iter().any(|file| is_skill(&file.name)) {
            return false;
        }
        self.read_code(if *is_dir { place } else { place.parent().unwrap_or(place) }, &listing);
        self.libraries.add(library);
        true
    }

    /// The walk watches every directory in the roots, so it need not also watch each name that is not there.
    fn exists(&self, place: &Path) -> bool {
        self.around.path_of(place).is_some_and(|path| path.exists())
    }

    fn is_around_skill(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.around.dir.starts_with(path))
    }

    /// A skill may be nested in another, whose files are then not counted as foreign.
    fn is_in_other_skill(&self, place: &Path) -> bool {
        let dirs = place.ancestors().skip(1).filter(|dir| dir.file_name().is_some());
        dirs.filter_map(|dir| self.around.path_of(dir))
            .any(|dir| !self.is_around_skill(&dir) && has_entry(&dir, manifest::is_manifest_name))
    }
}

fn is_shared_name(name: &str) -> bool {
    name.starts_with('_') || is_in(SHARED_NAMES, name) || name.ends_with("_common") || name.ends_with("_shared")
}

/// Whether a directory has Python files in it, or in the directories directly below it.
fn has_python(dir: &Path) -> bool {
    let is_python = |name: &str| name.ends_with(".py");
    has_entry(dir, |name| is_python(name) || has_entry(&dir.join(name), is_python))
}

fn has_entry(dir: &Path, is_wanted: impl Fn(&str) -> bool) -> bool {
    dir.read_dir().into_iter().flatten().flatten().any(|entry| is_wanted(&entry.file_name().to_string_lossy()))
}
