//! What a model makes of its last hidden states: text, an embedding or a reranker's score.

use anyhow::{Context, Result};
use onecopy_loader::gguf::Metadata;
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::Config;
use super::family::{Family, refuse_unusual};
use super::files::{read_json, read_optional_json, unsupported};
use crate::hub::Repo;

/// The poolings that GGUF has: each one's older key in sentence-transformers, its name there, and its number.
const POOLINGS: [(&str, &str, u32); 3] = [
    ("pooling_mode_mean_tokens", "mean", 1),
    ("pooling_mode_cls_token", "cls", 2),
    ("pooling_mode_lasttoken", "lasttoken", 3),
];
const RANK_POOLING: u32 = 4;

/// Qwen3-Reranker's answers, in the order of its classifier's rows.
pub const ANSWERS: [&str; 2] = ["yes", "no"];
/// The prompt of Qwen3-Reranker's model card, with the card's default instruction.
const JUDGE_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n\
    <Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

pub enum Head {
    Text,
    Embedding {
        pooling: u32,
        /// EmbeddingGemma's two matrices after the pooling, or none.
        dense: Vec<Dense>,
    },
    /// A cross-encoder, which scores its first token's state.
    Classifier {
        label: String,
    },
    /// Qwen3-Reranker, a language model that is asked a question and scored by its [`ANSWERS`].
    Judge,
}

pub struct Dense {
    /// `dense_2` or `dense_3`.
    pub name: &'static str,
    pub folder: String,
    /// Outputs, then inputs.
    pub shape: [u32; 2],
}

/// An entry of sentence-transformers' `modules.json`.
#[derive(Deserialize)]
struct Module {
    r#type: String,
    path: String,
}

impl Module {
    /// The name of its class, if that is one of sentence-transformers' own. They have moved between packages.
    fn class(&self) -> &str {
        let own = self.r#type.strip_prefix("sentence_transformers.");
        own.and_then(|path| path.rsplit('.').next()).unwrap_or_default()
    }

    fn config(&self, repo: &Repo) -> Result<Value> {
        read_json(repo, &format!("{}/config.json", self.path))
    }
}

impl Head {
    pub fn read(repo: &Repo, config: &Config) -> Result<Self> {
        let family = config.model_type;
        match family {
            Family::Llama | Family::Qwen2 => return Ok(Self::Text),
            // Nothing in its settings tells it from the chat model.
            Family::Qwen3 if repo.id.name.to_lowercase().contains("qwen3-reranker") => return Ok(Self::Judge),
            _ => {}
        }
        let modules: Vec<Module> = read_optional_json(repo, "modules.json")?.unwrap_or_default();
        let classes = Vec::from_iter(modules.iter().map(Module::class));
        let is_classifier = config.class().ends_with("ForSequenceClassification");
        let is_at_top = modules.first().is_none_or(|transformer| transformer.path.is_empty());
        match (classes.strip_suffix(&["Normalize"]).unwrap_or(&classes), is_classifier) {
            ([] | ["Transformer"], true) => Self::classifier(config),
            ([], _) if family == Family::Qwen3 && config.class() != "Qwen3Model" => Ok(Self::Text),
            ([], _) => Err(unsupported("an encoder with no modules.json to say how its tokens are pooled")),
            (["Transformer", "Pooling"], _) if is_at_top => Self::embedding(repo, &modules[1], Vec::new()),
            (["Transformer", "Pooling", "Dense", "Dense"], _) if is_at_top && family == Family::Gemma3Text => {
                Self::embedding(repo, &modules[1], dense(repo, config.hidden_size, [&modules[2], &modules[3]])?)
            }
            _ => {
                let listed = Vec::from_iter(modules.iter().map(|module| format!("{}:{}", module.path, module.r#type)));
                Err(unsupported(format_args!("a model with the sentence-transformers modules {listed:?}")))
            }
        }
    }

    fn classifier(config: &Config) -> Result<Self> {
        match Vec::from_iter(config.id2label.iter().flatten())[..] {
            [(_, label)] => Ok(Self::Classifier { label: label.clone() }),
            _ => Err(unsupported("a classifier that has several labels, and so no one score to rank by,")),
        }
    }

    fn embedding(repo: &Repo, pooler: &Module, dense: Vec<Dense>) -> Result<Self> {
        let config = pooler.config(repo)?;
        refuse_unusual(&config, &json!({ "include_prompt": true }), "a pooling")?;
        let modes: Vec<&str> = match &config["pooling_mode"] {
            Value::String(mode) => vec![mode],
            Value::Array(modes) => modes.iter().map(|mode| mode.as_str().unwrap_or_default()).collect(),
            _ => {
                let switches = config.as_object().into_iter().flatten();
                let on = switches.filter(|(key, value)| key.starts_with("pooling_mode_") && **value == true);
                on.map(|(key, _)| key.as_str()).collect()
            }
        };
        let Some(&(.., pooling)) = POOLINGS.iter().find(|(key, name, _)| modes == [*key] || modes == [*name]) else {
            return Err(unsupported(format_args!("the pooling {modes:?}, unlike mean, cls and lasttoken,")));
        };
        let settings: Value = read_optional_json(repo, "config_sentence_transformers.json")?.unwrap_or_default();
        let prompt = settings["default_prompt_name"].as_str().and_then(|name| settings["prompts"][name].as_str());
        if let Some(prompt) = prompt.filter(|prompt| !prompt.is_empty()) {
            repo.observer.say(format_args!("GGUF has no default prompt, so put {prompt:?} before each text"))?;
        }
        Ok(Self::Embedding { pooling, dense })
    }

    pub fn describe(&self, family: Family, metadata: &mut Metadata) {
        let key = |name: &str| format!("{}.{name}", family.architecture());
        let labels = match self {
            Self::Text => return,
            Self::Embedding { pooling, dense } => {
                for Dense { name, shape: [outputs, inputs], .. } in dense {
                    metadata.set(key(&format!("{name}_feat_in")), *inputs);
                    metadata.set(key(&format!("{name}_feat_out")), *outputs);
                }
                metadata.set(key("pooling_type"), *pooling);
                return;
            }
            Self::Classifier { label } => vec![label.as_str()],
            Self::Judge => {
                metadata.set("tokenizer.chat_template.rerank", JUDGE_PROMPT);
                ANSWERS.to_vec()
            }
        };
        metadata.set(key("pooling_type"), RANK_POOLING).set(key("classifier.output_labels"), labels);
    }
}

/// Two plain matrices, from `width` to some other size and back.
fn dense(repo: &Repo, width: u32, [up, down]: [&Module; 2]) -> Result<Vec<Dense>> {
    let (first, second) = (up.config(repo)?, down.config(repo)?);
    let inner = first["out_features"].as_u64().and_then(|size| u32::try_from(size).ok()).filter(|&size| size > 0);
    let inner = inner.context("its first Dense module has no valid out_features")?;
    let each = [("dense_2", up, first, [inner, width]), ("dense_3", down, second, [width, inner])];
    let checked = each.into_iter().map(|(name, module, mut config, shape)| {
        // The default is tanh.
        if let Value::Object(settings) = &mut config {
            settings.entry("activation_function").or_insert("torch.nn.modules.activation.Tanh".into());
        }
        let usual = json!({
            "activation_function": "torch.nn.modules.linear.Identity", "bias": false, "use_residual": false,
            "module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding",
            "out_features": shape[0], "in_features": shape[1],
        });
        refuse_unusual(&config, &usual, "a Dense module")?;
        Ok(Dense { name, folder: module.path.clone(), shape })
    });
    checked.collect()
}
