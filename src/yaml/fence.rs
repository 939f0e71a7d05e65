//! The Markdown code fence that comes along when a file is copied from a chat or a README.

use std::borrow::Cow;

/// A line that opens or closes a Markdown code block.
#[derive(Clone, Copy)]
pub struct Fence<'a> {
    /// The run of backticks or tildes.
    marks: &'a str,
    /// The first word after the marks, which is empty on a closing line.
    pub language: &'a str,
}

impl<'a> Fence<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let line = line.trim();
        let mark = line.chars().next().filter(|mark| matches!(mark, '`' | '~'))?;
        let (marks, info) = line.split_at(line.len() - line.trim_start_matches(mark).len());
        // A key may start with tildes, and a line of Markdown with inline code.
        let is_other = if mark == '~' { info.ends_with(':') || info.contains(": ") } else { info.contains('`') };
        let language = info.split_whitespace().next().unwrap_or_default();
        (marks.len() >= 3 && !is_other).then_some(Self { marks, language })
    }

    /// Whether this line ends the code block that `opening` began.
    pub fn closes(self, opening: Self) -> bool {
        self.language.is_empty() && self.marks.starts_with(opening.marks)
    }
}

/// Removes a fence line before the YAML and one after it. Every other line keeps its number.
pub fn without_fence(text: &str) -> Cow<'_, str> {
    let mut lines = text.split_inclusive('\n').filter(|line| !matches!(line.trim().chars().next(), None | Some('#')));
    let start_of = |line: &str| line.as_ptr().addr() - text.as_ptr().addr();
    let opening = lines.clone().next().filter(|line| Fence::parse(line).is_some());
    // A block scalar is indented further than the first key, so a fence that is not cannot be part of one.
    let margin = lines.clone().take(if opening.is_some() { 2 } else { 1 }).map(indentation).max().unwrap_or(0);
    if opening.is_some() {
        lines.next();
    }
    let is_closing =
        |line: &&str| indentation(line) <= margin && Fence::parse(line).is_some_and(|fence| fence.language.is_empty());
    let text = &text[..lines.next_back().filter(is_closing).map_or(text.len(), start_of)];
    match opening {
        Some(line) => [&text[..start_of(line)], "\n", &text[start_of(line) + line.len()..]].concat().into(),
        None => text.into(),
    }
}

/// The number of the first line that is a fence and is not indented.
pub fn first_fence_line(text: &str) -> Option<usize> {
    text.lines().position(|line| indentation(line) == 0 && Fence::parse(line).is_some()).map(|index| index + 1)
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}
