//! The flags of every command that loads or plans a model.

use onecopy::device::Choice;
use onecopy::{CacheType, Draft, MatmulStyle, Options};
use onecopy_store::model::Preset;

use crate::arguments::OrDefault;
use crate::choice::DeviceArgs;
use crate::store::cache_folder;
use crate::text::note;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Placement")]
pub struct ModelArgs {
    #[command(flatten)]
    pub devices: DeviceArgs,
    /// The context length, whose memory is reserved [default: the model's, or what fits, taken as it fills]
    #[arg(short, long, visible_alias = "ctx-size", value_name = "N")]
    pub ctx: Option<usize>,
    /// The most tokens in one prefill step
    #[arg(short, long, visible_alias = "batch-size", value_name = "N", default_value_t = Options::default().batch)]
    batch: usize,
    /// How keys and values are stored; q8_0 takes about half the memory
    #[arg(long, value_name = "TYPE", default_value = "f16", ignore_case = true)]
    cache_type: CacheTypeArg,
    /// Put exactly N whole layers on GPUs [default: as many as fit]
    #[arg(long, visible_aliases = ["n-gpu-layers", "ngl"], value_name = "N", allow_negative_numbers = true)]
    gpu_layers: Option<OrDefault<usize>>,
    /// Keep the experts of the first N layers on the CPU [default: only those that do not fit]
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<usize>,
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
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,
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
    /// Takes the context that is stored with the model, unless `--ctx` was given.
    pub fn adopt(&mut self, preset: &Preset) {
        if let (None, Some(context)) = (self.ctx, preset.context) {
            note(format_args!("a context of {context} is stored with the model; --ctx overrides it"));
            self.ctx = Some(context);
        }
    }

    pub fn options(&self, choice: &Choice, draft: Draft) -> Options {
        let mut options = Options::default();
        options.gpus = choice.gpus.clone();
        options.context = self.ctx;
        options.batch = self.batch;
        options.cache_type = match self.cache_type {
            CacheTypeArg::F16 => CacheType::F16,
            CacheTypeArg::Q8_0 => CacheType::Q8_0,
        };
        options.gpu_layers = self.gpu_layers.and_then(|layers| layers.0);
        options.cpu_expert_layers = if self.cpu_moe { usize::MAX } else { self.n_cpu_moe.unwrap_or(0) };
        options.spill = !self.no_spill || self.devices.lists_cpu();
        options.stream_tokens = if self.no_stream { Some(usize::MAX) } else { self.stream_tokens };
        options.headroom = self.headroom / 100.0;
        options.threads = self.threads;
        options.draft = draft;
        options.tune = self.tune == Switch::On;
        options.tuning_folder = cache_folder().map(|folder| folder.join("kernels"));
        options.matmul = self.matmul.map(|style| match style {
            MatmulArg::Cooperative => MatmulStyle::Cooperative,
            MatmulArg::Halves => MatmulStyle::Halves,
            MatmulArg::Int8 => MatmulStyle::Int8,
            MatmulArg::Portable => MatmulStyle::Portable,
            MatmulArg::Narrow => MatmulStyle::Narrow,
        });
        options
    }
}
