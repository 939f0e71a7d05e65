//! Writes the start of a value as indented JSON, for a person to read.

use super::JsonView;

/// Stops soon after `max_bytes`, since indentation can make JSON many times longer.
pub fn pretty(value: JsonView, max_bytes: usize) -> String {
    let mut text = String::new();
    write(value, 0, max_bytes, &mut text);
    text
}

fn write(value: JsonView, depth: usize, max_bytes: usize, text: &mut String) {
    let json = value.json();
    if !value.kind().is_container() || json.len() == "[]".len() {
        return text.push_str(&json[..json.ceil_char_boundary(max_bytes + 1)]);
    }
    let new_line = |text: &mut String, depth| text.extend(["\n"].into_iter().chain(std::iter::repeat_n("  ", depth)));
    let items = value.items().map(|item| (None, item));
    for (position, (key, member)) in items.chain(value.written_entries().map(|(key, it)| (Some(key), it))).enumerate() {
        if text.len() > max_bytes {
            return;
        }
        text.push_str(if position == 0 { &json[..1] } else { "," });
        new_line(text, depth + 1);
        text.extend(key.into_iter().flat_map(|key| [key.json(), ": "]));
        write(member, depth + 1, max_bytes, text);
    }
    new_line(text, depth);
    text.push_str(&json[json.len() - 1..]);
}
