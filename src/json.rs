//! Reading untrusted JSON within the nesting limit.

use serde::de::DeserializeOwned;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is nested more than {0} levels deep (the `limits.nesting` setting)")]
    TooDeep(usize),
    #[error(transparent)]
    Invalid(#[from] serde_json::Error),
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], max_nesting: usize) -> Result<T, Error> {
    if nests_deeper_than(bytes, max_nesting) {
        return Err(Error::TooDeep(max_nesting));
    }
    Ok(serde_json::from_slice(bytes)?)
}

fn nests_deeper_than(bytes: &[u8], limit: usize) -> bool {
    let (mut depth, mut in_string) = (0usize, false);
    let mut bytes = bytes.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => _ = bytes.next(),
            b'[' | b'{' if !in_string && depth == limit => return true,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn counts_levels_but_not_brackets_in_strings() {
        assert!(parse::<Value>(br#"[{"a": "\"[[[[\\"}, []]"#, 2).is_ok());
        assert!(matches!(parse::<Value>(br#"["\\", [[]]]"#, 2), Err(Error::TooDeep(2))));
    }
}
