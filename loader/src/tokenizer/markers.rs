//! The tokens with a role: those that begin, divide and close a sequence, and those that end generation.

use super::vocabulary::{Kind, Vocabulary};
use super::{Algorithm, TokenId};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// The keys of the tokens that end generation, besides EOS. The last three separate files in code models.
const END_KEYS: &[&str] = &["eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// These end generation, and are control tokens even where a fine-tune has typed them as text.
const ENDS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
];

/// These end generation only where the file types them as control: in Qwen and Gemma, `</s>` is an HTML tag.
const ENDS_IF_CONTROL: &[&str] =
    &["</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOT]", "[EOS]", "<fim_pad>", "<fim-pad>", "<reponame>"];

/// Control tokens whatever their type, which do not end generation.
const MARKUP: &[&str] = &[
    "<|im_start|>",
    "<start_of_turn>",
    "<|turn>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|im_sep|>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    // Tools, in Mistral, Llama 3 and Phi-4 mini.
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "[TOOL_RESULTS]",
    "[TOOL_CONTENT]",
    "[/TOOL_RESULTS]",
    "<|python_tag|>",
    "<|tool|>",
    "<|/tool|>",
    "<|tool_call|>",
    "<|/tool_call|>",
    "<|tool_response|>",
    // Ollama's Gemma 3 lists this past the end of the embedding.
    "<image_soft_token>",
    // Harmony.
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    // Gemma 4. llama.cpp's converter types most of these as user-defined, so that they print.
    "<|think|>",
    "<|channel>",
    "<channel|>",
    "<|tool>",
    "<tool|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    "<|\"|>",
];

#[derive(Debug)]
pub struct Markers {
    pub bos: Option<TokenId>,
    pub eos: Option<TokenId>,
    pub add_bos: bool,
    pub add_eos: bool,
    /// What stands between a query's EOS and its document, as RoBERTa's second `</s>` does.
    pub separator: Option<TokenId>,
    /// The tokens that end generation, sorted.
    pub ends: Vec<TokenId>,
    is_phi3: bool,
}

impl Markers {
    /// Finds the markers by key and by spelling, and makes control tokens of those that the file typed wrongly.
    pub fn resolve(
        metadata: &Metadata,
        vocabulary: &mut Vocabulary,
        algorithm: Algorithm,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let exists = |id: &TokenId| (*id as usize) < vocabulary.len();
        let mut by_key = |role: &str| -> Result<Option<TokenId>> {
            let key = format!("tokenizer.ggml.{role}_token_id");
            let id = metadata.get(&key)?;
            if let Some(id) = id.filter(|id| !exists(id)) {
                warnings.push(format!("{key} is {id}, outside the vocabulary of {}; it is ignored", vocabulary.len()));
            }
            Ok(id.filter(exists))
        };
        let (bos, eos) = (by_key("bos")?, by_key("eos")?);
        // Only an encoder has a use for these. The key of the separator is misspelt in every file.
        let is_encoder = matches!(algorithm, Algorithm::WordPiece | Algorithm::Unigram)
            || metadata.get("general.architecture")? == Some("bert");
        let (cls, sep) = if is_encoder { (by_key("cls")?, by_key("seperator")?) } else { (None, None) };
        let (bos, eos) = match algorithm {
            Algorithm::Bpe => (bos, eos),
            // SentencePiece numbers them 1 and 2 unless told otherwise.
            Algorithm::SentencePiece => (bos.or(Some(1).filter(exists)), eos.or(Some(2).filter(exists))),
            Algorithm::WordPiece => {
                let [cls, sep] = [(cls.or(bos), "[CLS]"), (sep.or(eos), "[SEP]")]
                    .map(|(id, spelling)| id.or(vocabulary.find(spelling)).ok_or_else(|| lacks(spelling)));
                (Some(cls?), Some(sep?))
            }
            Algorithm::Unigram => (bos.or(cls), eos.or(sep).or(vocabulary.find("</s>"))),
        };
        // Older files of the RoBERTa family do not say that they add it. BERT's separator is its EOS.
        let separates = metadata.get("tokenizer.ggml.add_sep_token")?.unwrap_or(is_encoder);
        let separator = sep.or(eos).filter(|_| separates && algorithm != Algorithm::WordPiece);
        let mut ends = Vec::from_iter(eos);
        for role in END_KEYS {
            ends.extend(by_key(role)?);
        }
        let listed: Vec<TokenId> = metadata.get("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
        ends.extend(listed.into_iter().filter(exists));

        let find_all = |spellings: &[&str]| Vec::from_iter(spellings.iter().filter_map(|text| vocabulary.find(text)));
        let is_bracketed = |&id: &TokenId| matches!(vocabulary.spelling(id).as_bytes(), [b'<', _, .., b'>']);
        let mut controls = [find_all(ENDS), find_all(MARKUP)].concat();
        controls.extend(ends.iter().copied().chain(bos).filter(is_bracketed));

        // Where a turn has several messages, `<|end|>` closes one message and these close the turn.
        let closes_turns = !find_all(&["<|return|>", "<|flush|>"]).is_empty();
        let closes_message = vocabulary.find("<|end|>").filter(|_| closes_turns);
        ends.extend(find_all(ENDS));
        // GLM ends its turn by beginning the user's or a tool's.
        if vocabulary.find("[gMASK]").is_some() {
            ends.extend(find_all(&["<|user|>", "<|observation|>"]));
        }
        ends.retain(|&id| Some(id) != closes_message);
        ends.extend(find_all(ENDS_IF_CONTROL).into_iter().filter(|&id| vocabulary.kind(id) == Kind::Control));
        ends.sort_unstable();
        ends.dedup();
        controls.into_iter().for_each(|id| vocabulary.set_kind(id, Kind::Control));

        let name = metadata.get::<&str>("general.name")?.unwrap_or_default().to_ascii_lowercase();
        // Ollama's conversions have no name, and Phi-3.5's is "Phi 3.5".
        let has_phi3_markers = algorithm == Algorithm::SentencePiece
            && metadata.get("general.architecture")? == Some("phi3")
            && vocabulary.find("<|assistant|>").is_some();
        let is_phi3 = has_phi3_markers || name.contains("phi-3") || name.contains("phi3");
        Ok(Self { bos, eos, add_bos: false, add_eos: false, separator, ends, is_phi3 })
    }

    /// The token that follows an encoder's text, if the file asks for one.
    pub fn closing(&self) -> Option<TokenId> {
        self.eos.filter(|_| self.add_eos)
    }

    /// Whether a token takes the white space after it, as Phi-3's markers do. No GGUF key records this.
    pub fn swallows_space(&self, vocabulary: &Vocabulary, id: TokenId) -> bool {
        self.is_phi3
            && (id as usize) < vocabulary.len()
            && matches!(vocabulary.kind(id), Kind::Control | Kind::UserDefined | Kind::Tag)
            && !matches!(vocabulary.spelling(id), "<unk>" | "<s>" | "<|endoftext|>")
    }
}

/// The unknown token of a model that cannot do without one. It is spelled `usual` where no key names it.
pub fn unknown(metadata: &Metadata, vocabulary: &Vocabulary, usual: &str) -> Result<TokenId> {
    let named = metadata.get::<TokenId>("tokenizer.ggml.unknown_token_id")?;
    named.filter(|&id| (id as usize) < vocabulary.len()).or(vocabulary.find(usual)).ok_or_else(|| lacks(usual))
}

fn lacks(spelling: &str) -> Error {
    Error::Vocabulary(format!("it has no {spelling} token"))
}
