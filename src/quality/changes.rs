//! What a new revision does to those who call the old one.

use std::fs;

use serde_json::Value;

use crate::{
    schema::tree,
    skill::{Diagnostic, Key, Places, Skill, is_cases_name},
};

const CHANGELOG: &str = "changelog.md";
/// Bounds the walk through schemas that refer to themselves.
const MAX_COMPARISONS: usize = 10_000;

/// An error for each change that would break a caller, unless the version says so.
pub fn breaking(old: &Skill, new: &Skill, places: &Places) -> Vec<Diagnostic> {
    if major(old).zip(major(new)).is_some_and(|(old, new)| new > old) {
        return Vec::new();
    }
    let roots = [old, new].map(|skill| skill.parameters.visible());
    let mut comparison = Comparison { roots, open: Vec::new(), left: MAX_COMPARISONS, found: Vec::new() };
    comparison.compare(roots, &[]);
    let hint = format!("undo it, or raise the major `version` above {}", old.version.as_deref().unwrap_or("0"));
    let diagnostic = |message| Diagnostic::error("breaking-change", message).hint(&hint);
    let mut found: Vec<_> = (comparison.found.into_iter())
        .map(|(path, change)| places.parameter(diagnostic(format!("`{}` {change}", path.join("."))), &path[0]))
        .collect();
    if !old.is_possible_write() && new.is_possible_write() && new.pipeline().is_none() {
        found.push(places.key(diagnostic("the skill was a read, and no longer is".into()), Key::Readonly));
    }
    found
}

/// Blocking. Whether a change to anything but the cases is announced.
pub fn unannounced(old: &Skill, new: &Skill, places: &Places) -> Option<Diagnostic> {
    // A checkout on Windows may have other line ends.
    let without_returns = |bytes: Vec<u8>| String::from_utf8(bytes).map(|text| text.replace("\r\n", "\n"));
    let contents = |skill: &Skill, is_wanted: &dyn Fn(&str) -> bool| -> Vec<_> {
        let files = skill.snapshot.files.iter().filter(|file| is_wanted(&file.to_lowercase()));
        files.map(|file| (file.clone(), fs::read(skill.snapshot.dir.join(file)).ok().map(without_returns))).collect()
    };
    let differs = |is_wanted: &dyn Fn(&str) -> bool| contents(old, is_wanted) != contents(new, is_wanted);
    if old.revision == new.revision || !differs(&|file| file != CHANGELOG && !is_cases_name(file)) {
        return None;
    }
    let (is_logged, is_single_file) = (differs(&|file| file == CHANGELOG), new.snapshot.files.len() == 1);
    let unversioned = "the content has changed, and `version` has not";
    let diagnostic = match (old.version != new.version, is_logged) {
        _ if is_rollback(old, new) => {
            Diagnostic::error("unversioned-change", "`version` has gone down").hint("raise it")
        }
        (false, false) => {
            Diagnostic::error("unversioned-change", unversioned).hint("raise it, and say why in CHANGELOG.md")
        }
        (false, true) => Diagnostic::warning("unversioned-change", unversioned).hint("raise it"),
        (true, false) if !is_single_file => {
            Diagnostic::warning("no-changelog-entry", "the new version has no changelog entry")
                .hint("say what has changed in a CHANGELOG.md beside the manifest")
        }
        (true, _) => return None,
    };
    Some(places.key(diagnostic, Key::Version))
}

pub fn is_rollback(old: &Skill, new: &Skill) -> bool {
    !numbers(new).is_empty() && numbers(new) < numbers(old)
}

fn numbers(skill: &Skill) -> Vec<u64> {
    let version = skill.version.as_deref().unwrap_or("0").trim_start_matches(['v', 'V']);
    version.split(['.', '-', '+']).take(3).map_while(|number| number.parse().ok()).collect()
}

/// Below 1.0 the minor number is the major one. No version is 0.0.
fn major(skill: &Skill) -> Option<(u64, u64)> {
    match numbers(skill)[..] {
        [] => None,
        [0, minor, ..] => Some((0, minor)),
        [major, ..] => Some((major, 0)),
    }
}

struct Comparison<'a> {
    /// The old one, then the new one, as everywhere here.
    roots: [&'a Value; 2],
    open: Vec<[*const Value; 2]>,
    left: usize,
    found: Vec<(Vec<String>, String)>,
}

impl<'a> Comparison<'a> {
    fn compare(&mut self, pair: [&'a Value; 2], path: &[String]) {
        let pair = [0, 1].map(|side| self.resolve(pair[side], side));
        let ([old, new], addresses) = (pair, pair.map(std::ptr::from_ref));
        if self.left == 0 || self.open.contains(&addresses) {
            return;
        }
        self.left -= 1;
        let [old_types, new_types] = [0, 1].map(|side| self.gather(pair[side], side, types));
        let [old_options, new_options] = [0, 1].map(|side| self.gather(pair[side], side, options));
        let mut report =
            |path: &[String], change: String| self.found.extend((!path.is_empty()).then(|| (path.into(), change)));
        let takes =
            |types: &[Value], old: &Value| types.contains(old) || old == "integer" && types.contains(&"number".into());
        if let Some(now) = new_types.filter(|now| {
            !path.is_empty() && old_types.as_ref().is_none_or(|all| all.iter().any(|old| !takes(now, old)))
        }) {
            return report(
                path,
                format!("was {}, and is now {}", old_types.map_or("anything".into(), |all| listed(&all)), listed(&now)),
            );
        }
        match (old_options, new_options) {
            (Some(mut before), Some(now)) => {
                before.retain(|option| !now.contains(option));
                before.first().into_iter().for_each(|_| report(path, format!("no longer takes {}", listed(&before))));
            }
            (None, Some(now)) => report(path, format!("now takes only {}", listed(&now))),
            (_, None) => {}
        }
        let [old, new] = [0, 1].map(|side| self.without_null([old, new][side], side));
        let mut report = |path: &[String], change: String| self.found.push((path.into(), change));
        let below = |name: &str| [path, &[name.into()]].concat();
        let is_required = |schema: &Value, name: &str| {
            let mut required = schema["required"].as_array().into_iter().flatten();
            required.any(|it| it == name) && schema["properties"][name].get("default").is_none()
        };
        for name in new["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            if is_required(new, name) && !is_required(old, name) {
                report(&below(name), "is now required".into());
            }
        }
        self.open.push(addresses);
        for (name, before) in old["properties"].as_object().into_iter().flatten() {
            match new["properties"].get(name) {
                Some(now) => self.compare([before, now], &below(name)),
                None => self.found.push((below(name), "was removed".into())),
            }
        }
        if let (Some(before), Some(now)) = (old.get("items"), new.get("items")) {
            self.compare([before, now], &below("*"));
        }
        self.open.pop();
    }

    fn resolve(&self, schema: &'a Value, side: usize) -> &'a Value {
        tree::referenced(schema).map_or(schema, |name| &self.roots[side]["$defs"][name])
    }

    /// The other alternative of an "or null", which is how optional values are often written.
    fn without_null(&self, schema: &'a Value, side: usize) -> &'a Value {
        let alternatives = schema.get("anyOf").or(schema.get("oneOf")).and_then(Value::as_array).into_iter().flatten();
        match alternatives.filter(|one| one["type"] != "null").collect::<Vec<_>>()[..] {
            [only] => self.resolve(only, side),
            _ => schema,
        }
    }

    /// What a schema, or all of its alternatives together, allows. `None` is anything.
    fn gather(&self, schema: &'a Value, side: usize, own: fn(&Value) -> Option<Vec<Value>>) -> Option<Vec<Value>> {
        own(schema).or_else(|| {
            let alternatives = schema.get("anyOf").or(schema.get("oneOf"))?.as_array()?;
            let each: Option<Vec<_>> = alternatives.iter().map(|one| own(self.resolve(one, side))).collect();
            Some(each?.concat())
        })
    }
}

fn types(schema: &Value) -> Option<Vec<Value>> {
    let stated = schema.get("type").map(|named| crate::json::one_or_many(named).to_vec());
    let mut all =
        stated.or_else(|| Some(options(schema)?.iter().map(|option| tree::type_of(option).into()).collect()))?;
    all.dedup();
    Some(all)
}

fn options(schema: &Value) -> Option<Vec<Value>> {
    schema["enum"]
        .as_array()
        .cloned()
        .or_else(|| Some(vec![schema.get("const").or((schema["type"] == "null").then_some(&Value::Null))?.clone()]))
}

fn listed(values: &[Value]) -> String {
    crate::text::clip(&values.iter().map(Value::to_string).collect::<Vec<_>>().join(" or "), 200).into()
}
