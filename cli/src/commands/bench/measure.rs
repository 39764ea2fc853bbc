//! The timings.

use std::time::Instant;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use onecopy::{Gguf, Model, Options, Sampling, Session, device};

use super::report::{Decode, Device, Prefill, Profile, Rate, Report};
use crate::arguments::wrong_usage;
use crate::loading;

/// Enough to compile the tiles of a long prompt.
const WARM_UP_TOKENS: usize = 128;

#[derive(Debug, clap::Args)]
pub struct Workload {
    /// Tokens to prefill; 0 skips it
    #[arg(short, long = "n-prompt", value_name = "N", default_value_t = 512)]
    prompt: u32,
    /// Tokens to decode; 0 skips it
    #[arg(short = 'n', long = "n-gen", value_name = "N", default_value_t = 128)]
    pub generate: u32,
    /// How many times to time each
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub repetitions: u32,
    /// Tokens that are already in the context
    #[arg(short, long, visible_alias = "n-depth", value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Only the two timings: measure no ceilings, and do not check that the output is sane
    #[arg(long)]
    bare: bool,
    /// Also time each GPU kernel
    #[arg(long)]
    profile: bool,
}

impl Workload {
    fn positions(&self) -> usize {
        self.depth as usize + self.prompt.max(self.generate) as usize
    }

    /// With room for the warm-up and the sanity check.
    pub fn context(&self) -> usize {
        self.positions().next_multiple_of(256)
    }

    pub fn validate(&self, context: Option<usize>) -> Result<()> {
        if self.prompt == 0 && self.generate == 0 {
            return Err(wrong_usage("-p and -n are both 0, so there is nothing to time"));
        }
        match context {
            Some(context) if context < self.positions() => Err(wrong_usage(format!(
                "the timings need {} positions and the context holds {context}; raise --ctx",
                self.positions()
            ))),
            _ => Ok(()),
        }
    }
}

pub fn run(name: String, file: Gguf, options: &Options, reason: &str, workload: &Workload) -> Result<Report> {
    let started = Instant::now();
    let model = loading::load(file, options, reason, 0)?;
    let load_seconds = started.elapsed().as_secs_f64();
    let mut timer = Timer { session: model.session()?, vocabulary: model.vocabulary(), depth: 0 };
    let [prompt, generate, repetitions] =
        [workload.prompt, workload.generate, workload.repetitions].map(|n| n as usize);
    if !workload.bare {
        timer.check_sanity(model.plan().context)?;
    }
    // Each phase is a prompt's length and a number of tokens to generate.
    let phases = [(prompt > 0).then_some((prompt, 1)), (generate > 0).then_some((1, generate))];
    for (prompt, generate) in phases.into_iter().flatten() {
        timer.time(prompt.min(WARM_UP_TOKENS), generate.min(2))?;
    }
    timer.deepen(workload.depth as usize)?;

    let bar = ProgressBar::new((phases.iter().flatten().count() * repetitions) as u64);
    let mut rate = |phase: Option<(usize, usize)>| {
        let Some((prompt, generate)) = phase else { return Ok(None) };
        let seconds = (0..repetitions).map(|_| timer.time(prompt, generate).inspect(|_| bar.inc(1)));
        seconds.collect::<onecopy::Result<_>>().map(|seconds| Some(Rate::new(prompt * generate, seconds)))
    };
    let (prefill, decode) = (rate(phases[0])?, rate(phases[1])?);
    bar.finish_and_clear();
    let profile = workload.profile.then(|| timer.profile(&model, phases)).transpose()?;

    let (plan, kernels, token_bytes) = (model.plan().clone(), model.kernel_choices(), model.bytes_per_token());
    let cpu = model.cpu_kernels();
    let (peak_device_bytes, peak_host_bytes) = (model.peak_gpu_bytes(), device::peak_resident_bytes());
    // The probe's memory must neither count as the model's nor compete with it.
    drop((timer, model));
    let working: Vec<_> = plan.devices.iter().filter(|device| device.computes()).collect();
    let gpu_of = |index| options.gpus.iter().find(|gpu| Some(gpu.info().index) == index);
    let only_gpu = if let [only] = working[..] { gpu_of(only.index) } else { None };
    let ceilings = only_gpu.filter(|_| !workload.bare).map(onecopy::diagnostics::ceilings).transpose()?;

    let mut kernels = kernels.into_iter();
    let devices = working.iter().map(|device| {
        let info = gpu_of(device.index).map(device::Gpu::info);
        Device::new(device, loading::share(&plan, device), info, info.and_then(|_| kernels.next()))
    });
    Ok(Report {
        version: env!("CARGO_PKG_VERSION"),
        model: name,
        devices: devices.collect(),
        cpu,
        context: plan.context,
        batch: plan.batch,
        cache_type: plan.cache_type,
        depth: workload.depth,
        prefill: prefill.map(Prefill::new),
        decode: decode.map(|rate| Decode::new(rate, token_bytes, ceilings)),
        speculation: None,
        ceilings,
        load_seconds,
        peak_host_bytes,
        peak_device_bytes,
        profile,
    })
}

struct Timer {
    session: Session,
    vocabulary: usize,
    depth: usize,
}

impl Timer {
    /// Ids from all over the vocabulary.
    fn tokens(&self, count: usize) -> Vec<u32> {
        (0..count).map(|index| ((index * 7919 + 13) % self.vocabulary) as u32).collect()
    }

    /// The seconds from handing over a prompt until `generate` tokens have come back.
    fn time(&mut self, prompt: usize, generate: usize) -> onecopy::Result<f64> {
        self.session.rewind(self.depth)?;
        let (prompt, started) = (self.tokens(prompt), Instant::now());
        self.session.generate(&prompt, &Sampling::greedy(), generate)?.try_for_each(|token| token.map(drop))?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn deepen(&mut self, depth: usize) -> Result<()> {
        self.session.rewind(0)?;
        if depth > 0 {
            self.session.feed(&self.tokens(depth))?;
        }
        self.session.checkpoint();
        self.depth = depth;
        Ok(())
    }

    fn profile(&mut self, model: &Model, phases: [Option<(usize, usize)>; 2]) -> Result<Profile> {
        if model.kernel_choices().is_empty() {
            bail!("--profile times GPU kernels, and this model is on the CPU");
        }
        let [prefill, decode] = phases.map(|phase| {
            phase.map_or(Ok(Vec::new()), |(prompt, generate)| model.profile(|| self.time(prompt, generate).map(drop)))
        });
        Ok(Profile { prefill: prefill?, decode: decode? })
    }

    /// A fast wrong answer is no result. Prefill and decode share almost no code, so they must agree.
    fn check_sanity(&mut self, context: usize) -> Result<()> {
        /// Rounding to bytes costs a few percent. Unrelated logits differ by 140%.
        const MOST_DIFFERENCE: f32 = 0.3;
        let prompt = self.tokens(12.min(context));
        let at_once = self.session.logits(&prompt)?;
        self.session.rewind(0)?;
        let mut one_by_one = Vec::new();
        for token in &prompt {
            one_by_one = self.session.logits(&[*token])?;
        }
        let length = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        let difference = length(&mut at_once.iter().zip(&one_by_one).map(|(a, b)| a - b));
        if difference >= MOST_DIFFERENCE * length(&mut one_by_one.iter().copied()) {
            bail!("prefill and decode give different logits, so timing them would mean nothing; run `onecopy doctor`");
        }
        Ok(())
    }
}
