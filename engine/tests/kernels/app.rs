//! An app's side: its device and its buffers. Its error handler is wgpu's own, which panics.

use std::sync::{LazyLock, Mutex};

use onecopy::device::{Visibility, choose, gpus};
use onecopy::kernels::Kernels;
use onecopy::wgpu::util::{BufferInitDescriptor, DeviceExt};
use onecopy::wgpu::{self, BufferUsages};

#[derive(Clone)]
pub struct App {
    adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    queue: wgpu::Queue,
}

impl App {
    /// On the device that `ONECOPY_DEVICE` names, or the best there is. With none, the test fails.
    ///
    /// Vulkan's loader can crash if one thread destroys a device while another opens one or labels a buffer
    /// (KhronosGroup/Vulkan-Loader#2018). So devices are opened one at a time, and live as long as the process.
    pub fn new() -> Self {
        static OPENED: Mutex<Vec<App>> = Mutex::new(Vec::new());
        // wgpu 30 panics at an object of another instance.
        static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(Default::default);
        let mut opened = OPENED.lock().unwrap();
        let named = std::env::var("ONECOPY_DEVICE").map(|list| choose(&list, &Visibility::default()).unwrap().gpus);
        let gpu = named.unwrap_or_else(|_| gpus()).into_iter().next().expect("this test needs a Vulkan device");
        let adapters = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::VULKAN));
        let adapter = adapters.into_iter().find(|adapter| adapter.get_info().name == gpu.info().name).unwrap();
        let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
        opened.push_mut(Self { adapter, device, queue }).clone()
    }

    pub fn try_kernels(&self) -> onecopy::Result<Kernels> {
        Kernels::new(&self.adapter, &self.device, &self.queue)
    }

    pub fn kernels(&self) -> Kernels {
        self.try_kernels().unwrap()
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) {
        self.queue.submit([encoder.finish()]);
    }

    pub fn buffer(&self, values: &[f32], usage: BufferUsages) -> wgpu::Buffer {
        let contents = bytemuck::cast_slice(values);
        self.device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
    }

    fn read(&self, buffer: &wgpu::Buffer) -> Vec<f32> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let (copy, mut encoder) = (self.buffer(&vec![0.0; buffer.size() as usize / 4], usage), self.encoder());
        encoder.copy_buffer_to_buffer(buffer, 0, &copy, 0, None);
        encoder.map_buffer_on_submit(&copy, wgpu::MapMode::Read, .., Result::unwrap);
        self.submit(encoder);
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        bytemuck::pod_collect_to_vec(&copy.get_mapped_range(..).unwrap())
    }
}

/// The numbers on each side of a call's input and output.
const MARGIN: usize = 1024;
const SENTINEL: f32 = -12_345.0;

/// One call's buffers, with NaN round its input and sentinels round its output.
pub struct Call {
    input: wgpu::Buffer,
    output: wgpu::Buffer,
    exact: Vec<f64>,
}

impl Call {
    pub fn new(app: &App, input: &[f32], exact: Vec<f64>) -> Self {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let input = app.buffer(&[&[f32::NAN; MARGIN], input, &[f32::NAN; MARGIN]].concat(), usage);
        Self { input, output: app.buffer(&vec![SENTINEL; exact.len() + 2 * MARGIN], usage), exact }
    }

    /// No longer than it must be.
    pub fn input(&self) -> wgpu::BufferSlice<'_> {
        self.input.slice(4 * MARGIN as u64..self.input.size() - 4 * MARGIN as u64)
    }

    /// Longer than it must be.
    pub fn output(&self) -> wgpu::BufferSlice<'_> {
        self.output.slice(4 * MARGIN as u64..)
    }

    /// The farthest that any number is from the exact one, relative to their usual size. The sentinels must be intact.
    pub fn error(&self, app: &App) -> f64 {
        let all = app.read(&self.output);
        let (got, after) = all[MARGIN..].split_at(self.exact.len());
        assert!(all[..MARGIN].iter().chain(after).all(|&value| value == SENTINEL), "it wrote outside its output");
        assert!(got.iter().all(|value| value.is_finite()));
        let size = (self.exact.iter().map(|exact| exact * exact).sum::<f64>() / got.len() as f64).sqrt();
        got.iter().zip(&self.exact).map(|(&got, exact)| (f64::from(got) - exact).abs() / size).fold(0.0, f64::max)
    }

    pub fn check(&self, app: &App, tolerance: f64) {
        let error = self.error(app);
        assert!(error < tolerance, "an error of {error:e} in {} numbers", self.exact.len());
    }

    pub fn is_unwritten(&self, app: &App) -> bool {
        app.read(&self.output).iter().all(|&value| value == SENTINEL)
    }
}
