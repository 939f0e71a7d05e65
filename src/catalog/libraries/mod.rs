//! Finds a source's *libraries*: the directories and files elsewhere on the mount that its code uses.
//!
//! A manifest may name them under `libraries`. If it does not, `detect` looks for them in the code.

mod detect;
mod references;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use self::{detect::Detector, references::References};
use super::{
    layout::{self, Layout},
    listing::{FileListing, Libraries, Library},
    mount::{self, Mount, VisitedPaths},
    stamped::StampedCache,
};
use crate::{
    config::Limits,
    skill::{
        Diagnostic,
        libraries::{self, DeclaredLibraries},
        manifest,
    },
    text::clip,
};

const MAX_LIBRARIES: usize = 32;

/// Remembers what manifests and code say from one walk to the next, so that a walk reads only the files that changed.
#[derive(Default)]
pub struct LibraryFinder {
    declared: StampedCache<Option<DeclaredLibraries>>,
    references: StampedCache<Arc<References>>,
}

/// A source, and the part of the mount around it.
pub struct Surroundings<'a> {
    /// The canonical path of the source's directory, or of the one that holds a single-file source.
    pub dir: &'a Path,
    pub single_file: Option<&'a str>,
    pub mount: &'a Mount,
    pub limits: &'a Limits,
    pub visited: &'a mut VisitedPaths,
}

impl LibraryFinder {
    /// `own` lists the source's own files.
    pub fn find(&mut self, own: &FileListing, mut around: Surroundings) -> Libraries {
        let mut libraries = match self.declared(own, &mut around) {
            Some((file, declared)) => around.resolve_declared(file, &declared),
            None => Detector::new(&mut around, &mut self.references).detect(own),
        };
        let places = libraries.found.iter().map(|library| &library.place).chain(&libraries.layout.import_dirs);
        let levels = places.map(|place| layout::levels_up(place)).max().unwrap_or(0);
        let names: Vec<_> = mount::lasting_names(around.dir).collect();
        libraries.layout.skill_dir = names[names.len().saturating_sub(levels)..].iter().collect();
        libraries.layout.single_file = around.single_file.map(String::from);
        libraries
    }

    pub fn end_walk(&mut self) {
        self.declared.end_walk();
        self.references.end_walk();
    }

    /// What the manifest declares, with the name of its file. A `skill.yaml` wins over a `SKILL.md`.
    fn declared<'a>(
        &mut self,
        own: &'a FileListing,
        around: &mut Surroundings,
    ) -> Option<(&'a str, DeclaredLibraries)> {
        let manifests =
            own.files.iter().filter(|it| around.single_file.is_some() || manifest::is_manifest_name(&it.name));
        let declared = manifests.filter_map(|file| {
            let read = || libraries::declared(&file.path, &file.name, around.limits);
            Some((file.name.as_str(), self.declared.get(&file.path, around.visited.stamp(&file.path)?, read)?))
        });
        declared.max_by_key(|(file, _)| manifest::is_yaml_name(file))
    }
}

impl Surroundings<'_> {
    fn resolve_declared(&mut self, file: &str, declared: &DeclaredLibraries) -> Libraries {
        let mut libraries = Libraries { are_declared: true, ..Libraries::default() };
        for (position, written) in declared.paths.iter().enumerate() {
            let found = match position {
                MAX_LIBRARIES.. => Err("a skill may have at most 32 libraries"),
                _ => self.library_at(&layout::normalize(Path::new(written))),
            };
            let library = match found {
                Ok(library) => library,
                Err(reason) => {
                    let message = format!("the library `{}` cannot be used: {reason}", clip(written, 200));
                    let hint =
                        "give its path from the skill's directory, and keep it in a directory that `skills` lists";
                    libraries
                        .diagnostics
                        .push(Diagnostic::error("missing-library", message).at(file, declared.line).hint(hint));
                    break;
                }
            };
            // A package is imported by its own name. So is a plain directory, and so are the modules in it.
            if library.is_dir && self.visited.stat(&library.path.join("__init__.py")).is_err() {
                add_import_dir(&mut libraries.layout, library.place.clone());
            }
            if library.place.file_name().is_some() {
                add_import_dir(&mut libraries.layout, layout::normalize(&library.place.join("..")));
            }
            libraries.add(library);
        }
        libraries
    }

    /// Where a path that is relative to the source's directory leads, before any link is followed.
    fn path_of(&self, place: &Path) -> Option<PathBuf> {
        let levels = layout::levels_up(place);
        let above = mount::above(self.dir, levels)?;
        Some(above.components().chain(place.components().skip(levels)).collect())
    }

    /// The library at a place, or else why that cannot be one.
    fn library_at(&mut self, place: &Path) -> Result<Library, &'static str> {
        let path = self.path_of(place).ok_or(mount::NOT_IN_ROOTS)?;
        let (path, is_dir) = self.mount.resolve_library(&path, self.visited)?;
        let mut names = place.iter().skip(layout::levels_up(place));
        if names.any(|name| mount::is_skipped(&name.to_string_lossy())) {
            return Err("scans skip a name in its path");
        }
        Ok(Library { place: place.into(), path, is_dir })
    }
}

fn add_import_dir(layout: &mut Layout, dir: PathBuf) {
    if !layout.import_dirs.contains(&dir) {
        layout.import_dirs.push(dir);
    }
}
