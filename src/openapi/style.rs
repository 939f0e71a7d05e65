//! Writes a value in the style that a document gives to a parameter or to a form's field.

use serde_json::Value;

use crate::{
    json::{JsonKind, JsonView},
    template::text_of,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Style {
    form: Form,
    explodes: bool,
    /// What stands between the items of a value that is not exploded.
    delimiter: char,
    /// The same for a list inside a list.
    inner_delimiter: char,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    /// The `simple` and `form` styles, and the delimited ones. They differ only in where they are used.
    Plain,
    Label,
    Matrix,
    DeepObject,
    /// The value is JSON text, whatever its type.
    Json,
    /// Each item of a list is a field of its own, and an object is JSON text. A body's fields are so by default.
    ByType,
}

/// A field, as `escape` has left its name and its value.
pub type Written = (String, String);

impl Style {
    pub const JSON: Self = Self { form: Form::Json, explodes: false, delimiter: ',', inner_delimiter: ',' };
    pub const BY_TYPE: Self = Self { form: Form::ByType, explodes: true, delimiter: ',', inner_delimiter: ',' };

    /// Reads `style` and `explode`. `is_named` is true where values have names, as in a query, and false in a path or a header.
    pub(super) fn of(parameter: &Value, is_named: bool) -> Result<Self, String> {
        let name = parameter["style"].as_str().unwrap_or(if is_named { "form" } else { "simple" });
        let (form, delimiter) = match name {
            "simple" | "form" | "cookie" => (Form::Plain, ','),
            "spaceDelimited" => (Form::Plain, ' '),
            "pipeDelimited" => (Form::Plain, '|'),
            "label" => (Form::Label, ','),
            "matrix" => (Form::Matrix, ','),
            "deepObject" => (Form::DeepObject, ','),
            other => return Err(format!("`{}` is not a style", crate::text::clip(other, 40))),
        };
        Ok(Self {
            form,
            delimiter,
            inner_delimiter: ',',
            explodes: parameter["explode"].as_bool().unwrap_or(matches!(name, "form" | "cookie")),
        })
    }

    /// Reads Swagger's `collectionFormat`.
    pub(super) fn of_swagger(parameter: &Value) -> Self {
        let delimiter_of = |list: &Value| match list["collectionFormat"].as_str() {
            Some("ssv") => ' ',
            Some("tsv") => '\t',
            Some("pipes") => '|',
            _ => ',',
        };
        let (delimiter, inner_delimiter) = (delimiter_of(parameter), delimiter_of(&parameter["items"]));
        Self { form: Form::Plain, explodes: parameter["collectionFormat"] == "multi", delimiter, inner_delimiter }
    }

    /// How many bytes the names of a value's fields take. They repeat, so they can be far larger than the value.
    pub fn name_bytes(self, name: &str, value: JsonView) -> usize {
        fn count(prefix: usize, value: JsonView) -> usize {
            let inner = value.entries().map(|(key, inner)| count(prefix + key.len(), inner));
            inner.chain(value.items().map(|item| count(prefix, item))).fold(prefix, usize::saturating_add)
        }
        if self.explodes || self.form == Form::DeepObject { count(name.len(), value) } else { name.len() }
    }

    /// The fields that a value gives in a query, a cookie or a form. Null and an empty exploded list give none.
    pub fn fields(self, name: &str, value: JsonView, escape: &dyn Fn(&str) -> String) -> Vec<Written> {
        let field = |name: &str, value: JsonView| (escape(name), escape(&text_of(value)));
        match (self.form, value.kind()) {
            (_, JsonKind::Null) => Vec::new(),
            (Form::Json, _) => vec![(escape(name), escape(value.json()))],
            (Form::DeepObject, JsonKind::Object | JsonKind::Array) => {
                let items = value.items().enumerate().map(|(position, item)| (position.to_string().into(), item));
                let inner = value.entries().chain(items);
                inner.flat_map(|(key, inner)| self.fields(&format!("{name}[{key}]"), inner, escape)).collect()
            }
            (_, JsonKind::Array) if self.explodes => {
                value.items().filter(|item| !item.is_null()).map(|item| field(name, item)).collect()
            }
            (Form::ByType, _) => vec![field(name, value)],
            (_, JsonKind::Object) if self.explodes => {
                value.entries().flat_map(|(key, inner)| Self::BY_TYPE.fields(&key, inner, escape)).collect()
            }
            _ => vec![(escape(name), self.pieces(value, escape).join(&escaped(self.delimiter, escape)))],
        }
    }

    /// The text of a value in a path or a header.
    pub fn text(self, name: &str, value: JsonView, escape: &dyn Fn(&str) -> String) -> String {
        let joined = |separator: &str| self.pieces(value, escape).join(separator);
        match self.form {
            Form::Json => escape(value.json()),
            Form::Label => format!(".{}", joined(if self.explodes { "." } else { "," })),
            Form::Matrix => {
                let with_value = |(name, value): Written| {
                    if value.is_empty() { format!(";{name}") } else { format!(";{name}={value}") }
                };
                self.fields(name, value, escape).into_iter().map(with_value).collect()
            }
            _ => joined(&escaped(self.delimiter, escape)),
        }
    }

    /// The value itself, a list's items, or an object's keys and values.
    fn pieces(self, value: JsonView, escape: &dyn Fn(&str) -> String) -> Vec<String> {
        let text = |value: JsonView| escape(&text_of(value));
        let item = |item: JsonView| match item.kind() {
            JsonKind::Array => Vec::from_iter(item.items().map(text)).join(&escaped(self.inner_delimiter, escape)),
            _ => text(item),
        };
        match value.kind() {
            JsonKind::Array => value.items().map(item).collect(),
            JsonKind::Object if self.explodes => {
                value.entries().map(|(key, inner)| format!("{}={}", escape(&key), text(inner))).collect()
            }
            JsonKind::Object => value.entries().flat_map(|(key, inner)| [escape(&key), text(inner)]).collect(),
            _ => vec![text(value)],
        }
    }
}

/// A comma stays bare, which tells it from one inside an item. No URL can hold the other delimiters bare.
fn escaped(delimiter: char, escape: &dyn Fn(&str) -> String) -> String {
    if delimiter == ',' { ",".into() } else { escape(&delimiter.to_string()) }
}
