//! Reading a checkpoint's JSON files, and refusing what they describe.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::hub::Repo;
use crate::text::decode_text;

pub fn read_json<T: DeserializeOwned>(repo: &Repo, name: &str) -> Result<T> {
    parse_json(&repo.read(name)?, name)
}

pub fn read_optional_json<T: DeserializeOwned>(repo: &Repo, name: &str) -> Result<Option<T>> {
    repo.has(name).then(|| read_json(repo, name)).transpose()
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    let parsed = decode_text(bytes).and_then(|json| serde_json::from_str(&json).map_err(|error| error.to_string()));
    parsed.map_err(|error| anyhow!("{} is damaged: {}", name.escape_debug(), error.replace(char::is_control, " ")))
}

/// `what` may quote a file, so it is kept short and free of control characters.
pub fn unsupported(what: impl std::fmt::Display) -> anyhow::Error {
    let what = what.to_string().replace(char::is_control, " ");
    Error::Unsupported(format!("{what:.400} cannot be converted; look for a GGUF version of the model")).into()
}
