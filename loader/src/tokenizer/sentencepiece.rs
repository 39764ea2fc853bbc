//! SentencePiece's BPE: text starts as characters, and the neighbours that make the best-scored token are joined.

use super::TokenId;
use super::merge::{Join, Merger, NO_TOKEN};
use super::vocabulary::{Kind, Vocabulary, one_each};
use crate::Result;
use crate::gguf::Metadata;

/// How a space is spelled.
const SPACE: &str = "▁";

pub struct SentencePiece {
    /// Each token's score as a rank.
    ranks: Vec<u32>,
    byte_tokens: Box<[Option<TokenId>; 256]>,
    unknown: Option<TokenId>,
    adds_space: bool,
}

impl SentencePiece {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let ranks = match metadata.get::<Vec<f32>>("tokenizer.ggml.scores")? {
            Some(scores) => one_each(&scores, vocabulary.len(), "scores")?.iter().copied().map(rank).collect(),
            None => vec![0; vocabulary.len()],
        };
        let unknown = metadata.get("tokenizer.ggml.unknown_token_id")?.or_else(|| vocabulary.find("<unk>"));
        let byte_token =
            |byte| vocabulary.find(&format!("<0x{byte:02X}>")).filter(|&id| vocabulary.kind(id) != Kind::Control);
        Ok(Self {
            ranks,
            byte_tokens: Box::new(std::array::from_fn(byte_token)),
            unknown: unknown.filter(|&id| (id as usize) < vocabulary.len()),
            adds_space: metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
        })
    }

    pub fn can_write(&self, vocabulary: &Vocabulary, character: &str) -> bool {
        let spelled = if character == " " { SPACE } else { character };
        vocabulary.find_text(spelled).is_some() || self.has_bytes(spelled)
    }

    fn has_bytes(&self, text: &str) -> bool {
        text.bytes().all(|byte| self.byte_tokens[usize::from(byte)].is_some())
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        let mut spelled = text.replace(' ', SPACE);
        if self.adds_space {
            spelled.insert_str(0, SPACE);
        }
        let characters = spelled.split_inclusive(|_| true);
        let characters = characters.map(|text| (vocabulary.find_text(text).unwrap_or(NO_TOKEN), text.len()));
        let join =
            |_, _, span| vocabulary.find_text(&spelled[span]).map(|id| Join { rank: self.ranks[id as usize], id });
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
    bytes.extend(spelling.replace(SPACE, " ").bytes());
}

/// The byte that `<0x0A>` stands for.
pub fn spelled_byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
