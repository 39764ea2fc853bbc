//! The environment variables that the hub's clients share.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::environment::Environment;

#[derive(Clone)]
pub struct HubSettings {
    pub environment: Environment,
    /// The hub's address, which may have a password in it.
    pub(super) endpoint: String,
    pub home: PathBuf,
    pub hub_cache: PathBuf,
    pub offline: bool,
    pub(super) withholds_token: bool,
}

impl HubSettings {
    pub fn of(environment: &Environment) -> Result<Self> {
        let path = |name| path(environment, name);
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(environment.home()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let home = home.context("there is no home folder to keep models in; set HF_HOME")?;
        Ok(Self {
            environment: environment.clone(),
            endpoint: environment.text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            hub_cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            offline: is_set(environment, "HF_HUB_OFFLINE"),
            withholds_token: is_set(environment, "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
            home,
        })
    }

    /// `HF_TOKEN`, or else the one that `hf auth login` saved.
    pub fn token(&self) -> Result<Option<String>> {
        if self.withholds_token {
            return Ok(None);
        }
        let file = path(&self.environment, "HF_TOKEN_PATH").unwrap_or_else(|| self.home.join("token"));
        let given = self.environment.text("HF_TOKEN").or_else(|| self.environment.text("HUGGING_FACE_HUB_TOKEN"));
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

fn is_set(environment: &Environment, name: &str) -> bool {
    environment
        .text(name)
        .is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word)))
}

/// `~` is expanded as the Python client does, so that both find the same folder.
fn path(environment: &Environment, name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(environment.raw(name)?);
    Some(match (path.strip_prefix("~"), environment.home()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}
