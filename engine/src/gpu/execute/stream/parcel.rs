//! What one thread writes into a staging buffer at a time, and where it takes that from.

use std::collections::VecDeque;
use std::ops::Range;

use onecopy_loader::gguf::Gguf;
use rayon::prelude::*;
use wgpu::WriteOnly;

use super::pages::PageShape;
use super::retile::retile;
use super::visits::Visit;
use crate::gpu::execute::interleave::turns;
use crate::gpu::execute::pool::StagePool;
use crate::gpu::lower::layout::StageLayout;
use crate::gpu::lower::pack::{Item, Pack};
use crate::wgpu_versions::Share;
use crate::{Result, cpu};

pub struct Parcel {
    content: Content,
    /// Where its bytes are on the GPU, in order.
    pub regions: Vec<(wgpu::Buffer, Range<u64>)>,
}

enum Content {
    Weights(Item),
    /// The page that has this number in the CPU's pool.
    Page(u32),
}

impl Parcel {
    pub fn page(pool: &StagePool, visit: Visit) -> Self {
        let regions = pool.regions(visit.away).map(|(buffer, bytes)| (buffer.clone(), bytes));
        Self { content: Content::Page(visit.home), regions: regions.collect() }
    }

    /// The parcels that put `pack` in the `window`. If its matrices are stacks of experts, `chosen` says which are
    /// needed. No kernel reads the others.
    pub fn of_pack(pack: &Pack, window: &wgpu::Buffer, chosen: Option<&[bool]>) -> VecDeque<Self> {
        let mut parcels = VecDeque::new();
        for &(mut at, ref item) in &pack.items {
            let parts = match (item, chosen) {
                (&Item::Tiles { ref matrix, ref rows, tile }, Some(chosen)) => {
                    let each = matrix.rows / chosen.len();
                    let expert = |row| Item::Tiles { matrix: matrix.clone(), rows: row..row + each, tile };
                    rows.clone().step_by(each).map(|row| (expert(row), chosen[row / each])).collect()
                }
                _ => vec![(item.clone(), true)],
            };
            for (part, is_needed) in parts {
                for item in part.split_for_reading() {
                    let bytes = at..at + item.bytes();
                    at = bytes.end;
                    if is_needed {
                        parcels.push_back(Self {
                            content: Content::Weights(item),
                            regions: vec![(window.clone(), bytes)],
                        });
                    }
                }
            }
        }
        parcels
    }

    pub fn bytes(&self) -> u64 {
        self.regions.iter().map(|(_, bytes)| bytes.end - bytes.start).sum()
    }
}

/// Where streamed stages are held. Kernels are checked before the CPU has loaded anything, and move no pages.
pub enum Home<'a> {
    Cpu(&'a mut cpu::Executor),
    File(&'a Gguf),
}

impl Home<'_> {
    /// Writes `parcels` of a stage one after another, on all cores.
    pub fn write(
        &self,
        stage: usize,
        layout: &StageLayout,
        parcels: &[Parcel],
        mut into: WriteOnly<'_, [u8]>,
    ) -> Result<()> {
        let share = |parcel: &Parcel| Share::new(into.split_off(..parcel.bytes() as usize).expect("the parcels fit"));
        let shares = Vec::from_iter(parcels.iter().map(share)).into_par_iter().zip(parcels).with_max_len(1);
        let all =
            || shares.try_for_each(|(share, parcel)| self.write_one(stage, layout, &parcel.content, share.memory()));
        match self {
            Self::Cpu(cpu) => cpu.on_threads(all),
            Self::File(_) => all(),
        }
    }

    fn write_one(
        &self,
        stage: usize,
        layout: &StageLayout,
        content: &Content,
        mut into: WriteOnly<'_, [u8]>,
    ) -> Result<()> {
        match (self, content) {
            (Self::Cpu(cpu), Content::Weights(Item::Tiles { matrix, rows, tile })) => {
                retile(cpu.stage(stage).tiles(matrix), rows.clone(), *tile, into);
            }
            (Self::Cpu(cpu), Content::Weights(Item::Values(vector, range))) => {
                into.copy_from_slice(bytemuck::cast_slice(&cpu.stage(stage).values(vector)[range.clone()]));
            }
            (Self::Cpu(cpu), Content::Weights(Item::Turns(_))) => {
                into.copy_from_slice(bytemuck::cast_slice(&turns(cpu.stage(stage).frequencies())));
            }
            (_, Content::Weights(Item::Codebook(words))) => into.copy_from_slice(bytemuck::cast_slice(words)),
            (Self::Cpu(cpu), &Content::Page(page)) => {
                into.copy_from_slice(&PageShape::of(layout).for_gpu(cpu.pools.page(stage, page)));
            }
            (Self::File(file), Content::Weights(item)) => item.write(*file, &mut Vec::new(), into)?,
            (Self::File(_), Content::Page(_)) => unreachable!("a check moves no pages"),
        }
        Ok(())
    }

    /// Replaces a stage's `page` with what the GPU has made of it.
    pub fn store(&mut self, stage: usize, layout: &StageLayout, page: u32, bytes: &[u8]) -> Result<()> {
        let Self::Cpu(cpu) = self else { unreachable!("a check moves no pages") };
        cpu.write_page(stage, page, |page| PageShape::of(layout).for_cpu(bytes, page))
    }
}
