//! Reads what a skill's `package.json` needs at run time.

use bytesize::ByteSize;
use serde_json::{Map, Value};

use super::declared::{self, Declared, Ecosystem, FOLDERS, Package, line_of, unreadable};
use crate::skill::{Diagnostic, Snapshot};

const LISTS: [&str; 3] = ["dependencies", "optionalDependencies", "peerDependencies"];
const LARGEST_LOCK_FILE: ByteSize = ByteSize::mib(16);

/// Blocking. Takes the first `package.json` that lists anything.
pub fn read(snapshot: &Snapshot, limit: ByteSize) -> Result<Declared, Diagnostic> {
    let mut declared = Declared::new(Ecosystem::Node);
    for folder in FOLDERS {
        let file = format!("{folder}package.json");
        let Some(text) = declared::read(snapshot, &file, limit)? else { continue };
        let mut manifest: Map<String, Value> =
            serde_json::from_str(&text).map_err(|error| unreadable(&file, Some(error.line()), &error))?;
        // So that a new version, script or development tool does not make a new environment.
        manifest.retain(|key, _| LISTS.contains(&&**key) || ["overrides", "peerDependenciesMeta"].contains(&&**key));

        for list in LISTS {
            let Some(packages) = manifest.get(list).filter(|packages| !packages.is_null()) else { continue };
            let malformed = || unreadable(&file, line_of(&text, list), format!("`{list}` must map names to versions"));
            for (name, version) in packages.as_object().ok_or_else(malformed)? {
                let version = version.as_str().ok_or_else(malformed)?;
                if version.starts_with("file:") || version.starts_with('.') {
                    declared.local_folder = Some(folder.into());
                }
                let line = line_of(&text, &format!("\"{name}\""));
                declared.packages.push(Package { name: name.clone(), file: file.clone(), line });
            }
        }
        if !declared.packages.is_empty() {
            manifest.sort_keys();
            declared.inputs.push(("package.json", Value::from(manifest).to_string()));
            let lock = format!("{folder}package-lock.json");
            if snapshot.file(&lock).is_some() {
                declared.inputs.push(("package-lock.json", declared::read_start(snapshot, &lock, LARGEST_LOCK_FILE)?));
            }
            break;
        }
    }
    Ok(declared)
}
