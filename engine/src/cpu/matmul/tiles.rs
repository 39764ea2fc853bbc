//! How a matrix is held: in tiles of 16 rows, interleaved so that a SIMD lane owns a row.
//!
//! A tile is its rows' packed units in order. The field at byte `at` of the 16 units is one vector, at byte `16 * at`.

use std::ops::Range;

use onecopy_loader::quant::Format;
use rayon::prelude::*;

use super::formats::half_fields;
use crate::Result;
use crate::cpu::simd::LANES;
use crate::platform::Buffer;
use crate::program::Matrix;

/// About how much of the file one thread reads at a time: it is rearranged while still in that core's cache.
const READ_BYTES: usize = 256 << 10;

pub struct Tiles {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    tile_bytes: usize,
    data: Buffer,
}

impl Tiles {
    pub fn bytes(matrix: &Matrix) -> u64 {
        matrix.rows.div_ceil(LANES) as u64 * tile_bytes(matrix.format, matrix.columns) as u64
    }

    /// Builds a matrix in parallel. `read` replaces a vector's contents with some rows as the file has them.
    pub fn load(
        format: Format,
        [rows, columns]: [usize; 2],
        read: impl Fn(Range<usize>, &mut Vec<u8>) -> Result<()> + Sync,
    ) -> Result<Self> {
        let (tile_bytes, row_bytes) = (tile_bytes(format, columns), format.bytes_for(columns));
        let mut data = Buffer::with_large_pages(rows.div_ceil(LANES) as u64 * tile_bytes as u64)?;
        let tiles_per_read = READ_BYTES.div_ceil(tile_bytes);
        let reads = data.as_mut_slice().par_chunks_mut(tiles_per_read * tile_bytes).enumerate();
        reads.try_for_each_init(Vec::new, |file, (index, tiles)| -> Result<()> {
            let first = index * tiles_per_read * LANES;
            read(first..rows.min(first + tiles_per_read * LANES), file)?;
            for (rows, tile) in file.chunks(LANES * row_bytes).zip(tiles.chunks_exact_mut(tile_bytes)) {
                interleave(format, rows, row_bytes, tile);
            }
            Ok(())
        })?;
        Ok(Self { format, rows, columns, tile_bytes, data })
    }

    /// The bytes of a unit whose fields are two bytes long. The others' are four.
    pub fn half_fields(&self) -> Range<usize> {
        half_fields(self.format)
    }

    /// The tiles that hold `rows`, which start at a tile's edge.
    pub fn holding(&self, rows: Range<usize>) -> std::slice::ChunksExact<'_, u8> {
        let bytes = rows.start / LANES * self.tile_bytes..rows.end.div_ceil(LANES) * self.tile_bytes;
        self.data.as_slice()[bytes].chunks_exact(self.tile_bytes)
    }
}

fn tile_bytes(format: Format, columns: usize) -> usize {
    columns.div_ceil(format.unit_weights()) * format.unit_bytes() * LANES
}

/// Packs up to 16 rows into a tile. Lanes past the last of `rows` stay zero.
fn interleave(format: Format, rows: &[u8], row_bytes: usize, tile: &mut [u8]) {
    let (unit_bytes, halves) = (format.unit_bytes(), half_fields(format));
    let mut packed = vec![0; unit_bytes];
    for (start, units) in (0..).step_by(unit_bytes).zip(tile.chunks_exact_mut(LANES * unit_bytes)) {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
            format.pack(&row[start..row_bytes.min(start + unit_bytes)], &mut packed);
            scatter::<4>(&packed, 0..halves.start, lane, units);
            scatter::<2>(&packed, halves.clone(), lane, units);
            scatter::<4>(&packed, halves.end..unit_bytes, lane, units);
        }
    }
}

/// Copies these `bytes` of one row's unit to its lane, in fields of `SIZE` bytes.
fn scatter<const SIZE: usize>(unit: &[u8], bytes: Range<usize>, lane: usize, units: &mut [u8]) {
    let vectors = units[LANES * bytes.start..].as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    for (field, vector) in unit[bytes].as_chunks().0.iter().zip(vectors) {
        vector[lane] = *field;
    }
}
