//! A first pass over a text, which finds where each value is and refuses what would be costly or ambiguous to read.

use std::collections::HashMap;

use super::{
    Error,
    events::{Event, Events},
};
use crate::text::clip;

/// What aliases may add to a document, in bytes and with each value counted as `VALUE_COST` more.
const MAX_EXPANSION: usize = 4 << 20;
const VALUE_COST: usize = 32;

#[derive(Debug, Default)]
pub struct Node {
    /// For a mapping's entry, the line of its key.
    pub line: usize,
    /// A scalar, as it was typed.
    pub text: Option<String>,
    /// By key, or by position in a sequence.
    pub children: HashMap<String, Node>,
}

/// A value's size once its aliases are expanded.
#[derive(Clone, Copy)]
struct Extent {
    cost: usize,
    depth: usize,
}

struct Open {
    node: Node,
    extent: Extent,
    is_mapping: bool,
    anchor: Option<String>,
    /// The key that waits for its value, and its line.
    key: Option<(String, usize)>,
}

/// The first document's outline. After a syntax error it is incomplete, and `serde_yaml` reports the error.
pub fn outline(text: &str, max_nesting: usize) -> Result<Node, Error> {
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<String, (Extent, Option<String>)> = HashMap::new();
    let mut expansion = 0;
    let mut root = None;
    for (event, line) in Events::new(text) {
        let too_deep = || {
            Error::at(line, format!("it is nested more than {max_nesting} levels deep (the `limits.nesting` setting)"))
        };
        let (node, extent, anchor) = match event {
            Event::Open { .. } if open.len() == max_nesting => return Err(too_deep()),
            Event::Open { is_mapping, anchor } => {
                // Until it closes, an alias to this anchor would be a cycle.
                anchors.extend(anchor.clone().map(|name| (name, (Extent { cost: 0, depth: max_nesting }, None))));
                let (node, extent) = (Node { line, ..Node::default() }, Extent { cost: VALUE_COST, depth: 1 });
                open.push(Open { node, extent, is_mapping, anchor, key: None });
                continue;
            }
            Event::Close => {
                let Some(closed) = open.pop() else { break };
                (closed.node, closed.extent, closed.anchor)
            }
            Event::Scalar { text, is_plain, anchor } => {
                let is_key = open.last().is_some_and(|parent| parent.is_mapping && parent.key.is_none());
                if is_key && is_plain && text.starts_with(char::is_whitespace) {
                    return Err(Error::at(line, "it is indented with no-break or wide spaces; use ordinary spaces"));
                }
                let extent = Extent { cost: VALUE_COST + text.len(), depth: 0 };
                (Node { line, text: Some(text), ..Node::default() }, extent, anchor)
            }
            Event::Alias(name) => {
                let Some((extent, text)) = anchors.get(&name) else { break };
                expansion += extent.cost;
                if expansion > MAX_EXPANSION {
                    return Err(Error::at(line, "its aliases expand to more than 4 MiB; use fewer of them"));
                }
                if open.len() + extent.depth > max_nesting {
                    return Err(too_deep());
                }
                (Node { line, text: text.clone(), ..Node::default() }, *extent, None)
            }
        };
        anchors.extend(anchor.map(|name| (name, (extent, node.text.clone()))));
        match open.last_mut() {
            Some(parent) => parent.add(node, extent)?,
            None if root.is_none() => root = Some(node),
            // A closing `---` starts a second, empty document.
            None if node.text.as_deref() == Some("") => {}
            None => return Err(Error::at(node.line, "a second document starts after `---`; keep one to a file")),
        }
    }
    Ok(root.unwrap_or_default())
}

impl Open {
    fn add(&mut self, node: Node, extent: Extent) -> Result<(), Error> {
        self.extent.cost += extent.cost;
        self.extent.depth = self.extent.depth.max(extent.depth + 1);
        if !self.is_mapping {
            self.node.children.insert(self.node.children.len().to_string(), node);
        } else if let Some((key, line)) = self.key.take() {
            self.node.children.insert(key, Node { line, ..node });
        } else {
            let Some(key) = node.text else {
                return Err(Error::at(
                    node.line,
                    "a key must be text; put quotes around a value that starts with `{{`",
                ));
            };
            if let Some(first) = self.node.children.get(&key) {
                let message = format!("`{}` is already set on line {}; keep one of them", clip(&key, 80), first.line);
                return Err(Error::at(node.line, message));
            }
            self.key = Some((key, node.line));
        }
        Ok(())
    }
}
