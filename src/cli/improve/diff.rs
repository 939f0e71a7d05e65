//! Writes a unified diff, as `git apply` and `patch -p1` read it.
//!
//! It has no `diff --git` line. With one, git takes its paths from the top of the repository, and in a subdirectory it
//! would skip the files without a word.

use std::{fmt::Write, ops::Range, os::unix::ffi::OsStrExt, path::Path};

use similar::{Algorithm, DiffTag, capture_diff_slices, group_diff_ops};

const CONTEXT_LINES: usize = 3;

/// The diff of one file, which is new if it has no text `before`.
pub fn unified(path: &Path, before: Option<&str>, after: &str) -> String {
    let [old, new] = [before.unwrap_or_default(), after].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let old_name = before.map_or("/dev/null".into(), |_| file_name("a", path));
    let mut diff = format!("--- {old_name}\n+++ {}\n", file_name("b", path));
    for hunk in group_diff_ops(capture_diff_slices(Algorithm::Myers, &old, &new), CONTEXT_LINES) {
        let (first, last) = (hunk[0], hunk[hunk.len() - 1]);
        let lines = |range: Range<usize>| format!("{},{}", range.start + usize::from(!range.is_empty()), range.len());
        let (from, to) = (first.old_range().start..last.old_range().end, first.new_range().start..last.new_range().end);
        _ = writeln!(diff, "@@ -{} +{} @@", lines(from), lines(to));
        for (tag, removed, added) in hunk.iter().map(|step| step.as_tag_tuple()) {
            let parts = match tag {
                DiffTag::Equal => vec![(' ', &old[removed])],
                _ => vec![('-', &old[removed]), ('+', &new[added])],
            };
            for (mark, line) in parts.into_iter().flat_map(|(mark, lines)| lines.iter().map(move |line| (mark, line))) {
                let end = if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
                _ = write!(diff, "{mark}{line}{end}");
            }
        }
    }
    diff
}

/// A name with anything unusual in it is quoted as in C, which both programs read.
fn file_name(side: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\');
    let spell =
        |byte: &u8| if is_plain(byte) || *byte == b' ' { char::from(*byte).into() } else { format!("\\{byte:03o}") };
    let quote = if bytes.iter().all(is_plain) { "" } else { "\"" };
    format!("{quote}{side}/{}{quote}", String::from_iter(bytes.iter().map(spell)))
}
