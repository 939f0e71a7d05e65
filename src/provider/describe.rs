//! Writes a tool's description: the author's text, then examples and a caution that help a model to choose, within a
//! limit on its length.

use crate::{
    skill::{Level, Skill},
    text::clip,
};

const ONLY_WHEN_ASKED: &str = "Use it only when the user explicitly asks.";

pub fn describe(skill: &Skill, max_chars: usize) -> String {
    let caution = match (skill.cost == Level::High, skill.risk == Level::High) {
        (true, true) => format!("\nIt is costly and risky. {ONLY_WHEN_ASKED}"),
        (true, false) => format!("\nIt is costly. {ONLY_WHEN_ASKED}"),
        (false, true) => format!("\nIt is risky. {ONLY_WHEN_ASKED}"),
        (false, false) => String::new(),
    };
    let lists = [("\nUse for: ", &skill.applicable_scenes), ("\nNot for: ", &skill.negative_examples)];
    let room = max_chars.saturating_sub(caution.len());

    // The caution is never cut. However long the author's text is, the examples may take a quarter of the remaining
    // room.
    let reserved = examples(lists, room / 4).chars().count();
    let text = clip(skill.description.trim(), room - reserved);
    format!("{text}{}{caution}", examples(lists, room.saturating_sub(text.chars().count())))
}

/// Writes the examples that fit in `room` characters. It takes whole ones from each list in turn, so that neither list
/// crowds out the other.
fn examples(lists: [(&str, &Vec<String>); 2], mut room: usize) -> String {
    let mut lines = [String::new(), String::new()];
    for index in 0..lists[0].1.len().max(lists[1].1.len()) {
        for ((heading, list), line) in lists.iter().zip(&mut lines) {
            let Some(example) = list.get(index) else { continue };
            let piece = format!("{}\"{example}\"", if line.is_empty() { heading } else { ", " });
            if let Some(left) = room.checked_sub(piece.chars().count()) {
                line.push_str(&piece);
                room = left;
            }
        }
    }
    lines.concat()
}
