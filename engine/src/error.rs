/// The result of anything that the engine does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the engine could not do what was asked.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(transparent)]
    Loader(#[from] crate::LoaderError),
    #[error("unsupported {0}")]
    Unsupported(String),
    #[error("the model is not valid: {0}; download or convert it again")]
    InvalidModel(String),
    #[error("{0}")]
    InvalidOption(String),
    #[error("{0}")]
    NoSuchDevice(String),
    #[error("cannot tell how much memory is free: {0}")]
    UnknownMemory(String),
    #[error("{device} refused {} MiB more memory; close other programs or use a shorter context", bytes.div_ceil(1 << 20))]
    #[non_exhaustive]
    OutOfMemory { device: String, bytes: u64 },
    #[error("{0}")]
    DoesNotFit(String),
    #[error("{device} was lost: its driver reset it or it was unplugged; see the system's log, then try again")]
    #[non_exhaustive]
    DeviceLost { device: String },
    #[error("{device} failed: {cause}")]
    #[non_exhaustive]
    Device { device: String, cause: String },
    #[error("the text has {needed} tokens, which exceeds the available context size of {context}")]
    #[non_exhaustive]
    ContextFull { needed: usize, context: usize },
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    #[non_exhaustive]
    NoSuchToken { token: u32, vocabulary: usize },
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    #[error("the model computed logits that are not finite; its file is probably damaged")]
    NonFiniteLogits,
    #[error("the file has no tensor {0:?}")]
    NoSuchTensor(String),
    #[error("{0}")]
    InvalidShape(String),
    #[error("{0}")]
    InvalidBuffer(String),
    #[error("the encoder belongs to another device")]
    ForeignEncoder,
    #[error("the output cannot go on: {0}")]
    Masked(String),
    #[error("cancelled")]
    Cancelled,
}
