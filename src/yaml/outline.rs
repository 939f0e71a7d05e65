//! A first pass over a text, which finds where each value is and refuses what would be costly or ambiguous to read.

use std::collections::HashMap;

use super::{
    error::Error,
    events::{ParserEvent, ParserEvents},
};
use crate::text::clip;

/// How many bytes aliases may add to a document. Each value counts as its text and `VALUE_COST` more.
const MAX_EXPANSION: usize = 4 << 20;
const VALUE_COST: usize = 32;

/// Where and how one value was written.
#[derive(Debug, Default)]
pub struct OutlineNode {
    /// The line on which the value starts or, for a mapping's entry, the line of its key.
    pub line: usize,
    content: OutlineContent,
}

/// A file can hold a value for every two bytes, so the members are in slices with no room to spare.
#[derive(Debug)]
enum OutlineContent {
    /// A scalar as it was typed.
    Text(Box<str>),
    Items(Box<[OutlineNode]>),
    /// A mapping's entries, sorted by key.
    Entries(Box<[(Box<str>, OutlineNode)]>),
}

impl Default for OutlineContent {
    fn default() -> Self {
        Self::Items(Box::default())
    }
}

impl OutlineNode {
    /// The value as it was typed, if it is a scalar.
    pub fn text(&self) -> Option<&str> {
        if let OutlineContent::Text(text) = &self.content { Some(text) } else { None }
    }

    /// The value inside this one, by key or by position in a sequence.
    pub fn child(&self, step: &str) -> Option<&Self> {
        match &self.content {
            OutlineContent::Text(_) => None,
            OutlineContent::Items(items) => items.get(step.parse::<usize>().ok()?),
            OutlineContent::Entries(entries) => {
                Some(&entries[entries.binary_search_by_key(&step, |(key, _)| key).ok()?].1)
            }
        }
    }
}

/// A value's size once its aliases are expanded.
#[derive(Clone, Copy)]
struct ExpandedSize {
    cost: usize,
    depth: usize,
}

/// What an anchor's name stands for.
enum Anchored {
    /// The value is a collection that has not ended, so an alias to it would be a cycle.
    Open,
    Complete {
        size: ExpandedSize,
        text: Option<Box<str>>,
    },
}

/// A mapping or a sequence whose end has not been read yet.
struct OpenCollection {
    line: usize,
    items: Vec<OutlineNode>,
    entries: HashMap<Box<str>, OutlineNode>,
    size: ExpandedSize,
    is_mapping: bool,
    anchor: Option<String>,
    /// The key that waits for its value, and its line.
    key: Option<(Box<str>, usize)>,
}

/// Returns the outline of the text's one document. After a syntax error the outline is incomplete, and `serde_yaml`
/// reports the error.
pub fn outline(text: &str, max_nesting: usize) -> Result<OutlineNode, Error> {
    let mut open: Vec<OpenCollection> = Vec::new();
    let mut anchors: HashMap<String, Anchored> = HashMap::new();
    let mut expansion = 0;
    let mut root = None;
    for (event, line, _) in ParserEvents::new(text) {
        let too_deep = || {
            Error::at(line, format!("it is nested more than {max_nesting} levels deep (the `limits.nesting` setting)"))
        };
        let (node, size, anchor) = match event {
            ParserEvent::Open { .. } if open.len() == max_nesting => return Err(too_deep()),
            ParserEvent::Open { is_mapping, anchor, .. } => {
                anchors.extend(anchor.clone().map(|name| (name, Anchored::Open)));
                let (items, entries, size) = (Vec::new(), HashMap::new(), ExpandedSize { cost: VALUE_COST, depth: 1 });
                open.push(OpenCollection { line, items, entries, size, is_mapping, anchor, key: None });
                continue;
            }
            ParserEvent::Close => {
                let Some(closed) = open.pop() else { break };
                closed.close()
            }
            ParserEvent::Scalar { text, is_plain, anchor } => {
                let is_key = open.last().is_some_and(|parent| parent.is_mapping && parent.key.is_none());
                if is_key && is_plain && text.starts_with(char::is_whitespace) {
                    return Err(Error::at(line, "it is indented with no-break or wide spaces; use ordinary spaces"));
                }
                let size = ExpandedSize { cost: VALUE_COST + text.len(), depth: 0 };
                (OutlineNode { line, content: OutlineContent::Text(text.into()) }, size, anchor)
            }
            ParserEvent::Alias(name) => {
                let (size, text) = match anchors.get(&name) {
                    Some(Anchored::Complete { size, text }) => (size, text),
                    Some(Anchored::Open) => return Err(too_deep()),
                    None => break,
                };
                expansion += size.cost;
                if expansion > MAX_EXPANSION {
                    return Err(Error::at(line, "its aliases expand to more than 4 MiB; use fewer of them"));
                }
                if open.len() + size.depth > max_nesting {
                    return Err(too_deep());
                }
                (OutlineNode { line, content: text.clone().map(OutlineContent::Text).unwrap_or_default() }, *size, None)
            }
        };
        anchors.extend(anchor.map(|name| (name, Anchored::Complete { size, text: node.text().map(Box::from) })));
        match open.last_mut() {
            Some(parent) => parent.add(node, size)?,
            None if root.is_none() => root = Some(node),
            // A closing `---` starts a second, empty document.
            None if node.text() == Some("") => {}
            None => return Err(Error::at(node.line, "a second document starts after `---`; keep one to a file")),
        }
    }
    Ok(root.unwrap_or_default())
}

impl OpenCollection {
    /// Returns the finished node, with its size and its anchor.
    fn close(self) -> (OutlineNode, ExpandedSize, Option<String>) {
        let content = if self.is_mapping {
            let mut entries: Box<[_]> = self.entries.into_iter().collect();
            entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            OutlineContent::Entries(entries)
        } else {
            OutlineContent::Items(self.items.into())
        };
        (OutlineNode { line: self.line, content }, self.size, self.anchor)
    }

    /// Adds the next node: a sequence's item, a mapping's key, or the value of the key before it.
    fn add(&mut self, node: OutlineNode, size: ExpandedSize) -> Result<(), Error> {
        self.size.cost += size.cost;
        self.size.depth = self.size.depth.max(size.depth + 1);
        if !self.is_mapping {
            self.items.push(node);
        } else if let Some((key, line)) = self.key.take() {
            self.entries.insert(key, OutlineNode { line, ..node });
        } else {
            let OutlineContent::Text(key) = node.content else {
                return Err(Error::at(
                    node.line,
                    "a key must be text; put quotes around a value that starts with `{{`",
                ));
            };
            if let Some(first) = self.entries.get(&key) {
                let message = format!("`{}` is already set on line {}; keep one of them", clip(&key, 80), first.line);
                return Err(Error::at(node.line, message));
            }
            self.key = Some((key, node.line));
        }
        Ok(())
    }
}
