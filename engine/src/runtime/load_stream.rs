//! From a stream to executors: plan, allocate, and write each weight to its GPU as it goes by.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use futures_io::AsyncRead;
use onecopy_loader::gguf::{Gguf, GgufStream};

use super::Executors;
use super::load::{LoadEvent, tell};
use super::planner::Planner;
use crate::gpu::{self, Context, Upload};
use crate::plan::{Plan, Target};
use crate::program::{Vector, WeightReader};
use crate::state::Account;
use crate::{Error, Result};

/// After this many bytes the stream waits for the GPU, or wgpu would hold a fast file's weights a second time.
const BYTES_IN_TRANSIT: u64 = 8 << 20;

impl Planner<'_> {
    /// As [`Self::load_executors`], for a `file` that has only what `stream` is passing. Every layer is on a GPU.
    pub async fn stream_executors(
        &mut self,
        contexts: &mut [Option<Arc<Context>>],
        (mut stream, file): (GgufStream<impl AsyncRead + Unpin>, &Arc<Gguf>),
        mut events: impl FnMut(LoadEvent<'_>) -> ControlFlow<()>,
    ) -> Result<(Plan, Account, Executors)> {
        let (plan, account, mut gpus) = self.plan_and_allocate(contexts, &mut events)?;
        self.keep_what_the_cpu_reads(&plan, &mut stream)?;
        let mut uploads = Vec::new();
        for (gpu, context) in gpus.iter_mut().zip(&*contexts) {
            if let (Some(gpu), Some(context)) = (gpu, context) {
                gpu.choose_kernels(self.options.matmul, None).map_err(gpu::Setback::into_error)?;
                uploads.extend(gpu.uploads().map(|upload| (upload.item().bytes_in_file(), upload, &**context)));
            }
        }
        // A browser tells only now if it has refused any memory.
        catch_up(contexts).await?;

        let (total, mut spare, mut in_transit) = (file.header().data_end(), Default::default(), 0);
        for (bytes, upload, context) in in_the_files_order(uploads) {
            stream.advance(bytes.clone()).await?;
            upload.write(context, &**file, &mut spare)?;
            tell(&mut events, LoadEvent::Progress { done: bytes.end, total })?;
            in_transit += upload.item().bytes();
            if in_transit >= BYTES_IN_TRANSIT {
                catch_up(contexts).await?;
                in_transit = 0;
            }
        }
        stream.finish().await?;
        catch_up(contexts).await?;
        tell(&mut events, LoadEvent::Progress { done: total, total })?;
        let executors =
            self.executors(&plan, gpus, contexts, &WeightReader { file, release: false, progress: &|_| true })?;
        Ok((plan, account, executors))
    }

    /// Keeps what the host computes with, and the tables whose rows the CPU would read from a file at each step.
    fn keep_what_the_cpu_reads(&self, plan: &Plan, stream: &mut GgufStream<impl AsyncRead + Unpin>) -> Result<()> {
        let program = &self.program;
        let tables =
            program.tables.iter().chain((plan.placement.targets[0] == Target::Cpu).then(|| program.embedding()));
        let (encoder, readout) = (program.encoder.iter(), || program.readout_layers());
        let matrices = (tables.map(|table| &table.matrix).chain(readout().map(|linear| &linear.matrix)))
            .chain(encoder.clone().flat_map(|encoder| &encoder.positions));
        let vectors =
            (program.final_norm().map(|norm| &norm.gain).into_iter().chain(readout().flat_map(|linear| &linear.bias)))
                .chain(encoder.flat_map(|encoder| &encoder.token_types));
        let matrices = matrices.map(|matrix| matrix.bytes_in_file(0..matrix.rows));
        let kept = Vec::from_iter(matrices.chain(vectors.map(Vector::bytes_in_file)));
        let bytes = kept.iter().map(|range| range.end - range.start).sum();
        let planned = plan.pools.last().map_or(0, |ram| ram.bytes.total());
        if planned + bytes <= self.machine.ram && kept.into_iter().all(|range| stream.keep(range)) {
            return Ok(());
        }
        Err(Error::OutOfMemory { device: "the CPU".into(), bytes })
    }
}

type Pending<'a> = (Range<u64>, Upload, &'a Context);

/// Sorts uploads by where their bytes end, and widens each one's bytes to the start of all that later ones need.
fn in_the_files_order(mut uploads: Vec<Pending<'_>>) -> Vec<Pending<'_>> {
    uploads.sort_by_key(|(bytes, ..)| bytes.end);
    let mut needed = u64::MAX;
    for (bytes, ..) in uploads.iter_mut().rev() {
        needed = needed.min(bytes.start);
        bytes.start = needed;
    }
    uploads
}

/// Resolves once each GPU has all that has been written to it.
async fn catch_up(contexts: &[Option<Arc<Context>>]) -> Result<()> {
    for context in contexts.iter().flatten() {
        let submission = context.checked(0, || context.submit([]))?;
        context.settled().await?;
        context.wait(&submission)?;
    }
    Ok(())
}
