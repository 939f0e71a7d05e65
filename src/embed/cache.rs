//! Vectors on disk, by their text, so that nothing is embedded twice.
//!
//! One file per model holds entries end to end: a text's hash, the lengths of the two parts, and their numbers. It is
//! only a cache, so whatever cannot be read is embedded again.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::Vector;

/// Entries that nothing needs stay until there are this many, and more than of the others.
const SPARE_ENTRIES: usize = 5000;

pub type Key = [u8; 16];

pub fn key(text: &str) -> Key {
    *Sha256::digest(text).first_chunk().expect("SHA-256 has 32 bytes")
}

#[derive(Clone)]
pub struct Cache(PathBuf);

impl Cache {
    pub fn new(dir: &Path, model: &str) -> Self {
        Self(dir.join(format!("{}.vectors", hex::encode(key(model)))))
    }

    /// Blocking. With `is_all`, nothing else is needed, so the file may be cut down to these.
    pub fn read(&self, wanted: &HashSet<Key>, is_all: bool) -> HashMap<Key, Vector> {
        let (mut found, mut spare, mut whole_bytes) = (HashMap::new(), 0, 0);
        let Ok(file) = File::open(&self.0) else { return found };
        let mut reader = BufReader::new(&file);
        while let Ok((key, vector)) = read_entry(&mut reader) {
            whole_bytes += 20 + 4 * (vector.sentence.len() + vector.words.len()) as u64;
            spare += usize::from(!wanted.contains(&key) || found.insert(key, vector).is_some());
        }
        // A crash can leave half an entry, after which no later one could be read.
        let is_torn = file.metadata().is_ok_and(|file| file.len() != whole_bytes);
        if is_all && (is_torn || spare > found.len().max(SPARE_ENTRIES)) {
            _ = self.replace(&found);
        }
        found
    }

    /// Blocking.
    pub fn add(&self, entries: &[(Key, Vector)]) -> io::Result<()> {
        fs::create_dir_all(self.dir())?;
        let bytes: Vec<_> = entries.iter().flat_map(|(key, vector)| entry(key, vector)).collect();
        File::options().create(true).append(true).open(&self.0)?.write_all(&bytes)
    }

    fn replace(&self, entries: &HashMap<Key, Vector>) -> io::Result<()> {
        let mut file = BufWriter::new(tempfile::NamedTempFile::new_in(self.dir())?);
        entries.iter().try_for_each(|(key, vector)| file.write_all(&entry(key, vector)))?;
        file.into_inner()?.persist(&self.0)?;
        Ok(())
    }

    fn dir(&self) -> &Path {
        self.0.parent().expect("the file is in a directory")
    }
}

fn entry(key: &Key, Vector { sentence, words }: &Vector) -> Vec<u8> {
    let lengths = [sentence, words].map(|part| (part.len() as u16).to_le_bytes());
    let numbers = sentence.iter().chain(words).flat_map(|number| number.to_le_bytes());
    key.iter().chain(lengths.as_flattened()).copied().chain(numbers).collect()
}

fn read_entry(reader: &mut impl Read) -> io::Result<(Key, Vector)> {
    let (mut key, mut lengths) = (Key::default(), [[0; 2]; 2]);
    reader.read_exact(&mut key)?;
    reader.read_exact(lengths.as_flattened_mut())?;
    let [sentence, words] = lengths.map(|length| {
        let mut bytes = vec![[0; 4]; u16::from_le_bytes(length).into()];
        reader.read_exact(bytes.as_flattened_mut()).map(|()| bytes.into_iter().map(f32::from_le_bytes).collect())
    });
    Ok((key, Vector { sentence: sentence?, words: words? }))
}
