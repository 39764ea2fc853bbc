use std::path::PathBuf;
use std::sync::Arc;

use crate::device::{Gpu, Visibility, choose};
use crate::program::MAX_CONTEXT;
use crate::{CacheType, Error, Gguf, MatmulStyle, Result};

/// The largest batch. A step's tokens are one side of its kernels' grids, which devices limit.
const MAX_BATCH: usize = 4096;
const MAX_THREADS: usize = 1024;

/// What guesses the next few tokens, so that one pass over the weights can yield several. The text is the same with any.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Draft {
    /// The lookup, and the draft block in the model's own file if it has one.
    #[default]
    Auto,
    /// Each token takes a pass.
    Off,
    /// What followed the same tokens earlier in the text. It takes no memory.
    Lookup,
    /// The lookup and this file: Qwen3.5's draft block, Gemma 4's assistant, or a small model with the same vocabulary.
    /// A load fails if it does not match.
    Model(Arc<Gguf>),
}

/// Where a model's vision tower comes from. It takes no memory until an image comes.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Projector {
    /// The model's own file, if that has one, as most of Ollama's do.
    #[default]
    Auto,
    /// Images are refused.
    Off,
    /// This `mmproj` file. A load fails if it does not match.
    File(Arc<Gguf>),
}

/// Where and how to load a model.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The GPUs to use, best first: see [`crate::device::choose`]. With none, the CPU does everything.
    pub gpus: Vec<Gpu>,
    /// The most tokens in each session, which reserves room for them all.
    ///
    /// By default memory is taken as it fills, up to the model's own limit or to what fits. Layers leave a GPU only to
    /// make room for the first 4,096 tokens.
    pub context: Option<usize>,
    /// Whether a `context` is only what is reserved, so that the limit is still the default one if that is more.
    #[doc(hidden)]
    pub outgrows_context: bool,
    /// The most tokens in one step. An encoder takes a text whole, so its steps are as long as its context, and Gemma
    /// an image, so its steps hold one.
    pub batch: usize,
    /// How the KV cache is stored.
    pub cache_type: CacheType,
    /// Put exactly this many layers on GPUs (all, if the model has fewer), and not as many as fit. They go whole,
    /// with their experts.
    pub gpu_layers: Option<usize>,
    /// Keep the experts of this many of the first layers on the CPU, whatever else is asked and whatever would fit.
    pub cpu_expert_layers: usize,
    /// Whether layers or experts that do not fit on the GPUs may run on the CPU.
    pub spill: bool,
    /// The best GPU prefills layers and experts that the CPU holds, once a batch is long enough for each of their
    /// weights to serve this many tokens. The default is 16, or never on a software device. `usize::MAX` is never.
    pub stream_tokens: Option<usize>,
    /// The share of each pool of memory to leave free.
    pub headroom: f64,
    /// The bytes to leave free on each GPU beside that, as Ollama's `OLLAMA_GPU_OVERHEAD` asks.
    #[doc(hidden)]
    pub gpu_overhead: u64,
    /// How many threads run the layers on the CPU. The default is one for each physical core.
    pub threads: Option<usize>,
    /// What speculates. How deep it does follows from measurements, down to not at all.
    pub draft: Draft,
    /// What looks at images.
    pub projector: Projector,
    /// The most tokens that an image becomes. Fewer are faster, and show less. The default is the model's own. A tower
    /// may have a lower limit, and Gemma 3 always takes 256.
    pub image_tokens: Option<usize>,
    /// Whether to check each kernel on its first use on a GPU, and time its variants. Otherwise they are chosen by
    /// rule from the device's features, nothing is read from or written to `tuning_folder`, the depth of
    /// speculation follows acceptance alone, and no GPU is found to be [slower than the CPU](crate::Plan::slower_than_cpu).
    pub tune: bool,
    /// Where to remember the tuning and the compiled kernels. With none, every load tunes again.
    pub tuning_folder: Option<PathBuf>,
    /// A folder in which prefixes are kept over restarts, and the most bytes that it may hold.
    #[doc(hidden)]
    pub prompt_cache: Option<(PathBuf, u64)>,
    /// The arithmetic of prefill on GPUs, in place of the fastest.
    pub matmul: Option<MatmulStyle>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            gpus: Vec::new(),
            context: None,
            outgrows_context: false,
            batch: 512,
            cache_type: CacheType::default(),
            gpu_layers: None,
            cpu_expert_layers: 0,
            spill: true,
            stream_tokens: None,
            headroom: 0.03,
            gpu_overhead: 0,
            threads: None,
            draft: Draft::Auto,
            projector: Projector::Auto,
            image_tokens: None,
            tune: true,
            tuning_folder: None,
            prompt_cache: None,
            matmul: None,
        }
    }
}

impl Options {
    /// The defaults, on `devices`: `"auto"`, `"gpu"`, `"cpu"`, or any list that [`choose`] takes.
    ///
    /// `"auto"` is the CPU if there is no hardware GPU. To tell your user why, call [`choose`] yourself.
    pub fn on(devices: &str) -> Result<Self> {
        Ok(Self { gpus: choose(devices, &Visibility::default())?.gpus, ..Self::default() })
    }

    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        let counts = [
            ("context", self.context, MAX_CONTEXT),
            ("batch", Some(self.batch), MAX_BATCH),
            ("thread count", self.threads, MAX_THREADS),
            ("number of tokens in an image", self.image_tokens, MAX_BATCH),
        ];
        for (name, count, most) in counts {
            if let Some(count) = count.filter(|count| !(1..=most).contains(count)) {
                return Err(Error::InvalidOption(format!("the {name} is {count}; it must be from 1 to {most}")));
            }
        }
        if !(0.0..1.0).contains(&self.headroom) {
            let percent = self.headroom * 100.0;
            return Err(Error::InvalidOption(format!(
                "the headroom is {percent}%; it must be at least 0% and under 100%"
            )));
        }
        Ok(())
    }
}
