//! The app's own drawing, which knows nothing of the model: some text, a chart of frame times, and a ring that turns.

use std::time::{Duration, Instant};

use font8x8::legacy::BASIC_LEGACY;
use onecopy::wgpu::{self, CurrentSurfaceTexture};
use winit::dpi::PhysicalSize;

use crate::Result;

const COLUMNS: usize = 76;
const LINES: usize = 16;
const BARS: usize = 128;

/// `Scene` in `scene.wgsl`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Contents {
    seconds: f32,
    /// Frame times, in allowances.
    bars: [f32; BARS],
    /// Each character's eight rows of eight pixels.
    glyphs: [[[u8; 8]; COLUMNS]; LINES],
}

pub struct Scene {
    device: wgpu::Device,
    queue: wgpu::Queue,
    surface: wgpu::Surface<'static>,
    configuration: wgpu::SurfaceConfiguration,
    pipeline: wgpu::RenderPipeline,
    contents: wgpu::Buffer,
    group: wgpu::BindGroup,
    started: Instant,
}

impl Scene {
    pub const SIZE: PhysicalSize<u32> = PhysicalSize::new(640, 400);

    pub fn new(
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
        surface: wgpu::Surface<'static>,
        size: PhysicalSize<u32>,
    ) -> Result<Self> {
        let configuration = surface.get_default_config(adapter, size.width, size.height).ok_or("it cannot present")?;
        surface.configure(&device, &configuration);
        let module = &device.create_shader_module(wgpu::include_wgsl!("scene.wgsl"));
        let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                targets: &[Some(configuration.format.into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        let contents = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: size_of::<Contents>() as u64,
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: contents.as_entire_binding() }],
        });
        Ok(Self { device, queue, surface, configuration, pipeline, contents, group, started: Instant::now() })
    }

    /// Draws and presents a frame, unless the window cannot take one now.
    pub fn draw(&self, text: &str, frames: &[Duration], allowance: Duration) -> Result<Option<wgpu::SubmissionIndex>> {
        let target = match self.surface.get_current_texture() {
            CurrentSurfaceTexture::Success(target) | CurrentSurfaceTexture::Suboptimal(target) => target,
            CurrentSurfaceTexture::Lost | CurrentSurfaceTexture::Validation => return Err("the window is lost".into()),
            _ => {
                self.surface.configure(&self.device, &self.configuration);
                return Ok(None);
            }
        };
        let mut contents = Contents { seconds: self.started.elapsed().as_secs_f32(), ..bytemuck::Zeroable::zeroed() };
        for (bar, time) in contents.bars.iter_mut().rev().zip(frames.iter().rev()) {
            *bar = time.div_duration_f32(allowance);
        }
        let lines = wrap(text);
        for (glyphs, line) in contents.glyphs.iter_mut().zip(&lines[lines.len().saturating_sub(LINES)..]) {
            for (glyph, character) in glyphs.iter_mut().zip(line.chars()) {
                *glyph = *BASIC_LEGACY.get(character as usize).unwrap_or(&BASIC_LEGACY[usize::from(b'?')]);
            }
        }
        self.queue.write_buffer(&self.contents, 0, bytemuck::bytes_of(&contents));

        let mut encoder = self.device.create_command_encoder(&Default::default());
        let view = &target.texture.create_view(&Default::default());
        let attachment =
            wgpu::RenderPassColorAttachment { view, depth_slice: None, resolve_target: None, ops: Default::default() };
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(attachment)],
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.draw(0..3, 0..1);
        drop(pass);
        let drawn = self.queue.submit([encoder.finish()]);
        self.queue.present(target);
        Ok(drawn)
    }

    pub fn wait_for(&self, drawn: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.device.poll(wgpu::PollType::Wait { submission_index: drawn, timeout: None })?;
        Ok(())
    }
}

fn wrap(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.lines() {
        let mut line = String::new();
        for word in paragraph.split_inclusive(' ') {
            if line.len() + word.len() > COLUMNS {
                lines.push(std::mem::take(&mut line));
            }
            line += word;
        }
        lines.push(line);
    }
    lines
}
