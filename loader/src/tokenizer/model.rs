//! The four ways in which text between special tokens becomes tokens.

use super::bpe::{self, Bpe};
use super::merge::Merger;
use super::sentencepiece::{self, SentencePiece};
use super::unigram::Unigram;
use super::vocabulary::{Kind, Packed, Vocabulary, push_character};
use super::wordpiece::WordPiece;
use super::{Algorithm, TokenId};
use crate::Result;
use crate::gguf::Metadata;

pub enum Model {
    Bpe(Bpe),
    SentencePiece(SentencePiece),
    WordPiece(WordPiece),
    Unigram(Unigram),
}

impl Model {
    pub fn new(
        algorithm: Algorithm,
        metadata: &Metadata,
        vocabulary: &mut Vocabulary,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        Ok(match algorithm {
            Algorithm::Bpe => Self::Bpe(Bpe::new(metadata, vocabulary, warnings)?),
            Algorithm::SentencePiece => Self::SentencePiece(SentencePiece::new(metadata, vocabulary)?),
            Algorithm::WordPiece => Self::WordPiece(WordPiece::new(metadata, vocabulary, warnings)?),
            Algorithm::Unigram => Self::Unigram(Unigram::new(metadata, vocabulary)?),
        })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        match self {
            Self::Bpe(model) => model.encode(vocabulary, text, merger, tokens),
            Self::SentencePiece(model) => model.encode(vocabulary, text, merger, tokens),
            Self::WordPiece(model) => model.encode(vocabulary, text, tokens),
            Self::Unigram(model) => model.encode(vocabulary, text, tokens),
        }
    }

    pub fn can_write(&self, vocabulary: &Vocabulary, character: char) -> bool {
        let mut buffer = [0; 4];
        match self {
            Self::Bpe(model) => model.can_write(character.encode_utf8(&mut buffer)),
            Self::SentencePiece(model) => model.can_write(vocabulary, character.encode_utf8(&mut buffer)),
            // These models were trained on text with their unknown token in it.
            Self::WordPiece(_) | Self::Unigram(_) => true,
        }
    }

    /// What takes the place of a character that would otherwise get no token.
    pub fn stand_in(&self, vocabulary: &Vocabulary, warnings: &mut Vec<String>) -> Option<char> {
        let drops_nothing = match self {
            Self::Bpe(model) => model.has_every_byte(),
            Self::SentencePiece(model) => model.drops_nothing(),
            Self::WordPiece(_) | Self::Unigram(_) => true,
        };
        if drops_nothing {
            return None;
        }
        let found = [char::REPLACEMENT_CHARACTER, '?'].into_iter().find(|&sign| self.can_write(vocabulary, sign));
        if found.is_none() {
            warnings
                .push("the vocabulary cannot even write \"?\", so the characters that it lacks are left out".into());
        }
        found
    }

    /// The bytes that each token prints.
    pub fn pieces(&self, vocabulary: &Vocabulary) -> Packed {
        let (mut pieces, mut piece) = (Packed::default(), Vec::new());
        for (_, spelling, kind) in vocabulary.iter() {
            piece.clear();
            match (kind, self) {
                (Kind::Control | Kind::Unused, _) => {}
                (Kind::UserDefined | Kind::Tag, _) => spelling.chars().for_each(|own| push_character(own, &mut piece)),
                (Kind::Byte, _) => piece.extend(sentencepiece::spelled_byte(spelling)),
                (Kind::Normal, Self::Bpe(_)) => bpe::unspell(spelling, &mut piece),
                (Kind::Normal, _) => sentencepiece::unspell(spelling, &mut piece),
            }
            pieces.push(&piece);
        }
        pieces
    }
}
