//! Reads a model's tensors from a safetensors file.
//!
//! The `safetensors` crate parses the header, and checks that each tensor's type, shape and offsets agree. The data is
//! read here, because the crate's own reader needs the whole file as one slice. Reading one tensor or one row at a time
//! means that what is not needed takes no memory, and that a damaged file gets an error that says what to do.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::{Dtype, tensor::Metadata};

use super::matrix::Matrix;

/// The file starts with the length of its JSON header, as a little-endian integer of this many bytes.
const LENGTH_BYTES: usize = 8;
/// No model has a larger header. The start of a text file, read as a length, is far beyond this.
const MAX_HEADER_BYTES: u64 = 16 << 20;
/// A checkpoint that was saved with a task's head has the model's family in front of the encoder's tensor names.
const NAME_PREFIXES: [&str; 3] = ["", "bert.", "roberta."];

/// An open safetensors file. Only its header is in memory.
pub struct Weights {
    file: File,
    header: Metadata,
    /// The position in the file from which the header's offsets count.
    data_start: u64,
}

/// A tensor that has been found in the file, but not read.
pub struct StoredTensor {
    shape: Vec<usize>,
    /// The position in the file of its first number.
    start: u64,
    bytes_per_number: usize,
    /// Converts the bytes of one number.
    decode: fn(&[u8]) -> f32,
}

impl Weights {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, mut length) = (File::open(path)?, [0; LENGTH_BYTES]);
        file.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length);
        ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file; a Git LFS pointer needs `git lfs pull`");
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, LENGTH_BYTES as u64)?;
        Ok(Self { file, header: serde_json::from_slice(&header)?, data_start: LENGTH_BYTES as u64 + length })
    }

    /// Finds a tensor, and checks that its type is supported and that all of its data is in the file.
    pub fn locate(&self, name: &str) -> Result<StoredTensor> {
        let info = NAME_PREFIXES.iter().find_map(|prefix| self.header.info(&format!("{prefix}{name}")));
        let info = info.with_context(|| format!("the weights lack {name}"))?;
        let decode: fn(&[u8]) -> f32 = match info.dtype {
            Dtype::F32 => |bytes| f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Dtype::F16 => |bytes| f16::from_le_bytes([bytes[0], bytes[1]]).into(),
            Dtype::BF16 => |bytes| bf16::from_le_bytes([bytes[0], bytes[1]]).into(),
            other => bail!("weights of type {other} are not supported"),
        };
        let in_file = |offset: usize| self.data_start.saturating_add(offset as u64);
        let (start, end) = (in_file(info.data_offsets.0), in_file(info.data_offsets.1));
        let is_whole = start < end && end <= self.file.metadata()?.len();
        ensure!(is_whole, "the weights are cut short at {name}; fetch them again");
        Ok(StoredTensor { shape: info.shape.clone(), start, bytes_per_number: info.dtype.bitsize() / 8, decode })
    }

    /// Reads a whole tensor. One that has a single dimension becomes a matrix of one row.
    pub fn matrix(&self, name: &str) -> Result<Matrix> {
        let tensor = self.locate(name)?;
        Ok(Matrix {
            numbers: self.read(&tensor, 0, tensor.shape.iter().product())?,
            columns: *tensor.shape.last().unwrap_or(&1),
        })
    }

    /// Reads one row of a table of embeddings, in which a token's id is the index of its row.
    pub fn row(&self, table: &StoredTensor, index: usize) -> Result<Vec<f32>> {
        let [rows, width] = table.shape[..] else { bail!("a table of embeddings has two dimensions") };
        ensure!(index < rows, "the tokenizer does not belong to these weights");
        self.read(table, index * width, width)
    }

    /// Reads `count` numbers of a tensor, starting at the one with the index `first`.
    fn read(&self, tensor: &StoredTensor, first: usize, count: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; tensor.bytes_per_number * count];
        self.file.read_exact_at(&mut bytes, tensor.start + (first * tensor.bytes_per_number) as u64)?;
        Ok(bytes.chunks(tensor.bytes_per_number).map(tensor.decode).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use safetensors::tensor::TensorView;

    use super::*;

    /// Each of the supported types holds these exactly.
    const NUMBERS: [f32; 6] = [1.0, -2.0, 0.5, 4.0, -0.25, 6.0];

    /// Returns the bytes of a file that the crate wrote, in which each tensor holds `NUMBERS`.
    fn serialize(tensors: &[(&str, Dtype, &[usize])]) -> Vec<u8> {
        let encode = |dtype, number: f32| match dtype {
            Dtype::F32 => number.to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(number).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(number).to_le_bytes().to_vec(),
            _ => (number as i64).to_le_bytes().to_vec(),
        };
        let data: Vec<_> = tensors.iter().map(|(_, dtype, _)| NUMBERS.map(|it| encode(*dtype, it)).concat()).collect();
        let views = tensors
            .iter()
            .zip(&data)
            .map(|((name, dtype, shape), data)| (*name, TensorView::new(*dtype, shape.to_vec(), data).unwrap()));
        safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap()
    }

    fn open(bytes: &[u8]) -> Result<Weights> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        Weights::open(file.path())
    }

    #[track_caller]
    fn error_of<T>(result: Result<T>) -> String {
        result.err().expect("it should fail").to_string()
    }

    #[test]
    fn reads_matrices_and_rows_of_each_float_type_under_each_prefix() {
        let shape: &[usize] = &[3, 2];
        let tensors = [("a", Dtype::F32, shape), ("bert.b", Dtype::F16, shape), ("roberta.c", Dtype::BF16, shape)];
        let weights = open(&serialize(&tensors)).unwrap();
        for name in ["a", "b", "c"] {
            let matrix = weights.matrix(name).unwrap();
            assert_eq!((&matrix.numbers[..], matrix.columns), (&NUMBERS[..], 2), "{name}");
            assert_eq!(weights.row(&weights.locate(name).unwrap(), 2).unwrap(), NUMBERS[4..], "{name}");
        }
    }

    #[test]
    fn a_tensor_that_cannot_be_used_fails_only_when_it_is_asked_for() {
        let tensors: [(_, _, &[usize]); 3] =
            [("ids", Dtype::I64, &[6]), ("bias", Dtype::F32, &[6]), ("table", Dtype::F32, &[3, 2])];
        let weights = open(&serialize(&tensors)).unwrap();
        assert_eq!(weights.matrix("bias").unwrap().rows(), 1);
        assert_eq!(error_of(weights.matrix("ids")), "weights of type I64 are not supported");
        assert_eq!(error_of(weights.matrix("other")), "the weights lack other");
        let row = |name, index| weights.row(&weights.locate(name).unwrap(), index);
        assert_eq!(error_of(row("bias", 0)), "a table of embeddings has two dimensions");
        assert_eq!(error_of(row("table", 3)), "the tokenizer does not belong to these weights");
    }

    #[test]
    fn a_file_that_is_cut_short_says_where() {
        let bytes = serialize(&[("first", Dtype::F32, &[6]), ("last", Dtype::F32, &[6])]);
        let weights = open(&bytes[..bytes.len() - 1]).unwrap();
        assert_eq!(weights.matrix("first").unwrap().numbers, NUMBERS);
        assert_eq!(error_of(weights.locate("last")), "the weights are cut short at last; fetch them again");
        for length in [0, LENGTH_BYTES - 1, LENGTH_BYTES + 1] {
            assert!(open(&bytes[..length]).is_err(), "{length}");
        }
    }

    #[test]
    fn a_header_whose_shape_and_offsets_disagree_is_refused() {
        let mut bytes = serialize(&[("table", Dtype::F32, &[3, 2])]);
        let shape = bytes.windows(5).position(|text| text == b"[3,2]").unwrap();
        bytes[shape + 1] = b'9';
        assert!(error_of(open(&bytes)).contains("invalid shape"));
    }

    #[test]
    fn a_git_lfs_pointer_is_recognized() {
        let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 90\n", "0".repeat(64));
        assert!(error_of(open(pointer.as_bytes())).contains("`git lfs pull`"));
    }
}
