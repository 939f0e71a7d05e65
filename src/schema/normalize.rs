//! Repairs arguments before they are validated, but only where the schema leaves no doubt about what the model meant.

use serde_json::{Map, Value};

use super::{
    Repair,
    graph::{Graph, NodeId, ROOT, Union},
    number,
    types::Types,
};
use crate::{
    json::{self, join_pointer},
    text::clip,
};

/// A record lists this many repairs, and then one that says there were more.
const MAX_REPAIRS: usize = 100;
/// How many values one normalization may copy to try a union's branches or to nest defaults. A recursive schema can
/// multiply both.
const COPY_BUDGET: usize = 200_000;

/// Changes `arguments` in place, and adds each change to `repairs`.
pub fn normalize(graph: &Graph, arguments: &mut Value, max_nesting: usize, repairs: &mut Vec<Repair>) {
    let mut normalizer =
        Normalizer { graph, max_nesting, repairs: Some(repairs), budget: COPY_BUDGET, defaulting: Vec::new() };
    let possible = if graph.has_hidden { graph.possibly_applied(vec![ROOT]) } else { Vec::new() };
    normalizer.visit(arguments, vec![ROOT], &possible, &ValuePath::ROOT);
}

/// The position of a value in the arguments. It becomes text only when a repair is recorded.
struct ValuePath<'a> {
    /// The parent's path and the step from there, or `None` at the root.
    last: Option<(&'a ValuePath<'a>, PathStep<'a>)>,
    depth: usize,
}

enum PathStep<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> ValuePath<'a> {
    const ROOT: Self = Self { last: None, depth: 0 };

    fn child(&'a self, step: PathStep<'a>) -> Self {
        Self { last: Some((self, step)), depth: self.depth + 1 }
    }

    fn pointer(&self) -> String {
        match &self.last {
            None => String::new(),
            Some((parent, PathStep::Key(key))) => join_pointer(&parent.pointer(), &clip(key, 64)),
            Some((parent, PathStep::Index(index))) => format!("{}/{index}", parent.pointer()),
        }
    }
}

struct Normalizer<'a> {
    graph: &'a Graph,
    max_nesting: usize,
    /// Where repairs are recorded. It is `None` while a trial copy or a default is being normalized.
    repairs: Option<&'a mut Vec<Repair>>,
    /// What is left of `COPY_BUDGET`.
    budget: usize,
    /// The object schemas whose defaults are being filled in, outermost first.
    defaulting: Vec<NodeId>,
}

impl Normalizer<'_> {
    /// Normalizes `value` and its members. All of `ids` apply to it. Any of `possible` may apply, which matters only
    /// for dropping hidden properties.
    fn visit(&mut self, value: &mut Value, ids: Vec<NodeId>, possible: &[NodeId], path: &ValuePath) {
        if ids.is_empty() && possible.is_empty() {
            return;
        }
        let graph = self.graph;
        let mut ids = graph.certainly_applied(ids);
        let mut done = 0;
        if let Value::Object(fields) = value {
            self.drop_unwanted_nulls(fields, &ids, path);
        }
        // Choosing a branch adds schemas, which may have aliases, types and unions of their own.
        while done < ids.len() {
            self.repair_scalar(value, &ids, path);
            let fresh = std::mem::replace(&mut done, ids.len())..ids.len();
            for index in fresh {
                for union in &graph[ids[index]].unions {
                    if let Some(branch) = self.choose_branch(union, value, path) {
                        let more: Vec<_> =
                            graph.certainly_applied(vec![branch]).into_iter().filter(|id| !ids.contains(id)).collect();
                        ids.extend(more);
                    }
                }
            }
        }
        match value {
            Value::Object(fields) => self.visit_object(fields, &ids, possible, path),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    let item_ids = ids.iter().filter_map(|&id| graph[id].item(index)).collect();
                    self.visit(
                        item,
                        item_ids,
                        &graph.possibly_applied_to_item(possible, index),
                        &path.child(PathStep::Index(index)),
                    );
                }
            }
            _ => {}
        }
    }

    /// Drops the nulls that no branch accepts. In strict mode a model sends every property of every branch, with nulls
    /// for those that it does not mean, and they would hide which branch it does mean.
    fn drop_unwanted_nulls(&mut self, fields: &mut Map<String, Value>, ids: &[NodeId], path: &ValuePath) {
        let graph = self.graph;
        let branches = |id: NodeId| !graph[id].unions.is_empty() || !graph[id].conditionals.is_empty();
        if !ids.iter().any(|&id| branches(id)) || !fields.values().any(Value::is_null) {
            return;
        }
        let possible = graph.possibly_applied(ids.to_vec());
        fields.retain(|key, field| {
            let mut declared = possible.iter().filter_map(|&id| graph[id].properties.get(key)).peekable();
            let is_unwanted = field.is_null()
                && declared.peek().is_some()
                && !declared.any(|&id| graph[id].types.admits(field))
                && !ids.iter().any(|&id| graph[id].required.contains(key));
            if is_unwanted {
                self.record(&path.child(PathStep::Key(key)), "null_dropped");
            }
            !is_unwanted
        });
    }

    fn repair_scalar(&mut self, value: &mut Value, ids: &[NodeId], path: &ValuePath) {
        let graph = self.graph;
        let types = graph.types(ids);
        if let Some(meant) = resolve_alias(graph, ids, value) {
            *value = meant.clone();
            self.record(path, "alias");
        }
        if let Value::String(text) = value {
            if !types.overlaps(Types::STRING) {
                let levels_left = self.max_nesting.saturating_sub(path.depth);
                if let Some(parsed) = parse_string(text, levels_left).filter(|parsed| types.admits(parsed)) {
                    *value = parsed;
                    self.record(path, "parsed_string");
                }
            } else if let Some(option) =
                ids.iter().find_map(|&id| option_in_other_case(graph[id].options.as_ref()?, text))
            {
                *text = option.into();
                self.record(path, "enum_case");
            }
        }
        if let Value::Number(written) = value
            && !types.overlaps(Types::FRACTION)
            && !number::is_written_as_integer(written)
            && let Some(integer) = number::as_integer(written).filter(|_| types.overlaps(Types::INTEGER))
        {
            *written = integer;
            self.record(path, "whole_number");
        }
    }

    /// Returns the branch that the model meant, or `None` if none fits, or several fit and would normalize the value
    /// differently.
    fn choose_branch(&mut self, union: &Union, value: &Value, path: &ValuePath) -> Option<NodeId> {
        let graph = self.graph;
        let mut candidates = candidates(graph, union, value);
        if candidates.len() < 2 {
            return candidates.pop();
        }
        // Scalars cost nothing. They cannot multiply the work, so even a long list of them is normalized to its end.
        let cost = if value.is_object() || value.is_array() { count_values(value, self.budget) } else { 0 };
        self.spend(cost * candidates.len())?;
        if candidates.iter().any(|&branch| graph.is_valid(branch, value)) {
            candidates.retain(|&branch| graph.is_valid(branch, value));
        }
        if let [only] = candidates[..] {
            return Some(only);
        }
        let mut outcomes = candidates.into_iter().filter_map(|branch| {
            let mut copy = value.clone();
            self.visit_unrecorded(&mut copy, vec![branch], path);
            graph.is_valid(branch, &copy).then_some((branch, copy))
        });
        let (branch, outcome) = outcomes.next()?;
        outcomes.all(|(_, other)| other == outcome).then_some(branch)
    }

    fn visit_object(&mut self, fields: &mut Map<String, Value>, ids: &[NodeId], possible: &[NodeId], path: &ValuePath) {
        let graph = self.graph;
        let nodes = || ids.iter().map(|&id| &graph[id]);
        self.restore_keys(fields, ids, path);
        fields.retain(|key, field| {
            let field_ids: Vec<_> = nodes().flat_map(|node| node.field(key)).collect();
            let is_declared = nodes().any(|node| node.properties.contains_key(key));
            // An undeclared key is data, which may be sensitive, so a repair's path does not show it.
            let is_secret = !is_declared && graph[ROOT].holds_sensitive;
            let path = path.child(PathStep::Key(if is_secret { "*" } else { key }));
            let field_possible = graph.possibly_applied_to_field(possible, key);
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
                self.visit(field, field_ids, &field_possible, &path);
                return true;
            };
            self.record(&path, rule);
            false
        });
        for &id in ids {
            self.apply_defaults(fields, id, ids, path);
        }
    }

    /// Puts each real key back in place of the alias that a provider was given for it.
    fn restore_keys(&mut self, fields: &mut Map<String, Value>, ids: &[NodeId], path: &ValuePath) {
        let graph = self.graph;
        if ids.iter().all(|&id| graph[id].keys_by_alias.is_empty() && graph[id].applied().next().is_none()) {
            return;
        }
        let nodes: Vec<_> = graph.possibly_applied(ids.to_vec()).into_iter().map(|id| &graph[id]).collect();
        let mut keys_by_alias: Vec<_> = nodes.iter().flat_map(|node| &node.keys_by_alias).collect();
        keys_by_alias.sort();
        for (alias, key) in keys_by_alias {
            let is_free = !fields.contains_key(key) && !nodes.iter().any(|node| node.properties.contains_key(alias));
            if is_free && let Some(field) = fields.shift_remove(alias) {
                fields.insert(key.clone(), field);
                self.record(&path.child(PathStep::Key(key)), "key_restored");
            }
        }
    }

    fn apply_defaults(&mut self, fields: &mut Map<String, Value>, object: NodeId, ids: &[NodeId], path: &ValuePath) {
        let graph = self.graph;
        // A default inside a recursive schema would otherwise contain itself.
        if self.defaulting.contains(&object) {
            return;
        }
        for (key, default) in &graph[object].defaults {
            if fields.contains_key(key) {
                continue;
            }
            let (mut field, path) = (default.clone(), path.child(PathStep::Key(key)));
            // `default: {}` gets its nested defaults, just as if `{}` had been sent. Any other default is used as it is
            // written, hidden properties included.
            if field.as_object().is_some_and(Map::is_empty) && path.depth < self.max_nesting && self.spend(1).is_some()
            {
                self.defaulting.push(object);
                self.visit_unrecorded(&mut field, ids.iter().flat_map(|&id| graph[id].field(key)).collect(), &path);
                self.defaulting.pop();
            }
            fields.insert(key.clone(), field);
            self.record(&path, "default");
        }
    }

    /// Normalizes a value without recording its repairs.
    fn visit_unrecorded(&mut self, value: &mut Value, ids: Vec<NodeId>, path: &ValuePath) {
        let repairs = self.repairs.take();
        self.visit(value, ids, &[], path);
        self.repairs = repairs;
    }

    /// Takes `cost` from the budget. If too little is left, it empties the budget and returns `None`.
    fn spend(&mut self, cost: usize) -> Option<()> {
        let left = self.budget.checked_sub(cost);
        self.budget = left.unwrap_or(0);
        left.map(drop)
    }

    fn record(&mut self, path: &ValuePath, rule: &str) {
        match &mut self.repairs {
            Some(repairs) if repairs.len() < MAX_REPAIRS => {
                repairs.push(Repair { path: path.pointer(), rule: rule.into() })
            }
            Some(repairs) if repairs.len() == MAX_REPAIRS => {
                repairs.push(Repair { path: String::new(), rule: "more".into() })
            }
            _ => {}
        }
    }
}

/// The branches of a union that the value could match, judging only by the `type` and `enum` of the value and of its
/// direct fields.
pub fn candidates(graph: &Graph, union: &Union, value: &Value) -> Vec<NodeId> {
    let mut branches = union.branches.clone();
    branches.retain(|&branch| could_become(graph, branch, value));
    // A value of the right type is never converted in order to fit another branch.
    if branches.iter().any(|&branch| graph[branch].types.admits(value)) {
        branches.retain(|&branch| graph[branch].types.admits(value));
    } else if value.is_string() && union.branches.iter().any(|&branch| graph[branch].types.admits(value)) {
        branches.clear();
    }
    if let (Value::Object(fields), [_, _, ..]) = (value, &branches[..]) {
        let nodes = |branch| graph.certainly_applied(vec![branch]).into_iter().map(|id| &graph[id]);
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
fn could_become(graph: &Graph, id: NodeId, value: &Value) -> bool {
    let ids = graph.certainly_applied(vec![id]);
    let types = graph[id].types;
    resolve_alias(graph, &ids, value).is_some()
        || match value {
            Value::String(text) if types.overlaps(Types::STRING) => {
                let mut lists = ids.iter().filter_map(|&id| graph[id].options.as_ref());
                lists.all(|options| options.contains(value) || option_in_other_case(options, text).is_some())
            }
            Value::String(_) => types != Types::NULL && types != Types::NONE,
            _ => types.admits(value),
        }
}

/// The value that `value` stands for under `x-aliases`, unless it is an allowed option itself.
fn resolve_alias<'a>(graph: &'a Graph, ids: &[NodeId], value: &Value) -> Option<&'a Value> {
    if ids.iter().all(|&id| graph[id].aliases.is_empty()) {
        return None;
    }
    let text = match value {
        Value::String(text) => text.trim().to_lowercase(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => return None,
    };
    let meant = ids.iter().find_map(|&id| graph[id].aliases.get(&text)).filter(|meant| *meant != value)?;
    let mut options =
        graph.possibly_applied(ids.to_vec()).into_iter().flat_map(|id| graph[id].options.iter().flatten());
    (!options.any(|option| option == value)).then_some(meant)
}

/// The only option that differs from `text` in nothing but letter case.
fn option_in_other_case<'a>(options: &'a [Value], text: &str) -> Option<&'a str> {
    if options.iter().any(|option| option == text) {
        return None;
    }
    let lower = |text: &'_ str| text.chars().flat_map(char::to_lowercase).collect::<Vec<_>>();
    let wanted = lower(text);
    let is_alike = |option: &&str| option.chars().flat_map(char::to_lowercase).eq(wanted.iter().copied());
    let mut alike = options.iter().filter_map(Value::as_str).filter(is_alike);
    alike.next().filter(|_| alike.next().is_none())
}

/// Reads a string that was sent where the schema wants another type. Python's booleans are read too.
fn parse_string(text: &str, max_nesting: usize) -> Option<Value> {
    match text.trim() {
        "True" | "TRUE" => Some(true.into()),
        "False" | "FALSE" => Some(false.into()),
        text => json::parse(text.as_bytes(), max_nesting).ok().filter(number::all_in_range),
    }
}

/// Counts the values in `value`, with one more for each 256 bytes of a string, and stops just past `limit`.
fn count_values(value: &Value, limit: usize) -> usize {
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
