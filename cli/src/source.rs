//! Turns a MODEL argument into files on this machine: a path, then a name in a store, then a download.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use onecopy_loader::Error;
use onecopy_loader::gguf::Header;

use crate::convert::Conversion;
use crate::hub::{Cache, ModelName, Repo, Settings, choice};
use crate::stores::{LocalModel, Preview, Stores};

/// Real headers reach about 15 MiB, nearly all of it vocabulary.
const MAX_REMOTE_HEADER: u64 = 128 << 20;

/// The model that `model` names, downloaded and converted first if need be.
pub fn resolve(model: &OsStr) -> Result<LocalModel> {
    match locate(model)? {
        Source::Local(local) => Ok(*local),
        Source::Gguf { repo, files } => {
            let paths = files.iter().map(|file| repo.fetch(file)).collect::<Result<Vec<_>>>()?;
            Ok(LocalModel::at(&paths[0]))
        }
        Source::Checkpoint { repo, conversion } => conversion.run(&repo).map(LocalModel::at),
    }
}

/// What [`resolve`] would give, without downloading any weights.
pub fn preview(model: &OsStr) -> Result<Preview> {
    match locate(model)? {
        Source::Local(local) => local.preview().with_context(|| format!("cannot load {model:?}")),
        Source::Gguf { repo, files } => {
            let headers = files.iter().map(|file| anyhow::Ok((file.clone(), remote_header(&repo, file)?)));
            Header::join(headers).map(Preview::of)
        }
        Source::Checkpoint { conversion, .. } => conversion.header().map(Preview::of),
    }
}

enum Source {
    Local(Box<LocalModel>),
    Gguf { repo: Repo, files: Vec<String> },
    Checkpoint { repo: Repo, conversion: Conversion },
}

fn locate(model: &OsStr) -> Result<Source> {
    let path = Path::new(model);
    let missing = match path.metadata() {
        Ok(_) => return Ok(Source::Local(LocalModel::at(path).into())),
        Err(error) => error,
    };
    if let Some(text) = model.to_str() {
        let stores = Stores::from_env();
        if let Some(local) = stores.find(text)? {
            return Ok(Source::Local(local.into()));
        }
        if let Some(name) = ModelName::parse(text)? {
            return on_hub(&name).map_err(|error| match stores.ollama.similar_to(text) {
                Some(names) => anyhow!("{error:#}; Ollama's store has {names}"),
                None => error,
            });
        }
        if let Some(advice) = stores.ollama.advice_for(text).filter(|_| !text.to_lowercase().ends_with(".gguf")) {
            bail!("no such file or model: {model:?}; {advice}");
        }
    }
    if matches!(missing.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename) {
        bail!(
            "no such file: {model:?}; give a GGUF file, a name from `onecopy list`, or a Hugging Face repository as \
             owner/repo[:QUANT]"
        );
    }
    Err(missing).with_context(|| format!("cannot read {model:?}"))
}

fn on_hub(name: &ModelName) -> Result<Source> {
    let settings = Settings::from_env()?;
    let cache = Cache::new(&settings, &name.repo);
    let repo = Repo::open(settings, cache, name.repo.clone())?;
    if repo.files().any(choice::is_model) {
        let files = choice::choose(repo.files(), name)?.into_iter().map(str::to_owned).collect();
        return Ok(Source::Gguf { repo, files });
    }
    let conversion = Conversion::plan(&repo, name.quant.as_deref());
    let conversion = conversion.with_context(|| format!("cannot use {}", name.repo))?;
    Ok(Source::Checkpoint { repo, conversion })
}

/// A header does not state its length, so twice as much is read each time until it parses.
fn remote_header(repo: &Repo, file: &str) -> Result<Header> {
    let size = repo.size(file)?;
    let (mut bytes, mut end) = (Vec::new(), 1 << 20);
    loop {
        bytes.append(&mut repo.read_range(file, bytes.len() as u64..size.min(end))?);
        match Header::parse(&bytes) {
            Err(Error::TruncatedHeader) if end < size && end < MAX_REMOTE_HEADER => end *= 2,
            Err(Error::TruncatedHeader) if end < size => bail!("{file:?} has a header of more than {} MiB", end >> 20),
            parsed => return parsed.with_context(|| format!("cannot read {file:?}")),
        }
    }
}
