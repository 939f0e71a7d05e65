//! Equality as `enum`, `const` and `uniqueItems` mean it: numbers by their value, and objects in any order of keys.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, Hash, Hasher, RandomState},
};

use crate::{
    json::JsonKind,
    schema::{decimal::Decimal, instance::Instance, work},
};

/// What it costs to hash a value and to look the hash up.
const HASH_STEPS: usize = 4;
/// How many entries of an object are indexed at a time, which bounds the memory for comparing two wide ones.
const ENTRIES_PER_PASS: usize = 100_000;

pub fn are_equal(left: Instance, right: Instance) -> bool {
    work::spend(1);
    match left.kind() {
        kind if kind != right.kind() => false,
        JsonKind::Null | JsonKind::Boolean => left.as_bool() == right.as_bool(),
        JsonKind::Number => left.as_number().map(Decimal::new) == right.as_number().map(Decimal::new),
        JsonKind::String => left.as_text() == right.as_text(),
        _ if left.member_count() != right.member_count() => false,
        JsonKind::Array => left.items().zip(right.items()).all(|(left, right)| are_equal(left, right)),
        JsonKind::Object => has_every_entry(left, right),
    }
}

fn has_every_entry(object: Instance, of: Instance) -> bool {
    let mut entries = of.entries().peekable();
    while entries.peek().is_some() {
        let wanted: HashMap<_, _> = entries.by_ref().take(ENTRIES_PER_PASS).collect();
        work::spend(wanted.len() * HASH_STEPS);
        let equal = object.entries().filter(|(key, field)| wanted.get(key).is_some_and(|it| are_equal(*field, *it)));
        if equal.count() < wanted.len() {
            return false;
        }
    }
    true
}

/// Whether no two items of an array are equal.
pub fn has_unique_items(array: Instance) -> bool {
    // The hash has a random key, so a sender cannot make different items share one. Items that do are all but surely
    // equal, so only the hashes are kept, and the search for the earlier item happens once.
    let (keys, mut seen) = (RandomState::new(), HashSet::new());
    array.items().enumerate().all(|(index, item)| {
        let item_hash = hash(item, &keys);
        let is_same = |earlier| hash(earlier, &keys) == item_hash && are_equal(earlier, item);
        seen.insert(item_hash) || !array.items().take(index).any(is_same)
    })
}

fn hash(value: Instance, keys: &RandomState) -> u64 {
    work::spend(HASH_STEPS);
    let mut hasher = keys.build_hasher();
    hasher.write_u8(value.kind() as u8);
    match value.kind() {
        JsonKind::Null | JsonKind::Boolean => value.as_bool().hash(&mut hasher),
        JsonKind::Number => value.as_number().map(Decimal::new).hash(&mut hasher),
        JsonKind::String => value.as_text().hash(&mut hasher),
        JsonKind::Array => value.items().for_each(|item| hasher.write_u64(hash(item, keys))),
        JsonKind::Object => {
            // A sum is the same in any order.
            let entries = value.entries().map(|(key, field)| keys.hash_one((key, hash(field, keys))));
            hasher.write_u64(entries.fold(0, u64::wrapping_add));
        }
    }
    hasher.finish()
}
