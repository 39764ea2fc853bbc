use std::collections::{HashMap, HashSet};
use std::fmt;

use gguf_rs_lib::format::{self as raw, GGUFTensorType};

use super::Metadata;
use super::metadata::is_vocabulary;
use super::reader::{Allowance, MAX_BYTES, MAX_ITEMS, Reader};
use crate::error::printable;
use crate::quant::Format;
use crate::{Error, Result};

const MAX_KEYS: usize = 1 << 16;
/// The most tensors in all of a model's shards. The largest models have a few thousand.
pub(super) const MAX_TENSORS: usize = 1 << 18;
/// The most items in the tokenizer's arrays. The largest vocabularies, with their types, scores and merges, have 1.3
/// million.
const MAX_VOCABULARY_ITEMS: usize = 3 * MAX_ITEMS;
/// The most items in all other arrays, which have an item for each layer at most.
const MAX_OTHER_ITEMS: usize = 1 << 18;

/// A tensor type as the file numbers it, which may be one that no kernel reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorType(pub u32);

impl TensorType {
    /// MXFP4 in Ollama's first gpt-oss files, with OpenAI's order of weights. No other GGUF file uses this number.
    pub(super) const PAIRED_MXFP4: Self = Self(4);

    /// The format, if it is one that we decode.
    pub fn format(self) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.tensor_type() == self.as_read())
    }

    fn as_read(self) -> Self {
        if self == Self::PAIRED_MXFP4 { Format::MXFP4.tensor_type() } else { self }
    }

    /// Weights and bytes in a block, or `None` for a type too new to know.
    fn block(self) -> Option<(u64, u64)> {
        let known = GGUFTensorType::from_u32(self.as_read().0).ok()?;
        Some((known.block_size() as u64, known.block_size_bytes()? as u64))
    }
}

impl Format {
    /// Its number in a GGUF file.
    pub const fn tensor_type(self) -> TensorType {
        TensorType(self.number())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match GGUFTensorType::from_u32(self.as_read().0) {
            Ok(known) => f.pad(known.name()),
            Err(_) => f.pad(&format!("type {}", self.0)),
        }
    }
}

/// Where a tensor is and what shape it has.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Its name in the file, such as `blk.0.attn_q.weight`.
    pub name: String,
    /// Its dimensions, innermost first, so a matrix is `[columns, rows]`.
    pub dims: Vec<u64>,
    /// How its values are stored.
    pub kind: TensorType,
    /// Which of the model's files holds it: 0 unless the model is in shards.
    pub shard: usize,
    /// The offset of its data from the start of that file.
    pub offset: u64,
    /// The size of its data, or 0 for a type too new to know.
    pub bytes: u64,
}

/// Everything before the tensor data: enough to build and plan a model.
#[derive(Debug, Clone)]
pub struct Header {
    version: u32,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

/// Which keys to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Keys {
    All,
    /// All but the tokenizer's arrays, which take nearly all the memory.
    Outline,
}

impl Header {
    /// Parses the start of a file. [`Error::TruncatedHeader`] means that `bytes` ends too soon.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_keys(bytes, Keys::All)
    }

    /// Parses the start of a file of `length` bytes, of which `read` fills a slice with those from an offset on.
    #[doc(hidden)]
    pub fn read<E: From<Error>>(length: u64, read: impl Fn(u64, &mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        Self::read_keys(length, Keys::All, read)
    }

    /// A header does not state its length, so twice as much is read each time until it parses.
    pub(super) fn read_keys<E: From<Error>>(
        length: u64,
        keys: Keys,
        read: impl Fn(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let (mut bytes, most) = (Vec::new(), length.min(MAX_BYTES as u64) as usize);
        loop {
            let start = bytes.len();
            bytes.resize((2 * start).max(1 << 20).min(most), 0);
            read(start as u64, &mut bytes[start..])?;
            match Self::parse_keys(&bytes, keys) {
                Err(Error::TruncatedHeader) if bytes.len() < most => {}
                parsed => return Ok(parsed?),
            }
        }
    }

    fn parse_keys(bytes: &[u8], keys: Keys) -> Result<Self> {
        let version = version(bytes)?;
        let mut reader = Reader::new(bytes);
        reader.bytes(8)?;
        let tensor_count = Allowance::new("tensors", MAX_TENSORS).spend(reader.u64()?)?;
        let key_count = Allowance::new("keys", MAX_KEYS).spend(reader.u64()?)?;
        // No value is copied until all of the header is known to be there, and within the limits.
        let values = find_values(&mut reader, key_count)?;
        let listed = (0..tensor_count).map(|_| Listed::read(&mut reader)).collect::<Result<Vec<_>>>()?;
        let mut metadata = Metadata::default();
        for (key, kind, bytes) in values {
            if keys == Keys::All || !is_vocabulary(key, kind) {
                metadata.insert_bytes(key, kind, bytes)?;
            }
        }

        let alignment = metadata.alignment()?;
        let data_start = (reader.position() as u64).next_multiple_of(alignment);
        let tensors = listed.into_iter().map(|info| locate(info, data_start, alignment)).collect::<Result<Vec<_>>>()?;
        let by_name = index_by_name(&tensors)?;
        refuse_overlap(&tensors)?;
        Ok(Self { version, metadata, tensors, by_name })
    }

    pub(super) fn with_tensors(self, tensors: Vec<Tensor>) -> Result<Self> {
        Ok(Self { by_name: index_by_name(&tensors)?, tensors, ..self })
    }

    /// Frees the keys and values.
    pub(super) fn without_metadata(self) -> Self {
        Self { metadata: Metadata::default(), ..self }
    }

    /// The version of GGUF, which is 2 or 3.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the file's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// The number of weights in all its tensors.
    #[doc(hidden)]
    pub fn parameters(&self) -> u64 {
        let counts = self.tensors().iter().map(|tensor| tensor.dims.iter().copied().fold(1, u64::saturating_mul));
        counts.fold(0, u64::saturating_add)
    }

    /// How long the file must be to hold every tensor; for shards, the sum of their lengths.
    pub fn data_end(&self) -> u64 {
        let mut ends = HashMap::new();
        for tensor in &self.tensors {
            let end = ends.entry(tensor.shard).or_insert(0);
            *end = (tensor.offset + tensor.bytes).max(*end);
        }
        ends.into_values().fold(0, u64::saturating_add)
    }
}

fn index_by_name(tensors: &[Tensor]) -> Result<HashMap<String, usize>> {
    let mut by_name = HashMap::with_capacity(tensors.len());
    for (index, tensor) in tensors.iter().enumerate() {
        if by_name.insert(tensor.name.clone(), index).is_some() {
            return Err(Error::Malformed(format!("two tensors are named {:?}", tensor.name)));
        }
    }
    Ok(by_name)
}

fn version(bytes: &[u8]) -> Result<u32> {
    if bytes.is_empty() {
        return Err(Error::Empty);
    }
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::LfsPointer);
    }
    if !b"GGUF".starts_with(&bytes[..bytes.len().min(4)]) {
        return Err(Error::NotGguf { start: bytes[..bytes.len().min(16)].to_vec() });
    }
    let field = bytes.get(4..).and_then(<[u8]>::first_chunk).ok_or(Error::TruncatedHeader)?;
    match u32::from_le_bytes(*field) {
        version @ (2 | 3) => Ok(version),
        version if matches!(version.swap_bytes(), 1..=3) => Err(Error::BigEndian),
        version => Err(Error::Version(version)),
    }
}

/// Each key, with its value's type and bytes.
///
/// The specification allows only `lower_snake_case` in keys, but published files have `gpt-oss.block_count`.
fn find_values<'a>(reader: &mut Reader<'a>, count: usize) -> Result<Vec<(&'a str, raw::GGUFValueType, &'a [u8])>> {
    let mut of_vocabulary = Allowance::new("items in the tokenizer's arrays", MAX_VOCABULARY_ITEMS);
    let mut of_others = Allowance::new("items in other arrays than the tokenizer's", MAX_OTHER_ITEMS);
    let mut seen = HashSet::new();
    let find = |_| {
        let (key, kind) = (reader.text("a key", raw::GGUF_MAX_METADATA_KEY_LENGTH as u64)?, reader.kind()?);
        if key.is_empty() {
            return Err(Error::Malformed("a key is empty".to_owned()));
        }
        if !seen.insert(key) {
            return Err(Error::Malformed(format!("two keys are named \"{}\"", printable(key))));
        }
        let is_packed = is_vocabulary(key, kind) && !reader.is_at_nested_array();
        Ok((key, kind, reader.value(kind, if is_packed { &mut of_vocabulary } else { &mut of_others })?))
    };
    (0..count).map(find).collect()
}

/// A tensor as the header lists it. gguf-rs-lib calls a file damaged if a type is newer than itself, so we read these.
struct Listed {
    name: String,
    dims: Vec<u64>,
    kind: TensorType,
    /// Its offset from the start of the tensor data.
    offset: u64,
}

impl Listed {
    const MAX_NAME_BYTES: u64 = 64;
    const MAX_DIMS: u32 = 4;

    fn read(reader: &mut Reader) -> Result<Self> {
        let (name, rank) = (reader.text("a tensor's name", Self::MAX_NAME_BYTES)?, reader.u32()?);
        if rank > Self::MAX_DIMS {
            return Err(Error::Malformed(format!("tensor {name:?} has {rank} dimensions")));
        }
        // A tensor with no dimensions is a single number.
        let dims = if rank == 0 { vec![1] } else { (0..rank).map(|_| reader.u64()).collect::<Result<_>>()? };
        Ok(Self { name: name.to_owned(), dims, kind: TensorType(reader.u32()?), offset: reader.u64()? })
    }
}

fn locate(info: Listed, data_start: u64, alignment: u64) -> Result<Tensor> {
    let damaged = |what: &str| Error::Malformed(format!("tensor {:?} {what}", info.name));
    let kind = info.kind;
    let (block_weights, block_bytes) = kind.block().unwrap_or((1, 0));
    if !info.dims.first().unwrap_or(&1).is_multiple_of(block_weights) {
        return Err(damaged(&format!("has rows that are not whole {kind} blocks")));
    }
    if !info.offset.is_multiple_of(alignment) {
        return Err(damaged(&format!("is not aligned to {alignment} bytes")));
    }
    let extent = || {
        let weights = info.dims.iter().try_fold(1u64, |product, &dim| product.checked_mul(dim))?;
        let bytes = (weights / block_weights).checked_mul(block_bytes)?;
        let offset = data_start.checked_add(info.offset)?;
        offset.checked_add(bytes).map(|_| (offset, bytes))
    };
    let (offset, bytes) = extent().ok_or_else(|| damaged("is impossibly large"))?;
    Ok(Tensor { name: info.name, dims: info.dims, kind, shard: 0, offset, bytes })
}

/// Overlapping tensors would let a small file claim any amount of memory.
fn refuse_overlap(tensors: &[Tensor]) -> Result<()> {
    let mut ordered: Vec<_> = tensors.iter().filter(|tensor| tensor.bytes > 0).collect();
    ordered.sort_unstable_by_key(|tensor| tensor.offset);
    match ordered.windows(2).find(|pair| pair[0].offset + pair[0].bytes > pair[1].offset) {
        Some(pair) => Err(Error::Malformed(format!("tensors {:?} and {:?} overlap", pair[0].name, pair[1].name))),
        None => Ok(()),
    }
}
