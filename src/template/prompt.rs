//! The template of a prompt, which keeps a caller's text apart from its author's.
//!
//! A printed value stands between two tags whose name no argument can contain, and the model is told that such
//! text is data. A few plain words are printed as they are, so that `Translate to {{ params.language }}` stays a sentence.

use std::{collections::BTreeSet, sync::Arc};

use minijinja::{
    Environment, Output, State,
    value::{Object, Value as Jinja},
};

use super::{BoundedBuffer, ENGINE, Error, TemplateScope, as_json, program, text_of, without_functions};
use crate::{config::Limits, hash, json::JsonText};

pub const PROMPT_VARIABLES: [&str; 2] = ["params", "settings"];
/// The variable under which the formatter finds the `DataTags`. It is not an identifier, so no template can name it.
const TAGS: &str = "<tags>";
const MAX_BARE_WORDS: usize = 3;
const MAX_BARE_BYTES: usize = 40;

#[derive(Debug)]
pub struct PromptTemplate(Environment<'static>);

/// Why a prompt could not be compiled or rendered.
#[derive(Debug)]
pub struct PromptError {
    pub error: Error,
    pub line: Option<usize>,
}

pub struct RenderedPrompt {
    /// The name of the tags, if the text has any.
    pub data_tag: Option<String>,
    pub text: String,
}

#[derive(Debug)]
struct DataTags {
    name: String,
    /// The template's own text and the texts among the settings, which need no tags.
    trusted: Vec<String>,
}

impl Object for DataTags {}

impl PromptTemplate {
    pub fn compile(source: &str) -> Result<Self, PromptError> {
        let mut engine = ENGINE.clone();
        engine.set_formatter(print);
        engine.add_template_owned("", source.to_owned()).map_err(|error| PromptError::at_line(source, &error))?;
        Ok(Self(engine))
    }

    pub fn variables(&self) -> BTreeSet<String> {
        without_functions(program(&self.0).undeclared_variables(true))
    }

    /// The tags' name is a hash of the arguments, so the same call gives the same prompt.
    pub fn render(&self, params: JsonText, settings: JsonText, limits: &Limits) -> Result<RenderedPrompt, PromptError> {
        let (template, name) = (program(&self.0), format!("data-{}", hash::short(params.json(), 8)));
        let of_settings = settings.view().scalars().filter_map(|scalar| scalar.value.as_text());
        let trusted = of_settings.chain([template.source().into()]).map(String::from).collect();
        let tags = Jinja::from_dyn_object(Arc::new(DataTags { name: name.clone(), trusted }));
        let scope = TemplateScope::new(PROMPT_VARIABLES.into_iter().zip([params, settings]), limits);
        let mut output = BoundedBuffer { bytes: Vec::new(), limit: scope.max_bytes() };
        let rendered = scope.evaluate("", |context| {
            let context = minijinja::value::merge_maps([context, Jinja::from_pairs([(TAGS, tags)])]);
            Ok(template.render_captured_to(context, &mut output).map(drop))
        });
        let rendered = rendered.map_err(|error| PromptError { error, line: None })?;
        rendered.map_err(|error| PromptError::at_line(template.source(), &error))?;
        let text = String::from_utf8_lossy(&output.bytes).trim().to_owned();
        Ok(RenderedPrompt { data_tag: text.contains(&name).then_some(name), text })
    }
}

impl PromptError {
    fn at_line(source: &str, error: &minijinja::Error) -> Self {
        let code = error.line().and_then(|line| source.lines().nth(line.checked_sub(1)?)).unwrap_or(source);
        Self { error: Error::from_engine(code, error), line: error.line() }
    }
}

/// The engine's formatter. A value that has the tags' name is a macro's output, whose parts have been tagged already.
fn print(output: &mut Output, state: &mut State, value: &Jinja) -> Result<(), minijinja::Error> {
    let tags = state.lookup(TAGS).and_then(|tags| tags.downcast_object::<DataTags>());
    let Some(tags) = tags.filter(|_| !value.is_undefined()) else { return Ok(()) };
    let (DataTags { name, trusted }, text) = (&*tags, text_of(as_json(state, value)?.view()));
    let is_bare = is_few_plain_words(&text)
        || value.is_number()
        || text.contains(name)
        || trusted.iter().any(|trusted| trusted.contains(&text));
    Ok(if is_bare { output.write_str(&text) } else { write!(output, "<{name}>\n{text}\n</{name}>") }?)
}

fn is_few_plain_words(text: &str) -> bool {
    text.len() <= MAX_BARE_BYTES
        && text.split(' ').count() <= MAX_BARE_WORDS
        && text.chars().all(|c| c.is_alphanumeric() || " -_.@".contains(c))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Config;

    /// The prompt, with `D` as the tags' name.
    fn render(source: &str, params: Value) -> String {
        let settings = json!({"tone": "Be brief, and kind!"}).into();
        let rendered =
            PromptTemplate::compile(source).unwrap().render(params.into(), settings, &Config::defaults().limits);
        let RenderedPrompt { data_tag, text } = rendered.unwrap();
        data_tag.map_or(text.clone(), |name| text.replace(&name, "D"))
    }

    #[test]
    fn only_a_callers_text_is_tagged_and_only_once() {
        let params = json!({"to": "Swiss German", "count": 1.5, "text": "Hi!", "list": ["a!", "b"]});
        for (source, expected) in [
            (
                "To {{ params.to }}, {{ params.count }}{# a note #}. {{ settings.tone }}",
                "To Swiss German, 1.5. Be brief, and kind!",
            ),
            ("{{ 'Short, please!' if params.count }}{{ 'x' if params.absent }}", "Short, please!"),
            ("{{ params.text | upper }}", "<D>\nHI!\n</D>"),
            ("{{ params.list }}", "<D>\n[\"a!\",\"b\"]\n</D>"),
            ("{% for it in params.list %}{{ it }};{% endfor %}", "<D>\na!\n</D>;b;"),
            ("{% macro quote(it) %}Quote: {{ it }}{% endmacro %}{{ quote(params.text) }}", "Quote: <D>\nHi!\n</D>"),
        ] {
            assert_eq!(render(source, params.clone()), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_arrives_unchanged_between_the_only_two_tags(text in r"(\{\{ 7\*7 \}\}|\{%|</data-[0-9a-f]{16}>|\n|\PC){0,12}!\?") {
            prop_assert_eq!(render("A {{ params.text }} Z", json!({"text": text})), format!("A <D>\n{text}\n</D> Z"));
        }
    }
}
