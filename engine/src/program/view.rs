//! A view is an image, or one tile of an image, among a text's tokens. A tower gives the rows that take their place.

use std::ops::Range;
use std::sync::Arc;

/// Tokens from this one on stand for rows of views. They come from the image's hash, so they tell images apart in a prefix.
pub const FIRST_VIEW_TOKEN: u32 = 1 << 31;
/// A view's tokens repeat after this many.
pub const VIEW_NAME_TOKENS: usize = 8;

/// What a tower has made of a view: `[levels, tokens, width]`. The first level takes the place of the embedding, and
/// level `n + 1` is added to the residual stream after layer `n`.
pub type Features = Arc<[f32]>;

/// How tokens or patches lie in an image. They come in squares of `group` by `group`, and both those and their cells
/// come row by row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
    pub group: usize,
}

/// The layers in which a view's tokens also see those after them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mutual {
    Nowhere,
    InWindows,
    Everywhere,
}

#[derive(Debug, Clone)]
pub struct View {
    /// The position of its first token.
    pub start: usize,
    pub grid: Grid,
    /// Whether RoPE goes by its rows and columns. Its tokens then share one time, and text goes on after its longer side.
    pub is_spatial: bool,
    pub mutual: Mutual,
    /// These are there while it is being prefilled.
    pub features: Option<Features>,
}

/// What images change for one sequence's tokens in a batch. Those are either all text, or all of one view.
#[derive(Debug, Clone, Default)]
pub struct Sight {
    /// How far earlier views have left RoPE's time behind the position.
    pub lag: usize,
    pub view: Option<View>,
}

/// Where RoPE puts a token: a time, and the row and the column that are added to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Spot {
    pub time: usize,
    pub cell: [usize; 2],
}

impl Grid {
    pub fn len(self) -> usize {
        self.rows * self.columns
    }

    /// The row and the column of the one at `index`.
    pub fn cell(self, index: usize) -> [usize; 2] {
        let (side, across) = (self.group, self.columns / self.group);
        let (square, within) = (index / (side * side), index % (side * side));
        [square / across * side + within / side, square % across * side + within % side]
    }
}

impl View {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid.len()
    }

    /// What it adds to the [lag](Sight::lag) of all that follows it.
    pub fn lag(&self) -> usize {
        if self.is_spatial { self.grid.len() - self.grid.rows.max(self.grid.columns) } else { 0 }
    }
}

impl Sight {
    pub fn spot(&self, position: usize) -> Spot {
        match self.view.as_ref().filter(|view| view.is_spatial) {
            Some(view) => Spot { time: view.start - self.lag, cell: view.grid.cell(position - view.start) },
            None => Spot { time: position - self.lag, cell: [0; 2] },
        }
    }

    /// Whether its tokens see all of each other, in a layer that may have a sliding window.
    pub fn is_mutual(&self, has_window: bool) -> bool {
        self.view.as_ref().is_some_and(|view| match view.mutual {
            Mutual::Nowhere => false,
            Mutual::InWindows => has_window,
            Mutual::Everywhere => true,
        })
    }
}

impl Spot {
    /// Its position on each of RoPE's [axes](super::Axes).
    pub fn on_axes(self) -> [usize; 3] {
        [0, self.cell[0], self.cell[1]].map(|offset| self.time + offset)
    }
}
