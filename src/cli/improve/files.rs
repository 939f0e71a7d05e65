//! Finds the file of the checkout in which a change belongs, and edits a copy of it in memory.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    manifest,
    proposal::{Change, Proposal},
};
use crate::{
    catalog::Catalog,
    cli::print,
    config::Config,
    skill::{Diagnostic, ManifestKey, ManifestLines, Skill},
};

const NEW_CASES_FILE: &str = "evals.yaml";

/// The person's skills, as they were when they were loaded.
pub struct Checkout {
    pub catalog: Arc<Catalog>,
    pub config: Arc<Config>,
    /// The directories of skills, as absolute paths.
    pub roots: Vec<PathBuf>,
}

/// The edited files by their source, which is a skill's directory or its only file, and then by their paths.
pub type EditedFiles = BTreeMap<PathBuf, BTreeMap<PathBuf, EditedFile>>;

#[derive(Clone)]
pub struct EditedFile {
    /// A new file has no text before.
    pub before: Option<String>,
    pub after: String,
}

impl Checkout {
    pub fn new(catalog: Arc<Catalog>, config: Arc<Config>) -> io::Result<Self> {
        let roots = config.skills.iter().map(std::path::absolute).collect::<io::Result<_>>()?;
        Ok(Self { catalog, config, roots })
    }

    pub fn source_of(&self, skill: &Skill) -> PathBuf {
        self.catalog.find(&skill.name).map(|entry| PathBuf::from(&entry.path)).unwrap_or_default()
    }

    /// Adds all of a proposal's changes to `files`, or none. The error says why they cannot be written.
    pub fn write(&self, proposal: &Proposal, files: &mut EditedFiles) -> Result<(), String> {
        let (skill, source) = (&proposal.skill, self.source_of(&proposal.skill));
        if !self.roots.iter().any(|root| source.starts_with(root)) {
            return Err("it comes from a git source; name a checkout of that with --skills".into());
        }
        let mut edited = files.get(&source).cloned().unwrap_or_default();
        for change in &proposal.changes {
            let name = self.file_for(change, skill, &source)?;
            let path = directory_of(&source).join(&name);
            let refusal =
                |why: String| format!("{} cannot be patched: {why}", print::path(&path.to_string_lossy(), None));
            if path.is_symlink() {
                return Err(refusal("it is a link, to a file that other skills may share".into()));
            }
            // The text comes from the snapshot that was evaluated, so the patch does not apply to a later edit by mistake.
            let before =
                skill.snapshot.file(&name).map(fs::read_to_string).transpose().map_err(|it| refusal(it.to_string()))?;
            let file =
                edited.entry(path.clone()).or_insert(EditedFile { after: before.clone().unwrap_or_default(), before });
            file.after =
                manifest::write(change, skill, &name, &file.after, self.config.limits.nesting).map_err(refusal)?;
        }
        files.insert(source, edited);
        Ok(())
    }

    /// The name of the file in which the change belongs. Of a skill's two manifests, it is the one whose key counts.
    fn file_for(&self, change: &Change, skill: &Skill, source: &Path) -> Result<String, String> {
        let key = match change {
            Change::Case(_) if !source.is_dir() => return Err("a skill in a single file has no `evals.yaml`".into()),
            Change::Case(_) => return Ok(skill.cases_file().unwrap_or(NEW_CASES_FILE).into()),
            _ if skill.function.is_some() => ManifestKey::Expose,
            Change::Scene(_) => ManifestKey::ApplicableScenes,
            Change::NegativeExample(_) => ManifestKey::NegativeExamples,
            Change::Description(_) => ManifestKey::Description,
            Change::ParameterExample { .. } | Change::ParameterDescription { .. } => ManifestKey::Parameters,
        };
        let located = ManifestLines::of(skill, &self.config.limits).key(Diagnostic::warning("", ""), key);
        located.file.ok_or_else(|| "its manifest cannot be read".into())
    }
}

/// The directory to which the names of a source's files are relative.
pub fn directory_of(source: &Path) -> &Path {
    source.parent().filter(|_| !source.is_dir()).unwrap_or(source)
}
