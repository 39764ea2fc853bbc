//! The two things that wgpu cannot do for us: put a buffer on a heap of our choosing, and wait without panicking.

#![allow(unsafe_code, reason = "raw Vulkan")]

pub mod creation;

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use ash::khr::timeline_semaphore;
use ash::vk;
use wgpu::hal::api::Vulkan;

use super::memory::{Fault, storage_descriptor};

impl From<vk::Result> for Fault {
    fn from(code: vk::Result) -> Self {
        match code {
            vk::Result::ERROR_DEVICE_LOST => Self::Lost,
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_MEMORY_MAP_FAILED => Self::OutOfMemory,
            other => Self::Other(other.to_string()),
        }
    }
}

/// The Vulkan objects under a wgpu device.
pub struct Raw {
    /// Keeps the handles below alive.
    device: wgpu::Device,
    queue: wgpu::Queue,
    handle: ash::Device,
    /// The heap and the flags of each memory type.
    types: Vec<(usize, vk::MemoryPropertyFlags)>,
    /// Counts our finished submissions.
    timeline: vk::Semaphore,
    /// Each [`RawBuffer`] has a clone, so this counts them.
    buffers: Arc<()>,
    most_buffers: usize,
}

/// A buffer with memory of its own, which is not zeroed.
pub struct RawBuffer {
    pub buffer: wgpu::Buffer,
    memory: vk::DeviceMemory,
    pub mappable: bool,
    _counted: Arc<()>,
}

impl Raw {
    /// Finds the objects under `device`. It gives `None` on another back end, and where wgpu may not have enabled
    /// timeline semaphores: before Vulkan 1.2, where their extension is not listed, and on Arm's, Imagination's and
    /// VeriSilicon's drivers.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Option<Self> {
        // SAFETY: the handles are only used while `device` lives, and nothing of wgpu's is destroyed.
        unsafe {
            let hal = device.as_hal::<Vulkan>()?;
            let (shared, physical) = (hal.shared_instance(), hal.raw_physical_device());
            let properties = shared.raw_instance().get_physical_device_properties(physical);
            let is_old = properties.api_version.min(shared.instance_api_version()) < vk::API_VERSION_1_2;
            let extensions = shared.raw_instance().enumerate_device_extension_properties(physical).ok()?;
            let is_listed = extensions.iter().any(|one| one.extension_name_as_c_str() == Ok(timeline_semaphore::NAME));
            if is_old || !is_listed || matches!(properties.vendor_id, 0x13b5 | 0x1010 | 0x1_0001 | 0x1_0002) {
                return None;
            }
            let memory = shared.raw_instance().get_physical_device_memory_properties(physical);
            let types =
                memory.memory_types_as_slice().iter().map(|kind| (kind.heap_index as usize, kind.property_flags));
            let handle = hal.raw_device().clone();
            let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let timeline =
                handle.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None).ok()?;
            // An eighth is left for wgpu's own blocks, and for buffers of ours that it has yet to free.
            let most_buffers = properties.limits.max_memory_allocation_count as usize / 8 * 7;
            let (device, queue, types) = (device.clone(), queue.clone(), types.collect());
            Some(Self { device, queue, handle, types, timeline, buffers: Arc::default(), most_buffers })
        }
    }

    /// Allocates a storage buffer on `heap`. With `shared`, its memory is mappable if the heap allows; otherwise it is
    /// not, if the heap allows, because a card's host-visible memory can be slower.
    pub fn allocate(&self, label: &str, size: u64, heap: usize, shared: bool) -> Result<RawBuffer, Fault> {
        use vk::{BufferUsageFlags as Usage, MemoryPropertyFlags as Flags};
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let ordinary = Flags::DEVICE_LOCAL | visible | Flags::HOST_CACHED;
        // These are the usages of `storage_descriptor`.
        let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        // A device may allow only 4,096 allocations, and need not notice the next. Many small layers or sessions get there.
        if Arc::strong_count(&self.buffers) > self.most_buffers {
            return Err(Fault::OutOfMemory);
        }
        // SAFETY: each handle made here is destroyed on failure, or given to wgpu with a descriptor that matches it.
        // wgpu takes the memory to be initialised; nothing indexes with, or returns, what it has not first written.
        unsafe {
            let buffer = self.handle.create_buffer(&vk::BufferCreateInfo::default().size(size).usage(usage), None)?;
            let needs = self.handle.get_buffer_memory_requirements(buffer);
            let allowed = self.types.iter().enumerate().filter(|&(index, &(its_heap, flags))| {
                its_heap == heap && needs.memory_type_bits >> index & 1 == 1 && ordinary.contains(flags)
            });
            // A GPU reads cached host memory by snooping the CPU, which is slow.
            let best = allowed.min_by_key(|(_, (_, flags))| {
                (
                    flags.contains(visible) != shared,
                    !flags.contains(Flags::DEVICE_LOCAL),
                    flags.contains(Flags::HOST_CACHED),
                )
            });
            let bound = best.ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY).and_then(|(index, (_, flags))| {
                let request =
                    vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index as u32);
                let memory = self.handle.allocate_memory(&request, None)?;
                self.handle
                    .bind_buffer_memory(buffer, memory, 0)
                    .inspect_err(|_| self.handle.free_memory(memory, None))?;
                Ok((memory, shared && flags.contains(visible)))
            });
            let (memory, mappable) = bound.inspect_err(|_| self.handle.destroy_buffer(buffer, None))?;
            let descriptor = storage_descriptor(label, size);
            let hal = wgpu::hal::vulkan::Buffer::from_raw_managed(buffer, memory, 0, size);
            let buffer = self.device.create_buffer_from_hal::<Vulkan>(hal, &descriptor);
            Ok(RawBuffer { buffer, memory, mappable, _counted: self.buffers.clone() })
        }
    }

    /// Lends `write` all of a mappable buffer that no submission has used yet.
    pub fn fill<T>(&self, raw: &mut RawBuffer, write: impl FnOnce(wgpu::WriteOnly<'_, [u8]>) -> T) -> Result<T, Fault> {
        assert!(raw.mappable);
        // SAFETY: the memory is host-visible and lives as long as `raw`, which is borrowed exclusively. It is coherent,
        // and the next submission makes the writes visible to the device.
        unsafe {
            let start = self.handle.map_memory(raw.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())?;
            let start = NonNull::new(start.cast()).ok_or(vk::Result::ERROR_MEMORY_MAP_FAILED)?;
            let result = write(wgpu::WriteOnly::new(NonNull::slice_from_raw_parts(start, raw.buffer.size() as usize)));
            self.handle.unmap_memory(raw.memory);
            Ok(result)
        }
    }

    /// Makes the submission that `submit` makes raise the timeline to `value`, which must be higher than the last.
    pub fn signalling<T>(&self, value: u64, submit: impl FnOnce() -> T) -> T {
        // SAFETY: the queue is only told of a semaphore, which it has used or forgotten by the time this returns.
        let queue = || unsafe { self.queue.as_hal::<Vulkan>() }.expect("the device is Vulkan's");
        queue().add_signal_semaphore(self.timeline, Some(value));
        let result = submit();
        queue().remove_signal_semaphore(self.timeline);
        result
    }

    /// Whether the timeline reaches `value` within `patience`.
    pub fn wait(&self, value: u64, patience: Duration) -> Result<bool, Fault> {
        let (semaphores, values) = ([self.timeline], [value]);
        let wait = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is this device's, and waiting needs no synchronisation.
        match unsafe { self.handle.wait_semaphores(&wait, patience.as_nanos() as u64) } {
            Ok(()) => Ok(true),
            Err(vk::Result::TIMEOUT) => Ok(false),
            Err(code) => Err(code.into()),
        }
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: the context that owns this has waited for every submission that signals the semaphore.
        unsafe { self.handle.destroy_semaphore(self.timeline, None) }
    }
}

#[cfg(test)]
mod tests {
    use crate::gpu::device::context::Context;
    use crate::gpu::lower::profile::Profile;
    use crate::{Error, testing};

    #[test]
    fn allocations_stop_short_of_the_devices_count() {
        let gpu = testing::gpu();
        let mut context = Context::open(&gpu, Profile::of(&gpu)).unwrap();
        let raw = context.raw.as_mut().expect("this test needs Vulkan 1.2");
        assert!(raw.most_buffers >= 3584);
        raw.most_buffers = 2;
        let [first, _second] = ["first", "second"].map(|label| context.allocate(label, 256).unwrap());
        assert!(matches!(context.allocate("third", 256), Err(Error::OutOfMemory { .. })));
        drop(first);
        context.allocate("third", 256).unwrap();
    }
}
