//! The conversion of half floats, on every finite one. Subnormal block scales are among them, whatever the model has.

use half::f16;
use onecopy_shaders::Kernel;

use super::KernelCheck;
use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::pipelines::bind_group;
use crate::gpu::execute::executor::Executor;
use crate::gpu::queue::transfer::TransferBuffers;

/// The bits of infinity, below which are those of each finite half that is not negative.
const FINITE: u32 = 0x7c00;

impl Executor {
    pub(in crate::gpu) fn check_halves(&mut self) -> Result<KernelCheck> {
        self.pipelines.compile(&self.context, [&Kernel::Halves].into_iter())?;
        check(&self.context, self.pipelines.get(&Kernel::Halves))
    }
}

/// Runs the kernel on every pair. The error is the share of pairs that are not converted exactly.
fn check(context: &Context, pipeline: &wgpu::ComputePipeline) -> Result<KernelCheck> {
    // Each pair has one half that rises from zero, and a negative one that rises to it.
    let words = || (0..FINITE).map(|bits| bits | (0x8000 | (FINITE - 1 - bits)) << 16);
    let mut entries = Vec::from_iter(words().map(|word| [word, 0, 0, 0]));
    let bytes = size_of_val(&entries[..]) as u64;
    let buffer = context.small_buffer("halves", bytes, wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC)?;
    let mut transfers = TransferBuffers::new(context)?;
    context.checked(0, || {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        transfers.send(context, &mut encoder, &[(&buffer, 0, bytemuck::cast_slice(&entries))])?;
        let group = bind_group(context, &pipeline.get_bind_group_layout(0), [buffer.as_entire_binding()]);
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(FINITE / 64, 1, 1);
        drop(pass);
        transfers.fetch(context, &[(&buffer, 0..bytes)])?(&mut encoder);
        context.wait(&context.submit([encoder.finish()])?)?;
        transfers.receive(context, bytemuck::cast_slice_mut(&mut entries))
    })?;
    let exact = |word: u32| [word, word >> 16].map(|bits| f16::from_bits(bits as u16).to_f32());
    let is_wrong = |(word, [_, low, high, packed]): &(u32, [u32; 4])| {
        [*low, *high].map(f32::from_bits) != exact(*word) || exact(*packed) != exact(*word)
    };
    let error = words().zip(entries).filter(is_wrong).count() as f64 / f64::from(FINITE);
    Ok(KernelCheck { kernel: "half floats".into(), error, tolerance: 0.0 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::lower::profile::Profile;
    use crate::testing;

    const FLUSHING: &str = "fn flushing(word: u32) -> vec2<f32> {
        let floats = unpack2x16float(word);
        return select(floats, vec2(0.0), abs(floats) < vec2(0x1p-14f));
    }";

    #[test]
    fn subnormals_are_exact_on_a_driver_that_flushes_them() {
        let context = Context::open(&testing::gpu(), Profile::of(&testing::gpu())).unwrap();
        let wrong_pairs = |source: String| {
            let source = wgpu::ShaderSource::Wgsl((source + FLUSHING).into());
            let pipeline = context.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &context.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            (check(&context, &pipeline).unwrap().error * f64::from(FINITE)).round()
        };
        assert_eq!(wrong_pairs(Kernel::Halves.source().replace("unpack2x16float", "flushing")), 0.0);
        // Without our own unpacking, the check finds each of the 1,023 subnormals of either sign.
        assert_eq!(wrong_pairs(Kernel::Halves.source().replace("= unpack_halves", "= flushing")), 2046.0);
    }
}
