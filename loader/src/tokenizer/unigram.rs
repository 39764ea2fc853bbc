//! SentencePiece's Unigram: each word is cut into the pieces whose scores have the greatest sum.

use std::borrow::Cow;

use super::TokenId;
use super::charsmap::Charsmap;
use super::markers::unknown;
use super::sentencepiece::SPACE;
use super::vocabulary::{Kind, Vocabulary, one_each};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// Each character costs this many lookups at most. SentencePiece stops at 16 unless told otherwise.
const MAX_PIECE_CHARS: usize = 128;
/// How far below the worst piece an unknown character scores.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Unigram {
    charsmap: Option<Charsmap>,
    scores: Vec<f32>,
    /// The most characters in a piece.
    longest: usize,
    unknown: TokenId,
    unknown_score: f64,
    adds_space: bool,
    /// Whether a run of white space is one space, and none at the ends of the text.
    collapses_spaces: bool,
}

/// The last piece of the best cut of a word's first characters.
#[derive(Clone, Copy)]
struct Step {
    total: f64,
    id: TokenId,
    /// The length of the piece, which is 0 where no cut ends yet.
    chars: u8,
}

impl Unigram {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let scores: Vec<f32> = metadata.require("tokenizer.ggml.scores")?;
        let (mut longest, mut worst) = (1, 0.0_f32);
        for ((id, spelling, kind), &score) in vocabulary.iter().zip(one_each(&scores, vocabulary.len(), "scores")?) {
            if kind == Kind::Normal {
                (longest, worst) = (longest.max(spelling.chars().count()), worst.min(score));
                if longest > MAX_PIECE_CHARS {
                    let why = format!("token {id} has {longest} characters, and Unigram's limit is {MAX_PIECE_CHARS}");
                    return Err(Error::Vocabulary(why));
                }
                if !score.is_finite() {
                    return Err(Error::Vocabulary(format!("token {id} has the score {score}")));
                }
            }
        }
        Ok(Self {
            charsmap: Charsmap::new(metadata)?,
            scores,
            longest,
            unknown: unknown(metadata, vocabulary, "<unk>")?,
            unknown_score: f64::from(worst) - UNKNOWN_PENALTY,
            adds_space: metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            collapses_spaces: metadata.get("tokenizer.ggml.remove_extra_whitespaces")?.unwrap_or(true),
        })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<TokenId>) {
        let (spelled, mut steps) = (self.spelled(text), Vec::new());
        // Each word keeps the mark before it.
        let mut start = 0;
        for end in spelled.match_indices(SPACE).map(|(at, _)| at).chain([spelled.len()]) {
            self.push_word(vocabulary, &spelled[std::mem::replace(&mut start, end)..end], &mut steps, tokens);
        }
    }

    /// `text` normalized, and with marks for its spaces.
    fn spelled(&self, text: &str) -> String {
        let text = self.charsmap.as_ref().map_or(Cow::Borrowed(text), |charsmap| charsmap.normalized(text).into());
        let mut spelled = String::with_capacity(text.len());
        let mut push = |part: &str| {
            if (self.adds_space || !spelled.is_empty()) && !part.is_empty() && !part.starts_with(SPACE) {
                spelled.push_str(SPACE);
            }
            spelled.push_str(part);
        };
        if self.collapses_spaces {
            text.split_whitespace().for_each(push)
        } else {
            push(&text.replace(' ', SPACE))
        }
        spelled
    }

    /// Viterbi's algorithm, in which `steps[n]` ends the best cut of the first `n` characters.
    fn push_word(&self, vocabulary: &Vocabulary, word: &str, steps: &mut Vec<Step>, tokens: &mut Vec<TokenId>) {
        steps.clear();
        steps.resize(word.chars().count() + 1, Step { total: 0.0, id: self.unknown, chars: 0 });
        for (at, (start, _)) in word.char_indices().enumerate() {
            let mut end = start;
            for (chars, last) in (1..).zip(word[start..].chars().take(self.longest)) {
                end += last.len_utf8();
                let (id, score) = match vocabulary.find(&word[start..end]) {
                    Some(id) if vocabulary.kind(id) == Kind::Normal => (id, self.scores[id as usize].into()),
                    _ if chars == 1 => (self.unknown, self.unknown_score),
                    _ => continue,
                };
                let step = Step { total: steps[at].total + score, id, chars };
                let best = &mut steps[at + usize::from(chars)];
                if best.chars == 0 || step.total > best.total {
                    *best = step;
                }
            }
        }
        let (first, mut at) = (tokens.len(), steps.len() - 1);
        while at > 0 {
            let Step { id, chars, .. } = steps[at];
            // A run of unknown characters is one token.
            if id != self.unknown || tokens[first..].last() != Some(&id) {
                tokens.push(id);
            }
            at -= usize::from(chars);
        }
        tokens[first..].reverse();
    }
}
