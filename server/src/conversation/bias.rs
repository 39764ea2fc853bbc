//! What a client adds to some tokens' logits.

use onecopy::Tokenizer;

use crate::failure::{Failure, Outcome};

/// This is the size of the largest vocabularies in use.
const MAX_BIASES: usize = 1 << 18;

pub enum Biased {
    Token(u32),
    /// Each token of this text.
    Text(String),
}

#[derive(Default)]
pub struct Bias {
    /// Negative infinity forbids a token.
    pub entries: Vec<(Biased, f32)>,
    /// Whether the end tokens are forbidden too.
    pub never_ends: bool,
}

impl Bias {
    /// The biases for a model that has `vocabulary` logits.
    pub fn by_token(&self, tokenizer: &Tokenizer, vocabulary: usize) -> Outcome<Vec<(u32, f32)>> {
        let mut biases = Vec::new();
        for (biased, bias) in &self.entries {
            match biased {
                Biased::Token(token) => biases.push((*token, *bias)),
                Biased::Text(text) => {
                    biases.extend(tokenizer.encode_plain(text).into_iter().map(|token| (token, *bias)))
                }
            }
            if biases.len() > MAX_BIASES {
                return Err(Failure::bad_request(format!("logit_bias may have {MAX_BIASES} tokens")));
            }
        }
        let ends = tokenizer.end_tokens().iter().filter(|&&end| self.never_ends && (end as usize) < vocabulary);
        biases.extend(ends.map(|&end| (end, f32::NEG_INFINITY)));
        Ok(biases)
    }
}
