//! The size that a tower gives an image, and the views that it is then cut into.

use super::resize::Filter;
use crate::program::{Grid, ImageLayout, Sizing};

/// A width and a height.
pub type Size = [usize; 2];

impl ImageLayout {
    /// The pixels along a token's side.
    pub(super) fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The filter, and each size in pixels that an image of `size` is brought to in turn.
    pub(super) fn resizes(&self, size: Size) -> (Filter, Vec<Size>) {
        let unit = self.token_side();
        let in_pixels = |tokens: Size| vec![tokens.map(|side| side * unit)];
        match self.sizing {
            Sizing::Square { side } => (Filter::Bilinear, in_pixels([side; 2])),
            Sizing::Filling { area } => (Filter::Bicubic, in_pixels(filling(size, unit, area))),
            Sizing::Nearest { least, most } => (Filter::Bicubic, in_pixels(nearest(size, unit, least, most))),
            Sizing::Tiled { side, across } => {
                let scaled = with_longer_side(size, across * side * unit);
                (Filter::Lanczos, vec![scaled, in_whole_tiles(scaled, side * unit)])
            }
        }
    }

    /// The tokens in each view of an image of `size`, and the tiles across and down. One that has more than one tile has
    /// a further view, of the whole.
    pub(super) fn views(&self, size: Size) -> (Grid, Size) {
        let last = self.resizes(size).1.pop().expect("an image is resized at least once");
        let tokens @ [columns, rows] = last.map(|side| side / self.token_side());
        match self.sizing {
            Sizing::Tiled { side, .. } => (Grid { rows: side, columns: side, group: 1 }, tokens.map(|own| own / side)),
            _ => (Grid { rows, columns, group: 1 }, [1, 1]),
        }
    }
}

/// Gemma 4's size, in tokens of `unit` pixels.
fn filling(size @ [width, height]: Size, unit: usize, area: usize) -> Size {
    let factor = ((area * unit * unit) as f64 / (width * height) as f64).sqrt();
    match size.map(|side| (factor * side as f64 / unit as f64) as usize) {
        [0, 0] => [1, 1],
        [_, 0] => [(width / height).min(area), 1],
        [0, _] => [1, (height / width).min(area)],
        tokens => tokens,
    }
}

/// Qwen's size, in tokens of `unit` pixels. A sliver, which its own processor refuses, is kept within `most` too.
fn nearest(size: Size, unit: usize, least: usize, most: usize) -> Size {
    let (sides @ [width, height], unit) = (size.map(|side| side as f64), unit as f64);
    let rounded = sides.map(|side| (side / unit).round_ties_even());
    let tokens = if rounded[0] * rounded[1] > most as f64 {
        let shrink = (width * height / (most as f64 * unit * unit)).sqrt();
        sides.map(|side| (side / shrink / unit).floor().max(1.0))
    } else if rounded[0] * rounded[1] < least as f64 {
        let growth = (least as f64 * unit * unit / (width * height)).sqrt();
        sides.map(|side| (side * growth / unit).ceil())
    } else {
        rounded
    };
    let [columns, rows] = tokens.map(|side| side as usize);
    let shorter = columns.min(rows).min(most.isqrt());
    if columns >= rows { [columns.min(most / shorter), shorter] } else { [shorter, rows.min(most / shorter)] }
}

/// The size in the same shape whose longer side is `longer`. The shorter one is rounded down.
fn in_proportion([width, height]: Size, longer: usize) -> Size {
    let aspect = width as f64 / height as f64;
    if width >= height {
        [longer, (longer as f64 / aspect) as usize]
    } else {
        [(longer as f64 * aspect) as usize, longer]
    }
}

/// Idefics3's first size, whose sides are even.
fn with_longer_side(size: Size, longer: usize) -> Size {
    in_proportion(size, longer).map(|side| side.next_multiple_of(2).clamp(1, longer))
}

fn in_whole_tiles(size: Size, tile: usize) -> Size {
    in_proportion(size, size[0].max(size[1])).map(|side| side.next_multiple_of(tile).max(tile))
}
