//! Checks JSON from outside, and rewrites it as serde_json would write its tree, without building that tree.

use serde::de::IgnoredAny;
use serde_json::Number;

use super::{Error, nests_deeper_than, view::value_length, without_lone_surrogates};

/// Where one entry of an object lies in the output: from its key's start, through the colon, to its value's end.
#[derive(Clone, Copy)]
struct Entry {
    start: usize,
    colon: usize,
    end: usize,
}

pub fn compact(json: &[u8], max_nesting: usize) -> Result<Vec<u8>, Error> {
    if nests_deeper_than(json, max_nesting) {
        return Err(Error::TooDeep(max_nesting));
    }
    serde_json::from_slice::<IgnoredAny>(json)?;
    // serde_json checks no encoding in a string that it skips.
    let text = str::from_utf8(json).map_err(<serde_json::Error as serde::de::Error>::custom)?;
    let mut output = Vec::with_capacity(json.len());
    // `open` has, for each object that has not been closed, the position of its first entry in `entries`.
    let (mut at, mut entries, mut open, mut last_scalar) = (0, Vec::new(), Vec::new(), 0);
    while let Some(&byte) = json.get(at) {
        let mut length = 1;
        match byte {
            ..=b' ' => {}
            b'[' | b']' | b',' => output.push(byte),
            b'{' => {
                open.push(entries.len());
                output.push(byte);
            }
            b':' => {
                entries.push(Entry { start: last_scalar, colon: output.len(), end: 0 });
                output.push(byte);
            }
            b'}' => {
                let first = open.pop().expect("the JSON has been checked");
                merge_repeated_keys(&mut output, &mut entries[first..]);
                entries.truncate(first);
                output.push(byte);
            }
            _ => {
                (length, last_scalar) = (value_length(&json[at..]), output.len());
                write_scalar(&mut output, &text[at..at + length])?;
            }
        }
        at += length;
    }
    Ok(output)
}

fn write_scalar(output: &mut Vec<u8>, scalar: &str) -> serde_json::Result<()> {
    match scalar.as_bytes()[0] {
        b'"' if scalar.contains('\\') => {
            let text: String = serde_json::from_str(scalar)
                .or_else(|_| serde_json::from_slice(&without_lone_surrogates(scalar.as_bytes())))?;
            serde_json::to_writer(output, &text)
        }
        b'-' | b'0'..=b'9' if scalar == "-0" || scalar.bytes().any(|byte| byte.eq_ignore_ascii_case(&b'e')) => {
            serde_json::to_writer(output, &scalar.parse::<Number>()?)
        }
        _ => {
            output.extend_from_slice(scalar.as_bytes());
            Ok(())
        }
    }
}

/// Where the object at the end of `output` has a key more than once, the key keeps its first place and its last value.
fn merge_repeated_keys(output: &mut Vec<u8>, entries: &mut [Entry]) {
    let [first, _, ..] = *entries else { return };
    let mut end = output.len();
    for entry in entries.iter_mut().rev() {
        (entry.end, end) = (end, entry.start - 1);
    }
    let key = |entry: &Entry| &output[entry.start..entry.colon];
    entries.sort_unstable_by_key(|entry| (key(entry), entry.start));
    if entries.windows(2).all(|pair| key(&pair[0]) != key(&pair[1])) {
        return;
    }
    let repeats = entries.chunk_by(|one, other| key(one) == key(other));
    let mut kept: Vec<_> = repeats.map(|same| (same[0].start, same[same.len() - 1])).collect();
    kept.sort_unstable_by_key(|(place, _)| *place);
    let merged = Vec::from_iter(kept.iter().map(|(_, last)| &output[last.start..last.end])).join(&b',');
    output.truncate(first.start);
    output.extend(merged);
}
