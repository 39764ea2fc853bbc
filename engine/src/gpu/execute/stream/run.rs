//! Does a stream's tasks in order. A task that needs a buffer which the GPU still has is pending.

use std::collections::VecDeque;
use std::task::{Poll, ready};

use onecopy_loader::gguf::Gguf;

use super::parcel::{Home, Parcel};
use super::tasks::{Fetch, Stream, Task};
use super::visits::Visits;
use crate::gpu::execute::executor::{Executor, QueuedStep};
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::queue::command::CommandList;
use crate::{Result, cpu};

/// A choice of an expert is its index and its weight.
type Choice = [u32; 2];

impl Executor {
    /// Does the next task of a step that [is streaming](QueuedStep::is_streaming). With `at_once` the GPU is given it
    /// now, and otherwise with a frame's work.
    pub fn stream(&mut self, step: &mut QueuedStep, cpu: &mut cpu::Executor, at_once: bool) -> Poll<Result<()>> {
        ready!(self.do_task(&mut step.stream, &mut Home::Cpu(cpu)))?;
        if at_once {
            self.recorder.flush(&self.context);
        }
        Poll::Ready(Ok(()))
    }

    /// Returns once a check's `list` for `rows` tokens is done. What it streams comes from the `file`.
    pub(in crate::gpu) fn run_from_file(&mut self, list: CommandList, rows: usize, file: &Gguf) -> Result<()> {
        if !list.commands.iter().any(|command| self.streamed_pack(command).is_some()) {
            return self.recorder.run(&self.context, list);
        }
        let mut stream = self.stream_of(list, rows, &Visits::new());
        loop {
            let is_done = stream.is_done();
            match if is_done {
                self.recorder.status(stream.last)
            } else {
                self.do_task(&mut stream, &mut Home::File(file))
            } {
                Poll::Pending => self.wait(),
                Poll::Ready(Ok(())) if !is_done => {}
                Poll::Ready(outcome) => return outcome,
            }
        }
    }

    fn do_task(&mut self, stream: &mut Stream, home: &mut Home<'_>) -> Poll<Result<()>> {
        if let Some(&(fetch, _, list)) = stream.returning.front() {
            let is_needed = match stream.tasks.front() {
                Some(Task::Fetch(_)) => self.ring.readback.is_empty(),
                Some(Task::Load { has_experts: true, .. }) => {
                    stream.returning.iter().any(|(fetch, ..)| matches!(fetch, Fetch::Choices { .. }))
                }
                task => task.is_none(),
            };
            let status = self.recorder.status(list);
            if is_needed || status.is_ready() {
                ready!(status)?;
                return Poll::Ready(self.take_back(fetch, stream, home));
            }
        }
        if let Some(Task::Send { .. }) = stream.tasks.front() {
            ready!(self.recorder.status(self.ring.staging[0].1))?;
        }
        match stream.tasks.pop_front().expect("the stream is not done") {
            Task::Queue(list) => stream.last = self.recorder.enqueue(list)?,
            Task::Load { stage, pack, has_experts } => {
                let (pack, chosen) = (&self.resident.stages[&stage].layout.packs[pack], &stream.chosen[..]);
                let parcels = Parcel::of_pack(pack, self.resident.window().buffer(), has_experts.then_some(chosen));
                stream.tasks.push_front(Task::Send { stage, parcels });
            }
            Task::Send { stage, mut parcels } => {
                self.send(stage, &mut parcels, home)?;
                if !parcels.is_empty() {
                    stream.tasks.push_front(Task::Send { stage, parcels });
                }
            }
            Task::Fetch(fetch) => self.fetch(fetch, stream)?,
        }
        Poll::Ready(Ok(()))
    }

    /// Takes as many `parcels` as the oldest staging buffer holds, fills it, and queues their copies.
    fn send(&mut self, stage: usize, parcels: &mut VecDeque<Parcel>, home: &Home<'_>) -> Result<()> {
        let (context, staging) = (&*self.context, self.ring.staging[0].0.buffer().clone());
        let mut bytes = 0;
        let count = parcels.iter().take_while(|parcel| {
            bytes += parcel.bytes();
            bytes <= staging.size()
        });
        let count = count.count();
        if count == 0 {
            assert!(parcels.is_empty(), "a staging buffer holds any one parcel");
            return Ok(());
        }
        let now = Vec::from_iter(parcels.drain(..count));
        context.checked(0, || {
            let mut mapped = staging.get_mapped_range_mut(..).map_err(|error| context.failure(error))?;
            home.write(stage, &self.resident.stages[&stage].layout, &now, mapped.slice(..))?;
            drop(mapped);
            staging.unmap();
            Ok(())
        })?;
        let mut regions = Vec::from_iter(now.into_iter().flat_map(|parcel| parcel.regions));
        regions.dedup_by(|(buffer, next), (same, last)| {
            let follows = buffer == same && next.start == last.end;
            last.end = if follows { next.end } else { last.end };
            follows
        });
        let copies = move |encoder: &mut wgpu::CommandEncoder| {
            let mut at = 0;
            for (to, bytes) in regions {
                encoder.copy_buffer_to_buffer(&staging, at, &to, bytes.start, bytes.end - bytes.start);
                at += bytes.end - bytes.start;
            }
            encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Write, .., |_| ());
        };
        self.ring.staging[0].1 = self.recorder.enqueue(CommandList::of_copies(Box::new(copies)))?;
        self.ring.staging.rotate_left(1);
        Ok(())
    }

    fn fetch(&mut self, fetch: Fetch, stream: &mut Stream) -> Result<()> {
        let regions: Vec<_> = match fetch {
            Fetch::Page { stage, visit } => Parcel::page(&self.ring.pools[&stage], visit).regions,
            Fetch::Choices { count, .. } => {
                vec![(self.resident.scratch(ScratchSlot::Choices).clone(), 0..(count * size_of::<Choice>()) as u64)]
            }
        };
        let readback = self.ring.readback.pop().expect("one has come back");
        let to = readback.buffer().clone();
        let copies = move |encoder: &mut wgpu::CommandEncoder| {
            let mut at = 0;
            for (from, bytes) in regions {
                encoder.copy_buffer_to_buffer(&from, bytes.start, &to, at, bytes.end - bytes.start);
                at += bytes.end - bytes.start;
            }
            encoder.map_buffer_on_submit(&to, wgpu::MapMode::Read, .., |_| ());
        };
        let list = self.recorder.enqueue(CommandList::of_copies(Box::new(copies)))?;
        stream.returning.push_back((fetch, readback, list));
        Ok(())
    }

    /// Takes in the oldest `fetch`, whose list is done.
    fn take_back(&mut self, fetch: Fetch, stream: &mut Stream, home: &mut Home<'_>) -> Result<()> {
        let (context, (_, readback, _)) = (&*self.context, stream.returning.pop_front().expect("it is returning"));
        context.checked(0, || {
            let bytes = readback.buffer().get_mapped_range(..).map_err(|error| context.failure(error))?;
            match fetch {
                Fetch::Page { stage, visit } => {
                    home.store(stage, &self.resident.stages[&stage].layout, visit.home, &bytes)?;
                }
                Fetch::Choices { experts, count } => {
                    stream.chosen = vec![false; experts];
                    for choice in bytes.chunks_exact(size_of::<Choice>()).take(count) {
                        let [expert, _]: Choice = bytemuck::pod_read_unaligned(choice);
                        let unreal = || context.failure("it chose an expert that the model lacks");
                        *stream.chosen.get_mut(expert as usize).ok_or_else(unreal)? = true;
                    }
                }
            }
            drop(bytes);
            readback.buffer().unmap();
            Ok(())
        })?;
        self.ring.readback.push(readback);
        Ok(())
    }
}
