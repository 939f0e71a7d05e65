//! Understands the ways in which a `SKILL.md` names its own directory, such as `{baseDir}` and `$SKILL_DIR`.
//!
//! Other agents fill these in, or have a shell do it. A model copies them from the text as they are.

use std::{path::Path, sync::LazyLock};

use regex::{Captures, Regex};

use super::tmp_files;
use crate::{skill::Skill, text::pattern};

/// A variable of a shell or of a template, or some words in angle brackets.
const PLACEHOLDER: &str = r"\$\{\w+\}|\$\w+|\{\{ *[\w.-]+ *\}\}|\{[\w-]+\}|<[\w -]+>|%\w+%";

/// Matches a placeholder where a path can start in an argument: at its start, or after a flag or a separator.
static IN_ARGUMENT: LazyLock<Regex> =
    LazyLock::new(|| pattern(&format!("(?<before>^|^-[[:alpha:]]|[=,:@])(?<name>{PLACEHOLDER})(?<after>/|$)")));
static AT_START: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^(?:{PLACEHOLDER})/")));

/// Matches the names that mean the skill's directory, once they are in lower case and without punctuation.
static SKILL_DIR_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let place = "(base|root)?(dir|directory|root|path|folder|home|location)";
    let skill = "(claude|codex|the|this)?(skill|plugin)";
    pattern(&format!("^(basedir|basedirectory|{skill}{place}|pathto{skill}({place})?)$"))
});

/// The name under which the skill lists the file that `path` means. It is `path` itself if there is no such file.
pub fn bundled_name<'a>(path: &'a str, skill: &Skill) -> &'a str {
    let spellings = spellings(path, skill);
    spellings.into_iter().find(|name| skill.snapshot.file(name).is_some()).unwrap_or(spellings[0])
}

/// The same for a script, which may also be named as a Python module, as in `python -m scripts.report`.
pub fn script_name(path: &str, skill: &Skill) -> String {
    let as_modules = spellings(path, skill).map(|name| format!("{}.py", name.replace('.', "/")));
    let name = bundled_name(path, skill);
    let mut candidates = [name.to_owned()].into_iter().chain(as_modules);
    candidates.find(|name| skill.snapshot.scripts().any(|script| script == name)).unwrap_or_else(|| name.into())
}

/// The path as it is, without a leading placeholder, and without the directory where its author installed the skill.
fn spellings<'a>(path: &'a str, skill: &Skill) -> [&'a str; 3] {
    let after_placeholder = AT_START.find(path).map_or(path, |found| &path[found.end()..]);
    let spellings = [path, after_placeholder, after_own_directory(path, skill).unwrap_or(path)];
    spellings.map(|name| name.strip_prefix("./").unwrap_or(name))
}

/// Makes an argument that names the skill's directory lead to the copy of it in `work_dir`.
pub fn expand(argument: &str, skill: &Skill, work_dir: &Path) -> String {
    let dir = work_dir.to_string_lossy();
    let flag_end = argument.find('=').filter(|_| argument.starts_with('-')).map_or(0, |at| at + 1);
    let (flag, path) = argument.split_at(flag_end);
    // A path such as `~/.claude/skills/pdf/assets/a.txt` could be plain text or a caller's file, so it is changed only
    // where that turns a missing file into one of the skill's.
    if let Some(rest) = after_own_directory(path, skill).map(|rest| rest.trim_end_matches('/'))
        && !path.contains([' ', ':'])
        && skill.snapshot.files.iter().any(|file| !rest.is_empty() && Path::new(file).starts_with(rest))
        && leads_nowhere(path, skill, work_dir)
    {
        return format!("{flag}{dir}/{rest}");
    }
    let fill_in = |found: &Captures| match means_skill_dir(&found["name"], skill) {
        true => format!("{}{dir}{}", &found["before"], &found["after"]),
        false => found[0].to_owned(),
    };
    IN_ARGUMENT.replace_all(argument, fill_in).into_owned()
}

/// Whether a path has no meaning of its own in this run, so that it can only be where the skill was once installed.
fn leads_nowhere(path: &str, skill: &Skill, work_dir: &Path) -> bool {
    let is_missing = |name: &str| work_dir.join(name).symlink_metadata().is_err();
    match path.split('/').find(|part| *part != ".").unwrap_or_default() {
        "" => {
            let mut declared = skill.permissions.read.iter().chain(&skill.permissions.write);
            path.contains("/skills/")
                && !path.starts_with(tmp_files::PREFIX)
                && !Path::new(path).starts_with(work_dir)
                && !declared.any(|dir| Path::new(path).starts_with(dir))
        }
        ".." => is_missing(path),
        first => is_missing(first),
    }
}

/// Makes the paths in `text` that lead into one of the `earlier` working directories lead into `work_dir`.
pub fn relocate(text: &str, earlier: &[String], work_dir: &Path) -> String {
    let Some(old) = earlier.iter().find(|old| text.contains(&format!("{old}/")) || text.ends_with(*old)) else {
        return text.into();
    };
    let new = work_dir.to_string_lossy();
    let moved = |part: &str| part.replace(&format!("{old}/"), &format!("{new}/"));
    text.strip_suffix(old).map_or_else(|| moved(text), |start| moved(start) + &new)
}

/// Whether a placeholder stands for the skill's directory. It may use the skill's name, as `<pdf-path>` does.
fn means_skill_dir(placeholder: &str, skill: &Skill) -> bool {
    let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let name = letters(placeholder);
    SKILL_DIR_NAME.is_match(&name) || SKILL_DIR_NAME.is_match(&name.replacen(&letters(short_name(skill)), "skill", 1))
}

/// What follows a directory with the skill's name, as in `$CODEX_HOME/skills/pdf/scripts/a.py`.
fn after_own_directory<'a>(path: &'a str, skill: &Skill) -> Option<&'a str> {
    let own = format!("{}/", short_name(skill));
    path.split_once(&format!("/{own}")).map(|(_, rest)| rest).or_else(|| path.strip_prefix(&own))
}

pub fn short_name(skill: &Skill) -> &str {
    skill.name.rsplit(':').next().unwrap_or_default()
}
