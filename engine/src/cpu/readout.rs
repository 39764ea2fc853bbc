//! The dense layers that follow pooling.

use bytemuck::Zeroable;

use super::linear::LoadedLinear;
use super::matmul::{self, InputChunk};
use super::simd::Backend;
use super::start_threads;
use crate::Result;
use crate::platform::Threads;
use crate::program::{Readout, WeightReader};

pub struct LoadedReadout {
    layers: Vec<LoadedLinear>,
    ranks: bool,
    /// They are its own, since the executor has none where a GPU has every layer.
    threads: Threads,
}

impl LoadedReadout {
    /// It is `None` if there is nothing to compute.
    pub fn load(readout: &Readout, thread_count: Option<usize>, reader: &WeightReader<'_>) -> Result<Option<Self>> {
        if readout.layers.is_empty() {
            return Ok(None);
        }
        let threads = start_threads(thread_count)?;
        let layers =
            threads.run(|| readout.layers.iter().map(|linear| LoadedLinear::load(linear, reader)).collect())?;
        Ok(Some(Self { layers, ranks: readout.ranks, threads }))
    }

    /// Turns `pooled`, which is `[texts, width]`, into each text's embedding or its score.
    pub fn run(&self, mut pooled: Vec<f32>) -> Result<Vec<f32>> {
        let (backend, texts) = (Backend::fastest(), pooled.len() / self.layers[0].matrix.columns);
        self.threads.run(move || {
            for (index, LoadedLinear { matrix, bias }) in self.layers.iter().enumerate() {
                if self.ranks && index > 0 {
                    pooled.iter_mut().for_each(|value| *value = value.tanh());
                }
                let chunks = texts * matmul::quantized_bytes(matrix.columns) / size_of::<InputChunk>();
                let (mut quantized, mut output) = (vec![InputChunk::zeroed(); chunks], vec![0.0; texts * matrix.rows]);
                matmul::quantize(backend, &pooled, matrix.columns, &mut quantized);
                matmul::matmul(backend, matrix, bias.as_deref(), &pooled, &quantized, &mut output);
                pooled = output;
            }
            let has_two_labels = self.ranks && pooled.len() > texts;
            Ok(if has_two_labels { pooled.as_chunks().0.iter().map(|[yes, no]| yes - no).collect() } else { pooled })
        })
    }
}
