//! Changes arguments only where the schema leaves no doubt about what the model meant.

use serde_json::{Map, Value};

use super::{
    Repair,
    graph::{Graph, Id, ROOT, Union},
    number,
    types::Types,
};
use crate::{
    json::{self, join},
    text::clip,
};

/// A record lists this many repairs, and then one that says there were more.
const MAX_REPAIRS: usize = 100;
/// Values that may be copied to try branches or to nest defaults, both of which a recursive schema can multiply.
const FUEL: usize = 200_000;

pub fn normalize(graph: &Graph, arguments: &mut Value, max_nesting: usize, repairs: &mut Vec<Repair>) {
    let mut normalizer = Normalizer { graph, max_nesting, repairs: Some(repairs), fuel: FUEL, defaulting: Vec::new() };
    let possible = if graph.has_hidden { graph.possible(vec![ROOT]) } else { Vec::new() };
    normalizer.visit(arguments, vec![ROOT], &possible, &Place::ROOT);
}

/// Where a value is. It becomes text only when a repair is recorded.
struct Place<'a> {
    parent: Option<&'a Place<'a>>,
    step: Step<'a>,
    depth: usize,
}

enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> Place<'a> {
    const ROOT: Self = Self { parent: None, step: Step::Index(0), depth: 0 };

    fn then(&'a self, step: Step<'a>) -> Self {
        Self { parent: Some(self), step, depth: self.depth + 1 }
    }

    fn pointer(&self) -> String {
        match (self.parent, &self.step) {
            (None, _) => String::new(),
            (Some(parent), Step::Key(key)) => join(&parent.pointer(), &clip(key, 64)),
            (Some(parent), Step::Index(index)) => format!("{}/{index}", parent.pointer()),
        }
    }
}

struct Normalizer<'a> {
    graph: &'a Graph,
    max_nesting: usize,
    /// `None` while working on a copy or a default.
    repairs: Option<&'a mut Vec<Repair>>,
    fuel: usize,
    /// The objects whose defaults are being filled in.
    defaulting: Vec<Id>,
}

impl Normalizer<'_> {
    /// All of `ids` apply to `value`. Any of `possible` may, which matters only for hidden properties.
    fn visit(&mut self, value: &mut Value, ids: Vec<Id>, possible: &[Id], place: &Place) {
        if ids.is_empty() && possible.is_empty() {
            return;
        }
        let graph = self.graph;
        let mut ids = graph.certain(ids);
        let mut done = 0;
        if let Value::Object(fields) = value {
            self.drop_unwanted_nulls(fields, &ids, place);
        }
        // Choosing a branch adds schemas, which may have aliases, types and unions of their own.
        while done < ids.len() {
            self.repair_scalar(value, &ids, place);
            let fresh = std::mem::replace(&mut done, ids.len())..ids.len();
            for index in fresh {
                for union in &graph[ids[index]].unions {
                    if let Some(branch) = self.choose(union, value, place) {
                        let more: Vec<_> =
                            graph.certain(vec![branch]).into_iter().filter(|id| !ids.contains(id)).collect();
                        ids.extend(more);
                    }
                }
            }
        }
        match value {
            Value::Object(fields) => self.visit_object(fields, &ids, possible, place),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    let item_ids = ids.iter().filter_map(|&id| graph[id].item(index)).collect();
                    self.visit(item, item_ids, &graph.possible_item(possible, index), &place.then(Step::Index(index)));
                }
            }
            _ => {}
        }
    }

    /// A strict model sends every property of every branch, with nulls for those that it does not mean. They would
    /// hide which branch it does mean.
    fn drop_unwanted_nulls(&mut self, fields: &mut Map<String, Value>, ids: &[Id], place: &Place) {
        let graph = self.graph;
        let branches = |id: Id| !graph[id].unions.is_empty() || !graph[id].conditionals.is_empty();
        if !ids.iter().any(|&id| branches(id)) || !fields.values().any(Value::is_null) {
            return;
        }
        let possible = graph.possible(ids.to_vec());
        fields.retain(|key, field| {
            let mut declared = possible.iter().filter_map(|&id| graph[id].properties.get(key)).peekable();
            let is_unwanted = field.is_null()
                && declared.peek().is_some()
                && !declared.any(|&id| graph[id].types.admits(field))
                && !ids.iter().any(|&id| graph[id].required.contains(key));
            if is_unwanted {
                self.record(&place.then(Step::Key(key)), "null_dropped");
            }
            !is_unwanted
        });
    }

    fn repair_scalar(&mut self, value: &mut Value, ids: &[Id], place: &Place) {
        let graph = self.graph;
        let types = graph.types(ids);
        if let Some(meant) = resolve_alias(graph, ids, value) {
            *value = meant.clone();
            self.record(place, "alias");
        }
        if let Value::String(text) = value {
            if !types.overlaps(Types::STRING) {
                let levels_left = self.max_nesting.saturating_sub(place.depth);
                if let Some(parsed) = parse(text, levels_left).filter(|parsed| types.admits(parsed)) {
                    *value = parsed;
                    self.record(place, "parsed_string");
                }
            } else if let Some(option) = ids.iter().find_map(|&id| recase(graph[id].options.as_ref()?, text)) {
                *text = option.into();
                self.record(place, "enum_case");
            }
        }
        if let Value::Number(written) = value
            && !types.overlaps(Types::FRACTION)
            && !number::is_written_as_integer(written)
            && let Some(integer) = number::as_integer(written).filter(|_| types.overlaps(Types::INTEGER))
        {
            *written = integer;
            self.record(place, "whole_number");
        }
    }

    /// The branch that the model meant, unless several fit and would normalize the value differently.
    fn choose(&mut self, union: &Union, value: &Value, place: &Place) -> Option<Id> {
        let graph = self.graph;
        let mut candidates = candidates(graph, union, value);
        if candidates.len() < 2 {
            return candidates.pop();
        }
        // Scalars cannot multiply the work, so even a long list of them is normalized to its end.
        let cost = if value.is_object() || value.is_array() { size(value, self.fuel) } else { 0 };
        self.spend(cost * candidates.len())?;
        if candidates.iter().any(|&branch| graph.is_valid(branch, value)) {
            candidates.retain(|&branch| graph.is_valid(branch, value));
        }
        if let [only] = candidates[..] {
            return Some(only);
        }
        let mut outcomes = candidates.into_iter().filter_map(|branch| {
            let mut copy = value.clone();
            self.visit_silently(&mut copy, vec![branch], place);
            graph.is_valid(branch, &copy).then_some((branch, copy))
        });
        let (branch, outcome) = outcomes.next()?;
        outcomes.all(|(_, other)| other == outcome).then_some(branch)
    }

    fn visit_object(&mut self, fields: &mut Map<String, Value>, ids: &[Id], possible: &[Id], place: &Place) {
        let graph = self.graph;
        let nodes = || ids.iter().map(|&id| &graph[id]);
        self.restore_keys(fields, ids, place);
        fields.retain(|key, field| {
            let field_ids: Vec<_> = nodes().flat_map(|node| node.field(key)).collect();
            let is_declared = nodes().any(|node| node.properties.contains_key(key));
            // The keys of a map are data, which may be sensitive.
            let is_secret = !is_declared && graph[ROOT].holds_sensitive;
            let place = place.then(Step::Key(if is_secret { "*" } else { key }));
            let field_possible = graph.possible_field(possible, key);
            let is_optional = || {
                is_declared
                    && (!nodes().any(|node| node.required.contains(key))
                        || nodes().flat_map(|node| &node.defaults).any(|(name, _)| name == key))
            };
            let is_hidden = match is_declared {
                true => field_ids.iter().any(|&id| graph.is_hidden(id)),
                false => field_possible.iter().any(|&id| graph[id].hidden),
            };
            let rule = if is_hidden {
                "hidden_dropped"
            } else if field.is_null() && !graph.types(&field_ids).admits(field) && is_optional() {
                "null_dropped"
            } else if field == "" && is_optional() && !field_ids.iter().all(|&id| graph.is_valid(id, field)) {
                "empty_string_dropped"
            } else {
                self.visit(field, field_ids, &field_possible, &place);
                return true;
            };
            self.record(&place, rule);
            false
        });
        for &id in ids {
            self.apply_defaults(fields, id, ids, place);
        }
    }

    fn restore_keys(&mut self, fields: &mut Map<String, Value>, ids: &[Id], place: &Place) {
        let graph = self.graph;
        if ids.iter().all(|&id| graph[id].renamed.is_empty() && graph[id].applied().next().is_none()) {
            return;
        }
        let nodes: Vec<_> = graph.possible(ids.to_vec()).into_iter().map(|id| &graph[id]).collect();
        let mut renamed: Vec<_> = nodes.iter().flat_map(|node| &node.renamed).collect();
        renamed.sort();
        for (alias, key) in renamed {
            let is_free = !fields.contains_key(key) && !nodes.iter().any(|node| node.properties.contains_key(alias));
            if is_free && let Some(field) = fields.shift_remove(alias) {
                fields.insert(key.clone(), field);
                self.record(&place.then(Step::Key(key)), "key_restored");
            }
        }
    }

    fn apply_defaults(&mut self, fields: &mut Map<String, Value>, holder: Id, ids: &[Id], place: &Place) {
        let graph = self.graph;
        // A default inside a recursive schema would otherwise contain itself.
        if self.defaulting.contains(&holder) {
            return;
        }
        for (key, default) in &graph[holder].defaults {
            if fields.contains_key(key) {
                continue;
            }
            let (mut field, place) = (default.clone(), place.then(Step::Key(key)));
            // `default: {}` gives the same as sending `{}`. A default's own hidden properties stay.
            if field.as_object().is_some_and(Map::is_empty) && place.depth < self.max_nesting && self.spend(1).is_some()
            {
                self.defaulting.push(holder);
                self.visit_silently(&mut field, ids.iter().flat_map(|&id| graph[id].field(key)).collect(), &place);
                self.defaulting.pop();
            }
            fields.insert(key.clone(), field);
            self.record(&place, "default");
        }
    }

    fn visit_silently(&mut self, value: &mut Value, ids: Vec<Id>, place: &Place) {
        let repairs = self.repairs.take();
        self.visit(value, ids, &[], place);
        self.repairs = repairs;
    }

    fn spend(&mut self, cost: usize) -> Option<()> {
        let left = self.fuel.checked_sub(cost);
        self.fuel = left.unwrap_or(0);
        left.map(drop)
    }

    fn record(&mut self, place: &Place, rule: &str) {
        match &mut self.repairs {
            Some(repairs) if repairs.len() < MAX_REPAIRS => {
                repairs.push(Repair { path: place.pointer(), rule: rule.into() })
            }
            Some(repairs) if repairs.len() == MAX_REPAIRS => {
                repairs.push(Repair { path: String::new(), rule: "more".into() })
            }
            _ => {}
        }
    }
}

/// The branches that a look at the value's own level does not rule out.
pub fn candidates(graph: &Graph, union: &Union, value: &Value) -> Vec<Id> {
    let mut branches = union.branches.clone();
    branches.retain(|&branch| could_become(graph, branch, value));
    // A value of the right type is never converted in order to fit another branch.
    if branches.iter().any(|&branch| graph[branch].types.admits(value)) {
        branches.retain(|&branch| graph[branch].types.admits(value));
    } else if value.is_string() && union.branches.iter().any(|&branch| graph[branch].types.admits(value)) {
        branches.clear();
    }
    if let (Value::Object(fields), [_, _, ..]) = (value, &branches[..]) {
        let nodes = |branch| graph.certain(vec![branch]).into_iter().map(|id| &graph[id]);
        branches.retain(|&branch| {
            let mut properties = nodes(branch).flat_map(|node| &node.properties);
            properties.all(|(key, &id)| {
                let sent = fields.get(key).filter(|field| !field.is_null() && *field != "" && !graph.is_hidden(id));
                sent.is_none_or(|field| could_become(graph, id, field))
            })
        });
    }
    branches
}

/// Whether `value` could pass the schema's `type` and `enum` once normalized.
fn could_become(graph: &Graph, id: Id, value: &Value) -> bool {
    let ids = graph.certain(vec![id]);
    let types = graph[id].types;
    resolve_alias(graph, &ids, value).is_some()
        || match value {
            Value::String(text) if types.overlaps(Types::STRING) => {
                let mut lists = ids.iter().filter_map(|&id| graph[id].options.as_ref());
                lists.all(|options| options.contains(value) || recase(options, text).is_some())
            }
            Value::String(_) => types != Types::NULL && types != Types::NONE,
            _ => types.admits(value),
        }
}

fn resolve_alias<'a>(graph: &'a Graph, ids: &[Id], value: &Value) -> Option<&'a Value> {
    if ids.iter().all(|&id| graph[id].aliases.is_empty()) {
        return None;
    }
    let text = match value {
        Value::String(text) => text.trim().to_lowercase(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => return None,
    };
    let meant = ids.iter().find_map(|&id| graph[id].aliases.get(&text)).filter(|meant| *meant != value)?;
    let mut options = graph.possible(ids.to_vec()).into_iter().flat_map(|id| graph[id].options.iter().flatten());
    (!options.any(|option| option == value)).then_some(meant)
}

/// The only option that differs from `text` in nothing but letter case.
fn recase<'a>(options: &'a [Value], text: &str) -> Option<&'a str> {
    if options.iter().any(|option| option == text) {
        return None;
    }
    let lower = |text: &'_ str| text.chars().flat_map(char::to_lowercase).collect::<Vec<_>>();
    let wanted = lower(text);
    let is_alike = |option: &&str| option.chars().flat_map(char::to_lowercase).eq(wanted.iter().copied());
    let mut alike = options.iter().filter_map(Value::as_str).filter(is_alike);
    alike.next().filter(|_| alike.next().is_none())
}

fn parse(text: &str, max_nesting: usize) -> Option<Value> {
    match text.trim() {
        "True" | "TRUE" => Some(true.into()),
        "False" | "FALSE" => Some(false.into()),
        text => json::parse(text.as_bytes(), max_nesting).ok().filter(number::all_in_range),
    }
}

/// How many values `value` holds, counting no further than just past `limit`.
fn size(value: &Value, limit: usize) -> usize {
    let (mut count, mut pending) = (0, vec![value]);
    while let Some(next) = pending.pop().filter(|_| count <= limit) {
        count += 1;
        match next {
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => pending.extend(fields.values()),
            Value::String(text) => count += text.len() / 256,
            _ => {}
        }
    }
    count
}
