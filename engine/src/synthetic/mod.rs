//! Models with random weights, which need no file: real sizes for timing, and small ones for checking kernels.

#[cfg(test)]
pub mod drafters;
#[cfg(test)]
pub mod editable;
mod keys;
mod small;
mod tensors;
#[cfg(test)]
pub mod towers;

use std::collections::HashMap;

use onecopy_loader::gguf::{Gguf, Header, Writer};
use onecopy_loader::quant::Format;

pub(crate) use small::RICHEST_KINDS;
#[cfg(any(test, fuzzing))]
pub(crate) use small::{KINDS, POOLED_KINDS};

use crate::{Error, Result};

/// The dimensions of a model with random weights. Start from one of the constants.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Shape {
    /// Its `general.architecture`.
    #[doc(hidden)]
    pub family: &'static str,
    /// How many transformer blocks it has.
    pub layers: u32,
    /// The width of the residual stream.
    pub width: u32,
    /// The width of the feed-forward network's hidden layer, or of the shared expert's.
    pub hidden: u32,
    /// Query heads.
    pub heads: u32,
    /// Key-value heads.
    pub kv_heads: u32,
    /// Dimensions in a head.
    pub head_size: u32,
    /// How many of them RoPE rotates.
    pub rope_dimensions: u32,
    /// Tokens in its vocabulary.
    pub vocabulary: u32,
    /// Whether the embedding is the output matrix too.
    pub tied: bool,
    /// The format of most matrices.
    pub format: Format,
    /// The format of the output matrix and half of the value and down matrices, as in llama.cpp's `_M` mixes.
    pub richer_format: Format,
    /// Whether `richer_format` is that of those value and down matrices, and not of the output matrix alone.
    #[doc(hidden)]
    pub has_richer_layers: bool,
    /// The longest context that its header allows.
    #[doc(hidden)]
    pub context: u32,
    /// The experts in each layer, or 0 in a dense model.
    #[doc(hidden)]
    pub experts: u32,
    /// How many of them a token uses.
    #[doc(hidden)]
    pub used_experts: u32,
    /// The width of one expert's hidden layer.
    #[doc(hidden)]
    pub expert_hidden: u32,
    /// The last of every so many layers attends to the whole context. The others have a window, or are DeltaNet. With
    /// latent attention, it is the first layer with experts, counted from 1.
    #[doc(hidden)]
    pub period: u32,
    /// The positions that a sliding layer sees.
    #[doc(hidden)]
    pub window: u32,
    /// DeltaNet's query and key heads.
    #[doc(hidden)]
    pub delta_key_heads: u32,
    /// DeltaNet's value heads.
    #[doc(hidden)]
    pub delta_value_heads: u32,
    /// The dimensions in each of DeltaNet's heads.
    #[doc(hidden)]
    pub delta_size: u32,
    /// The width of each layer's own input, in Gemma 4's E kind; otherwise 0.
    #[doc(hidden)]
    pub layer_input: u32,
    /// How many of Gemma 4's last layers read an earlier layer's cache.
    #[doc(hidden)]
    pub shared_layers: u32,
    /// The dimensions in a latent key that do not rotate, or 0. `head_size` is then those of a head's own key.
    #[doc(hidden)]
    pub latent: u32,
    /// The dimensions in a head's value, if attention is latent.
    #[doc(hidden)]
    pub value_size: u32,
    /// The width that latent attention's queries come through, or 0 if they come straight from the stream.
    #[doc(hidden)]
    pub query_rank: u32,
    /// Whether one tensor has the maps from the latent key to each head's key and value, as in older files.
    #[doc(hidden)]
    pub fuses_latent_maps: bool,
    /// The groups of experts of a sigmoid router with a bias, or 0 for a softmax.
    #[doc(hidden)]
    pub expert_groups: u32,
    /// Whether it is a reranker.
    #[doc(hidden)]
    pub ranks: bool,
}

impl Shape {
    /// Llama 3.2 1B in Q4_K_M.
    pub const LLAMA_1B: Self = Self {
        family: "llama",
        layers: 16,
        width: 2048,
        hidden: 8192,
        heads: 32,
        kv_heads: 8,
        head_size: 64,
        rope_dimensions: 64,
        vocabulary: 128_256,
        tied: true,
        format: Format::Q4_K,
        richer_format: Format::Q6_K,
        has_richer_layers: true,
        context: 131_072,
        experts: 0,
        used_experts: 0,
        expert_hidden: 0,
        period: 1,
        window: 0,
        delta_key_heads: 0,
        delta_value_heads: 0,
        delta_size: 0,
        layer_input: 0,
        shared_layers: 0,
        latent: 0,
        value_size: 0,
        query_rank: 0,
        fuses_latent_maps: false,
        expert_groups: 0,
        ranks: false,
    };

    /// Llama 3.1 8B in Q4_K_M.
    pub const LLAMA_8B: Self = Self {
        layers: 32,
        width: 4096,
        hidden: 14_336,
        head_size: 128,
        rope_dimensions: 128,
        tied: false,
        ..Self::LLAMA_1B
    };

    /// Llama 2 7B in Q4_0, which is the model of llama.cpp's public scoreboard.
    pub const LLAMA_2_7B: Self = Self {
        hidden: 11_008,
        kv_heads: 32,
        vocabulary: 32_000,
        format: Format::Q4_0,
        has_richer_layers: false,
        ..Self::LLAMA_8B
    };

    /// Llama 3.3 70B in Q4_K_M.
    pub(crate) const LLAMA_70B: Self = Self { layers: 80, width: 8192, hidden: 28_672, heads: 64, ..Self::LLAMA_8B };

    /// Qwen2.5 14B in Q4_K_M.
    pub const QWEN_14B: Self = Self {
        family: "qwen2",
        layers: 48,
        width: 5120,
        hidden: 13_824,
        heads: 40,
        vocabulary: 152_064,
        ..Self::LLAMA_8B
    };

    /// Qwen2.5 32B in Q4_K_M.
    pub(crate) const QWEN_32B: Self = Self { layers: 64, hidden: 27_648, ..Self::QWEN_14B };

    /// Qwen3.5 35B-A3B in Q4_K_M: a mixture of which a token reads 3 billion weights.
    pub const QWEN_35B_A3B: Self = Self {
        family: "qwen35moe",
        layers: 40,
        width: 2048,
        hidden: 512,
        heads: 16,
        kv_heads: 2,
        head_size: 256,
        rope_dimensions: 64,
        vocabulary: 248_320,
        experts: 256,
        used_experts: 8,
        expert_hidden: 512,
        period: 4,
        delta_key_heads: 16,
        delta_value_heads: 32,
        delta_size: 128,
        ..Self::LLAMA_8B
    };

    /// The model. Its weights are made as they are read, and are the same on every machine.
    ///
    /// # Panics
    /// [`Gguf::read`] on the result may, unless it is asked for whole blocks of one of this model's tensors.
    pub fn build(&self) -> Result<Gguf> {
        // These limits are far past what can be loaded, and low enough that listing the tensors is quick and overflows
        // nothing.
        let counts = [("layers", self.layers, 1 << 13), ("dimensions in a head", self.head_size, 1 << 12)];
        let heads = ("heads", self.heads.max(self.kv_heads), 1 << 18);
        if let Some((what, count, _)) = counts.into_iter().chain([heads]).find(|(_, count, most)| count > most) {
            return Err(Error::InvalidOption(format!("no model has {count} {what}")));
        }
        let (mut bytes, tensors) = (Vec::new(), tensors::list(self));
        let entries: Vec<_> = tensors.iter().map(|each| (each.name.clone(), each.dims.clone(), each.format)).collect();
        Writer::new(&mut bytes, &keys::metadata(self), entries)
            .map_err(|error| Error::InvalidOption(format!("no model has this shape: {error}")))?;
        let by_name: HashMap<_, _> = tensors.into_iter().map(|each| (each.name.clone(), each)).collect();
        Ok(Gguf::generated(Header::parse(&bytes)?, move |tensor, start, into| by_name[&tensor.name].fill(start, into)))
    }

    /// Whether it has DeltaNet between its layers of attention.
    fn is_hybrid(&self) -> bool {
        ["qwen35", "qwen35moe", "qwen3next"].contains(&self.family)
    }

    fn is_global(&self, layer: u32) -> bool {
        (layer + 1).is_multiple_of(self.period)
    }

    /// Outside the E kind, Gemma 4's global layers have half the key heads, and their keys serve as their values.
    fn keys_are_values(&self, layer: u32) -> bool {
        self.family == "gemma4" && self.layer_input == 0 && self.is_global(layer)
    }

    fn kv_heads_of(&self, layer: u32) -> u32 {
        if self.keys_are_values(layer) { self.kv_heads.div_ceil(2) } else { self.kv_heads }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;
    use crate::program::Op;

    #[test]
    fn every_kind_is_a_model_of_its_family() {
        for kind in KINDS {
            let program = families::build(Shape::small(kind).build().unwrap().header()).unwrap();
            let has_experts =
                program.stages.iter().flat_map(|stage| &stage.ops).any(|op| matches!(op, Op::Experts { .. }));
            assert_eq!(
                has_experts,
                kind.ends_with("moe") || kind.starts_with("deepseek2") || ["gpt-oss", "qwen3next"].contains(kind),
                "{kind}"
            );
        }
    }

    #[test]
    fn an_absurd_shape_is_an_error() {
        let fields: [fn(&mut Shape) -> &mut u32; 4] =
            [|it| &mut it.layers, |it| &mut it.heads, |it| &mut it.kv_heads, |it| &mut it.head_size];
        for field in fields {
            let mut shape = Shape::QWEN_35B_A3B;
            *field(&mut shape) = u32::MAX;
            assert!(shape.build().unwrap_err().to_string().starts_with("no model has 4294967295 "));
        }
    }

    /// llama.cpp reports 34.66 billion weights for the published file.
    #[test]
    fn the_35b_has_the_published_size() {
        let file = Shape::QWEN_35B_A3B.build().unwrap();
        assert_eq!(file.header().parameters() / 10_000_000, 3466);
    }
}
