//! Which GGUF tensor comes from which of the checkpoint's, and how.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use onecopy_loader::quant::Format;

use super::config::{Config, Family};
use super::files::unsupported;
use super::safetensors::Stored;

pub struct Planned {
    pub name: String,
    /// Innermost first.
    pub dims: Vec<u64>,
    pub format: Format,
    pub origin: Origin,
}

pub enum Origin {
    Stored { stored: Stored, order: RowOrder },
    Computed(Vec<f32>),
}

#[derive(Clone, Copy)]
pub enum RowOrder {
    Kept,
    /// `transformers` rotates row `i` of a head with row `i + head_size / 2`; GGUF's llama rotates neighbours.
    Interleaved {
        head_size: u64,
    },
}

impl RowOrder {
    fn source_of(self, row: u64) -> u64 {
        let Self::Interleaved { head_size } = self else { return row };
        let within = row % head_size;
        row - within + within / 2 + within % 2 * (head_size / 2)
    }
}

/// Every tensor to write. Each of the checkpoint's must have the shape that `config` implies, and none may be left.
pub fn plan(config: &Config, stored: BTreeMap<String, Stored>, matrices: Format) -> Result<Vec<Planned>> {
    use RowOrder::Kept;

    let mut plan = Plan { stored, matrices, tensors: Vec::new() };
    if let Some(divisors) = config.rope_divisors()? {
        let (name, dims) = ("rope_freqs.weight".to_owned(), vec![divisors.len() as u64]);
        plan.tensors.push(Planned { name, dims, format: Format::F32, origin: Origin::Computed(divisors) });
    }
    let [vocabulary, width, hidden, head_size] =
        [config.vocab_size, config.hidden_size, config.intermediate_size, config.head_size()].map(u64::from);
    let [queries, keys] = [config.num_attention_heads, config.kv_heads()].map(|heads| u64::from(heads) * head_size);
    let (rotated, qkv_bias, output_bias, mlp_bias) = match config.model_type {
        Family::Llama => {
            (RowOrder::Interleaved { head_size }, config.attention_bias, config.attention_bias, config.mlp_bias)
        }
        Family::Qwen2 => (Kept, true, false, false),
    };

    plan.take("model.embed_tokens.weight", "token_embd.weight", &[vocabulary, width], Kept)?;
    for layer in 0..config.num_hidden_layers {
        for (from, to, shape, order, has_bias) in [
            ("input_layernorm", "attn_norm", &[width][..], Kept, false),
            ("self_attn.q_proj", "attn_q", &[queries, width], rotated, qkv_bias),
            ("self_attn.k_proj", "attn_k", &[keys, width], rotated, qkv_bias),
            ("self_attn.v_proj", "attn_v", &[keys, width], Kept, qkv_bias),
            ("self_attn.o_proj", "attn_output", &[width, queries], Kept, output_bias),
            ("post_attention_layernorm", "ffn_norm", &[width], Kept, false),
            ("mlp.gate_proj", "ffn_gate", &[hidden, width], Kept, mlp_bias),
            ("mlp.up_proj", "ffn_up", &[hidden, width], Kept, mlp_bias),
            ("mlp.down_proj", "ffn_down", &[width, hidden], Kept, mlp_bias),
        ] {
            let (from, to) = (format!("model.layers.{layer}.{from}"), format!("blk.{layer}.{to}"));
            plan.take(&format!("{from}.weight"), &format!("{to}.weight"), shape, order)?;
            if has_bias {
                plan.take(&format!("{from}.bias"), &format!("{to}.bias"), &shape[..1], order)?;
            }
        }
    }
    plan.take("model.norm.weight", "output_norm.weight", &[width], Kept)?;
    if config.tie_word_embeddings {
        // Some checkpoints store the tied matrix twice.
        plan.stored.remove("lm_head.weight");
    } else {
        plan.take("lm_head.weight", "output.weight", &[vocabulary, width], Kept)?;
    }

    // Old checkpoints store the RoPE frequencies, which follow from the configuration.
    match plan.stored.keys().find(|name| !name.ends_with(".rotary_emb.inv_freq")) {
        Some(name) => Err(unsupported(format_args!("a model with the tensor {name:?}"))),
        None => Ok(plan.tensors),
    }
}

struct Plan {
    stored: BTreeMap<String, Stored>,
    matrices: Format,
    tensors: Vec<Planned>,
}

impl Plan {
    fn take(&mut self, from: &str, to: &str, shape: &[u64], order: RowOrder) -> Result<()> {
        let stored = self.stored.remove(from).with_context(|| format!("the checkpoint has no tensor {from}"))?;
        ensure!(stored.shape == shape, "{from} has the shape {:?}, but config.json implies {shape:?}", stored.shape);
        let format = match shape {
            [_, columns] if columns.is_multiple_of(self.matrices.block_weights() as u64) => self.matrices,
            [_, _] => Format::F16,
            _ => Format::F32,
        };
        let dims = shape.iter().rev().copied().collect();
        self.tensors.push(Planned { name: to.to_owned(), dims, format, origin: Origin::Stored { stored, order } });
        Ok(())
    }
}

impl Planned {
    pub fn bytes(&self) -> u64 {
        self.dims.iter().product::<u64>() / self.format.block_weights() as u64 * self.format.block_bytes() as u64
    }

    /// Passes the tensor's bytes to `write`, a row at a time. `shards` has the path of each safetensors file.
    pub fn encode(&self, shards: &BTreeMap<&str, PathBuf>, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let largest = if self.format == Format::F32 { f32::MAX } else { half::f16::MAX.to_f32() };
        let mut write_row = |values: &[f32]| {
            if let Some(value) = values.iter().find(|value| value.is_nan() || value.abs() > largest) {
                bail!("{} holds the weight {value}, which is out of range; the checkpoint is damaged", self.name);
            }
            write(&self.format.encode(values).expect("the planned formats have encoders"))
        };
        let (stored, order) = match &self.origin {
            Origin::Computed(values) => return write_row(values),
            Origin::Stored { stored, order } => (stored, order),
        };

        // A vector is taken as a column, so that a bias is reordered like its matrix's rows.
        let (rows, columns) = (stored.shape[0], stored.shape.get(1).unwrap_or(&1));
        let path = &shards[stored.file.as_str()];
        let cannot_read = || format!("cannot read {}", path.display());
        let mut file = File::open(path).with_context(cannot_read)?;
        let mut bytes = vec![0; (columns * stored.dtype.bytes()) as usize];
        for row in 0..rows {
            let start = SeekFrom::Start(stored.offset + order.source_of(row) * bytes.len() as u64);
            file.seek(start).and_then(|_| file.read_exact(&mut bytes)).with_context(cannot_read)?;
            write_row(&stored.dtype.decode(&bytes))?;
        }
        Ok(())
    }
}
