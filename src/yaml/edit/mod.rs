//! Changes one value of a document, and leaves the rest of its text as its author wrote it.
//!
//! Each edit is parsed again and compared with the value that it should give, so a text that is beyond this module is
//! refused and never damaged.

mod spans;
mod style;
#[cfg(test)]
mod tests;

use serde_json::Value;
use spans::{Shape, Span};
use style::{Style, column, indentation, line_start};

use super::Error;

/// Gives `path` this value. A path is made of keys and of positions in sequences, and missing keys are added.
pub fn set(text: &str, path: &[&str], value: Value, max_nesting: usize) -> Result<String, Error> {
    edit(text, path, false, |place| *place = value, max_nesting)
}

/// Adds an item to the sequence at `path`. A single value there becomes the sequence's first item.
pub fn append(text: &str, path: &[&str], item: Value, max_nesting: usize) -> Result<String, Error> {
    let push = |place: &mut Value| match place {
        Value::Array(items) => items.push(item),
        Value::Null => *place = vec![item].into(),
        single => *single = vec![single.take(), item].into(),
    };
    edit(text, path, true, push, max_nesting)
}

fn edit(
    whole: &str,
    path: &[&str],
    appends: bool,
    change: impl FnOnce(&mut Value),
    max_nesting: usize,
) -> Result<String, Error> {
    let refusal = |message: &str| Error { line: None, message: message.into() };
    let text = whole.trim_start_matches('\u{feff}');
    if text.replace("\r\n", "").contains('\r') {
        return Err(refusal("its lines end in a carriage return alone; save it with LF or CRLF"));
    }
    let parse = |text: &str| super::parse(&super::normalize(text), max_nesting);
    let mut wanted = parse(text)?;
    change(place_at(&mut wanted, path).ok_or_else(|| refusal("a value that should be a mapping is something else"))?);

    let edited = match Span::of(text) {
        Some(root) => Editor { text, style: Style::of(text, &root) }.rewrite(&root, None, path, &wanted, appends),
        None => first_entries(text, &wanted),
    };
    if parse(&edited).ok() != Some(wanted) {
        return Err(refusal("the edit would also change another value, as it does where an alias shares this one"));
    }
    Ok([&whole[..whole.len() - text.len()], &edited].concat())
}

fn place_at<'a>(value: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(value, |value, step| match value {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Object(_) | Value::Null => Some(&mut value[*step]),
        _ => None,
    })
}

/// Writes a mapping below the comments of a text that has no document yet.
fn first_entries(text: &str, wanted: &Value) -> String {
    let style = Style::of(text, &Span { bytes: 0..0, shape: Shape::Alias, children: Vec::new() });
    let entries = wanted.as_object().into_iter().flatten();
    let lines: String = entries.map(|(key, value)| style.block_entry(key, value, 0) + style.newline).collect();
    [text, if text.is_empty() || text.ends_with('\n') { "" } else { style.newline }, &lines].concat()
}

struct Editor<'a> {
    text: &'a str,
    style: Style,
}

impl Editor<'_> {
    /// Follows `path` from `span` as far as the text has it, and writes there what it takes for `span` to be `wanted`.
    fn rewrite(&self, span: &Span, parent: Option<&Span>, path: &[&str], wanted: &Value, appends: bool) -> String {
        match (path, &span.shape) {
            ([step, rest @ ..], _) if let Some(child) = span.child(step) => {
                let wanted = step.parse::<usize>().ok().and_then(|at| wanted.get(at)).unwrap_or(&wanted[*step]);
                self.rewrite(child, Some(span), rest, wanted, appends)
            }
            ([key, ..], Shape::Mapping { is_flow: true }) => {
                self.add_to_flow(span, &self.style.flow_entry(key, &wanted[*key]))
            }
            ([key, ..], Shape::Mapping { is_flow: false }) => self.add_block_entry(span, key, &wanted[*key]),
            ([], Shape::Sequence { is_flow }) if appends => match &wanted[span.children.len()] {
                item if *is_flow => self.add_to_flow(span, &self.style.flow(item)),
                item => self.add_block_item(span, item),
            },
            _ => self.replace(span, parent, wanted),
        }
    }

    fn replace(&self, span: &Span, parent: Option<&Span>, wanted: &Value) -> String {
        let (start, written) = (span.bytes.start, self.text[span.bytes.clone()].trim_end());
        let block = parent.filter(|parent| written.is_empty() && parent.shape == Shape::Mapping { is_flow: false });
        let key_column = block.map(|block| column(self.text, block.children[0].bytes.start));
        if let Some(lines) = key_column.and_then(|column| self.style.block_lines(wanted, column)) {
            return self.insert(self.line_end(start), &lines);
        }
        // A comment may follow the `|` or `>` of a block scalar.
        let header = written.lines().next().filter(|_| written.starts_with(['|', '>']));
        let comment = header.and_then(|header| Some(&header[header.find([' ', '\t'])?..])).unwrap_or_default();
        let space = if written.is_empty() && !self.text[..start].ends_with(' ') { " " } else { "" };
        [&self.text[..start], space, &self.style.flow(wanted), comment, &self.text[start + written.len()..]].concat()
    }

    fn add_to_flow(&self, span: &Span, member: &str) -> String {
        let (Some(last), Some(value)) = (span.last_member(), span.children.last()) else {
            return self.insert(span.bytes.end - 1, member);
        };
        let (start, end) = (last.bytes.start, value.bytes.end);
        if !self.text[line_start(self.text, start)..start].trim().is_empty() {
            return self.insert(end, &format!(", {member}"));
        }
        // The members have a line each, and a comment on the last one's line stays with it.
        let line = self.style.next_line(column(self.text, start)) + member;
        let rest = &self.text[end..self.line_end(end)];
        match rest.split('#').next().unwrap_or_default().trim() {
            "," => self.insert(end + rest.len(), &(line + ",")),
            "" => [&self.text[..end], ",", rest, &line, &self.text[end + rest.len()..]].concat(),
            _ => self.insert(end, &format!(",{line}")),
        }
    }

    fn add_block_entry(&self, span: &Span, key: &str, value: &Value) -> String {
        let last_key = span.last_member().expect("a block mapping has a key").bytes.start;
        let column = column(self.text, last_key);
        let (entry, next_line) = (self.style.block_entry(key, value, column), self.style.next_line(column));
        // A line after a block scalar that ends the text would add a line break to that scalar.
        let leaf = &span.last_leaf().bytes;
        if self.text[leaf.clone()].starts_with(['|', '>']) && !self.text[leaf.clone()].ends_with('\n') {
            return self.insert(last_key, &(entry + &next_line));
        }
        self.insert(self.block_end(span, column), &(next_line + &entry))
    }

    fn add_block_item(&self, span: &Span, item: &Value) -> String {
        let dash = self.text[..span.children[0].bytes.start]
            .rmatch_indices('-')
            .map(|(at, _)| at)
            .find(|at| self.text[line_start(self.text, *at)..*at].chars().all(|c| matches!(c, ' ' | '-')));
        let dashes = column(self.text, dash.unwrap_or(span.bytes.start));
        let written = match (item, &span.children[span.children.len() - 1].shape) {
            (Value::Object(entries), Shape::Mapping { is_flow: false }) if !entries.is_empty() => {
                let lines = entries.iter().map(|(key, value)| self.style.block_entry(key, value, dashes + 2));
                Vec::from_iter(lines).join(&self.style.next_line(dashes + 2))
            }
            _ => self.style.flow(item),
        };
        self.insert(self.block_end(span, dashes), &format!("{}- {written}", self.style.next_line(dashes)))
    }

    /// The end of the last line of a block collection whose members are at `column`. Comments that follow it and are
    /// indented further belong to its last member.
    fn block_end(&self, span: &Span, column: usize) -> usize {
        // A block scalar takes its last line break with it.
        let written = &self.text[..span.bytes.end];
        let mut end = self.line_end(written.strip_suffix('\n').map_or(written, |it| it.trim_end_matches('\r')).len());
        while let Some(next) = self.text[end..].find('\n').map(|at| end + at + 1)
            && indentation(self.text, next) > column
            && self.text[next..].trim_start_matches(' ').starts_with('#')
        {
            end = self.line_end(next);
        }
        end
    }

    /// Where the line that holds the byte at `offset` ends, before its line break.
    fn line_end(&self, offset: usize) -> usize {
        self.text[offset..].find(['\r', '\n']).map_or(self.text.len(), |at| offset + at)
    }

    fn insert(&self, offset: usize, new: &str) -> String {
        [&self.text[..offset], new, &self.text[offset..]].concat()
    }
}
