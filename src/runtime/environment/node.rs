//! Reads what a skill's `package.json` needs at run time.

use std::collections::HashSet;

use bytesize::ByteSize;
use serde_json::{Map, Value, json};

use super::declared::{self, DEPENDENCY_FOLDERS, Dependencies, Ecosystem, Package, Place, line_of, unreadable};
use crate::{
    client,
    skill::{Diagnostic, Snapshot},
};

const DEPENDENCY_LISTS: [&str; 3] = ["dependencies", "optionalDependencies", "peerDependencies"];
const LOCK_FILES: [&str; 2] = ["package-lock.json", "npm-shrinkwrap.json"];
const MAX_LOCK_FILE_SIZE: ByteSize = ByteSize::mib(16);

/// Reads the first `package.json` that lists any package, with the lock files beside it. This blocks.
pub fn read(snapshot: &Snapshot, limit: ByteSize) -> Result<Dependencies, Diagnostic> {
    let mut declared = Dependencies::new(Ecosystem::Node);
    for folder in DEPENDENCY_FOLDERS {
        let file = format!("{folder}package.json");
        let Some(text) = declared::read(snapshot, &file, limit)? else { continue };
        let mut manifest: Map<String, Value> =
            serde_json::from_str(&text).map_err(|error| unreadable(&file, Some(error.line()), &error))?;
        // The other keys are dropped, so that a new version, script or development tool keeps the same environment.
        manifest.retain(|key, _| {
            DEPENDENCY_LISTS.contains(&&**key) || ["overrides", "peerDependenciesMeta"].contains(&&**key)
        });

        for list in DEPENDENCY_LISTS {
            let Some(packages) = manifest.get(list).filter(|packages| !packages.is_null()) else { continue };
            let malformed = || unreadable(&file, line_of(&text, list), format!("`{list}` must map names to versions"));
            for (name, version) in packages.as_object().ok_or_else(malformed)? {
                let version = version.as_str().ok_or_else(malformed)?;
                if is_local(version) {
                    declared.local_folder = Some(folder.into());
                }
                let line = line_of(&text, &format!("\"{name}\""));
                declared.packages.push(Package { name: name.clone(), declared_in: Place::File(file.clone(), line) });
            }
        }
        if !declared.packages.is_empty() {
            if let Some(overrides) = manifest.get_mut("overrides") {
                each_object(overrides, &mut |object| {
                    if object.values().filter_map(Value::as_str).any(is_local) {
                        declared.local_folder = Some(folder.into());
                    }
                });
            }
            manifest.sort_keys();
            declared.inputs.push(("package.json", Value::from(manifest).to_string()));
            for name in LOCK_FILES {
                let lock = format!("{folder}{name}");
                if snapshot.file(&lock).is_some() {
                    declared.inputs.push((name, declared::read_start(snapshot, &lock, MAX_LOCK_FILE_SIZE)?));
                }
            }
            break;
        }
    }
    Ok(declared)
}

/// Whether npm takes a version for the path of a folder or an archive.
fn is_local(version: &str) -> bool {
    let is_archive = [".tgz", ".tar.gz", ".tar"].iter().any(|end| version.ends_with(end)) && !version.contains(':');
    version.starts_with("file:") || version.starts_with('.') || is_archive
}

/// The packages of a plain list, such as `docx` or `@scope/name@^2`. `origin` names the list in an error.
pub fn from_list(list: &[impl AsRef<str>], origin: &'static str) -> Dependencies {
    let (mut declared, mut versions) = (Dependencies::new(Ecosystem::Node), Map::new());
    for entry in list.iter().map(|entry| entry.as_ref().trim()) {
        let at = entry.match_indices('@').map(|(at, _)| at).find(|at| *at > 0);
        let (name, version) = at.map_or((entry, "*"), |at| (&entry[..at], &entry[at + 1..]));
        versions.insert(name.into(), version.into());
        declared.packages.push(Package { name: name.into(), declared_in: Place::List(origin) });
    }
    versions.sort_keys();
    declared.inputs.push(("package.json", json!({"dependencies": versions}).to_string()));
    declared
}

/// A skill's own packages, and those of a list from `from_list` that the skill does not name itself.
pub fn with_base(own: &Dependencies, base: &Dependencies) -> Dependencies {
    if own.packages.is_empty() {
        return base.clone();
    }
    let parse = |declared: &Dependencies| serde_json::from_str::<Value>(&declared.inputs[0].1).unwrap_or_default();
    let (mut merged, mut manifest, versions) = (own.clone(), parse(own), parse(base));
    for package in base.packages.iter().filter(|it| own.packages.iter().all(|own| own.name != it.name)) {
        manifest["dependencies"][&package.name] = versions["dependencies"][&package.name].clone();
        merged.packages.push(package.clone());
    }
    merged.inputs[0].1 = manifest.to_string();
    merged
}

/// Drops the addresses that a lock file has from its author's registry. npm then asks the configured registry for the
/// locked versions, and still checks their checksums. An address stays if a dependency is declared by it.
pub fn forget_registry_urls(inputs: &mut [(&'static str, String)]) {
    let mut parsed: Vec<Option<Value>> = inputs.iter().map(|(_, text)| serde_json::from_str(text).ok()).collect();
    let mut declared_urls = HashSet::new();
    for file in parsed.iter_mut().flatten() {
        each_object(file, &mut |object| {
            let others = object.iter().filter(|(key, _)| *key != "resolved");
            declared_urls.extend(others.filter_map(|(_, value)| http_url(value)).map(String::from));
        });
    }
    for ((name, text), file) in inputs.iter_mut().zip(parsed) {
        let Some(mut file) = file.filter(|_| LOCK_FILES.contains(name)) else { continue };
        each_object(&mut file, &mut |object| {
            object.retain(|key, value| {
                key != "resolved" || http_url(value).is_none_or(|url| declared_urls.contains(url))
            });
        });
        *text = file.to_string();
    }
}

fn http_url(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| url::Url::parse(text).is_ok_and(|url| client::is_web_url(&url)))
}

fn each_object(value: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    if let Value::Object(object) = value {
        visit(object);
        object.values_mut().for_each(|child| each_object(child, visit));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_addresses_that_nothing_declares_are_forgotten() {
        let lock = |from_registry: Value| {
            json!({
                "packages": {
                    "node_modules/a": from_registry,
                    "node_modules/b": {"resolved": "https://own.example/b.tgz", "dependencies": {"c": "http://c.example/"}},
                    "node_modules/c": {"resolved": "http://c.example/"},
                    "node_modules/d": {"resolved": "file:vendor", "dependencies": {"resolved": "^1"}},
                },
                "dependencies": {"e": {"dependencies": {"a": from_registry}}},
            })
            .to_string()
        };
        let package = json!({"dependencies": {"b": "https://own.example/b.tgz"}}).to_string();
        let locked = lock(json!({"resolved": "HTTPS://registry.example/a.tgz", "integrity": "sha512-0"}));
        let mut inputs = [("package.json", package.clone()), ("npm-shrinkwrap.json", locked)];
        forget_registry_urls(&mut inputs);
        assert_eq!(inputs.map(|(_, text)| text), [package, lock(json!({"integrity": "sha512-0"}))]);
    }
}
