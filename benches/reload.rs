//! Loads, uses and drops a model 50 times, and reports whether memory grows: on a device of the model's own, and then
//! on the caller's. `ONECOPY_DEVICE` names the device.

use std::error::Error;
use std::ops::ControlFlow;

use onecopy::device::{Gpu, peak_resident_bytes};
use onecopy::diagnostics::Shape;
use onecopy::{Model, Options, Sampling, wgpu};

const LOADS: usize = 50;

fn main() -> Result<(), Box<dyn Error>> {
    let mut shape = Shape::LLAMA_1B;
    (shape.layers, shape.width, shape.hidden, shape.heads, shape.kv_heads) = (2, 256, 512, 4, 2);
    let mut options = Options::on(std::env::var("ONECOPY_DEVICE").as_deref().unwrap_or("gpu"))?;
    (options.context, options.tune) = (Some(2048), false);
    let name = options.gpus.first().ok_or("this needs a Vulkan device")?.info().name.clone();
    reload(&shape, &options, None)?;

    let adapters = pollster::block_on(wgpu::Instance::default().enumerate_adapters(wgpu::Backends::all()));
    let adapter = adapters.iter().find(|adapter| adapter.get_info().name == name).ok_or("wgpu lacks the device")?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    options.gpus = vec![Gpu::adopt(adapter, &device, &queue, 1 << 30)?];
    reload(&shape, &options, Some(&device))
}

fn reload(shape: &Shape, options: &Options, device: Option<&wgpu::Device>) -> Result<(), Box<dyn Error>> {
    println!("on {} device", if device.is_some() { "the caller's" } else { "its own" });
    for load in 1..=LOADS {
        let model = Model::load(shape.build()?, options, |_| ControlFlow::Continue(()))?;
        // The generation is left unfinished, so that the GPU is still at work when all is dropped.
        model.session()?.generate(&[1], &Sampling::default(), 9)?.take(2).try_for_each(|token| token.map(drop))?;
        let held = model.gpu_bytes() >> 20;
        drop(model);
        device.map(|device| device.poll(wgpu::PollType::wait_indefinitely())).transpose()?;
        if load == 1 || load % 10 == 0 {
            let peak = peak_resident_bytes().ok_or("the system does not tell its memory")? >> 20;
            let report = device.and_then(wgpu::Device::generate_allocator_report);
            let left = report.map(|report| format!(", {} bytes left on the device", report.total_allocated_bytes));
            println!("  after {load} loads of {held} MiB: peak resident {peak} MiB{}", left.unwrap_or_default());
        }
    }
    Ok(())
}
