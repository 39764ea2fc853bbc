//! Compiled kernels, each made once.

use std::collections::{HashMap, HashSet};

use onecopy_shaders::{Binding, Kernel};
use rayon::prelude::*;

use super::context::Context;
use crate::Result;
use crate::platform::Threads;

#[derive(Default)]
pub struct Pipelines {
    compiled: HashMap<Kernel, wgpu::ComputePipeline>,
    layouts: HashMap<&'static [Binding], wgpu::BindGroupLayout>,
    /// The driver's cache of compiled kernels, if it is to be kept between runs.
    cache: Option<wgpu::PipelineCache>,
}

impl Pipelines {
    /// Makes the driver collect what it compiles, starting from `data` that [`Self::compiled_data`] once gave.
    pub fn keep_compiled(&mut self, context: &Context, data: Option<Vec<u8>>) {
        if context.device.features().contains(wgpu::Features::PIPELINE_CACHE) {
            let descriptor = wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
            #[allow(unsafe_code, reason = "a driver trusts its cache")]
            // SAFETY: the data is what this driver gave, and its checksum has been verified.
            let create = || Ok(unsafe { context.device.create_pipeline_cache(&descriptor) });
            self.cache = context.checked(0, create).ok();
        }
    }

    pub fn compiled_data(&self) -> Option<Vec<u8>> {
        self.cache.as_ref()?.get_data()
    }

    /// Compiles, on all cores, those of `kernels` that are new.
    pub fn compile<'a>(&mut self, context: &Context, kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        let missing: HashSet<_> = kernels.filter(|kernel| !self.compiled.contains_key(kernel)).collect();
        let with_layouts = |kernel: &'a Kernel| {
            (kernel, kernel.bind_groups().into_iter().map(|group| self.layout(context, group).clone()).collect())
        };
        let missing: Vec<(_, Vec<_>)> = missing.into_iter().map(with_layouts).collect();
        let compile = |(kernel, layouts): (&Kernel, Vec<_>)| {
            Ok((kernel.clone(), compile(context, kernel, &layouts, self.cache.as_ref())?))
        };
        let compiled = missing.into_par_iter().map(compile).collect::<Result<Vec<_>>>()?;
        // wgpu takes a driver's refusal of a kernel for a loss of the device, and tells no error scope.
        if !compiled.is_empty() && context.is_lost() {
            return Err(context.lost());
        }
        self.compiled.extend(compiled);
        Ok(())
    }

    /// As [`Self::compile`], on [`Threads`] of its own, because a step holds the model's lock.
    pub fn compile_apart<'a>(&mut self, context: &Context, kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        let missing: HashSet<_> = kernels.filter(|kernel| !self.compiled.contains_key(kernel)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let threads = Threads::start("compiler", missing.len().min(rayon::current_num_threads()))?;
        threads.run(|| self.compile(context, missing.into_iter()))
    }

    /// The pipeline of a kernel that has been compiled.
    pub fn get(&self, kernel: &Kernel) -> &wgpu::ComputePipeline {
        &self.compiled[kernel]
    }

    pub fn bind(
        &mut self,
        context: &Context,
        group: &'static [Binding],
        buffers: Vec<wgpu::BindingResource<'_>>,
    ) -> wgpu::BindGroup {
        bind_group(context, self.layout(context, group), buffers)
    }

    pub fn layout(&mut self, context: &Context, group: &'static [Binding]) -> &wgpu::BindGroupLayout {
        self.layouts.entry(group).or_insert_with(|| {
            let entry = |(binding, access): (u32, &Binding)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: match access {
                        Binding::Uniform => wgpu::BufferBindingType::Uniform,
                        Binding::Read => wgpu::BufferBindingType::Storage { read_only: true },
                        Binding::Write => wgpu::BufferBindingType::Storage { read_only: false },
                    },
                    has_dynamic_offset: false,
                    min_binding_size: None,
                },
                count: None,
            };
            let entries: Vec<_> = (0..).zip(group).map(entry).collect();
            context.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
        })
    }
}

pub fn bind_group<'a>(
    context: &Context,
    layout: &wgpu::BindGroupLayout,
    buffers: impl IntoIterator<Item = wgpu::BindingResource<'a>>,
) -> wgpu::BindGroup {
    let entries: Vec<_> =
        (0..).zip(buffers).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
    context.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
}

fn compile(
    context: &Context,
    kernel: &Kernel,
    layouts: &[wgpu::BindGroupLayout],
    cache: Option<&wgpu::PipelineCache>,
) -> Result<wgpu::ComputePipeline> {
    let (device, name) = (&context.device, kernel.to_string());
    let label = Some(name.as_str());
    context.checked(0, || {
        let module = module(context, kernel, label);
        let bind_group_layouts: &[_] = &layouts.iter().map(Some).collect::<Vec<_>>();
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts,
            immediate_size: 0,
        });
        Ok(device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: Some(kernel.entry_point()),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: context.profile.guarded,
            },
            cache,
        }))
    })
}

#[allow(unsafe_code, reason = "naga's bounds checks and loop counters are dear in the inner loops")]
fn module(context: &Context, kernel: &Kernel, label: wgpu::Label<'_>) -> wgpu::ShaderModule {
    use wgpu::ShaderRuntimeChecks as Checks;
    // SAFETY: every shape and offset in a kernel comes from the layout that also sized its buffers, whoever records it
    // checks tokens and positions, every loop is counted, and no divisor is zero. SPIR-V comes from a module that naga
    // has validated, with the bindings that the kernel lists.
    unsafe {
        if let Some(words) = kernel.spirv() {
            // Only Metal reads the size.
            let main =
                wgpu::PassthroughShaderEntryPoint { name: kernel.entry_point().into(), workgroup_size: (0, 0, 0) };
            return context.device.create_shader_module_passthrough(wgpu::ShaderModuleDescriptorPassthrough {
                label,
                entry_points: vec![main].into(),
                spirv: Some(words.into()),
                ..Default::default()
            });
        }
        let source = wgpu::ShaderSource::Wgsl(kernel.source().into());
        let checks = if context.profile.guarded { Checks::checked() } else { Checks::unchecked() };
        context.device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
    }
}
