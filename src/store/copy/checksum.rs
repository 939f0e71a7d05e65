//! A checksum of a table's rows that does not depend on their order, so that neither database has to sort them.

use std::collections::BTreeMap;

use bigdecimal::BigDecimal;
use sha2::{Digest, Sha256};

use super::value::Value;
use crate::json::{JsonKind, JsonView};

#[derive(Debug, Default, PartialEq)]
pub struct Checksum {
    pub rows: u64,
    sum: u128,
}

impl Checksum {
    pub fn add(&mut self, row: &[Value]) {
        let mut hasher = Sha256::new();
        for value in row {
            match value {
                Value::Null => hasher.update(b"-"),
                Value::Integer(integer) => hash_part(&mut hasher, b'i', &integer.to_le_bytes()),
                // Adding zero drops the sign of a zero, as SQLite does.
                Value::Real(real) => hash_part(&mut hasher, b'r', &(real + 0.0).to_le_bytes()),
                Value::Time(time) => hash_part(&mut hasher, b'd', &time.timestamp_micros().to_le_bytes()),
                Value::Text(text) => hash_part(&mut hasher, b't', text.as_bytes()),
                Value::Json(json) => hash_json(&mut hasher, json.view()),
                Value::Bytes(bytes) => hash_part(&mut hasher, b'b', bytes),
            }
        }
        let hash = *hasher.finalize().first_chunk().expect("a hash has 32 bytes");
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(u128::from_le_bytes(hash)));
    }
}

fn hash_part(hasher: &mut Sha256, tag: u8, bytes: &[u8]) {
    hasher.update([tag]);
    hasher.update(bytes.len().to_le_bytes());
    hasher.update(bytes);
}

/// Hashes what `jsonb` keeps of a value, which is neither the order of keys nor the spelling of numbers and strings.
fn hash_json(hasher: &mut Sha256, json: JsonView) {
    match json.kind() {
        JsonKind::Null | JsonKind::Boolean => hash_part(hasher, b'w', json.json().as_bytes()),
        JsonKind::String => hash_part(hasher, b's', json.as_text().unwrap_or_default().as_bytes()),
        JsonKind::Number => {
            let number = json.json().parse::<BigDecimal>().map(|number| number.normalized().to_scientific_notation());
            hash_part(hasher, b'n', number.as_deref().unwrap_or(json.json()).as_bytes());
        }
        JsonKind::Array => {
            hasher.update(b"[");
            json.items().for_each(|item| hash_json(hasher, item));
            hasher.update(b"]");
        }
        JsonKind::Object => {
            let mut entries = BTreeMap::new();
            entries.extend(json.entries());
            hasher.update(b"{");
            for (key, value) in entries {
                hash_part(hasher, b'k', key.as_bytes());
                hash_json(hasher, value);
            }
            hasher.update(b"}");
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{store::row::read_value, testing::seeded};

    fn checksum(rows: &[Vec<Option<String>>]) -> Checksum {
        let mut checksum = Checksum::default();
        let values = |row: &Vec<Option<String>>| {
            Vec::from_iter(row.iter().cloned().map(|it| it.map_or(Value::Null, Value::Text)))
        };
        rows.iter().for_each(|row| checksum.add(&values(row)));
        checksum
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn two_tables_have_one_checksum_exactly_if_they_have_the_same_rows(
            tables in prop::array::uniform2(prop::collection::vec(prop::collection::vec(prop::option::of("a?"), 2), 0..3)),
        ) {
            let [mut one, mut other] = tables;
            let (of_one, of_other) = (checksum(&one), checksum(&other));
            one.sort();
            other.sort();
            prop_assert_eq!(&of_one, &checksum(&one));
            prop_assert_eq!(of_one == of_other, one == other);
        }
    }

    #[test]
    fn json_differs_in_all_that_jsonb_keeps_and_in_nothing_else() {
        let of = |json| {
            let mut checksum = Checksum::default();
            checksum.add(&[Value::Json(read_value(json))]);
            checksum
        };
        assert_eq!(of(r#"{"b":[1e2,-0.0,"\u00e9"],"a":1.50}"#), of(r#"{"a": 1.5, "b": [100, 0, "é"]}"#));
        let different = ["1", "10", "-1", "\"1\"", "[1]", "[[1],2]", "[[1,2]]", "[2,[1]]", "{}", "[]", "null", "false"];
        for (one, other) in different.iter().flat_map(|one| different.iter().map(move |other| (one, other))) {
            assert_eq!(of(one) == of(other), one == other, "{one} {other}");
        }
    }
}
