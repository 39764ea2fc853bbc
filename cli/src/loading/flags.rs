//! The flags of every command that loads or plans a model.

use std::num::ParseIntError;

use anyhow::Result;
use clap::ArgAction;
use onecopy::device::Choice;
use onecopy::frontend::Vision;
use onecopy::{CacheType, Draft, Header, MatmulStyle, Options, Projector, frontend};
use onecopy_store::model::Preset;

use crate::arguments::OrDefault;
use crate::choice::DeviceArgs;
use crate::store::{self, cache_folder};
use crate::text::note;

/// The flags that take lists in `bench`. Elsewhere each has at most one value.
pub const SWEPT_FLAGS: [&str; 5] = ["batch", "cache_type", "gpu_layers", "n_cpu_moe", "threads"];

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Placement")]
pub struct ModelArgs {
    #[command(flatten)]
    pub devices: DeviceArgs,
    /// The context length, whose memory is reserved [default: 0, for the model's or what fits, taken as it fills]
    #[arg(short, long, value_name = "N")]
    ctx: Option<usize>,
    /// The most tokens in one prefill step
    #[arg(short, long, value_name = "N", action = ArgAction::Set, default_values_t = [Options::default().batch])]
    batch: Vec<usize>,
    /// How keys and values are stored; q8_0 takes about half the memory [default: f16]
    #[arg(long, value_name = "TYPE", action = ArgAction::Set, ignore_case = true)]
    cache_type: Vec<CacheTypeArg>,
    /// Put exactly N whole layers on GPUs, or all [default: auto, for as many as fit]
    #[arg(long, value_name = "N", action = ArgAction::Set, value_parser = parse_layers)]
    gpu_layers: Vec<OrDefault<usize>>,
    /// Keep the experts of the first N layers on the CPU [default: only those that do not fit]
    #[arg(long, value_name = "N", action = ArgAction::Set)]
    n_cpu_moe: Vec<usize>,
    /// Keep all experts on the CPU
    #[arg(long, conflicts_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// Fail rather than run any layer or expert on the CPU
    #[arg(long)]
    no_spill: bool,
    /// Prefill the CPU's layers on the GPU once each weight would serve N tokens of a batch [default: 16]
    #[arg(long, value_name = "N")]
    stream_tokens: Option<usize>,
    /// Prefill the CPU's layers on the CPU, and keep no GPU memory for streaming them
    #[arg(long, conflicts_with = "stream_tokens")]
    no_stream: bool,
    /// The share of each pool of memory to leave free
    #[arg(long, value_name = "PERCENT", default_value_t = Options::default().headroom * 100.0)]
    headroom: f64,
    /// Threads for layers on the CPU [default: the physical cores]
    #[arg(short, long, value_name = "N", action = ArgAction::Set)]
    threads: Vec<OrDefault<usize>>,
    /// Check and time the kernels on a GPU's first use, and time speculation; off goes by rule, so that a run repeats
    #[arg(
        long,
        env = "ONECOPY_TUNE",
        value_name = "on|off",
        default_value = "on",
        hide_possible_values = true,
        ignore_case = true
    )]
    tune: Switch,
    /// The arithmetic of prefill on GPUs [default: the fastest]
    #[arg(long, value_name = "STYLE")]
    matmul: Option<MatmulArg>,
    /// These two come from Ollama's variables.
    #[arg(skip)]
    ollamas_context: Option<usize>,
    #[arg(skip)]
    gpu_overhead: u64,
    /// Without this a model sees nothing, since a tower may make its steps longer than `--batch`.
    #[arg(skip)]
    vision: Option<Vision>,
}

fn parse_layers(text: &str) -> Result<OrDefault<usize>, ParseIntError> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(OrDefault(None)),
        "all" => Ok(OrDefault(Some(usize::MAX))),
        number => number.parse(),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Switch {
    #[value(alias = "")]
    On,
    Off,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum MatmulArg {
    Cooperative,
    Halves,
    Int8,
    Portable,
    Narrow,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum CacheTypeArg {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

impl ModelArgs {
    pub fn context(&self) -> Option<usize> {
        self.ctx.filter(|&context| context > 0)
    }

    /// Gives the context that it had.
    pub fn set_context(&mut self, context: Option<usize>) -> Option<usize> {
        std::mem::replace(&mut self.ctx, context)
    }

    /// Takes what Ollama's variables say and no flag does. Measurements do not, so that their commands repeat.
    pub fn heed_ollama(&mut self) -> Result<()> {
        let environment = store::environment();
        self.ollamas_context = environment.ollamas_count("OLLAMA_CONTEXT_LENGTH")?.map(|tokens| tokens as usize);
        self.gpu_overhead = environment.ollamas_count("OLLAMA_GPU_OVERHEAD")?.unwrap_or(0);
        if let Some(name) = environment.ollamas("OLLAMA_KV_CACHE_TYPE").filter(|_| self.cache_type.is_empty()) {
            self.cache_type.push(match name.to_ascii_lowercase().to_str() {
                Some("f16") => CacheTypeArg::F16,
                Some("q8_0") => CacheTypeArg::Q8_0,
                Some("q4_0") => {
                    note("warning: OLLAMA_KV_CACHE_TYPE is q4_0, and the smallest type here is q8_0, which is used");
                    CacheTypeArg::Q8_0
                }
                _ => anyhow::bail!("OLLAMA_KV_CACHE_TYPE is {name:?}; write f16 or q8_0"),
            });
        }
        Ok(())
    }

    /// The context that is stored with a model, or else that of Ollama's variable. `--ctx` comes before both.
    pub fn stored_context(&self, header: &Header, preset: &Preset) -> Option<usize> {
        let within_limit = |context: usize| frontend::model_context(header).map_or(context, |most| context.min(most));
        preset.context.or(self.ollamas_context.map(within_limit))
    }

    /// With no `--ctx`, it takes the [stored context](Self::stored_context), and says so.
    pub fn for_model(&self, header: &Header, preset: &Preset) -> Self {
        let stored = self.stored_context(header, preset).filter(|_| self.context().is_none());
        let source =
            if preset.context.is_some() { "is stored with the model" } else { "comes from OLLAMA_CONTEXT_LENGTH" };
        stored.inspect(|context| note(format_args!("a context of {context} {source}; --ctx overrides it")));
        Self { ctx: self.context().or(stored), ..self.clone() }
    }

    pub fn seeing(self, vision: Vision) -> Self {
        Self { vision: Some(vision), ..self }
    }

    /// Every combination of the [`SWEPT_FLAGS`]' values, or `None` if there are more than `most`.
    pub fn combinations(&self, most: usize) -> Option<Vec<Self>> {
        fn split<T: Clone>(
            all: Vec<ModelArgs>,
            list: fn(&mut ModelArgs) -> &mut Vec<T>,
            most: usize,
        ) -> Option<Vec<ModelArgs>> {
            let mut each = Vec::new();
            for mut args in all {
                let values = std::mem::take(list(&mut args));
                for value in values.iter().map(Some).chain(values.is_empty().then_some(None)) {
                    *list(&mut args) = Vec::from_iter(value.cloned());
                    each.push((each.len() < most).then(|| args.clone())?);
                }
            }
            Some(each)
        }
        let all = split(vec![self.clone()], |args| &mut args.gpu_layers, most)?;
        let all = split(split(all, |args| &mut args.n_cpu_moe, most)?, |args| &mut args.cache_type, most)?;
        split(split(all, |args| &mut args.batch, most)?, |args| &mut args.threads, most)
    }

    pub fn options(&self, choice: &Choice, draft: Draft) -> Options {
        let mut options = Options::default();
        options.gpus = choice.gpus.clone();
        options.context = self.context();
        options.batch = self.batch[0];
        options.cache_type = match self.cache_type.first() {
            Some(CacheTypeArg::F16) | None => CacheType::F16,
            Some(CacheTypeArg::Q8_0) => CacheType::Q8_0,
        };
        // Every model card says `-ngl 99`, whatever the machine has. The plan's line says why it is the CPU.
        options.gpu_layers = self.gpu_layers.first().and_then(|layers| layers.0).filter(|_| !choice.gpus.is_empty());
        options.cpu_expert_layers =
            if self.cpu_moe { usize::MAX } else { self.n_cpu_moe.first().copied().unwrap_or(0) };
        options.gpu_overhead = self.gpu_overhead;
        options.spill = !self.no_spill || self.devices.lists_cpu();
        options.stream_tokens = if self.no_stream { Some(usize::MAX) } else { self.stream_tokens };
        options.headroom = self.headroom / 100.0;
        options.threads = self.threads.first().and_then(|threads| threads.0);
        options.draft = draft;
        options.projector = Projector::Off;
        options.tune = self.tune == Switch::On;
        options.tuning_folder = cache_folder().map(|folder| folder.join("kernels"));
        options.matmul = self.matmul.map(|style| match style {
            MatmulArg::Cooperative => MatmulStyle::Cooperative,
            MatmulArg::Halves => MatmulStyle::Halves,
            MatmulArg::Int8 => MatmulStyle::Int8,
            MatmulArg::Portable => MatmulStyle::Portable,
            MatmulArg::Narrow => MatmulStyle::Narrow,
        });
        self.vision.iter().fold(options, |options, vision| vision.apply(options))
    }
}
