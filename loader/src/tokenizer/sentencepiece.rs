//! SentencePiece's BPE: text starts as characters, and neighbours are joined. A character with no token becomes bytes.

use super::TokenId;
use super::bpe::{Merges, merges};
use super::merge::{Join, Merger, NO_TOKEN};
use super::vocabulary::{Kind, Vocabulary, one_each, push_character};
use crate::Result;
use crate::gguf::Metadata;

/// How a space is spelled.
pub const SPACE: &str = "▁";

pub struct SentencePiece {
    order: Order,
    byte_tokens: Box<[Option<TokenId>; 256]>,
    unknown: Option<TokenId>,
    pub adds_space: bool,
}

/// Which neighbours are joined first.
enum Order {
    /// The neighbours that make the best-scored token. Each token's score is here as a rank.
    Scores(Vec<u32>),
    /// Gemma 4 lists its merges, and its scores mean nothing. A line is merged apart from the line ends around it.
    Listed(Merges),
}

/// llama.cpp writes `gemma4` as the model, and Ollama as the splitter of a `llama` model.
pub fn is_gemma4(metadata: &Metadata) -> Result<bool> {
    Ok([metadata.get("tokenizer.ggml.model")?, metadata.get("tokenizer.ggml.pre")?].contains(&Some("gemma4")))
}

impl SentencePiece {
    /// Reads the model's keys. It also makes byte tokens of those that the file typed as text, as Ollama's converter
    /// does.
    pub fn new(metadata: &Metadata, vocabulary: &mut Vocabulary) -> Result<Self> {
        let byte_tokens = Box::new(std::array::from_fn(|byte| {
            let id = vocabulary.find(&format!("<0x{byte:02X}>")).filter(|&id| vocabulary.kind(id) != Kind::Control)?;
            vocabulary.set_kind(id, Kind::Byte);
            Some(id)
        }));
        let is_gemma4 = is_gemma4(metadata)?;
        let order = if is_gemma4 {
            Order::Listed(merges(&metadata.require::<Vec<&str>>("tokenizer.ggml.merges")?, vocabulary)?)
        } else {
            Order::Scores(match metadata.get::<Vec<f32>>("tokenizer.ggml.scores")? {
                Some(scores) => one_each(&scores, vocabulary.len(), "scores")?.iter().copied().map(rank).collect(),
                None => vec![0; vocabulary.len()],
            })
        };
        let unknown = metadata.get("tokenizer.ggml.unknown_token_id")?.or_else(|| vocabulary.find("<unk>"));
        // No Gemma adds a space, and Ollama's files do not say so.
        let usually_adds_space = vocabulary.find("<start_of_turn>").is_none();
        Ok(Self {
            order,
            byte_tokens,
            unknown: unknown.filter(|&id| (id as usize) < vocabulary.len()),
            adds_space: !is_gemma4 && metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(usually_adds_space),
        })
    }

    pub fn can_write(&self, vocabulary: &Vocabulary, character: &str) -> bool {
        let spelled = if character == " " { SPACE } else { character };
        vocabulary.find_text(spelled).is_some() || self.has_bytes(spelled)
    }

    /// Whether every character becomes some token, if only the unknown one.
    pub fn drops_nothing(&self) -> bool {
        self.unknown.is_some() || self.byte_tokens.iter().all(Option::is_some)
    }

    fn has_bytes(&self, text: &str) -> bool {
        text.bytes().all(|byte| self.byte_tokens[usize::from(byte)].is_some())
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        let mut spelled = text.replace(' ', SPACE);
        if self.adds_space {
            spelled.insert_str(0, SPACE);
        }
        if let Order::Scores(_) = self.order {
            return self.merge(vocabulary, &spelled, merger, tokens);
        }
        let mut rest = spelled.as_str();
        while !rest.is_empty() {
            let is_line_ends = rest.starts_with('\n');
            let run;
            (run, rest) = rest.split_at(rest.find(|next| (next == '\n') != is_line_ends).unwrap_or(rest.len()));
            match is_line_ends.then(|| vocabulary.find_text(run)).flatten() {
                Some(id) => tokens.push(id),
                None => self.merge(vocabulary, run, merger, tokens),
            }
        }
    }

    fn merge(&self, vocabulary: &Vocabulary, spelled: &str, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        let characters = spelled.split_inclusive(|_| true);
        let characters = characters.map(|text| (vocabulary.find_text(text).unwrap_or(NO_TOKEN), text.len()));
        let join = |left, right, span| match &self.order {
            Order::Scores(ranks) => {
                vocabulary.find_text(&spelled[span]).map(|id| Join { rank: ranks[id as usize], id })
            }
            Order::Listed(merges) => merges.get(&(left, right)).copied(),
        };
        for (id, span) in merger.merge(characters, join) {
            let text = &spelled[span];
            if id != NO_TOKEN {
                tokens.push(id);
            } else if self.has_bytes(text) {
                tokens.extend(text.bytes().filter_map(|byte| self.byte_tokens[usize::from(byte)]));
            } else {
                tokens.extend(self.unknown);
            }
        }
    }
}

/// An integer that falls as `score` rises. Adding 0 makes the two zeros one.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) }
}

/// Appends the bytes that `spelling` stands for.
pub fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    spelling.replace(SPACE, " ").chars().for_each(|character| push_character(character, bytes));
}

/// The byte that `<0x0A>` stands for.
pub fn spelled_byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
