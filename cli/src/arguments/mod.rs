//! The command line before clap reads it, and what counts as wrong usage.

mod ranges;
mod spellings;
mod translation;

use std::str::FromStr;

pub use self::spellings::with_spellings_in_help;
pub use self::translation::translate;

/// A number, or -1 for the default.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OrDefault<T>(pub Option<T>);

impl<T: FromStr> FromStr for OrDefault<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (text != "-1").then(|| text.parse()).transpose().map(Self)
    }
}

/// An error that ends the program with the status for wrong usage.
pub fn wrong_usage(message: impl Into<String>) -> anyhow::Error {
    onecopy::Error::InvalidOption(message.into()).into()
}

pub fn is_wrong_usage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(onecopy::Error::InvalidOption(_)))
}
