//! Turns a skill's name into the tool name that providers see.

use crate::hash;

/// The collection's part of a member's name. Another skill's name can have a colon too, so this does not show membership.
pub fn collection_name(member_name: &str) -> Option<&str> {
    member_name.rsplit_once(':').map(|(collection, _)| collection)
}

/// A name that every provider accepts. It depends on the skill's name alone, and a tool name maps to itself.
pub fn tool_name(name: &str) -> String {
    let plain = name.replace(':', "__");
    let is_legal = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    let starts_well = |text: &str| text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    if plain.len() <= 64 && starts_well(&plain) && plain.chars().all(is_legal) {
        return plain;
    }
    let mut legal: String = plain.chars().map(|c| if is_legal(c) { c } else { '_' }).collect();
    if !starts_well(&legal) {
        legal.insert(0, '_');
    }
    legal.truncate(55);
    format!("{legal}_{}", hash::short(name, 4))
}
