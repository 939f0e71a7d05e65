//! The `jsonschema` crate's validator, set up to read trees and text alike and to stay within a budget of work.

mod equality;
mod keywords;
mod local_time;
mod representation;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use jsonschema::{Draft, PatternOptions, PatternSyntax, ValidationError, error::ValidationErrorKind};
use serde_json::{Map, Value};

pub use self::local_time::FORMAT as LOCAL_TIME_FORMAT;
use self::representation::{Metered, Reading};
use super::{
    instance::Instance,
    pattern::{self, KeyPattern},
    tree, work,
};

/// The formats that are not checked. Authors use them loosely (`time` for 10:30), so a check would refuse values that
/// their skill expects.
const UNCHECKED_FORMATS: &str = "time duration hostname idn-hostname idn-email iri iri-reference uri-reference \
    uri-template json-pointer relative-json-pointer regex";

/// The keywords about a number or a string, in the order in which their errors are listed.
const SCALAR_KEYWORDS: &str = "const enum minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength \
    maxLength pattern format";

#[derive(Debug)]
pub struct Validator {
    compiled: jsonschema::Validator<Metered>,
    keys: KeyRules,
}

impl Validator {
    /// Compiles a draft 2020-12 schema that holds all that it refers to.
    pub fn new(schema: &Value, checks_formats: bool) -> Result<Self, ValidationError<'static>> {
        let subschemas = tree::descendants(schema);
        let values_of = |keyword| subschemas.iter().filter_map(move |subschema| subschema.get(keyword));
        let mut options = jsonschema::options_for::<Metered>()
            .with_draft(Draft::Draft202012)
            .offline()
            .should_validate_formats(checks_formats)
            .with_format(local_time::FORMAT, local_time::is_valid);
        for name in UNCHECKED_FORMATS.split(' ') {
            options = options.with_format(name, |_| true);
        }
        for (name, holds) in keywords::NUMBER_BOUNDS {
            options = options.with_keyword(name, move |_, limit, _| keywords::number_bound(limit, holds));
        }
        if values_of("multipleOf").all(keywords::is_short_divisor) {
            options = options.with_keyword("multipleOf", |_, divisor, _| keywords::multiple_of(divisor));
        }
        let keys = KeyRules::of(&subschemas)?;
        let key_patterns = values_of("patternProperties").filter_map(Value::as_object).flat_map(Map::keys);
        let mut patterns = values_of("pattern").filter_map(Value::as_str).chain(key_patterns.map(String::as_str));
        let schema = &*local_time::apply(schema, &subschemas);
        // The crate has quicker ways to match the common patterns.
        if patterns.all(pattern::suits_crate) {
            return Ok(Self { compiled: options.build(schema)?, keys });
        }
        let mut translated = schema.clone();
        translate_key_patterns(&mut translated);
        let options = options
            .with_keyword("pattern", |_, source, _| keywords::pattern(source))
            .with_pattern_options(PatternOptions::fancy_regex().syntax(PatternSyntax::Engine));
        Ok(Self { compiled: options.build(&translated)?, keys })
    }

    pub fn is_valid(&self, instance: Instance) -> bool {
        work::spend(2);
        self.compiled.is_valid(Reading::new(&self.keys).node(instance))
    }

    /// Passes the first error to `report`, if there is one.
    pub fn first_error(&self, instance: Instance, report: impl FnOnce(&ValidationError)) {
        if let Err(error) = self.compiled.validate(Reading::new(&self.keys).node(instance)) {
            report(&error);
        }
    }

    /// Passes every error to `report`. The crate collects them all first, so there must not be many.
    pub fn each_error(&self, instance: Instance, report: impl FnMut(&ValidationError)) {
        let reading = Reading::new(&self.keys);
        let mut errors: Vec<_> = self.compiled.iter_errors(reading.node(instance)).collect();
        // The crate runs the keywords that it was given last, after even `not`.
        let rank = |kind: &ValidationErrorKind| SCALAR_KEYWORDS.split(' ').position(|name| name == kind.keyword());
        errors.sort_by_key(|error| rank(error.kind()).unwrap_or(usize::MAX));
        errors.iter().for_each(report);
    }

    /// Whether the schema looks this key up in any object.
    pub fn names_key(&self, key: &str) -> bool {
        self.keys.names.contains(key)
    }
}

/// Rewrites the patterns of `patternProperties` for the crate's engine, in `schema` and below it.
fn translate_key_patterns(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    if let Some(Value::Object(patterns)) = keywords.get_mut("patternProperties") {
        for (source, subschema) in std::mem::take(patterns) {
            let mut translated = pattern::for_keys(&source).unwrap_or(source);
            // Two spellings may have one translation, and the schemas of both must stay.
            while patterns.contains_key(&translated) {
                translated += "(?:)";
            }
            patterns.insert(translated, subschema);
        }
    }
    tree::children_mut(keywords).into_iter().for_each(translate_key_patterns);
}

/// What a schema does with the keys of objects.
#[derive(Debug, Default)]
struct KeyRules {
    /// The keys that it looks up.
    names: HashSet<String>,
    /// The patterns of `patternProperties` that need backtracking.
    patterns: Vec<KeyPattern>,
}

impl KeyRules {
    fn of(subschemas: &[&Value]) -> Result<Self, ValidationError<'static>> {
        let (mut rules, mut sources) = (Self::default(), HashSet::new());
        for subschema in subschemas {
            let entries = |keyword| subschema.get(keyword).and_then(Value::as_object).into_iter().flatten();
            let named = ["properties", "dependentSchemas", "dependentRequired"].into_iter().flat_map(entries);
            let lists = entries("dependentRequired").map(|(_, list)| list).chain(subschema.get("required"));
            rules.names.extend(named.map(|(name, _)| name.clone()));
            rules.names.extend(lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str).map(String::from));
            for (source, _) in entries("patternProperties") {
                if sources.insert(source)
                    && (pattern::backtracks_on_keys(source) || pattern::for_keys(source).is_none())
                {
                    rules.patterns.push(KeyPattern::new(source).ok_or_else(|| keywords::unusable_pattern(source))?);
                }
            }
        }
        Ok(rules)
    }

    /// Pays for the patterns that the crate may be about to match against `key`.
    fn pay_for_matching(&self, key: &str) {
        self.patterns.iter().for_each(|pattern| pattern.pay_for(key));
    }
}
