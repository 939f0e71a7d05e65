//! Explains what the sandbox has denied a process, and which grant would allow it.
//!
//! The kernel tells only the process, so this goes by what the process printed. Each path found there is checked against
//! the skill's rules, so that nothing is blamed on the sandbox which a file's mode or a service has refused.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Component, Path, PathBuf},
};

use rustix::fs::Access;

use super::{
    Sandbox,
    denial_text::{self, RefusedPath},
    namespaces::Namespaces,
    paths::{self, GrantedPaths},
    private_dirs::{self, SHARED_MEMORY},
};
use crate::{
    config::Config,
    envelope::Code,
    executor::Outcome,
    skill::{Run, Skill},
    task::off_async_threads,
};

const OWN_PLACES: &str = "Write to `data_dir` (`SKILL_DATA_DIR`), or to the temporary directory (`TMPDIR`).";
const CHROMIUM_FLAG: &str =
    "Chromium cannot set up its own sandbox inside the gateway's. Start it with `--no-sandbox`.";

/// The rules that one process of a skill ran under.
struct Rules<'a> {
    sandbox: &'a Sandbox,
    config: &'a Config,
    skill: &'a Skill,
    project: Option<&'a str>,
    granted: GrantedPaths,
}

impl Sandbox {
    /// Says in a few sentences what the sandbox denied, and how to allow it. `text` is the error or the error output of
    /// a process that has failed, and `project` is `None` for the import check. Returns `None` if the text shows nothing
    /// that the sandbox denied.
    pub fn explain_denial(&self, skill: &Skill, project: Option<&str>, text: &str) -> Option<String> {
        if !self.confinement.enabled {
            return None;
        }
        if denial_text::shows_chromium_without_sandbox(text) {
            return Some(CHROMIUM_FLAG.into());
        }
        let config = &self.settings.config();
        let rules = Rules { sandbox: self, config, skill, project, granted: GrantedPaths::of(config, skill, project) };
        off_async_threads(text.len(), || {
            let of_path = || denial_text::refused_paths(text).find_map(|refused| rules.explain_path(&refused));
            rules.explain_lack_of_namespaces(text).or_else(of_path).or_else(|| rules.explain_socket(text))
        })
    }

    /// Adds the explanation of a denial to the message of a call that has failed.
    pub fn explain_outcome(&self, skill: &Skill, project: &str, mut outcome: Outcome) -> Outcome {
        if let Err(failure) = &mut outcome.result
            && matches!(failure.code, Code::SkillError | Code::SkillCrashed)
            && let Some(explanation) =
                self.explain_denial(skill, Some(project), &format!("{}\n{}", outcome.logs, failure.message))
        {
            failure.message = format!("{}. {explanation}", failure.message.trim_end().trim_end_matches('.'));
        }
        outcome
    }
}

impl Rules<'_> {
    fn explain_path(&self, refused: &RefusedPath) -> Option<String> {
        let (named, config) = (Path::new(refused.path), self.config);
        // A script runs in a directory of its own, where nothing is denied.
        if named.is_relative() && matches!(self.skill.run, Run::Instructions(_)) {
            return None;
        }
        if named.starts_with("/proc") && !refused.is_missing {
            return self.explain_proc(named);
        }
        let (path, existing) = resolve(&self.skill.snapshot.dir.join(named))?;
        let is_in = |dirs: &[PathBuf]| dirs.iter().any(|dir| path.starts_with(dir));
        if refused.is_missing && !self.is_covered(&path, &existing) {
            return None;
        }
        let denied = format!("The sandbox denied access to `{}`", refused.path);
        if path.starts_with(self.skill.snapshot.root()) {
            // A bundled file can also be refused because it is run without the right mode.
            let if_written = format!("The skill's own files are read-only, so it cannot write `{}`.", refused.path);
            return (!refused.is_missing).then(|| format!("{if_written} {OWN_PLACES}"));
        }
        let private = paths::private(config);
        if is_in(&private) {
            let explanation = format!("{denied}. It is among the gateway's own files, which no grant opens.");
            return (!refused.is_missing).then(|| format!("{explanation} {OWN_PLACES}"));
        }
        if self.covered_dirs().any(|dir| existing == dir) {
            return None;
        }
        if private_dirs::on_machine().iter().any(|(dir, _)| existing == *dir) {
            return Some(self.explain_shared_dir(&denied, &existing));
        }
        if private.iter().any(|private| private.starts_with(&existing)) {
            let dir = existing.display();
            let why = format!("`{dir}` holds the gateway's own files, so a grant opens only what is already in it");
            return (!refused.is_missing)
                .then(|| format!("{denied}. {why}. Use a directory inside it, and grant that."));
        }
        if is_in(&self.granted.write) && self.project.is_some() {
            return None;
        }

        let system: Vec<_> = paths::system().filter_map(|path| fs::canonicalize(path).ok()).collect();
        let is_socket = fs::metadata(&path).is_ok_and(|file| file.file_type().is_socket());
        let is_readable = is_in(&system) || is_in(&self.granted.read);
        let is_write = refused.is_write || path != existing || is_socket || is_readable;
        // No grant helps where the file's mode keeps the gateway's user out.
        rustix::fs::access(&existing, if is_write { Access::WRITE_OK } else { Access::READ_OK }).ok()?;
        if is_write && self.project.is_none() {
            return Some(format!("{denied}. Code that runs at import may only read granted paths, so write in `run`."));
        }
        Some(match is_write {
            true => format!("{denied}. To allow it, {}.", self.grant(&existing, true)),
            false => format!(
                "{denied}. To allow reading it, {}. For writing, use `write` in place of `read`, and `write: true`.",
                self.grant(&existing, false)
            ),
        })
    }

    fn covered_dirs(&self) -> impl Iterator<Item = PathBuf> {
        self.sandbox.covered_dirs(&self.granted).into_iter().map(|(dir, _)| dir)
    }

    /// Whether a path is missing only because the process has its own temporary directory over the machine's. That is
    /// so if the machine has the path, or the directory that it would be made in.
    fn is_covered(&self, path: &Path, existing: &Path) -> bool {
        let is_on_machine = path == existing || path.parent() == Some(existing);
        // A script keeps its own work in `/tmp`, so a path there means the machine's only if the manifest declares it.
        let means_machine = !matches!(self.skill.run, Run::Instructions(_))
            || paths::declared(self.skill).filter_map(|(dir, _)| resolve(dir)).any(|(dir, _)| path.starts_with(dir));
        is_on_machine
            && means_machine
            && !self.granted.contain(path)
            && self.covered_dirs().any(|dir| path.starts_with(dir))
    }

    fn explain_proc(&self, path: &Path) -> Option<String> {
        let process = path.iter().nth(2).and_then(|name| name.to_str()).unwrap_or_default();
        let denied = format!("The sandbox denied access to `{}`", path.display());
        if self.sandbox.namespaces.as_ref().is_some_and(Namespaces::has_own_proc) {
            None
        } else if process.ends_with("self") || process.parse::<u32>().is_ok() {
            let grant = self.grant(Path::new("/proc"), false);
            Some(format!(
                "{denied}, because this system cannot give a skill its own `/proc` (see `sandbox.gaps`). To open the \
                 machine's, with every process's command line, {grant}."
            ))
        } else {
            Some(format!("{denied}. To allow it, {}.", self.grant(path, false)))
        }
    }

    fn explain_shared_dir(&self, denied: &str, dir: &Path) -> String {
        let explanation = format!("{denied}, because this skill has no private `{}`. Use `TMPDIR`.", dir.display());
        if paths::private(self.config).iter().any(|private| private.starts_with(dir)) {
            return explanation;
        }
        format!("{explanation} Or, to share the machine's with other programs, {}.", self.grant(dir, true))
    }

    fn explain_lack_of_namespaces(&self, text: &str) -> Option<String> {
        let shared_memory = Path::new(SHARED_MEMORY);
        if self.sandbox.namespaces.is_some() {
            None
        } else if denial_text::shows_denied_shared_memory(text) && !self.granted.contain(shared_memory) {
            Some(format!(
                "The sandbox denied shared memory, because this system cannot give a skill its own `{SHARED_MEMORY}` \
                 (see `sandbox.gaps`). Use threads. Or, to share the machine's with other programs, {}.",
                self.grant(shared_memory, true)
            ))
        } else if denial_text::shows_denied_terminal(text) {
            Some(format!(
                "The sandbox denied a terminal, because this system cannot give a skill its own (see `sandbox.gaps`). \
                 To open all of the machine's, {}. Do the same for `/dev/ptmx`.",
                self.grant(Path::new("/dev/pts"), true)
            ))
        } else {
            None
        }
    }

    fn explain_socket(&self, text: &str) -> Option<String> {
        let is_socket = denial_text::shows_denied_socket(text);
        let allows_unix = self.sandbox.kernel.allows_unix_sockets(!self.granted.write.is_empty());
        let is_unix = text.contains("AF_UNIX") || text.contains("multiprocessing");
        if !self.skill.permissions.network && !is_unix && (is_socket || denial_text::shows_failed_connection(text)) {
            Some(
                "The sandbox denied the network. To allow it, set `permissions: {network: true}` in the manifest."
                    .into(),
            )
        } else if is_socket && allows_unix {
            Some(format!(
                "The sandbox denies another program's Unix socket. To allow the one at PATH, {}.",
                self.grant(Path::new("PATH"), true)
            ))
        } else if is_socket {
            Some(format!(
                "The sandbox denied a Unix socket. This kernel cannot tell a skill's own sockets from others, so any \
                 grant for writing allows them all. For one that opens no file, {}.",
                self.grant(Path::new("/dev/null"), true)
            ))
        } else {
            None
        }
    }

    /// Words the two entries that open a path, or the one of them that is missing.
    fn grant(&self, path: &Path, write: bool) -> String {
        let (quoted, name) = (serde_json::Value::from(path.to_string_lossy()), &self.skill.name);
        let list = if write { "write" } else { "read" };
        let declare = format!("`permissions: {{{list}: [{quoted}]}}` to the skill's manifest");
        let grant =
            format!("`{{path: {quoted}, write: {write}, skills: [{name:?}]}}` to the gateway's `sandbox.paths`");
        let is_declared = paths::declared(self.skill).any(|(declared, writes)| {
            (writes || !write) && fs::canonicalize(declared).is_ok_and(|declared| declared == path)
        });
        match paths::granted(self.config, self.skill, self.project, path, write) {
            Some(_) => format!("add {declare}"),
            None if is_declared => format!("add {grant}"),
            None => format!("add {declare}, and {grant}"),
        }
    }
}

/// Resolves the links in a path that need not exist. Returns it, and its longest start that does exist.
fn resolve(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let (start, existing) = path.ancestors().find_map(|start| Some((start, fs::canonicalize(start).ok()?)))?;
    let rest = path.strip_prefix(start).ok()?;
    let is_plain = rest.components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| (existing.components().chain(rest.components()).collect(), existing.clone()))
}
