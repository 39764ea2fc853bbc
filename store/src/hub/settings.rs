//! The environment variables that the hub's clients share.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::disk::read_text;
use crate::environment::Environment;
use crate::text::decode_text;

#[derive(Clone)]
pub struct HubSettings {
    pub environment: Environment,
    /// The hub's address, which may have a password in it.
    pub(super) endpoint: String,
    pub home: PathBuf,
    pub hub_cache: PathBuf,
    /// The variable that forbids requests, if one does.
    pub offline: Option<&'static str>,
    pub(super) avoids_symlinks: bool,
    pub(super) withholds_token: bool,
}

impl HubSettings {
    pub fn of(environment: &Environment) -> Result<Self> {
        let path = |name| path(environment, name);
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(environment.home()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let home = home.context("there is no home folder to keep models in; set HF_HOME")?;
        let offline =
            ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| environment.text(name).is_some());
        Ok(Self {
            environment: environment.clone(),
            endpoint: environment.text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            hub_cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            offline: offline.filter(|name| environment.is_on(name)),
            avoids_symlinks: environment.is_on("HF_HUB_DISABLE_SYMLINKS"),
            withholds_token: environment.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
            home,
        })
    }

    /// The token of `HF_PROFILE`, or else `HF_TOKEN`, or else the one that `hf auth login` saved.
    pub fn token(&self) -> Result<Option<String>> {
        if self.withholds_token {
            return Ok(None);
        }
        let file = path(&self.environment, "HF_TOKEN_PATH").unwrap_or_else(|| self.home.join("token"));
        let given = self.environment.text("HF_TOKEN").or_else(|| self.environment.text("HUGGING_FACE_HUB_TOKEN"));
        let of_profile =
            self.environment.text("HF_PROFILE").map(|profile| profile_token(&file, &profile)).transpose()?;
        // Unlike other small files, this one may be a pipe from a password manager, or `/dev/null`.
        let saved = || decode_text(&fs::read(&file)?).map(String::from).map_err(io::Error::other);
        let token = match of_profile.or(given).map_or_else(saved, Ok) {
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

/// `hf auth login` keeps each profile as a section of an INI file, beside the file of the current token.
fn profile_token(token_file: &Path, profile: &str) -> Result<String> {
    let (file, heading) = (token_file.with_file_name("stored_tokens"), format!("[oauth-{profile}]"));
    let text = read_text(&file).with_context(|| format!("HF_PROFILE is set, and {} cannot be read", file.display()))?;
    let section = text.lines().map(str::trim).skip_while(|line| *line != heading).skip(1);
    let mut entries = section.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    let token = entries.find(|(key, _)| key.trim() == "hf_token").map(|(_, token)| token.to_owned());
    token.with_context(|| format!("{} has no profile {profile:?}; check HF_PROFILE", file.display()))
}

/// `~` and then variables are expanded, as the Python client does, so that both find the same folder.
fn path(environment: &Environment, name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(environment.raw(name)?);
    let expand = |path: &Path| path.to_str().map_or(path.into(), |text| expanded(text, environment).into());
    Some(match (path.strip_prefix("~"), environment.home()) {
        (Ok(rest), Some(home)) => home.join(expand(rest)),
        _ => expand(&path),
    })
}

/// Replaces `$NAME`, `${NAME}` and on Windows `%NAME%`, where that variable is set.
fn expanded(mut text: &str, environment: &Environment) -> OsString {
    let mut result = OsString::new();
    while let Some(at) = text.find(|letter| letter == '$' || (cfg!(windows) && letter == '%')) {
        let (sign, after) = text[at..].split_at(1);
        let word = after.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(after.len());
        let reference = match (sign, after.strip_prefix('{')) {
            ("%", _) => after.split_once('%'),
            (_, Some(braced)) => braced.split_once('}'),
            _ => Some(after.split_at(word)),
        };
        let known = reference.and_then(|(name, rest)| Some((environment.raw(name)?, rest)));
        let (value, rest) = known.unwrap_or((sign.into(), after));
        result.extend([text[..at].into(), value]);
        text = rest;
    }
    result.push(text);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The results are those of Python's `expandvars(expanduser(text))`.
    #[test]
    fn paths_are_expanded_as_in_python() {
        let percent = if cfg!(windows) { "/disk/hf" } else { "%DATA%/hf" };
        for (text, expected) in [
            ("~/$WHO/hf", "/home/me/hf"),
            ("$DATA/${WHO}s/$WHO.x", "/disk/mes/me.x"),
            ("$UNSET/${UNSET}/$WHOM/é$", "$UNSET/${UNSET}/$WHOM/é$"),
            ("/a/~/${WHO", "/a/~/${WHO"),
            ("%DATA%/hf", percent),
        ] {
            let variables = [("HF_HOME", text), ("DATA", "/disk"), ("WHO", "me")];
            let lookup =
                move |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.into());
            assert_eq!(
                HubSettings::of(&Environment::new(Some("/home".into()), lookup)).unwrap().home,
                Path::new(expected)
            );
        }
    }
}
