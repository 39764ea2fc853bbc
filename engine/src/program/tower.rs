//! A vision tower: the program that turns the patches of a [view](super::View) into its features.

use std::ops::Range;

use super::{Axes, Builder, Encoder, Grid, Matrix, Mutual, Program, Readout, Role, Vector};

/// The most patches in a view.
pub const MAX_PATCHES: usize = 16_384;
/// The most rows that a projector takes at a time. Each is several patches wide, so more would size all scratch.
pub const PROJECTED_ROWS: usize = 512;

/// It is an encoder whose first stage takes each patch's pixels. The host adds positions after that stage, and merges
/// patches into tokens before a projector.
#[derive(Debug, Clone)]
pub struct Tower {
    pub program: Program,
    pub design: Design,
}

/// All of a tower but its stages.
#[derive(Debug, Clone)]
pub struct Design {
    pub layout: ImageLayout,
    pub positions: Positions,
    pub merging: Merging,
    /// What makes each level of the [features](super::Features). The first takes the last layer's output.
    pub levels: Vec<Level>,
    /// What the language model's RoPE must go by.
    pub model_axes: Axes,
}

#[derive(Debug, Clone, Copy)]
pub struct Level {
    /// The stage whose output is merged.
    pub source: usize,
    /// The stage that takes it to the language model's width.
    pub projector: usize,
}

/// How an image is cut up, and how it stands in a prompt.
#[derive(Debug, Clone)]
pub struct ImageLayout {
    /// The pixels along a patch's side, and the patches along a token's.
    pub patch: usize,
    pub merge: usize,
    pub sizing: Sizing,
    /// A patch's row has each colour's pixels this many times, as the frames of a video that stands still.
    pub frames: usize,
    /// For each colour, what is taken from a value of 0 to 1, and what it is then divided by.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    /// The spellings of the tokens before and after an image, and the text that is around those.
    pub markers: [&'static str; 2],
    pub gap: &'static str,
    pub mutual: Mutual,
    /// As [`View::is_spatial`](super::View::is_spatial).
    pub is_spatial: bool,
}

/// The size that an image is given. Sides and areas are counted in tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sizing {
    /// It is stretched to a square.
    Square { side: usize },
    /// It keeps its shape, and is as large as fits.
    Filling { area: usize },
    /// It keeps its shape, and as nearly as it can its size.
    Nearest { least: usize, most: usize },
    /// Its longer side is `across` square tiles. Each of those is a view, and then so is the whole of it.
    Tiled { side: usize, across: usize },
}

/// The learned rows that say where a patch is.
#[derive(Debug, Clone)]
pub enum Positions {
    /// A square of `side` by `side`, which is stretched over the patches from corner to corner.
    Square { table: Matrix, side: usize },
    /// A row for each column of patches and then, from the table's middle on, one for each row. A patch has the sum.
    Crossed { table: Matrix },
}

/// How a token's patches become one row.
#[derive(Debug, Clone)]
pub enum Merging {
    SideBySide,
    Mean,
    /// `(mean · scale − standard[0]) · standard[1]`, and then an RMS norm with no gain.
    NormedMean {
        scale: f32,
        standard: Option<Box<[Vector; 2]>>,
        epsilon: f32,
    },
}

impl ImageLayout {
    /// The most tokens in one view.
    pub fn most_in_a_view(&self) -> usize {
        match self.sizing {
            Sizing::Square { side } | Sizing::Tiled { side, .. } => side * side,
            Sizing::Filling { area: most } | Sizing::Nearest { most, .. } => most,
        }
    }

    /// The most tokens in all of an image's views.
    pub fn most_tokens(&self) -> usize {
        match self.sizing {
            Sizing::Tiled { across: across @ 2.., .. } => (across * across + 1) * self.most_in_a_view(),
            _ => self.most_in_a_view(),
        }
    }

    /// The numbers in a patch, before its row is padded.
    pub fn patch_len(&self) -> usize {
        3 * self.frames * self.patch * self.patch
    }

    /// The patches of a view that has these `tokens`. Those of one token come together.
    pub fn patches(&self, tokens: Grid) -> Grid {
        Grid { rows: tokens.rows * self.merge, columns: tokens.columns * self.merge, group: self.merge }
    }
}

impl Tower {
    /// The stage that embeds patches. The input stage before it is empty.
    pub const PATCHES: Range<usize> = 1..2;

    /// The width of its features.
    pub fn output_width(&self) -> usize {
        self.program.stages[self.design.levels[0].projector].stream_width()
    }
}

impl Builder<'_> {
    pub fn finish_tower(mut self, design: Design) -> crate::Result<Tower> {
        self.stream = self.width();
        self.stage(Role::Output, |_| Ok(super::Value::RESIDUAL))?;
        self.refuse_unused()?;
        let program = Program {
            width: self.width(),
            stages: self.stages,
            tables: Vec::new(),
            vocabulary: 1,
            context: design.layout.most_in_a_view() * design.layout.merge.pow(2),
            least_batch: 1,
            pooling: None,
            encoder: Some(Encoder::default()),
            readout: Some(Readout { layers: Vec::new(), ranks: false }),
            head: None,
        };
        Ok(Tower { program, design })
    }
}
