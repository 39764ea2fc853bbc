//! Safetensors files: the length of a JSON header in 8 bytes, the header, then the tensors.
//!
//! The `safetensors` crate wants the whole file in memory or mapped, and these are read before they are downloaded.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use serde::Deserialize;
use serde_json::Value;

use super::files::{parse_json, read_json, unsupported};
use crate::hub::Repo;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A tensor takes about 130 bytes of header, and a large model has about 1,000.
const MAX_HEADER: u64 = 8 << 20;

#[derive(Debug, Clone, Copy)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
            Self::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        }
    }
}

/// A tensor that lies wholly inside its file.
#[derive(Debug, Clone)]
pub struct Stored {
    pub file: String,
    /// From the start of the file.
    pub offset: u64,
    pub dtype: Dtype,
    /// Outermost first, so a matrix is `[rows, columns]`.
    pub shape: Vec<u64>,
}

pub fn is_checkpoint(repo: &Repo) -> bool {
    repo.has(SINGLE) || repo.has(INDEX)
}

/// Every tensor of the checkpoint, by name.
pub fn list(repo: &Repo) -> Result<BTreeMap<String, Stored>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let files = if repo.has(SINGLE) {
        BTreeSet::from([SINGLE.to_owned()])
    } else {
        read_json::<Index>(repo, INDEX)?.weight_map.into_values().collect()
    };
    let mut tensors = BTreeMap::new();
    for file in &files {
        for (name, stored) in list_file(repo, file)? {
            ensure!(!tensors.contains_key(&name), "two of its files hold the tensor {name:?}");
            tensors.insert(name, stored);
        }
    }
    Ok(tensors)
}

/// The tensors of a sentence-transformers module, each named with its folder.
pub fn list_module(repo: &Repo, folder: &str) -> Result<impl Iterator<Item = (String, Stored)>> {
    let tensors = list_file(repo, &format!("{folder}/{SINGLE}"))?;
    Ok(tensors.into_iter().map(move |(name, stored)| (format!("{folder}/{name}"), stored)))
}

fn list_file(repo: &Repo, file: &str) -> Result<Vec<(String, Stored)>> {
    #[derive(Deserialize)]
    struct Entry {
        dtype: String,
        shape: Vec<u64>,
        data_offsets: [u64; 2],
    }
    let length = repo.read_range(file, 0..8)?.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    ensure!(length <= MAX_HEADER, "{file:?} is not a safetensors file, or its header is over {} MiB", MAX_HEADER >> 20);
    let data_start = 8 + length;
    let mut header: BTreeMap<String, Value> = parse_json(&repo.read_range(file, 8..data_start)?, file)?;
    // Old BERT checkpoints store the numbers of their positions, as integers.
    header.retain(|name, _| name != "__metadata__" && !name.ends_with("embeddings.position_ids"));
    let damaged = |name: &str, why: &str| format!("{file:?} is damaged: tensor {name:?} {why}");
    let mut entries = Vec::new();
    for (name, entry) in header {
        entries.push((Entry::deserialize(entry).ok().with_context(|| damaged(&name, "is ill-described"))?, name));
    }
    entries.sort_by_key(|(entry, _)| entry.data_offsets);

    let data_length = repo.size(file)? - data_start;
    let (mut tensors, mut previous_end) = (Vec::new(), 0);
    for (Entry { dtype, shape, data_offsets: [start, end] }, name) in entries {
        let dtype = match dtype.as_str() {
            "BF16" => Dtype::Bf16,
            "F16" => Dtype::F16,
            "F32" => Dtype::F32,
            _ => return Err(unsupported(format_args!("tensor {name:?} of type {dtype:?}"))),
        };
        let bytes = shape.iter().try_fold(dtype.bytes(), |bytes, &size| bytes.checked_mul(size));
        ensure!(bytes.and_then(|bytes| start.checked_add(bytes)) == Some(end), damaged(&name, "has the wrong size"));
        ensure!(start >= previous_end, damaged(&name, "overlaps another"));
        ensure!(end <= data_length, damaged(&name, "passes the end of the file"));
        previous_end = end;
        tensors.push((name, Stored { file: file.to_owned(), offset: data_start + start, dtype, shape }));
    }
    Ok(tensors)
}
