//! One run's results, as `--json` prints them.

use onecopy::device::{DeviceInfo, DeviceKind};
use onecopy::diagnostics::{AttentionStyle, Ceilings, CpuKernels, KernelChoice, KernelTime, MatVecStyle};
use onecopy::plan::DevicePlan;
use onecopy::{CacheType, MatmulStyle};
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub model: String,
    /// Those that did the work.
    pub devices: Vec<Device>,
    /// If the CPU is among them.
    pub cpu: Option<CpuKernels>,
    pub context: usize,
    pub batch: usize,
    pub cache_type: CacheType,
    pub depth: u32,
    pub prefill: Option<Prefill>,
    pub decode: Option<Decode>,
    /// Measured with `--draft`.
    pub speculation: Option<Vec<Speculation>>,
    /// Measured when one GPU has the whole model.
    pub ceilings: Option<Ceilings>,
    pub load_seconds: f64,
    /// Of the whole process so far.
    pub peak_host_bytes: Option<u64>,
    pub peak_device_bytes: u64,
    pub profile: Option<Profile>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    /// None for the CPU, as are the driver and the kernels.
    pub kind: Option<DeviceKind>,
    pub driver: Option<String>,
    pub layers: usize,
    /// The layers whose experts it runs.
    pub expert_layers: usize,
    /// Both in words.
    #[serde(skip)]
    pub share: String,
    pub matvec: Option<MatVecStyle>,
    pub matmul: Option<MatmulStyle>,
    pub attention: Option<AttentionStyle>,
}

impl Device {
    pub fn new(plan: &DevicePlan, share: String, info: Option<&DeviceInfo>, kernels: Option<KernelChoice>) -> Self {
        let attention = kernels.as_ref().map(|kernels| kernels.attention);
        let (matvec, matmul) = kernels.map(|kernels| (kernels.matvec, kernels.matmul)).unzip();
        let driver = info.map(|info| format!("{} {}", info.driver.name, info.driver.version));
        let (layers, expert_layers) = (plan.layers.len(), plan.experts.len());
        Self {
            name: plan.name.clone(),
            kind: plan.kind,
            driver,
            layers,
            expert_layers,
            share,
            matvec,
            matmul,
            attention,
        }
    }
}

#[derive(Serialize)]
pub struct Rate {
    pub tokens: usize,
    /// The median.
    pub tokens_per_second: f64,
    /// Half the distance from the slowest run to the fastest, as a share of the median.
    pub spread: f64,
    /// Each run's tokens a second, in order.
    pub runs: Vec<f64>,
}

impl Rate {
    pub fn new(tokens: usize, seconds: Vec<f64>) -> Self {
        Self::of_runs(tokens, seconds.into_iter().map(|seconds| tokens as f64 / seconds).collect())
    }

    pub fn of_runs(tokens: usize, runs: Vec<f64>) -> Self {
        let mut sorted = runs.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Self { tokens, tokens_per_second: median, spread: (sorted[last] - sorted[0]) / 2.0 / median, runs }
    }
}

#[derive(Serialize)]
pub struct Prefill {
    #[serde(flatten)]
    pub rate: Rate,
    /// Prefill is timed until its token has been picked and read back.
    pub seconds_to_first_token: f64,
}

impl Prefill {
    pub fn new(rate: Rate) -> Self {
        Self { seconds_to_first_token: rate.tokens as f64 / rate.tokens_per_second, rate }
    }
}

#[derive(Serialize)]
pub struct Decode {
    #[serde(flatten)]
    pub rate: Rate,
    pub weight_bytes_per_second: f64,
    /// Of the measured read bandwidth.
    pub share_of_ceiling: Option<f64>,
}

impl Decode {
    pub fn new(rate: Rate, token_bytes: u64, ceilings: Option<Ceilings>) -> Self {
        let weight_bytes_per_second = token_bytes as f64 * rate.tokens_per_second;
        let share_of_ceiling = ceilings.map(|ceilings| weight_bytes_per_second / ceilings.read_bytes_per_second);
        Self { rate, weight_bytes_per_second, share_of_ceiling }
    }
}

/// The decode of one real answer.
#[derive(Serialize)]
pub struct Speculation {
    pub task: &'static str,
    pub without: Rate,
    pub with: Rate,
    /// How many times as fast it is with drafts.
    pub gain: f64,
    /// These are of the last run.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
}

/// One more run of each phase, with every kernel timed.
#[derive(Serialize)]
pub struct Profile {
    pub prefill: Vec<KernelTime>,
    pub decode: Vec<KernelTime>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_the_median_with_half_the_range() {
        let odd = Rate::new(100, vec![2.0, 1.0, 10.0]);
        assert_eq!((odd.tokens_per_second, odd.spread, odd.runs), (50.0, 0.9, vec![50.0, 100.0, 10.0]));
        assert_eq!(Rate::new(100, vec![1.0, 2.0]).tokens_per_second, 75.0);
    }
}
