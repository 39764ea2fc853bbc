//! The engine's kernels alone, recorded into your encoder on your buffers.
//!
//! [`Kernels`] makes a [`Matmul`], an [`RmsNorm`] or an [`Attention`]. Making one is the slow part: it takes memory,
//! uploads weights and compiles shaders. Its `record` then adds one compute pass to an encoder, and compiles, submits
//! and waits for nothing.
//!
//! ```no_run
//! use onecopy::kernels::{Kernels, Weights};
//! use onecopy::{Gguf, wgpu};
//!
//! # fn f(adapter: wgpu::Adapter, device: wgpu::Device, queue: wgpu::Queue, [x, normed, y]: [wgpu::Buffer; 3]) -> onecopy::Result<()> {
//! let file = Gguf::open("model.gguf")?;
//! let mut kernels = Kernels::new(&adapter, &device, &queue)?;
//! let norm = kernels.rms_norm(&Weights::from_gguf(&file, "blk.0.ffn_norm.weight")?, 1e-5)?;
//! let up = kernels.matmul(&[Weights::from_gguf(&file, "blk.0.ffn_up.weight")?])?;
//!
//! let (mut encoder, tokens) = (device.create_command_encoder(&Default::default()), 20);
//! norm.record(&mut encoder, x.slice(..), normed.slice(..), tokens)?;
//! up.record(&mut encoder, normed.slice(..), y.slice(..), tokens)?;
//! queue.submit([encoder.finish()]);
//! # Ok(()) }
//! ```
//!
//! # Recording
//!
//! An input or an output is `[tokens, width]` numbers of type `f32`, from the start of its slice. Nothing after them
//! is read or written. A call that fails has recorded nothing, and the encoder can still be used.
//!
//! | Error | When |
//! |---|---|
//! | [`Error::InvalidShape`] | There are no tokens |
//! | [`Error::InvalidBuffer`] | A slice is too short, or its offset is not a multiple of the device's `min_storage_buffer_offset_alignment`. A buffer lacks `STORAGE` usage, is destroyed or is another device's. Input and output are one buffer |
//! | [`Error::ForeignEncoder`] | The encoder is another device's. wgpu 30 cannot tell |
//! | [`Error::DeviceLost`] | The device is lost or destroyed |
//!
//! What happens after `record` is between you and wgpu: a buffer that is mapped or destroyed when you submit goes to
//! your error handler, as it would from any other pass.

mod attention;
mod call;
mod matmul;
mod norm;
mod operation;
mod weights;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

pub use self::attention::{Attention, AttentionOptions, Rope};
pub use self::matmul::Matmul;
pub use self::norm::RmsNorm;
use self::operation::StepTable;
pub use self::weights::Weights;
use crate::device::Gpu;
use crate::gpu::device::memory::Allocation;
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::styles::{AttentionStyle, Styles};
use crate::gpu::{Context, Profile};
use crate::platform::CAN_WAIT;
use crate::{Error, MatmulStyle, Result};

/// Makes kernels for one device. Those of one shape share their compiled shaders, and all of them may outlive this.
///
/// Making a kernel submits its weights to the queue and waits for them, so do it off the thread that draws. It fails
/// with [`Error::OutOfMemory`] or [`Error::DeviceLost`] if the device does. [The module](self) has an example.
pub struct Kernels {
    context: Arc<Context>,
    styles: Styles,
    pipelines: Pipelines,
    steps: StepTable,
    /// The largest buffer so far for each slot. Kernels share them, since a queue runs their passes one after another.
    scratch: HashMap<ScratchSlot, Weak<Allocation>>,
}

impl Kernels {
    /// Makes kernels on your device, which needs no features and only the default limits. Its error handlers are left
    /// alone. [`wishes`](crate::device::wishes) says what makes it faster.
    ///
    /// ```no_run
    /// # async fn f(adapter: onecopy::wgpu::Adapter) -> Result<(), Box<dyn std::error::Error>> {
    /// let (device, queue) = adapter.request_device(&Default::default()).await?;
    /// let kernels = onecopy::kernels::Kernels::new(&adapter, &device, &queue)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Unsupported`] names the limits that are below wgpu's defaults, and is also the answer in a browser.
    /// [`Error::InvalidOption`] if the three do not belong together.
    pub fn new(adapter: &wgpu::Adapter, device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        if !CAN_WAIT {
            return Err(Error::Unsupported("kernels in a browser, which cannot report their errors at once".into()));
        }
        let gpu = Gpu::adopt(adapter, device, queue, u64::MAX)?;
        let context = Arc::new(Context::open(&gpu, Profile::of(&gpu))?);
        call::require_device(&context)?;
        // Nothing checks these kernels on first use, so attention has matrices only if they are asked for.
        let styles = Styles { attention: AttentionStyle::Portable, ..Styles::by_rule(&context.profile) };
        let steps = StepTable::new(&context)?;
        Ok(Self { context, styles, pipelines: Pipelines::default(), steps, scratch: HashMap::new() })
    }

    /// Sets the arithmetic that each [`Matmul`] made from now on uses for more than 8 tokens. Until then it is the
    /// fastest that the device's features suggest. An [`Attention`] is in `f32`, unless this has set a style with
    /// cooperative matrices.
    ///
    /// ```no_run
    /// # fn f(kernels: &mut onecopy::kernels::Kernels) -> onecopy::Result<()> {
    /// // Nothing is rounded below `f32`.
    /// kernels.set_matmul_style(onecopy::MatmulStyle::Portable)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidOption`] if the device cannot run it.
    pub fn set_matmul_style(&mut self, matmul: MatmulStyle) -> Result<()> {
        self.styles = self.styles.forcing(matmul, &self.context.profile, &self.context.info.name)?;
        Ok(())
    }

    /// A scratch buffer of at least `bytes`.
    fn scratch(&mut self, slot: ScratchSlot, bytes: u64) -> Result<Arc<Allocation>> {
        let scratch = match self.scratch.get(&slot).and_then(Weak::upgrade) {
            Some(scratch) if scratch.buffer().size() >= bytes => scratch,
            _ => Arc::new(self.context.allocate("scratch", bytes)?),
        };
        self.scratch.insert(slot, Arc::downgrade(&scratch));
        Ok(scratch)
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernels").field("device", &self.context.info.name).finish_non_exhaustive()
    }
}

/// A number that is written into a shader must be finite.
fn require_positive(name: &str, value: f32) -> Result<()> {
    if value > 0.0 && value.is_finite() {
        return Ok(());
    }
    Err(Error::InvalidOption(format!("{name} is {value}, and must be finite and above zero")))
}
