//! The lint that tells the author of an async skill about `calls_per_worker`.

use std::{fs, sync::LazyLock};

use regex::Regex;

use crate::{
    skill::{Diagnostic, ManifestKey, ManifestLines, Skill},
    text::pattern,
};

/// Matches the usual ways to define an async `run`, in Python and in JavaScript.
static ASYNC_RUN: LazyLock<Regex> = LazyLock::new(|| {
    let named = r"\basync\s+(def\s+|function\s+)?run\s*\(|\brun\s*[=:]\s*async\b";
    pattern(&format!(r"{named}|(\bexport\s+default|\bmodule\.exports\s*=)\s*async\b"))
});

/// Reads the skill's entry file, and so blocks. A skill that runs one call at a time anyway has nothing to gain.
pub fn suggest_calls_per_worker(skill: &Skill, lines: &ManifestLines) -> Option<Diagnostic> {
    let entry = skill.entry().filter(|_| skill.function.is_none())?;
    if skill.concurrency_limit() == Some(1) || lines.states(ManifestKey::CallsPerWorker) {
        return None;
    }
    let line = line_of_async_run(&String::from_utf8_lossy(&fs::read(skill.snapshot.dir.join(entry)).ok()?))?;
    let message = "`run` is async, but each worker serves one call at a time and is idle while that call waits";
    let hint = "write `calls_per_worker: 256` in the manifest, or `calls_per_worker: 1` if its calls must not overlap";
    Some(Diagnostic::warning("one-call-per-worker", message).at(entry.to_string_lossy(), Some(line)).hint(hint))
}

fn line_of_async_run(source: &str) -> Option<usize> {
    source.lines().position(|line| ASYNC_RUN.is_match(line)).map(|index| index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_an_async_run_however_it_is_exported() {
        for definition in [
            "async def run(params):",
            "export async function run(params) {",
            "exports.run = async (params) => {",
            "module.exports = { run: async function (params) {",
            "module.exports = { async run(params) {",
            "module.exports = async (params) => {",
            "export default async function (params) {",
        ] {
            assert_eq!(line_of_async_run(&format!("\r\n{definition}")), Some(2), "{definition}");
        }
        assert_eq!(line_of_async_run("async def rerun(x):\nasync def run_all():\ndef run(params):"), None);
    }
}
