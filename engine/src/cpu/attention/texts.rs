//! An encoder's attention. Its texts are short and many, so they go to different threads.

use rayon::prelude::*;

use super::rope::Rotation;
use super::softmax::Softmax;
use super::{LoadedAttention, Tokens};
use crate::cpu::simd::Backend;
use crate::program::{Attention, Batch, PageTable, Sequence};

impl LoadedAttention {
    /// Attends within each of the batch's sequences, which is a whole text. Their pages are the start of `workspace`.
    pub fn run_texts(
        &self,
        backend: Backend,
        batch: &Batch,
        [query, key, value]: [&[f32]; 3],
        workspace: &mut [f32],
        mut output: &mut [f32],
    ) {
        let Attention { heads, kv_heads, head_size, ref rope, .. } = self.attention;
        let pages = |sequence: &Sequence| sequence.pages.table(self.keeping).pages.len();
        let page_len = kv_heads * self.layout.bytes() / size_of::<f32>();
        let (mut pool, mut workspace) =
            workspace.split_at_mut(batch.sequences.iter().map(pages).sum::<usize>() * page_len);
        let shares = batch.with_rows().map(|(sequence, rows)| {
            let rotations = rows.len() * rope.dimensions / 2 * size_of::<Rotation>() / size_of::<f32>();
            let results = pages(sequence) * heads * (head_size + size_of::<Softmax>() / size_of::<f32>());
            let [pool, workspace, output] = [
                pool.split_off_mut(..pages(sequence) * page_len),
                workspace.split_off_mut(..rotations + results),
                output.split_off_mut(..rows.len() * heads * head_size),
            ]
            .map(|share| share.expect("there is room for every text"));
            (sequence, rows, pool, workspace, output)
        });
        Vec::from_iter(shares).into_par_iter().for_each(|(sequence, rows, pool, workspace, output)| {
            let of = |heads: usize| rows.start * heads * head_size..rows.end * heads * head_size;
            let table = &PageTable { keeping: self.keeping, first: 0, pages: (0..pages(sequence) as u32).collect() };
            let appended = Some([&key[of(kv_heads)], &value[of(kv_heads)]]);
            let tokens = Tokens {
                position: sequence.position,
                lead: 0,
                is_long: false,
                sight: &sequence.sight,
                table,
                query: &query[of(heads)],
                rotating: None,
                gate: None,
                appended,
            };
            self.run(backend, tokens, bytemuck::cast_slice_mut(pool), workspace, output);
        });
    }
}
