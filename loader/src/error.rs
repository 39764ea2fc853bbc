use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The result of reading a model file.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model's file, tokenizer or chat template cannot be used, or why the template refuses a conversation.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Io { path: PathBuf, cause: Arc<io::Error> },
    #[error("the file broke off after {position} bytes: {cause}")]
    #[non_exhaustive]
    Stream { position: u64, cause: Arc<io::Error> },
    #[error("the file is empty; download it again")]
    Empty,
    #[error("the file is a Git LFS pointer, not the model; run `git lfs pull` where it was cloned")]
    LfsPointer,
    #[error("not a GGUF file: it starts with \"{}\"", start.escape_ascii())]
    #[non_exhaustive]
    NotGguf { start: Vec<u8> },
    #[error("GGUF version {0} is not supported; versions 2 and 3 are")]
    Version(u32),
    #[error("big-endian GGUF files are not supported; use the little-endian file")]
    BigEndian,
    #[error("the file is truncated inside its header; download it again")]
    TruncatedHeader,
    #[error("the file is truncated: it has {actual} of {expected} bytes; download it again")]
    #[non_exhaustive]
    Truncated { expected: u64, actual: u64 },
    #[error("{} changed while it was in use; load the model again once the file is whole", path.display())]
    #[non_exhaustive]
    Changed { path: PathBuf },
    #[error("the GGUF header is damaged: {0}")]
    Malformed(String),
    #[error("shard {first:?} is missing{}; download all {count} to one folder", and_others(*missing))]
    #[non_exhaustive]
    MissingShards { first: String, missing: usize, count: usize },
    #[error("it is shard {number} of {count}; name it NAME-{number:05}-of-{count:05}.gguf, and the others likewise")]
    #[non_exhaustive]
    RenamedShard { number: usize, count: usize },
    #[error("the bytes are shard {number} of {count}; open the shards as files, or merge them with llama-gguf-split")]
    #[non_exhaustive]
    ShardInMemory { number: usize, count: usize },
    #[error("in shard {name:?}: {cause}")]
    #[non_exhaustive]
    InShard { name: String, cause: Box<Error> },
    #[error("the shards do not make one model: {0}; download them again")]
    Shards(String),
    #[error("the file has no key {0:?}")]
    MissingKey(String),
    #[error("key {key:?} should be {expected}")]
    #[non_exhaustive]
    KeyType { key: String, expected: &'static str },
    #[error(
        "tokenizer model \"{0}\" is not supported; these are: gpt2 (BPE), llama (SentencePiece), gemma4, bert \
         (WordPiece), t5 (Unigram)"
    )]
    UnsupportedTokenizer(String),
    #[error("text splitter \"{name}\" (tokenizer.ggml.pre) is not supported; these are: {supported}")]
    #[non_exhaustive]
    UnsupportedSplitter { name: String, supported: String },
    #[error("the vocabulary is damaged: {0}; convert or download the model again")]
    Vocabulary(String),
    #[error("the chat template cannot be used: {0}; use a raw prompt, or another template")]
    Template(String),
    #[error("Ollama's TEMPLATE cannot be rendered: {0}; mend it, or give `onecopy run` another with --chat-template")]
    GoTemplate(String),
    #[error("the chat template refuses this conversation: {0}")]
    TemplateRefused(String),
    #[error("the image cannot be read: {0}")]
    Image(String),
    #[error("the prompt has {0} images, and the most is {most}", most = crate::Image::MAX_IN_A_PROMPT)]
    TooManyImages(usize),
    #[error("the model cannot look at images: {0}")]
    NoVision(String),
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.to_owned(), cause: Arc::new(cause) }
    }

    pub(crate) fn in_shard(self, name: &str) -> Self {
        match self {
            Self::Io { .. } | Self::Changed { .. } => self,
            _ => Self::InShard { name: name.to_owned(), cause: Box::new(self) },
        }
    }
}

fn and_others(missing: usize) -> String {
    if missing > 1 { format!(", and {} more", missing - 1) } else { String::new() }
}

/// Text from a file, made fit for an error message: one short line without control characters.
pub(crate) fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 300;
    let mut line = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == MAX_CHARS => return line + "…",
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}
