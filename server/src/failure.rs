//! A request's error: its status and its message. Each protocol gives it a shape.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use onecopy::Error;

/// A message may quote the request, which may be megabytes.
const LONGEST_MESSAGE: usize = 1000;

/// The code of a prompt that does not fit its context.
pub const TOO_LONG: &str = "context_length_exceeded";

pub type Outcome<T> = Result<T, Failure>;

#[derive(Debug, Clone)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// This is OpenAI's name for it, where clients act on one.
    pub code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if let Some((end, _)) = message.char_indices().nth(LONGEST_MESSAGE) {
            message = format!("{}…", &message[..end]);
        }
        Self { status, message, code: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Agents shorten their history only after an error that they know, so this has Anthropic's words, llama.cpp's and
    /// OpenAI's code.
    pub fn too_long(what: &str, tokens: usize, context: usize, remedies: &[String]) -> Self {
        let remedies: String = remedies.iter().map(|remedy| format!(", or {remedy}")).collect();
        let counts = format!("{what} is too long: {tokens} tokens > {context} maximum");
        Self::bad_request(format!("{counts}; it exceeds the available context size, so shorten it{remedies}"))
            .with_code(TOO_LONG)
    }

    /// Says which item of the request's `list` is at fault.
    pub fn within(self, list: &str, index: usize) -> Self {
        Self::new(self.status, format!("in {list}[{index}]: {}", self.message))
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }
}

/// The body is written by `routes`, which knows the protocol.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}

fn status_of(error: &Error) -> StatusCode {
    use onecopy_loader::Error::{
        Changed, GoTemplate, Image, NoVision, TemplateRefused, TooManyImages, UnsupportedSplitter, UnsupportedTokenizer,
    };
    match error {
        Error::InvalidOption(_)
        | Error::EmptyPrompt
        | Error::DoesNotFit(_)
        | Error::NoSuchToken { .. }
        | Error::Unsupported(_)
        | Error::Loader(Image(_) | NoVision(_) | TooManyImages(_))
        | Error::Loader(GoTemplate(_) | TemplateRefused(_) | UnsupportedTokenizer(_) | UnsupportedSplitter { .. }) => {
            StatusCode::BAD_REQUEST
        }
        Error::DeviceLost { .. }
        | Error::Device { .. }
        | Error::OutOfMemory { .. }
        | Error::Cancelled
        | Error::Loader(Changed { .. }) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            // Its length was checked on its way in, so memory has gone since.
            Error::ContextFull { needed, context, .. } => {
                Self::too_long("prompt", needed, context, &["free some memory".into()])
            }
            _ => Self::new(status_of(&error), error.to_string()),
        }
    }
}

impl From<onecopy_loader::Error> for Failure {
    fn from(error: onecopy_loader::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let of_file = |cause: &onecopy_loader::Error| status_of(&cause.clone().into());
        let status = error.downcast_ref().map(status_of).or_else(|| error.downcast_ref().map(of_file));
        Self::new(status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), format!("{error:#}"))
    }
}

impl From<onecopy_store::Error> for Failure {
    fn from(error: onecopy_store::Error) -> Self {
        use onecopy_store::Error::*;
        let message = error.to_string();
        match error {
            InvalidName(_) | Invalid(_) | Unsupported(_) => Self::bad_request(message),
            NotFound(_) => Self::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"),
            NotOurs(_) => Self::new(StatusCode::FORBIDDEN, message),
            Cancelled | Failed(_) => Self::internal(message),
        }
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(format!("the server has a bug: {error}"))
    }
}

/// Does `work` off the thread that serves connections. If it panics, that is the request's failure.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Outcome<T> + Send + 'static) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await?
}
