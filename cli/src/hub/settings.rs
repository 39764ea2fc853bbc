//! The environment variables that the hub's clients share.

use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

use crate::fetch::variables::text;

#[derive(Clone)]
pub struct Settings {
    /// It may have a password.
    pub(super) endpoint: String,
    pub home: PathBuf,
    pub hub_cache: PathBuf,
    pub offline: bool,
    pub(super) withholds_token: bool,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let home = home.context("there is no home folder to keep models in; set HF_HOME")?;
        Ok(Self {
            endpoint: text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            hub_cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            offline: is_set("HF_HUB_OFFLINE"),
            withholds_token: is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
            home,
        })
    }

    /// `HF_TOKEN`, or else the one that `hf auth login` saved.
    pub fn token(&self) -> Result<Option<String>> {
        if self.withholds_token {
            return Ok(None);
        }
        let file = path("HF_TOKEN_PATH").unwrap_or_else(|| self.home.join("token"));
        let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let token = match given.map_or_else(|| fs::read_to_string(&file), Ok) {
            Ok(token) => token.trim().to_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error).with_context(|| format!("cannot read the token in {}", file.display())),
        };
        ensure!(
            token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the Hugging Face token has characters that no token has; check HF_TOKEN and {}",
            file.display()
        );
        Ok(Some(token).filter(|token| !token.is_empty()))
    }
}

fn is_set(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word)))
}

/// `~` is expanded as the Python client does, so that both find the same folder.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}
