//! How each GGUF tensor is made from one of the checkpoint's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use onecopy_loader::quant::Format;

use super::files::unsupported;
use super::safetensors::Stored;

/// These stay F32. llama.cpp wants that of the tables, and the last is a row or two that make the whole score.
const EXACT: [&str; 4] = ["position_embd.weight", "v.position_embd.weight", "token_types.weight", "cls.output.weight"];

pub struct Planned {
    pub name: String,
    /// Innermost first.
    pub dims: Vec<u64>,
    pub format: Format,
    pub origin: Origin,
}

pub enum Origin {
    Stored { stored: Stored, change: Change },
    Computed(Vec<f32>),
}

#[derive(Clone, Copy)]
pub enum Change {
    Kept,
    /// `transformers` rotates row `i` of a head with row `i + head_size / 2`; GGUF's llama rotates neighbours.
    Interleaved {
        head_size: u64,
    },
    /// Only the rows from the first number up to the second.
    Rows(u32, u32),
    /// Only these rows.
    Picked([u32; 2]),
    /// Gemma stores a norm's gains less 1.
    PlusOne,
}

impl Change {
    fn rows(self, stored: u64) -> u64 {
        match self {
            Self::Rows(start, end) => (end - start).into(),
            Self::Picked(rows) => rows.len() as u64,
            _ => stored,
        }
    }

    fn source_of(self, row: u64) -> u64 {
        match self {
            Self::Kept | Self::PlusOne => row,
            Self::Interleaved { head_size } => {
                let within = row % head_size;
                row - within + within / 2 + within % 2 * (head_size / 2)
            }
            Self::Rows(start, _) => u64::from(start) + row,
            Self::Picked(rows) => rows[row as usize].into(),
        }
    }
}

/// The tensors to write. Each of the checkpoint's must have the shape that is expected of it, and none may be left.
pub struct Plan {
    stored: BTreeMap<String, Stored>,
    /// The stored tensors that have been taken or ignored.
    settled: BTreeSet<String>,
    matrices: Format,
    tensors: Vec<Planned>,
}

impl Plan {
    pub fn new(stored: BTreeMap<String, Stored>, matrices: Format) -> Self {
        Self { stored, settled: BTreeSet::new(), matrices, tensors: Vec::new() }
    }

    /// Gives the checkpoint's tensors their usual names.
    pub fn rename(&mut self, usual: impl Fn(&str) -> String) -> Result<()> {
        for (name, stored) in std::mem::take(&mut self.stored) {
            ensure!(self.stored.insert(usual(&name), stored).is_none(), "it has the tensor {name:?} under two names");
        }
        Ok(())
    }

    pub fn ignore(&mut self, is_unused: impl Fn(&str) -> bool) {
        self.settled.extend(self.stored.keys().filter(|name| is_unused(name)).cloned());
    }

    pub fn computed(&mut self, name: &str, values: Vec<f32>) {
        let (name, dims) = (name.to_owned(), vec![values.len() as u64]);
        self.tensors.push(Planned { name, dims, format: Format::F32, origin: Origin::Computed(values) });
    }

    /// Takes a module's weight, which is stored with `shape`, and its bias if it is to have one.
    pub fn take(&mut self, from: &str, to: &str, shape: &[u64], change: Change, has_bias: bool) -> Result<()> {
        for (suffix, shape) in [("weight", shape), ("bias", &shape[..1])].into_iter().take(1 + usize::from(has_bias)) {
            let (from, name) = (format!("{from}.{suffix}"), format!("{to}.{suffix}"));
            let shown = from.escape_debug();
            let stored =
                self.stored.get(&from).with_context(|| format!("the checkpoint has no tensor {shown}"))?.clone();
            ensure!(
                stored.shape == shape,
                "{shown} has the shape {:?}, but config.json implies {shape:?}",
                stored.shape
            );
            let format = match shape {
                _ if EXACT.contains(&&*name) => Format::F32,
                [_, _] if name.starts_with("v.") || name.starts_with("mm.") => Format::F16,
                [_, columns] if columns.is_multiple_of(self.matrices.block_weights() as u64) => self.matrices,
                [_, _] => Format::F16,
                _ => Format::F32,
            };
            let dims = shape[1..].iter().rev().copied().chain([change.rows(shape[0])]).collect();
            self.tensors.push(Planned { name, dims, format, origin: Origin::Stored { stored, change } });
            self.settled.insert(from);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Planned>> {
        match self.stored.keys().find(|name| !self.settled.contains(*name)) {
            Some(name) => Err(unsupported(format_args!("a model with the tensor {name:?}"))),
            None => Ok(self.tensors),
        }
    }
}

impl Planned {
    pub fn bytes(&self) -> u64 {
        self.dims.iter().product::<u64>() / self.format.block_weights() as u64 * self.format.block_bytes() as u64
    }

    /// Passes the tensor's bytes to `write`, a row at a time. `shards` has the path of each safetensors file.
    pub fn encode(&self, shards: &BTreeMap<&str, PathBuf>, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let largest = if self.format == Format::F32 { f32::MAX } else { half::f16::MAX.to_f32() };
        let mut write_row = |values: &[f32]| {
            if let Some(value) = values.iter().find(|value| value.is_nan() || value.abs() > largest) {
                bail!("{} holds the weight {value}, which is out of range; the checkpoint is damaged", self.name);
            }
            write(&self.format.encode(values).expect("the planned formats have encoders"))
        };
        let (stored, change) = match &self.origin {
            Origin::Computed(values) => return write_row(values),
            Origin::Stored { stored, change } => (stored, change),
        };

        // A vector is taken as a column, so that a bias is reordered like its matrix's rows.
        let (rows, columns) = (change.rows(stored.shape[0]), stored.shape[1..].iter().product::<u64>());
        let path = &shards[stored.file.as_str()];
        let cannot_read = || format!("cannot read {}", path.display());
        let mut file = File::open(path).with_context(cannot_read)?;
        let mut bytes = vec![0; (columns * stored.dtype.bytes()) as usize];
        for row in 0..rows {
            let start = SeekFrom::Start(stored.offset + change.source_of(row) * bytes.len() as u64);
            file.seek(start).and_then(|_| file.read_exact(&mut bytes)).with_context(cannot_read)?;
            let mut values = stored.dtype.decode(&bytes);
            if let Change::PlusOne = change {
                values.iter_mut().for_each(|gain| *gain += 1.0);
            }
            write_row(&values)?;
        }
        Ok(())
    }
}
