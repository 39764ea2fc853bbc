//! Why a name gave no model.

/// The kinds of failure that callers tell apart. Each text is the whole message.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The text is no model's name.
    #[error("{0}")]
    InvalidName(String),
    /// A setting, a Modelfile, a request to make a model, or a file that those name, is faulty.
    #[error("{0}")]
    Invalid(String),
    /// The model is there and is of no use to us, such as one with an adapter or one in Ollama's cloud.
    #[error("{0}")]
    Unsupported(String),
    /// There is no such model, or its server will not say that there is.
    #[error("{0}")]
    NotFound(String),
    /// Another program keeps the model, so we do not delete it.
    #[error("{0}")]
    NotOurs(String),
    /// The observer asked to stop.
    #[error("the download was cancelled; what has arrived is kept")]
    Cancelled,
    /// A file is damaged, or the network or the disk failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn is_not_found(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self::NotFound(_)))
    }
}

/// Within the crate an error gathers context on its way up. At the top it keeps its kind and takes all of that text.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        match error.downcast_ref() {
            Some(Self::Cancelled) => Self::Cancelled,
            Some(Self::Invalid(_)) => Self::Invalid(message),
            Some(Self::NotFound(_)) => Self::NotFound(message),
            Some(Self::Unsupported(_)) => Self::Unsupported(message),
            _ => Self::Failed(message),
        }
    }
}
