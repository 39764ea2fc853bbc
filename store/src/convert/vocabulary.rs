//! The tokens of a checkpoint, which each kind of tokenizer fills in.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use crate::progress::Observer;

/// A token's type, which GGUF and SentencePiece number alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

impl Kind {
    pub fn from_number(number: u64) -> Option<Self> {
        let all = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        all.into_iter().find(|&kind| kind as u64 == number)
    }
}

#[derive(Debug, Clone)]
pub struct Token {
    pub text: String,
    pub kind: Kind,
    pub score: f32,
}

/// A token that is matched in the text before the rest is split.
#[derive(Debug, Deserialize)]
pub struct Added {
    #[serde(default)]
    pub id: u32,
    pub content: String,
    #[serde(default)]
    pub special: bool,
}

/// A token for each row of the embedding, which is often padded to more rows than the tokenizer fills.
pub struct Vocabulary(pub Vec<Token>);

impl Vocabulary {
    pub fn unused(rows: u32) -> Self {
        Self((0..rows).map(|id| Token { text: format!("[PAD{id}]"), kind: Kind::Unused, score: -10_000.0 }).collect())
    }

    pub fn insert(&mut self, id: u32, token: Token) -> Result<()> {
        let rows = self.0.len();
        let Some(slot) = self.0.get_mut(id as usize) else {
            bail!("its tokenizer has the token {:?} with id {id}, but the model has only {rows} tokens", token.text);
        };
        *slot = token;
        Ok(())
    }

    pub fn add(&mut self, Added { id, content, special }: Added, observer: &Observer) -> Result<()> {
        let Some(token) = self.0.get_mut(id as usize) else {
            // Many checkpoints add a padding token that the model never sees.
            return observer.say(format_args!("Leaving out the token {content:?}: the model has no row {id} for it"));
        };
        // Checkpoints often fail to mark their turn markers as special.
        let is_control = special || content.starts_with("<|") && content.ends_with("|>");
        token.kind = match token.kind {
            kind @ (Kind::Unknown | Kind::Control | Kind::Byte) if token.text == content => kind,
            _ if is_control => Kind::Control,
            _ => Kind::UserDefined,
        };
        token.text = content;
        Ok(())
    }

    pub fn scores(&self) -> Vec<f32> {
        self.0.iter().map(|token| token.score).collect()
    }

    /// `name` is a string, or an object with the string under `content`.
    pub fn id_of(&self, name: &Value) -> Option<u32> {
        let text = name.as_str().or(name["content"].as_str())?;
        self.0.iter().rposition(|token| token.text == text).map(|id| id as u32)
    }

    /// `ids` is a number or a list of them. Those that are no token, such as -1, mean "none".
    pub fn ids(&self, ids: &Value) -> Vec<u32> {
        let listed = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        listed.iter().filter_map(Value::as_u64).filter(|&id| id < self.0.len() as u64).map(|id| id as u32).collect()
    }
}
