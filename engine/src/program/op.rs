//! What each op computes. Both executors follow these definitions.

use super::{Capacity, Keeping, LayerNorm, Linear, MAX_GUESS, Matrix, Norm, Rope, Table, Value, Vector};

/// The most dimensions in an attention head.
pub const MAX_HEAD_SIZE: usize = 512;
/// The most dimensions in a latent key, with those that rotate.
pub const MAX_KEY_SIZE: usize = MAX_HEAD_SIZE + 64;
/// The most experts in one layer, and the most that a token uses. Published models reach 512 and 10.
pub const MAX_EXPERTS: usize = 1024;
pub const MAX_USED_EXPERTS: usize = 32;
/// The most dimensions in a DeltaNet head, whose state a workgroup holds in registers.
pub const MAX_DELTA_SIZE: usize = 128;
/// The tokens that DeltaNet's convolution spans.
pub const TAPS: usize = 4;

#[derive(Debug, Clone)]
pub enum Op {
    /// Each token's row of the embedding. This op is the whole of the input stage.
    Embed {
        table: Table,
    },
    /// The columns from `start` on of each token's row in one of the program's `tables`.
    Lookup {
        table: usize,
        start: usize,
    },
    RmsNorm {
        input: Value,
        norm: Norm,
    },
    LayerNorm {
        input: Value,
        norm: LayerNorm,
    },
    Matmul {
        input: Value,
        linear: Linear,
    },
    /// Each head of `input` times a matrix of its own. `linear` has the first head's rows, a multiple of 32, then the
    /// second's.
    MatmulByHead {
        input: Value,
        linear: Linear,
        heads: usize,
    },
    /// Attention, times `sigmoid(gate)`. If it is latent, `rotating` has the dimensions of each query that rotate.
    Attention {
        query: Value,
        rotating: Option<Value>,
        keys: Keys,
        gate: Option<Value>,
        attention: Box<Attention>,
    },
    /// `mixed` is each token's queries, keys and values. `alpha` and `beta` have a number for each value head.
    DeltaNet {
        mixed: Value,
        gate: Value,
        alpha: Value,
        beta: Value,
        net: Box<DeltaNet>,
    },
    /// `scores` has a number for each expert.
    Experts {
        input: Value,
        scores: Value,
        experts: Box<Experts>,
    },
    /// A `gate` of width 1 serves the whole row.
    GatedActivation {
        gate: Value,
        up: Value,
        activation: Activation,
    },
    /// `input Φ(input)`, where Φ is the normal distribution's. The tanh form is that of [`Activation::Gelu`].
    Gelu {
        input: Value,
        is_tanh_form: bool,
    },
    /// `input`, kept from `limits[0][0]` to `limits[1][0]`.
    Clamp {
        input: Value,
        limits: Box<[Vector; 2]>,
    },
    /// `left + right`
    Add {
        left: Value,
        right: Value,
    },
    /// `input * factor[0]`
    Scale {
        input: Value,
        factor: Vector,
    },
    /// `cap * tanh(input / cap)`
    Softcap {
        input: Value,
        cap: f32,
    },
}

/// How a gate `g` and an up value `u` combine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `g σ(g) u`
    Silu,
    /// `g σ(2 √(2/π) (g + 0.044715 g³)) u`, which is the tanh form.
    Gelu,
    /// `σ(g) u`
    Sigmoid,
    /// `g σ(1.702 g) (u + 1)`, after limiting `g` to at most 7 and `u` to ±7.
    ClampedSilu,
}

/// The KV cache that attention reads.
#[derive(Debug, Clone, Copy)]
pub enum Keys {
    /// The stage's own cache, to which these keys and values are first appended. They may be the same value.
    Own { key: Value, value: Value },
    /// The cache of an earlier stage, which has the same key-value heads and window and is on the same executor.
    Shared { stage: usize },
}

#[derive(Debug, Clone)]
pub struct Attention {
    pub heads: usize,
    /// Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies each query-key product.
    pub scale: f32,
    /// Each score `s` then becomes `cap * tanh(s / cap)`.
    pub score_cap: Option<f32>,
    /// Whether all heads share one key, of which the first `head_size` dimensions are the value too. Those come in as
    /// the value and take `key_norm`. The rest come in as the key, and only they rotate. The cache has just that key.
    pub is_latent: bool,
    /// A norm of each head's query, which comes before `rope`.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    /// The epsilon of a norm with no gain, of each head's value.
    pub value_norm: Option<f32>,
    pub rope: Rope,
    /// A token sees this many positions, its own the last.
    pub window: Option<usize>,
    /// Whether a token also sees the rest of its text, or with a window as far ahead as back. It is so in an
    /// [`Encoder`](super::Encoder).
    pub is_bidirectional: bool,
    /// For each head, a score that joins the softmax and has no value.
    pub sinks: Option<Vector>,
}

impl Attention {
    /// Causal attention with the usual scale, and nothing else.
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize, rope: Rope) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            scale: (head_size as f32).sqrt().recip(),
            score_cap: None,
            is_latent: false,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            rope,
            window: None,
            is_bidirectional: false,
            sinks: None,
        }
    }

    /// The dimensions in a key, and in a query.
    pub fn key_size(&self) -> usize {
        self.head_size + if self.is_latent { self.rope.dimensions } else { 0 }
    }

    /// How its pages are numbered.
    pub fn keeping(&self, capacity: Capacity) -> Keeping {
        Keeping::of_attention(self.window.filter(|_| !self.is_bidirectional), capacity)
    }
}

/// Gated DeltaNet. For each token, `mixed` goes through a causal convolution of each channel and SiLU, and each head's
/// `q` and `k` are divided by `sqrt(sum(x²) + norm.epsilon)`. Then each value head updates its state `S[key][value]`:
///
/// ```text
/// S ← S · exp(decay · softplus(alpha + alpha_bias))
/// S ← S + k (σ(beta) (v − Sᵀk))ᵀ
/// output = norm(Sᵀq / √size) · silu(gate)
/// ```
#[derive(Debug, Clone)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    /// The dimensions in every head: a multiple of 32.
    pub size: usize,
    /// Value head `h` uses key head `h % key_heads` if so, and otherwise `h / (value_heads / key_heads)`.
    pub tiled: bool,
    /// `[channels, TAPS]`, with the current token's tap last.
    pub taps: Vector,
    pub decay: Vector,
    pub alpha_bias: Vector,
    /// The norm of each head's output.
    pub norm: Norm,
}

impl DeltaNet {
    /// The width of `mixed`.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.size
    }

    /// The numbers in one state: the convolution's earlier inputs, and every head's `S`.
    pub fn state_len(&self) -> usize {
        (TAPS - 1) * self.channels() + self.value_heads * self.size * self.size
    }

    /// The numbers in one page: a state, and room for a guess's inputs. Each head's two rates are padded to four.
    pub fn page_len(&self) -> usize {
        self.state_len() + MAX_GUESS * (self.channels() + 4 * self.value_heads)
    }
}

/// The sum, over the `used` experts that the `router` chooses, of `weight · scale · down(activation(gate(x), up(x)))`.
#[derive(Debug, Clone)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
    pub router: Router,
    /// For each expert, what a sigmoid router adds to its weight while it chooses.
    pub choice_bias: Option<Vector>,
    /// Each of the three matrices has the first expert's rows, a multiple of 32, then the second's.
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
    /// A factor for each expert's output.
    pub scales: Option<Vector>,
}

/// How scores become weights. The experts with the highest weights are chosen, and a tie goes to the lower index.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Router {
    /// Whether a weight is its score's sigmoid, and not its share of the softmax of all scores.
    pub is_sigmoid: bool,
    /// Whether the chosen weights are divided by their sum.
    pub normalizes: bool,
    /// Multiplies the weights last.
    pub factor: f32,
    /// The experts are in this many groups of neighbours, and only those in the `used_groups` best may be chosen. A
    /// group is as good as its best expert, or under a sigmoid as its two best together.
    pub groups: usize,
    pub used_groups: usize,
}

impl Router {
    /// The softmax of the chosen experts' scores.
    pub const PLAIN: Self = Self { is_sigmoid: false, normalizes: true, factor: 1.0, groups: 1, used_groups: 1 };
}

impl Experts {
    /// The width of one expert's hidden layer.
    pub fn hidden(&self) -> usize {
        self.down.matrix.columns
    }
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. } | Self::Lookup { .. } => vec![],
            Self::RmsNorm { input, .. }
            | Self::LayerNorm { input, .. }
            | Self::Matmul { input, .. }
            | Self::MatmulByHead { input, .. }
            | Self::Gelu { input, .. }
            | Self::Clamp { input, .. }
            | Self::Scale { input, .. }
            | Self::Softcap { input, .. } => vec![input],
            Self::Attention { query, rotating, keys: Keys::Own { key, value }, gate, .. } => {
                [query, key, value].into_iter().chain(gate).chain(rotating).collect()
            }
            Self::Attention { query, gate, .. } => [query].into_iter().chain(gate).collect(),
            Self::DeltaNet { mixed, gate, alpha, beta, .. } => vec![mixed, gate, alpha, beta],
            Self::Experts { input, scores, .. } => vec![input, scores],
            Self::GatedActivation { gate, up, .. } => vec![gate, up],
            Self::Add { left, right } => vec![left, right],
        }
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table } => vec![&table.matrix],
            Self::Matmul { linear, .. } | Self::MatmulByHead { linear, .. } => vec![&linear.matrix],
            Self::Experts { experts, .. } => vec![&experts.gate.matrix, &experts.up.matrix, &experts.down.matrix],
            _ => vec![],
        }
    }

    /// The bytes of matrices that it reads for one token.
    pub fn token_bytes(&self) -> u64 {
        let all: u64 = self.matrices().into_iter().map(Matrix::bytes).sum();
        match self {
            Self::Embed { .. } => 0,
            Self::Experts { experts, .. } => all / experts.count as u64 * experts.used as u64,
            _ => all,
        }
    }
}
