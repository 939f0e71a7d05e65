//! Reads the keys of the `from` of an MCP server or an OpenAPI service, and checks their templates.

use serde_json::{Map, Value};

use crate::{
    principal::CONTEXT_FIELDS,
    skill::{Diagnostic, fields::Field, keys},
    template::Template,
    text::clip,
};

pub struct SourceBlock<'a> {
    pub field: &'a Field<'a>,
    /// The key of `from` that holds the block, unless it is `from` itself.
    parent: Option<&'a str>,
    /// The entries that have not been read yet.
    entries: Vec<(&'a str, &'a Value)>,
    pub hint: &'static str,
    /// Whether templates may use `context.data_dir`.
    pub has_data_dir: bool,
    /// The secrets that the templates so far use.
    pub secrets: Vec<String>,
}

impl<'a> SourceBlock<'a> {
    pub fn new(field: &'a Field, parent: Option<&'a str>, block: &'a Value, hint: &'static str) -> Self {
        let entries = block.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let entries = entries.map(|(key, value)| (key.as_str(), value)).collect();
        Self { field, parent, entries, hint, has_data_dir: false, secrets: Vec::new() }
    }

    pub fn invalid(&self, message: impl Into<String>, below: &[&str]) -> Diagnostic {
        let path: Vec<_> = self.parent.iter().chain(below).copied().collect();
        self.field.locate(Diagnostic::error("invalid-from", message).hint(self.hint), &path)
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.entries.iter().position(|(spelled, _)| keys::fold(spelled) == keys::fold(key))
    }

    pub fn has(&self, key: &str) -> bool {
        self.position(key).is_some()
    }

    pub fn take(&mut self, key: &str) -> Option<(&'a str, &'a Value)> {
        self.position(key).map(|position| self.entries.remove(position))
    }

    /// The key's value, if it is stated. It is an error if `reader` can make no sense of it.
    pub fn read<T>(
        &mut self,
        key: &str,
        accepted: &str,
        reader: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, Diagnostic> {
        let Some((spelled, value)) = self.take(key) else { return Ok(None) };
        reader(value).map(Some).ok_or_else(|| self.invalid(format!("`{key}` must be {accepted}"), &[spelled]))
    }

    pub fn template(&mut self, key: &str) -> Result<Option<String>, Diagnostic> {
        let text = self.read(key, "text", |value| Some(value.as_str()?.trim().to_owned()))?;
        text.iter().try_for_each(|text| self.check_template(key, text))?;
        Ok(text)
    }

    /// YAML reads a template without quotes as a mapping, which is the likely mistake here.
    pub fn mapping(&mut self, key: &str) -> Result<Map<String, Value>, Diagnostic> {
        let is_flat = |values: &&Map<_, _>| !values.values().any(|value: &Value| value.is_object() || value.is_array());
        let accepted = "a mapping of names to text, with quotes around any `{{ }}`";
        Ok(self.read(key, accepted, |value| value.as_object().filter(is_flat).cloned())?.unwrap_or_default())
    }

    pub fn templates(&mut self, key: &str) -> Result<Map<String, Value>, Diagnostic> {
        let mapping = self.mapping(key)?;
        mapping.values().filter_map(Value::as_str).try_for_each(|text| self.check_template(key, text))?;
        Ok(mapping)
    }

    /// A session serves many calls, and a list is read without any, so a template can use only the operator's values.
    /// Only a header, which each request has anew, can also tell who is asking.
    pub fn check_template(&mut self, key: &str, text: &str) -> Result<(), Diagnostic> {
        let template =
            Template::compile(text).map_err(|error| self.invalid(format!("`{key}` is wrong: {error}"), &[key]))?;
        for variable in template.variables() {
            match variable.split('.').collect::<Vec<_>>()[..] {
                ["secrets", name, ..] if self.secrets.iter().any(|known| known == name) => {}
                ["secrets", name, ..] => self.secrets.push(name.into()),
                ["secrets"] | ["settings", ..] => {}
                ["context", "data_dir"] if self.has_data_dir => {}
                ["context", name, ..] if key == "headers" && CONTEXT_FIELDS.contains(&name) => {}
                _ => {
                    let error =
                        self.invalid(format!("`{key}` uses `{}`, which is not defined", clip(&variable, 80)), &[key]);
                    return Err(error.hint(
                        "use `secrets` and `settings`, `context.on_behalf_of` and `context.claims` in `headers`, or \
                         `context.data_dir` for a local server",
                    ));
                }
            }
        }
        Ok(())
    }

    /// An unknown key may be a guard in the wrong place, or a misspelled `session`.
    pub fn refuse_other_keys(&self, problem: &str) -> Result<(), Diagnostic> {
        let refuse =
            |(spelled, _): &(&str, _)| Err(self.invalid(format!("`{}` {problem}", clip(spelled, 80)), &[spelled]));
        self.entries.first().map_or(Ok(()), refuse)
    }
}
