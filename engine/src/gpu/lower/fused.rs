//! The few fused ops that there are kernels for, and the scratch buffers that they pass values in.

use onecopy_shaders::{Activation, Columns, Epilogue, Grouping, Operand};

use crate::program::{self, Attention, DeltaNet, Linear, Norm, Router, Table, Vector};

/// A scratch buffer. wgpu orders any two dispatches that write one buffer, so these cannot be ranges of an arena.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ScratchSlot {
    Residual,
    Logits,
    /// A matmul's input or tiled attention's queries, in the form that the kernel reads.
    Operand,
    /// What each split of attention leaves for the merge.
    Partials,
    /// The sampling kernels' summary of each chunk of the logits.
    Chunks,
    /// The sampling kernels' short list of tokens.
    Candidates,
    /// The experts that each token has chosen, and their weights.
    Choices,
    /// The same choices as [`Self::Choices`], sorted by expert.
    Groups,
    /// An app's own input, which unlike scratch ends with its last token.
    Borrowed,
    /// An encoder's keys and values. It is allocated as a pool of pages.
    Pages,
    /// The step's rows of one of the program's tables.
    Table(usize),
    /// The result of one fused op. Each op of a stage takes the next number.
    Value(usize),
}

impl ScratchSlot {
    /// The slot's index in a list of scratch buffers or of their sizes.
    pub fn index(self) -> usize {
        match self {
            Self::Residual => 0,
            Self::Logits => 1,
            Self::Operand => 2,
            Self::Partials => 3,
            Self::Chunks => 4,
            Self::Candidates => 5,
            Self::Choices => 6,
            Self::Groups => 7,
            Self::Borrowed => 8,
            Self::Pages => 9,
            Self::Table(table) => 10 + table,
            Self::Value(value) => 10 + program::MAX_TABLES + value,
        }
    }
}

/// Where a value lies in a scratch buffer: from `column` on, in rows of `width`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub slot: ScratchSlot,
    pub width: usize,
    pub column: usize,
}

impl Place {
    pub fn whole(slot: ScratchSlot, width: usize) -> Self {
        Self { slot, width, column: 0 }
    }

    pub fn columns(self) -> Columns {
        Columns { width: self.width as u32, column: self.column as u32 }
    }
}

/// One or more of a stage's ops that a single kind of kernel computes.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "a stage has a handful")]
pub enum FusedOp {
    Embed(Table),
    Project(Project),
    Attend(Attend),
    Recur(Recur),
    Route(Route),
    Formula(Formula),
}

/// Matmuls of one input, with the norm before them and the activation or addition after.
#[derive(Debug, Clone)]
pub struct Project {
    pub input: ScratchSlot,
    pub norm: Option<Norm>,
    /// The parts' results are written side by side. Each part is one matrix, or a gate and an up matrix.
    pub parts: Vec<Vec<Linear>>,
    pub epilogue: Epilogue,
    pub output: ScratchSlot,
    /// With experts there is one part, and the output has a row for each of a token's choices.
    pub routed: Option<Routed>,
}

#[derive(Debug, Clone, Copy)]
pub struct Routed {
    pub routing: Routing,
    /// How many choices of experts read each row of the input: all of a token's, or one.
    pub choices_per_input: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Routing {
    pub experts: usize,
    pub used: usize,
    /// Whether the experts are heads, which every token uses in order.
    pub is_by_head: bool,
}

impl Routing {
    pub fn grouping(self, tile: u32) -> Grouping {
        Grouping { experts: self.experts as u32, used: self.used as u32, tile, is_by_head: self.is_by_head }
    }
}

impl Project {
    pub fn columns(&self) -> usize {
        self.parts[0][0].matrix.columns
    }

    /// The columns of the output that `part` writes.
    pub fn part_width(&self, part: &[Linear]) -> usize {
        part[0].matrix.rows / self.routed.map_or(1, |routed| routed.routing.experts)
    }

    /// Each part's first column, then the output's width. Kernels read four columns at a time, so parts are padded.
    pub fn output_columns(&self) -> Vec<usize> {
        let multiple = if self.parts.len() > 1 { 4 } else { 1 };
        let ends = self.parts.iter().scan(0, |end, part| {
            *end += self.part_width(part).next_multiple_of(multiple);
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    pub fn output_width(&self) -> usize {
        self.output_columns()[self.parts.len()]
    }

    /// Whether a matmul that takes `operand` can read the input where it is. It reads whole tiles of tokens.
    pub fn reads_in_place(&self, operand: Operand) -> bool {
        operand == Operand::F32 && self.norm.is_none() && self.routed.is_none() && self.input != ScratchSlot::Borrowed
    }

    /// The rows of the output for each token.
    pub fn rows_per_token(&self) -> usize {
        self.routed.map_or(1, |routed| routed.routing.used)
    }
}

/// Attention, whose inputs are all in `query`'s buffer unless it is latent.
#[derive(Debug, Clone)]
pub struct Attend {
    pub query: Place,
    pub keys: KeySource,
    /// The first column of the output gate, if there is one.
    pub gate: Option<usize>,
    pub latent: Option<LatentPlaces>,
    pub attention: Attention,
    pub output: ScratchSlot,
}

#[derive(Debug, Clone, Copy)]
pub struct LatentPlaces {
    /// The buffer that has the key and the value.
    pub keys: Place,
    /// The dimensions of the queries that rotate.
    pub rotating: Place,
}

impl Attend {
    /// The buffer in which its keys and values have their columns.
    pub fn key_buffer(&self) -> Place {
        self.latent.map_or(self.query, |latent| latent.keys)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum KeySource {
    Columns { key: usize, value: usize },
    CacheOf { stage: usize },
}

/// DeltaNet, whose inputs are all in `mixed`'s buffer, at these columns.
#[derive(Debug, Clone)]
pub struct Recur {
    pub mixed: Place,
    pub gate: usize,
    pub alpha: usize,
    pub beta: usize,
    pub net: DeltaNet,
    pub output: ScratchSlot,
}

/// Chooses each token's experts from the router's scores, and writes them to [`ScratchSlot::Choices`].
#[derive(Debug, Clone)]
pub struct Route {
    pub scores: Place,
    pub routing: Routing,
    pub router: Router,
    pub choice_bias: Option<Vector>,
    pub scales: Option<Vector>,
}

/// Ops that compute each token's row without looking at other tokens. Each term refers to earlier ones, and the last is
/// the result.
#[derive(Debug, Clone)]
pub struct Formula {
    pub terms: Vec<Term>,
    pub width: usize,
    pub output: Place,
}

#[derive(Debug, Clone)]
pub enum Term {
    Row(Place),
    /// A value of width 1.
    Number(Place),
    /// The weighted sum of the rows that experts wrote for each token's choices.
    Mixture {
        slot: ScratchSlot,
        used: usize,
    },
    Norm(usize, Norm),
    /// A row less its mean.
    Centred(usize),
    Vector(Vector),
    Sum(usize, usize),
    Gated {
        gate: usize,
        up: usize,
        activation: Activation,
    },
    Scaled(usize, Vector),
    Clamped(usize, Box<[Vector; 2]>),
}

impl Formula {
    /// The scratch buffers that the formula uses, the output first.
    pub fn slots(&self) -> Vec<ScratchSlot> {
        let mut slots = vec![self.output.slot];
        for term in &self.terms {
            let read = match *term {
                Term::Row(place) | Term::Number(place) => vec![place.slot],
                Term::Mixture { slot, .. } => vec![slot, ScratchSlot::Choices],
                _ => vec![],
            };
            for slot in read {
                if !slots.contains(&slot) {
                    slots.push(slot);
                }
            }
        }
        slots
    }
}
