//! All that differs between wgpu 30 and 31. A question that this version cannot answer gives `None`.

use wgpu::{CommandBuffer, CommandEncoder, Device, Queue, SubmissionIndex, WriteOnly};

/// Submits `commands`, or gives `None` if the queue says that it has refused them. wgpu 30 tells only an error scope.
/// In a browser the result means nothing.
pub fn submit(queue: &Queue, commands: impl IntoIterator<Item = CommandBuffer>) -> Option<SubmissionIndex> {
    cfg_select! {
        feature = "wgpu-30" => Some(queue.submit(commands)),
        _ => queue.submit(commands),
    }
}

/// A part of mapped memory that is handed to another thread to write.
pub struct Share<'a>(WriteOnly<'a, [u8]>);

// SAFETY: it is exclusive access to bytes, like `&mut [u8]`. wgpu 30 says so of sized values only, and 31 of slices too.
#[cfg(feature = "wgpu-30")]
#[allow(unsafe_code, reason = "wgpu 30 lacks this")]
unsafe impl Send for Share<'_> {}

impl<'a> Share<'a> {
    pub fn new(memory: WriteOnly<'a, [u8]>) -> Self {
        Self(memory)
    }

    pub fn memory(self) -> WriteOnly<'a, [u8]> {
        self.0
    }
}

cfg_select! {
    feature = "wgpu-30" => {
        pub fn is_queue_of(_: &Queue, _: &Device) -> Option<bool> {
            None
        }
    }
    _ => {
        pub fn is_queue_of(queue: &Queue, device: &Device) -> Option<bool> {
            Some(device.queue() == *queue)
        }
    }
}

// Only wgpu's core knows these. Version 30 does not give access to it, and a browser has its own.
cfg_select! {
    any(feature = "wgpu-30", browser) => {
        pub fn is_lost(_: &Device) -> Option<bool> {
            None
        }

        pub fn is_encoder_of(_: &CommandEncoder, _: &Device) -> Option<bool> {
            None
        }
    }
    _ => {
        pub fn is_lost(device: &Device) -> Option<bool> {
            Some(!device.as_core()?.is_valid())
        }

        pub fn is_encoder_of(encoder: &CommandEncoder, device: &Device) -> Option<bool> {
            use wgpu::wgc::resource::ParentDevice;
            let device = device.as_core()?;
            Some(encoder.as_core()?.same_device(&device).is_ok())
        }
    }
}
