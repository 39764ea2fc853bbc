//! Turns the CPU's tiles of a matrix into the GPU's.
//!
//! Both hold the same packed units. The CPU interleaves 16 rows by words, or by halves in some fields, and the GPU
//! interleaves 8 to 32 rows by chunks of four words. So most of the work is transposing blocks of 4 × 16 words.

use std::ops::Range;

use wgpu::WriteOnly;

use crate::cpu::{LANES, Tiles};
use crate::gpu::lower::pack::CHUNK;

/// Writes these `rows`, which start at the edge of a `tile`, as `interleave` would from the file.
pub fn retile(matrix: &Tiles, rows: Range<usize>, tile: usize, mut into: WriteOnly<'_, [u8]>) {
    let (format, halves) = (matrix.format, matrix.half_fields());
    let (unit_bytes, lanes) = (format.unit_bytes(), tile.min(LANES));
    // One unit of a whole tile. It stays in the first-level cache, and goes out in one run of writes.
    let mut unit = vec![0; tile * unit_bytes];
    for first in rows.step_by(tile) {
        let sources = Vec::from_iter(matrix.holding(first..matrix.rows.min(first + tile)));
        if sources.len() * LANES < tile {
            unit.fill(0);
        }
        for start in (0..sources[0].len()).step_by(LANES * unit_bytes) {
            for (index, source) in sources.iter().enumerate() {
                let (source, own) = (&source[start..][..LANES * unit_bytes], first % LANES..first % LANES + lanes);
                match lanes {
                    // With constant lanes, the copies are of a known size.
                    LANES => move_unit(source, &halves, 0..LANES, tile, index * LANES, &mut unit),
                    _ => move_unit(source, &halves, own, tile, 0, &mut unit),
                }
            }
            // Every chunk of indices becomes planes by itself, whichever row it is of.
            if format.table().is_some() {
                let indices = format.unit_weights() / 2;
                unit[..tile * indices].chunks_exact_mut(indices).for_each(|chunks| format.split_into_planes(chunks));
            }
            into.split_off(..unit.len()).expect("sized by `tile_bytes`").copy_from_slice(&unit);
        }
    }
}

/// Moves some `lanes` of one of the CPU's units to the GPU's unit of `tile` rows, from its `row` on.
#[inline(always)]
fn move_unit(source: &[u8], halves: &Range<usize>, lanes: Range<usize>, tile: usize, row: usize, unit: &mut [u8]) {
    let mut put = |at: usize, size: usize, fields: &[u8]| {
        unit[tile * at + row * size..][..lanes.len() * size]
            .copy_from_slice(&fields[lanes.start * size..lanes.end * size]);
    };
    let (chunks, rest) = source.as_chunks::<{ LANES * CHUNK }>();
    for (at, chunk) in (0..).step_by(CHUNK).zip(chunks) {
        let mut words: [[u32; LANES]; 4] = bytemuck::pod_read_unaligned(chunk);
        if at < halves.end && halves.start < at + CHUNK {
            words = std::array::from_fn(|word| joined(words[word], halves.contains(&(at + 4 * word))));
        }
        let rows: [[u32; 4]; LANES] = std::array::from_fn(|lane| words.map(|words| words[lane]));
        put(at, CHUNK, bytemuck::bytes_of(&rows));
    }
    let (words, half) = rest.as_chunks::<{ LANES * 4 }>();
    for (at, word) in (chunks.len() * CHUNK..).step_by(4).zip(words) {
        put(at, 4, bytemuck::bytes_of(&joined(bytemuck::pod_read_unaligned(word), halves.contains(&at))));
    }
    if !half.is_empty() {
        put(source.len() / LANES - 2, 2, half);
    }
}

/// A word for each lane. If the vector `is_halves`, it has every lane's first half and then every lane's second.
#[inline(always)]
fn joined(vector: [u32; LANES], is_halves: bool) -> [u32; LANES] {
    if !is_halves {
        return vector;
    }
    let [first, second]: [[u16; LANES]; 2] = bytemuck::cast(vector);
    bytemuck::cast::<[[u16; 2]; LANES], _>(std::array::from_fn(|lane| [first[lane], second[lane]]))
}

#[cfg(test)]
mod tests {
    use onecopy_loader::quant::Format;

    use super::*;
    use crate::families;
    use crate::gpu::lower::pack::Item;
    use crate::synthetic::Shape;

    #[test]
    fn it_gives_the_bytes_that_a_load_from_the_file_does() {
        for &format in Format::ALL {
            let file = Shape::awkward(format, format).build().unwrap();
            // It has 333 rows, which end in the first half of a tile of 32.
            let matrix = families::build(file.header()).unwrap().stages[0].matrices().next().unwrap().clone();
            let shape = [matrix.rows, matrix.columns];
            let tiles = Tiles::load(matrix.format, shape, |rows, into| matrix.read_rows(&file, rows, into)).unwrap();
            assert_eq!(matrix.format, format);
            for (tile, rows) in [(8, 8..333), (8, 24..40), (16, 16..333), (32, 0..333), (32, 64..96)] {
                let item = Item::Tiles { matrix: matrix.clone(), rows: rows.clone(), tile };
                let [mut got, mut expected] = [1, 2].map(|byte| vec![byte; item.bytes() as usize]);
                item.write(&file, &mut Vec::new(), WriteOnly::from_mut(&mut expected)).unwrap();
                retile(&tiles, rows, tile, WriteOnly::from_mut(&mut got));
                assert!(got == expected, "{format} in tiles of {tile}");
            }
        }
    }
}
