//! Judges what a value could become once it is normalized, without changing it. Normalizing and the search for
//! violations both use this, so that they agree on which branch of a union the sender meant.

use serde_json::Value;

use super::{
    graph::{Graph, NodeId, Union},
    types::Types,
    work,
};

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
        let could_fit = |branch, quotes_numbers: bool| {
            let mut properties = nodes(branch).flat_map(|node| &node.properties);
            properties.all(|(key, &id)| {
                work::spend(2);
                let sent = fields.get(key).filter(|field| !field.is_null() && *field != "" && !graph.is_hidden(id));
                let is_quoted = |field: &Value| field.is_number() && wants_string_for_number(graph[id].types);
                sent.is_none_or(|field| could_become(graph, id, field) || quotes_numbers && is_quoted(field))
            })
        };
        let as_sent: Vec<_> = branches.iter().copied().filter(|&branch| could_fit(branch, false)).collect();
        if !as_sent.is_empty() {
            return as_sent;
        }
        branches.retain(|&branch| could_fit(branch, true));
    }
    branches
}

/// Whether a number can only have been meant as a string where the schema allows these types.
pub fn wants_string_for_number(types: Types) -> bool {
    types.overlaps(Types::STRING) && !types.overlaps(Types::NUMBER)
}

/// Whether `value` could pass the schema's `type` and `enum` once normalized.
fn could_become(graph: &Graph, id: NodeId, value: &Value) -> bool {
    let ids = graph.certainly_applied(vec![id]);
    let types = graph[id].types;
    resolve_alias(graph, &ids, value).is_some()
        || match value {
            Value::String(text) if types.overlaps(Types::STRING) => {
                let mut lists = ids.iter().filter_map(|&id| graph[id].spellings());
                lists.all(|options| options.contains(text) || options.in_other_case(text).is_some())
            }
            Value::String(_) => types != Types::NULL && types != Types::NONE,
            _ => types.admits(value),
        }
}

/// The value that `value` stands for under `x-aliases`, unless it is an allowed option itself.
pub fn resolve_alias<'a>(graph: &'a Graph, ids: &[NodeId], value: &Value) -> Option<&'a Value> {
    if ids.iter().all(|&id| graph[id].aliases.is_empty()) {
        return None;
    }
    let text = match value {
        Value::String(text) => text.trim().to_lowercase(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => return None,
    };
    work::spend(4 + text.len() / 4);
    let meant = ids.iter().find_map(|&id| graph[id].aliases.get(&text)).filter(|meant| *meant != value)?;
    let is_option = |&id: &NodeId| match value {
        Value::String(text) => graph[id].spellings().is_some_and(|options| options.contains(text)),
        _ => graph[id].options.iter().flatten().inspect(|_| work::spend(1)).any(|option| option == value),
    };
    (!graph.possibly_applied(ids.to_vec()).iter().any(is_option)).then_some(meant)
}
