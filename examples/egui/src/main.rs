//! A chat window. The model runs on eframe's own device, a slice in each frame.
//!
//! `cargo run -- MODEL.gguf [MILLISECONDS]`

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use eframe::egui::{self, Button, CentralPanel, Key, Panel, RichText, ScrollArea, TextEdit, Ui};
use eframe::egui_wgpu::{RenderState, WgpuSetupCreateNew};
use onecopy::device::{Gpu, wishes};
use onecopy::{Chat, Loading, Message, Options, Role, wgpu};

/// The most that the model may take of the device's memory.
const BUDGET: u64 = 4 << 30;

#[derive(Default)]
struct App {
    /// The model's share of each frame.
    allowance: Duration,
    loading: Option<Loading>,
    chat: Option<Chat>,
    input: String,
    error: Option<onecopy::Error>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: onecopy-egui MODEL.gguf [MILLISECONDS]")?;
    let allowance = Duration::from_millis(arguments.next().map_or(Ok(4), |text| text.parse())?);

    // eframe's own choice of device would do, but onecopy's wishes make it faster and allow larger models.
    let mut setup = WgpuSetupCreateNew::without_display_handle();
    setup.device_descriptor = Arc::new(|adapter| {
        let wishes = wishes(adapter);
        wgpu::DeviceDescriptor {
            required_features: wishes.features,
            required_limits: wishes.limits,
            ..Default::default()
        }
    });
    let mut options = eframe::NativeOptions::default();
    options.wgpu_options.wgpu_setup = setup.into();
    options.viewport.inner_size = Some(egui::vec2(520.0, 450.0));

    let create = |context: &eframe::CreationContext<'_>| {
        let mut app = App { allowance, ..App::default() };
        match load(&model, context.wgpu_render_state.as_ref().ok_or("eframe is not drawing with wgpu")?) {
            Ok(loading) => app.loading = Some(loading),
            Err(error) => app.error = Some(error),
        }
        Ok(Box::new(app) as _)
    };
    Ok(eframe::run_native("onecopy in egui", options, Box::new(create))?)
}

fn load(model: &str, eframe: &RenderState) -> onecopy::Result<Loading> {
    let mut options = Options::default();
    options.gpus = vec![Gpu::adopt(&eframe.adapter, &eframe.device, &eframe.queue, BUDGET)?];
    // An app would name its own cache folder. With none, every load tunes the kernels again.
    options.tuning_folder = Some(concat!(env!("CARGO_MANIFEST_DIR"), "/target/tuning").into());
    // A cache that grew would pause the reply, and layers on the CPU would lengthen frames.
    (options.context, options.spill) = (Some(4096), false);
    Ok(Loading::open(model, &options))
}

impl eframe::App for App {
    // eframe calls this before each frame, and also while the window is hidden.
    fn logic(&mut self, context: &egui::Context, _: &mut eframe::Frame) {
        if let Err(error) = self.work() {
            eprintln!("error: {error}");
            (self.loading, self.error) = (None, Some(error));
        }
        if self.loading.is_some() || self.chat.as_ref().is_some_and(Chat::is_writing) {
            context.request_repaint();
        }
    }

    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        Panel::bottom("controls").show(ui, |ui| {
            ui.add_space(6.0);
            if let Some(error) = &self.error {
                ui.colored_label(ui.visuals().error_fg_color, error.to_string());
            }
            ui.horizontal(|ui| self.controls(ui));
            ui.add_space(4.0);
        });
        CentralPanel::default().show(ui, |ui| {
            ScrollArea::vertical().auto_shrink(false).stick_to_bottom(true).show(ui, |ui| {
                let Some(chat) = &self.chat else { return };
                for message in &chat.messages {
                    show_turn(ui, message.role, &message.reasoning, &message.content);
                }
                if let Some(reply) = chat.reply_so_far() {
                    show_turn(ui, Role::Assistant, &reply.reasoning, &reply.answer);
                    ui.spinner();
                }
            });
        });
    }
}

impl App {
    /// Gives the model its share of this frame.
    fn work(&mut self) -> onecopy::Result<()> {
        if let Some(loading) = &mut self.loading
            && let Some(model) = loading.poll(self.allowance)?
        {
            eprintln!("Loaded the model");
            (self.loading, self.chat) = (None, Some(model.chat()?));
        }
        if let Some(chat) = self.chat.as_mut().filter(|chat| chat.is_writing()) {
            chat.poll(self.allowance)?;
            if let Some(summary) = chat.summary() {
                eprintln!("{summary}");
            }
        }
        Ok(())
    }

    fn controls(&mut self, ui: &mut Ui) {
        if let Some(loading) = &self.loading {
            ui.spinner();
            ui.label(loading.status().to_string());
        }
        let Some(chat) = &mut self.chat else { return };
        if ui.button("New chat").clicked() {
            chat.stop();
            chat.messages.clear();
            self.error = None;
        }
        if ui.add_enabled(chat.is_writing(), Button::new("Stop")).clicked() {
            chat.stop();
        }
        let can_send = !self.input.trim().is_empty();
        let clicked = ui.add_enabled(can_send, Button::new("Send")).clicked();
        let field =
            ui.add(TextEdit::singleline(&mut self.input).hint_text("Ask anything").desired_width(f32::INFINITY));
        let entered = field.lost_focus() && ui.input(|input| input.key_pressed(Key::Enter));
        if can_send && (clicked || entered) {
            // A message that is refused, as when the context is full, stays in the field.
            self.error = chat.send(Message::user(&self.input)).map(|()| self.input.clear()).err();
            ui.request_repaint();
        }
        if ui.memory(|memory| memory.focused().is_none()) {
            field.request_focus();
        }
    }
}

fn show_turn(ui: &mut Ui, role: Role, reasoning: &str, text: &str) {
    ui.add_space(8.0);
    ui.strong(if role == Role::User { "You" } else { "Model" });
    if !reasoning.is_empty() {
        ui.label(RichText::new(reasoning).weak());
    }
    ui.label(text);
}
