//! Whatever a header says, every dispatch that is laid out for it stays inside its buffers and the device's limits.

use std::collections::BTreeSet;

use onecopy_shaders::{LOGPROBS, Matrices};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::reach::{self, Told};
use super::{MAX_GRID, StageLayout};
use crate::gpu::lower::launch::{Launch, Mode, Resource, launches, sampling};
use crate::gpu::lower::profile::Profile;
use crate::gpu::lower::styles::Styles;
use crate::gpu::lower::work::WorkLists;
use crate::program::{
    Arithmetic, Batch, CacheType, Capacity, Keeping, MATVEC_TILE, MAX_ENCODED, MAX_GUESS, MAX_LOGIT_ROWS,
    MAX_SEQUENCES, PageTable, Pages, Program, Recurrence, Role, Sequence, scratch_pages,
};
use crate::synthetic::{KINDS, POOLED_KINDS, Shape};
use crate::{Error, Format, Result};

pub fn any<T: Copy>(random: &mut ChaCha8Rng, choices: &[T]) -> T {
    choices[random.next_u32() as usize % choices.len()]
}

pub fn any_profile(random: &mut ChaCha8Rng) -> Profile {
    let (max_binding, max_buffer) = any(random, &[(1 << 30, 1 << 30), (128 << 20, 256 << 20)]);
    let (shared_bytes, tile_rows) = (any(random, &[16 << 10, 32 << 10, 64 << 10]), any(random, &[8, 16, 32]));
    let (height, side, subgroup) =
        any(random, &[(8, 8, 8), (8, 8, 32), (8, 16, 16), (16, 16, 16), (16, 16, 32), (16, 16, 64)]);
    let matrices = Matrices { height, side, subgroup, stages_words: false };
    let cooperative = (shared_bytes > 16 << 10 && any(random, &[false, true, true])).then_some(matrices);
    Profile {
        max_binding,
        max_buffer,
        cooperative,
        half_sums: cooperative.is_some(),
        shared_bytes,
        tile_rows,
        compute_units: any(random, &[1, 12, 132]),
        has_few_registers: subgroup < 32,
        ..Profile::example()
    }
}

/// Checks `program` on a device and with a capacity that `seed` chooses. Returns false if it is refused there.
pub fn assert_in_range(program: &Program, seed: u64) -> bool {
    let random = &mut ChaCha8Rng::seed_from_u64(seed);
    let (profile, with_output) = (any_profile(random), any(random, &[false, true]));
    let mut capacity = Capacity::whole(
        any(random, &[1, 33, 300, 8192, 1 << 22]),
        any(random, &[1, 9, 65, 130, 512, 4096]),
        any(random, &[CacheType::F16, CacheType::Q8_0]),
    );
    if program.encoder.is_some() {
        let longest = capacity.context.min(MAX_ENCODED);
        capacity = Capacity::whole(longest, longest, capacity.cache_type);
    }
    let layouts =
        (0..program.all_stages().count()).map(|at| StageLayout::new(program, at, with_output, capacity, &profile));
    let layouts = match layouts.collect::<Result<Vec<_>>>() {
        Ok(layouts) => layouts,
        Err(Error::Unsupported(_) | Error::InvalidOption(_)) => return false,
        Err(other) => panic!("{other}"),
    };
    let most = capacity.batch.min(capacity.context);
    let styles = any(random, &Styles::supported(&profile).concat());
    // The pools are those of one sequence, or of several if the device can bind them.
    let is_bound = |shares: &usize| {
        let mut pools = layouts.iter().flat_map(|layout| &layout.pool);
        pools.all(|pool| pool.cut(shares * pool.keeping.share(capacity), &profile).is_some())
    };
    let shares = Some(any(random, &[1, 3, 40])).filter(is_bound).unwrap_or(1);
    let sequences = MAX_SEQUENCES.min(capacity.batch);
    for (count, tokens) in
        [(1, 1), (1, most.min(MATVEC_TILE)), (1, most), (sequences, 1), (sequences, capacity.batch / sequences)]
    {
        let sequence = |_| any_sequence(random, program, capacity, tokens.min(most), shares);
        let mut batch = Batch {
            sequences: (0..count).map(sequence).collect(),
            arithmetic: Arithmetic::for_tokens(tokens),
            uncut: None,
        };
        if program.encoder.is_some() {
            batch.sequences.iter_mut().for_each(|text| text.position = 0);
            batch.deal_scratch_pages();
        }
        let lists = &mut WorkLists::new(&batch);
        for (stage, layout) in layouts.iter().enumerate() {
            let is_output = program.stage(stage).role == Role::Output;
            let rows = batch.rows().min(if is_output {
                MAX_LOGIT_ROWS
            } else {
                program.stage(stage).capacity(capacity).batch
            });
            let mode = if is_output { Mode::of(rows) } else { Mode::new(batch.arithmetic, rows) };
            let body = layout.ops.iter().flat_map(|lowered| launches(lowered, stage, mode, styles, &profile));
            let sampler = if is_output && program.readout.is_none() {
                sampling(program.vocabulary as u32, true)
            } else {
                Vec::new()
            };
            let bounds = Bounds { layouts: &layouts, stage, rows, capacity, shares, profile: &profile };
            body.chain(sampler).for_each(|launch| bounds.assert_holds(&launch, lists));
        }
    }
    true
}

/// A sequence at the end of the context or anywhere else, in the last pages of pools of this many `shares`.
fn any_sequence(
    random: &mut ChaCha8Rng,
    program: &Program,
    capacity: Capacity,
    tokens: usize,
    shares: usize,
) -> Sequence {
    let (deepest, anywhere) = (capacity.context - tokens, random.next_u32() as usize);
    let (position, mut pages) = (any(random, &[deepest, anywhere % (deepest + 1)]), Pages::default());
    let ops = program.all_stages().flat_map(|stage| &stage.ops);
    for keeping in BTreeSet::from_iter(ops.filter_map(|op| op.keeping(capacity))) {
        let last = (shares * keeping.share(capacity) - 1) as u32;
        if keeping == Keeping::Recurrent {
            let (source, is_guess) = (Some(last - 1), tokens <= MAX_GUESS);
            pages.recurrence = Some(Recurrence { source, unfolded: MAX_GUESS, destination: last, is_guess });
        } else {
            let keys = keeping.needed(position).start..keeping.written(position..position + tokens).end;
            let own = (0..=last).rev().take(keys.len()).collect();
            pages.tables.push(PageTable { keeping, first: keys.start, pages: own });
        }
    }
    Sequence { pages, ..Sequence::in_first_pages(position..position + tokens, []) }
}

/// The buffers that one stage's launches have.
struct Bounds<'a> {
    layouts: &'a [StageLayout],
    stage: usize,
    /// The tokens that the stage gives results for.
    rows: usize,
    capacity: Capacity,
    /// The sequences that each pool has room for.
    shares: usize,
    profile: &'a Profile,
}

impl<'a> Bounds<'a> {
    fn assert_holds(&self, launch: &Launch, lists: &mut WorkLists<'_>) {
        let pool_of = |layout: &'a StageLayout| match &layout.pool {
            Some(pool) => (pool, self.shares * pool.keeping.share(self.capacity)),
            None => (layout.scratch_pool.as_ref().unwrap(), scratch_pages(self.capacity)),
        };
        let (pool, pages) = launch.pool.map(|stage| pool_of(&self.layouts[stage])).unzip();
        let pages = pages.unwrap_or(0);
        // A pool's pieces are alike but for the last, which has the last heads and may have fewer.
        let pieces = pool.map(|pool| pool.cut(pages, self.profile).unwrap()).unwrap_or_default();
        for heads in [pieces.first(), pieces.last()].map(|piece| piece.unwrap_or(&(0..0))) {
            let Some(workload) = launch.workload(self.rows, heads.len() as u32, lists) else { return };
            let is_in_grid = |&side: &u32| (1..=MAX_GRID).contains(&(side as usize));
            assert!(workload.grid.iter().all(is_in_grid), "{workload:?} of {launch:?}");
            let tokens = self.rows as u64;
            let outputs = tokens * launch.grouping.map_or(1, |grouping| u64::from(grouping.used));
            let work = launch.work().map_or(&[][..], |kind| &lists.get(kind).words);
            let reach = reach::of(&launch.kernel, workload.grid, Told { tokens, outputs, work, heads });
            assert!(reach.shared_bytes <= self.profile.shared_bytes, "{launch:?}");

            let buffers = launch.resources.iter().map(|resource| match *resource {
                Resource::Pack { stage, pack } => self.layouts[stage].packs[pack].bytes,
                Resource::Scratch(slot) => self.layouts[self.stage].scratch[slot.index()],
                Resource::Work(kind) => kind.most_bytes(self.capacity),
                Resource::Tokens => 4 * self.capacity.batch as u64,
                Resource::Sampled => 4 * MAX_SEQUENCES as u64,
                Resource::Logprobs => 8 * u64::from(LOGPROBS) * MAX_SEQUENCES as u64,
                Resource::Step | Resource::Draws | Resource::Recent => 0,
            });
            let planes = pool.iter().flat_map(|pool| &pool.planes).map(|bytes| bytes * (pages * heads.len()) as u64);
            assert!(planes.clone().sum::<u64>() <= self.profile.max_buffer, "{launch:?}");
            let (sizes, ends): (Vec<_>, _) = (buffers.chain(planes).collect(), [reach.buffers, reach.pool].concat());
            // No binding passes 1 GiB, so an index that is inside one has not passed 32 bits either.
            let fits = |(end, size): (&u64, &u64)| end <= size && *size <= self.profile.max_binding;
            assert!(
                ends.len() == sizes.len() && ends.iter().zip(&sizes).all(fits),
                "{ends:?} in {sizes:?}: {launch:?}"
            );
        }
    }
}

/// A random shape, with a few of its sizes at or near a limit.
pub fn any_shape(random: &mut ChaCha8Rng) -> Shape {
    const WIDTHS: &[u32] = &[32, 96, 256, 4096, 65_536, 1 << 19, 1 << 22];
    let mut shape = Shape::small(any(random, &[KINDS, POOLED_KINDS].concat()));
    for _ in 0..any(random, &[1, 2, 4]) {
        match random.next_u32() % 10 {
            0 => shape.width = any(random, WIDTHS),
            1 => shape.hidden = any(random, WIDTHS),
            2 => shape.vocabulary = any(random, &[1, 257, 1_040_001, 1 << 22]),
            3 => {
                let heads = [(1, 1), (17, 1), (64, 64), (510, 2), (4096, 4096), (65_535, 1), (65_536, 65_536)];
                (shape.heads, shape.kv_heads) = any(random, &heads);
            }
            4 => (shape.head_size, shape.rope_dimensions) = any(random, &[(32, 8), (160, 160), (256, 8), (512, 512)]),
            5 => shape.window = any(random, &[1, 31, 4096, 1 << 22]),
            6 if shape.experts > 0 => {
                (shape.experts, shape.used_experts) = any(random, &[(1, 1), (2, 1), (32, 32), (1024, 1), (1024, 32)]);
                shape.expert_hidden = any(random, WIDTHS);
            }
            7 => {
                (shape.delta_key_heads, shape.delta_value_heads) = any(random, &[(1, 1), (3, 9), (1, 4096), (64, 64)]);
                shape.delta_size = any(random, &[32, 96, 128]);
            }
            8 if shape.layer_input > 0 => shape.layer_input = any(random, WIDTHS),
            8 if shape.latent > 0 => {
                (shape.latent, shape.rope_dimensions) = any(random, &[(32, 32), (512, 64), (288, 288), (512, 96)]);
                (shape.query_rank, shape.value_size) = (any(random, &[0, 32, 1536]), any(random, &[32, 256, 4096]));
            }
            _ => (shape.format, shape.richer_format) = (any(random, Format::ALL), any(random, Format::ALL)),
        }
    }
    if shape.format.block_weights().max(shape.richer_format.block_weights()) > 32 {
        let Shape { width, hidden, expert_hidden, layer_input, head_size, latent, query_rank, value_size, .. } =
            &mut shape;
        for side in [width, hidden, expert_hidden, layer_input, head_size, latent, query_rank, value_size] {
            *side = side.next_multiple_of(256);
        }
    }
    shape
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;

    #[test]
    fn no_shape_takes_a_kernel_out_of_range() {
        let (random, mut outcomes) = (&mut ChaCha8Rng::seed_from_u64(1), [0; 2]);
        for seed in 0..4000 {
            let built = any_shape(random).build().and_then(|file| families::build(file.header()));
            if let Ok(program) = built {
                outcomes[usize::from(assert_in_range(&program, seed))] += 1;
            }
        }
        assert!(outcomes[0] > 300 && outcomes[1] > 1500, "{outcomes:?}");
    }

    #[test]
    fn shapes_that_outgrow_a_grid_before_a_binding_are_refused() {
        let narrow = |kind| Shape { width: 32, head_size: 32, rope_dimensions: 32, ..Shape::small(kind) };
        let choices = Shape { experts: 32, used_experts: 32, expert_hidden: 32, ..narrow("qwen3moe") };
        let [most_heads, too_many] = [65_535, 65_536].map(|heads| Shape { heads, ..narrow("llama") });
        for (shape, can_fit) in [(choices, true), (most_heads, true), (too_many, false)] {
            let program = families::build(shape.build().unwrap().header()).unwrap();
            let fitting = (0..200).filter(|&seed| assert_in_range(&program, seed)).count();
            assert!(fitting < 200 && (fitting > 0) == can_fit, "{fitting} of {shape:?}");
        }
    }
}
