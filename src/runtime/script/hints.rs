//! Explains a script's failure where the cause is something that the gateway could have been told to supply.

use std::sync::LazyLock;

use regex::Regex;

use crate::{runtime::environment::ScriptEnvironment, text::pattern};

/// Only the end of an output is searched, which is where a program says why it stopped.
const SEARCHED_BYTES: usize = 8 * 1024;

// Many scripts catch the failed import, and print the command that would install the package instead.
static MISSING_IN_PYTHON: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"No module named '?(?<name>[\w.]{1,100})|\bpip3? install\b"));
static MISSING_IN_NODE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"Cannot find (?:module|package) '(?<name>(?:[@\w]|\.\./)[\w@./-]{0,100})'|\bnpm (?:install|i)\b")
});

pub fn end_of(output: &str) -> &str {
    &output[output.floor_char_boundary(output.len().saturating_sub(SEARCHED_BYTES))..]
}

/// What to add to the result of a script that exited with an error and printed `outputs`.
pub fn for_failure(script: &str, outputs: [&str; 2], environment: &ScriptEnvironment) -> Option<String> {
    let ends = outputs.map(end_of);
    let advice = [
        (&*MISSING_IN_PYTHON, "requirements.txt or a PEP 723 block", "python"),
        (&*MISSING_IN_NODE, "package.json", "npm"),
    ];
    let missing = advice.into_iter().find_map(|(pattern, file, list)| {
        let found = ends.iter().find_map(|text| pattern.captures(text))?;
        let subject = match found.name("name") {
            Some(name) => format!("The module `{}` is not installed.", name.as_str()),
            None => "A package that the script needs seems not to be installed.".into(),
        };
        Some(format!(
            "{subject} The skill's author can declare its package in {file}, or the gateway's operator can list it \
             for all scripts in the setting `dependencies.base_packages.{list}`. The gateway installs only what is \
             declared or listed. Code that is elsewhere on the mount needs its path under `libraries` in the skill's \
             manifest."
        ))
    });
    let failed_install = environment.failures.first().filter(|_| missing.is_some());
    let failed_install = failed_install.map(|failure| format!("One install has failed: {}.", failure.message));
    let version = environment.python_mismatches.iter().find(|it| it.file.as_deref() == Some(script));
    let version = version.map(|mismatch| format!("This may be the cause: {}.", mismatch.message));
    let sentences: Vec<_> = [missing, failed_install, version].into_iter().flatten().collect();
    (!sentences.is_empty()).then(|| sentences.join(" "))
}
