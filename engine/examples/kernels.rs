//! Runs an RMS norm and a quantized matmul on an app's own device, buffers and encoder, and checks the result.

use std::error::Error;

use bytemuck::cast_slice;
use onecopy::kernels::{Kernels, Weights};
use onecopy::wgpu::util::{BufferInitDescriptor, DeviceExt};
use onecopy::wgpu::{self, BufferUsages};
use onecopy::{Format, MatmulStyle};

const TOKENS: usize = 20;
const COLUMNS: usize = 256;
const ROWS: usize = 96;
const EPSILON: f32 = 1e-5;

fn main() -> Result<(), Box<dyn Error>> {
    let instance = wgpu::Instance::default();
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;

    let wave = |count: usize, step: f32| (0..count).map(|at| (at as f32 * step).sin()).collect::<Vec<_>>();
    let (input, gain) = (wave(TOKENS * COLUMNS, 0.7), wave(COLUMNS, 0.01));
    let quantized = Format::Q8_0.encode(&wave(ROWS * COLUMNS, 0.71)).ok_or("Q8_0 has no encoder")?;

    // Making the kernels uploads the weights and compiles the shaders, so it is done once.
    let mut kernels = Kernels::new(&adapter, &device, &queue)?;
    // Plain `f32`, so that the check can be strict on any GPU.
    kernels.set_matmul_style(MatmulStyle::Portable)?;
    let norm = kernels.rms_norm(&Weights::from_bytes(Format::F32, 1, COLUMNS, cast_slice(&gain))?, EPSILON)?;
    let matmul = kernels.matmul(&[Weights::from_bytes(Format::Q8_0, ROWS, COLUMNS, &quantized)?])?;

    let buffer = |values: &[f32], usage| {
        device.create_buffer_init(&BufferInitDescriptor { label: None, contents: cast_slice(values), usage })
    };
    let x = buffer(&input, BufferUsages::STORAGE);
    let normed = buffer(&[0.0; TOKENS * COLUMNS], BufferUsages::STORAGE);
    let y = buffer(&[0.0; TOKENS * ROWS], BufferUsages::STORAGE | BufferUsages::COPY_SRC);
    let readback = buffer(&[0.0; TOKENS * ROWS], BufferUsages::MAP_READ | BufferUsages::COPY_DST);

    // They can be recorded as often as needed, among the app's own commands.
    let mut encoder = device.create_command_encoder(&Default::default());
    norm.record(&mut encoder, x.slice(..), normed.slice(..), TOKENS)?;
    matmul.record(&mut encoder, normed.slice(..), y.slice(..), TOKENS)?;
    encoder.copy_buffer_to_buffer(&y, 0, &readback, 0, None);
    encoder.map_buffer_on_submit(&readback, wgpu::MapMode::Read, .., |_| ());
    queue.submit([encoder.finish()]);
    device.poll(wgpu::PollType::wait_indefinitely())?;

    let got: Vec<f32> = bytemuck::pod_collect_to_vec(&readback.get_mapped_range(..)?);
    let exact = on_the_host(&input, &gain, &quantized);
    let distance: f64 = got.iter().zip(&exact).map(|(&got, exact)| (f64::from(got) - exact).powi(2)).sum();
    let error = (distance / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt();
    println!("{}: {:.4?}, ... with a relative error of {error:.1e}", adapter.get_info().name, &got[..3]);
    if error < 1e-4 { Ok(()) } else { Err("the result is wrong".into()) }
}

/// The same norm and matmul in `f64`.
fn on_the_host(input: &[f32], gain: &[f32], quantized: &[u8]) -> Vec<f64> {
    let mut weights = vec![0.0; ROWS * COLUMNS];
    Format::Q8_0.decode(quantized, &mut weights);
    let mut output = Vec::new();
    for x in input.chunks(COLUMNS) {
        let mean_square = x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / COLUMNS as f64;
        for row in weights.chunks(COLUMNS) {
            let sum: f64 = (0..COLUMNS).map(|at| f64::from(row[at]) * f64::from(x[at]) * f64::from(gain[at])).sum();
            output.push(sum / (mean_square + f64::from(EPSILON)).sqrt());
        }
    }
    output
}
