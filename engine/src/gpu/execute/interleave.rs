//! Reads a pack's items from the file, and interleaves their rows as the kernels load them.

use std::ops::Range;

use onecopy_loader::gguf::Gguf;
use wgpu::WriteOnly;

use crate::Result;
use crate::gpu::lower::pack::{CHUNK, Item, tile_bytes};
use crate::program::{Matrix, Vector, WeightReader, spanning};

/// How much is read at a time. It is small enough to stay in a core's cache between the read and the write.
pub const READ_BYTES: u64 = 512 << 10;

/// What items are read from, by any number of threads.
pub trait Source: Sync {
    /// Replaces the contents of `into` with these rows as a file has them.
    fn rows(&self, matrix: &Matrix, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()>;

    fn values(&self, vector: &Vector) -> Result<Vec<f32>>;
}

impl Source for WeightReader<'_> {
    fn rows(&self, matrix: &Matrix, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        self.read_rows(matrix, rows, into)
    }

    fn values(&self, vector: &Vector) -> Result<Vec<f32>> {
        vector.read(self.file)
    }
}

impl Source for Gguf {
    fn rows(&self, matrix: &Matrix, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        matrix.read_rows(self, rows, into)
    }

    fn values(&self, vector: &Vector) -> Result<Vec<f32>> {
        vector.read(self)
    }
}

impl Item {
    /// Splits the item into consecutive items of about [`READ_BYTES`], which different threads can read.
    pub fn split_for_reading(&self) -> Vec<Self> {
        let Self::Tiles { matrix, rows, tile } = self else { return vec![self.clone()] };
        let step = tile * (READ_BYTES / tile_bytes(matrix, *tile)).max(1) as usize;
        rows.clone()
            .step_by(step)
            .map(|row| Self::Tiles { matrix: matrix.clone(), rows: row..rows.end.min(row + step), tile: *tile })
            .collect()
    }

    /// The bytes of the file among which are all that it reads.
    pub fn bytes_in_file(&self) -> Range<u64> {
        match self {
            Self::Values(vector, _) => vector.bytes_in_file(),
            Self::Tiles { matrix, rows, .. } => matrix.bytes_in_file(rows.clone()),
            Self::Turns(rope) => {
                let factors = rope.factors.iter().chain(rope.long_factors.iter().map(|(_, factors)| factors));
                factors.map(Vector::bytes_in_file).reduce(spanning).unwrap_or_default()
            }
            Self::Codebook(_) => 0..0,
        }
    }

    /// Writes its [`Self::bytes`] in order, since `into` may be write-combined memory. `spare` is for the file's bytes.
    pub fn write(&self, source: &dyn Source, spare: &mut Vec<u8>, mut into: WriteOnly<'_, [u8]>) -> Result<()> {
        match self {
            Self::Values(vector, range) => {
                into.copy_from_slice(bytemuck::cast_slice(&source.values(vector)?[range.clone()]));
            }
            Self::Tiles { matrix, rows, tile } => {
                source.rows(matrix, rows.clone(), spare)?;
                interleave(matrix, *tile, spare, into);
            }
            Self::Turns(rope) => {
                let [short, long] =
                    [false, true].map(|is_long| rope.frequencies_from(|own| source.values(own), is_long));
                into.copy_from_slice(bytemuck::cast_slice(&turns(&[short?, long?])));
            }
            Self::Codebook(words) => into.copy_from_slice(bytemuck::cast_slice(words)),
        }
        Ok(())
    }
}

/// What [`Item::Turns`] holds for these frequencies, which are in radians.
pub fn turns(frequencies: &[Vec<f64>; 2]) -> Vec<u32> {
    let turns = |radians: f64| ((radians / std::f64::consts::TAU).rem_euclid(1.0) * 2f64.powi(32)).round();
    frequencies.iter().flatten().map(|&radians| turns(radians) as u64 as u32).collect()
}

/// Writes `rows` in the layout that `common/weights.wgsl` describes. A last tile is filled up with zeros.
fn interleave(matrix: &Matrix, tile: usize, rows: &[u8], mut into: WriteOnly<'_, [u8]>) {
    let (row_bytes, unit_bytes) = (matrix.row_bytes(), matrix.format.unit_bytes());
    let mut units = vec![0; tile * unit_bytes];
    let mut interleaved = units.clone();
    for rows in rows.chunks(tile * row_bytes) {
        units[rows.len() / row_bytes * unit_bytes..].fill(0);
        for start in (0..row_bytes).step_by(unit_bytes) {
            for (row, unit) in rows.chunks_exact(row_bytes).zip(units.chunks_exact_mut(unit_bytes)) {
                matrix.format.pack(&row[start..row_bytes.min(start + unit_bytes)], unit);
                matrix.format.split_into_planes(unit);
            }
            let (words, half) = (unit_bytes / CHUNK * CHUNK, unit_bytes / 4 * 4);
            transpose::<CHUNK>(&units, tile, 0..words, &mut interleaved);
            transpose::<4>(&units, tile, words..half, &mut interleaved);
            transpose::<2>(&units, tile, half..unit_bytes, &mut interleaved);
            into.split_off(..interleaved.len()).expect("sized by `tile_bytes`").copy_from_slice(&interleaved);
        }
    }
}

/// Moves the `N`-byte fields in `bytes` of each row's unit from `[row][field]` to `[field][row]`.
fn transpose<const N: usize>(units: &[u8], tile: usize, bytes: Range<usize>, interleaved: &mut [u8]) {
    let (planes, _) = interleaved[tile * bytes.start..tile * bytes.end].as_chunks_mut::<N>();
    for (row, unit) in units.chunks_exact(units.len() / tile).enumerate() {
        for (field, plane) in unit[bytes.clone()].as_chunks::<N>().0.iter().zip(planes.chunks_exact_mut(tile)) {
            plane[row] = *field;
        }
    }
}
