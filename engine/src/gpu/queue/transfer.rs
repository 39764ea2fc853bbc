//! The buffers through which a step's inputs are uploaded and its results are read back. They are used again and again.
//!
//! `Queue::write_buffer` would make a new staging buffer for every call.

use std::ops::Range;

use super::command::Closing;
use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::opened::Opened;

/// The buffers' first size, which holds everything that a decode step sends or gets.
const SMALLEST: u64 = 16 << 10;

/// Makes a buffer that is mapped for writing and can be copied from.
pub fn upload_buffer(context: &Context, size: u64) -> Result<wgpu::Buffer> {
    let usage = wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC;
    let descriptor = wgpu::BufferDescriptor { label: Some("upload"), size, usage, mapped_at_creation: true };
    context.checked(size, || Ok(context.device.create_buffer(&descriptor)))
}

fn readback_buffer(context: &Context, size: u64) -> Result<wgpu::Buffer> {
    context.small_buffer("readback", size, wgpu::BufferUsages::MAP_READ)
}

/// One step's pair of buffers. Between steps, `upload` is mapped and `readback` is not.
pub struct TransferBuffers {
    upload: wgpu::Buffer,
    readback: wgpu::Buffer,
    /// The bytes that this step reads back.
    fetched: u64,
    _opened: Opened,
}

impl TransferBuffers {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            upload: upload_buffer(context, SMALLEST)?,
            readback: readback_buffer(context, SMALLEST)?,
            fetched: 0,
            _opened: context.opened.clone(),
        })
    }

    /// Records a copy of each of `writes` to the start of its buffer. Call it once a step.
    pub fn send(
        &mut self,
        context: &Context,
        encoder: &mut wgpu::CommandEncoder,
        writes: &[(&wgpu::Buffer, &[u8])],
    ) -> Result<()> {
        self.send_at(context, encoder, 0, writes)
    }

    /// As [`Self::send`], but to `offset` in each buffer.
    pub fn send_at(
        &mut self,
        context: &Context,
        encoder: &mut wgpu::CommandEncoder,
        offset: u64,
        writes: &[(&wgpu::Buffer, &[u8])],
    ) -> Result<()> {
        let size = writes.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        if self.upload.size() < size {
            self.upload = upload_buffer(context, size)?;
        }
        let mut mapped = self.upload.get_mapped_range_mut(..).map_err(|error| context.failure(error))?;
        let mut at = 0;
        for (to, bytes) in writes {
            mapped.slice(at..at + bytes.len()).copy_from_slice(bytes);
            encoder.copy_buffer_to_buffer(&self.upload, at as u64, to, offset, bytes.len() as u64);
            at += bytes.len();
        }
        drop(mapped);
        self.upload.unmap();
        encoder.map_buffer_on_submit(&self.upload, wgpu::MapMode::Write, .., |_| ());
        Ok(())
    }

    /// Returns a closing that copies these `bytes` of `from` for [`Self::receive`]. Call it at most once a step.
    pub fn fetch(&mut self, context: &Context, from: &wgpu::Buffer, bytes: Range<u64>) -> Result<Closing> {
        let size = bytes.end - bytes.start;
        if self.readback.size() < size {
            self.readback = readback_buffer(context, size)?;
        }
        self.fetched = size;
        let (from, to) = (from.clone(), self.readback.clone());
        Ok(Box::new(move |encoder| {
            encoder.copy_buffer_to_buffer(&from, bytes.start, &to, 0, size);
            encoder.map_buffer_on_submit(&to, wgpu::MapMode::Read, ..size, |_| ());
        }))
    }

    /// Once the step is done, fills `into` with what was fetched.
    pub fn receive(&mut self, context: &Context, into: &mut [u8]) -> Result<()> {
        let size = std::mem::take(&mut self.fetched);
        if size > 0 {
            into.copy_from_slice(&self.readback.get_mapped_range(..size).map_err(|error| context.failure(error))?);
            self.readback.unmap();
        }
        Ok(())
    }
}
