//! Hashes a stream without holding it in memory.

use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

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
