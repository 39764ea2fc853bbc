//! The model types that are converted, and the settings of each that GGUF has no key for.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::files::unsupported;

/// Named as `model_type` is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
    /// EmbeddingGemma, whose attention is bidirectional.
    Gemma3Text,
    Bert,
    #[serde(rename = "xlm-roberta")]
    XlmRoberta,
    NomicBert,
}

impl Family {
    /// Refuses other families, and settings that change the arithmetic without changing any tensor's shape.
    pub fn of(config: &Value) -> Result<Self> {
        let name = &config["model_type"];
        let is_causal_gemma = name == "gemma3_text" && config["use_bidirectional_attention"] != true;
        let Some(family) = Self::deserialize(name).ok().filter(|_| name.is_string() && !is_causal_gemma) else {
            let known =
                "llama, qwen2, qwen3, idefics3, smolvlm, bert, xlm-roberta, nomic_bert and a bidirectional gemma3_text";
            return Err(unsupported(format_args!("model type {name}, unlike {known},")));
        };
        let class = &config["architectures"][0];
        if !class.is_null() && !family.classes().iter().any(|known| class == known) {
            return Err(unsupported(format_args!("a model with architectures = {class}")));
        }
        refuse_unusual(config, &family.usual_settings(), "a model")?;
        Ok(family)
    }

    /// `general.architecture`.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Gemma3Text => "gemma-embedding",
            Self::Bert | Self::XlmRoberta => "bert",
            Self::NomicBert => "nomic-bert",
        }
    }

    /// Whether its layers are BERT's, with a LayerNorm after each residual sum. The others' are Llama's.
    pub fn is_bert(self) -> bool {
        matches!(self, Self::Bert | Self::XlmRoberta | Self::NomicBert)
    }

    fn classes(self) -> &'static [&'static str] {
        match self {
            Self::Llama => &["LlamaForCausalLM"],
            Self::Qwen2 => &["Qwen2ForCausalLM"],
            Self::Qwen3 => &["Qwen3ForCausalLM", "Qwen3Model"],
            Self::Gemma3Text => &["Gemma3TextModel"],
            Self::Bert => &["BertModel", "BertForMaskedLM", "BertForSequenceClassification"],
            Self::XlmRoberta => &["XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification"],
            Self::NomicBert => &["NomicBertModel"],
        }
    }

    fn usual_settings(self) -> Value {
        let mut settings = match self {
            Self::Llama | Self::Qwen2 => json!({ "hidden_act": "silu", "use_sliding_window": false }),
            Self::Qwen3 => json!({ "hidden_act": "silu", "use_sliding_window": false, "is_causal": true }),
            Self::Gemma3Text => json!({
                "hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": null, "rope_scaling": null,
                "rope_parameters/full_attention/rope_type": "default",
                "rope_parameters/sliding_attention/rope_type": "default",
            }),
            Self::Bert | Self::XlmRoberta => {
                json!({ "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": false })
            }
            Self::NomicBert => json!({
                "moe_every_n_layers": 0, "hidden_act": "silu", "activation_function": "swiglu", "causal": false,
                "prenorm": false, "parallel_block": false, "use_rms_norm": false, "rotary_emb_fraction": 1,
                "rotary_emb_interleaved": false, "rotary_emb_scale_base": null,
            }),
        };
        settings["quantization_config"] = Value::Null;
        settings["partial_rotary_factor"] = 1.into();
        settings["rope_parameters/partial_rotary_factor"] = 1.into();
        settings
    }
}

/// Refuses `settings` if a path among the keys of `usual` leads to another value than it does there, null aside.
pub fn refuse_unusual(settings: &Value, usual: &Value, owner: &str) -> Result<()> {
    for (path, usual) in usual.as_object().into_iter().flatten() {
        let is_usual = |value: &Value| value == usual || usual.as_f64().is_some_and(|n| value.as_f64() == Some(n));
        if let Some(value) = settings.pointer(&format!("/{path}")).filter(|value| !value.is_null() && !is_usual(value))
        {
            return Err(unsupported(format_args!("{owner} with {path} = {value}")));
        }
    }
    Ok(())
}
