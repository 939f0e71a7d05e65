//! Reads a skill's Python requirements from `requirements.txt`, `pyproject.toml` and PEP 723 blocks, and joins them.

mod syntax;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::Path,
};

use bytesize::ByteSize;

use serde::Deserialize;

use self::syntax::{
    LINK_FLAGS, MAIN_INDEX_FLAGS, OTHER_SOURCE_FLAGS, is_one_of, logical_lines, name_of, relative_path, script_block,
    split_flag, split_local, split_options,
};
use super::{
    declared::{self, DEPENDENCY_FOLDERS, Dependencies, Ecosystem, Package, Place, line_of, unreadable},
    python_version::RequiredPython,
};
use crate::{
    program::without_credentials,
    skill::{Diagnostic, Snapshot},
};

// The gathered lines are written to these three files for the installer.
pub const REQUIREMENTS: &str = "skillgate-requirements.txt";
pub const CONSTRAINTS: &str = "skillgate-constraints.txt";
/// This file holds the skill's own choice of indexes. It is not used when the operator has configured a source.
pub const INDEXES: &str = "skillgate-indexes.txt";

/// The most requirements files of one skill, including those that `-r` and `-c` lines bring in.
const MAX_FILES: usize = 64;

/// The `[project]` table of a `pyproject.toml`, or a script's PEP 723 block. TOML errors quote this type's name.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    dependencies: Vec<String>,
    #[serde(rename = "requires-python")]
    requires_python: Option<String>,
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PyProject {
    project: Metadata,
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tools {
    uv: UvTable,
}

/// Of uv's own settings, only those that lead to packages among the skill's files are read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UvTable {
    find_links: Vec<String>,
    sources: BTreeMap<String, serde_json::Value>,
}

/// Whether the lines of a file ask for packages, or only limit their versions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum FileRole {
    Requirements,
    Constraints,
}

/// What one or more declarations ask of the installer.
#[derive(Clone, Default)]
pub struct Requirements {
    packages: Vec<Package>,
    /// These two are sorted, so that the order of the lines does not change the environment's key.
    requirements: BTreeSet<String>,
    constraints: BTreeSet<String>,
    /// These two keep the order in which they were written, because it matters to the installer.
    options: Vec<String>,
    indexes: Vec<String>,
    /// Whether a requirement or a folder of links is among the skill's own files.
    uses_own_files: bool,
    pub python_versions: Vec<RequiredPython>,
}

struct RequirementsReader<'a> {
    snapshot: &'a Snapshot,
    limit: ByteSize,
    /// The files that have been read. A file may be read once in each role.
    files_read: HashSet<(String, FileRole)>,
    found: Requirements,
}

/// Reads every declaration of Python packages in the skill, as one list. This blocks.
pub fn read(snapshot: &Snapshot, limit: ByteSize) -> Result<Dependencies, Diagnostic> {
    let mut parts = vec![read_shared(snapshot, limit)?];
    for file in &snapshot.files {
        parts.extend(read_block(snapshot, file, limit)?);
    }
    Ok(Requirements::merge(&parts).into_dependencies())
}

/// Reads the files that declare packages for the whole skill. This blocks.
pub fn read_shared(snapshot: &Snapshot, limit: ByteSize) -> Result<Requirements, Diagnostic> {
    let mut reader = RequirementsReader::new(snapshot, limit);
    for folder in DEPENDENCY_FOLDERS {
        reader.add_requirements_file(&format!("{folder}requirements.txt"), FileRole::Requirements)?;
        let file = format!("{folder}pyproject.toml");
        if let Some(text) = declared::read(snapshot, &file, limit)? {
            let PyProject { project, tool } = parse_toml(&text, &file, 0)?;
            reader.add_metadata(Metadata { tool, ..project }, &file, &text)?;
        }
    }
    for file in snapshot.library_requirements() {
        reader.add_requirements_file(file, FileRole::Requirements)?;
    }
    Ok(reader.found)
}

/// Reads a file's PEP 723 block, if it is a Python file and has one. This blocks.
pub fn read_block(snapshot: &Snapshot, file: &str, limit: ByteSize) -> Result<Option<Requirements>, Diagnostic> {
    if !file.ends_with(".py") {
        return Ok(None);
    }
    let text = declared::read_start(snapshot, file, limit)?;
    let Some((line, block)) = script_block(&text) else { return Ok(None) };
    let mut reader = RequirementsReader::new(snapshot, limit);
    reader.add_metadata(parse_toml(&block, file, line)?, file, &text)?;
    Ok(Some(reader.found))
}

/// The packages of a plain list of requirements, such as `rich>=13`. `origin` names the list in an error.
pub fn from_list(list: &[impl AsRef<str>], origin: &'static str) -> Dependencies {
    let mut found = Requirements::default();
    list.iter().for_each(|requirement| found.add(requirement.as_ref().trim(), Place::List(origin)));
    found.into_dependencies()
}

impl Requirements {
    pub fn merge<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        for part in parts.into_iter().cloned() {
            all.packages.extend(part.packages);
            all.requirements.extend(part.requirements);
            all.constraints.extend(part.constraints);
            all.options.extend(part.options);
            all.indexes.extend(part.indexes);
            all.uses_own_files |= part.uses_own_files;
        }
        all
    }

    /// Only the lines that say where packages come from.
    pub fn sources(&self) -> Self {
        let is_source = |line: &&String| line.starts_with("--find-links") || line.starts_with("--no-index");
        let options: Vec<_> = self.options.iter().filter(is_source).cloned().collect();
        let uses_own_files = self.uses_own_files && !options.is_empty();
        Self { options, indexes: self.indexes.clone(), uses_own_files, ..Self::default() }
    }

    pub fn has_packages(&self) -> bool {
        !self.packages.is_empty()
    }

    pub fn into_dependencies(self) -> Dependencies {
        Dependencies {
            ecosystem: Ecosystem::Python,
            packages: self.packages,
            inputs: vec![
                (REQUIREMENTS, self.options.into_iter().chain(self.requirements).collect()),
                (CONSTRAINTS, self.constraints.into_iter().collect()),
                (INDEXES, self.indexes.concat()),
            ],
            local_folder: self.uses_own_files.then(String::new),
        }
    }

    fn add(&mut self, requirement: &str, declared_in: Place) {
        self.packages.push(Package { name: without_credentials(name_of(requirement)), declared_in });
        self.requirements.insert(format!("{requirement}\n"));
    }
}

/// The flag and the value of each option that says where packages come from.
fn index_options(declared: &Dependencies) -> impl Iterator<Item = (&str, &str)> {
    declared.inputs.iter().filter(|(name, _)| *name == INDEXES).flat_map(|(_, text)| text.lines()).map(split_flag)
}

/// The folders of links on this machine that the skill names by their absolute paths.
pub fn absolute_link_folders(declared: &Dependencies) -> impl Iterator<Item = &str> {
    let links = index_options(declared).filter(|(flag, _)| is_one_of(flag, &LINK_FLAGS));
    links.map(|(_, location)| location).filter(|location| is_on_this_machine(location))
}

pub fn is_on_this_machine(location: &str) -> bool {
    location.starts_with("file:") || !location.contains("://")
}

/// Whether the skill names an index in place of the default one.
pub fn names_index(declared: &Dependencies) -> bool {
    index_options(declared).any(|(flag, _)| is_one_of(flag, &MAIN_INDEX_FLAGS))
}

impl<'a> RequirementsReader<'a> {
    fn new(snapshot: &'a Snapshot, limit: ByteSize) -> Self {
        Self { snapshot, limit, files_read: HashSet::new(), found: Requirements::default() }
    }

    fn add_metadata(&mut self, metadata: Metadata, file: &str, text: &str) -> Result<(), Diagnostic> {
        let UvTable { find_links, sources } = metadata.tool.uv;
        for folder in find_links.iter().filter_map(|location| relative_path(location)) {
            _ = self.add_link_folder(folder, file);
        }
        let normalize = |name: &str| name.to_lowercase().replace(['_', '.'], "-");
        for requirement in metadata.dependencies {
            let (line, requirement) = (line_of(text, &requirement), requirement.trim());
            if !requirement.starts_with(char::is_alphanumeric) || requirement.contains(['\n', '\r']) {
                return Err(unreadable(file, line, format!("{requirement:?} is not a requirement such as `rich>=13`")));
            }
            let source = sources.iter().find(|(name, _)| normalize(name) == normalize(name_of(requirement)));
            let path = source.and_then(|(_, source)| relative_path(source["path"].as_str()?));
            let own = path.and_then(|path| self.find_own(file, path)).filter(|path| self.exists(path));
            self.add_requirement(&own.map_or(requirement.into(), |path| format!("./{path}")), file, line)?;
        }
        let required = metadata.requires_python.map(|specifiers| RequiredPython {
            specifiers,
            file: file.into(),
            line: line_of(text, "requires-python"),
        });
        self.found.python_versions.extend(required);
        Ok(())
    }

    /// Adds a requirement. One that is a path into the skill is rewritten to start from the skill's root.
    fn add_requirement(&mut self, requirement: &str, file: &str, line: Option<usize>) -> Result<(), Diagnostic> {
        let place = Place::File(file.into(), line);
        let Some((path, rest)) = split_local(requirement) else {
            self.found.add(requirement, place);
            return Ok(());
        };
        let path = self.find_own(file, path).ok_or_else(|| outside(file, line, path))?;
        self.found.add(&format!("./{path}{rest}"), place);
        self.found.uses_own_files = true;
        Ok(())
    }

    /// Returns `None` if the folder is outside the skill. One that is missing is passed over, as pip does.
    fn add_link_folder(&mut self, path: &str, file: &str) -> Option<()> {
        let folder = self.find_own(file, path)?;
        if self.exists(&folder) {
            self.found.options.push(format!("--find-links ./{folder}\n"));
            self.found.uses_own_files = true;
        }
        Some(())
    }

    /// Turns a path in `file` into one from the skill's root. Installers take some paths as relative to the file and
    /// others as relative to where they run, so it is looked for beside the file first, and then in the root.
    fn find_own(&self, file: &str, path: &str) -> Option<String> {
        let candidates = [resolve_relative(file, path), resolve_relative("", path)];
        candidates.iter().flatten().find(|path| self.exists(path)).cloned().or(candidates[0].clone())
    }

    fn exists(&self, path: &str) -> bool {
        self.snapshot.files.iter().any(|file| Path::new(file).starts_with(path))
    }

    fn add_requirements_file(&mut self, file: &str, role: FileRole) -> Result<(), Diagnostic> {
        let Some(text) = declared::read(self.snapshot, file, self.limit)? else { return Ok(()) };
        if !self.files_read.insert((file.into(), role)) {
            return Ok(());
        }
        if self.files_read.len() > MAX_FILES {
            return Err(unreadable(file, None, format!("`-r` and `-c` may bring in at most {MAX_FILES} files")));
        }
        for (number, line) in logical_lines(&text).into_iter().flat_map(split_options) {
            let outside = |path: &str| outside(file, Some(number), path);
            match split_flag(&line) {
                (flag @ ("-r" | "--requirement" | "-c" | "--constraint"), path) => {
                    let included = resolve_relative(file, path)
                        .filter(|included| declared::path(self.snapshot, included).is_some());
                    let role = if matches!(flag, "-c" | "--constraint") { FileRole::Constraints } else { role };
                    self.add_requirements_file(&included.ok_or_else(|| outside(path))?, role)?;
                }
                (flag, location)
                    if is_one_of(flag, &LINK_FLAGS)
                        && let Some(path) = relative_path(location) =>
                {
                    self.add_link_folder(path, file).ok_or_else(|| outside(path))?;
                }
                (flag, _) if is_one_of(flag, &MAIN_INDEX_FLAGS) || is_one_of(flag, &OTHER_SOURCE_FLAGS) => {
                    self.found.indexes.push(format!("{line}\n"));
                }
                ("", constraint) if role == FileRole::Constraints => {
                    _ = self.found.constraints.insert(format!("{constraint}\n"))
                }
                // This names the skill itself, which needs no install, because its directory is importable as it is.
                ("" | "-e" | "--editable", "." | "./") if !file.contains('/') => {}
                // A local package is never installed as editable, since the copy that it would point at is deleted.
                ("" | "-e" | "--editable", requirement) => self.add_requirement(requirement, file, Some(number))?,
                _ => self.found.options.push(format!("{line}\n")),
            }
        }
        Ok(())
    }
}

fn outside(file: &str, line: Option<usize>, path: &str) -> Diagnostic {
    unreadable(file, line, format!("`{path}` is not one of the skill's files"))
}

/// Turns a `path` that is relative to `file` into one from the skill's root. Returns `None` if it leaves the skill.
fn resolve_relative(file: &str, path: &str) -> Option<String> {
    let mut parts: Vec<_> = file.split('/').collect();
    parts.pop();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop()?,
            name => parts.push(name),
        }
    }
    (!path.starts_with('/')).then(|| parts.join("/"))
}

fn parse_toml<T: for<'de> Deserialize<'de>>(text: &str, file: &str, lines_before: usize) -> Result<T, Diagnostic> {
    toml::from_str(text).map_err(|error| {
        let line = error.span().map(|span| text.bytes().take(span.start).filter(|byte| *byte == b'\n').count());
        unreadable(file, line.map(|line| lines_before + line + 1), error.message())
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;

    fn gather<T: AsRef<[u8]>>(files: &[(&str, T)]) -> Result<Dependencies, Diagnostic> {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("scripts")).unwrap();
        for (name, content) in files {
            fs::write(dir.path().join(name), content).unwrap();
        }
        let files = files.iter().map(|(name, _)| name.to_string()).collect();
        read(&Snapshot { dir: dir.path().into(), files, libraries: None }, ByteSize::mib(1))
    }

    #[test]
    fn every_kind_of_declaration_joins_one_list() {
        let declared = gather(&[
            ("requirements.txt", "-e .\nb==1 \\\n  --hash=sha256:00 # why\n-r scripts/more.txt\n-i http://own/simple"),
            ("scripts/more.txt", "-r ../requirements.txt\n--constraint=pins.txt\n-e ./lib\n--pre"),
            ("scripts/pins.txt", "z<2"),
            ("pyproject.toml", "[project]\ndependencies = ['a[x]>=1']\n[tool.ruff]\nline-length = 1"),
            ("scripts/t.py", "#!/bin/python\n# /// script\n# dependencies = [\n#   'c_d',\n#\n# ]\n# ///\n# note"),
        ])
        .unwrap();
        let inputs: Vec<_> = declared.inputs.iter().map(|(_, text)| text).collect();
        let requirements = "--pre\n./scripts/lib\na[x]>=1\nb==1 --hash=sha256:00\nc_d\n";
        assert_eq!(inputs, [requirements, "z<2\n", "-i http://own/simple\n"]);
        let diagnostic = declared.diagnose_failure("No version of C-D==2 suits");
        assert_eq!((diagnostic.file.as_deref(), diagnostic.line), (Some("scripts/t.py"), Some(4)));
    }

    #[test]
    fn the_way_a_file_was_saved_does_not_change_the_key() {
        let key = |content: &[u8]| {
            gather(&[("requirements.txt", content)]).unwrap().key("python".as_ref(), &Snapshot::default())
        };
        let wide: Vec<u8> = "\u{feff}a==1\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [&wide[..], b"\xef\xbb\xbfa==1\r\nb", b"# caf\xe9\n\n b \t# why\na==1\n"] {
            assert_eq!(key(content), key(b"a==1\nb\n"));
        }
        assert_ne!(key(b"a==2\nb\n"), key(b"a==1\nb\n"));
    }

    #[test]
    fn every_spelling_of_a_path_into_the_skill_is_understood() {
        for (line, expected) in [
            ("-f scripts", "--find-links ./scripts\n"),
            ("--find-links=\"./scripts/\"", "--find-links ./scripts\n"),
            ("-f file:.", "--find-links ./scripts\n"),
            ("-f missing", ""),
            ("a.whl[x] ; os_name == 'posix'", "./scripts/a.whl[x] ; os_name == 'posix'\n"),
            ("./scripts/a.whl --hash=sha256:00", "./scripts/a.whl --hash=sha256:00\n"),
            ("a[x] @ file:a.whl", "./scripts/a.whl[x]\n"),
            ("a @ file:///${PROJECT_ROOT}/scripts/a.whl", "./scripts/a.whl\n"),
            ("a @ https://own.example/a.whl", "a @ https://own.example/a.whl\n"),
            ("a @ file:///srv/a.whl", "a @ file:///srv/a.whl\n"),
        ] {
            let declared = gather(&[("scripts/requirements.txt", line), ("scripts/a.whl", "")]).unwrap();
            assert_eq!(declared.inputs[0].1, expected, "{line}");
            assert_eq!(declared.local_folder.is_some(), expected.contains("./scripts"), "{line}");
        }
    }

    #[test]
    fn a_mistake_is_located() {
        for (file, content, line) in [
            ("requirements.txt", "a\n-r ../outside.txt", 2),
            ("requirements.txt", "-r missing.txt", 1),
            ("pyproject.toml", "[project]\ndependencies = 'a'", 2),
            ("pyproject.toml", "[project]\n\ndependencies = ['--pre']", 3),
            ("run.py", "\n# /// script\n# dependencies = [a]\n# ///", 3),
        ] {
            let error = gather(&[(file, content)]).err().unwrap();
            assert_eq!((error.file.as_deref(), error.line), (Some(file), Some(line)), "{}", error.message);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_requirements_file_panics(text in r"(-r|-e|--|requirements\.txt|[-a测 #=./\\\n]){0,12}") {
            if let Ok(declared) = gather(&[("requirements.txt", &text)]) && !declared.packages.is_empty() {
                prop_assert!(declared.diagnose_failure(&text).is_error());
            }
        }
    }
}
