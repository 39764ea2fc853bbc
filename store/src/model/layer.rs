//! One entry of a manifest in Ollama's layout.

use std::fs::Metadata;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

const LAYER_PREFIX: &str = "application/vnd.ollama.image.";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layer {
    pub media_type: String,
    pub digest: String,
    pub size: Option<u64>,
    /// Where its file is, if that is not a blob. Only a model that was created here may say so.
    #[serde(rename = "onecopy.path", skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The [`modified_at`] of a file that its user can rewrite.
    #[serde(rename = "onecopy.modified", skip_serializing_if = "Option::is_none")]
    pub modified: Option<u64>,
}

/// When a file was last written, in whole seconds since 1970, which any copy that keeps times can hold.
pub fn modified_at(about: &Metadata) -> Option<u64> {
    Some(about.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

impl Layer {
    pub fn new(kind: &str, digits: &str, size: u64) -> Self {
        let (media_type, digest) = (format!("{LAYER_PREFIX}{kind}"), format!("sha256:{digits}"));
        Self { media_type, digest, size: Some(size), path: None, modified: None }
    }

    /// Whether its file, at `path`, is not as it was when the model was created.
    pub fn is_rewritten(&self, path: &Path) -> bool {
        let differs = |about: Metadata| (modified_at(&about), Some(about.len())) != (self.modified, self.size);
        self.modified.is_some() && path.metadata().is_ok_and(differs)
    }

    /// What the layer holds: `model`, `params` and so on.
    pub fn kind(&self) -> &str {
        self.media_type.strip_prefix(LAYER_PREFIX).unwrap_or(&self.media_type)
    }
}
