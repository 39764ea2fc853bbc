//! What each op computes. Both executors follow these definitions.

use super::{Capacity, Keeping, LayerNorm, Linear, MAX_GUESS, Matrix, Norm, Rope, Table, Value, Vector};

/// The most dimensions in an attention head.
pub const MAX_HEAD_SIZE: usize = 512;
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
    /// Attention, times `sigmoid(gate)`.
    Attention {
        query: Value,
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
        let (query_norm, key_norm, value_norm, window, sinks) = Default::default();
        let (scale, is_bidirectional) = ((head_size as f32).sqrt().recip(), false);
        Self {
            heads,
            kv_heads,
            head_size,
            scale,
            query_norm,
            key_norm,
            value_norm,
            rope,
            window,
            is_bidirectional,
            sinks,
        }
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

/// The sum, over the `used` experts with the highest scores, of `weight · scale · down(activation(gate(x), up(x)))`.
/// The weights are the softmax of those scores, and a tie goes to the lower index.
#[derive(Debug, Clone)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
    /// Each of the three matrices has the first expert's rows, a multiple of 32, then the second's.
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
    /// A factor for each expert's output.
    pub scales: Option<Vector>,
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
            | Self::Gelu { input, .. }
            | Self::Clamp { input, .. }
            | Self::Scale { input, .. }
            | Self::Softcap { input, .. } => vec![input],
            Self::Attention { query, keys: Keys::Own { key, value }, gate, .. } => {
                [query, key, value].into_iter().chain(gate).collect()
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
            Self::Matmul { linear, .. } => vec![&linear.matrix],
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
