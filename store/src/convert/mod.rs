//! Converts a `transformers` checkpoint to GGUF.
//!
//! Planning reads only the small files and the safetensors headers, so whatever is unsupported is refused before any
//! weights are downloaded. Running holds one row of one tensor in memory.

mod bert;
mod bpe;
mod config;
mod family;
mod files;
mod head;
mod llama;
mod safetensors;
mod sentencepiece;
mod tensors;
mod tokenizer;
mod tokenizer_json;
mod tower;
mod unigram;
mod vocabulary;
mod wordpiece;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use onecopy_loader::gguf::{Gguf, Header, Metadata, Writer};
use onecopy_loader::quant::Format;

use self::config::Config;
use self::head::Head;
use self::tensors::{Origin, Plan, Planned};
use crate::disk::{self, cannot_write};
use crate::error::Error;
use crate::hub::Repo;

/// The key whose value ends with the commit that was converted.
const SOURCE_KEY: &str = "general.source.repo_url";
/// How the names end of all the files that a conversion reads.
const INPUTS: [&str; 4] = [".safetensors", ".json", ".jinja", ".model"];

/// How the matrices are stored. Vectors are always F32.
#[derive(Debug, Clone, Copy)]
pub enum Precision {
    Q8_0,
    F16,
}

impl Precision {
    pub const ALL: [Self; 2] = [Self::Q8_0, Self::F16];

    pub fn from_quant(quant: Option<&str>) -> Option<Self> {
        let Some(quant) = quant else { return Some(Self::Q8_0) };
        Self::ALL.into_iter().find(|precision| precision.name().eq_ignore_ascii_case(quant))
    }

    pub fn name(self) -> &'static str {
        self.format().name()
    }

    fn format(self) -> Format {
        match self {
            Self::Q8_0 => Format::Q8_0,
            Self::F16 => Format::F16,
        }
    }

    /// `general.file_type`, which is numbered differently from tensor types.
    fn file_type(self) -> u32 {
        match self {
            Self::Q8_0 => 7,
            Self::F16 => 1,
        }
    }
}

/// Everything about the file to be written but its weights.
pub struct Conversion {
    precision: Precision,
    metadata: Metadata,
    tensors: Vec<Planned>,
}

impl Conversion {
    pub fn plan(repo: &Repo, quant: Option<&str>) -> Result<Self> {
        ensure!(
            safetensors::is_checkpoint(repo),
            Error::Unsupported(
                "it has neither GGUF files nor model.safetensors; look for a GGUF version of the model".into()
            )
        );
        let precision = Precision::from_quant(quant).with_context(|| {
            let quant = quant.unwrap_or_default().escape_debug();
            Error::NotFound(format!(
                "it holds safetensors, which convert to Q8_0 or F16; for {quant}, look for a GGUF version"
            ))
        })?;
        let config = Config::read(repo)?;
        let head = Head::read(repo, &config)?;
        let mut stored = safetensors::list(repo)?;
        if let Head::Embedding { dense, .. } = &head {
            for module in dense {
                stored.extend(safetensors::list_module(repo, &module.folder)?);
            }
        }

        let mut metadata = Metadata::default();
        metadata
            .set("general.type", "model")
            .set("general.name", repo.id.name.as_str())
            .set(SOURCE_KEY, format!("https://huggingface.co/{}/tree/{}", repo.id, repo.commit))
            .set("general.file_type", precision.file_type())
            .set("general.quantization_version", 2_u32);
        config.describe(&mut metadata);
        head.describe(config.model_type, &mut metadata);
        let vocabulary = tokenizer::describe(repo, &config, &head, &mut metadata)?;

        let mut plan = Plan::new(stored, precision.format());
        if let Some(tower) = &config.tower {
            tower.describe(config.hidden_size, &mut metadata);
            tower.plan(config.hidden_size, &mut plan)?;
        }
        match config.model_type.is_bert() {
            true => bert::plan(&config, &head, metadata.require(tokenizer::TOKEN_TYPES_KEY)?, &mut plan)?,
            false => llama::plan(&config, &head, &vocabulary, &mut plan)?,
        }
        Ok(Self { precision, metadata, tensors: plan.finish()? })
    }

    /// The header that [`Self::run`] writes.
    pub fn header(&self) -> Result<Header> {
        let mut bytes = Vec::new();
        self.writer(&mut bytes)?;
        Ok(Header::parse(&bytes)?)
    }

    /// The converted file, if it is whole and was made from the files that the repository has today.
    pub fn current(repo: &Repo, precision: Precision) -> Result<Option<PathBuf>> {
        let path = repo.cache.converted(precision.name());
        let Ok(file) = Gguf::open(&path) else { return Ok(None) };
        let source = file.header().metadata().get::<&str>(SOURCE_KEY).ok().flatten().unwrap_or_default();
        let commit = source.rsplit('/').next().unwrap_or(source);
        Ok(repo.is_unchanged_since(commit, |name| INPUTS.iter().any(|end| name.ends_with(end)))?.then_some(path))
    }

    /// Downloads the weights and writes the file, which has a temporary name until it is whole.
    pub fn run(&self, repo: &Repo) -> Result<PathBuf> {
        let path = repo.cache.converted(self.precision.name());
        let _lock = disk::lock(&path.with_extension("lock"), &format!("converting {}", repo.id), &repo.observer)?;
        if let Some(path) = Self::current(repo, self.precision)? {
            return Ok(path);
        }
        let mut shards = BTreeMap::new();
        for tensor in &self.tensors {
            if let Origin::Stored { stored, .. } = &tensor.origin
                && !shards.contains_key(stored.file.as_str())
            {
                shards.insert(stored.file.as_str(), repo.fetch(&stored.file)?);
            }
        }
        let temporary = path.with_extension("incomplete");
        let written = self.write(repo, &shards, &temporary);
        if written.is_err() {
            // A conversion does not resume, and the disk may be full.
            let _ = fs::remove_file(&temporary);
        }
        written.with_context(|| format!("cannot convert {}", repo.id))?;
        fs::rename(&temporary, &path).map_err(cannot_write(&path))?;
        repo.observer.tidied(repo.cache.discard_checkpoint(Some(&repo.commit)))?;
        Ok(path)
    }

    /// Whether [`Self::run`] has written the file at `path`, or is at work on it.
    pub fn is_done_or_running(path: &Path) -> Result<bool> {
        let lock = path.with_extension("lock");
        Ok((lock.exists() && disk::try_lock(&lock)?.is_none()) || path.exists())
    }

    /// Deletes what [`Self::run`] wrote or began to write at `path`, and gives its size.
    pub fn discard(path: &Path) -> Result<Option<u64>> {
        let lock = path.with_extension("lock");
        let _lock = match lock.exists() {
            true => Some(disk::try_lock(&lock)?.context("it is being converted; stop that first")?),
            false => None,
        };
        Ok(disk::delete(path)?.max(disk::delete(&path.with_extension("incomplete"))?))
    }

    fn write(&self, repo: &Repo, shards: &BTreeMap<&str, PathBuf>, path: &Path) -> Result<()> {
        let bytes = self.tensors.iter().map(Planned::bytes).sum();
        let title = format!("Converting {} to {}", repo.id, self.precision.name());
        let (progress, mut written) = (repo.observer.start(Some(&title), bytes, title.clone(), None)?, 0);
        let file = File::create(path).map_err(cannot_write(path))?;
        let mut writer = self.writer(BufWriter::with_capacity(1 << 20, &file)).map_err(cannot_write(path))?;
        for tensor in &self.tensors {
            tensor.encode(shards, |row| {
                written += row.len() as u64;
                progress.set(written)?;
                writer.write_all(row).map_err(cannot_write(path))
            })?;
        }
        writer.finish().and_then(|_| file.sync_all()).map_err(cannot_write(path))
    }

    fn writer<W: Write>(&self, out: W) -> std::io::Result<Writer<W>> {
        let tensors = self.tensors.iter().map(|tensor| (&tensor.name, &tensor.dims[..], tensor.format));
        Writer::new(out, &self.metadata, tensors)
    }
}
