//! Keeps vectors on disk under the hash of their text, so that no text is embedded twice.
//!
//! Each model has one file, to which entries are appended. An entry is a text's hash (16 bytes), the lengths of the
//! vector's `sentence` and `words` (a `u16` each) and their numbers (`f32`), all little-endian. The file is only a
//! cache, so whatever cannot be read is embedded again.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::Vector;

/// The file is compacted when its unused entries outnumber both this and the used ones.
const MAX_UNUSED_ENTRIES: usize = 5000;
/// The bytes of an entry before its numbers: the hash and the two lengths.
const ENTRY_HEADER_BYTES: u64 = 20;

pub type TextHash = [u8; 16];

pub fn text_hash(text: &str) -> TextHash {
    *Sha256::digest(text).first_chunk().expect("SHA-256 has 32 bytes")
}

/// The cache file of one model.
#[derive(Clone)]
pub struct VectorCache(PathBuf);

impl VectorCache {
    pub fn new(dir: &Path, model_identity: &str) -> Self {
        Self(dir.join(format!("{}.vectors", hex::encode(text_hash(model_identity)))))
    }

    /// Returns those of the `wanted` vectors that the file has. Blocks on file I/O.
    ///
    /// `may_compact` says that no other vector is needed, so that the file may be rewritten with only these.
    pub fn read(&self, wanted: &HashSet<TextHash>, may_compact: bool) -> HashMap<TextHash, Vector> {
        let (mut found, mut unused, mut valid_bytes) = (HashMap::new(), 0, 0);
        let Ok(file) = File::open(&self.0) else { return found };
        // The lock keeps an entry that is being appended from being taken for a torn one.
        _ = file.lock_shared();
        let mut reader = BufReader::new(&file);
        while let Ok((hash, vector)) = read_entry(&mut reader) {
            valid_bytes += ENTRY_HEADER_BYTES + 4 * (vector.sentence.len() + vector.words.len()) as u64;
            unused += usize::from(!wanted.contains(&hash) || found.insert(hash, vector).is_some());
        }
        // A crash can leave half an entry at the end, and no entry that is appended after it could be read.
        // Cutting it off needs no room on the disk.
        if file.metadata().is_ok_and(|file| file.len() > valid_bytes) {
            _ = self.cut(&file, valid_bytes);
        }
        if may_compact && unused > found.len().max(MAX_UNUSED_ENTRIES) {
            _ = self.rewrite(&found);
        }
        found
    }

    /// Appends entries to the file. Blocks on file I/O.
    pub fn add(&self, entries: &[(TextHash, Vector)]) -> io::Result<()> {
        fs::create_dir_all(self.dir())?;
        let bytes: Vec<_> = entries.iter().flat_map(|(hash, vector)| encode_entry(hash, vector)).collect();
        let mut file = File::options().create(true).append(true).open(&self.0)?;
        _ = file.lock();
        let length = file.metadata()?.len();
        // A full disk takes a part of the entries. The next ones would then be read as the rest of a wrong vector.
        file.write_all(&bytes).inspect_err(|_| _ = file.set_len(length))
    }

    /// Shortens the file that was `read`, unless another process has replaced it meanwhile.
    fn cut(&self, read: &File, length: u64) -> io::Result<()> {
        let file = File::options().write(true).open(&self.0)?;
        if file.metadata()?.ino() == read.metadata()?.ino() { file.set_len(length) } else { Ok(()) }
    }

    fn rewrite(&self, entries: &HashMap<TextHash, Vector>) -> io::Result<()> {
        let mut file = BufWriter::new(tempfile::NamedTempFile::new_in(self.dir())?);
        entries.iter().try_for_each(|(hash, vector)| file.write_all(&encode_entry(hash, vector)))?;
        file.into_inner()?.persist(&self.0)?;
        Ok(())
    }

    fn dir(&self) -> &Path {
        self.0.parent().expect("the file is in a directory")
    }
}

fn encode_entry(hash: &TextHash, Vector { sentence, words }: &Vector) -> Vec<u8> {
    let lengths = [sentence, words].map(|part| (part.len() as u16).to_le_bytes());
    let numbers = sentence.iter().chain(words).flat_map(|number| number.to_le_bytes());
    hash.iter().chain(lengths.as_flattened()).copied().chain(numbers).collect()
}

fn read_entry(reader: &mut impl Read) -> io::Result<(TextHash, Vector)> {
    let (mut hash, mut lengths) = (TextHash::default(), [[0; 2]; 2]);
    reader.read_exact(&mut hash)?;
    reader.read_exact(lengths.as_flattened_mut())?;
    let [sentence, words] = lengths.map(|length| {
        let mut bytes = vec![[0; 4]; u16::from_le_bytes(length).into()];
        reader.read_exact(bytes.as_flattened_mut()).map(|()| bytes.into_iter().map(f32::from_le_bytes).collect())
    });
    Ok((hash, Vector { sentence: sentence?, words: words? }))
}
