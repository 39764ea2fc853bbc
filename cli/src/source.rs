//! Turns a MODEL argument into a local GGUF file.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use onecopy_loader::Error;
use onecopy_loader::gguf::{Gguf, Header};

use crate::convert::{Conversion, Precision};
use crate::hub::{Cache, ModelName, Repo, Settings, choice};

/// Real headers reach about 15 MiB, nearly all of it vocabulary.
const MAX_REMOTE_HEADER: u64 = 128 << 20;

/// The GGUF file that `model` names, downloaded and converted first if need be.
pub fn resolve(model: &OsStr) -> Result<PathBuf> {
    match locate(model)? {
        Source::Local(path) => Ok(path),
        Source::Gguf { repo, file } => repo.fetch(&file),
        Source::Checkpoint { repo, conversion } => conversion.run(&repo),
    }
}

/// The header of the file that [`resolve`] would give, without downloading any weights.
pub fn header(model: &OsStr) -> Result<Header> {
    match locate(model)? {
        Source::Local(path) => Ok(Gguf::read_header(path)?),
        Source::Gguf { repo, file } => remote_header(&repo, &file),
        Source::Checkpoint { conversion, .. } => conversion.header(),
    }
}

enum Source {
    Local(PathBuf),
    Gguf { repo: Repo, file: String },
    Checkpoint { repo: Repo, conversion: Conversion },
}

fn locate(model: &OsStr) -> Result<Source> {
    let path = Path::new(model);
    let missing = match path.metadata() {
        Ok(_) => return Ok(Source::Local(path.to_owned())),
        Err(error) => error,
    };
    let Some(name) = model.to_str().map(ModelName::parse).transpose()?.flatten() else {
        if matches!(missing.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename) {
            bail!("no such file: {model:?}; give a GGUF file, or a Hugging Face repository as owner/repo[:QUANT]");
        }
        return Err(missing).with_context(|| format!("cannot read {model:?}"));
    };

    let settings = Settings::from_env()?;
    let cache = Cache::new(&settings, &name.repo);
    if let Some(path) = cached(&cache, &name) {
        return Ok(Source::Local(path));
    }
    let repo = Repo::open(settings, cache, name.repo.clone())?;
    if repo.files().any(choice::is_model) {
        let file = choice::choose(repo.files(), &name)?.to_owned();
        return Ok(Source::Gguf { repo, file });
    }
    let conversion = Conversion::plan(&repo, name.quant.as_deref());
    let conversion = conversion.with_context(|| format!("cannot use {}", name.repo))?;
    Ok(Source::Checkpoint { repo, conversion })
}

fn cached(cache: &Cache, name: &ModelName) -> Option<PathBuf> {
    let downloaded = cache.snapshots().into_iter().find_map(|commit| {
        let files = cache.files(&commit);
        cache.file(&commit, choice::choose(files.keys().map(String::as_str), name).ok()?).ok()
    });
    let converted = || Some(cache.converted(Precision::from_quant(name.quant.as_deref())?.name()));
    downloaded.or_else(|| converted().filter(|path| path.is_file()))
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
