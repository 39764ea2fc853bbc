//! The weights that one dispatch binds, and where each lies in that binding.

use std::collections::BTreeSet;
use std::ops::Range;

use onecopy_loader::quant::Format;
use onecopy_shaders::{Decoder, Projection};

use crate::program::{Matrix, Norm, Rope, Vector};

/// Kernels load 16 bytes at a time.
pub const CHUNK: usize = 16;
/// Items start at multiples of this, so each is on a cache line, and each pack is where any device can bind it.
pub const ALIGNMENT: u64 = 256;

/// Something that a pack holds.
#[derive(Debug, Clone)]
pub enum Item {
    /// Part of a vector, as `f32`.
    Values(Vector, Range<usize>),
    /// Rows of a matrix, interleaved `tile` at a time.
    Tiles { matrix: Matrix, rows: Range<usize>, tile: usize },
    /// RoPE's frequencies in 2^-32 turns: for a short text, then for a long one.
    Turns(Box<Rope>),
    /// A format's codebook.
    Codebook(&'static [u32]),
}

/// The weights in one storage binding.
#[derive(Debug, Clone, Default)]
pub struct Pack {
    /// The items, each with its offset in bytes.
    pub items: Vec<(u64, Item)>,
    pub bytes: u64,
}

impl Pack {
    /// A pack that starts with the codebooks of `formats`, each once and in their order, where kernels look for them.
    pub fn with_codebooks(formats: impl Iterator<Item = Format>) -> Self {
        let (mut pack, mut seen) = (Self::default(), BTreeSet::new());
        for words in formats.filter(|&format| seen.insert(format)).filter_map(Format::codebook) {
            pack.push(Item::Codebook(words));
        }
        pack
    }

    /// Appends `item`, and returns its offset in chunks.
    pub fn push(&mut self, item: Item) -> u32 {
        let at = self.bytes;
        self.bytes = (at + item.bytes()).next_multiple_of(ALIGNMENT);
        self.items.push((at, item));
        (at / CHUNK as u64) as u32
    }

    pub fn push_vector(&mut self, vector: &Vector) -> u32 {
        self.push(Item::Values(vector.clone(), 0..vector.len))
    }

    pub fn push_norm(&mut self, norm: &Norm) -> onecopy_shaders::Norm {
        onecopy_shaders::Norm { gain_at: self.push_vector(&norm.gain), epsilon: norm.epsilon.into() }
    }
}

/// One dispatch's share of a projection.
#[derive(Debug, Clone)]
pub struct ProjectionPiece {
    /// The index of its weights among the stage's packs.
    pub pack: usize,
    pub projection: Projection,
    pub norm: Option<onecopy_shaders::Norm>,
}

pub fn decoder(format: Format) -> &'static Decoder {
    Decoder::named(format.name()).expect("every format has a WGSL decoder")
}

/// The bytes of `tile` rows of `matrix`, once they are packed.
pub fn tile_bytes(matrix: &Matrix, tile: usize) -> u64 {
    (tile * matrix.row_units() * matrix.format.unit_bytes()) as u64
}

impl Item {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Values(_, range) => 4 * range.len() as u64,
            Self::Tiles { matrix, rows, tile } => rows.len().div_ceil(*tile) as u64 * tile_bytes(matrix, *tile),
            Self::Turns(rope) => 4 * (rope.axes.count() * rope.dimensions) as u64,
            Self::Codebook(words) => size_of_val(*words) as u64,
        }
    }
}
