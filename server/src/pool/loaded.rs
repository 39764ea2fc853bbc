//! One model, from its opened file to its running worker.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use onecopy::diagnostics::Shape;
use onecopy::plan::{ContextChoice, DevicePlan};
use onecopy::{ChatTemplate, Error, Gguf, Header, Model, Options, Plan, Sampling, Tokenizer, frontend};
use onecopy_store::catalog::Entry;
use onecopy_store::model::family_number;

use super::worker::Worker;
use crate::failure::{Failure, Outcome};

/// What the program around the server supplies: it decides where models go and tells its user how they load.
pub trait ModelLoader: Send + Sync + 'static {
    /// The options to load with, which have the GPUs' free memory as of now, and why the first device was chosen.
    fn options(&self) -> Result<(Options, String)>;

    /// Loads a model, and gives up once `cancelled` is set. `reason` came with the options.
    fn load(&self, file: Gguf, options: &Options, reason: &str, cancelled: &AtomicBool) -> Result<Model>;
}

/// What a request asks of the way that its model is loaded: `num_ctx` and `num_gpu`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Placement {
    pub context: Option<usize>,
    pub gpu_layers: Option<usize>,
    /// The context if none is asked for: the server's, or the one that is stored under the model's name.
    pub usual_context: Option<usize>,
}

/// What a model would do better with more of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shortage {
    GpuMemory,
    AnyMemory,
}

/// A model whose file is open and has been checked. No other model is unloaded for one that has not got this far.
pub struct Opened {
    name: String,
    file: Gguf,
    tokenizer: Tokenizer,
    template: Outcome<Option<ChatTemplate>>,
    asked: Placement,
}

impl Opened {
    pub fn new(entry: &Entry, asked: Placement) -> Result<Self> {
        let (file, preset) = entry.model.open()?;
        let tokenizer = frontend::runnable(file.header())?;
        tokenizer.warnings().iter().chain(&preset.warnings).for_each(|line| log::warn!("{line}"));
        preset.unused.iter().for_each(|unused| log::info!("{}: {unused}", entry.name));
        Sampling::of_file(file.header().metadata()).1.iter().for_each(|line| log::warn!("{line}"));
        // Raw prompts and embeddings need no template, so a broken one fails only chats.
        let template = frontend::chat_template(file.header(), &tokenizer).map_err(Failure::from).map(|found| {
            let (template, built_in) = found?;
            built_in.inspect(|name| log::info!("{} has no chat template, so {name} is used", entry.name));
            Some(template)
        });
        Ok(Self { name: entry.name.clone(), file, tokenizer, template, asked })
    }

    /// The loader's options, with what the request asks for in their place.
    fn options(&self, loader: &dyn ModelLoader, asked: Placement) -> Result<(Options, String)> {
        let (mut options, reason) = loader.options()?;
        let context = asked.context.or(asked.usual_context);
        options.context = context.map(|context| context.min(trained_context(self.file.header())));
        // Clients send `num_gpu` whatever the machine has.
        options.gpu_layers = asked.gpu_layers.filter(|_| !options.gpus.is_empty()).or(options.gpu_layers);
        Ok((options, reason))
    }

    /// Fails if it could not be loaded even with the models of these plans gone.
    pub fn check(&self, loader: &dyn ModelLoader, loaded: &[Plan], sessions: usize) -> Result<()> {
        let (options, reason) = self.options(loader, self.asked)?;
        let planned = onecopy::plan_without(self.file.header(), &options, loaded, sessions);
        Ok(planned.map(drop).map_err(|error| frontend::explain(error, &options, &reason))?)
    }

    /// Whether unloading another model could give this one a better plan.
    pub fn shortage(&self, loader: &dyn ModelLoader) -> Result<Option<Shortage>> {
        let (options, _) = self.options(loader, self.asked)?;
        let plan = match onecopy::plan(self.file.header(), &options) {
            Err(Error::DoesNotFit(_)) => return Ok(Some(Shortage::AnyMemory)),
            plan => plan?,
        };
        let cpu = plan.devices.iter().find(|device| device.index.is_none());
        let only_pinned =
            |cpu: &DevicePlan| cpu.layers.is_empty() && (1..=options.cpu_expert_layers).contains(&cpu.experts.end);
        let is_as_asked = options.gpu_layers.is_some() || cpu.is_some_and(only_pinned);
        let is_split = !is_as_asked && plan.overflow.is_some_and(|overflow| overflow.device_that_fits.is_none());
        let lack = if options.gpus.is_empty() { Shortage::AnyMemory } else { Shortage::GpuMemory };
        Ok((is_split || plan.context_choice == ContextChoice::Shortened).then_some(lack))
    }

    pub fn load(
        self,
        loader: &dyn ModelLoader,
        cancelled: &AtomicBool,
        start: impl FnOnce(&Model) -> Result<Worker>,
    ) -> Result<Loaded> {
        let (unasked, _) = self.options(loader, Placement { context: None, usual_context: None, ..self.asked })?;
        let default_context = onecopy::plan(self.file.header(), &unasked).map_or(0, |plan| plan.context);
        let (options, reason) = self.options(loader, self.asked)?;
        log::info!("loading {}", self.name);
        let model = loader.load(self.file, &options, &reason, cancelled)?;
        let worker = start(&model)?;
        let Self { tokenizer, template, .. } = self;
        let has_gpu = !options.gpus.is_empty();
        Ok(Loaded { worker, model, tokenizer, template, default_context, has_gpu })
    }
}

/// A model that is ready for requests. Dropping it waits for the worker, and frees the memory.
pub struct Loaded {
    pub worker: Worker,
    pub model: Model,
    pub tokenizer: Tokenizer,
    pub template: Outcome<Option<ChatTemplate>>,
    /// The context that the planner would have given it.
    default_context: usize,
    has_gpu: bool,
}

impl Loaded {
    /// A request that names no context takes a longer one than usual, which saves a reload, but not a shorter one.
    pub fn suits(&self, asked: Placement) -> bool {
        let plan = self.model.plan();
        let trained = trained_context(self.model.header());
        let context_suits = match (asked.context, asked.usual_context) {
            (Some(context), _) => plan.context == context.min(trained),
            (None, Some(usual)) => plan.context >= usual.min(trained),
            (None, None) => plan.context_choice != ContextChoice::Asked || plan.context >= self.default_context,
        };
        let on_gpus: usize = plan.devices.iter().filter(|each| each.index.is_some()).map(|gpu| gpu.layers.len()).sum();
        context_suits && asked.gpu_layers.is_none_or(|layers| !self.has_gpu || layers.min(plan.layers) == on_gpus)
    }

    pub fn warn_if_unwritable(&self, texts: impl IntoIterator<Item: AsRef<str>>) {
        frontend::unwritable_warning(&self.tokenizer, texts).inspect(|warning| log::warn!("{warning}"));
    }

    /// What the plan gives the CPU, if that computes anything.
    pub fn cpu_bytes(&self) -> u64 {
        let devices = self.model.plan().devices.iter();
        devices.filter(|device| device.index.is_none() && device.computes()).map(|cpu| cpu.bytes.total()).sum()
    }
}

/// Succeeds if there are still `count` GPUs, and each can be opened and takes the weights of a tiny model.
pub fn probe_gpus(loader: &dyn ModelLoader, count: usize) -> Result<()> {
    let (gpus, mut shape) = (loader.options()?.0.gpus, Shape::LLAMA_1B);
    ensure!(gpus.len() >= count, "there were {count} GPUs, and {} can be found", gpus.len());
    (shape.layers, shape.width, shape.hidden, shape.heads, shape.kv_heads, shape.vocabulary) = (1, 256, 256, 4, 2, 256);
    for gpu in gpus {
        let mut options = Options::default();
        (options.gpus, options.context, options.spill, options.tune) = (vec![gpu], Some(64), false, false);
        Model::load(shape.build()?, &options, |_| ControlFlow::Continue(()))?;
    }
    Ok(())
}

fn trained_context(header: &Header) -> usize {
    family_number(header, "context_length").unwrap_or(usize::MAX)
}
