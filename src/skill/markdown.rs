//! Finds the front matter and the body of a `SKILL.md`, even one that was pasted with a code fence around it.

use std::ops::Range;

use crate::yaml::Fence;

/// Where the parts of a file are, as ranges of bytes.
pub struct MarkdownParts {
    /// The text between the two `---` lines.
    pub front_matter: Option<Range<usize>>,
    pub body: Range<usize>,
    /// The file without its fence. This is the body if the front matter turns out to be prose between two rules.
    pub whole: Range<usize>,
}

/// The front matter that opens on this line is never closed.
pub struct UnclosedFrontMatter(pub usize);

pub fn split(text: &str) -> Result<MarkdownParts, UnclosedFrontMatter> {
    let is_rule = |line: &str| line.trim_end().len() >= 3 && line.trim_end().bytes().all(|byte| byte == b'-');
    let is_opening_rule = |(_, line): &(Range<usize>, &str)| is_rule(line.trim_start());
    let mut lines = filled_lines(text, 0..text.len()).peekable();
    // A body may begin with a code block of its own, so a fence must show that it holds the file.
    let holds_file = |fence: &Fence| {
        is_any_of(fence, ["markdown", "md"]) || filled_lines(text, 0..text.len()).nth(1).iter().any(is_opening_rule)
    };
    let fence = lines.peek().and_then(|(_, line)| Fence::parse(line)).filter(holds_file);
    let start = lines.next_if(|_| fence.is_some()).map_or(0, |(at, _)| at.end);
    let whole = without_closing_fence(text, start..text.len());
    let Some((opening, _)) = lines.next_if(is_opening_rule) else {
        return Ok(MarkdownParts { front_matter: None, body: whole.clone(), whole });
    };
    let Some((closing, _)) = lines.find(|(_, line)| is_rule(line) || line.trim_end() == "...") else {
        return Err(UnclosedFrontMatter(line_number(text, opening.start)));
    };
    // A fence may also hold the front matter alone. It then closes before the body, and leaves no code block open.
    let ends_fence = |(at, line): &(Range<usize>, &str)| {
        fence.zip(Fence::parse(line)).is_some_and(|(opening, closing)| {
            closing.closes(opening)
                && !is_any_of(&opening, ["markdown", "md"])
                && unclosed_fence(text, at.end..text.len()).is_none()
                && (is_any_of(&opening, ["yaml", "yml"]) || !is_wrapped_code(text, at.start))
        })
    };
    let body_start = lines.next_if(ends_fence).map_or(closing.end, |(at, _)| at.end);
    let body = without_closing_fence(text, body_start..text.len());
    Ok(MarkdownParts { front_matter: Some(opening.end..closing.start), body, whole })
}

/// The number of the line that holds the byte at `offset`, starting at 1.
pub fn line_number(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

fn is_any_of(fence: &Fence, languages: [&str; 2]) -> bool {
    languages.iter().any(|language| fence.language.eq_ignore_ascii_case(language))
}

/// Whether the text from `start` on reads as a body with whole code blocks, followed by the end of the file's fence.
fn is_wrapped_code(text: &str, start: usize) -> bool {
    let end = without_closing_fence(text, start..text.len()).end;
    start < end && end < text.len()
}

/// Cuts off a last line that is a fence, unless it closes a code block within the range.
fn without_closing_fence(text: &str, within: Range<usize>) -> Range<usize> {
    match unclosed_fence(text, within.clone()) {
        Some((at, fence)) if fence.language.is_empty() && text[at.end..within.end].trim().is_empty() => {
            within.start..at.start
        }
        _ => within,
    }
}

/// The line that opens a code block which is still open at the end of the range.
fn unclosed_fence(text: &str, within: Range<usize>) -> Option<(Range<usize>, Fence<'_>)> {
    let fences = filled_lines(text, within).filter_map(|(at, line)| Some((at, Fence::parse(line)?)));
    fences.fold(None, |open, (at, fence)| match open {
        None => Some((at, fence)),
        Some((_, opening)) if fence.closes(opening) => None,
        still_open => still_open,
    })
}

/// The lines within a range that are not blank, each with its own range.
fn filled_lines(text: &str, within: Range<usize>) -> impl Iterator<Item = (Range<usize>, &str)> {
    let mut end = within.start;
    let lines = text[within].split_inclusive('\n').map(move |line| {
        end += line.len();
        (end - line.len()..end, line)
    });
    lines.filter(|(_, line)| !line.trim().is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_fence_changes_neither_part(
            blocks in prop::collection::vec(select(vec!["Text 测\n", "\n", "```sh\nls\n```\n", "~~~\n```\n~~~\n", "```\na\n```\n"]), 0..4),
            (opening, middle, closing) in select(vec![
                ("", "", ""),
                ("```markdown\n", "", "```\n"),
                ("```\n", "", "```"),
                ("\n~~~~ md\n\n", "", "~~~~\n\n"),
                ("```md\n", "", ""),
                ("", "", "```\n"),
                ("```yaml\n", "```\n", ""),
            ]),
        ) {
            let (front, body) = ("a: |\n  ```\n", blocks.concat());
            let text = format!("{opening}---\n{front}---\n{middle}{body}{closing}");
            let parts = split(&text).ok().unwrap();
            prop_assert_eq!((&text[parts.front_matter.unwrap()], text[parts.body].trim()), (front, body.trim()));
        }
    }
}
