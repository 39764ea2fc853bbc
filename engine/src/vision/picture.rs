//! From an image to the patches of each of its views.

use std::sync::{Arc, Mutex, PoisonError};

use super::resize::Pixels;
use super::spelling::ViewName;
use crate::program::{Grid, ImageLayout};
use crate::{Image, Result};

/// One of a request's images. It is decoded and resized once, however many views it has.
pub struct Picture {
    image: Image,
    resized: Mutex<Option<Pixels<'static>>>,
}

/// The part of a picture that one view shows.
#[derive(Clone)]
pub struct Crop {
    picture: Arc<Picture>,
    /// Its place among the picture's views.
    index: usize,
    pub name: ViewName,
    pub tokens: Grid,
}

impl Picture {
    pub fn crops(image: &Image, layout: &ImageLayout) -> Vec<Crop> {
        let picture = Arc::new(Self { image: image.clone(), resized: Mutex::default() });
        let (tokens, [across, down]) = layout.views([image.width(), image.height()]);
        let crop = |index| Crop { picture: picture.clone(), index, name: ViewName::of(image, index), tokens };
        (0..across * down + usize::from(across * down > 1)).map(crop).collect()
    }

    fn resize(&self, layout: &ImageLayout) -> Result<Pixels<'static>> {
        let whole = Pixels { size: [self.image.width(), self.image.height()], bytes: self.image.rgb()? };
        let (filter, sizes) = layout.resizes(whole.size);
        let first = whole.resized(sizes[0], filter);
        Ok(sizes[1..].iter().fold(first, |pixels, &size| pixels.resized(size, filter)))
    }
}

impl Crop {
    /// Its patches, as `[patches, width]`. A row is `[colours, frames, rows, columns]`, and then zeros.
    pub fn patches(&self, layout: &ImageLayout, width: usize) -> Result<Vec<f32>> {
        let mut kept = self.picture.resized.lock().unwrap_or_else(PoisonError::into_inner);
        let resized = kept.take().map_or_else(|| self.picture.resize(layout), Ok)?;
        let size = [self.tokens.columns, self.tokens.rows].map(|side| side * layout.token_side());
        let [across, down] = [0, 1].map(|axis| resized.size[axis] / size[axis]);
        Ok(match across * down {
            1 => cut(&resized, [0, 0], layout, self.tokens, width),
            tiles if self.index == tiles => {
                cut(&resized.resized(size, layout.resizes(size).0), [0, 0], layout, self.tokens, width)
            }
            _ => {
                let corner = [self.index % across * size[0], self.index / across * size[1]];
                cut(kept.insert(resized), corner, layout, self.tokens, width)
            }
        })
    }
}

/// The patches of the `tokens` that lie from this corner of `pixels` on.
fn cut(pixels: &Pixels<'_>, [left, top]: [usize; 2], layout: &ImageLayout, tokens: Grid, width: usize) -> Vec<f32> {
    let (grid, side) = (layout.patches(tokens), layout.patch);
    let mut patches = vec![0.0; grid.len() * width];
    for (index, patch) in patches.chunks_exact_mut(width).enumerate() {
        let [row, column] = grid.cell(index);
        for (number, line) in patch[..layout.patch_len()].chunks_exact_mut(side).enumerate() {
            let (colour, y) = (number / (layout.frames * side), top + row * side + number % side);
            let bytes = pixels.bytes[3 * (y * pixels.size[0] + left + column * side) + colour..].iter().step_by(3);
            for (value, &byte) in line.iter_mut().zip(bytes) {
                *value = (f32::from(byte) / 255.0 - layout.mean[colour]) / layout.deviation[colour];
            }
        }
    }
    patches
}
