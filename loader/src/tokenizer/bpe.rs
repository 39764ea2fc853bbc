//! Byte-level BPE: each word starts as bytes, which are joined in the order of the file's merges.

use hashbrown::HashMap;

use super::TokenId;
use super::merge::{Join, Merger, NO_TOKEN};
use super::schemes::Scheme;
use super::splitter::Splitter;
use super::vocabulary::{Vocabulary, push_character};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// The character that spells each byte: itself if it is visible in Latin-1, else the next one from U+0100 on.
const CHAR_OF_BYTE: [char; 256] = {
    let (mut chars, mut byte, mut spare) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        let is_visible = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        chars[byte as usize] = char::from_u32(if is_visible { byte } else { spare }).unwrap();
        (byte, spare) = (byte + 1, spare + !is_visible as u32);
    }
    chars
};

const BYTE_OF_CHAR: [Option<u8>; 0x144] = {
    let (mut bytes, mut byte) = ([None; 0x144], 0);
    while byte < 256 {
        bytes[CHAR_OF_BYTE[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub struct Bpe {
    scheme: &'static Scheme,
    splitter: Splitter,
    byte_tokens: Box<[TokenId; 256]>,
    merges: Merges,
}

impl Bpe {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, warnings: &mut Vec<String>) -> Result<Self> {
        let scheme = Scheme::named(splitter_name(metadata, vocabulary, warnings)?)?;
        let byte_token = |spelled: char| vocabulary.find_text(spelled.encode_utf8(&mut [0; 4])).unwrap_or(NO_TOKEN);
        Ok(Self {
            scheme,
            splitter: Splitter::new(scheme.cuts),
            byte_tokens: Box::new(CHAR_OF_BYTE.map(byte_token)),
            merges: merges(&metadata.require::<Vec<&str>>("tokenizer.ggml.merges")?, vocabulary)?,
        })
    }

    pub fn usually_adds_bos(&self) -> bool {
        self.scheme.adds_bos
    }

    pub fn can_write(&self, text: &str) -> bool {
        text.bytes().all(|byte| self.byte_tokens[usize::from(byte)] != NO_TOKEN)
    }

    pub fn usually_composes(&self) -> bool {
        self.scheme.composes
    }

    pub fn has_every_byte(&self) -> bool {
        !self.byte_tokens.contains(&NO_TOKEN)
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, merger: &mut Merger, tokens: &mut Vec<TokenId>) {
        let mut spelled = String::new();
        self.splitter.split(text, &mut |word| {
            if self.scheme.whole_words {
                spelled.clear();
                spelled.extend(word.bytes().map(|byte| CHAR_OF_BYTE[usize::from(byte)]));
                if let Some(id) = vocabulary.find_text(&spelled) {
                    return tokens.push(id);
                }
            }
            let bytes = word.bytes().map(|byte| (self.byte_tokens[usize::from(byte)], 1));
            let merged = merger.merge(bytes, |left, right, _| self.merges.get(&(left, right)).copied());
            tokens.extend(merged.map(|(id, _)| id).filter(|&id| id != NO_TOKEN));
        });
    }
}

/// A family, a token that only its maker's vocabulary has, and that vocabulary's splitter.
const USUAL_SPLITTERS: &[(&[&str], &str, &str)] = &[
    (&["gpt-oss", "gptoss"], "<|channel|>", "gpt-4o"),
    (&["qwen35", "qwen35moe"], "<|im_start|>", "qwen35"),
    (
        &["qwen2", "qwen2vl", "qwen25vl", "qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"],
        "<|im_start|>",
        "qwen2",
    ),
    (&["llama"], "<|start_header_id|>", "llama-bpe"),
    (&["llama", "mistral3"], "[TOOL_CALLS]", "tekken"),
];

/// Old files name no splitter, and Ollama writes `default` for each one that it does not recognise.
fn splitter_name<'a>(metadata: &'a Metadata, vocabulary: &Vocabulary, warnings: &mut Vec<String>) -> Result<&'a str> {
    let named = metadata.get::<&str>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
    if let Some(name) = named.filter(|&name| name != "default") {
        return Ok(name);
    }
    let family = metadata.get("general.architecture")?.unwrap_or_default();
    let usual = USUAL_SPLITTERS
        .iter()
        .find(|(families, marker, _)| families.contains(&family) && vocabulary.find(marker).is_some())
        .map(|&(.., name)| name);
    if named.is_none() {
        let outcome = match usual {
            Some(name) => format!("its family's is used, {name}"),
            None => "a generic one is used and answers may be worse; get a newer conversion of the model".to_owned(),
        };
        warnings.push(format!("the file does not name its text splitter (tokenizer.ggml.pre), so {outcome}"));
    }
    Ok(usual.unwrap_or("default"))
}

pub type Merges = HashMap<(TokenId, TokenId), Join>;

pub fn merges(listed: &[&str], vocabulary: &Vocabulary) -> Result<Merges> {
    let (mut merges, mut joined) = (HashMap::with_capacity(listed.len()), String::new());
    for (rank, merge) in (0..).zip(listed) {
        let damaged = || Error::Vocabulary(format!("merge {rank} is not two tokens with a space between"));
        let (left, right) = merge.split_once(' ').ok_or_else(damaged)?;
        joined.clear();
        joined.extend([left, right]);
        // A vocabulary that was cut down keeps merges of tokens that it no longer has. They never apply.
        if let [Some(left), Some(right), Some(id)] = [left, right, &joined].map(|text| vocabulary.find_text(text)) {
            merges.entry((left, right)).or_insert(Join { rank, id });
        }
    }
    Ok(merges)
}

/// Appends the bytes that `spelling` stands for. A character that spells no byte stands for itself.
pub fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    for character in spelling.chars() {
        match BYTE_OF_CHAR.get(character as usize) {
            Some(&Some(byte)) => bytes.push(byte),
            _ => push_character(character, bytes),
        }
    }
}
