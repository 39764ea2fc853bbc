//! The buffers through which a step's inputs are uploaded and its results are read back. They are used again and again.
//!
//! `Queue::write_buffer` would make a new staging buffer for every call.

use std::ops::Range;

use super::command::Closing;
use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::opened::Opened;

/// The buffers' first size, which holds all that a decode step usually sends or gets.
const SMALLEST: u64 = 16 << 10;

/// Some bytes of a buffer.
pub type Region<'a> = (&'a wgpu::Buffer, Range<u64>);
/// Bytes to upload, with the buffer and the offset that they go to.
pub type Write<'a> = (&'a wgpu::Buffer, u64, &'a [u8]);

/// Makes a buffer that is mapped for writing and can be copied from.
pub fn upload_buffer(context: &Context, size: u64) -> Result<wgpu::Buffer> {
    let usage = wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC;
    let descriptor = wgpu::BufferDescriptor { label: Some("upload"), size, usage, mapped_at_creation: true };
    context.checked(size, || Ok(context.device.create_buffer(&descriptor)))
}

pub fn readback_buffer(context: &Context, size: u64) -> Result<wgpu::Buffer> {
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
        Self::with_size(context, SMALLEST)
    }

    pub fn with_size(context: &Context, bytes: u64) -> Result<Self> {
        Ok(Self {
            upload: upload_buffer(context, bytes)?,
            readback: readback_buffer(context, bytes)?,
            fetched: 0,
            _opened: context.opened.clone(),
        })
    }

    /// Records a copy of each of `writes`. Call it once a step.
    pub fn send(&mut self, context: &Context, encoder: &mut wgpu::CommandEncoder, writes: &[Write<'_>]) -> Result<()> {
        let size = writes.iter().map(|(_, _, bytes)| bytes.len() as u64).sum();
        if self.upload.size() < size {
            self.upload = upload_buffer(context, size)?;
        }
        let mut mapped = self.upload.get_mapped_range_mut(..).map_err(|error| context.failure(error))?;
        let mut at = 0;
        for &(to, offset, bytes) in writes.iter().filter(|(_, _, bytes)| !bytes.is_empty()) {
            mapped.slice(at..at + bytes.len()).copy_from_slice(bytes);
            encoder.copy_buffer_to_buffer(&self.upload, at as u64, to, offset, bytes.len() as u64);
            at += bytes.len();
        }
        drop(mapped);
        self.upload.unmap();
        encoder.map_buffer_on_submit(&self.upload, wgpu::MapMode::Write, .., |_| ());
        Ok(())
    }

    /// Returns a closing that copies `regions`, one after another, for [`Self::receive`]. Call it at most once a step.
    pub fn fetch(&mut self, context: &Context, regions: &[Region<'_>]) -> Result<Closing> {
        let regions = regions.iter().filter(|(_, bytes)| !bytes.is_empty());
        let regions: Vec<_> =
            regions.map(|(from, bytes)| ((*from).clone(), bytes.start, bytes.end - bytes.start)).collect();
        let size = regions.iter().map(|(_, _, size)| size).sum();
        if self.readback.size() < size {
            self.readback = readback_buffer(context, size)?;
        }
        self.fetched = size;
        let to = self.readback.clone();
        Ok(Box::new(move |encoder| {
            let mut at = 0;
            for (from, start, size) in regions {
                encoder.copy_buffer_to_buffer(&from, start, &to, at, size);
                at += size;
            }
            if size > 0 {
                encoder.map_buffer_on_submit(&to, wgpu::MapMode::Read, ..size, |_| ());
            }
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
