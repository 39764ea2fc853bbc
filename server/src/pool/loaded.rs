//! One model, from its opened file to its running worker.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use onecopy::diagnostics::Shape;
use onecopy::plan::{ContextChoice, DevicePlan};
use onecopy::{Error, Gguf, Header, Model, Options, Plan, Sampling, Tokenizer, frontend};
use onecopy_store::catalog::Entry;

use super::companions::Companions;
use super::templates::Templates;
use super::worker::Worker;

/// What the program around the server supplies: it decides where models go and tells its user how they load.
pub trait ModelLoader: Send + Sync + 'static {
    /// The options to load with, which have the GPUs' free memory as of now, and why the first device was chosen.
    fn options(&self) -> Result<(Options, String)>;

    /// Loads a model, and gives up once `cancelled` is set. `reason` came with the options.
    fn load(&self, file: Gguf, options: &Options, reason: &str, cancelled: &AtomicBool) -> Result<Model>;
}

/// What a request asks of the way that its model is loaded.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Placement {
    /// Ollama's `num_gpu`.
    pub gpu_layers: Option<usize>,
    /// The context to reserve: the server's, or the one that is stored under the model's name.
    pub usual_context: Option<usize>,
    /// The tokens that must fit, even if other models have to go. No layer leaves a GPU for them.
    pub needed_context: usize,
}

impl Placement {
    /// The loader's options for a model with this `header`, with what is asked in their place.
    pub fn options(
        self,
        loader: &dyn ModelLoader,
        header: &Header,
        companions: &Companions,
    ) -> Result<(Options, String)> {
        let (options, reason) = loader.options()?;
        let mut options = companions.apply(options);
        options.context =
            self.usual_context.zip(frontend::model_context(header).ok()).map(|(usual, most)| usual.min(most));
        // A request's `num_ctx` may be more than the usual context.
        options.outgrows_context = true;
        // Clients send `num_gpu` whatever the machine has.
        options.gpu_layers = self.gpu_layers.filter(|_| !options.gpus.is_empty()).or(options.gpu_layers);
        Ok((options, reason))
    }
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
    asked: Placement,
    companions: Companions,
}

impl Opened {
    pub fn new(entry: &Entry, asked: Placement, companions: &Companions) -> Result<Self> {
        let (file, preset) = entry.model.open()?;
        let tokenizer = frontend::runnable(file.header())?;
        let (companions, warnings) = companions.for_model(file.header(), &preset);
        tokenizer.warnings().iter().chain(&preset.warnings).chain(&warnings).for_each(|line| log::warn!("{line}"));
        preset.unused.iter().for_each(|unused| log::info!("{}: {unused}", entry.name));
        Sampling::of_file(file.header().metadata()).1.iter().for_each(|line| log::warn!("{line}"));
        Ok(Self { name: entry.name.clone(), file, tokenizer, asked, companions })
    }

    /// Fails if it could not be loaded even with the models of these plans gone.
    pub fn check(&self, loader: &dyn ModelLoader, loaded: &[Plan]) -> Result<()> {
        plan_alone(loader, self.file.header(), self.asked, &self.companions, loaded).map(drop)
    }

    /// Whether unloading another model could give this one a better plan.
    pub fn shortage(&self, loader: &dyn ModelLoader) -> Result<Option<Shortage>> {
        let (options, _) = self.asked.options(loader, self.file.header(), &self.companions)?;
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
        if plan.context < self.asked.needed_context {
            return Ok(Some(Shortage::AnyMemory));
        }
        Ok((is_split || plan.context_choice == ContextChoice::Shortened).then_some(lack))
    }

    pub fn load(
        self,
        loader: &dyn ModelLoader,
        cancelled: &AtomicBool,
        start: impl FnOnce(&Model) -> Result<Worker>,
    ) -> Result<Loaded> {
        let (options, reason) = self.asked.options(loader, self.file.header(), &self.companions)?;
        log::info!("loading {}", self.name);
        let model = loader.load(self.file, &options, &reason, cancelled)?;
        let worker = start(&model)?;
        let (tokenizer, companions) =
            (self.companions.vision.tokenizer(self.tokenizer, model.header())?, self.companions);
        let has_gpu = !options.gpus.is_empty();
        Ok(Loaded { worker, model, tokenizer, templates: Templates::default(), companions, has_gpu })
    }
}

/// A model that is ready for requests. Dropping it waits for the worker, and frees the memory.
pub struct Loaded {
    pub worker: Worker,
    pub model: Model,
    pub tokenizer: Tokenizer,
    pub(super) templates: Templates,
    pub companions: Companions,
    has_gpu: bool,
}

impl Loaded {
    /// Whether it serves as it is. A request's `num_ctx` is only a limit, and so has no say.
    pub fn suits(&self, asked: Placement) -> bool {
        let plan = self.model.plan();
        let context_suits = asked.usual_context.is_none_or(|usual| plan.context >= usual.min(plan.model_context))
            && (asked.needed_context == 0 || self.model.context_that_fits() >= asked.needed_context);
        let on_gpus: usize = plan.devices.iter().filter(|each| each.index.is_some()).map(|gpu| gpu.layers.len()).sum();
        context_suits && asked.gpu_layers.is_none_or(|layers| !self.has_gpu || layers.min(plan.layers) == on_gpus)
    }

    pub fn warn_if_unwritable(&self, texts: impl IntoIterator<Item: AsRef<str>>) {
        frontend::unwritable_warning(&self.tokenizer, texts).inspect(|warning| log::warn!("{warning}"));
    }

    /// What the CPU holds, if it computes anything.
    pub fn cpu_bytes(&self) -> u64 {
        let computes = self.model.plan().devices.iter().any(|device| device.index.is_none() && device.computes());
        if computes { self.model.cpu_bytes() } else { 0 }
    }
}

/// The plan that a model would have if those with the `loaded` plans were gone.
pub fn plan_alone(
    loader: &dyn ModelLoader,
    header: &Header,
    asked: Placement,
    companions: &Companions,
    loaded: &[Plan],
) -> Result<Plan> {
    let (options, reason) = asked.options(loader, header, companions)?;
    let planned = onecopy::plan_without(header, &options, loaded, 1);
    Ok(planned.map_err(|error| frontend::explain(error, &options, &reason))?)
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
