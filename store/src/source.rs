//! Turns a MODEL argument into files on this machine: a path, then a name in a store, then a download.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use onecopy_loader::gguf::Header;

use crate::convert::{Conversion, Precision};
use crate::environment::Environment;
use crate::error::Error;
use crate::hub::companions::{Candidates, Scope};
use crate::hub::{HubSettings, Repo, quants};
use crate::local::{Stores, downloads};
use crate::model::{Companion, LocalModel, Named, Preset, Preview};
use crate::names::{HubName, OllamaName};
use crate::progress::Observer;
use crate::registry::{Blob, Published};

/// The model that a path or a name leads to, downloaded and converted first if need be.
pub fn resolve(environment: &Environment, model: &OsStr, observer: Observer) -> Result<LocalModel, Error> {
    Ok(locate(environment, model, observer)?.fetch(environment)?)
}

/// As [`resolve`], for a text that is never taken for a path. `None` if it could only be one.
pub fn resolve_name(environment: &Environment, name: &str, observer: Observer) -> Result<Option<LocalModel>> {
    by_name(environment, name, observer)?.map(|source| source.fetch(environment)).transpose()
}

/// What [`resolve`] would give, without downloading any weights.
pub fn preview(environment: &Environment, model: &OsStr, observer: Observer) -> Result<Preview, Error> {
    let source = locate(environment, model, observer)?;
    let preview = source.preview();
    Ok(match source {
        Source::File(_) | Source::Stored(_) => preview.with_context(|| format!("cannot load {model:?}"))?,
        _ => preview?,
    })
}

/// Where a model is. No weights have been downloaded yet.
pub enum Source {
    File(PathBuf),
    Stored(Box<Named>),
    Gguf { repo: Repo, files: Vec<String> },
    Checkpoint { repo: Repo, conversion: Conversion },
    Registry(Box<Published>),
}

impl Source {
    pub fn on_hub(environment: &Environment, name: &HubName, observer: Observer) -> Result<Self> {
        let repo = Repo::open(&HubSettings::of(environment)?, name.repo.clone(), observer)?;
        if repo.files().any(quants::is_model) {
            let (files, remark) = quants::choose(repo.files(), name)?;
            let files = files.into_iter().map(str::to_owned).collect();
            remark.into_iter().try_for_each(|remark| repo.observer.say(remark))?;
            return Ok(Self::Gguf { repo, files });
        }
        if let Some(precision) = Precision::from_quant(name.quant.as_deref())
            && let Some(converted) = Conversion::current(&repo, precision)?
        {
            return Ok(Self::File(converted));
        }
        let conversion = Conversion::plan(&repo, name.quant.as_deref());
        let conversion = conversion.with_context(|| format!("cannot use {}", name.repo))?;
        Ok(Self::Checkpoint { repo, conversion })
    }

    pub fn in_registry(environment: &Environment, name: OllamaName, observer: Observer) -> Result<Self> {
        Ok(Self::Registry(Published::open(&HubSettings::of(environment)?, name, observer)?.into()))
    }

    /// Downloads what is not here, unless the environment's check refuses the model's header.
    pub fn fetch(self, environment: &Environment) -> Result<LocalModel> {
        // An older version of the file may be here, although the name did not lead to it.
        let Self::Gguf { repo, files } = &self else { return self.replace(environment, None) };
        let name = HubName { repo: repo.id.clone(), quant: Some(files[0].clone()) };
        let older = downloads::find(&HubSettings::of(environment)?, &name).map(|found| found.model());
        self.replace(environment, older.filter(LocalModel::is_whole).as_ref())
    }

    /// As [`Self::fetch`], where the download takes the place of `old`, which is whole.
    pub fn replace(self, environment: &Environment, old: Option<&LocalModel>) -> Result<LocalModel> {
        let mut preview = None;
        if let Some(check) = environment.check
            && let Some(name) = self.missing(old.is_some())?
        {
            let checked = check(preview.insert(self.preview()?), old.and_then(|old| old.preview().ok()).as_ref());
            checked.map_err(|why| Error::Unsupported(format!("{name} was not downloaded: {why}")))?;
        }
        let skipped = self.skips_projector(environment, preview, old)?.then_some(Companion::Projector);
        match self {
            Self::File(path) => Ok(LocalModel::at(path)),
            Self::Stored(found) => Ok(found.model),
            Self::Gguf { repo, files } => fetch_gguf(&repo, &files, old, skipped),
            Self::Checkpoint { repo, conversion } => conversion.run(&repo).map(LocalModel::at),
            Self::Registry(model) => model.pull(old.map(LocalModel::preset), skipped),
        }
    }

    /// Whether its projector is not to be downloaded. A model that sees is never replaced by one that cannot.
    fn skips_projector(
        &self,
        environment: &Environment,
        model: Option<Preview>,
        old: Option<&LocalModel>,
    ) -> Result<bool> {
        if environment.skips_projectors && old.is_none_or(|old| old.preset.projector.is_none()) {
            return Ok(true);
        }
        let Some(check) = environment.projector_check else { return Ok(false) };
        let (header, observer) = match self {
            Self::Gguf { repo, files } => {
                let chosen =
                    Candidates::of(repo.files(), &[]).choose(Companion::Projector, &files[0], Scope::Repository);
                let missing = chosen.filter(|chosen| matches!(repo.cached(chosen.files[0]), Ok(None)));
                (missing.map(|chosen| header_on_hub(repo, &chosen.files)), &repo.observer)
            }
            Self::Registry(model) => (
                model.missing_projector().map(|blob| header_in_registry(model, std::slice::from_ref(blob))),
                model.observer(),
            ),
            _ => return Ok(false),
        };
        let header = match header {
            Some(Ok(header)) => header,
            Some(Err(error)) if matches!(error.downcast_ref(), Some(Error::Cancelled)) => return Err(error),
            // Its download says what is wrong with the server.
            _ => return Ok(false),
        };
        let Err(why) = check(&model.map_or_else(|| self.preview(), Ok)?.header, &header) else { return Ok(false) };
        if let Some(Ok(())) = old.and_then(|old| old.judge_projector(check)) {
            bail!(Error::Unsupported(format!(
                "its new projector cannot be used: {why}; to have it all the same, remove the model first"
            )));
        }
        observer.say(format_args!("the model's vision projector is not downloaded: {why}")).map(|()| true)
    }

    /// What to call the model, if any of its weights are still to be fetched, or in an update any of its settings.
    fn missing(&self, is_update: bool) -> Result<Option<String>> {
        Ok(match self {
            Self::File(_) | Self::Stored(_) => None,
            Self::Gguf { repo, files } => {
                let paths = files.iter().map(|file| repo.cached(file)).collect::<Result<Vec<_>>>()?;
                paths.contains(&None).then(|| format!("{}/{}", repo.id, files[0]))
            }
            Self::Checkpoint { repo, .. } => Some(repo.id.to_string()),
            Self::Registry(model) => {
                let lacks_weights = model.weights.iter().any(|blob| !model.has(blob));
                (lacks_weights || (is_update && model.here().is_none())).then(|| model.name.to_string())
            }
        })
    }

    fn preview(&self) -> Result<Preview> {
        let (header, preset) = match self {
            Self::File(path) => return Ok(LocalModel::at(path).preview()?),
            Self::Stored(found) => return Ok(found.model.preview()?),
            Self::Gguf { repo, files } => (header_on_hub(repo, files)?, Preset::default()),
            Self::Checkpoint { conversion, .. } => (conversion.header()?, Preset::default()),
            Self::Registry(model) => (header_in_registry(model, &model.weights)?, model.preset.clone()),
        };
        Ok(Preview::of(header, preset))
    }
}

fn fetch_gguf(
    repo: &Repo,
    files: &[String],
    old: Option<&LocalModel>,
    skipped: Option<Companion>,
) -> Result<LocalModel> {
    repo.record_models(files);
    let (candidates, mut arrived) = (Candidates::of(repo.files(), &[]), Vec::new());
    let fetch = |wanted| {
        if let Some(chosen) =
            candidates.choose(wanted, &files[0], Scope::Repository).filter(|_| skipped != Some(wanted))
        {
            arrived.push((wanted, repo.fetch_shards(&chosen.files)?));
        }
        Ok(())
    };
    let (path, is_complete) =
        Companion::fetch_with(old.map(LocalModel::preset), &repo.observer, fetch, || repo.fetch_shards(files))?;
    if is_complete {
        repo.observer.tidied(repo.discard_older(&files[0], old.map(LocalModel::path)))?;
    }
    repo.record_arrival(files);
    let preset = Companion::found_by(|wanted| Some(arrived.iter().find(|(kind, _)| *kind == wanted)?.1.clone()));
    Ok(LocalModel::with(path, preset))
}

pub fn locate(environment: &Environment, model: &OsStr, observer: Observer) -> Result<Source> {
    let path = Path::new(model);
    let missing = match path.metadata() {
        Ok(_) => return Ok(Source::File(path.into())),
        Err(error) => error,
    };
    if let Some(text) = model.to_str()
        && let Some(source) = by_name(environment, text, observer)?
    {
        return Ok(source);
    }
    if matches!(missing.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename) {
        bail!(
            "no such file: {model:?}; give a GGUF file, a name from `onecopy list`, or a Hugging Face repository as \
             owner/repo[:QUANT]"
        );
    }
    Err(missing).with_context(|| format!("cannot read {model:?}"))
}

/// `None` for what can only be a path.
fn by_name(environment: &Environment, text: &str, observer: Observer) -> Result<Option<Source>> {
    let stores = Stores::scan(environment);
    if let Some(found) = stores.find(text)? {
        return Ok(Some(Source::Stored(found.into())));
    }
    let name = OllamaName::parse(text).filter(|_| !text.to_lowercase().ends_with(".gguf"));
    let advice = || stores.ollama.advice_for(text).unwrap_or_default();
    match (HubName::parse(text), name) {
        // `owner/repo` could also be a user's model in the registry. It is not tried there, since the same name may
        // belong to somebody else.
        (Ok(Some(on_hub)), name) => Source::on_hub(environment, &on_hub, observer).map(Some).map_err(|error| {
            match stores.ollama.similar_to(text) {
                Some(names) => anyhow!("{error:#}; Ollama's store has {names}"),
                None if Error::is_not_found(&error) && name.is_some_and(|name| name.is_in_registry()) => {
                    anyhow!("{error:#}; for a model in Ollama's registry, write ollama.com/{text}")
                }
                None => error,
            }
        }),
        (_, Some(name)) if name.is_in_registry() => match Source::in_registry(environment, name, observer) {
            Ok(source) => {
                // The model may well be in a store that is closed to us.
                stores.ollama.problems().for_each(|problem| log::warn!("{problem}"));
                Ok(Some(source))
            }
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unsupported(_))) => Err(error),
            Err(error) => bail!("no such file, and no model {text:?} on this machine: {error:#}; {}", advice()),
        },
        (Err(error), _) => Err(error),
        (Ok(None), Some(_)) => bail!("no such file or model: {text:?}; {}", advice()),
        (Ok(None), None) => Ok(None),
    }
}

fn header_on_hub(repo: &Repo, files: &[impl AsRef<str>]) -> Result<Header> {
    let header = |file: &str| remote_header(file, repo.size(file)?, |range| repo.read_range(file, range));
    Header::join(files.iter().map(|file| header(file.as_ref())))
}

fn header_in_registry(model: &Published, blobs: &[Blob]) -> Result<Header> {
    let header = |blob: &Blob| remote_header(&blob.name(), blob.size, |range| model.read_range(blob, range));
    Header::join(blobs.iter().map(header))
}

/// `read` gives the whole of a range, or fails.
fn remote_header(file: &str, size: u64, read: impl Fn(Range<u64>) -> Result<Vec<u8>>) -> Result<(String, Header)> {
    let fill =
        |start: u64, into: &mut [u8]| read(start..start + into.len() as u64).map(|bytes| into.copy_from_slice(&bytes));
    let header = Header::read(size, fill).with_context(|| format!("cannot read {file:?}"))?;
    let needed = header.data_end();
    ensure!(needed <= size, "{file:?} is truncated on its server: it has {size} of {needed} bytes");
    Ok((file.to_owned(), header))
}
