//! Where each value of a document stands in its text.

use std::ops::Range;

use crate::yaml::{
    Fence,
    events::{ParserEvent, ParserEvents},
};

/// One value, and the bytes that it takes. A block collection ends where its last value does.
pub struct Span {
    pub bytes: Range<usize>,
    pub shape: Shape,
    /// A sequence's items, or a mapping's keys and values in turn.
    pub children: Vec<Span>,
}

#[derive(PartialEq)]
pub enum Shape {
    Scalar(String),
    Alias,
    Sequence { is_flow: bool },
    Mapping { is_flow: bool },
}

impl Span {
    /// Reads a text that is known to parse. It gives `None` for one that has no document.
    pub fn of(text: &str) -> Option<Self> {
        // A Markdown fence around the document becomes a comment of the same length.
        let is_fence = |line: &str| !line.starts_with([' ', '\t']) && Fence::parse(line).is_some();
        let hide_fence = |line: &str| if is_fence(line) { line.replacen(['`', '~'], "#", 1) } else { line.into() };
        let text: String = text.split_inclusive('\n').map(hide_fence).collect();

        let mut open: Vec<Self> = Vec::new();
        for (event, _, bytes) in ParserEvents::new(&text) {
            let span = |shape| Self { bytes: bytes.clone(), shape, children: Vec::new() };
            let finished = match event {
                ParserEvent::Open { is_mapping, is_flow, .. } => {
                    open.push(span(if is_mapping { Shape::Mapping { is_flow } } else { Shape::Sequence { is_flow } }));
                    continue;
                }
                ParserEvent::Close => {
                    let mut closed = open.pop()?;
                    closed.bytes.end = if closed.is_flow() { bytes.end } else { closed.children.last()?.bytes.end };
                    closed
                }
                ParserEvent::Scalar { text, .. } => span(Shape::Scalar(text)),
                ParserEvent::Alias(_) => span(Shape::Alias),
            };
            match open.last_mut() {
                Some(parent) => parent.children.push(finished),
                None => return Some(finished),
            }
        }
        None
    }

    pub fn is_flow(&self) -> bool {
        matches!(self.shape, Shape::Sequence { is_flow: true } | Shape::Mapping { is_flow: true })
    }

    /// The value inside this one, by key or by position in a sequence.
    pub fn child(&self, step: &str) -> Option<&Self> {
        match self.shape {
            Shape::Sequence { .. } => self.children.get(step.parse::<usize>().ok()?),
            _ => self.children.chunks(2).find(|entry| entry[0].shape == Shape::Scalar(step.into()))?.get(1),
        }
    }

    /// The last item of a sequence, or the last key of a mapping.
    pub fn last_member(&self) -> Option<&Self> {
        self.children.iter().nth_back(usize::from(matches!(self.shape, Shape::Mapping { .. })))
    }

    /// The value with which this one ends, at any depth.
    pub fn last_leaf(&self) -> &Self {
        self.children.last().filter(|_| !self.is_flow()).map_or(self, Self::last_leaf)
    }

    /// This value and all that are inside it, in the order of the text.
    pub fn descendants(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.children.iter().flat_map(Self::descendants)).collect()
    }
}
