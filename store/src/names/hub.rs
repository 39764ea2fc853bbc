//! `owner/repo[:QUANT]`.

use std::fmt;

use anyhow::{Result, bail};

/// A repository's name, whose parts are safe in a path and in a URL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RepoId {
    pub owner: String,
    pub name: String,
}

impl RepoId {
    pub fn new(owner: &str, name: &str) -> Option<Self> {
        (is_valid(owner) && is_valid(name)).then(|| Self { owner: owner.to_owned(), name: name.to_owned() })
    }

    pub fn is_spelling_of(&self, other: &Self) -> bool {
        self.owner.eq_ignore_ascii_case(&other.owner) && self.name.eq_ignore_ascii_case(&other.name)
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

/// A repository, and which of its quants or files is meant.
#[derive(Debug)]
pub struct HubName {
    pub repo: RepoId,
    pub quant: Option<String>,
}

impl HubName {
    /// `None` if `text` looks like a path, and an error if it is an address of something else.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        match Self::after_host(text).map(|rest| Self::bare(rest.trim_end_matches('/'))) {
            Some(Some(name)) => Ok(Some(name)),
            // With a host before it, even a repository whose name ends in .gguf is not taken for a file.
            None if !text.contains("://") => {
                Ok(Self::bare(text).filter(|name| !name.repo.name.to_ascii_lowercase().ends_with(".gguf")))
            }
            _ => bail!(
                "{text:?} is not a Hugging Face repository; write it as owner/repo, owner/repo:QUANT or owner/repo:FILE.gguf"
            ),
        }
    }

    /// The rest of a name that starts with one of the hub's hosts.
    pub fn after_host(text: &str) -> Option<&str> {
        let (host, rest) = text.strip_prefix("https://").unwrap_or(text).split_once('/')?;
        ["hf.co", "huggingface.co"].iter().any(|known| host.eq_ignore_ascii_case(known)).then_some(rest)
    }

    fn bare(text: &str) -> Option<Self> {
        let (repo, quant) = text.split_once(':').map_or((text, None), |(repo, quant)| (repo, Some(quant)));
        let (owner, name) = repo.split_once('/')?;
        let repo = RepoId::new(owner, name).filter(|_| quant != Some(""))?;
        // `latest` is how Ollama spells the default.
        Some(Self { repo, quant: quant.filter(|quant| !quant.eq_ignore_ascii_case("latest")).map(str::to_owned) })
    }
}

/// The hub's rule. It forbids `--` because that separates the parts in the cache's folder names.
fn is_valid(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && part.trim_matches(['.', '-']) == part
        && !part.contains("--")
        && !part.contains("..")
}
