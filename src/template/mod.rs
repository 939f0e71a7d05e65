//! Jinja templates over JSON values.
//!
//! A template that is one whole expression keeps its JSON type, and numbers keep their digits. Values are never
//! evaluated as templates. Printing something undefined is an error, and both work and output are bounded.

mod engine_values;
mod error;
mod prompt;
pub mod rule;
mod scope;

use std::{
    collections::BTreeSet,
    io::{self, Write},
    sync::LazyLock,
};

use engine_values::MAX_IMPORTED_BYTES;
pub use engine_values::text_of;
pub use error::Error;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, syntax::SyntaxConfig};
pub use prompt::{PROMPT_VARIABLES, PromptError, PromptTemplate, RenderedPrompt};
use regex::Regex;
pub use rule::RuleExpression;
pub use scope::{TemplateScope, as_json};
use serde_json::Value;

use crate::{json::JsonText, text::pattern};

/// The engine's limit on one evaluation, at about one unit per instruction. That is a fraction of a second.
const FUEL: u64 = 1_000_000;
/// The engine's values take up to this many times the size of their JSON.
const ENGINE_BYTES_PER_BYTE: usize = 24;

static ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut engine = Environment::new();
    // `Strict` would refuse `a if params.optional`, which is how a template asks whether something was given.
    engine.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    engine.set_fuel(Some(FUEL));
    engine.set_auto_escape_callback(|_| AutoEscape::None);
    engine.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default delimiters"));
    engine.set_formatter(scope::print);
    engine
});

/// The code between `{{` and `}}`.
pub struct Expression {
    source: String,
    evaluation: Evaluation,
    variables: BTreeSet<String>,
}

enum Evaluation {
    /// The source is a plain path such as `params.sku`, which is looked up in the JSON without the engine.
    Lookup,
    Engine(minijinja::Expression<'static, 'static>),
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, Error> {
        static PATH: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?-u:\w+(\.[A-Za-z_]\w*)*)$"));
        let source = source.trim();
        let compiled =
            ENGINE.compile_expression_owned(source.to_owned()).map_err(|error| Error::from_engine(source, &error))?;
        let variables = without_functions(compiled.undeclared_variables(true));
        // A literal, such as `true` or `12`, looks like a path but names no variable.
        let is_path = PATH.is_match(source) && !variables.is_empty();
        let evaluation = if is_path { Evaluation::Lookup } else { Evaluation::Engine(compiled) };
        Ok(Self { source: source.into(), evaluation, variables })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The dotted paths that the expression reads, such as `params.sku`.
    pub fn variables(&self) -> &BTreeSet<String> {
        &self.variables
    }

    /// The dotted path that the expression is, if it does nothing but name a value.
    pub fn path(&self) -> Option<&str> {
        matches!(self.evaluation, Evaluation::Lookup).then_some(&self.source)
    }

    /// Returns the expression's value, or `None` when it deliberately has none, as `a if false` does.
    pub fn evaluate(&self, scope: &TemplateScope) -> Result<Option<JsonText>, Error> {
        let undefined = || Error::Undefined(self.source.clone());
        let Evaluation::Engine(compiled) = &self.evaluation else {
            return scope.get(&self.source).map(Some).ok_or_else(undefined);
        };
        let (value, json) = scope.evaluate(&self.source, |context| {
            let value = compiled.eval(context)?;
            (!value.is_undefined()).then(|| scope.export(&value)).transpose().map(|json| (value, json))
        })?;
        if json.is_some() {
            return Ok(json);
        }
        // A missing `else` and a missing variable both give an undefined value, but only the second fails when it is
        // printed.
        let printed = ENGINE.render_str("{{ value }}", minijinja::context! { value });
        printed.map(|_| None).map_err(|_| undefined())
    }

    /// Evaluates the expression as it reads inside text. Having no value reads as nothing.
    pub fn text(&self, scope: &TemplateScope) -> Result<String, Error> {
        Ok(self.evaluate(scope)?.map(|value| text_of(value.view())).unwrap_or_default())
    }
}

/// A piece of a template that has no statements.
pub enum TemplatePart {
    Literal(String),
    Value(Expression),
}

/// One string of a manifest, compiled.
pub struct Template(TemplateForm);

enum TemplateForm {
    /// The template has only literal text and expressions.
    Parts(Vec<TemplatePart>),
    /// The template has statements such as `{% for %}`, or whitespace control, so the engine renders all of it.
    Program { source: String, engine: Box<Environment<'static>> },
}

impl Template {
    pub fn compile(source: &str) -> Result<Self, Error> {
        if !["{%", "{{-", "-}}"].iter().any(|mark| source.contains(mark)) {
            return split_into_parts(source).map(|parts| Self(TemplateForm::Parts(parts)));
        }
        let mut engine = Box::new(ENGINE.clone());
        engine.add_template_owned("", source.to_owned()).map_err(|error| Error::from_engine(source, &error))?;
        Ok(Self(TemplateForm::Program { source: source.into(), engine }))
    }

    /// The template's literal text and expressions in order, unless it has statements.
    pub fn into_parts(self) -> Option<Vec<TemplatePart>> {
        match self.0 {
            TemplateForm::Parts(parts) => Some(parts),
            TemplateForm::Program { .. } => None,
        }
    }

    /// The expression, if the template is nothing else. A YAML block ends with a line break, which does not count.
    pub fn whole_expression(&self) -> Option<&Expression> {
        let TemplateForm::Parts(parts) = &self.0 else { return None };
        match &parts[..] {
            [TemplatePart::Value(expression)] => Some(expression),
            [TemplatePart::Value(expression), TemplatePart::Literal(end)] if end == "\n" => Some(expression),
            _ => None,
        }
    }

    pub fn variables(&self) -> BTreeSet<String> {
        match &self.0 {
            TemplateForm::Parts(parts) => variables_of(parts),
            TemplateForm::Program { engine, .. } => without_functions(program(engine).undeclared_variables(true)),
        }
    }

    /// The source of a template that reads the same variables in the same way. Literal text is left out, unless the
    /// template has statements.
    pub fn code(&self) -> String {
        let code = |part: &TemplatePart| match part {
            TemplatePart::Value(expression) => ["{{ ", &expression.source, " }}"].concat(),
            TemplatePart::Literal(_) => String::new(),
        };
        match &self.0 {
            TemplateForm::Parts(parts) => parts.iter().map(code).collect(),
            TemplateForm::Program { source, .. } => source.clone(),
        }
    }

    /// Renders the template as text, unless it is one whole expression, which keeps its JSON type or has no value.
    pub fn render(&self, scope: &TemplateScope) -> Result<Option<JsonText>, Error> {
        if let Some(expression) = self.whole_expression() {
            return expression.evaluate(scope);
        }
        let mut output = BoundedBuffer { bytes: Vec::new(), limit: scope.max_bytes() };
        match &self.0 {
            TemplateForm::Parts(parts) => parts.iter().try_for_each(|part| {
                match part {
                    TemplatePart::Literal(text) => output.write_all(text.as_bytes()),
                    TemplatePart::Value(expression) => output.write_all(expression.text(scope)?.as_bytes()),
                }
                .map_err(|_| Error::TooLarge)
            })?,
            TemplateForm::Program { source, engine } => {
                scope.evaluate(source, |context| program(engine).render_captured_to(context, &mut output).map(drop))?;
            }
        }
        Ok(Some(JsonText::of(&String::from_utf8_lossy(&output.bytes))))
    }
}

/// A JSON value whose strings are templates. Keys are literal.
pub enum JsonTemplate {
    Literal(JsonText),
    Template(Template),
    Array(Vec<JsonTemplate>),
    Object(Vec<(String, JsonTemplate)>),
}

impl JsonTemplate {
    pub fn compile(value: &Value) -> Result<Self, Error> {
        Ok(match value {
            Value::String(source) => Self::Template(Template::compile(source)?),
            Value::Array(items) => Self::Array(items.iter().map(Self::compile).collect::<Result<_, _>>()?),
            Value::Object(fields) => {
                let fields = fields.iter().map(|(key, value)| Ok((key.clone(), Self::compile(value)?)));
                Self::Object(fields.collect::<Result<_, _>>()?)
            }
            literal => Self::Literal(JsonText::of(literal)),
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

    /// The paths whose values go into the result unchanged. Those in a template with statements are not known.
    pub fn inserted_paths(&self) -> Vec<&str> {
        match self {
            Self::Template(Template(TemplateForm::Parts(parts))) => inserted_paths_of(parts),
            Self::Literal(_) | Self::Template(_) => Vec::new(),
            Self::Array(items) => items.iter().flat_map(Self::inserted_paths).collect(),
            Self::Object(fields) => fields.iter().flat_map(|(_, value)| value.inserted_paths()).collect(),
        }
    }

    /// Whether the value is a string that is one whole expression, and so keeps its JSON type.
    pub fn is_whole_expression(&self) -> bool {
        matches!(self, Self::Template(template) if template.whole_expression().is_some())
    }

    /// Renders every template in the value. A whole expression is left out of its array or object when it has no value,
    /// or when it fails for want of variables and `is_optional` accepts all of those.
    pub fn render(&self, scope: &TemplateScope, is_optional: &dyn Fn(&str) -> bool) -> Result<Option<JsonText>, Error> {
        match self {
            Self::Literal(value) => Ok(Some(value.clone())),
            Self::Template(template) => match (template.render(scope), template.whole_expression()) {
                (Err(error @ Error::Undefined(_)), Some(expression)) => {
                    let mut absent = expression.variables.iter().filter(|path| scope.get(path).is_none()).peekable();
                    if absent.peek().is_some() && absent.all(|path| is_optional(path)) { Ok(None) } else { Err(error) }
                }
                (rendered, _) => rendered,
            },
            Self::Array(items) => {
                let items = items.iter().filter_map(|item| item.render(scope, is_optional).transpose());
                let items = within_size(items.map(|item| Ok(("", item?))), scope)?;
                Ok(Some(JsonText::array(items.iter().map(|(_, item)| item.view()))))
            }
            Self::Object(fields) => {
                let fields = fields.iter().filter_map(|(key, value)| {
                    Some(value.render(scope, is_optional).transpose()?.map(|value| (key.as_str(), value)))
                });
                Ok(Some(JsonText::object_of(within_size(fields, scope)?)))
            }
        }
    }
}

/// Collects the rendered members of an array or an object. Each may be large, so their sum is bounded too.
fn within_size<'a>(
    members: impl Iterator<Item = Result<(&'a str, JsonText), Error>>,
    scope: &TemplateScope,
) -> Result<Vec<(&'a str, JsonText)>, Error> {
    let mut room = scope.max_total_bytes();
    let charge = |member: Result<(_, JsonText), _>| {
        let member = member?;
        room = room.checked_sub(member.1.size()).ok_or(Error::TooLarge)?;
        Ok(member)
    };
    members.map(charge).collect()
}

/// How much memory rendering may take, where the variables that the templates read have this size as JSON.
pub fn working_bytes(variable_bytes: usize) -> usize {
    (variable_bytes * ENGINE_BYTES_PER_BYTE).min(MAX_IMPORTED_BYTES)
}

/// How many bytes of plain reading take as long as rendering may, for `task::compute`. A loop over one list that searches
/// another is slow long before its variables are large.
pub fn work_for(variable_bytes: usize) -> usize {
    variable_bytes * ENGINE_BYTES_PER_BYTE
}

/// The dotted paths that the expressions among `parts` read.
pub fn variables_of(parts: &[TemplatePart]) -> BTreeSet<String> {
    expressions_of(parts).flat_map(|expression| expression.variables.iter().cloned()).collect()
}

/// The expressions among `parts` that are plain paths.
pub fn inserted_paths_of(parts: &[TemplatePart]) -> Vec<&str> {
    expressions_of(parts).filter_map(Expression::path).collect()
}

fn expressions_of(parts: &[TemplatePart]) -> impl Iterator<Item = &Expression> {
    parts.iter().filter_map(|part| if let TemplatePart::Value(value) = part { Some(value) } else { None })
}

fn program<'a>(engine: &'a Environment<'static>) -> minijinja::Template<'a, 'a> {
    engine.get_template("").expect("added when it was compiled")
}

/// Drops the names of the engine's own functions, such as `range`, which it lists among a template's variables.
fn without_functions(variables: impl IntoIterator<Item = String>) -> BTreeSet<String> {
    variables.into_iter().filter(|name| !ENGINE.globals().any(|(global, _)| global == name)).collect()
}

/// Splits a template that has no statements into its literal text and expressions.
fn split_into_parts(mut source: &str) -> Result<Vec<TemplatePart>, Error> {
    let mut parts = Vec::new();
    while let Some((literal, rest)) = source.split_once("{{") {
        let unclosed = || Error::Invalid(format!("`{{{{{}` has no closing `}}}}`", crate::text::clip(rest, 60)));
        let end = expression_end(rest).ok_or_else(unclosed)?;
        parts.extend((!literal.is_empty()).then(|| TemplatePart::Literal(literal.into())));
        parts.push(TemplatePart::Value(Expression::compile(&rest[..end])?));
        source = &rest[end + 2..];
    }
    parts.extend((!source.is_empty()).then(|| TemplatePart::Literal(source.into())));
    Ok(parts)
}

/// The position of the first `}}` that is outside strings and mappings.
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

/// A buffer that refuses to grow past `limit` bytes.
struct BoundedBuffer {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for BoundedBuffer {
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
