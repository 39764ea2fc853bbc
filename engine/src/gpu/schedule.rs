//! The dispatches that run a task, as plain data.

use onecopy_shaders::{Embed, Heads, Kernel, Operand, Prepare, Projection, SAMPLING_CHUNK};

use super::Profile;
use super::choose::{self, Styles};
use super::fuse::{Attend, Project, Slot};
use super::layout::{MAX_SPLITS, Piece, Task};
use crate::program::{OUTPUT_ROWS, Sequence};

/// Which kernels a step's tokens go through.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mode {
    /// Mat-vec.
    One,
    /// Mat-vec for up to `OUTPUT_ROWS` tokens.
    Few,
    /// Matmul.
    Many,
}

impl Mode {
    pub fn of(tokens: usize) -> Self {
        match tokens {
            ..=1 => Self::One,
            2..=OUTPUT_ROWS => Self::Few,
            _ => Self::Many,
        }
    }
}

/// A buffer in a kernel's first bind group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Pack { stage: usize, pack: usize },
    Scratch(Slot),
    Step,
    Tokens,
    Sampler,
    Picked,
}

/// One dispatch. With a `cache` piece it is repeated for each sequence that it applies to.
#[derive(Debug, Clone)]
pub struct Launch {
    pub kernel: Kernel,
    pub resources: Vec<Resource>,
    pub cache: Option<usize>,
}

/// The tokens that a dispatch works on: the whole step's, or one sequence's.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    pub tokens: usize,
    /// Of the first.
    pub position: usize,
}

impl Extent {
    pub fn of<Cache>(sequence: &Sequence<'_, Cache>) -> Self {
        Self { tokens: sequence.tokens, position: sequence.position }
    }

    /// The positions in each split of attention, and how many splits there are.
    pub fn splits(self) -> (usize, usize) {
        /// Up to here, one workgroup is done sooner than several and their merge.
        const UNSPLIT: usize = 256;
        let end = self.position + self.tokens;
        let size = if self.tokens > 1 || end <= UNSPLIT { end } else { end.div_ceil(MAX_SPLITS) }.next_multiple_of(128);
        (size, end.div_ceil(size))
    }
}

/// A grid, and what it costs.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub grid: [u32; 3],
    /// In a matmul's multiply-adds, or what takes about as long.
    pub cost: u64,
    /// Of weights or cache.
    pub bytes: u64,
}

impl Launch {
    /// `None` if the launch does not apply to `extent`.
    pub fn work(&self, extent: Extent) -> Option<Work> {
        /// A weight costs at least its trip from memory, and attention runs well below a matmul's rate.
        const READ: u64 = 8;
        const ATTENTION: u64 = 4;
        let (tokens, lone) = (extent.tokens as u32, extent.tokens == 1);
        let light = |grid| Work { grid, cost: 0, bytes: 0 };
        let weighted = |grid, projection: &Projection, per_weight: u64| {
            let each = projection.parts.iter().flat_map(|part| part.matrices.iter().map(|m| (u64::from(part.rows), m)));
            let bytes = each.clone().map(|(rows, m)| rows * u64::from(m.row_units * m.format.unit_bytes)).sum();
            let weights = each.map(|(rows, _)| rows).sum::<u64>() * u64::from(projection.columns);
            Work { grid, cost: weights * per_weight, bytes }
        };
        match &self.kernel {
            Kernel::Embed(embed) => Some(light([embed.columns.div_ceil(64 * 64), tokens, 1])),
            Kernel::Prepare(_) => Some(light([tokens, 1, 1])),
            Kernel::MatVec(matvec) => {
                Some(weighted([matvec.groups(), 1, 1], &matvec.projection, READ + u64::from(matvec.tokens.min(tokens))))
            }
            Kernel::Matmul(matmul) => {
                let tiles = tokens.div_ceil(matmul.tokens);
                Some(weighted([tiles, matmul.groups(), 1], &matmul.projection, READ + u64::from(tiles * matmul.tokens)))
            }
            Kernel::Append(heads) => (!lone).then(|| light([heads.append_groups(), tokens, 1])),
            Kernel::Attention(attention) => (attention.append == lone).then(|| {
                let Heads { group, kv_heads, head_size, context, .. } = attention.heads;
                let (tiles, end) =
                    ((tokens * group).div_ceil(attention.queries), (extent.position + extent.tokens) as u64);
                let numbers = 2 * end * u64::from(kv_heads * head_size);
                Work {
                    grid: [tiles, kv_heads, extent.splits().1 as u32],
                    cost: numbers * (2 * READ + ATTENTION * u64::from(tiles * attention.queries)),
                    bytes: attention.heads.plane_bytes().iter().sum::<u64>() / u64::from(context) * end,
                }
            }),
            Kernel::Merge(heads) => (extent.splits().1 > 1).then(|| light([heads.kv_heads * heads.group, 1, 1])),
            Kernel::Scan { vocabulary } => Some(light([vocabulary.div_ceil(SAMPLING_CHUNK), 1, 1])),
            Kernel::Pick { .. } | Kernel::Probe(_) => Some(light([1, 1, 1])),
        }
    }
}

/// The launches for one task of `stage`.
pub fn launches(task: &Task, stage: usize, mode: Mode, styles: Styles, profile: &Profile) -> Vec<Launch> {
    match task {
        Task::Embed { owner, pieces, .. } => pieces.iter().map(|piece| embed(piece, *owner)).collect(),
        Task::Project { job, pieces } => {
            let mut prepared = None;
            let each = pieces.iter().map(|piece| project(job, piece, stage, mode, styles, profile, &mut prepared));
            each.flatten().collect()
        }
        Task::Attend { job, turns, pieces } => {
            let turns = Resource::Pack { stage, pack: *turns };
            pieces
                .iter()
                .enumerate()
                .flat_map(|(index, heads)| attend(job, turns, index, *heads, mode, profile))
                .collect()
        }
    }
}

/// Picks a token from the first row of the logits.
pub fn sampling(vocabulary: u32) -> Vec<Launch> {
    let shared = [Resource::Sampler, Resource::Scratch(Slot::Logits), Resource::Scratch(Slot::Chunks)];
    let own = [Resource::Scratch(Slot::Candidates), Resource::Picked];
    vec![
        Launch { kernel: Kernel::Scan { vocabulary }, resources: shared.to_vec(), cache: None },
        Launch { kernel: Kernel::Pick { vocabulary }, resources: [&shared[..], &own].concat(), cache: None },
    ]
}

fn embed(piece: &Piece, stage: usize) -> Launch {
    let part = &piece.projection.parts[0];
    let Projection { columns, tile_rows, .. } = piece.projection;
    Launch {
        kernel: Kernel::Embed(Embed {
            table: part.matrices[0],
            columns,
            tile_rows,
            first_row: part.output_column,
            rows: part.rows,
        }),
        resources: vec![
            Resource::Pack { stage, pack: piece.pack },
            Resource::Tokens,
            Resource::Scratch(Slot::Residual),
        ],
        cache: None,
    }
}

/// `prepared` is the form in which an earlier piece has left the input, if any has.
fn project(
    job: &Project,
    piece: &Piece,
    stage: usize,
    mode: Mode,
    styles: Styles,
    profile: &Profile,
    prepared: &mut Option<Operand>,
) -> Vec<Launch> {
    let weights = Resource::Pack { stage, pack: piece.pack };
    let multiply = |kernel, input| {
        let resources = vec![weights, Resource::Step, Resource::Scratch(input), Resource::Scratch(job.output)];
        Launch { kernel, resources, cache: None }
    };
    if mode != Mode::Many {
        let tokens = if mode == Mode::One { 1 } else { OUTPUT_ROWS as u32 };
        let kernel = choose::matvec(piece, job.output == Slot::Logits, tokens, styles.matvec, profile);
        return vec![multiply(Kernel::MatVec(kernel), job.input)];
    }
    let kernel = choose::matmul(piece, styles.matmul, profile);
    let operand = kernel.operand();
    if operand == Operand::F32 && piece.norm.is_none() {
        return vec![multiply(Kernel::Matmul(kernel), job.input)];
    }
    let prepare = (prepared.replace(operand) != Some(operand)).then(|| Launch {
        kernel: Kernel::Prepare(Prepare { columns: piece.projection.columns, norm: piece.norm, operand }),
        resources: vec![weights, Resource::Scratch(job.input), Resource::Scratch(Slot::Operand)],
        cache: None,
    });
    prepare.into_iter().chain([multiply(Kernel::Matmul(kernel), Slot::Operand)]).collect()
}

fn attend(job: &Attend, turns: Resource, piece: usize, heads: Heads, mode: Mode, profile: &Profile) -> Vec<Launch> {
    let [input, output, partials] = [job.input, job.output, Slot::Partials].map(Resource::Scratch);
    let launch = |kernel, resources: &[Resource]| Launch { kernel, resources: resources.to_vec(), cache: Some(piece) };
    let attention = |lone| {
        let kernel = choose::attention(heads, job.attention.scale, lone, profile);
        launch(Kernel::Attention(kernel), &[turns, input, output, partials])
    };
    let mut launches = vec![attention(true), launch(Kernel::Merge(heads), &[partials, output])];
    if mode != Mode::One {
        launches.extend([launch(Kernel::Append(heads), &[turns, input]), attention(false)]);
    }
    launches
}
