//! Reads tensors from a safetensors file one at a time, so that what is not needed takes no memory.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::matrix::Matrix;

const MAX_HEADER_BYTES: u64 = 16 << 20;

pub struct Weights {
    file: File,
    header: Map<String, Value>,
    /// Where the data starts.
    base: u64,
}

/// Where one tensor is.
pub struct Place {
    /// The bytes of one number, and how they read.
    size: usize,
    number: fn(&[u8]) -> f32,
    shape: Vec<usize>,
    start: u64,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

impl Weights {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, mut length) = (File::open(path)?, [0; 8]);
        file.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length);
        ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file; a Git LFS pointer needs `git lfs pull`");
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8)?;
        Ok(Self { file, header: serde_json::from_slice(&header)?, base: 8 + length })
    }

    pub fn place(&self, name: &str) -> Result<Place> {
        let entry = ["", "bert.", "roberta."].iter().find_map(|prefix| self.header.get(&format!("{prefix}{name}")));
        let Entry { dtype, shape, data_offsets: [start, end] } =
            Entry::deserialize(entry.with_context(|| format!("the weights lack {name}"))?)?;
        let (size, number): (_, fn(&[u8]) -> f32) = match dtype.as_str() {
            "F32" => (4, |bytes| f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])),
            "F16" => (2, |bytes| f16::from_le_bytes([bytes[0], bytes[1]]).into()),
            "BF16" => (2, |bytes| bf16::from_le_bytes([bytes[0], bytes[1]]).into()),
            other => bail!("weights of type {other} are not supported"),
        };
        let bytes = shape.iter().fold(size as u64, |bytes, size| bytes.saturating_mul(*size as u64));
        let is_whole =
            bytes > 0 && end.checked_sub(start) == Some(bytes) && self.base + end <= self.file.metadata()?.len();
        ensure!(is_whole, "the weights are cut short at {name}; fetch them again");
        Ok(Place { size, number, shape, start: self.base + start })
    }

    /// A list of numbers is one row.
    pub fn matrix(&self, name: &str) -> Result<Matrix> {
        let place = self.place(name)?;
        Ok(Matrix {
            numbers: self.read(&place, 0, place.shape.iter().product())?,
            columns: *place.shape.last().unwrap_or(&1),
        })
    }

    /// One row of a table.
    pub fn row(&self, table: &Place, number: usize) -> Result<Vec<f32>> {
        let [rows, width] = table.shape[..] else { bail!("a table of embeddings has two dimensions") };
        ensure!(number < rows, "the tokenizer does not belong to these weights");
        self.read(table, number * width, width)
    }

    fn read(&self, place: &Place, skipped: usize, count: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; place.size * count];
        self.file.read_exact_at(&mut bytes, place.start + (skipped * place.size) as u64)?;
        Ok(bytes.chunks(place.size).map(place.number).collect())
    }
}
