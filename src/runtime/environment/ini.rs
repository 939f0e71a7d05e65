//! Reads the INI files of pip and npm.

#[derive(Debug, PartialEq)]
pub struct IniEntry {
    pub section: String,
    pub key: String,
    pub value: String,
}

/// Lists the entries in order. `delimiters` may stand between a key and its value. A line that is indented further than
/// the key above it continues that key's value, on a new line.
pub fn parse(text: &str, delimiters: &[char]) -> Vec<IniEntry> {
    let (mut entries, mut section, mut key_indent) = (Vec::<IniEntry>::new(), "", None);
    for line in text.lines() {
        let (content, indent) = (line.trim(), line.len() - line.trim_start().len());
        if content.is_empty() || content.starts_with(['#', ';']) {
            continue;
        }
        if let Some(entry) = entries.last_mut().filter(|_| key_indent.is_some_and(|key_indent| indent > key_indent)) {
            entry.value = format!("{}\n{content}", entry.value).trim_start().into();
        } else if let Some((name, _)) = content.strip_prefix('[').and_then(|rest| rest.rsplit_once(']')) {
            (section, key_indent) = (name, None);
        } else if let Some((key, value)) = content.split_once(delimiters) {
            entries.push(IniEntry { section: section.into(), key: key.trim().into(), value: value.trim().into() });
            key_indent = Some(indent);
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_layout_gives_the_same_entries(
            pairs in prop::collection::vec(("[a-z-]{1,6}", prop::collection::vec("[a-z测][a-z:/=#]{0,6}", 1..3)), 0..4),
            indent in " {0,2}",
            delimiter in r" ?[=:]( |\n   |)",
            end in r"\r?\n(# note\n|\n|)",
        ) {
            let line = |(key, items): &(String, Vec<String>)| {
                format!("{indent}{key}{delimiter}{}{end}", items.join(&format!("{end}    ")))
            };
            let text = format!("[global]{end}{}", pairs.iter().map(line).collect::<String>());
            let entry = |(key, items): (String, Vec<String>)| IniEntry { section: "global".into(), key, value: items.join("\n") };
            prop_assert_eq!(parse(&text, &['=', ':']), pairs.into_iter().map(entry).collect::<Vec<_>>());
        }
    }
}
