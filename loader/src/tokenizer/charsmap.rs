//! SentencePiece's compiled normalizer, which is usually NFKC with control characters removed.
//!
//! Its bytes are the size of a trie, the trie as a Darts-clone double array, and the replacements, each ended by a NUL.

use base64::prelude::{BASE64_STANDARD, Engine};
use unicode_segmentation::UnicodeSegmentation;

use crate::gguf::Metadata;
use crate::{Error, Result};

const KEY: &str = "tokenizer.ggml.precompiled_charsmap";
/// This bounds how much a text can grow. NFKC's longest replacement has 33 bytes.
const MAX_REPLACEMENT_BYTES: usize = 64;
/// Hugging Face's `tokenizers` looks up a longer grapheme one character at a time.
const MAX_GRAPHEME_BYTES: usize = 5;

// A unit of the trie is either a leaf with the place of a replacement, or a node with its byte in the low 8 bits.
const IS_LEAF: u32 = 1 << 31;
const HAS_LEAF: u32 = 1 << 8;
const HAS_FAR_CHILDREN: u32 = 1 << 9;

pub struct Charsmap {
    units: Vec<u32>,
    replacements: String,
}

impl Charsmap {
    pub fn new(metadata: &Metadata) -> Result<Option<Self>> {
        let bytes = match metadata.get::<Vec<&str>>(KEY) {
            // Ollama's snowflake-arctic-embed2 has it in Base64, with a string for each character.
            Ok(Some(digits)) => BASE64_STANDARD.decode(digits.concat()).ok(),
            Ok(None) => return Ok(None),
            Err(_) => metadata.require::<Vec<u32>>(KEY)?.into_iter().map(|byte| byte.try_into().ok()).collect(),
        };
        if bytes.as_ref().is_some_and(Vec::is_empty) {
            return Ok(None);
        }
        let parsed = bytes.ok_or("is not bytes").and_then(|bytes| Self::parse(&bytes));
        parsed.map(Some).map_err(|why| Error::Vocabulary(format!("{KEY} {why}")))
    }

    fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let parts = bytes.split_first_chunk().and_then(|(size, rest)| {
            rest.split_at_checked(u32::from_le_bytes(*size) as usize).map(|(trie, rest)| (trie.as_chunks(), rest))
        });
        let Some(((units @ [_, ..], []), replacements)) = parts else { return Err("has a trie of the wrong size") };
        let units = Vec::from_iter(units.iter().copied().map(u32::from_le_bytes));
        let replacements = str::from_utf8(replacements).map_err(|_| "has a replacement that is not UTF-8")?;
        if replacements.split('\0').any(|replacement| replacement.len() > MAX_REPLACEMENT_BYTES) {
            return Err("has a replacement that is too long");
        }
        if units.iter().any(|unit| unit & IS_LEAF != 0 && !replacements.is_char_boundary((unit ^ IS_LEAF) as usize)) {
            return Err("points outside its replacements");
        }
        Ok(Self { units, replacements: replacements.to_owned() })
    }

    pub fn normalized(&self, text: &str) -> String {
        let mut normalized = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            match (grapheme.len() <= MAX_GRAPHEME_BYTES).then(|| self.replacement(grapheme)).flatten() {
                Some(replacement) => normalized.push_str(replacement),
                None => {
                    let characters = grapheme.split_inclusive(|_| true);
                    normalized.extend(characters.map(|character| self.replacement(character).unwrap_or(character)));
                }
            }
        }
        normalized
    }

    /// The replacement of the shortest start of `text` that has one.
    fn replacement(&self, text: &str) -> Option<&str> {
        let offset = |unit: u32| (unit as usize >> 10) << if unit & HAS_FAR_CHILDREN == 0 { 0 } else { 8 };
        let mut children = offset(self.units[0]);
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            let at = children ^ usize::from(byte);
            let node = *self.units.get(at).filter(|&unit| unit & (IS_LEAF | 0xff) == u32::from(byte))?;
            children = at ^ offset(node);
            if node & HAS_LEAF != 0 {
                let start = self.units.get(children)? ^ IS_LEAF;
                return self.replacements.get(start as usize..)?.split('\0').next();
            }
        }
        None
    }
}
