//! A collection's `from`, which names the module whose functions it serves.

use serde_json::Value;

use crate::{
    skill::{Diagnostic, Language, Run, Snapshot, fields::Field, keys, run},
    text::clip,
};

/// What the members' workers import. For Python that may be a module's name in place of a file.
pub fn read(field: &Field, snapshot: &Snapshot) -> Result<Run, Diagnostic> {
    let invalid = |message: String| {
        let hint = "write it as in `from: {python: trips.py}` or `from: {node: tools.ts}`";
        field.locate(Diagnostic::error("invalid-from", message).hint(hint), &[])
    };
    let (language, module) = match field.value {
        Value::String(file) if Language::of(file) == Some(Language::Node) => ("node".into(), Some(file.as_str())),
        Value::String(module) => ("python".into(), Some(module.as_str())),
        Value::Object(block) if block.len() == 1 => {
            block.iter().map(|(key, module)| (keys::fold(key), module.as_str())).next().expect("it has one key")
        }
        _ => return Err(invalid("`from` takes one of `python` and `node`".into())),
    };
    let find = |file: &str| run::bundled(snapshot, file).map_err(|missing| field.locate(missing, &[]));
    match (language.as_str(), module.map(|module| module.trim().trim_end_matches('/'))) {
        ("python", Some(module)) => {
            let package = find(&format!("{module}/__init__.py"));
            let is_name = !module.ends_with(".py")
                && module
                    .split('.')
                    .all(|part| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_'));
            Ok(Run::Python(package.or_else(|_| if is_name { Ok(module.into()) } else { find(module) })?.into()))
        }
        ("node", Some(file)) => Ok(Run::Node(find(file)?.into())),
        ("python" | "node", None) => Err(invalid(format!("`from.{language}` must be the name of a module's file"))),
        (other, _) => Err(invalid(format!("`{}` is not a key of `from`", clip(other, 80)))),
    }
}
