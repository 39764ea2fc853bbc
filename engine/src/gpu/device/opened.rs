//! Opens and destroys devices, one at a time in the whole process.
//!
//! Vulkan's loader can crash if one thread opens a device while another destroys one (KhronosGroup/Vulkan-Loader#2018).

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::device::{COOPERATIVE_FEATURES, Gpu};
use crate::gpu::lower::profile::Profile;
use crate::{Error, Result};

/// wgpu allocates our small buffers, and its own, in blocks of this size. Its default would be 128 MiB.
pub const WGPU_BLOCK_BYTES: u64 = 4 << 20;

/// Keeps a device alive, and destroys it in its turn. wgpu would do so along with whichever of its objects goes last,
/// so whatever owns such objects and can outlive the context has a clone of this as its last field.
#[derive(Clone)]
pub struct Opened {
    _handles: Option<Arc<Handles>>,
}

struct Handles(Option<(wgpu::Device, wgpu::Queue)>);

impl Opened {
    /// Opens `gpu`, unless the caller has. A device that the caller opened is the caller's to destroy.
    pub fn request(gpu: &Gpu, profile: &Profile) -> Result<(wgpu::Device, wgpu::Queue, Self)> {
        if let Some((device, queue)) = gpu.adopted.clone() {
            return Ok((device, queue, Self { _handles: None }));
        }
        let _turn = turn();
        let (device, queue) = request_device(gpu, profile)?;
        Ok((device.clone(), queue.clone(), Self { _handles: Some(Arc::new(Handles(Some((device, queue))))) }))
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        let _turn = turn();
        self.0.take();
    }
}

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn request_device(gpu: &Gpu, profile: &Profile) -> Result<(wgpu::Device, wgpu::Queue)> {
    let mut features = gpu.adapter.features() & (wgpu::Features::TIMESTAMP_QUERY | wgpu::Features::PIPELINE_CACHE);
    features.set(COOPERATIVE_FEATURES, profile.cooperative.is_some());
    features.set(wgpu::Features::MEMORY_DECORATION_COHERENT, profile.coherent);
    features.set(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS, profile.maps_weights);
    #[allow(unsafe_code, reason = "cooperative matrices are an experimental feature")]
    // SAFETY: the token only acknowledges that the feature may have faults; the kernel that uses it is tested.
    let experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("onecopy"),
        required_features: features,
        required_limits: gpu.adapter.limits(),
        experimental_features,
        memory_hints: wgpu::MemoryHints::Manual {
            suballocated_device_memory_block_size: WGPU_BLOCK_BYTES..WGPU_BLOCK_BYTES,
        },
        ..Default::default()
    };
    let opened = match gpu.adapter.get_info().backend {
        #[cfg(vulkan)]
        wgpu::Backend::Vulkan => super::vulkan::creation::create(&gpu.adapter, &descriptor, profile.guarded),
        _ => pollster::block_on(gpu.adapter.request_device(&descriptor)).map_err(Box::<dyn std::error::Error>::from),
    };
    opened.map_err(|error| Error::Device { device: gpu.info.name.clone(), cause: error.to_string() })
}

/// Opens a device with wgpu's defaults. It is never destroyed, since whoever dropped it last would not wait for a turn.
#[cfg(test)]
pub fn open_as_an_app(adapter: &wgpu::Adapter) -> (wgpu::Device, wgpu::Queue) {
    let _turn = turn();
    let handles = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    std::mem::forget(handles.clone());
    handles
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::gpu::device::context::Context;
    use crate::gpu::lower::profile::Profile;
    use crate::gpu::queue::transfer::TransferBuffers;
    use crate::testing;

    #[test]
    fn opening_and_destroying_wait_for_their_turn() {
        let gpu = testing::gpu();
        let open = || Context::open(&gpu, Profile::of(&gpu)).unwrap();
        let outlives_its_context = TransferBuffers::new(&open()).unwrap();
        let turn = super::turn();
        std::thread::scope(|scope| {
            let threads = [scope.spawn(|| drop(outlives_its_context)), scope.spawn(|| drop(open()))];
            std::thread::sleep(Duration::from_millis(300));
            let finished = threads.map(|thread| thread.is_finished());
            drop(turn);
            assert_eq!(finished, [false; 2]);
        });
    }
}
