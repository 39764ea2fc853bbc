//! BERT's WordPiece: text is cleaned and cut into words, and each word into the longest pieces from its start.
//!
//! GGUF spells a word's first piece `▁piece` and its others `piece`, where BERT has `piece` and `##piece`.

use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::TokenId;
use super::markers::unknown;
use super::sentencepiece::SPACE;
use super::vocabulary::Vocabulary;
use crate::Result;
use crate::gguf::Metadata;

/// A longer word is the unknown token.
const MAX_WORD_CHARS: usize = 100;

pub struct WordPiece {
    unknown: TokenId,
    lowercases: bool,
    strips_accents: bool,
}

impl WordPiece {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, warnings: &mut Vec<String>) -> Result<Self> {
        let lowercases = metadata.get("tokenizer.ggml.normalizer.lowercase")?.unwrap_or_else(|| {
            let is_cased = ('A'..='Z').all(|capital| vocabulary.find(&format!("{SPACE}{capital}")).is_some());
            if is_cased {
                warnings.push("the file does not say whether text is lowercased; it has capitals, so it is not".into());
            }
            !is_cased
        });
        Ok(Self {
            unknown: unknown(metadata, vocabulary, "[UNK]")?,
            lowercases,
            strips_accents: metadata.get("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercases),
        })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<TokenId>) {
        let mut word = String::from(SPACE);
        let mut end_word = |word: &mut String| {
            let start = tokens.len();
            if push_pieces(vocabulary, word, tokens).is_none() {
                tokens.truncate(start);
                tokens.push(self.unknown);
            }
            word.truncate(SPACE.len());
        };
        for character in self.normalized(text).chars() {
            if character.is_whitespace() {
                end_word(&mut word);
            } else if is_punctuation(character) || is_ideograph(character) {
                end_word(&mut word);
                word.push(character);
                end_word(&mut word);
            } else {
                word.push(character);
            }
        }
        end_word(&mut word);
    }

    fn normalized(&self, text: &str) -> String {
        let kept = text.chars().filter(|&character| !is_dropped(character));
        let is_accent = |character: char| !character.is_ascii() && character.is_mark_nonspacing();
        let text: String =
            if self.strips_accents { kept.nfd().filter(|&part| !is_accent(part)).collect() } else { kept.collect() };
        // Each character is lowered alone, so a final sigma is like any other.
        if self.lowercases { text.chars().flat_map(char::to_lowercase).collect() } else { text }
    }
}

/// Appends the pieces of `word`, which starts with [`SPACE`]. Gives `None` if they cannot spell all of it.
fn push_pieces(vocabulary: &Vocabulary, word: &str, tokens: &mut Vec<TokenId>) -> Option<()> {
    if word.chars().nth(1 + MAX_WORD_CHARS).is_some() {
        return None;
    }
    let (mut rest, mut mark) = (word, SPACE.len());
    while rest.len() > mark {
        // Inside a word the mark is only a character, and the tokens that go on after it are first pieces.
        let longest = if mark == 0 && rest.starts_with(SPACE) { SPACE.len() } else { rest.len() };
        let mut ends = (mark + 1..=longest).rev();
        let (id, end) = ends.find_map(|end| Some((vocabulary.find_text(rest.get(..end)?)?, end)))?;
        tokens.push(id);
        (rest, mark) = (&rest[end..], 0);
    }
    Some(())
}

fn is_dropped(character: char) -> bool {
    match character {
        '\t' | '\n' | '\r' | ' '..='~' => false,
        _ => character == char::REPLACEMENT_CHARACTER || character.is_other(),
    }
}

fn is_punctuation(character: char) -> bool {
    if character.is_ascii() { character.is_ascii_punctuation() } else { character.is_punctuation() }
}

/// The CJK ideographs, each of which is a word. Hugging Face's ranges leave out the first 256 of Extension E.
fn is_ideograph(character: char) -> bool {
    matches!(character,
        '\u{3400}'..='\u{4dbf}' | '\u{4e00}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{2a6df}'
        | '\u{2a700}'..='\u{2b81f}' | '\u{2b920}'..='\u{2ceaf}' | '\u{2f800}'..='\u{2fa1f}')
}
