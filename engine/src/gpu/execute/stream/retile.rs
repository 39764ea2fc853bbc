//! Turns the CPU's tiles of a matrix into the GPU's.
//!
//! Both hold the same packed units. The CPU interleaves 16 rows by words, or by halves in some fields, and the GPU
//! interleaves 8 to 32 rows by chunks of four words. So most of the work is transposing blocks of 4 × 16 words.

use std::ops::Range;

use wgpu::WriteOnly;

use crate::cpu::{LANES, Tiles};
use crate::gpu::lower::pack::CHUNK;

/// The bytes of a unit that are not simply words.
struct Fields {
    halves: Range<usize>,
    /// The bytes at its start that are indices into a table, which the GPU holds as bit planes.
    indices: usize,
}

/// Writes these `rows`, which start at the edge of a `tile`, as `interleave` would from the file.
pub fn retile(matrix: &Tiles, rows: Range<usize>, tile: usize, mut into: WriteOnly<'_, [u8]>) {
    let (format, lanes) = (matrix.format, tile.min(LANES));
    let (unit_bytes, indices) = (format.unit_bytes(), format.table().map_or(0, |_| format.unit_weights() / 2));
    let fields = Fields { halves: matrix.half_fields(), indices };
    // One unit of a whole tile. It stays in the first-level cache, and goes out in one run of writes.
    let mut unit = vec![0_u32; tile * unit_bytes / 4];
    let unit: &mut [u8] = bytemuck::cast_slice_mut(&mut unit);
    for first in rows.step_by(tile) {
        let sources = Vec::from_iter(matrix.holding(first..matrix.rows.min(first + tile)));
        if sources.len() * LANES < tile {
            unit.fill(0);
        }
        for start in (0..sources[0].len()).step_by(LANES * unit_bytes) {
            for (index, source) in sources.iter().enumerate() {
                let (source, own) = (&source[start..][..LANES * unit_bytes], first % LANES..first % LANES + lanes);
                move_unit(source, &fields, own, tile, index * LANES, unit);
            }
            into.split_off(..unit.len()).expect("sized by `tile_bytes`").copy_from_slice(unit);
        }
    }
}

/// Moves some `lanes` of one of the CPU's units to the GPU's unit of `tile` rows, from its `row` on.
///
/// The compiler turns these loops into shuffles of vectors. If it knew their length, it would unroll them into single moves.
#[inline(never)]
fn move_unit(source: &[u8], fields: &Fields, lanes: Range<usize>, tile: usize, row: usize, unit: &mut [u8]) {
    let (halves, count, unit_bytes) = (&fields.halves, lanes.len(), source.len() / LANES);
    let (chunks_end, words_end) = (unit_bytes / CHUNK * CHUNK, unit_bytes / 4 * 4);
    let place = |at: usize, size: usize| tile * at + row * size..tile * at + (row + count) * size;
    let words = |at: usize| &bytemuck::cast_slice::<_, u32>(&source[LANES * at..][..4 * LANES])[lanes.clone()];
    let shorts = |at: usize| &bytemuck::cast_slice::<_, u16>(&source[LANES * at..][..2 * LANES])[lanes.clone()];
    let join = |at: usize, into: &mut [u32]| {
        for ((word, &first), &second) in into.iter_mut().zip(shorts(at)).zip(shorts(at + 2)) {
            *word = u32::from(first) | u32::from(second) << 16;
        }
    };
    let mut joined = [[0; LANES]; 4];
    for at in (0..chunks_end).step_by(CHUNK) {
        let mut four = [words(at), words(at + 4), words(at + 8), words(at + 12)];
        if at < halves.end && halves.start < at + CHUNK {
            for ((at, own), joined) in (at..).step_by(4).zip(&mut four).zip(&mut joined) {
                if halves.contains(&at) {
                    join(at, joined);
                    *own = &joined[..count];
                }
            }
        }
        let rows: &mut [[u32; 4]] = bytemuck::cast_slice_mut(&mut unit[place(at, CHUNK)]);
        let rows = rows.iter_mut().zip(four[0]).zip(four[1]).zip(four[2]).zip(four[3]);
        if at < fields.indices {
            rows.for_each(|((((row, a), b), c), d)| *row = planes([*a, *b, *c, *d]));
        } else {
            rows.for_each(|((((row, a), b), c), d)| *row = [*a, *b, *c, *d]);
        }
    }
    for at in (chunks_end..words_end).step_by(4) {
        let into = bytemuck::cast_slice_mut(&mut unit[place(at, 4)]);
        if halves.contains(&at) { join(at, into) } else { into.copy_from_slice(words(at)) }
    }
    if words_end < unit_bytes {
        unit[place(words_end, 2)].copy_from_slice(bytemuck::cast_slice(shorts(words_end)));
    }
}

/// `Format::split_into_planes` for one chunk, in the 32-bit arithmetic that vectors of these words have.
#[inline(always)]
fn planes([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let swap = |low: u32, high: u32, shift: u32, mask: u32| {
        let bits = (low >> shift ^ high) & mask;
        [low ^ bits << shift, high ^ bits]
    };
    let ([a, c], [b, d]) = (swap(a, c, 2, 0x3333_3333), swap(b, d, 2, 0x3333_3333));
    let ([a, b], [c, d]) = (swap(a, b, 1, 0x5555_5555), swap(c, d, 1, 0x5555_5555));
    [a, b, c, d]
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
