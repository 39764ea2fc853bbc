//! Turns a page of the CPU's into a page of the GPU's, and back. They have the same numbers in another order.
//!
//! `cpu/attention/` and `cpu/delta/mod.rs` describe the CPU's order, and `common/kv_cache.wgsl` and
//! `delta_net.wgsl` the GPU's. A GPU's page is `[plane][head]` here, as in `StagePool::regions`.

use rayon::prelude::*;

use crate::gpu::lower::layout::{LoweredOp, StageLayout};
use crate::gpu::lower::pack::CHUNK;
use crate::program::{DeltaNet, MAX_GUESS, PAGE, TAPS};

/// The lanes in one of the CPU's bands. The GPU interleaves as many keys, and a Q8_0 block has as many numbers.
const BAND: usize = 32;

#[derive(Clone, Copy)]
pub enum PageShape<'a> {
    Cache { heads: usize, head_size: usize, q8_0: bool },
    Latent { key_size: usize, q8_0: bool },
    State(&'a DeltaNet),
}

/// Copies between one head's part of the CPU's page and the GPU's whole page, in the direction that `UP` says.
struct Mover<'a, const UP: bool> {
    from: &'a [u8],
    to: &'a mut [u8],
}

impl<'a> PageShape<'a> {
    pub fn of(layout: &'a StageLayout) -> Self {
        let found = layout.ops.iter().find_map(|lowered| match lowered {
            LoweredOp::Attend { op, heads, .. } if op.attention.is_latent => {
                Some(Self::Latent { key_size: op.attention.key_size(), q8_0: heads.q8_0 })
            }
            LoweredOp::Attend { heads, .. } => Some(Self::Cache {
                heads: heads.kv_heads as usize,
                head_size: heads.head_size as usize,
                q8_0: heads.q8_0,
            }),
            LoweredOp::Recur { op, .. } => Some(Self::State(&op.net)),
            _ => None,
        });
        found.expect("a stage with pages keeps state")
    }

    pub fn for_gpu(self, page: &[u8]) -> Vec<u8> {
        let mut to = vec![0; page.len()];
        for (head, from) in page.chunks_exact(page.len() / self.heads()).enumerate() {
            self.move_head(head, Mover::<true> { from, to: &mut to });
        }
        to
    }

    pub fn for_cpu(self, from: &[u8], page: &mut [u8]) {
        let heads = page.par_chunks_exact_mut(page.len() / self.heads()).enumerate();
        heads.for_each(|(head, to)| self.move_head(head, Mover::<false> { from, to }));
    }

    fn heads(self) -> usize {
        match self {
            Self::Cache { heads, .. } => heads,
            Self::Latent { .. } | Self::State(_) => 1,
        }
    }

    fn move_head<const UP: bool>(self, head: usize, mut mover: Mover<'_, UP>) {
        match self {
            Self::Cache { heads, head_size, q8_0: false } => mover.sheet::<2, 8>(head, heads, head_size),
            Self::Cache { heads, head_size, q8_0: true } => mover.sheet::<1, 16>(head, heads, head_size),
            Self::Latent { key_size, q8_0 } => mover.latent(key_size / BAND, q8_0),
            Self::State(net) => mover.state(net),
        }
    }
}

impl<const UP: bool> Mover<'_, UP> {
    /// One head's keys and values. A number has `SIZE` bytes, and `EACH` of them fill a chunk. Bytes come with scales.
    fn sheet<const SIZE: usize, const EACH: usize>(&mut self, head: usize, heads: usize, head_size: usize) {
        let (plane, blocks, scale) = (PAGE * head_size * SIZE, head_size / BAND, if SIZE == 1 { 2 } else { 0 });
        let (keys, values, scales) = (head * plane, (heads + head) * plane, 2 * heads * plane + head * plane / 8);
        let (key_lines, value_lines) = (BAND * head_size * SIZE, PAGE * BAND * SIZE);
        let (key_band, value_band) = (key_lines + head_size * scale, value_lines + PAGE * scale);
        for band in 0..PAGE / BAND {
            for at in (0..key_lines).step_by(BAND * CHUNK) {
                self.transpose::<SIZE, EACH>(band * key_band + at, keys + band * key_lines + at);
            }
        }
        for block in 0..blocks {
            let band = PAGE / BAND * key_band + block * value_band;
            for position in 0..PAGE {
                self.copy(
                    band + position * BAND * SIZE,
                    values + (position * blocks + block) * BAND * SIZE,
                    BAND * SIZE,
                );
                if scale > 0 {
                    let pair = scales + (block * PAGE + position) * 4;
                    self.copy(position / BAND * key_band + key_lines + (block * BAND + position % BAND) * 2, pair, 2);
                    self.copy(band + value_lines + position * 2, pair + 2, 2);
                }
            }
        }
    }

    /// Latent keys of so many `blocks`. The CPU has each block's chunks together, and then any scale.
    fn latent(&mut self, blocks: usize, q8_0: bool) {
        let (chunks, scale) = if q8_0 { (BAND / CHUNK, 4) } else { (2 * BAND / CHUNK, 0) };
        for (position, block) in (0..PAGE).flat_map(|position| (0..blocks).map(move |block| (position, block))) {
            let (cpu, first) =
                ((position * blocks + block) * (chunks * CHUNK + scale), (position / BAND * blocks + block) * chunks);
            for chunk in 0..chunks {
                self.copy(cpu + chunk * CHUNK, ((first + chunk) * BAND + position % BAND) * CHUNK, CHUNK);
            }
            self.copy(cpu + chunks * CHUNK, PAGE * blocks * chunks * CHUNK + (block * PAGE + position) * scale, scale);
        }
    }

    /// A recurrent state, and the inputs that a guess has kept.
    fn state(&mut self, net: &DeltaNet) {
        let (channels, heads, size) = (net.channels(), net.value_heads, net.size);
        let (states, earlier) = (heads * size * size, (TAPS - 1) * channels);
        let mut numbers = |cpu: usize, gpu: usize, count: usize| self.copy(4 * cpu, 4 * gpu, 4 * count);
        for (head, column) in (0..heads).flat_map(|head| (0..size).step_by(BAND).map(move |column| (head, column))) {
            for key in 0..size {
                numbers(
                    (head * size + column) * size + key * BAND,
                    earlier + (head * size + key) * size + column,
                    BAND,
                );
            }
        }
        numbers(states, 0, earlier);
        for row in 0..MAX_GUESS {
            let (kept, rates) =
                (net.state_len() + row * (channels + 4 * heads), net.state_len() + MAX_GUESS * channels);
            numbers(net.state_len() + row * channels, kept, channels);
            (0..heads).for_each(|head| numbers(rates + (row * heads + head) * 2, kept + channels + 4 * head, 2));
        }
    }

    #[inline(always)]
    fn ends(&mut self, cpu: usize, gpu: usize, bytes: usize) -> (&[u8], &mut [u8]) {
        let (from, to) = if UP { (cpu, gpu) } else { (gpu, cpu) };
        (&self.from[from..][..bytes], &mut self.to[to..][..bytes])
    }

    #[inline(always)]
    fn copy(&mut self, cpu: usize, gpu: usize, bytes: usize) {
        let (from, to) = self.ends(cpu, gpu, bytes);
        to.copy_from_slice(from);
    }

    /// One chunk of 32 keys, which is `[dimension][position]` for the CPU and `[position][dimension]` for the GPU.
    #[inline(always)]
    fn transpose<const SIZE: usize, const EACH: usize>(&mut self, cpu: usize, gpu: usize) {
        let (from, to) = self.ends(cpu, gpu, BAND * CHUNK);
        let (from, to) = (from.as_chunks::<SIZE>().0, to.as_chunks_mut::<SIZE>().0);
        for position in 0..BAND {
            for dimension in 0..EACH {
                let (cpu, gpu) = (dimension * BAND + position, position * EACH + dimension);
                if UP { to[gpu] = from[cpu] } else { to[cpu] = from[gpu] }
            }
        }
    }
}
