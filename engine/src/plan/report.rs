//! A plan as plain data, for people and programs.

use std::fmt;
use std::ops::{Add, Range};

use serde::Serialize;

use super::{Costs, Placement};
use crate::Error;
use crate::device::DeviceKind;
use crate::program::{CacheType, Capacity};

/// Where a model runs and what it takes once one session has filled its context.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The most tokens in each session.
    pub context: usize,
    /// The tokens whose KV cache is allocated by the load. The rest is taken as it fills.
    pub reserved_context: usize,
    /// Why the context has that length.
    pub context_choice: ContextChoice,
    /// The longest context that the model was trained for, or that its YaRN scaling gives.
    pub model_context: usize,
    /// The most tokens in one step.
    pub batch: usize,
    /// How the KV cache is stored.
    pub cache_type: CacheType,
    /// How many checkpoints of its sliding windows and recurrent state a session may keep: three, or as many as there is
    /// RAM left for. None if the model has no such state.
    pub checkpoints: Option<usize>,
    /// How many layers the model has.
    pub layers: usize,
    /// The devices that have any part of the model: the GPUs, best first, then the CPU.
    pub devices: Vec<DevicePlan>,
    /// Each GPU's own memory, if it has any, then the system's RAM. No byte is in two.
    pub pools: Vec<Pool>,
    /// Present if the best GPU cannot hold the whole model.
    pub overflow: Option<Overflow>,
    /// Present if the first of `devices` prefills layers or experts that the CPU holds.
    pub streaming: Option<Streaming>,
    /// Present if the model has [a drafter](crate::Options::draft) beside the lookup.
    pub drafter: Option<DrafterPlan>,
    /// Present if the model came with [a vision tower](crate::Options::projector).
    pub tower: Option<TowerPlan>,
    /// The names of further GPUs that have room for some layers, and are left out because the CPU decodes faster.
    pub slower_than_cpu: Vec<String>,
    /// The bytes of weights that a token reads on each of the machine's GPUs, and then on the CPU.
    #[serde(skip)]
    pub(crate) token_bytes: Vec<u64>,
    #[serde(skip)]
    pub(crate) placement: Placement,
    #[serde(skip)]
    pub(crate) costs: Vec<Costs>,
    /// Whether a longer context that was asked for could move layers to the CPU.
    #[serde(skip)]
    pub(crate) may_move_layers: bool,
}

/// Why a plan has its context.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ContextChoice {
    /// The caller asked for it.
    Asked,
    /// It is what the memory holds, which is 8,192 or more (512 in an encoder), and less than the model's limit.
    Default,
    /// It is the model's limit.
    ModelLimit,
    /// It is under 8,192 and the model's limit, so that the model fits, or more of it fits on the GPU.
    Shortened,
}

/// One device's part in a plan.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DevicePlan {
    /// The GPU's name, or `CPU`.
    pub name: String,
    /// Its place in the list of devices; none for the CPU.
    pub index: Option<usize>,
    /// The kind of GPU, or `None` for the CPU.
    pub kind: Option<DeviceKind>,
    /// The layers that it runs, which may be none. Their experts may be elsewhere.
    pub layers: Range<usize>,
    /// The layers whose experts it runs, with the rest of their feed-forward networks. None in a dense model.
    pub experts: Range<usize>,
    /// Whether it looks up the embedding. The CPU does so by reading rows from the file.
    pub input: bool,
    /// Whether it computes the logits.
    pub output: bool,
    /// The memory that it allocates, with a full context.
    pub bytes: Usage,
    /// The most bytes that it could allocate, beside the headroom.
    pub room: u64,
    /// How many of its bytes are in the system's RAM.
    pub in_ram: u64,
}

/// Bytes of memory, by what they hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The model's weights.
    pub weights: u64,
    /// One session's KV cache and recurrent state.
    pub cache: u64,
    /// A step's intermediate values.
    pub scratch: u64,
}

/// Memory that one or more devices draw on.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Pool {
    /// A name to show to people.
    pub name: String,
    /// What the plan puts there.
    pub bytes: Usage,
    /// The most that one session's checkpoints add to that: its earlier pages of sliding windows and recurrent
    /// state. They are in the system's RAM, which is allocated as they move there.
    pub checkpoint_bytes: u64,
    /// The bytes that are then left, beside the headroom.
    pub free: u64,
}

/// How far the best GPU is from holding the whole model, and what it would hold.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Overflow {
    /// The bytes that the GPU lacks.
    pub missing_bytes: u64,
    /// The longest context at which the model would fit.
    pub context_that_fits: Option<usize>,
    /// Whether the model would fit with a `q8_0` cache.
    pub q8_0_cache_fits: bool,
    /// The index of another GPU, of as good a kind, that would hold it all.
    pub device_that_fits: Option<usize>,
    /// The most weights that it would hold at this context.
    pub weight_bytes_that_fit: u64,
}

/// How a GPU prefills what the CPU holds: for a long batch, the weights pass through a ring of its memory.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Streaming {
    /// The size of the ring, which is part of that GPU's scratch.
    pub ring_bytes: u64,
    /// The fewest tokens in a batch for which layers are streamed, their experts aside. None if they never are.
    pub layer_tokens: Option<usize>,
    /// The same for experts, each of which serves only some of the tokens.
    pub expert_tokens: Option<usize>,
}

/// A drafter's part in a plan. It gets only what no layer of the model wants.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DrafterPlan {
    /// What it is.
    pub kind: DrafterKind,
    /// The name of the GPU that it runs on, or `CPU`. None if it is left out.
    pub device: Option<String>,
    /// The weights of a block or an assistant, which are among the plan's. For a model, all that its load takes beside those.
    pub bytes: u64,
    /// Why it is not used, if it is not.
    pub left_out: Option<String>,
    /// A small model's own plan.
    #[serde(skip)]
    pub(crate) own: Option<Box<Plan>>,
}

/// A vision tower's part in a plan. It is loaded when an image comes, into the memory that is free then, so its bytes are
/// not among the plan's. [`Model::tower`](crate::Model::tower) says where it went.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TowerPlan {
    /// The name of the GPU that it runs on, or `CPU`. None if it cannot run.
    pub device: Option<String>,
    /// Its weights, and its scratch for the largest image.
    pub bytes: u64,
    /// The most tokens that an image becomes, beside a few that mark it.
    pub image_tokens: usize,
    /// Why it is on the CPU, if a GPU was there to use.
    pub on_cpu_because: Option<String>,
    /// Why it cannot run, if it cannot.
    pub left_out: Option<String>,
}

impl TowerPlan {
    pub(crate) fn left_out(why: String) -> Self {
        Self { device: None, bytes: 0, image_tokens: 0, on_cpu_because: None, left_out: Some(why) }
    }
}

/// The drafters that have weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DrafterKind {
    /// Qwen3.5's draft block.
    Block,
    /// Gemma 4's assistant.
    Assistant,
    /// A small model with the same vocabulary.
    Model,
}

impl DrafterPlan {
    pub(crate) fn of(kind: DrafterKind) -> Self {
        Self { kind, device: None, bytes: 0, left_out: None, own: None }
    }

    pub(crate) fn left_out(self, why: impl ToString) -> Self {
        Self { left_out: Some(why.to_string()), ..Self::of(self.kind) }
    }

    pub(crate) fn no_room() -> Error {
        Error::DoesNotFit("there is no room for it beside the model".into())
    }
}

impl DevicePlan {
    /// Whether it does more than look up the embedding.
    pub fn computes(&self) -> bool {
        self.output || !self.layers.is_empty() || !self.experts.is_empty()
    }
}

impl Usage {
    /// The sum of weights, cache and scratch.
    pub fn total(self) -> u64 {
        self.weights + self.cache + self.scratch
    }

    /// Splits it into what lands in a pool of `room` bytes and what goes on to the next, in the order of allocation.
    pub(super) fn split(self, mut room: u64) -> (Self, Self) {
        let [scratch, weights, cache] = [self.scratch, self.weights, self.cache].map(|bytes| {
            let taken = bytes.min(room);
            room -= taken;
            taken
        });
        let rest = Self { weights: self.weights - weights, cache: self.cache - cache, scratch: self.scratch - scratch };
        (Self { weights, cache, scratch }, rest)
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            cache: self.cache + other.cache,
            scratch: self.scratch + other.scratch,
        }
    }
}

/// The text is written to follow "the GPU is".
impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MiB short", self.missing_bytes.div_ceil(1 << 20))?;
        let remedies = [
            self.device_that_fits.map(|index| format!("device {index} alone")),
            self.context_that_fits.map(|context| format!("a context of {context}")),
            self.q8_0_cache_fits.then(|| "a q8_0 cache".to_owned()),
            Some(self.weight_bytes_that_fit >> 20)
                .filter(|&mib| mib > 0)
                .map(|mib| format!("a file of up to {mib} MiB")),
        ];
        match remedies.into_iter().flatten().collect::<Vec<_>>().join(", or ") {
            none if none.is_empty() => f.write_str("; it would take both a shorter context and a smaller file"),
            remedies => write!(f, "; {remedies} would fit"),
        }
    }
}

impl Plan {
    /// The bytes that the load allocates on all devices, before the context grows.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_by_device().iter().sum()
    }

    /// Those bytes for each of the machine's GPUs, and then for the CPU.
    pub(crate) fn reserved_by_device(&self) -> Vec<u64> {
        self.costs.iter().map(|costs| costs.held(|keeping| keeping.least_pages(self.capacity()))).collect()
    }

    /// The plan of the small model that drafts for it.
    pub(crate) fn drafters_plan(&self) -> Option<&Self> {
        self.drafter.as_ref()?.own.as_deref()
    }

    pub(crate) fn capacity(&self) -> Capacity {
        let Self { context, reserved_context: reserved, batch, cache_type, .. } = *self;
        Capacity { context, reserved, batch, cache_type }
    }
}
