//! The syntax of pip's requirements files and of PEP 723 blocks. Nothing here reads a file.

use std::sync::LazyLock;

use regex::Regex;

use crate::text::{pattern, single_spaced};

pub const MAIN_INDEX_FLAGS: [&str; 3] = ["-i", "--index-url", "--pypi-url"];
pub const LINK_FLAGS: [&str; 2] = ["-f", "--find-links"];
pub const OTHER_SOURCE_FLAGS: [&str; 4] = ["--extra-index-url", "-f", "--find-links", "--trusted-host"];

/// Drops comments and joins continued lines. Each result comes with the number of its first line.
pub fn logical_lines(text: &str) -> Vec<(usize, String)> {
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(^|[ \t])#.*"));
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
    let tidy = |(number, line): (usize, String)| (number, single_spaced(&line));
    lines.into_iter().map(tidy).filter(|(_, line)| !line.is_empty()).collect()
}

/// Splits a line into its options. pip takes several on one line, where an index could hide behind another option.
pub fn split_options((number, line): (usize, String)) -> Vec<(usize, String)> {
    match split_flag(&line).0 {
        "" | "-e" | "--editable" => vec![(number, line)],
        _ => line.replace(" -", "\n-").lines().map(|option| (number, option.into())).collect(),
    }
}

/// Whether pip would read `flag` as one of `flags`. It also accepts the start of a long flag.
pub fn is_one_of(flag: &str, flags: &[&str]) -> bool {
    flags.iter().any(|known| *known == flag || flag.len() > 2 && known.starts_with(flag))
}

/// Splits a line into its flag and the rest. The flag is empty if the line is a plain requirement.
pub fn split_flag(line: &str) -> (&str, &str) {
    let (flag, rest) = match line.as_bytes() {
        [b'-', b'-', ..] => line.split_once([' ', '=']).unwrap_or((line, "")),
        [b'-', letter, ..] if letter.is_ascii() => line.split_at(2),
        _ => ("", line),
    };
    (flag, rest.trim())
}

/// The package that a requirement names.
pub fn name_of(requirement: &str) -> &str {
    let name = requirement.split(|c: char| c.is_whitespace() || "<>=!~;[(".contains(c)).next().unwrap_or_default();
    if name.is_empty() { requirement } else { name }
}

/// Splits a requirement that is a relative path, alone or after `name @`, into that path and its extras, markers and
/// hashes. Returns `None` for a name, a URL or an absolute path.
pub fn split_local(requirement: &str) -> Option<(&str, String)> {
    static NAMED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w.-]+ *(\[[^\]]*\])? *@ *"));
    let named = NAMED.captures(requirement);
    let location = &requirement[named.as_ref().map_or(0, |found| found[0].len())..];
    let (location, rest) = location.split_at(location.find([' ', ';', '[']).unwrap_or(location.len()));
    let is_archive = [".whl", ".tar.gz", ".zip"].iter().any(|end| location.ends_with(end));
    let is_path = location.starts_with('.') || location.starts_with("file:") || location.contains('/') || is_archive;
    let extras = named.and_then(|found| found.get(1)).map_or("", |extras| extras.as_str());
    Some((relative_path(location).filter(|_| is_path)?, format!("{extras}{rest}")))
}

/// The path that a location means, if it is a relative one. It may be in quotes, or be written as a `file:` URL.
pub fn relative_path(location: &str) -> Option<&str> {
    let location = location.trim_matches(['"', '\'']);
    let from_root = ["file:///${PROJECT_ROOT}/", "file://${PROJECT_ROOT}/", "${PROJECT_ROOT}/", "file://./", "file:"];
    let path = from_root.iter().find_map(|prefix| location.strip_prefix(prefix)).unwrap_or(location);
    (!path.starts_with(['/', '$']) && !path.contains(':') && !path.contains(char::is_control)).then_some(path)
}

/// Finds a script's PEP 723 block, and returns the number of the line that opens it and the TOML inside.
pub fn script_block(source: &str) -> Option<(usize, String)> {
    let mut lines = source.lines().map(str::trim_end);
    let opening = lines.position(|line| line == "# /// script")? + 1;
    let comments = lines.map_while(|line| line.strip_prefix('#'));
    let comments: Vec<_> = comments.map(|line| line.strip_prefix(' ').unwrap_or(line)).collect();
    let end = comments.iter().position(|line| *line == "///")?;
    Some((opening, comments[..end].join("\n")))
}
