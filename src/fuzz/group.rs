//! A check that covers several parsers. The first byte of an input chooses the parser, which gets the rest.

use std::fs;

use tempfile::TempDir;

use crate::skill::Snapshot;

pub struct Parser {
    /// Returns `None` for an input that the parser refuses, or that the check has nothing to say about.
    pub check: fn(&[u8]) -> Option<()>,
    /// Inputs that the parser accepts, for the fuzzer to start from.
    pub seeds: &'static [&'static [u8]],
}

pub struct Group(pub &'static [Parser]);

impl Group {
    pub fn check(&self, input: &[u8]) -> Option<()> {
        let (choice, rest) = input.split_first()?;
        (self.0[usize::from(*choice) % self.0.len()].check)(rest)
    }

    /// Each seed, after the byte that chooses its parser.
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let parsers = self.0.iter().zip(0..);
        parsers.flat_map(|(parser, choice)| parser.seeds.iter().map(move |seed| [&[choice], *seed].concat())).collect()
    }
}

/// Splits an input that has two parts at its first line break.
pub fn first_line_and_rest(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let end = memchr::memchr(b'\n', bytes)?;
    Some((str::from_utf8(&bytes[..end]).ok()?, &bytes[end + 1..]))
}

/// A skill's directory with these files. It lasts as long as the `TempDir` does.
pub fn snapshot_of(files: &[(&str, &[u8])]) -> (TempDir, Snapshot) {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| fs::write(dir.path().join(name), content).unwrap());
    let files = files.iter().map(|(name, _)| name.to_string()).collect();
    let snapshot = Snapshot { dir: dir.path().into(), files, libraries: None };
    (dir, snapshot)
}
