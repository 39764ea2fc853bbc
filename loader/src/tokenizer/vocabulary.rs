//! Every token's spelling and kind, and the way back from a spelling to its id.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::{TokenId, doubles};
use crate::gguf::{MAX_ITEMS, Metadata, stray_byte};
use crate::{Error, Result};

const MAX_TOKENS: usize = MAX_ITEMS;
/// The longest token. This also keeps the length of two tokens within a `u16` while they are merged.
const MAX_TOKEN_BYTES: usize = 4096;
const MAX_TOTAL_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Normal,
    /// Prints nothing, and is read from its spelling only in trusted text. The unknown token is one.
    Control,
    /// Prints its spelling, and is read from it in any text.
    UserDefined,
    /// A user-defined token that gives a conversation its structure, such as `<tool_call>`. In a tool's result its
    /// spelling is text.
    Tag,
    Unused,
    /// One byte, spelled `<0x0A>`.
    Byte,
}

/// Gemma has user-defined tokens for these, which are the text of web pages and no tags of a conversation.
const HTML_ELEMENTS: &str = "a b blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li s span \
                             strong sub sup table tbody td tfoot th thead tr u ul";

impl Kind {
    fn of(token_type: u32, spelling: &str) -> Self {
        match token_type {
            1 => Self::Normal,
            2 | 3 => Self::Control,
            4 if is_tag(spelling) => Self::Tag,
            4 => Self::UserDefined,
            6 => Self::Byte,
            _ => Self::Unused,
        }
    }
}

fn is_tag(spelling: &str) -> bool {
    let is_html = || HTML_ELEMENTS.split(' ').any(|name| name == spelling.trim_matches(['<', '/', '>']));
    matches!(spelling.as_bytes(), [b'<', _, .., b'>'] | [b'[', _, .., b']']) && !is_html()
}

pub struct Vocabulary {
    spellings: String,
    /// Where each token's spelling ends.
    ends: Vec<u32>,
    kinds: Vec<Kind>,
    by_spelling: HashTable<TokenId>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    pub fn new(metadata: &Metadata, warnings: &mut Vec<String>) -> Result<Self> {
        let tokens: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
        check_size(&tokens)?;
        let kinds = match metadata.get::<Vec<u32>>("tokenizer.ggml.token_type")? {
            Some(types) => {
                let typed = one_each(&types, tokens.len(), "types")?.iter().zip(&tokens);
                typed.map(|(&token_type, spelling)| Kind::of(token_type, spelling)).collect()
            }
            None => vec![Kind::Normal; tokens.len()],
        };
        let mut vocabulary = Self::indexed(&tokens, kinds);
        if vocabulary.doubles().next().is_some() {
            let merges: Vec<&str> = metadata.get("tokenizer.ggml.merges")?.unwrap_or_default();
            let doubles = vocabulary.doubles().map(|(earlier, later)| (tokens[later as usize], [earlier, later]));
            let mut intact = Vec::from_iter(tokens.iter().copied().map(Cow::Borrowed));
            for (id, spelling) in doubles::restore(doubles, &merges, |spelling| vocabulary.find(spelling).is_some()) {
                intact[id as usize] = spelling.into();
            }
            vocabulary = Self::indexed(&intact, vocabulary.kinds);
        }
        if let Some((earlier, later)) = vocabulary.doubles().next() {
            let count = vocabulary.doubles().count();
            warnings
                .push(format!("tokens {earlier} and {later} are spelt alike ({count} in all); text gets the later"));
        }
        Ok(vocabulary)
    }

    fn indexed(tokens: &[impl AsRef<str>], kinds: Vec<Kind>) -> Self {
        let spelling = |id: TokenId| tokens[id as usize].as_ref();
        let total_bytes = tokens.iter().map(|token| token.as_ref().len()).sum();
        let (mut spellings, mut ends) = (String::with_capacity(total_bytes), Vec::with_capacity(tokens.len()));
        let (mut by_spelling, hasher) = (HashTable::with_capacity(tokens.len()), DefaultHashBuilder::default());
        for id in 0..tokens.len() as TokenId {
            spellings.push_str(spelling(id));
            ends.push(spellings.len() as u32);
            // Of two tokens spelled alike, the later is the one that text becomes.
            let hash = |&id: &TokenId| hasher.hash_one(spelling(id));
            by_spelling.entry(hash(&id), |&other| spelling(other) == spelling(id), hash).insert(id);
        }
        Self { spellings, ends, kinds, by_spelling, hasher }
    }

    /// Each token of text that a later one with the same spelling hides, with that one.
    fn doubles(&self) -> impl Iterator<Item = (TokenId, TokenId)> {
        let suspects = self.iter().take(if self.by_spelling.len() < self.len() { usize::MAX } else { 0 });
        suspects.filter_map(|(id, spelling, kind)| {
            let later = self.find(spelling).filter(|&later| later != id && !spelling.is_empty())?;
            ([kind, self.kind(later)] == [Kind::Normal; 2]).then_some((id, later))
        })
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn spelling(&self, id: TokenId) -> &str {
        span(&self.ends, id).map_or("", |span| &self.spellings[span])
    }

    pub fn kind(&self, id: TokenId) -> Kind {
        self.kinds[id as usize]
    }

    pub fn set_kind(&mut self, id: TokenId, kind: Kind) {
        self.kinds[id as usize] = kind;
    }

    pub fn iter(&self) -> impl Iterator<Item = (TokenId, &str, Kind)> {
        (0..).zip(&self.kinds).map(|(id, &kind)| (id, self.spelling(id), kind))
    }

    pub fn find(&self, spelling: &str) -> Option<TokenId> {
        self.by_spelling.find(self.hasher.hash_one(spelling), |&id| self.spelling(id) == spelling).copied()
    }

    /// As [`Self::find`], among the tokens that merging may produce. Merging thus never makes a control token or a tag.
    pub fn find_text(&self, spelling: &str) -> Option<TokenId> {
        self.find(spelling).filter(|&id| !matches!(self.kind(id), Kind::Control | Kind::Tag | Kind::Byte))
    }
}

fn check_size(tokens: &[&str]) -> Result<()> {
    let refuse = |why| Err(Error::Vocabulary(why));
    if !(1..=MAX_TOKENS).contains(&tokens.len()) {
        return refuse(format!("it has {} tokens, and 1 to {MAX_TOKENS} are allowed", tokens.len()));
    }
    if let Some(id) = tokens.iter().position(|token| token.len() > MAX_TOKEN_BYTES) {
        return refuse(format!("token {id} has {} bytes, and the limit is {MAX_TOKEN_BYTES}", tokens[id].len()));
    }
    match tokens.iter().map(|token| token.len()).sum() {
        ..=MAX_TOTAL_BYTES => Ok(()),
        total => refuse(format!("its tokens have {total} bytes, and the limit is {MAX_TOTAL_BYTES}")),
    }
}

/// Appends the bytes that a character of a spelling prints.
pub fn push_character(character: char, bytes: &mut Vec<u8>) {
    match stray_byte(character) {
        Some(byte) => bytes.push(byte),
        None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
    }
}

/// The values that belong to the tokens, from an array that may be longer.
pub fn one_each<'a, T>(values: &'a [T], tokens: usize, what: &str) -> Result<&'a [T]> {
    values.get(..tokens).ok_or_else(|| Error::Vocabulary(format!("it has {tokens} tokens but {} {what}", values.len())))
}

/// A byte string for each token, in one allocation.
#[derive(Default)]
pub struct Packed {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Packed {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len() as u32);
    }

    pub fn get(&self, id: TokenId) -> Option<&[u8]> {
        Some(&self.bytes[span(&self.ends, id)?])
    }
}

fn span(ends: &[u32], id: TokenId) -> Option<Range<usize>> {
    let end = *ends.get(id as usize)?;
    Some(id.checked_sub(1).map_or(0, |previous| ends[previous as usize] as usize)..end as usize)
}
