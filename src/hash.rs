//! Helpers for SHA-256: short hashes for names and ids, and hashing a stream without holding it in memory.

use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

/// The first `bytes` bytes of the hash of `content`, in hexadecimal.
pub fn short(content: impl AsRef<[u8]>, bytes: usize) -> String {
    hex::encode(&Sha256::digest(content)[..bytes])
}

/// A short hash of some strings, fit for a file name. Each is followed by a byte that UTF-8 never has, so that two
/// different lists cannot run together into the same text.
pub fn of_parts<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let hasher = parts.into_iter().fold(Sha256::new(), |hasher, part| hasher.chain_update(part).chain_update([0xff]));
    hex::encode(&hasher.finalize()[..12])
}

/// Adds all that `reader` has to the hash. This blocks.
pub fn update(hasher: &mut Sha256, mut reader: impl Read) -> io::Result<()> {
    io::copy(&mut reader, &mut Hashing(hasher)).map(drop)
}

struct Hashing<'a>(&'a mut Sha256);

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
