//! What `index.html` calls: it opens the browser's GPU, streams a model onto it, and chats.

#![cfg(target_family = "wasm")]

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use js_sys::{Function, Uint8Array};
use onecopy::device::{Gpu, wishes};
use onecopy::{Chat, LoadEvent, Message, Model, Options, wgpu};
use wasm_bindgen::prelude::*;
use wasm_streams::ReadableStream;

/// WebGPU does not say how much memory a GPU has, so this is only a ceiling. The browser refuses what is not there.
const BUDGET: u64 = 8 << 30;
/// The GPU's work in each poll. The page shares that GPU, so more would make it stutter.
const ALLOWANCE: Duration = Duration::from_millis(12);

/// The browser's GPU.
#[wasm_bindgen]
pub struct Device(Gpu);

#[wasm_bindgen]
impl Device {
    /// Opens the fastest one.
    pub async fn open() -> Result<Self, JsError> {
        console_error_panic_hook::set_once();
        let fastest = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = wgpu::Instance::default().request_adapter(&fastest).await?;
        let wishes = wishes(&adapter);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wishes.features,
            required_limits: wishes.limits,
            ..Default::default()
        };
        let (device, queue) = adapter.request_device(&descriptor).await?;
        Ok(Self(Gpu::adopt(&adapter, &device, &queue, BUDGET)?))
    }

    /// False if the browser imitates a GPU on the CPU.
    #[wasm_bindgen(getter, js_name = isHardware)]
    pub fn is_hardware(&self) -> bool {
        self.0.info().is_hardware()
    }

    /// Loads a GGUF file. `progress` is called with the share that has been read, from 0 to 1.
    pub async fn load(
        &self,
        file: wasm_streams::readable::sys::ReadableStream,
        progress: Function,
    ) -> Result<Conversation, JsError> {
        let chunks = ReadableStream::from_raw(file).into_stream().map(|chunk| match chunk {
            Ok(bytes) => Ok(Uint8Array::from(bytes).to_vec()),
            Err(error) => Err(io::Error::other(String::from(js_sys::Error::from(error).message()))),
        });
        let mut options = Options::default();
        options.gpus = vec![self.0.clone()];
        let events = |event: LoadEvent<'_>| {
            if let LoadEvent::Progress { done, total, .. } = event {
                let _ = progress.call1(&JsValue::NULL, &(done as f64 / total as f64).into());
            }
            ControlFlow::Continue(())
        };
        Ok(Conversation(Model::load_stream(chunks.into_async_read(), &options, events).await?.chat()?))
    }
}

/// A chat with a loaded model.
#[wasm_bindgen]
pub struct Conversation(Chat);

#[wasm_bindgen]
impl Conversation {
    /// Starts the reply to `text`, of at most `limit` tokens.
    pub fn send(&mut self, text: String, temperature: f32, limit: usize) -> Result<(), JsError> {
        self.0.sampling.temperature = temperature;
        self.0.sampling.seed = (js_sys::Math::random() * 2f64.powi(53)) as u64;
        self.0.limit = limit;
        Ok(self.0.send(Message::user(text))?)
    }

    /// Returns what the reasoning and the answer have gained since the last call. It never waits.
    pub fn poll(&mut self) -> Result<Vec<String>, JsError> {
        let news = self.0.poll(ALLOWANCE)?;
        Ok(vec![news.reasoning, news.answer])
    }

    /// Whether a reply is under way.
    #[wasm_bindgen(getter, js_name = isWriting)]
    pub fn is_writing(&self) -> bool {
        self.0.is_writing()
    }

    /// Ends the reply where it is.
    pub fn stop(&mut self) {
        self.0.stop();
    }

    /// Starts again with no messages.
    pub fn clear(&mut self) {
        self.0.stop();
        self.0.messages.clear();
    }
}
