//! Jinja templates over JSON values.
//!
//! A template that is one whole expression keeps its JSON type, and numbers keep their digits. Values are never
//! evaluated as templates. Printing something undefined is an error, and both work and output are bounded.

mod scope;

use std::{
    collections::BTreeSet,
    io::{self, Write},
    sync::LazyLock,
};

use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, syntax::SyntaxConfig};
use regex::Regex;
pub use scope::{Scope, as_json};
use serde_json::Value;

/// About one unit per instruction. Templates run on the async threads, so this is kept to a fraction of a second.
const FUEL: u64 = 1_000_000;

static ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut engine = Environment::new();
    // Not `Strict`, so that `a if params.optional` can ask whether something was given.
    engine.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    engine.set_fuel(Some(FUEL));
    engine.set_auto_escape_callback(|_| AutoEscape::None);
    engine.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default delimiters"));
    engine.set_formatter(scope::print);
    engine
});

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{0}` uses a value that is not defined")]
    Undefined(String),
    #[error("the result is larger than the `limits.request_body` or `limits.nesting` setting allows")]
    TooLarge,
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    fn of(source: &str, error: &minijinja::Error) -> Self {
        let source = crate::text::clip(source.trim(), 100);
        match (error.kind(), error.detail()) {
            (ErrorKind::UndefinedError, _) => Self::Undefined(source.into()),
            (ErrorKind::WriteFailure, _) => Self::TooLarge,
            (ErrorKind::OutOfFuel, _) => Self::Invalid(format!("`{source}` takes more than {FUEL} steps")),
            (kind, Some(detail)) => Self::Invalid(format!("`{source}`: {kind}: {detail}")),
            (kind, None) => Self::Invalid(format!("`{source}`: {kind}")),
        }
    }
}

/// What stands between `{{` and `}}`.
pub struct Expression {
    source: String,
    /// `None` for a plain path such as `params.sku`, which is looked up in the JSON without the engine.
    compiled: Option<minijinja::Expression<'static, 'static>>,
    variables: BTreeSet<String>,
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, Error> {
        static PATH: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^(?-u:\w+(\.[A-Za-z_]\w*)*)$").unwrap());
        let source = source.trim();
        let compiled = ENGINE.compile_expression_owned(source.to_owned()).map_err(|error| Error::of(source, &error))?;
        let variables = without_functions(compiled.undeclared_variables(true));
        // A literal, such as `true` or `12`, looks like a path but names no variable.
        let is_path = PATH.is_match(source) && !variables.is_empty();
        Ok(Self { source: source.into(), compiled: (!is_path).then_some(compiled), variables })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The dotted paths that it reads, such as `params.sku`.
    pub fn variables(&self) -> &BTreeSet<String> {
        &self.variables
    }

    /// `None` when it chooses to have no value, as `a if false` does.
    pub fn evaluate(&self, scope: &Scope) -> Result<Option<Value>, Error> {
        let undefined = || Error::Undefined(self.source.clone());
        let Some(compiled) = &self.compiled else {
            return scope.get(&self.source).cloned().map(Some).ok_or_else(undefined);
        };
        let value = compiled.eval(scope.for_engine()).map_err(|error| Error::of(&self.source, &error))?;
        if !value.is_undefined() {
            return scope.to_json(&value, &self.source).map(Some);
        }
        // Only printing tells a missing `else` from a missing variable.
        let printed = ENGINE.render_str("{{ value }}", minijinja::context! { value });
        printed.map(|_| None).map_err(|_| undefined())
    }

    pub fn text(&self, scope: &Scope) -> Result<String, Error> {
        Ok(self.evaluate(scope)?.map(text_of).unwrap_or_default())
    }
}

pub enum Part {
    Literal(String),
    Value(Expression),
}

/// One string of a manifest.
pub struct Template(Form);

enum Form {
    Parts(Vec<Part>),
    /// With statements, such as `{% for %}`.
    Program {
        source: String,
        engine: Box<Environment<'static>>,
    },
}

impl Template {
    pub fn compile(source: &str) -> Result<Self, Error> {
        if !["{%", "{{-", "-}}"].iter().any(|mark| source.contains(mark)) {
            return split(source).map(|parts| Self(Form::Parts(parts)));
        }
        let mut engine = Box::new(ENGINE.clone());
        engine.add_template_owned("", source.to_owned()).map_err(|error| Error::of(source, &error))?;
        Ok(Self(Form::Program { source: source.into(), engine }))
    }

    /// Its literal text and expressions in order, unless it has statements.
    pub fn into_parts(self) -> Option<Vec<Part>> {
        match self.0 {
            Form::Parts(parts) => Some(parts),
            Form::Program { .. } => None,
        }
    }

    /// The expression, if the template is nothing else. A YAML block ends with a line break, which does not count.
    pub fn whole(&self) -> Option<&Expression> {
        let Form::Parts(parts) = &self.0 else { return None };
        match &parts[..] {
            [Part::Value(expression)] => Some(expression),
            [Part::Value(expression), Part::Literal(end)] if end == "\n" => Some(expression),
            _ => None,
        }
    }

    pub fn variables(&self) -> BTreeSet<String> {
        match &self.0 {
            Form::Parts(parts) => variables_of(parts),
            Form::Program { engine, .. } => without_functions(program(engine).undeclared_variables(true)),
        }
    }

    /// A template that reads just what this one does.
    pub fn code(&self) -> String {
        let code = |part: &Part| match part {
            Part::Value(expression) => ["{{ ", &expression.source, " }}"].concat(),
            Part::Literal(_) => String::new(),
        };
        match &self.0 {
            Form::Parts(parts) => parts.iter().map(code).collect(),
            Form::Program { source, .. } => source.clone(),
        }
    }

    /// Text, unless the template is one whole expression.
    pub fn render(&self, scope: &Scope) -> Result<Option<Value>, Error> {
        if let Some(expression) = self.whole() {
            return expression.evaluate(scope);
        }
        let mut output = Bounded { bytes: Vec::new(), limit: scope.max_bytes() };
        match &self.0 {
            Form::Parts(parts) => parts.iter().try_for_each(|part| {
                match part {
                    Part::Literal(text) => output.write_all(text.as_bytes()),
                    Part::Value(expression) => output.write_all(expression.text(scope)?.as_bytes()),
                }
                .map_err(|_| Error::TooLarge)
            })?,
            Form::Program { source, engine } => {
                let rendered = program(engine).render_captured_to(scope.for_engine(), &mut output);
                rendered.map_err(|error| Error::of(source, &error))?;
            }
        }
        Ok(Some(String::from_utf8_lossy(&output.bytes).into()))
    }
}

/// A JSON value whose strings are templates. Keys are literal.
pub enum Tree {
    Literal(Value),
    Template(Template),
    Array(Vec<Tree>),
    Object(Vec<(String, Tree)>),
}

impl Tree {
    pub fn compile(value: &Value) -> Result<Self, Error> {
        Ok(match value {
            Value::String(source) => Self::Template(Template::compile(source)?),
            Value::Array(items) => Self::Array(items.iter().map(Self::compile).collect::<Result<_, _>>()?),
            Value::Object(fields) => {
                let fields = fields.iter().map(|(key, value)| Ok((key.clone(), Self::compile(value)?)));
                Self::Object(fields.collect::<Result<_, _>>()?)
            }
            literal => Self::Literal(literal.clone()),
        })
    }

    pub fn variables(&self) -> BTreeSet<String> {
        match self {
            Self::Literal(_) => BTreeSet::new(),
            Self::Template(template) => template.variables(),
            Self::Array(items) => items.iter().flat_map(Self::variables).collect(),
            Self::Object(fields) => fields.iter().flat_map(|(_, value)| value.variables()).collect(),
        }
    }

    /// A whole expression is left out of its array or object when it has no value, or when it fails for want of
    /// variables that `is_optional` all accepts.
    pub fn render(&self, scope: &Scope, is_optional: &dyn Fn(&str) -> bool) -> Result<Option<Value>, Error> {
        match self {
            Self::Literal(value) => Ok(Some(value.clone())),
            Self::Template(template) => match (template.render(scope), template.whole()) {
                (Err(error @ Error::Undefined(_)), Some(expression)) => {
                    let mut absent = expression.variables.iter().filter(|path| scope.get(path).is_none()).peekable();
                    if absent.peek().is_some() && absent.all(|path| is_optional(path)) { Ok(None) } else { Err(error) }
                }
                (rendered, _) => rendered,
            },
            Self::Array(items) => {
                let items = items.iter().filter_map(|item| item.render(scope, is_optional).transpose());
                items.collect::<Result<_, _>>().map(Some)
            }
            Self::Object(fields) => {
                let fields = fields.iter().filter_map(|(key, value)| {
                    Some(value.render(scope, is_optional).transpose()?.map(|value| (key.clone(), value)))
                });
                fields.collect::<Result<_, _>>().map(Some)
            }
        }
    }
}

/// How a value reads inside text: a string as it is, null as nothing, and the rest as JSON.
pub fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub fn variables_of(parts: &[Part]) -> BTreeSet<String> {
    let expressions = parts.iter().filter_map(|part| if let Part::Value(value) = part { Some(value) } else { None });
    expressions.flat_map(|expression| expression.variables.iter().cloned()).collect()
}

fn program<'a>(engine: &'a Environment<'static>) -> minijinja::Template<'a, 'a> {
    engine.get_template("").expect("added when it was compiled")
}

fn without_functions(variables: impl IntoIterator<Item = String>) -> BTreeSet<String> {
    variables.into_iter().filter(|name| !ENGINE.globals().any(|(global, _)| global == name)).collect()
}

fn split(mut source: &str) -> Result<Vec<Part>, Error> {
    let mut parts = Vec::new();
    while let Some((literal, rest)) = source.split_once("{{") {
        let unclosed = || Error::Invalid(format!("`{{{{{}` has no closing `}}}}`", crate::text::clip(rest, 60)));
        let end = expression_end(rest).ok_or_else(unclosed)?;
        parts.extend((!literal.is_empty()).then(|| Part::Literal(literal.into())));
        parts.push(Part::Value(Expression::compile(&rest[..end])?));
        source = &rest[end + 2..];
    }
    parts.extend((!source.is_empty()).then(|| Part::Literal(source.into())));
    Ok(parts)
}

/// The first `}}` that is outside strings and mappings.
fn expression_end(source: &str) -> Option<usize> {
    let (mut depth, mut quote) = (0usize, None);
    let mut bytes = source.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match (byte, quote) {
            (b'\\', Some(_)) => _ = bytes.next(),
            (_, Some(open)) if byte == open => quote = None,
            (b'"' | b'\'', None) => quote = Some(byte),
            (b'{', None) => depth += 1,
            (b'}', None) if depth == 0 && source[at..].starts_with("}}") => return Some(at),
            (b'}', None) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    None
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
