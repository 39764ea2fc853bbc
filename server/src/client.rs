//! Asks a running server, ours or Ollama's, what it has loaded.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::address::{Address, agent};

/// Unloading may first write cached prompts to the disk.
const PATIENCE: Duration = Duration::from_secs(60);

/// A connection's settings.
pub struct Client {
    /// Where the server listens.
    pub address: Address,
    /// The key that it asks for, if any.
    pub api_key: Option<String>,
}

/// A model in a server's memory, as `/api/ps` has it.
#[derive(Deserialize)]
pub struct LoadedModel {
    /// The name that it was last asked for by.
    pub name: String,
    /// The bytes that it takes.
    pub size: u64,
    /// Those of them that are on GPUs.
    #[serde(default)]
    pub size_vram: u64,
    /// The context of a request that sets none.
    pub context_length: Option<usize>,
    expires_at: String,
}

impl LoadedModel {
    /// Reads the answer of [`Client::loaded`].
    pub fn all_in(answer: &Value) -> Result<Vec<Self>> {
        Vec::deserialize(&answer["models"]).context("the server's answer is not a list of models")
    }

    /// How long it stays if no other request comes.
    pub fn time_left(&self) -> Option<Duration> {
        let expiry = SystemTime::from(chrono::DateTime::parse_from_rfc3339(&self.expires_at).ok()?);
        Some(expiry.duration_since(SystemTime::now()).unwrap_or_default())
    }
}

impl Client {
    /// The answer of `/api/ps`.
    pub fn loaded(&self) -> Result<Value> {
        self.ask("/api/ps", None)
    }

    /// Unloads a model at once if it is idle, and otherwise as soon as it is.
    pub fn unload(&self, model: &str) -> Result<()> {
        self.ask("/api/generate", Some(json!({ "model": model, "keep_alive": 0, "stream": false }))).map(drop)
    }

    fn ask(&self, path: &str, body: Option<Value>) -> Result<Value> {
        let url = self.address.url();
        let mut request = ureq::http::Request::builder().uri(format!("{url}{path}"));
        if let Some(key) = &self.api_key {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        let sent = match body {
            Some(body) => agent(PATIENCE).run(request.method("POST").body(body.to_string())?),
            None => agent(PATIENCE).run(request.body(())?),
        };
        let mut response = sent.with_context(|| format!("no server answers at {url}; `onecopy serve` starts one"))?;
        let answer =
            response.body_mut().read_to_vec().ok().and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
        match (response.status(), &answer) {
            (status, Some(answer)) if status.is_success() => Ok(answer.clone()),
            (_, Some(answer)) if let Some(error) = answer["error"].as_str() => bail!("{error}"),
            (status, _) => bail!("{url} answers with status {status}, and not as onecopy or Ollama would"),
        }
    }
}
