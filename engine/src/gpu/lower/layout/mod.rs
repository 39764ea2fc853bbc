//! Cuts a stage's fused ops into pieces that fit a device's bindings, and sizes everything that they need.
//!
//! This is pure, and both the planner's figures and the allocations come from it.

#[cfg(any(test, fuzzing))]
pub mod bounds;
mod projection;
#[cfg(any(test, fuzzing))]
mod reach;
mod rows;
mod state;

use onecopy_shaders::{self as kernels, Epilogue, Heads};

pub use self::state::PoolLayout;
use super::fuse::fuse;
use super::fused::{Attend, Formula, FusedOp, Project, Recur, Route, ScratchSlot};
use super::pack::{ALIGNMENT, Pack, ProjectionPiece};
use super::profile::Profile;
use crate::program::{Capacity, Keeping, Linear, Op, Program, StageBytes, Table, Value, scratch_pages};
use crate::{Error, Result};

/// Every register tile's tokens divide this, so scratch has room for a whole last tile.
pub const TOKEN_TILE: usize = 64;
/// The most workgroups along a side of a grid.
const MAX_GRID: usize = 65_535;

/// A fused op with its kernels' constants for one device. Each `pack` is an index into [`StageLayout::packs`].
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "a stage has a handful")]
pub enum LoweredOp {
    /// The table is laid out as a projection, and its packs are stage `owner`'s: the output stage's, if they are tied.
    Embed {
        table: Table,
        owner: usize,
        pieces: Vec<ProjectionPiece>,
    },
    /// Its packs are those of the `lender`, if it is a head's output and has the model's matrix.
    Project {
        op: Project,
        lender: Option<usize>,
        pieces: Vec<ProjectionPiece>,
    },
    Attend {
        op: Attend,
        pack: usize,
        heads: Heads,
        keeping: Keeping,
    },
    Recur {
        op: Recur,
        pack: usize,
        kernel: kernels::DeltaNet,
    },
    Route {
        op: Route,
        pack: usize,
        kernel: kernels::Route,
    },
    Formula {
        op: Formula,
        pack: usize,
        kernel: kernels::Rowwise,
    },
}

#[derive(Debug, Clone, Default)]
pub struct StageLayout {
    pub ops: Vec<LoweredOp>,
    pub packs: Vec<Pack>,
    /// Its KV cache or recurrent state, if it has any of its own.
    pub pool: Option<PoolLayout>,
    /// In an encoder, the pool that all of a device's layers use in turn.
    pub scratch_pool: Option<PoolLayout>,
    /// The bytes of each scratch buffer, by [`ScratchSlot::index`].
    pub scratch: Vec<u64>,
}

/// Builds a [`StageLayout`], one fused op at a time.
struct LayoutBuilder<'a> {
    layout: StageLayout,
    capacity: Capacity,
    profile: &'a Profile,
}

impl StageLayout {
    /// Lays out one stage. `with_output` says that the output stage is on the same device.
    pub fn new(
        program: &Program,
        stage: usize,
        with_output: bool,
        capacity: Capacity,
        profile: &Profile,
    ) -> Result<Self> {
        let mut builder =
            LayoutBuilder { layout: Self::default(), capacity: program.stage(stage).capacity(capacity), profile };
        builder.reserve_rows(ScratchSlot::Residual, program.stage(stage).widths[Value::RESIDUAL.0]);
        for op in &program.stage(stage).ops {
            if let Op::Lookup { table, .. } = *op {
                builder.reserve_rows(ScratchSlot::Table(table), program.tables[table].matrix.columns);
            }
        }
        let output = program.stages.len() - 1;
        // The output stage's pieces, and its scratch.
        let output_layout = || {
            let mut layout = Self::new(program, output, true, capacity, profile)?;
            match layout.ops.pop() {
                Some(LoweredOp::Project { pieces, .. }) => Ok::<_, Error>((pieces, layout.scratch)),
                _ => unreachable!("the output stage ends with a projection"),
            }
        };
        for op in fuse(program, stage)? {
            let lowered = match (op, program.lender(stage)) {
                (FusedOp::Embed(table), _) if with_output && program.ties_embedding() => {
                    LoweredOp::Embed { table, owner: output, pieces: output_layout()?.0 }
                }
                (FusedOp::Project(op), lender @ Some(_)) => {
                    let pieces;
                    (pieces, builder.layout.scratch) = output_layout()?;
                    let pieces = pieces.into_iter().map(|piece| ProjectionPiece { norm: None, ..piece });
                    LoweredOp::Project { op, lender, pieces: pieces.collect() }
                }
                (op, _) => builder.lower(op, stage)?,
            };
            builder.layout.ops.push(lowered);
        }
        builder.finish()
    }

    /// Lays out one fused op, as if it were all of stage 0.
    pub fn of_op(op: FusedOp, capacity: Capacity, profile: &Profile) -> Result<Self> {
        let mut builder = LayoutBuilder { layout: Self::default(), capacity, profile };
        builder.layout.ops = vec![builder.lower(op, 0)?];
        builder.finish()
    }

    pub fn bytes(&self, capacity: Capacity) -> StageBytes {
        let weights = self.packs.iter().map(|pack| pack.bytes).sum();
        let mut bytes = StageBytes { weights, scratch: self.scratch.clone(), ..StageBytes::default() };
        if let Some(pool) = &self.pool {
            bytes.add_pool(pool.keeping, pool.page_bytes(), capacity);
        }
        if let Some(pool) = &self.scratch_pool {
            bytes.scratch[ScratchSlot::Pages.index()] = scratch_pages(capacity) as u64 * pool.page_bytes();
        }
        bytes
    }
}

impl LayoutBuilder<'_> {
    fn lower(&mut self, op: FusedOp, stage: usize) -> Result<LoweredOp> {
        match op {
            FusedOp::Embed(table) => {
                let parts = vec![vec![Linear { matrix: table.matrix.clone(), bias: None }]];
                let (input, output, epilogue) = (ScratchSlot::Residual, ScratchSlot::Logits, Epilogue::Store);
                let pieces = self.cut(&Project { input, norm: None, parts, epilogue, output, routed: None })?;
                Ok(LoweredOp::Embed { table, owner: stage, pieces })
            }
            FusedOp::Project(op) => self.project(op),
            FusedOp::Attend(op) => self.attend(op),
            FusedOp::Recur(op) => self.recur(op),
            FusedOp::Route(op) => self.route(op),
            FusedOp::Formula(op) => Ok(self.formula(op)),
        }
    }

    fn finish(self) -> Result<StageLayout> {
        if let Some(bytes) = self.layout.scratch.iter().find(|&&bytes| bytes > self.profile.max_binding) {
            return Err(Error::InvalidOption(format!(
                "a batch of {} tokens needs a buffer of {} MiB, and this GPU binds at most {}; use a smaller batch",
                self.capacity.batch,
                bytes >> 20,
                self.profile.max_binding >> 20
            )));
        }
        Ok(self.layout)
    }

    fn reserve(&mut self, slot: ScratchSlot, bytes: usize) {
        let (scratch, index) = (&mut self.layout.scratch, slot.index());
        scratch.resize(scratch.len().max(index + 1), 0);
        scratch[index] = scratch[index].max((bytes as u64).next_multiple_of(ALIGNMENT));
    }

    /// Reserves room for `width` numbers for each token of a step.
    fn reserve_rows(&mut self, slot: ScratchSlot, width: usize) {
        self.reserve(slot, self.capacity.batch.next_multiple_of(TOKEN_TILE) * width * 4);
    }

    /// Adds a pack, and returns its index. Even an empty pack is bound, so it is given a size.
    fn add_pack(&mut self, pack: Pack) -> usize {
        self.layout.packs.push(Pack { bytes: pack.bytes.max(ALIGNMENT), ..pack });
        self.layout.packs.len() - 1
    }

    fn batch_too_large(&self, for_what: std::fmt::Arguments<'_>) -> Error {
        Error::InvalidOption(format!(
            "a batch of {} is too many for {for_what}; use a smaller one",
            self.capacity.batch
        ))
    }
}
