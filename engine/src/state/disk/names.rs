//! The names of a text's files, and the contents of the one that has its tokens.

use std::fmt::Debug;

use sha2::{Digest, Sha256};

use crate::program::{Keeping, PAGE};
use crate::state::text::{Author, Text};

const TEXT_SUFFIX: &str = ".text";
/// A hashed salt has this many hexadecimal digits.
const SALT_DIGITS: usize = 64;

fn hex(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Stands for all that decides a page's bytes beside its tokens.
pub struct ModelKey(String);

impl ModelKey {
    pub fn new(description: impl Debug, samples_of_weights: &[u8]) -> Self {
        Self(hex(Sha256::new().chain_update(format!("{description:?}")).chain_update(samples_of_weights)))
    }

    fn start_of_names(&self) -> &str {
        &self.0[..16]
    }

    pub fn has_text(&self, name: &str) -> bool {
        name.starts_with(self.start_of_names()) && name.ends_with(TEXT_SUFFIX)
    }
}

/// An author as the disk knows one. A salt is a secret, so only its hash is stored.
pub fn anonymous(author: &Author) -> Author {
    let salted = author.salt.iter().fold(Sha256::new(), |hasher, salt| hasher.chain_update([1]).chain_update(salt));
    Author { salt: Some(hex(salted)), client: None }
}

/// Its hashed salt, and then as little-endian `u32`s whether it is long, its prompt's length, how many ends it has, those,
/// and its tokens.
pub fn encode(text: &Text) -> Vec<u8> {
    let lengths = [text.is_long.into(), text.prompt_len, text.ends.len()].into_iter().chain(text.ends.iter().copied());
    let numbers = lengths.map(|len| len as u32).chain(text.tokens.iter().copied());
    text.author.salt.iter().flat_map(|salt| salt.bytes()).chain(numbers.flat_map(u32::to_le_bytes)).collect()
}

pub fn decode(contents: &[u8]) -> Option<Text> {
    let (salt, numbers) = contents.split_at_checked(SALT_DIGITS)?;
    let mut numbers = numbers.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    let (is_long, prompt_len) = (numbers.next()? != 0, numbers.next()? as usize);
    let count = numbers.next()? as usize;
    let ends = numbers.by_ref().take(count).map(|end| end as usize).collect();
    let author = Author { salt: Some(String::from_utf8(salt.to_vec()).ok()?), client: None };
    Some(Text { tokens: numbers.collect(), is_long, prompt_len, author, ends })
}

pub struct Names<'a> {
    text: &'a Text,
    start: String,
    /// The hash of the key, the salt and the tokens before each page.
    before: Vec<Sha256>,
}

impl<'a> Names<'a> {
    pub fn new(key: &ModelKey, text: &'a Text) -> Self {
        let salt = text.author.salt.as_deref().unwrap_or_default();
        let mut before =
            vec![Sha256::new().chain_update(&key.0).chain_update(salt).chain_update([text.is_long.into()])];
        for (page, tokens) in text.tokens.chunks_exact(PAGE).enumerate() {
            before.push(before[page].clone().chain_update(bytemuck::cast_slice::<_, u8>(tokens)));
        }
        Self { text, start: key.start_of_names().into(), before }
    }

    fn of_tokens(&self, len: usize, suffix: &str) -> String {
        let rest = bytemuck::cast_slice::<_, u8>(&self.text.tokens[len / PAGE * PAGE..len]);
        format!("{}-{}{suffix}", self.start, hex(self.before[len / PAGE].clone().chain_update(rest)))
    }

    pub fn of_text(&self) -> String {
        self.of_tokens(self.text.tokens.len(), TEXT_SUFFIX)
    }

    /// The page that has this key in a table of the text's. Recurrent state may have tokens `unfolded`, and its bytes do
    /// not say how many.
    pub fn of_page(&self, keeping: Keeping, key: usize, unfolded: usize) -> String {
        let end = self.text.tokens.len().min((key + 1) * PAGE);
        match keeping {
            Keeping::Everything => self.of_tokens(end, ".keys"),
            Keeping::Window(window) => self.of_tokens(end, &format!(".window{window}")),
            Keeping::Recurrent => self.of_tokens(key, &format!(".state{unfolded}")),
        }
    }
}
