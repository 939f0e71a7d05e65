//! Reads tensors from a safetensors file one at a time, so that what is not needed takes no memory.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value};

const LONGEST_HEADER: u64 = 16 << 20;

pub struct Weights {
    file: File,
    header: Map<String, Value>,
    /// Where the data starts.
    base: u64,
}

/// Where one tensor is.
pub struct Place {
    dtype: DType,
    pub shape: Vec<usize>,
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
        ensure!(length <= LONGEST_HEADER, "it is not a safetensors file; a Git LFS pointer needs `git lfs pull`");
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8)?;
        Ok(Self { file, header: serde_json::from_slice(&header)?, base: 8 + length })
    }

    pub fn place(&self, name: &str) -> Result<Place> {
        let entry = ["", "bert.", "roberta."].iter().find_map(|prefix| self.header.get(&format!("{prefix}{name}")));
        let Entry { dtype, shape, data_offsets: [start, end] } =
            Entry::deserialize(entry.with_context(|| format!("the weights lack {name}"))?)?;
        let dtype = match dtype.as_str() {
            "F32" => DType::F32,
            "F16" => DType::F16,
            "BF16" => DType::BF16,
            other => bail!("weights of type {other} are not supported"),
        };
        let bytes = shape.iter().fold(dtype.size_in_bytes() as u64, |bytes, size| bytes.saturating_mul(*size as u64));
        let is_whole = end.checked_sub(start) == Some(bytes) && self.base + end <= self.file.metadata()?.len();
        ensure!(is_whole, "the weights are cut short at {name}; fetch them again");
        Ok(Place { dtype, shape, start: self.base + start })
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let place = self.place(name)?;
        self.read(&place, 0, &place.shape)
    }

    /// One row of a table.
    pub fn row(&self, table: &Place, number: usize) -> Result<Vec<f32>> {
        let [rows, width] = table.shape[..] else { bail!("a table of embeddings has two dimensions") };
        ensure!(number < rows, "the tokenizer does not belong to these weights");
        Ok(self.read(table, number * width, &[width])?.to_vec1()?)
    }

    fn read(&self, place: &Place, skipped: usize, shape: &[usize]) -> Result<Tensor> {
        let size = place.dtype.size_in_bytes();
        let mut bytes = vec![0; size * shape.iter().product::<usize>()];
        self.file.read_exact_at(&mut bytes, place.start + (skipped * size) as u64)?;
        Ok(Tensor::from_raw_buffer(&bytes, place.dtype, shape, &Device::Cpu)?.to_dtype(DType::F32)?)
    }
}
