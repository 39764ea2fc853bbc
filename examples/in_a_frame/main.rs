//! A window that animates while a model generates, on one device. It closes when the answer ends, and reports its
//! frames.
//!
//! `cargo run --release -p in_a_frame -- MODEL.gguf [MILLISECONDS] [PROMPT]`

mod scene;

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use onecopy::device::{Gpu, wishes};
use onecopy::{Chat, Loading, Message, Options, wgpu};
use winit::application::ApplicationHandler;
use winit::event::WindowEvent;
use winit::event_loop::{ActiveEventLoop, EventLoop};
use winit::window::{Window, WindowId};

use crate::scene::Scene;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The most that the model may take of the device's memory.
const BUDGET: u64 = 6 << 30;
/// How many frames are drawn between loading and asking, to learn what drawing takes alone.
const IDLE_FRAMES: usize = 100;

struct Settings {
    model: String,
    allowance: Duration,
    prompt: String,
}

struct App {
    window: Arc<Window>,
    scene: Scene,
    loading: Option<Loading>,
    chat: Option<Chat>,
    text: String,
    /// Each frame's time since the model was loaded.
    frames: Vec<Duration>,
    last_frame: Instant,
}

impl App {
    fn new(events: &ActiveEventLoop, settings: &Settings) -> Result<Self> {
        let attributes = Window::default_attributes().with_title("onecopy").with_inner_size(Scene::SIZE);
        let window = Arc::new(events.create_window(attributes.with_resizable(false))?);
        let instance = wgpu::Instance::default();
        let surface = instance.create_surface(window.clone())?;
        let request = wgpu::RequestAdapterOptions { compatible_surface: Some(&surface), ..Default::default() };
        let adapter = pollster::block_on(instance.request_adapter(&request))?;

        // The app opens its one device as it always did, with whatever of onecopy's wishes it cares to grant.
        let wishes = wishes(&adapter);
        let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: wishes.features,
            required_limits: wishes.limits,
            ..Default::default()
        }))?;
        let mut options = Options::default();
        options.gpus = vec![Gpu::adopt(&adapter, &device, &queue, BUDGET)?];
        (options.context, options.spill) = (Some(2048), false);

        Ok(Self {
            scene: Scene::new(&adapter, device, queue, surface, window.inner_size())?,
            window,
            loading: Some(Loading::open(&settings.model, &options)),
            chat: None,
            text: format!("Loading onto {}...", adapter.get_info().name),
            frames: Vec::new(),
            last_frame: Instant::now(),
        })
    }

    /// Returns whether there is more to do.
    fn frame(&mut self, settings: &Settings) -> Result<bool> {
        let drawn = self.scene.draw(&self.text, &self.frames, settings.allowance)?;
        if let Some(chat) = &mut self.chat {
            if self.frames.len() == IDLE_FRAMES {
                chat.limit = 200;
                chat.send(Message::user(&settings.prompt))?;
                self.text.clear();
            }
            // This one call is all that the model needs of a frame.
            let part = chat.poll(settings.allowance)?;
            self.text.extend([part.reasoning, part.answer]);
        }
        // This wait only makes a frame's time include the GPU's: its drawing came after the last frame's share of the
        // model.
        self.scene.wait_for(drawn)?;
        let time = std::mem::replace(&mut self.last_frame, Instant::now()).elapsed();
        self.frames.extend(self.chat.is_some().then_some(time));

        if let Some(loading) = &mut self.loading
            && let Some(model) = loading.poll(settings.allowance)?
        {
            (self.loading, self.chat) = (None, Some(model.chat()?));
        }
        Ok(self.frames.len() <= IDLE_FRAMES || self.chat.as_ref().is_some_and(Chat::is_writing))
    }

    fn report(&mut self, allowance: Duration) {
        let Some(summary) = self.chat.as_ref().and_then(Chat::summary) else { return };
        let (idle, busy) = self.frames.split_at_mut(IDLE_FRAMES);
        let percentile =
            |times: &mut [Duration], share: usize| *times.select_nth_unstable((times.len() - 1) * share / 100).1;
        let drawing = percentile(idle, 50);
        let within = busy.iter().filter(|&&time| time < 2 * allowance + drawing).count();
        println!("{}", self.text.escape_debug());
        println!("read {} tokens in {:.1?}", summary.prompt_tokens, summary.prefill);
        println!("wrote {} in {:.1?}", summary.written.len(), summary.decode);
        println!("drawing alone: {drawing:.1?} a frame");
        let [median, slow, slowest] = [50, 99, 100].map(|share| percentile(busy, share));
        println!(
            "with {allowance:?} for the model: median {median:.1?}, 99th percentile {slow:.1?}, slowest {slowest:.1?}"
        );
        println!("{within} of {} frames took under twice the allowance plus the drawing", busy.len());
    }
}

struct Handler {
    settings: Settings,
    /// The app, which is `None` until there can be a window.
    app: Option<Result<App>>,
}

impl ApplicationHandler for Handler {
    fn resumed(&mut self, events: &ActiveEventLoop) {
        match self.app.get_or_insert_with(|| App::new(events, &self.settings)) {
            Ok(app) => app.window.request_redraw(),
            Err(_) => events.exit(),
        }
    }

    fn window_event(&mut self, events: &ActiveEventLoop, _: WindowId, event: WindowEvent) {
        let Some(Ok(app)) = &mut self.app else { return };
        match event {
            WindowEvent::RedrawRequested => match app.frame(&self.settings) {
                Ok(true) => app.window.request_redraw(),
                Ok(false) => events.exit(),
                Err(error) => {
                    self.app = Some(Err(error));
                    events.exit();
                }
            },
            WindowEvent::CloseRequested => events.exit(),
            _ => {}
        }
    }

    // A surface must go before its display does.
    fn exiting(&mut self, _: &ActiveEventLoop) {
        if let Some(Ok(mut app)) = self.app.take_if(|app| app.is_ok()) {
            app.report(self.settings.allowance);
        }
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let settings = Settings {
        model: arguments.next().ok_or("usage: in_a_frame MODEL.gguf [MILLISECONDS] [PROMPT]")?,
        allowance: Duration::from_millis(arguments.next().map_or(Ok(4), |milliseconds| milliseconds.parse())?),
        prompt: arguments.next().unwrap_or("Tell a short story about a lighthouse.".into()),
    };
    let mut handler = Handler { settings, app: None };
    EventLoop::new()?.run_app(&mut handler)?;
    handler.app.transpose().map(drop)
}
