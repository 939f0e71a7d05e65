//! The files that cases name. A case gives a file parameter a path in the directory of the skill that it calls.

use std::{collections::HashMap, fs, io, path::PathBuf};

use serde_json::Value;

use super::cases::{Case, CaseInput};
use crate::{
    call::Origin,
    envelope::Failure,
    files::{Destination, Files, NewFile},
    skill::{Diagnostic, Skill},
    task::blocking,
    text::clip,
    trust::Mask,
};

/// Where a file that a case names is. Only a file of the skill's snapshot has a place, so no case can read another.
pub fn locate(skill: &Skill, path: &str) -> Result<PathBuf, String> {
    let missing = || format!("`{}` is not a file in the directory of `{}`", clip(path, 100), skill.name);
    skill.snapshot.file(path).ok_or_else(missing)
}

/// Returns a warning for each case of this skill that names a file which the skill does not have.
pub fn missing(skill: &Skill, cases: &[Case]) -> Vec<Diagnostic> {
    let warning = |case: &Case| {
        let mut arguments = match &case.input {
            CaseInput::Arguments(arguments) => arguments.clone(),
            CaseInput::Question(_) => case.expect_arguments.clone()?,
        };
        let problem = skill.parameters.file_paths(&mut arguments).iter().find_map(|path| locate(skill, path).err())?;
        let hint = "put the file there, and give its path from that directory, such as samples/sales.csv";
        Some(Diagnostic::warning("missing-file-in-case", problem).at(&case.file, case.line).hint(hint))
    };
    cases.iter().filter(|case| case.expects(&skill.name)).filter_map(warning).collect()
}

/// Stores the files that the arguments name as the caller's own, and puts their ids in place of their paths. Returns
/// the ids.
pub async fn upload(
    files: &Files,
    origin: &Origin,
    skill: &Skill,
    arguments: &mut Value,
) -> Result<Vec<String>, String> {
    let paths = skill.parameters.file_paths(arguments);
    let (mut new, mut positions) = (Vec::new(), HashMap::new());
    for path in &paths {
        if !positions.contains_key(&**path) {
            let read = read(files, &origin.caller.project, locate(skill, path)?).await;
            new.push(read.map_err(|failure| format!("`{path}` cannot be used: {failure}"))?);
            positions.insert(path.to_string(), new.len() - 1);
        }
    }
    let (owner, hold) = (origin.principal(), files.usual_hold());
    let asked_at = crate::store::now();
    let to =
        Destination { owner, asked_at, invocation_id: None, skill: Some(&skill.name), hold, mask: &Mask::default() };
    let stored = files.save(new, &to).await.map_err(|failure| format!("its files cannot be stored: {failure}"))?;
    for path in paths {
        *path = stored[positions[path]].id.clone();
    }
    Ok(stored.into_iter().map(|file| file.id).collect())
}

async fn read(files: &Files, project: &str, path: PathBuf) -> Result<NewFile, Failure> {
    let mut spool = files.spool(project);
    blocking(move || {
        let unreadable = |error: io::Error| Failure::invalid(format!("{}.", error.kind()));
        spool.copy_from(fs::File::open(&path).map_err(unreadable)?)?;
        NewFile::new(path.file_name().and_then(|name| name.to_str()), None, spool)
    })
    .await
}
