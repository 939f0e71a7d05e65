//! Finds everything that is wrong with an invalid value, up to a bound.
//!
//! The validator's own list would hold an error for every bad member and for every branch of every union. This walk
//! follows only the branch that the sender seems to have meant, and stops when it has enough.

use std::collections::HashSet;

use serde_json::{Map, Number, Value, json};

use super::{
    graph::{Condition, Graph, NodeId, Purpose, ROOT, Union},
    mask::mask,
    normalize::candidates,
    number,
    types::Types,
    wording,
};
use crate::{
    envelope::{Code, Failure},
    json::join_pointer,
    text::{MASK, clip, nearest},
};

const MAX_VIOLATIONS: usize = 25;
const MAX_MISSING: usize = 100;

#[derive(PartialEq)]
struct Violation {
    pointer: String,
    sentence: String,
}

/// The ways in which one value breaks its schema. No sentence in it shows a sensitive value.
#[derive(Default)]
pub struct Violations {
    found: Vec<Violation>,
    /// The names of the required properties that are absent.
    missing: Vec<String>,
    /// Whether there were more than `MAX_VIOLATIONS`.
    has_more: bool,
}

impl Violations {
    /// Lists the violations of a value that is known to be invalid.
    pub fn of(graph: &Graph, value: &Value) -> Self {
        Self::collect(graph, value, |collector, located| collector.visit(ROOT, located))
    }

    /// Lists the numbers that are too large to validate.
    pub fn of_range(graph: &Graph, value: &Value) -> Self {
        Self::collect(graph, value, |collector, located| collector.visit_numbers(located, number::is_out_of_range))
    }

    /// Lists what is wrong with valid arguments once a skill has read their numbers as doubles, if anything is.
    pub fn of_rounding(graph: &Graph, value: &Value) -> Option<Self> {
        if !number::any(value, number::may_be_rounded) {
            return None;
        } else if number::any(value, number::fits_no_double) {
            return Some(Self::collect(graph, value, |collector, located| {
                collector.visit_numbers(located, number::fits_no_double)
            }));
        }
        let rounded = number::rounded(value);
        let mut violations = (!graph.is_valid(ROOT, &rounded)).then(|| Self::of(graph, &rounded))?;
        for Violation { sentence, .. } in &mut violations.found {
            sentence.insert_str(0, "With numbers rounded to doubles, as the skill reads them: ");
        }
        Some(violations)
    }

    /// A single violation that concerns the arguments as a whole.
    pub fn single(sentence: String) -> Self {
        Self { found: vec![Violation { pointer: String::new(), sentence }], ..Self::default() }
    }

    fn collect(graph: &Graph, value: &Value, visit: impl Fn(&mut ViolationCollector, &LocatedValue)) -> Self {
        let masked_copy = graph[ROOT].holds_sensitive.then(|| {
            let mut copy = value.clone();
            mask(graph, &mut copy);
            copy
        });
        let mut collector = ViolationCollector { graph, violations: Self::default(), seen: HashSet::new() };
        let masked = Some(masked_copy.as_ref().unwrap_or(value));
        visit(&mut collector, &LocatedValue { value, masked, pointer: String::new(), name: String::new() });
        collector.violations
    }

    pub fn sentences(&self) -> String {
        let more = self.has_more.then_some("There are more problems than are listed here.");
        self.found.iter().map(|violation| violation.sentence.as_str()).chain(more).collect::<Vec<_>>().join(" ")
    }

    /// The `invalid_arguments` failure that asks the model to correct these violations.
    pub fn into_refusal(self) -> Failure {
        let them = if self.found.len() == 1 { "it" } else { "these" };
        let message = format!("{} Correct {them} and call again.", self.sentences());
        self.attach(Failure::new(Code::InvalidArguments, message))
    }

    /// Adds the violations and the missing properties to a failure's details.
    pub fn attach(self, failure: Failure) -> Failure {
        let violations = self.found.into_iter().map(|it| json!({"path": it.pointer, "message": it.sentence}));
        failure.with("violations", violations.collect::<Value>()).with("missing", self.missing)
    }
}

/// A part of the checked value, with its position in the whole.
struct LocatedValue<'a> {
    value: &'a Value,
    /// The same part of the masked copy. It is `None` inside something that was masked whole.
    masked: Option<&'a Value>,
    pointer: String,
    /// The position as a sentence writes it, such as `lines[0].sku`.
    name: String,
}

impl<'a> LocatedValue<'a> {
    fn is_masked(&self) -> bool {
        self.masked.is_none_or(|masked| masked == MASK)
    }

    /// Steps into a field. An undeclared key is data, so it is written as `*` inside a masked value.
    fn field(&self, key: &str, value: &'a Value, is_declared: bool) -> Self {
        let label = if is_declared || !self.is_masked() { clip(key, 64) } else { "*".into() };
        let name = if self.name.is_empty() { label.to_string() } else { format!("{}.{label}", self.name) };
        Self {
            value,
            masked: self.masked.and_then(|masked| masked.get(key)),
            pointer: join_pointer(&self.pointer, &label),
            name,
        }
    }

    fn item(&self, index: usize, value: &'a Value) -> Self {
        let (pointer, name) = (format!("{}/{index}", self.pointer), format!("{}[{index}]", self.name));
        Self { value, masked: self.masked.and_then(|masked| masked.get(index)), pointer, name }
    }

    /// Describes the value for the end of a sentence, after the word "got".
    fn describe(&self) -> String {
        match self.value {
            Value::Array(_) | Value::Object(_) => Types::of(self.value).in_words(),
            _ if self.is_masked() => format!("{} (not shown)", Types::of(self.value).in_words()),
            value => wording::quote(value),
        }
    }
}

struct ViolationCollector<'a> {
    graph: &'a Graph,
    violations: Violations,
    /// The pairs of a node and a value's address that have been checked, since many paths can lead to one definition.
    seen: HashSet<(NodeId, *const Value)>,
}

impl ViolationCollector<'_> {
    fn report(&mut self, located: &LocatedValue, problem: &str) {
        let subject = match (located.pointer.is_empty(), self.graph.purpose) {
            (true, Purpose::Arguments) => "The arguments object".into(),
            (true, Purpose::Output) => "The result".into(),
            (false, _) => format!("`{}`", clip(&located.name, 200)),
        };
        let violation = Violation { pointer: located.pointer.clone(), sentence: format!("{subject} {problem}.") };
        let violations = &mut self.violations;
        if violations.found.contains(&violation) {
        } else if violations.found.len() < MAX_VIOLATIONS {
            violations.found.push(violation);
        } else {
            violations.has_more = true;
        }
    }

    fn visit(&mut self, id: NodeId, located: &LocatedValue) {
        let (graph, value) = (self.graph, located.value);
        if self.violations.has_more || graph.is_valid(id, value) || !self.seen.insert((id, value)) {
            return;
        }
        let node = &graph[id];
        if !node.types.admits(value) {
            return match wording::expected(graph, id) {
                Some(expected) => self.report(located, &format!("must be {expected}; got {}", located.describe())),
                None => self.report(located, "is not accepted; leave it out"),
            };
        }
        let found_before = self.violations.found.len();
        for error in graph.own_validator(id).into_iter().flat_map(|validator| validator.iter_errors(value)) {
            self.report_error(&error, located);
        }
        match value {
            Value::Object(fields) => self.visit_object(id, fields, located),
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    if let Some(id) = node.item(index).filter(|_| !self.violations.has_more) {
                        self.visit(id, &located.item(index, item));
                    }
                }
            }
            _ => {}
        }
        node.all_of.iter().for_each(|&id| self.visit(id, located));
        node.unions.iter().for_each(|union| self.visit_union(union, located));
        for conditional in &node.conditionals {
            let applies = match &conditional.when {
                Condition::Matches(test) => graph.is_valid(*test, value),
                Condition::Fails(test) => !graph.is_valid(*test, value),
                Condition::Has(key) => value.get(key).is_some(),
            };
            if applies {
                self.visit(conditional.then, located);
            }
        }
        // The walk above does not check `unevaluated*`, or patterns that `regex` cannot compile. If it found nothing,
        // the node's whole validator gives the reason.
        let has_unwalked_keywords = !node.some_members.is_empty() || !node.patterns.is_empty();
        if self.violations.found.len() == found_before
            && (has_unwalked_keywords || found_before == 0)
            && let Some(Err(error)) = graph.validator(id).map(|validator| validator.validate(value))
        {
            self.report_error(&error, located);
        }
    }

    fn report_error(&mut self, error: &jsonschema::ValidationError, located: &LocatedValue) {
        if let jsonschema::error::ValidationErrorKind::Required { property: Value::String(key) } = error.kind()
            && error.instance_path().is_empty()
        {
            return self.report_missing(located, key, None);
        }
        self.report(located, &wording::problem(error, &located.describe(), located.is_masked()));
    }

    fn report_missing(&mut self, object: &LocatedValue, key: &str, schema: Option<NodeId>) {
        let located = object.field(key, &Value::Null, true);
        match schema.and_then(|id| wording::expected(self.graph, id)) {
            Some(expected) => self.report(&located, &format!("is required and must be {expected}")),
            None => self.report(&located, "is required"),
        }
        let missing = &mut self.violations.missing;
        if missing.len() < MAX_MISSING && !missing.contains(&located.name) {
            missing.push(located.name);
        }
    }

    fn visit_object(&mut self, id: NodeId, fields: &Map<String, Value>, located: &LocatedValue) {
        let graph = self.graph;
        let node = &graph[id];
        for key in node.required.iter().filter(|key| !fields.contains_key(*key)) {
            self.report_missing(located, key, node.properties.get(key).copied());
        }
        for (key, field) in fields {
            if self.violations.has_more {
                return;
            }
            let located_field = located.field(key, field, node.properties.contains_key(key));
            for schema in node.field(key) {
                if Some(schema) != node.additional || graph[schema].types != Types::NONE {
                    self.visit(schema, &located_field);
                    continue;
                }
                let known = wording::visible_properties(graph, id);
                let listed = wording::list(known.iter().map(|name| format!("`{name}`")));
                let advice = match nearest(key, known.iter().copied(), 1).first() {
                    Some(near) if !fields.contains_key(*near) => {
                        format!("the nearest is `{near}`, and the known ones are {listed}")
                    }
                    _ if known.is_empty() => "leave it out".into(),
                    _ => format!("the known ones are {listed}"),
                };
                self.report(&located_field, &format!("is not a known property; {advice}"));
            }
        }
    }

    /// Reports the violations of the one branch that the value seems meant for, or else lists the branches.
    fn visit_union(&mut self, union: &Union, located: &LocatedValue) {
        let (graph, value) = (self.graph, located.value);
        let matches = union.branches.iter().filter(|&&branch| graph.is_valid(branch, value)).count();
        if matches == 1 || matches > 1 && !union.exclusive {
            return;
        }
        let mut intended = union.branches.clone();
        intended.retain(|&branch| graph[branch].types.admits(value));
        if intended.len() > 1 {
            intended = candidates(graph, union, value);
        }
        if intended.len() > 1 && value.is_object() {
            let required =
                |branch| graph.certainly_applied(vec![branch]).into_iter().flat_map(|id| &graph[id].required);
            intended.retain(|&branch| required(branch).all(|key| value.get(key).is_some()));
        }
        let listed = || wording::list(union.branches.iter().map(|&branch| wording::branch(graph, branch)));
        match intended[..] {
            _ if matches > 1 => {
                self.report(located, &format!("must be exactly one of: {}; it is {matches} of them", listed()))
            }
            [branch] if graph[branch].types.admits(value) => self.visit(branch, located),
            _ if value.is_object() => self.report(located, &format!("must be one of: {}", listed())),
            _ => self.report(located, &format!("must be one of: {}; got {}", listed(), located.describe())),
        }
    }

    fn visit_numbers(&mut self, located: &LocatedValue, is_wrong: fn(&Number) -> bool) {
        match located.value {
            value if self.violations.has_more || !number::any(value, is_wrong) => {}
            Value::Array(items) => {
                items
                    .iter()
                    .enumerate()
                    .for_each(|(index, item)| self.visit_numbers(&located.item(index, item), is_wrong));
            }
            Value::Object(fields) => {
                fields.iter().for_each(|(key, field)| self.visit_numbers(&located.field(key, field, false), is_wrong));
            }
            Value::Number(number) if number::is_out_of_range(number) => {
                let (digits, exponent) = (number::MAX_DIGITS, number::MAX_EXPONENT);
                self.report(located, &format!("must have at most {digits} digits and an exponent within ±{exponent}"));
            }
            Value::Number(number) if number::underflows(number) => {
                self.report(located, "is too close to zero for a double, so the skill would read it as 0");
            }
            _ => self.report(located, "is too large for a double, so the skill would read it as infinity"),
        }
    }
}
