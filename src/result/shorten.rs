//! Cuts a long object down to a size, for the record of a call that did not run.

use super::count;
use crate::json::{JsonKind, JsonText, JsonView};

/// The room for the text that stands for a value that is left out.
const STAND_IN_BYTES: usize = 40;
/// The key under which the fields that did not fit at all are counted.
const OTHERS: &str = "…";

/// Keeps the fields that fit in about `max_bytes`, so that a search by an argument still finds the record. Each of the
/// others becomes a string that gives its type and size.
pub fn shorten(arguments: JsonView, max_bytes: usize) -> JsonText {
    if !arguments.is_object() {
        return stand_in(arguments);
    }
    let (mut kept, mut room, mut others) = (Vec::new(), max_bytes, 0);
    for (key, value) in arguments.written_entries() {
        let key_bytes = key.json().len() + ":,".len();
        // No single field takes the room of the short ones after it.
        let fits = key_bytes + value.json().len() <= room.min(max_bytes / 8);
        if key_bytes > max_bytes / 8
            || !fits && room < key_bytes + STAND_IN_BYTES
            || key.as_text().is_some_and(|key| key == OTHERS)
        {
            others += 1;
            continue;
        }
        let value = if fits { value.into() } else { stand_in(value) };
        room = room.saturating_sub(key_bytes + value.size());
        kept.extend(key.as_text().map(|key| (key, value)));
    }
    kept.extend((others > 0).then(|| (OTHERS.into(), JsonText::of(&count(others, "more field")))));
    JsonText::object(kept.iter().map(|(key, value)| (key, value.view())))
}

/// It shows nothing of the value. A later call may show a value to be sensitive, and a part of one would not be found.
fn stand_in(value: JsonView) -> JsonText {
    let kind = if value.kind() == JsonKind::Array { "list" } else { value.type_name() };
    JsonText::of(&format!("({kind} of {})", count(value.json().len(), "byte")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{result::tests::awkward_json, testing::seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn stays_near_its_size_and_keeps_a_short_first_field(large in awkward_json(), copies in 0..40_usize) {
            let large = JsonText::of(&large);
            let order = JsonText::of(&81);
            let fields = (0..copies).map(|number| (number.to_string(), large.view()));
            let arguments = JsonText::object([("order".to_owned(), order.view())].into_iter().chain(fields));
            let short = shorten(arguments.view(), 4096);
            prop_assert!(short.size() < 4096 + 2048, "{}", short.size());
            prop_assert_eq!(short.view().get("order"), Some(order.view()));
        }
    }
}
