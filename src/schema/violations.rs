//! Finds everything that is wrong with an invalid value, up to a bound.
//!
//! The validator's own list would hold an error for every bad member and for every branch of every union. This walk
//! follows only the branch that was meant, and stops when it has enough.

use std::collections::HashSet;

use serde_json::{Map, Number, Value, json};

use super::{
    graph::{Condition, Graph, Id, Purpose, ROOT, Union},
    mask::mask,
    normalize::candidates,
    number,
    types::Types,
    wording,
};
use crate::{
    envelope::{Code, Failure},
    json::join,
    text::{MASK, clip, nearest},
};

const MAX_VIOLATIONS: usize = 25;
const MAX_MISSING: usize = 100;

#[derive(Default)]
pub struct Violations {
    /// Each one's JSON pointer and sentence.
    found: Vec<(String, String)>,
    missing: Vec<String>,
    has_more: bool,
}

impl Violations {
    pub fn of(graph: &Graph, value: &Value) -> Self {
        Self::search(graph, value, |search, spot| search.visit(ROOT, spot))
    }

    /// The numbers that are too large to validate.
    pub fn of_range(graph: &Graph, value: &Value) -> Self {
        Self::search(graph, value, |search, spot| search.visit_numbers(spot, number::is_out_of_range))
    }

    /// What is wrong with valid arguments once a skill has read their numbers as doubles, if anything.
    pub fn of_rounding(graph: &Graph, value: &Value) -> Option<Self> {
        if !number::any(value, number::may_be_rounded) {
            return None;
        } else if number::any(value, number::fits_no_double) {
            return Some(Self::search(graph, value, |search, spot| search.visit_numbers(spot, number::fits_no_double)));
        }
        let rounded = number::rounded(value);
        let mut violations = (!graph.is_valid(ROOT, &rounded)).then(|| Self::of(graph, &rounded))?;
        for (_, sentence) in &mut violations.found {
            sentence.insert_str(0, "With numbers rounded to doubles, as the skill reads them: ");
        }
        Some(violations)
    }

    /// One violation by the arguments as a whole.
    pub fn whole(sentence: String) -> Self {
        Self { found: vec![(String::new(), sentence)], ..Self::default() }
    }

    fn search(graph: &Graph, value: &Value, visit: impl Fn(&mut Search, &Spot)) -> Self {
        let masked = graph[ROOT].holds_sensitive.then(|| {
            let mut copy = value.clone();
            mask(graph, &mut copy);
            copy
        });
        let mut search = Search { graph, violations: Self::default(), seen: HashSet::new() };
        let shown = Some(masked.as_ref().unwrap_or(value));
        visit(&mut search, &Spot { value, shown, pointer: String::new(), name: String::new() });
        search.violations
    }

    pub fn sentences(&self) -> String {
        let more = self.has_more.then_some("There are more problems than are listed here.");
        self.found.iter().map(|(_, sentence)| sentence.as_str()).chain(more).collect::<Vec<_>>().join(" ")
    }

    pub fn into_refusal(self) -> Failure {
        let them = if self.found.len() == 1 { "it" } else { "these" };
        let message = format!("{} Correct {them} and call again.", self.sentences());
        self.attach(Failure::new(Code::InvalidArguments, message))
    }

    pub fn attach(self, failure: Failure) -> Failure {
        let violations = self.found.into_iter().map(|(path, message)| json!({"path": path, "message": message}));
        failure.with("violations", violations.collect::<Value>()).with("missing", self.missing)
    }
}

/// A value and where it is.
struct Spot<'a> {
    value: &'a Value,
    /// The same place in the masked copy. `None` inside something that was masked whole.
    shown: Option<&'a Value>,
    pointer: String,
    /// Such as `lines[0].sku`.
    name: String,
}

impl<'a> Spot<'a> {
    fn is_masked(&self) -> bool {
        self.shown.is_none_or(|shown| shown == MASK)
    }

    /// An undeclared key is part of its object's value, so it is as sensitive as that.
    fn field(&self, key: &str, value: &'a Value, is_declared: bool) -> Self {
        let label = if is_declared || !self.is_masked() { clip(key, 64) } else { "*".into() };
        let name = if self.name.is_empty() { label.to_string() } else { format!("{}.{label}", self.name) };
        Self { value, shown: self.shown.and_then(|shown| shown.get(key)), pointer: join(&self.pointer, &label), name }
    }

    fn item(&self, index: usize, value: &'a Value) -> Self {
        let (pointer, name) = (format!("{}/{index}", self.pointer), format!("{}[{index}]", self.name));
        Self { value, shown: self.shown.and_then(|shown| shown.get(index)), pointer, name }
    }

    fn got(&self) -> String {
        match self.value {
            Value::Array(_) | Value::Object(_) => Types::of(self.value).in_words(),
            _ if self.is_masked() => format!("{} (not shown)", Types::of(self.value).in_words()),
            value => wording::quote(value),
        }
    }
}

struct Search<'a> {
    graph: &'a Graph,
    violations: Violations,
    /// The definitions already checked against each value, by its address, since many paths can lead to one.
    seen: HashSet<(Id, *const Value)>,
}

impl Search<'_> {
    fn report(&mut self, spot: &Spot, problem: &str) {
        let subject = match (spot.pointer.is_empty(), self.graph.purpose) {
            (true, Purpose::Arguments) => "The arguments object".into(),
            (true, Purpose::Output) => "The result".into(),
            (false, _) => format!("`{}`", clip(&spot.name, 200)),
        };
        let violation = (spot.pointer.clone(), format!("{subject} {problem}."));
        let violations = &mut self.violations;
        if violations.found.contains(&violation) {
        } else if violations.found.len() < MAX_VIOLATIONS {
            violations.found.push(violation);
        } else {
            violations.has_more = true;
        }
    }

    fn visit(&mut self, id: Id, spot: &Spot) {
        let (graph, value) = (self.graph, spot.value);
        if self.violations.has_more || graph.is_valid(id, value) || !self.seen.insert((id, value)) {
            return;
        }
        let node = &graph[id];
        if !node.types.admits(value) {
            return match wording::expected(graph, id) {
                Some(expected) => self.report(spot, &format!("must be {expected}; got {}", spot.got())),
                None => self.report(spot, "is not accepted; leave it out"),
            };
        }
        let earlier = self.violations.found.len();
        for error in graph.own_validator(id).into_iter().flat_map(|validator| validator.iter_errors(value)) {
            self.report_error(&error, spot);
        }
        match value {
            Value::Object(fields) => self.visit_object(id, fields, spot),
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    if let Some(id) = node.item(index).filter(|_| !self.violations.has_more) {
                        self.visit(id, &spot.item(index, item));
                    }
                }
            }
            _ => {}
        }
        node.all.iter().for_each(|&id| self.visit(id, spot));
        node.unions.iter().for_each(|union| self.visit_union(union, spot));
        for conditional in &node.conditionals {
            let applies = match &conditional.when {
                Condition::Matches(test) => graph.is_valid(*test, value),
                Condition::Fails(test) => !graph.is_valid(*test, value),
                Condition::Has(key) => value.get(key).is_some(),
            };
            if applies {
                self.visit(conditional.then, spot);
            }
        }
        // What is left are `unevaluated*` and unreadable patterns, which depend on everything above.
        let has_leftovers = !node.some_members.is_empty() || !node.patterns.is_empty();
        if self.violations.found.len() == earlier
            && (has_leftovers || earlier == 0)
            && let Some(Err(error)) = graph.validator(id).map(|validator| validator.validate(value))
        {
            self.report_error(&error, spot);
        }
    }

    fn report_error(&mut self, error: &jsonschema::ValidationError, spot: &Spot) {
        if let jsonschema::error::ValidationErrorKind::Required { property: Value::String(key) } = error.kind()
            && error.instance_path().is_empty()
        {
            return self.report_missing(spot, key, None);
        }
        self.report(spot, &wording::problem(error, &spot.got(), spot.is_masked()));
    }

    fn report_missing(&mut self, object: &Spot, key: &str, schema: Option<Id>) {
        let spot = object.field(key, &Value::Null, true);
        match schema.and_then(|id| wording::expected(self.graph, id)) {
            Some(expected) => self.report(&spot, &format!("is required and must be {expected}")),
            None => self.report(&spot, "is required"),
        }
        let missing = &mut self.violations.missing;
        if missing.len() < MAX_MISSING && !missing.contains(&spot.name) {
            missing.push(spot.name);
        }
    }

    fn visit_object(&mut self, id: Id, fields: &Map<String, Value>, spot: &Spot) {
        let graph = self.graph;
        let node = &graph[id];
        for key in node.required.iter().filter(|key| !fields.contains_key(*key)) {
            self.report_missing(spot, key, node.properties.get(key).copied());
        }
        for (key, field) in fields {
            if self.violations.has_more {
                return;
            }
            let place = spot.field(key, field, node.properties.contains_key(key));
            for schema in node.field(key) {
                if Some(schema) != node.additional || graph[schema].types != Types::NONE {
                    self.visit(schema, &place);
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
                self.report(&place, &format!("is not a known property; {advice}"));
            }
        }
    }

    fn visit_union(&mut self, union: &Union, spot: &Spot) {
        let (graph, value) = (self.graph, spot.value);
        let matches = union.branches.iter().filter(|&&branch| graph.is_valid(branch, value)).count();
        if matches == 1 || matches > 1 && !union.exclusive {
            return;
        }
        let mut meant = union.branches.clone();
        meant.retain(|&branch| graph[branch].types.admits(value));
        if meant.len() > 1 {
            meant = candidates(graph, union, value);
        }
        if meant.len() > 1 && value.is_object() {
            let required = |branch| graph.certain(vec![branch]).into_iter().flat_map(|id| &graph[id].required);
            meant.retain(|&branch| required(branch).all(|key| value.get(key).is_some()));
        }
        let forms = || wording::list(union.branches.iter().map(|&branch| wording::form(graph, branch)));
        match meant[..] {
            _ if matches > 1 => {
                self.report(spot, &format!("must be exactly one of: {}; it is {matches} of them", forms()))
            }
            [branch] if graph[branch].types.admits(value) => self.visit(branch, spot),
            _ if value.is_object() => self.report(spot, &format!("must be one of: {}", forms())),
            _ => self.report(spot, &format!("must be one of: {}; got {}", forms(), spot.got())),
        }
    }

    fn visit_numbers(&mut self, spot: &Spot, is_wrong: fn(&Number) -> bool) {
        match spot.value {
            value if self.violations.has_more || !number::any(value, is_wrong) => {}
            Value::Array(items) => {
                items
                    .iter()
                    .enumerate()
                    .for_each(|(index, item)| self.visit_numbers(&spot.item(index, item), is_wrong));
            }
            Value::Object(fields) => {
                fields.iter().for_each(|(key, field)| self.visit_numbers(&spot.field(key, field, false), is_wrong));
            }
            Value::Number(number) if number::is_out_of_range(number) => {
                let (digits, exponent) = (number::MAX_DIGITS, number::MAX_EXPONENT);
                self.report(spot, &format!("must have at most {digits} digits and an exponent within ±{exponent}"));
            }
            Value::Number(number) if number::underflows(number) => {
                self.report(spot, "is too close to zero for a double, so the skill would read it as 0");
            }
            _ => self.report(spot, "is too large for a double, so the skill would read it as infinity"),
        }
    }
}
