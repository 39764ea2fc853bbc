use wgpu::{BufferSlice, CommandEncoder};

use super::operation::{INPUT, OUTPUT, Operation, Outline};
use super::weights::Shards;
use super::{Kernels, require_positive};
use crate::gpu::lower::fused::{Attend, FusedOp, KeySource, Place};
use crate::program::{self, MAX_DIMENSION, MAX_HEAD_SIZE, RopeLayout, WIDTH_MULTIPLE};
use crate::{CacheType, Error, Result};

/// The most query heads. Published models reach 128.
const MAX_HEADS: usize = 256;

/// Causal attention for one sequence, with its cache of keys and values.
///
/// A token's input is its queries, then its keys, then its values: `heads + 2 · kv_heads` heads of `head_size` numbers.
/// Its output is `heads` heads.
///
/// ```no_run
/// use onecopy::kernels::{AttentionOptions, Kernels, Rope};
/// use onecopy::wgpu;
///
/// # fn f(kernels: &mut Kernels, encoder: &mut wgpu::CommandEncoder, [prompt, next, y, z]: [wgpu::Buffer; 4]) -> onecopy::Result<()> {
/// let mut options = AttentionOptions::new(32, 64, 4096);
/// options.kv_heads = 8;
/// options.rope = Some(Rope::adjacent(64, 10_000.0));
/// let mut attention = kernels.attention(&options)?;
///
/// attention.record(encoder, prompt.slice(..), y.slice(..), 100)?;
/// attention.record(encoder, next.slice(..), z.slice(..), 1)?;
/// assert_eq!(attention.position(), 101);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Attention {
    operation: Operation,
    position: usize,
}

/// The shape of an [`Attention`].
///
/// ```
/// use onecopy::{CacheType, kernels::AttentionOptions};
///
/// let mut options = AttentionOptions::new(32, 128, 8192);
/// (options.kv_heads, options.cache_type) = (8, CacheType::Q8_0);
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Query heads, up to 256.
    pub heads: usize,
    /// Key and value heads, which must divide `heads`. Query head `h` reads head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// The dimensions in a head: a multiple of 32, up to 512.
    pub head_size: usize,
    /// The tokens that the cache has room for, up to 4,194,304.
    pub context: usize,
    /// Multiplies each query-key product, in place of `1 / sqrt(head_size)`.
    pub scale: Option<f32>,
    /// Rotates queries and keys by their positions.
    pub rope: Option<Rope>,
    /// How keys and values are stored.
    pub cache_type: CacheType,
}

/// Rotary position embedding of a head's first `dimensions`, a multiple of 8. At position `p`, pair `i` turns by
/// `p · base^(−2i / dimensions)` radians.
///
/// ```
/// use onecopy::kernels::{AttentionOptions, Rope};
///
/// let mut options = AttentionOptions::new(16, 128, 4096);
/// options.rope = Some(Rope::half_split(options.head_size, 1e6));
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rope {
    layout: RopeLayout,
    dimensions: usize,
    base: f32,
}

impl Rope {
    /// Pair `i` is dimensions `2i` and `2i + 1`, as in Llama's GGUF files.
    pub fn adjacent(dimensions: usize, base: f32) -> Self {
        Self { layout: RopeLayout::Adjacent, dimensions, base }
    }

    /// Pair `i` is dimensions `i` and `i + dimensions / 2`, as in Qwen and Gemma.
    pub fn half_split(dimensions: usize, base: f32) -> Self {
        Self { layout: RopeLayout::HalfSplit, dimensions, base }
    }
}

impl AttentionOptions {
    /// Options with a key and a value head for every query head, no RoPE, and a cache of half floats.
    pub fn new(heads: usize, head_size: usize, context: usize) -> Self {
        Self { heads, kv_heads: heads, head_size, context, scale: None, rope: None, cache_type: CacheType::F16 }
    }

    fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, head_size, context, scale, rope, .. } = *self;
        require_size("heads", heads, 1, MAX_HEADS)?;
        require_size("head_size", head_size, WIDTH_MULTIPLE, MAX_HEAD_SIZE)?;
        require_size("context", context, 1, MAX_DIMENSION)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::InvalidShape(format!("{heads} heads cannot share {kv_heads} key-value heads")));
        }
        if let Some(rope) = rope {
            require_size("RoPE's dimensions", rope.dimensions, 8, head_size)?;
            require_positive("RoPE's base", rope.base)?;
        }
        scale.map_or(Ok(()), |scale| require_positive("scale", scale))
    }
}

fn require_size(name: &str, size: usize, multiple: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&size) && size.is_multiple_of(multiple) {
        return Ok(());
    }
    let steps = if multiple > 1 { format!(" in steps of {multiple}") } else { String::new() };
    Err(Error::InvalidShape(format!("{name} must be from {multiple} to {most}{steps}, not {size}")))
}

impl Kernels {
    /// Makes attention with an empty cache, whose memory it takes now. Each layer of each sequence needs its own.
    /// [`Attention`] has an example.
    ///
    /// # Errors
    /// [`Error::InvalidShape`] for a size outside its limits. [`Error::InvalidOption`] for a scale or a base that is not
    /// finite and above zero, or if one head's keys are more than the device can bind.
    pub fn attention(&mut self, options: &AttentionOptions) -> Result<Attention> {
        options.check()?;
        let AttentionOptions { heads, kv_heads, head_size, context, scale, rope, cache_type } = *options;
        let Rope { layout, dimensions, base } = rope.unwrap_or(Rope::adjacent(0, 1.0));
        let plain =
            program::Attention::plain(heads, kv_heads, head_size, program::Rope::plain(layout, dimensions, base));
        let attention = program::Attention { scale: scale.unwrap_or(plain.scale), ..plain };
        let [key, value, width] = [0, 1, 2].map(|part| (heads + part * kv_heads) * head_size);
        let (query, keys) = (Place::whole(INPUT, width), KeySource::Columns { key, value });
        let op = FusedOp::Attend(Attend { query, keys, gate: None, latent: None, attention, output: OUTPUT });
        let outline = Outline { context, cache_type, ..Outline::new(width, heads * head_size) };
        Ok(Attention { operation: Operation::new(self, op, outline, &Shards(&[]))?, position: 0 })
    }
}

impl Attention {
    /// The position of the next token: the number that have been recorded.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Forgets all but the first `len` tokens. Call it too after dropping an encoder without submitting it.
    ///
    /// ```no_run
    /// # fn f(attention: &mut onecopy::kernels::Attention) {
    /// // The last token was a wrong guess.
    /// attention.rewind(attention.position() - 1);
    /// # }
    /// ```
    pub fn rewind(&mut self, len: usize) {
        self.position = self.position.min(len);
    }

    /// Records the next `tokens` tokens: their keys and values join the cache, and each attends to itself and to all
    /// before it. Encoders must be submitted in the order in which this was recorded into them.
    ///
    /// # Errors
    /// [`Error::ContextFull`], and [those of every kernel](super#recording). The position is then unchanged.
    pub fn record(
        &mut self,
        encoder: &mut CommandEncoder,
        input: BufferSlice<'_>,
        output: BufferSlice<'_>,
        tokens: usize,
    ) -> Result<()> {
        let (needed, context) = (self.position.saturating_add(tokens), self.operation.outline.context);
        if needed > context {
            return Err(Error::ContextFull { needed, context });
        }
        self.operation.record(encoder, input, output, tokens, self.position)?;
        self.position = needed;
        Ok(())
    }
}
