//! The variables that templates see.

use std::{cell::OnceCell, sync::Arc};

use minijinja::{ErrorKind, Output, State, value::Value as Jinja};

use super::{
    engine_values::{Converter, text_of},
    error::Error,
};
use crate::{config::Limits, json::JsonText};

/// The variable under which the formatter finds the `Converter`. It is not an identifier, so no template can name it.
const CONVERTER: &str = "<converter>";

/// The named JSON values that a template can read, and the limits on what it produces.
pub struct TemplateScope<'a> {
    roots: Vec<(&'a str, JsonText)>,
    /// The scope that this one extends.
    outer: Option<&'a TemplateScope<'a>>,
    converter: Arc<Converter>,
    max_total_bytes: usize,
    /// The roots as the engine's values. They are converted on first use, since most templates are plain paths.
    imported: OnceCell<Vec<(&'a str, Jinja)>>,
    /// What `for_engine` gives, which many expressions may ask for.
    context: OnceCell<Jinja>,
}

impl<'a> TemplateScope<'a> {
    pub fn new(roots: impl IntoIterator<Item = (&'a str, JsonText)>, limits: &Limits) -> Self {
        let max_bytes = usize::try_from(limits.request_body.as_u64()).unwrap_or(usize::MAX);
        let converter = Converter::new(max_bytes, limits.nesting);
        let max_total_bytes = max_bytes.max(usize::try_from(limits.result.as_u64()).unwrap_or(usize::MAX));
        Self {
            roots: roots.into_iter().collect(),
            outer: None,
            converter,
            max_total_bytes,
            imported: OnceCell::new(),
            context: OnceCell::new(),
        }
    }

    /// Makes an inner scope that adds `roots` to this one's. This scope's values are converted only once, however many
    /// inner scopes it has.
    pub fn with(&'a self, roots: impl IntoIterator<Item = (&'a str, JsonText)>) -> Self {
        let (roots, converter) = (roots.into_iter().collect(), self.converter.clone());
        Self { roots, outer: Some(self), converter, imported: OnceCell::new(), context: OnceCell::new(), ..*self }
    }

    /// The value at a dotted path.
    pub fn get(&self, path: &str) -> Option<JsonText> {
        let mut names = path.split('.');
        let first = names.next()?;
        let Some((_, root)) = self.roots.iter().find(|(name, _)| *name == first) else { return self.outer?.get(path) };
        names.try_fold(root.view(), |value, name| value.get(name)).map(|value| root.slice(value))
    }

    /// The limit on an array or an object of templates, which may pass a whole result on.
    pub(super) fn max_total_bytes(&self) -> usize {
        self.max_total_bytes
    }

    /// The limit on what one template computes.
    pub(super) fn max_bytes(&self) -> usize {
        self.converter.max_bytes()
    }

    /// The scope as a context that the engine can render with.
    pub fn for_engine(&self) -> Jinja {
        let build = || {
            let scopes = std::iter::successors(Some(self), |scope| scope.outer);
            let converter = (CONVERTER, Jinja::from_dyn_object(self.converter.clone()));
            Jinja::from_pairs(scopes.flat_map(Self::imported).cloned().chain([converter]))
        };
        self.context.get_or_init(build).clone()
    }

    /// Gives `evaluate` the engine's context, and bounds how much of it one evaluation may look at.
    pub(super) fn evaluate<T>(
        &self,
        source: &str,
        evaluate: impl FnOnce(Jinja) -> Result<T, minijinja::Error>,
    ) -> Result<T, Error> {
        let context = self.for_engine();
        let result = self.converter.within_limits(|| evaluate(context)).ok_or(Error::TooMuchWork)?;
        result.map_err(|error| Error::from_engine(source, &error))
    }

    pub(super) fn export(&self, value: &Jinja) -> Result<JsonText, minijinja::Error> {
        self.converter.export(value)
    }

    fn imported(&self) -> &[(&'a str, Jinja)] {
        let import = |(name, json): &(&'a str, JsonText)| Some((*name, self.converter.import(json.clone())?));
        self.imported.get_or_init(|| self.roots.iter().filter_map(import).collect())
    }
}

fn converter_of(state: &State) -> Option<Arc<Converter>> {
    state.lookup(CONVERTER)?.downcast_object()
}

/// Converts a value to JSON from inside a filter, with the digits and limits of the scope that is being rendered.
pub fn as_json(state: &State, value: &Jinja) -> Result<JsonText, minijinja::Error> {
    converter_of(state).ok_or(ErrorKind::InvalidOperation)?.export(value)
}

/// The reverse of `as_json`. A number keeps its digits, even those that a double cannot hold.
pub(super) fn from_json(state: &State, json: JsonText) -> Result<Jinja, minijinja::Error> {
    converter_of(state).and_then(|converter| converter.import(json)).ok_or(ErrorKind::InvalidOperation.into())
}

/// The engine's formatter. It makes a value print the same in a template with statements as in one without.
pub(super) fn print(output: &mut Output, state: &mut State, value: &Jinja) -> Result<(), minijinja::Error> {
    match converter_of(state) {
        Some(converter) if !value.is_undefined() => Ok(output.write_str(&text_of(converter.export(value)?.view()))?),
        _ => Ok(()),
    }
}
