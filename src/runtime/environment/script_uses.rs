//! Finds which of a skill's scripts import or start which others, since each then needs the others' packages too.
//!
//! It goes by names in the text. A wrong match only adds packages that the skill declares anyway.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use regex::Regex;

use crate::{skill::Snapshot, text::pattern};

/// The scripts that each script names.
pub type Uses<'a> = HashMap<&'a str, Vec<&'a str>>;

/// Matches a Python import statement, with all the lines of a list in brackets, or the name of a script's file.
static MENTION: LazyLock<Regex> = LazyLock::new(|| {
    let statement = r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+[\w.]+[ \t]+)?import[ \t]*(?:\([^)]*\)|[ \t][^\n#;]*)";
    pattern(&format!(r"{statement}|[\w-]+\.(?:py|sh|bash|[cm]?[jt]s)\b|-m[ \t]+[\w.]+"))
});

/// `read` gives the text of a script.
pub fn find<'a>(snapshot: &'a Snapshot, read: impl Fn(&'a str) -> String) -> Uses<'a> {
    let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
    snapshot.scripts().for_each(|script| by_name.entry(import_name(script)).or_default().push(script));
    let named_by = |script| {
        let text = read(script);
        let mentions = MENTION.find_iter(&text).map(|found| found.as_str());
        let words = mentions.flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c)));
        words.filter_map(|word| by_name.get(word)).flatten().copied().collect()
    };
    snapshot.scripts().map(|script| (script, named_by(script))).collect()
}

/// The script itself, then those that it names, then those that they name, and so on.
pub fn reachable<'a>(uses: &Uses<'a>, script: &'a str) -> Vec<&'a str> {
    let (mut found, mut seen, mut next) = (vec![script], HashSet::from([script]), 0);
    while let Some(script) = found.get(next) {
        found.extend(uses.get(script).into_iter().flatten().filter(|used| seen.insert(used)));
        next += 1;
    }
    found
}

/// The file's name without its extension, or its directory's name if it is a package's `__init__.py`.
fn import_name(script: &str) -> &str {
    let path = script.strip_suffix("/__init__.py").unwrap_or(script);
    path.rsplit('/').next().and_then(|file| file.split('.').next()).unwrap_or_default()
}
