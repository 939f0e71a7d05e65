//! Finds everything that is wrong with an invalid value, up to a bound.
//!
//! The validator's own list would hold an error for every bad member and for every branch of every union. This walk
//! follows only the branch that the sender seems to have meant, and stops when it has enough.

use std::{
    borrow::{Borrow, Cow},
    collections::HashSet,
};

use jsonschema::{ValidationError, error::ValidationErrorKind};
use serde_json::Value;

use super::{MAX_VIOLATIONS, Violation, Violations, subject};
use crate::{
    json::{JsonKind, join_pointer},
    schema::{
        candidates::candidates,
        graph::{Condition, Graph, NodeId, ROOT, Union},
        instance::Instance,
        mask::Sensitivity,
        number,
        types::Types,
        wording, work,
    },
    text::{clip, nearest},
};

const MAX_MISSING: usize = 100;
/// An object with more keys than this gets only the first error from the validator, which has one for each bad key.
const MAX_KEYS_FOR_ALL_ERRORS: usize = 1000;
/// The work that the validator may put into one error of a whole subschema. Such an error can hold every bad member.
const MAX_ERROR_STEPS: usize = 1_000_000;
/// An array or object with more values than this is walked without asking first whether it is valid. Asking would read it
/// again at each level above a violation. Text counts as large by its length, which is quicker to tell.
const LARGE_VALUES: usize = 2000;
const LARGE_TEXT_BYTES: usize = 16 * 1024;
/// What it costs to locate a value and to word a sentence about it.
const SENTENCE_STEPS: usize = 50;
/// What it costs to compare an unknown key with one known name.
const NEAREST_STEPS: usize = 200;
/// What is said of a value that is invalid when the reason takes too much work to find.
const UNEXPLAINED: &str = "does not match its schema";

/// Lists the violations of a value that is known to be invalid, in at most `steps` of work.
pub fn violations(graph: &Graph, value: Instance, steps: usize) -> Violations {
    collect(graph, value, steps, |collector, root| collector.explain(ROOT, root, true))
}

/// Lists the numbers in `value` that `is_wrong` holds for, in at most `steps` of work.
pub fn wrong_numbers(graph: &Graph, value: Instance, steps: usize, is_wrong: fn(&str) -> bool) -> Violations {
    collect(graph, value, steps, |collector, root| collector.visit_numbers(root, is_wrong))
}

fn collect(
    graph: &Graph,
    value: Instance,
    steps: usize,
    visit: impl Fn(&mut ViolationCollector, &LocatedValue),
) -> Violations {
    let mut collector = ViolationCollector {
        graph,
        violations: Violations::default(),
        seen: HashSet::new(),
        deepest: Default::default(),
    };
    let outcome = work::within(steps, || {
        let sensitivity = Sensitivity::of_root(graph, value);
        visit(&mut collector, &LocatedValue::new(graph, value, sensitivity, String::new(), String::new()));
    });
    let ViolationCollector { mut violations, deepest: (pointer, name), .. } = collector;
    if violations.found.is_empty() {
        let sentence = format!("{} {UNEXPLAINED}.", subject(graph, &pointer, &name));
        violations.found.push(Violation { pointer, sentence });
    }
    if let Err(reason) = outcome {
        violations.found.extend(Violations::of_too_much_work(graph, &reason).found);
    }
    violations
}

/// A part of the checked value, with its position in the whole.
struct LocatedValue<'a> {
    graph: &'a Graph,
    instance: Instance<'a>,
    /// The part as a tree. If it is text, this has no items, and of its fields only those that the schema names, without
    /// their own members.
    value: Cow<'a, Value>,
    sensitivity: Sensitivity,
    pointer: String,
    /// The position as a sentence writes it, such as `lines[0].sku`.
    name: String,
}

impl<'a> LocatedValue<'a> {
    fn new(graph: &'a Graph, instance: Instance<'a>, sensitivity: Sensitivity, pointer: String, name: String) -> Self {
        work::spend(SENTENCE_STEPS + pointer.len() / 4);
        let mut value = instance.shallow_value();
        if let (Cow::Owned(Value::Object(fields)), Some(root)) = (&mut value, graph.validator(ROOT)) {
            let named = instance.entries().filter(|(key, _)| root.names_key(key));
            fields.extend(named.map(|(key, field)| (key.into_owned(), field.shallow_value().into_owned())));
        }
        Self { graph, instance, value, sensitivity, pointer, name }
    }

    fn is_masked(&self) -> bool {
        self.sensitivity.is_masked()
    }

    /// Steps into a field. An undeclared key is data, so it is written as `*` inside a masked value.
    fn field(&self, key: &str, field: Instance<'a>, is_declared: bool) -> Self {
        let label = if is_declared || !self.is_masked() { clip(key, 64) } else { "*".into() };
        let name = if self.name.is_empty() { label.to_string() } else { format!("{}.{label}", self.name) };
        let sensitivity = self.sensitivity.of_field(self.graph, key, field);
        Self::new(self.graph, field, sensitivity, join_pointer(&self.pointer, &label), name)
    }

    fn item(&self, index: usize, item: Instance<'a>) -> Self {
        let (pointer, name) = (format!("{}/{index}", self.pointer), format!("{}[{index}]", self.name));
        Self::new(self.graph, item, self.sensitivity.of_item(self.graph, index, item), pointer, name)
    }

    /// Describes the value for the end of a sentence, after the word "got".
    fn describe(&self) -> String {
        match &*self.value {
            Value::Array(_) | Value::Object(_) => Types::of(&self.value).in_words(),
            _ if self.is_masked() => format!("{} (not shown)", Types::of(&self.value).in_words()),
            value => wording::quote(value),
        }
    }
}

struct ViolationCollector<'a> {
    graph: &'a Graph,
    violations: Violations,
    /// The pairs of a node and a value's address that have been checked, since many paths can lead to one definition.
    seen: HashSet<(NodeId, usize)>,
    /// The pointer and name of the last value that was found invalid, to report if the work runs out before the reason.
    deepest: (String, String),
}

impl ViolationCollector<'_> {
    fn report(&mut self, located: &LocatedValue, problem: &str) {
        work::spend(SENTENCE_STEPS);
        let subject = subject(self.graph, &located.pointer, &located.name);
        let violation = Violation { pointer: located.pointer.clone(), sentence: format!("{subject} {problem}.") };
        let violations = &mut self.violations;
        if violations.found.contains(&violation) {
        } else if violations.found.len() < MAX_VIOLATIONS {
            violations.found.push(violation);
        } else {
            violations.has_more = true;
        }
    }

    /// Reports how a value breaks a schema, if it does. `locate` is called only then, since most values are valid.
    fn visit<'v, Located: Borrow<LocatedValue<'v>>>(
        &mut self,
        id: NodeId,
        value: Instance,
        locate: impl FnOnce() -> Located,
    ) {
        let is_large = value.kind().is_container()
            && match value {
                Instance::Text(view) => view.json().len() > LARGE_TEXT_BYTES,
                _ => value.weight(LARGE_VALUES) > LARGE_VALUES,
            };
        if !self.violations.has_more && (is_large || !self.graph.is_valid(id, value)) {
            self.explain(id, locate().borrow(), !is_large);
        }
    }

    fn explain(&mut self, id: NodeId, located: &LocatedValue, is_known_invalid: bool) {
        let (graph, instance) = (self.graph, located.instance);
        if !self.seen.insert((id, instance.address())) {
            return;
        }
        if is_known_invalid {
            self.deepest = (located.pointer.clone(), located.name.clone());
        }
        let node = &graph[id];
        if !node.types.admits(&located.value) {
            return match wording::expected(graph, id) {
                Some(expected) => self.report(located, &format!("must be {expected}; got {}", located.describe())),
                None => self.report(located, "is not accepted; leave it out"),
            };
        }
        let found_before = self.violations.found.len();
        if self.report_length(id, located) {
            return;
        }
        self.report_own_errors(id, located);
        match instance.kind() {
            JsonKind::Object => self.visit_object(id, located),
            JsonKind::Array => self.visit_array(id, located),
            _ => {}
        }
        node.all_of.iter().for_each(|&id| self.visit(id, instance, || located));
        node.unions.iter().for_each(|union| self.visit_union(union, located));
        for conditional in &node.conditionals {
            let applies = match &conditional.when {
                Condition::Matches(test) => graph.is_valid(*test, instance),
                Condition::Fails(test) => !graph.is_valid(*test, instance),
                Condition::Has(key) => located.value.get(key).is_some(),
            };
            if applies {
                self.visit(conditional.then, instance, || located);
            }
        }
        // The walk above does not check `unevaluated*`, or patterns that `regex` cannot compile. If it found nothing,
        // the node's whole validator gives the reason.
        let has_unwalked_keywords = !node.some_members.is_empty() || !node.patterns.is_empty();
        if self.violations.found.len() == found_before
            && (has_unwalked_keywords || is_known_invalid && found_before == 0)
            && let Some(validator) = graph.validator(id).filter(|it| is_known_invalid || !it.is_valid(instance))
        {
            let report = || validator.first_error(instance, |error| self.report_error(error, located));
            if work::within(MAX_ERROR_STEPS, report).is_err() {
                self.report_unwalked_keyword(id, located);
            }
        }
    }

    /// Names the keyword that the walk left unchecked, for a value that is too large to say which member breaks it.
    fn report_unwalked_keyword(&mut self, id: NodeId, located: &LocatedValue) {
        let unwalked: &[&str] = match located.instance.kind() {
            JsonKind::Array => &["unevaluatedItems"],
            _ if self.graph[id].patterns.iter().all(|(regex, _)| regex.is_some()) => &["unevaluatedProperties"],
            _ => &["patternProperties", "additionalProperties", "unevaluatedProperties"],
        };
        let present = unwalked.iter().filter(|keyword| self.graph.source(id).get(keyword).is_some());
        match Vec::from_iter(present.map(|keyword| format!("`{keyword}`"))).join(" or ") {
            keywords if keywords.is_empty() => self.report(located, UNEXPLAINED),
            keywords => self.report(located, &format!("does not satisfy its schema's {keywords}")),
        }
    }

    /// Reports an array or an object that is too long, and returns whether it was. Nothing else is said of such a value:
    /// its members have not been normalized, so they would be blamed for what a repair or a default would put right.
    fn report_length(&mut self, id: NodeId, located: &LocatedValue) -> bool {
        let (graph, kind) = (self.graph, located.instance.kind());
        let Some(limit) = graph.max_members(&graph.certainly_applied(vec![id]), kind) else { return false };
        let members = located.instance.member_count();
        if members > limit {
            self.report(located, &wording::too_long(kind, limit, members, located.is_masked()));
        }
        members > limit
    }

    fn report_own_errors(&mut self, id: NodeId, located: &LocatedValue) {
        let Some(validator) = self.graph.own_validator(id) else { return };
        let (instance, report) = (located.instance, |error: &ValidationError| self.report_error(error, located));
        if instance.entries().nth(MAX_KEYS_FOR_ALL_ERRORS).is_some() {
            validator.first_error(instance, report);
        } else {
            validator.each_error(instance, report);
        }
    }

    fn report_error(&mut self, error: &ValidationError, located: &LocatedValue) {
        if let ValidationErrorKind::Required { property: Value::String(key) } = error.kind()
            && error.instance_path().is_empty()
        {
            return self.report_missing(located, key, None);
        }
        let members = || located.instance.member_count();
        self.report(located, &wording::problem(error, &located.describe(), &members, located.is_masked()));
    }

    fn report_missing(&mut self, object: &LocatedValue, key: &str, schema: Option<NodeId>) {
        let located = object.field(key, Instance::Tree(&Value::Null), true);
        match schema.and_then(|id| wording::expected(self.graph, id)) {
            Some(expected) => self.report(&located, &format!("is required and must be {expected}")),
            None => self.report(&located, "is required"),
        }
        let missing = &mut self.violations.missing;
        if missing.len() < MAX_MISSING && !missing.contains(&located.name) {
            missing.push(located.name);
        }
    }

    fn visit_array(&mut self, id: NodeId, located: &LocatedValue) {
        for (index, item) in located.instance.items().enumerate() {
            match self.graph[id].item(index) {
                Some(schema) if !self.violations.has_more => self.visit(schema, item, || located.item(index, item)),
                _ => return,
            }
        }
    }

    fn visit_object(&mut self, id: NodeId, located: &LocatedValue) {
        let graph = self.graph;
        let node = &graph[id];
        let is_absent = |key: &str| located.value.get(key).is_none();
        for key in node.required.iter().filter(|key| is_absent(key)) {
            self.report_missing(located, key, node.properties.get(key).copied());
        }
        for (key, field) in located.instance.entries() {
            if self.violations.has_more {
                return;
            }
            let locate = || located.field(&key, field, node.properties.contains_key(&*key));
            for schema in node.field(&key) {
                if Some(schema) != node.additional || graph[schema].types != Types::NONE {
                    self.visit(schema, field, locate);
                    continue;
                }
                work::spend(node.properties.len() * NEAREST_STEPS);
                let known = wording::visible_properties(graph, id);
                let listed = wording::list(known.iter().map(|name| format!("`{name}`")));
                let advice = match nearest(&key, known.iter().copied(), 1).first() {
                    Some(near) if is_absent(near) => {
                        format!("the nearest is `{near}`, and the known ones are {listed}")
                    }
                    _ if known.is_empty() => "leave it out".into(),
                    _ => format!("the known ones are {listed}"),
                };
                self.report(&locate(), &format!("is not a known property; {advice}"));
            }
        }
    }

    /// Reports the violations of the one branch that the value seems meant for, or else lists the branches.
    fn visit_union(&mut self, union: &Union, located: &LocatedValue) {
        let (graph, value) = (self.graph, &*located.value);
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
        // The branches that were ruled out cannot match an array or an object, so they need not read it.
        if let [branch] = intended[..]
            && located.instance.kind().is_container()
        {
            return self.visit(branch, located.instance, || located);
        }
        let matches = union.branches.iter().filter(|&&branch| graph.is_valid(branch, located.instance)).count();
        if matches == 1 || matches > 1 && !union.exclusive {
            return;
        }
        let listed = || wording::list(union.branches.iter().map(|&branch| wording::branch(graph, branch)));
        match intended[..] {
            _ if matches > 1 => {
                self.report(located, &format!("must be exactly one of: {}; it is {matches} of them", listed()))
            }
            [branch] if graph[branch].types.admits(value) => self.explain(branch, located, true),
            _ if value.is_object() => self.report(located, &format!("must be one of: {}", listed())),
            _ => self.report(located, &format!("must be one of: {}; got {}", listed(), located.describe())),
        }
    }

    /// Reports the wrong numbers in a value that holds at least one.
    fn visit_numbers(&mut self, located: &LocatedValue, is_wrong: fn(&str) -> bool) {
        self.deepest = (located.pointer.clone(), located.name.clone());
        let Some(number) = located.instance.as_number() else {
            let items = located.instance.items().enumerate().filter(|(_, item)| item.any_number(is_wrong));
            let fields = located.instance.entries().filter(|(_, field)| field.any_number(is_wrong));
            let items = items.map(|(index, item)| located.item(index, item));
            for member in items.chain(fields.map(|(key, field)| located.field(&key, field, false))) {
                self.visit_numbers(&member, is_wrong);
                if self.violations.has_more {
                    break;
                }
            }
            return;
        };
        if number::is_out_of_range(number) {
            let (digits, exponent) = (number::MAX_DIGITS, number::MAX_EXPONENT);
            self.report(located, &format!("must have at most {digits} digits and an exponent within ±{exponent}"));
        } else if number::underflows(number) {
            self.report(located, "is too close to zero for a double, so the skill would read it as 0");
        } else {
            self.report(located, "is too large for a double, so the skill would read it as infinity");
        }
    }
}
