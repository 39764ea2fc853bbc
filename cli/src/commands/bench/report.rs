//! The results at one depth of one load, as `-o json` prints them.

use onecopy::device::{DeviceInfo, DeviceKind, Gpu};
use onecopy::diagnostics::{AttentionStyle, Ceilings, CpuKernels, KernelChoice, KernelTime, MatVecStyle};
use onecopy::frontend::{Phase, Rate, Test};
use onecopy::plan::DevicePlan;
use onecopy::{MatmulStyle, Model, Options, Plan};
use serde::{Deserialize, Serialize};

use super::provenance::Provenance;
use crate::loading;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub provenance: Provenance,
    #[serde(flatten)]
    pub setup: Setup,
    #[serde(flatten)]
    pub loaded: Loaded,
    pub depth: usize,
    pub prefill: Option<Prefill>,
    pub decode: Option<Decode>,
    /// Measured with `--draft`, and in a load's first report.
    pub speculation: Option<Vec<Speculation>>,
    pub profile: Option<Profile>,
}

impl Report {
    pub fn timings(&self) -> impl Iterator<Item = &Timing> {
        self.prefill.iter().map(|prefill| &prefill.timing).chain(self.decode.iter().map(|decode| &decode.timing))
    }

    /// Its decode, if that is what `timing` is of.
    pub fn decode_of(&self, timing: &Timing) -> Option<&Decode> {
        self.decode.as_ref().filter(|decode| decode.timing.test == timing.test)
    }

    /// The kernels of each test that was profiled.
    pub fn profiles(&self) -> impl Iterator<Item = (&Timing, &[KernelTime])> {
        let tests =
            [self.prefill.as_ref().map(|prefill| &prefill.timing), self.decode.as_ref().map(|decode| &decode.timing)];
        let lists = self.profile.iter().flat_map(|profile| [&profile.prefill[..], &profile.decode]);
        tests.into_iter().zip(lists).filter_map(|(timing, kernels)| Some((timing?, kernels)))
    }
}

/// What a sweep can vary from one load to the next.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub model: String,
    /// The first choice, whatever did the work.
    pub device: String,
    pub cache_type: String,
    pub batch: usize,
    /// These three are as they were asked for.
    pub gpu_layers: Option<usize>,
    pub cpu_expert_layers: usize,
    pub threads: Option<usize>,
}

impl Setup {
    pub const LABELS: [&str; 7] =
        ["Model", "Device", "Cache type", "Batch", "GPU layers", "CPU expert layers", "Threads"];

    pub fn new(model: String, device: &str, plan: &Plan, options: &Options) -> Self {
        Self {
            model,
            device: device.to_owned(),
            cache_type: format!("{:?}", plan.cache_type).to_lowercase(),
            batch: plan.batch,
            gpu_layers: options.gpu_layers.map(|layers| layers.min(plan.layers)),
            cpu_expert_layers: options.cpu_expert_layers.min(plan.layers),
            threads: options.threads,
        }
    }

    /// The value for each of [`Self::LABELS`].
    pub fn values(&self) -> [String; 7] {
        let or_auto = |count: Option<usize>| count.map_or("auto".into(), |count| count.to_string());
        let [model, device, cache_type] = [&self.model, &self.device, &self.cache_type].map(String::clone);
        let [batch, cpu_expert_layers] = [self.batch, self.cpu_expert_layers].map(|count| count.to_string());
        [model, device, cache_type, batch, or_auto(self.gpu_layers), cpu_expert_layers, or_auto(self.threads)]
    }

    /// The places of the values that are not the same in `all`.
    pub fn varying<'a>(all: impl Iterator<Item = &'a Self>) -> Vec<usize> {
        let values = Vec::from_iter(all.map(Self::values));
        (0..Self::LABELS.len()).filter(|&place| values.iter().any(|each| each[place] != values[0][place])).collect()
    }

    /// Its values at these `places`, in words that need no heading.
    pub fn describe(&self, places: &[usize]) -> String {
        let values = self.values();
        let words = |&place: &usize| match Self::LABELS[place] {
            "Model" | "Device" | "Cache type" => values[place].clone(),
            label => format!("{label} {}", values[place]),
        };
        Vec::from_iter(places.iter().map(words)).join(", ")
    }
}

/// What else holds for all the tests of one load.
#[derive(Clone, Serialize)]
pub struct Loaded {
    pub model_bytes: u64,
    pub parameters: u64,
    /// Those that did the work.
    pub devices: Vec<Device>,
    /// If the CPU is among them.
    pub cpu: Option<CpuKernels>,
    pub context: usize,
    pub tune: bool,
    /// Measured when one GPU has the whole model.
    pub ceilings: Option<Ceilings>,
    pub load_seconds: f64,
    pub peak_host_bytes: Option<u64>,
    pub peak_device_bytes: u64,
}

impl Loaded {
    pub fn new(model: &Model, options: &Options, load_seconds: f64, peak_host_bytes: Option<u64>) -> Self {
        let (plan, mut kernels) = (model.plan(), model.kernel_choices().into_iter());
        let devices = plan.devices.iter().filter(|device| device.computes()).map(|device| {
            let info = options.gpus.iter().map(Gpu::info).find(|info| Some(info.index) == device.index);
            Device::new(device, loading::share(plan, device), info, info.and_then(|_| kernels.next()))
        });
        Self {
            model_bytes: model.header().tensors().iter().map(|tensor| tensor.bytes).sum(),
            parameters: model.header().parameters(),
            devices: devices.collect(),
            cpu: model.cpu_kernels(),
            context: plan.context,
            tune: options.tune,
            ceilings: None,
            load_seconds,
            peak_host_bytes,
            peak_device_bytes: model.peak_gpu_bytes(),
        }
    }

    /// What `cell` says of each device, if it says anything.
    pub fn of_devices(&self, cell: impl Fn(&Device) -> Option<String>) -> Option<String> {
        self.devices.iter().filter_map(cell).reduce(|all, next| format!("{all} + {next}"))
    }

    /// Where the model ran.
    pub fn placement(&self) -> String {
        let part = |device: &Device| {
            let label = if device.kind == Some(DeviceKind::Software) { " [software, not a GPU]" } else { "" };
            let share = if self.devices.len() > 1 { format!(", {}", device.share) } else { String::new() };
            Some(format!("{}{label}{share}", device.name))
        };
        self.of_devices(part).unwrap_or_default()
    }
}

#[derive(Clone, Serialize)]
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
    fn new(plan: &DevicePlan, share: String, info: Option<&DeviceInfo>, kernels: Option<KernelChoice>) -> Self {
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

/// One test's speed.
#[derive(Serialize)]
pub struct Timing {
    #[serde(serialize_with = "by_name")]
    pub test: Test,
    #[serde(flatten)]
    pub rate: Rate,
    /// That of the same test in the file of `--compare`.
    pub saved_tokens_per_second: Option<f64>,
    /// The model, device and cache type that gave that.
    #[serde(skip)]
    pub saved_from: Option<String>,
}

impl Timing {
    pub fn new(test: Test, rate: Rate) -> Self {
        Self { test, rate, saved_tokens_per_second: None, saved_from: None }
    }
}

fn by_name<S: serde::Serializer>(test: &Test, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(test)
}

#[derive(Serialize)]
pub struct Prefill {
    #[serde(flatten)]
    pub timing: Timing,
    /// Prefill is timed until its token has been sampled and read back.
    pub seconds_to_first_token: f64,
}

impl Prefill {
    pub fn new(timing: Timing) -> Self {
        Self { seconds_to_first_token: timing.rate.tokens as f64 / timing.rate.tokens_per_second, timing }
    }
}

#[derive(Serialize)]
pub struct Decode {
    #[serde(flatten)]
    pub timing: Timing,
    pub sequences: usize,
    /// Sequences share their passes over the weights, so these two are only for one alone.
    pub weight_bytes_per_second: Option<f64>,
    /// Of the measured read bandwidth.
    pub share_of_ceiling: Option<f64>,
}

impl Decode {
    pub fn new(timing: Timing, token_bytes: u64, ceilings: Option<Ceilings>) -> Self {
        let sequences = if let Phase::Decode { sequences, .. } = timing.test.phase { sequences } else { 1 };
        let weight_bytes_per_second = (sequences == 1).then_some(token_bytes as f64 * timing.rate.tokens_per_second);
        let share_of_ceiling =
            weight_bytes_per_second.zip(ceilings).map(|(own, most)| own / most.read_bytes_per_second);
        Self { timing, sequences, weight_bytes_per_second, share_of_ceiling }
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
