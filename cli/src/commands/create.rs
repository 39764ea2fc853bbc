//! `onecopy create` and `onecopy cp`: new models that share another's weights.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use onecopy_store::catalog;
use onecopy_store::created::{self, Modelfile, Recipe};
use onecopy_store::model::LocalModel;

use crate::text::note;
use crate::{input, store};

#[derive(clap::Args)]
pub struct CreateArgs {
    /// The new model's name, as NAME[:TAG]
    name: String,
    /// A Modelfile, as Ollama takes it
    #[arg(short, long, default_value = "Modelfile")]
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct CopyArgs {
    /// A name from `onecopy list`, or a GGUF file
    source: OsString,
    /// The new name, as NAME[:TAG]
    destination: String,
}

pub fn create(CreateArgs { name, file }: CreateArgs) -> Result<()> {
    created::check_name(&name)?;
    let modelfile = Modelfile::parse(&input::read_file(&file)?).with_context(|| format!("cannot use {file:?}"))?;
    let folder = file.parent().filter(|_| file.is_file() && !input::is_stdin(&file)).unwrap_or(Path::new(""));
    let (base, recipe) = modelfile.resolve(&store::environment(), folder, store::terminal())?;
    save(&name, &base, &recipe)
}

pub fn copy(CopyArgs { source, destination }: CopyArgs) -> Result<()> {
    let base = match source.to_str() {
        _ if Path::new(&source).is_file() => LocalModel::at(source),
        Some(name) => catalog::find(&store::environment(), name)?.model,
        None => bail!("no such file: {source:?}"),
    };
    save(&destination, &base, &Recipe::default())
}

pub fn save(name: &str, base: &LocalModel, recipe: &Recipe) -> Result<()> {
    created::create(&store::environment(), name, base, recipe, &store::terminal())?;
    note(format_args!("created {name}"));
    Ok(())
}
