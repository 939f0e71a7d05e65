//! A collection's `expose`: which functions are served, and with which manifest keys.

use serde_json::Value;

use crate::{
    config::Globs,
    skill::{
        Diagnostic,
        fields::{self, Field, ManifestFields},
        keys::ManifestKey,
    },
    text::{clip, nearest},
};

/// The keys that say what code there is, which is the same for all members.
const REFUSED_KEYS: [ManifestKey; 5] =
    [ManifestKey::From, ManifestKey::Expose, ManifestKey::Run, ManifestKey::Pipeline, ManifestKey::Libraries];

/// One name or glob, and what it says of the functions that it matches.
pub struct Entry<'a> {
    pub pattern: &'a str,
    /// `None` for an exact name.
    glob: Option<Globs>,
    /// The entry's manifest keys, if it has any.
    pub keys: &'a Value,
    hides: bool,
}

pub struct Expose<'a> {
    pub field: Field<'a>,
    /// In the order in which they merge: the globs as they are written, and then the exact names.
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Expose<'a> {
    pub fn read(field: Field<'a>) -> Result<Self, Diagnostic> {
        let invalid = |message: String, below: &[&str]| {
            let hint = r#"write it as in `expose: {"get_*": {readonly: true}, book: {}, purge: false}`"#;
            field.locate(Diagnostic::error("invalid-expose", message).hint(hint), below)
        };
        let bare = |name: &'a Value| Some((name.as_str()?, &Value::Null));
        let written: Option<Vec<_>> = match field.value {
            Value::Object(entries) => Some(entries.iter().map(|(pattern, keys)| (pattern.as_str(), keys)).collect()),
            Value::Array(names) => names.iter().map(bare).collect(),
            Value::String(names) => Some(names.split(',').map(|name| (name, &Value::Null)).collect()),
            _ => None,
        };
        let written = written.ok_or_else(|| invalid("`expose` must map names or globs to keys".into(), &[]))?;
        let entry = |(pattern, keys): (&'a str, &'a Value)| {
            let refuse = |problem: &str| invalid(format!("`{}` {problem}", clip(pattern, 80)), &[pattern]);
            let is_served = if keys.is_object() || keys.is_null() { Some(true) } else { fields::flag(keys) };
            let mut stated = keys.as_object().into_iter().flatten().filter_map(|(key, _)| ManifestKey::of(key));
            if let Some(key) = stated.find(|key| REFUSED_KEYS.contains(key)) {
                return Err(refuse(&format!("cannot have `{}`, since all members have the one source", key.as_str())));
            }
            let glob = pattern.contains(['*', '?', '[', '{']).then(|| Globs::new([pattern.trim()]));
            Ok(Entry {
                pattern,
                glob: glob.transpose().map_err(|error| refuse(&format!("is not a glob: {}", error.kind())))?,
                keys,
                hides: !is_served.ok_or_else(|| refuse("must have manifest keys, `true` or `false`"))?,
            })
        };
        let mut entries = written.into_iter().map(entry).collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(Entry::is_exact);
        Ok(Self { field, entries })
    }

    /// The entries that match a function, in order.
    fn matching(&self, name: &str) -> impl Iterator<Item = &Entry<'a>> {
        self.entries.iter().filter(move |entry| entry.matches(name))
    }

    /// The last entry that matches decides, except that a `"*"` below `"delete_*": false` does not undo it. Only an
    /// exact name serves a function that is not public.
    pub fn serves(&self, name: &str, is_public: bool) -> bool {
        let is_wider = |later: &Entry, hiding: &Entry| !later.is_exact() && later.matches(hiding.pattern);
        let keep = |decided: &'_ Entry<'a>, later: &'_ Entry<'a>| decided.hides && is_wider(later, decided);
        let deciding = self.matching(name).reduce(|it, later| if keep(it, later) { it } else { later });
        deciding.is_some_and(|entry| !entry.hides && (is_public || entry.is_exact()))
    }

    /// Lays the keys of the entries that match a function over the manifest's own.
    pub fn overlay(&self, fields: &mut ManifestFields<'a>, name: &str) {
        self.matching(name).for_each(|entry| self.overlay_entry(fields, entry));
    }

    pub fn overlay_entry(&self, fields: &mut ManifestFields<'a>, entry: &Entry<'a>) {
        fields.overlay(self.field.manifest, Some([self.field.spelled, entry.pattern]), entry.keys);
    }

    /// Reports each entry that matches none of the module's functions, which come with whether each is public. If the
    /// name has a typo, the function that was meant may be served without the entry, so a guard there is an error.
    pub fn unmatched(&self, functions: &[(&str, bool)]) -> Vec<Diagnostic> {
        let is_unmatched = |entry: &&Entry| !functions.iter().any(|(name, _)| entry.matches(name));
        let report = |entry: &Entry| {
            let near = nearest(entry.pattern, functions.iter().map(|(name, _)| *name), 1).pop();
            let is_near_served =
                functions.iter().any(|&(name, public)| Some(name) == near && self.serves(name, public));
            let message = format!("`{}` in `expose` matches nothing", clip(entry.pattern, 80));
            let diagnostic = match entry.has_guard() || entry.hides && is_near_served {
                true => Diagnostic::error("unmatched-entry", format!("{message}, so it would guard nothing")),
                false => Diagnostic::warning("unmatched-entry", message),
            };
            let hint =
                near.map_or("correct the name, or remove the entry".into(), |it| format!("did you mean `{it}`?"));
            self.field.locate(diagnostic.hint(hint), &[entry.pattern])
        };
        self.entries.iter().filter(is_unmatched).take(fields::MAX_PER_SEVERITY).map(report).collect()
    }
}

impl Entry<'_> {
    pub fn is_exact(&self) -> bool {
        self.glob.is_none()
    }

    fn matches(&self, name: &str) -> bool {
        self.glob.as_ref().map_or(self.pattern.trim() == name, |glob| glob.matches(name))
    }

    fn has_guard(&self) -> bool {
        let is_guard = |key: &String| match ManifestKey::of(key) {
            Some(key) => key.is_guard(),
            None => ManifestKey::guard_near(key).is_some(),
        };
        self.keys.as_object().is_some_and(|keys| keys.keys().any(is_guard))
    }
}
