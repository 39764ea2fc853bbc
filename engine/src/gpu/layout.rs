//! Cuts a stage's jobs into pieces that fit a device's bindings, and sizes everything that they need.
//!
//! This is pure, and both the planner's figures and the allocations come from it.

use std::ops::Range;

use onecopy_shaders::{Heads, Norm, Operand, PackedMatrix, Part, Projection, SAMPLING_CHUNK};

use super::Profile;
use super::fuse::{Attend, Job, Linear, Project, Slot, fuse};
use super::pack::{ALIGNMENT, Item, Pack, decoder, tile_bytes};
use crate::program::{CacheType, Capacity, Matrix, OUTPUT_ROWS, Program, RopeLayout, StageBytes};
use crate::{Error, Result};

/// Every matmul's tile of tokens divides this, so scratch has room for a whole last tile.
pub const TOKEN_TILE: usize = 64;
/// The most workgroups that share one head's attention for one token.
pub const MAX_SPLITS: usize = 64;
/// Keeps a grid within 65,535 workgroups, of which the smallest takes 16 rows.
const MAX_PIECE_ROWS: usize = 16 * 65_000;

/// One dispatch's share of a projection.
#[derive(Debug, Clone)]
pub struct Piece {
    /// Among the stage's.
    pub pack: usize,
    pub projection: Projection,
    pub norm: Option<Norm>,
}

/// A job with its pieces.
#[derive(Debug, Clone)]
pub enum Task {
    /// The table is laid out as a projection, and its packs are stage `owner`'s: the output stage's, if they are tied.
    Embed {
        table: Matrix,
        owner: usize,
        pieces: Vec<Piece>,
    },
    Project {
        job: Project,
        pieces: Vec<Piece>,
    },
    /// Each piece of the cache has some of the heads. `turns` is the pack with the RoPE table.
    Attend {
        job: Attend,
        turns: usize,
        pieces: Vec<Heads>,
    },
}

#[derive(Debug, Clone)]
pub struct StageLayout {
    pub tasks: Vec<Task>,
    pub packs: Vec<Pack>,
    /// By [`Slot`].
    pub scratch: [u64; Slot::ALL.len()],
}

impl StageLayout {
    /// `with_output` says that the output stage is on the same device.
    pub fn new(
        program: &Program,
        stage: usize,
        with_output: bool,
        capacity: Capacity,
        profile: &Profile,
    ) -> Result<Self> {
        let mut layout = Self { tasks: Vec::new(), packs: Vec::new(), scratch: Default::default() };
        let rows = capacity.batch.next_multiple_of(TOKEN_TILE);
        layout.reserve(Slot::Residual, rows * program.width * 4);
        for job in fuse(&program.stages[stage])? {
            let task = match job {
                Job::Embed(table) if with_output && program.ties_embedding() => {
                    let owner = program.stages.len() - 1;
                    match Self::new(program, owner, true, capacity, profile)?.tasks.pop() {
                        Some(Task::Project { pieces, .. }) => Task::Embed { table, owner, pieces },
                        _ => unreachable!("the output stage ends with a projection"),
                    }
                }
                Job::Embed(table) => {
                    let parts = vec![vec![Linear { matrix: table.clone(), bias: None }]];
                    let (input, output, epilogue) = (Slot::Residual, Slot::Logits, onecopy_shaders::Epilogue::Store);
                    let pieces = layout.cut(&Project { input, norm: None, parts, epilogue, output }, profile)?;
                    Task::Embed { table, owner: stage, pieces }
                }
                Job::Project(job) => {
                    layout.reserve_for_projection(&job, rows);
                    Task::Project { pieces: layout.cut(&job, profile)?, job }
                }
                Job::Attend(job) => {
                    let pieces = cut_cache(&job, capacity, profile)?;
                    layout.reserve(job.output, rows * job.attention.heads * job.attention.head_size * 4);
                    layout.reserve(Slot::Partials, MAX_SPLITS * pieces[0].partial_bytes() as usize);
                    let mut turns = Pack::default();
                    turns.push(Item::Turns(job.attention.rope.clone()));
                    layout.packs.push(turns);
                    Task::Attend { job, turns: layout.packs.len() - 1, pieces }
                }
            };
            layout.tasks.push(task);
        }
        if let Some(bytes) = layout.scratch.iter().find(|&&bytes| bytes > profile.max_binding) {
            return Err(Error::InvalidOption(format!(
                "a batch of {} tokens needs a buffer of {} MiB, and this GPU binds at most {}; use a smaller batch",
                capacity.batch,
                bytes >> 20,
                profile.max_binding >> 20
            )));
        }
        Ok(layout)
    }

    pub fn bytes(&self) -> StageBytes {
        StageBytes {
            weights: self.packs.iter().map(|pack| pack.bytes).sum(),
            cache: self.cache_pieces().iter().flat_map(cache_planes).map(|plane| plane.end - plane.start).sum(),
            scratch: self.scratch.to_vec(),
        }
    }

    pub fn cache_pieces(&self) -> &[Heads] {
        let pieces = self.tasks.iter().find_map(|task| match task {
            Task::Attend { pieces, .. } => Some(pieces.as_slice()),
            _ => None,
        });
        pieces.unwrap_or_default()
    }

    fn reserve(&mut self, slot: Slot, bytes: usize) {
        self.scratch[slot as usize] = self.scratch[slot as usize].max((bytes as u64).next_multiple_of(ALIGNMENT));
    }

    fn reserve_for_projection(&mut self, job: &Project, rows: usize) {
        if job.output == Slot::Logits {
            self.reserve(Slot::Logits, OUTPUT_ROWS * job.output_width() * 4);
            self.reserve(Slot::Chunks, job.output_width().div_ceil(SAMPLING_CHUNK as usize) * 12);
            self.reserve(Slot::Candidates, job.output_width() * 8);
            return;
        }
        self.reserve(job.output, rows * job.output_width() * 4);
        // Room for any tier, so that tuning cannot change the plan. `f32` needs no copy unless it is normed.
        let operands =
            [Operand::Int8, Operand::F16 { side: 16 }].into_iter().chain(job.norm.as_ref().map(|_| Operand::F32));
        for operand in operands {
            self.reserve(Slot::Operand, rows * operand.row_bytes(job.columns() as u32) as usize);
        }
    }

    /// Deals the job's rows out to as few packs as will hold them.
    fn cut(&mut self, job: &Project, profile: &Profile) -> Result<Vec<Piece>> {
        let tile = profile.tile_rows;
        let gain_bytes = job.norm.as_ref().map_or(0, |(gain, _)| 4 * gain.len as u64);
        let padding = (1 + 2 * job.parts.iter().flatten().count() as u64) * ALIGNMENT;
        let room = profile.max_binding.saturating_sub(gain_bytes + padding);

        let mut pieces = Vec::new();
        let (mut strips, mut bytes_left, mut rows_left) = (Vec::new(), room, MAX_PIECE_ROWS);
        let mut column = 0;
        for part in &job.parts {
            let bias_bytes = |linear: &Linear| if linear.bias.is_some() { 4 * tile as u64 } else { 0 };
            let per_tile: u64 = part.iter().map(|linear| tile_bytes(&linear.matrix, tile) + bias_bytes(linear)).sum();
            if per_tile > room {
                let name = &part[0].matrix.tensor.name;
                return Err(Error::Unsupported(format!(
                    "tensor {name:?}: its rows are too long for this GPU's bindings"
                )));
            }
            let (mut row, rows) = (0, part[0].matrix.rows);
            while row < rows {
                let tiles = ((bytes_left / per_tile) as usize).min(rows_left / tile).min((rows - row).div_ceil(tile));
                if tiles == 0 {
                    pieces.push(self.pack(job, tile, &std::mem::take(&mut strips)));
                    (bytes_left, rows_left) = (room, MAX_PIECE_ROWS);
                    continue;
                }
                let end = rows.min(row + tiles * tile);
                strips.push(Strip { linears: part, rows: row..end, column: column + row });
                (row, bytes_left, rows_left) = (end, bytes_left - tiles as u64 * per_tile, rows_left - tiles * tile);
            }
            column += rows;
        }
        pieces.push(self.pack(job, tile, &strips));
        Ok(pieces)
    }

    fn pack(&mut self, job: &Project, tile: usize, strips: &[Strip<'_>]) -> Piece {
        let mut pack = Pack::default();
        let norm = job.norm.as_ref().map(|(gain, epsilon)| Norm {
            gain_at: pack.push(Item::Values(gain.clone(), 0..gain.len)),
            epsilon: (*epsilon).into(),
        });
        // Biases together, then matrices together, so that neighbours of one format read as one matrix.
        let linears =
            || strips.iter().flat_map(|strip| strip.linears.iter().map(|linear| (linear, strip.rows.clone())));
        let biases: Vec<_> = linears()
            .map(|(linear, rows)| linear.bias.clone().map(|bias| pack.push(Item::Values(bias, rows))))
            .collect();
        let mut matrices = linears().zip(biases).map(|((Linear { matrix, .. }, rows), bias_at)| PackedMatrix {
            format: decoder(matrix.format),
            at: pack.push(Item::Tiles { matrix: matrix.clone(), rows, tile }),
            row_units: matrix.row_units() as u32,
            bias_at,
        });
        let mut parts: Vec<Part> = Vec::new();
        for strip in strips {
            let matrices = matrices.by_ref().take(strip.linears.len()).collect();
            let part = Part { matrices, rows: strip.rows.len() as u32, output_column: strip.column as u32 };
            match parts.last_mut() {
                Some(last) if last.rows.is_multiple_of(tile as u32) && continues(last, &part) => last.rows += part.rows,
                _ => parts.push(part),
            }
        }
        self.packs.push(pack);
        let (columns, output_width) = (job.columns() as u32, job.output_width() as u32);
        let projection = Projection { columns, tile_rows: tile as u32, parts, epilogue: job.epilogue, output_width };
        Piece { pack: self.packs.len() - 1, projection, norm }
    }
}

/// Some rows of one part of a job, and the output column of the first.
struct Strip<'a> {
    linears: &'a [Linear],
    rows: Range<usize>,
    column: usize,
}

/// Whether `next` is where more rows of `part`, which is whole tiles, would be.
fn continues(part: &Part, next: &Part) -> bool {
    let further = |matrix: &PackedMatrix| PackedMatrix {
        at: matrix.at + part.rows * matrix.row_units * matrix.format.unit_bytes / 16,
        bias_at: matrix.bias_at.map(|at| at + part.rows / 4),
        ..*matrix
    };
    part.matrices.iter().map(further).eq(next.matrices.iter().copied())
}

/// Where a piece's planes are within its buffer.
pub fn cache_planes(heads: &Heads) -> Vec<Range<u64>> {
    let place = |end: &mut u64, bytes: u64| {
        let start = std::mem::replace(end, *end + bytes.next_multiple_of(ALIGNMENT));
        Some(start..*end)
    };
    heads.plane_bytes().into_iter().scan(0, place).collect()
}

fn cut_cache(job: &Attend, capacity: Capacity, profile: &Profile) -> Result<Vec<Heads>> {
    let attention = &job.attention;
    let one = Heads {
        head_size: attention.head_size as u32,
        group: (attention.heads / attention.kv_heads) as u32,
        all_kv_heads: attention.kv_heads as u32,
        first_kv_head: 0,
        kv_heads: 1,
        context: capacity.context.next_multiple_of(32) as u32,
        q8_0: capacity.cache_type == CacheType::Q8_0,
        rope_dimensions: attention.rope.dimensions as u32,
        half_split: attention.rope.layout == RopeLayout::HalfSplit,
    };
    // Attention has a workgroup for every four or more of a key-value head's queries.
    if capacity.batch * one.group as usize > 4 * 65_535 {
        let (batch, group) = (capacity.batch, one.group);
        return Err(Error::InvalidOption(format!(
            "a batch of {batch} is too many for groups of {group} heads; use a smaller one"
        )));
    }
    let planes = cache_planes(&one);
    let most = (profile.max_binding / planes[0].end).min(profile.max_buffer / planes[planes.len() - 1].end);
    if most == 0 {
        return Err(Error::InvalidOption(format!(
            "at a context of {}, one head's cache is more than this GPU can bind; use a shorter context",
            capacity.context
        )));
    }
    let step = most.min(one.all_kv_heads.into()) as u32;
    let piece = |first_kv_head| Heads { first_kv_head, kv_heads: step.min(one.all_kv_heads - first_kv_head), ..one };
    Ok((0..one.all_kv_heads).step_by(step as usize).map(piece).collect())
}
