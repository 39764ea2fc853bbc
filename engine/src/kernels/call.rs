//! Checks what a caller passes to `record`. The shaders check no index, and wgpu would report most of these faults
//! later, to the caller's error handler.

use std::ops::Range;

use wgpu::{BindingResource, BufferSlice, CommandEncoder};

use crate::gpu::Context;
use crate::{Error, Result, wgpu_versions};

/// A slice that is known to hold a call's tokens.
#[derive(Clone, Copy)]
pub struct Activations<'a> {
    slice: BufferSlice<'a>,
    token_bytes: u64,
}

impl<'a> Activations<'a> {
    /// Checks that `slice` can be bound and holds the tokens. `role` is "input" or "output".
    pub fn new(role: &str, slice: BufferSlice<'a>, tokens: usize, width: usize, alignment: u32) -> Result<Self> {
        let (offset, size, token_bytes) = (slice.offset(), slice.size(), 4 * width as u64);
        let fault = if !slice.buffer().usage().contains(wgpu::BufferUsages::STORAGE) {
            "lacks STORAGE usage".into()
        } else if !offset.is_multiple_of(alignment.into()) {
            format!("starts at byte {offset}, and this device needs a multiple of {alignment}")
        } else if size / token_bytes < tokens as u64 {
            format!("has {size} bytes, which is too few for {tokens} tokens of {token_bytes}")
        } else {
            return Ok(Self { slice, token_bytes });
        };
        Err(Error::InvalidBuffer(format!("the {role} {fault}")))
    }

    /// Binds exactly these tokens' rows.
    pub fn binding(self, tokens: Range<usize>) -> BindingResource<'a> {
        BindingResource::Buffer(wgpu::BufferBinding {
            buffer: self.slice.buffer(),
            offset: self.slice.offset() + tokens.start as u64 * self.token_bytes,
            size: wgpu::BufferSize::new(tokens.len() as u64 * self.token_bytes),
        })
    }
}

/// Fails if the device is lost, since most calls on a lost device do nothing, and tell no error scope.
pub fn require_device(context: &Context) -> Result<()> {
    if !wgpu_versions::is_lost(&context.device).unwrap_or_else(|| context.is_lost()) {
        return Ok(());
    }
    Err(Error::DeviceLost { device: context.info.name.clone() })
}

/// Makes the checks that do not depend on the kernel's shape.
pub fn check(context: &Context, encoder: &CommandEncoder, slices: [BufferSlice<'_>; 2], tokens: usize) -> Result<()> {
    require_device(context)?;
    if wgpu_versions::is_encoder_of(encoder, &context.device) == Some(false) {
        return Err(Error::ForeignEncoder);
    }
    if slices[0].buffer() == slices[1].buffer() {
        let why = "the input and the output are in one buffer, which wgpu cannot bind to be both read and written";
        return Err(Error::InvalidBuffer(why.into()));
    }
    if tokens == 0 {
        return Err(Error::InvalidShape("there are no tokens".into()));
    }
    Ok(())
}

/// Only wgpu knows of a buffer that is destroyed or another device's, and it says so when the buffer is bound.
pub fn blame_buffers(error: Error) -> Error {
    match error {
        Error::Device { cause, .. } => {
            Error::InvalidBuffer(format!("the input or the output cannot be bound: {cause}"))
        }
        other => other,
    }
}
