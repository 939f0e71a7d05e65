//! Keeps the files of a caller, and those of an earlier run, from running as the skill's own code.
//!
//! One script may start another by its relative path, which leads to the working directory. The second then has the
//! skill's secrets and permissions, so it must be the skill's file, and must import no other that lies beside it.

use std::{collections::HashSet, fs, io::Read, path::Path};

use super::{Listing, work_dir::ancestors};
use crate::{
    envelope::{Code, Failure},
    skill::{Language, Skill},
    text::is_in,
};

/// An interpreter loads files with these extensions, beside those of the scripts' own languages.
const LOADED_EXTENSIONS: &str = "pyc pyw pyd so pth node wasm jsx tsx";
/// Files and directories with these names change what Node loads.
const LOADED_NAMES: &str = "node_modules package.json tsconfig.json jsconfig.json";
/// The source files in these directories are there to be copied and edited, for which a link will not do.
const TEMPLATE_DIRS: &str = "assets templates template examples references";

/// How one run's working directory is to hold the skill's scripts.
#[derive(Default)]
pub struct Protection {
    /// Whether any file that is not the skill's could be loaded as code.
    pub has_foreign_code: bool,
    /// The scripts that are links into the snapshot. Python and Node look for imports beside a link's target.
    pub linked: HashSet<String>,
    /// The first script that the earlier run changed, and that this run has as the skill does.
    restored: Option<String>,
}

impl Protection {
    /// Refuses a given file, or one of another skill's run, that would replace a script. Takes the same skill's changes
    /// to its scripts out of `earlier`, since a refusal would end a chain for as little as a `chmod`. This blocks.
    pub fn plan(skill: &Skill, given: &HashSet<String>, earlier: &mut Listing) -> Result<Self, Failure> {
        if given.is_empty() && earlier.file_names().next().is_none() {
            return Ok(Self::default());
        }
        let scripts: Vec<_> = skill.snapshot.files.iter().map(String::as_str).filter(|it| runs(skill, it)).collect();
        let places: HashSet<_> = scripts.iter().flat_map(|script| ancestors(script).chain([*script])).collect();
        let replaced_by = |name: &str| {
            places.contains(name).then(|| scripts.iter().find(|script| Path::new(script).starts_with(name))).flatten()
        };
        let of_other_skill = earlier.file_names().filter(|_| earlier.skill != skill.name);
        if let Some(script) = given.iter().map(String::as_str).chain(of_other_skill).find_map(replaced_by) {
            let message = format!("A file would replace the skill's own `{script}`. Give it another path.");
            return Err(Failure::new(Code::InvalidArguments, message));
        }
        let restored = earlier.file_names().find_map(replaced_by).map(|script| (*script).to_owned());
        earlier.files.retain(|file| !places.contains(&*file.name));
        earlier.links.retain(|(name, _)| !places.contains(&**name));
        earlier.deleted.retain(|name| restored.is_none() || !places.contains(&**name));

        // For `require("./a")`, Node tries the files `a` and `a.json` before `a.js` or `a/index.js`.
        let stems: HashSet<_> = places.iter().map(|place| without_extension(place)).collect();
        let is_loadable = |name: &&str| is_code(name) || stems.contains(name.strip_suffix(".json").unwrap_or(name));
        let files = given.iter().chain(earlier.files.iter().map(|file| &file.name)).map(String::as_str);
        let links = earlier.links.iter().map(|(name, _)| name.as_str());
        let code: Vec<_> = files.filter(is_loadable).chain(links).collect();
        let dirs_with_code: HashSet<_> = code.iter().flat_map(|name| ancestors(name)).collect();
        let needs_link = |script: &&str| {
            let is_template = ancestors(script).next().is_some_and(|top| is_in(TEMPLATE_DIRS, top));
            !code.is_empty() && (!is_template || ancestors(script).any(|dir| dirs_with_code.contains(dir)))
        };
        let linked = scripts.iter().copied().filter(needs_link).map(String::from).collect();
        Ok(Self { has_foreign_code: !code.is_empty(), linked, restored })
    }

    pub fn note(&self) -> Option<String> {
        let script = self.restored.as_ref()?;
        Some(format!(
            "The earlier run changed `{script}`, but a run always starts with the skill's own scripts. Keep an edited \
             script under another name."
        ))
    }
}

/// Whether a bundled file is a script, by its extension or else by its `#!` line.
fn runs(skill: &Skill, name: &str) -> bool {
    let has_interpreter_line = || {
        let mut start = [0; 2];
        let read = fs::File::open(skill.snapshot.dir.join(name)).and_then(|mut file| file.read_exact(&mut start));
        read.is_ok() && start == *b"#!"
    };
    Language::of(name).is_some() || Path::new(name).extension().is_none() && has_interpreter_line()
}

fn is_code(name: &str) -> bool {
    let extension = Path::new(name).extension().and_then(|extension| extension.to_str());
    Language::of(name).is_some()
        || extension.is_some_and(|extension| is_in(LOADED_EXTENSIONS, extension))
        || name.split('/').any(|part| is_in(LOADED_NAMES, part))
}

fn without_extension(name: &str) -> &str {
    name.rsplit_once('.').filter(|(_, extension)| !extension.contains('/')).map_or(name, |(stem, _)| stem)
}
