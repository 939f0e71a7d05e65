//! Gathers a skill's Python requirements from `requirements.txt`, `pyproject.toml` and PEP 723 blocks into one list.

use std::{
    collections::{BTreeSet, HashSet},
    sync::LazyLock,
};

use bytesize::ByteSize;
use regex::Regex;
use serde::Deserialize;

use super::declared::{self, DEPENDENCY_FOLDERS, Dependencies, Ecosystem, Package, line_of, unreadable};
use crate::{
    program::without_credentials,
    skill::{Diagnostic, Snapshot},
};

// The gathered lines are written to these three files for the installer.
pub const REQUIREMENTS: &str = "skillgate-requirements.txt";
pub const CONSTRAINTS: &str = "skillgate-constraints.txt";
/// This file holds the skill's own choice of indexes. It is not used when the operator has configured a source.
pub const INDEXES: &str = "skillgate-indexes.txt";

const MAIN_INDEX_FLAGS: [&str; 3] = ["-i", "--index-url", "--pypi-url"];
const OTHER_SOURCE_FLAGS: [&str; 4] = ["--extra-index-url", "-f", "--find-links", "--trusted-host"];

/// The most requirements files of one skill, including those that `-r` and `-c` lines bring in.
const MAX_FILES: usize = 64;

/// The `[project]` table of a `pyproject.toml`, or a script's PEP 723 block. TOML errors quote this type's name.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    dependencies: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PyProject {
    project: Metadata,
}

/// Whether the lines of a file ask for packages, or only limit their versions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum FileRole {
    Requirements,
    Constraints,
}

struct RequirementsReader<'a> {
    snapshot: &'a Snapshot,
    limit: ByteSize,
    declared: Dependencies,
    /// The files that have been read. A file may be read once in each role.
    files_read: HashSet<(String, FileRole)>,
    /// These two are sorted, so that the order of the lines does not change the environment's key.
    requirements: BTreeSet<String>,
    constraints: BTreeSet<String>,
    /// These two keep the order in which they were written, because it matters to the installer.
    options: Vec<String>,
    indexes: Vec<String>,
}

/// Reads every declaration of Python packages in the skill. This blocks.
pub fn read(snapshot: &Snapshot, limit: ByteSize) -> Result<Dependencies, Diagnostic> {
    let mut reader = RequirementsReader {
        snapshot,
        limit,
        declared: Dependencies::new(Ecosystem::Python),
        files_read: HashSet::new(),
        requirements: BTreeSet::new(),
        constraints: BTreeSet::new(),
        options: Vec::new(),
        indexes: Vec::new(),
    };
    for folder in DEPENDENCY_FOLDERS {
        reader.add_requirements_file(&format!("{folder}requirements.txt"), FileRole::Requirements)?;
        let file = format!("{folder}pyproject.toml");
        if let Some(text) = declared::read(snapshot, &file, limit)? {
            let parsed: PyProject = parse_toml(&text, &file, 0)?;
            reader.add_metadata(parsed.project, &file, &text)?;
        }
    }
    for file in snapshot.files.iter().filter(|file| file.ends_with(".py")) {
        let text = declared::read_start(snapshot, file, limit)?;
        if let Some((line, block)) = script_block(&text) {
            reader.add_metadata(parse_toml(&block, file, line)?, file, &text)?;
        }
    }

    let RequirementsReader { mut declared, requirements, constraints, options, indexes, .. } = reader;
    declared.inputs = vec![
        (REQUIREMENTS, options.into_iter().chain(requirements).collect()),
        (CONSTRAINTS, constraints.into_iter().collect()),
        (INDEXES, indexes.concat()),
    ];
    Ok(declared)
}

/// Whether the skill names an index in place of the default one.
pub fn names_index(declared: &Dependencies) -> bool {
    let mut lines = declared.inputs.iter().filter(|(name, _)| *name == INDEXES).flat_map(|(_, text)| text.lines());
    lines.any(|line| is_one_of(split_flag(line).0, &MAIN_INDEX_FLAGS))
}

impl RequirementsReader<'_> {
    fn add_metadata(&mut self, metadata: Metadata, file: &str, text: &str) -> Result<(), Diagnostic> {
        for requirement in metadata.dependencies {
            let (line, requirement) = (line_of(text, &requirement), requirement.trim());
            if !requirement.starts_with(char::is_alphanumeric) || requirement.contains(['\n', '\r']) {
                return Err(unreadable(file, line, format!("{requirement:?} is not a requirement such as `rich>=13`")));
            }
            self.add_requirement(requirement, file, line);
        }
        Ok(())
    }

    fn add_requirement(&mut self, requirement: &str, file: &str, line: Option<usize>) {
        let name = requirement.split(|c: char| c.is_whitespace() || "<>=!~;[(".contains(c)).next().unwrap_or_default();
        let name = if name.is_empty() { requirement } else { name };
        self.declared.packages.push(Package { name: without_credentials(name), file: file.into(), line });
        self.requirements.insert(format!("{requirement}\n"));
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
            let outside =
                |path: &str| unreadable(file, Some(number), format!("`{path}` is not one of the skill's files"));
            match split_flag(&line) {
                (flag @ ("-r" | "--requirement" | "-c" | "--constraint"), path) => {
                    let included =
                        resolve_relative(file, path).filter(|included| self.snapshot.file(included).is_some());
                    let role = if matches!(flag, "-c" | "--constraint") { FileRole::Constraints } else { role };
                    self.add_requirements_file(&included.ok_or_else(|| outside(path))?, role)?;
                }
                ("-f" | "--find-links", path) if !path.contains("://") && !path.starts_with('/') => {
                    self.options.push(format!(
                        "--find-links ./{}\n",
                        resolve_relative(file, path).ok_or_else(|| outside(path))?
                    ));
                    self.declared.local_folder = Some(String::new());
                }
                (flag, _) if is_one_of(flag, &MAIN_INDEX_FLAGS) || is_one_of(flag, &OTHER_SOURCE_FLAGS) => {
                    self.indexes.push(format!("{line}\n"));
                }
                ("", constraint) if role == FileRole::Constraints => {
                    _ = self.constraints.insert(format!("{constraint}\n"))
                }
                // This names the skill itself, which needs no install, because its directory is importable as it is.
                ("" | "-e" | "--editable", "." | "./") if !file.contains('/') => {}
                // A local package is never installed as editable, since the copy that it would point at is deleted.
                ("" | "-e" | "--editable", path) if is_local(path) => {
                    let path = resolve_relative(file, path).ok_or_else(|| outside(path))?;
                    self.add_requirement(&format!("./{path}"), file, Some(number));
                    self.declared.local_folder = Some(String::new());
                }
                ("" | "-e" | "--editable", requirement) => self.add_requirement(requirement, file, Some(number)),
                _ => self.options.push(format!("{line}\n")),
            }
        }
        Ok(())
    }
}

/// Drops comments and joins continued lines. Each result comes with the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(^|[ \t])#.*").unwrap());
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    for (index, line) in text.lines().enumerate() {
        let line = COMMENT.replace(line, "");
        let content = line.trim().trim_end_matches('\\');
        match lines.last_mut() {
            Some((_, last)) if continues => last.push_str(&format!(" {content}")),
            _ => lines.push((index + 1, content.into())),
        }
        continues = line.trim_end().ends_with('\\');
    }
    let tidy = |(number, line): (usize, String)| (number, line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.into_iter().map(tidy).filter(|(_, line)| !line.is_empty()).collect()
}

/// Splits a line into its options. pip takes several on one line, where an index could hide behind another option.
fn split_options((number, line): (usize, String)) -> Vec<(usize, String)> {
    match split_flag(&line).0 {
        "" | "-e" | "--editable" => vec![(number, line)],
        _ => line.replace(" -", "\n-").lines().map(|option| (number, option.into())).collect(),
    }
}

/// Whether pip would read `flag` as one of `flags`. It also accepts the start of a long flag.
fn is_one_of(flag: &str, flags: &[&str]) -> bool {
    flags.iter().any(|known| *known == flag || flag.len() > 2 && known.starts_with(flag))
}

/// Splits a line into its flag and the rest. The flag is empty if the line is a plain requirement.
fn split_flag(line: &str) -> (&str, &str) {
    let (flag, rest) = match line.as_bytes() {
        [b'-', b'-', ..] => line.split_once([' ', '=']).unwrap_or((line, "")),
        [b'-', letter, ..] if letter.is_ascii() => line.split_at(2),
        _ => ("", line),
    };
    (flag, rest.trim())
}

/// Whether a requirement is a relative path, rather than a name, a URL or an absolute path.
fn is_local(requirement: &str) -> bool {
    let first = requirement.split([' ', ';']).next().unwrap_or_default();
    let is_path =
        first.starts_with('.') || first.contains('/') || first.ends_with(".whl") || first.ends_with(".tar.gz");
    is_path && !first.starts_with('/') && !first.contains(':')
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

/// Finds a script's PEP 723 block, and returns the number of the line that opens it and the TOML inside.
fn script_block(source: &str) -> Option<(usize, String)> {
    let mut lines = source.lines().map(str::trim_end);
    let opening = lines.position(|line| line == "# /// script")? + 1;
    let comments = lines.map_while(|line| line.strip_prefix('#'));
    let comments: Vec<_> = comments.map(|line| line.strip_prefix(' ').unwrap_or(line)).collect();
    let end = comments.iter().position(|line| *line == "///")?;
    Some((opening, comments[..end].join("\n")))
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
        read(&Snapshot { dir: dir.path().into(), files }, ByteSize::mib(1))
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
        let key = |content: &[u8]| gather(&[("requirements.txt", content)]).unwrap().key("python".as_ref(), "");
        let wide: Vec<u8> = "\u{feff}a==1\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [&wide[..], b"\xef\xbb\xbfa==1\r\nb", b"# caf\xe9\n\n b \t# why\na==1\n"] {
            assert_eq!(key(content), key(b"a==1\nb\n"));
        }
        assert_ne!(key(b"a==2\nb\n"), key(b"a==1\nb\n"));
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
