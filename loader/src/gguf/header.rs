use std::collections::HashMap;
use std::fmt;
use std::io::{self, Read};

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{self as raw, GGUFTensorType};

use super::{Metadata, Value};
use crate::quant::Format;
use crate::{Error, Result};

/// The largest vocabularies, with their types and merges, have about a million.
const MAX_VALUES: usize = 8 << 20;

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
    /// As in the file: `blk.0.attn_q.weight`.
    pub name: String,
    /// Innermost first, so a matrix is `[columns, rows]`.
    pub dims: Vec<u64>,
    /// How its values are stored.
    pub kind: TensorType,
    /// Which of the model's files holds it: 0 unless the model is in shards.
    pub shard: usize,
    /// From the start of that file.
    pub offset: u64,
    /// 0 for a type too new to know.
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
    /// All but the tokenizer's arrays, which take nearly all the time.
    Outline,
}

impl Header {
    /// Parses the start of a file. [`Error::TruncatedHeader`] means that `bytes` ends too soon.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_keys(bytes, Keys::All)
    }

    pub(super) fn parse_keys(bytes: &[u8], keys: Keys) -> Result<Self> {
        let version = version(bytes)?;
        let mut rest = &bytes[8..];
        // gguf-rs-lib refuses version 2, which differs from 3 in this field alone.
        let counts = raw::GGUFHeader::read_from(&mut b"GGUF\x03\0\0\0".chain(&mut rest))?;
        counts.validate_comprehensive()?;
        let metadata = read_metadata(&mut rest, counts.metadata_kv_count, keys)?;
        let alignment = metadata.tensor_alignment()? as u64;
        let listed = (0..counts.tensor_count).map(|_| Listed::read(&mut rest));
        let listed = listed.collect::<Result<Vec<_>>>()?;

        let data_start = ((bytes.len() - rest.len()) as u64).next_multiple_of(alignment);
        let tensors = listed.into_iter().map(|info| locate(info, data_start, alignment)).collect::<Result<Vec<_>>>()?;
        let by_name = index_by_name(&tensors)?;
        refuse_overlap(&tensors)?;
        Ok(Self { version, metadata: Metadata(metadata), tensors, by_name })
    }

    pub(super) fn with_tensors(self, tensors: Vec<Tensor>) -> Result<Self> {
        Ok(Self { by_name: index_by_name(&tensors)?, tensors, ..self })
    }

    /// 2 or 3.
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

/// gguf-rs-lib parses each value. It would call a key such as `gpt-oss.block_count` damage, so we read the keys.
fn read_metadata(rest: &mut &[u8], count: u64, keys: Keys) -> Result<raw::Metadata> {
    fn values_in(value: &Value) -> usize {
        if let Value::Array(array) = value { 1 + array.iter().map(values_in).sum::<usize>() } else { 1 }
    }
    let (mut metadata, mut values) = (raw::Metadata::new(), 0);
    for _ in 0..count {
        let key = take_name(rest, "key", raw::GGUF_MAX_METADATA_KEY_LENGTH as u64)?;
        let kind = raw::GGUFValueType::from_u32(u32::from_le_bytes(take(rest)?))?;
        if keys == Keys::Outline
            && kind == raw::GGUFValueType::Array
            && key.starts_with("tokenizer.")
            && let Some((after, skipped)) = past_array(rest, MAX_VALUES - values)
        {
            (*rest, values) = (after, values + skipped);
            continue;
        }
        let value = Value::read_from(rest, kind)?;
        values += values_in(&value);
        if values > MAX_VALUES {
            return Err(Error::Malformed(format!("it has more than {MAX_VALUES} metadata values")));
        }
        if metadata.contains_key(key) {
            return Err(Error::Malformed(format!("two keys are named {key:?}")));
        }
        metadata.insert(key.to_owned(), value);
    }
    Ok(metadata)
}

/// What follows a whole array of at most `most` strings or 32-bit numbers, and how many it has.
fn past_array(mut rest: &[u8], most: usize) -> Option<(&[u8], usize)> {
    use raw::GGUFValueType::{F32, I32, String, U32};
    let length = |rest: &mut &[u8]| usize::try_from(u64::from_le_bytes(take(rest).ok()?)).ok();
    let kind = raw::GGUFValueType::from_u32(u32::from_le_bytes(take(&mut rest).ok()?)).ok()?;
    let count = length(&mut rest).filter(|&count| count <= most)?;
    match kind {
        F32 | I32 | U32 => rest = rest.get(count * 4..)?,
        String => {
            for _ in 0..count {
                let bytes = length(&mut rest)?;
                rest = rest.get(bytes..)?;
            }
        }
        _ => return None,
    }
    Some((rest, count))
}

fn take_name<'a>(rest: &mut &'a [u8], of: &str, max_bytes: u64) -> Result<&'a str> {
    let len = u64::from_le_bytes(take(rest)?);
    if !(1..=max_bytes).contains(&len) {
        return Err(Error::Malformed(format!("a {of}'s name has {len} bytes")));
    }
    let name = rest.split_off(..len as usize).ok_or(Error::TruncatedHeader)?;
    str::from_utf8(name).map_err(|_| Error::Malformed(format!("a {of}'s name is not UTF-8")))
}

/// A tensor as the header lists it. gguf-rs-lib calls a file damaged if a type is newer than itself, so we read these.
struct Listed {
    name: String,
    dims: Vec<u64>,
    kind: TensorType,
    /// From the start of the tensor data.
    offset: u64,
}

impl Listed {
    const MAX_NAME_BYTES: u64 = 64;
    const MAX_DIMS: u32 = 4;

    fn read(rest: &mut &[u8]) -> Result<Self> {
        let name = take_name(rest, "tensor", Self::MAX_NAME_BYTES)?;
        let rank = u32::from_le_bytes(take(rest)?);
        if !(1..=Self::MAX_DIMS).contains(&rank) {
            return Err(Error::Malformed(format!("tensor {name:?} has {rank} dimensions")));
        }
        let dims = (0..rank).map(|_| take(rest).map(u64::from_le_bytes)).collect::<Result<_>>()?;
        let kind = TensorType(u32::from_le_bytes(take(rest)?));
        Ok(Self { name: name.to_owned(), dims, kind, offset: u64::from_le_bytes(take(rest)?) })
    }
}

fn take<const BYTES: usize>(rest: &mut &[u8]) -> Result<[u8; BYTES]> {
    let (first, after) = rest.split_first_chunk().ok_or(Error::TruncatedHeader)?;
    *rest = after;
    Ok(*first)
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

impl From<GGUFError> for Error {
    fn from(error: GGUFError) -> Self {
        match error {
            GGUFError::UnexpectedEof => Self::TruncatedHeader,
            GGUFError::Io(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Self::TruncatedHeader,
            other => Self::Malformed(other.to_string().escape_debug().to_string()),
        }
    }
}
