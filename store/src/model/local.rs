//! A model whose files are on this machine.

use std::path::{Path, PathBuf};

use onecopy_loader::gguf::{Gguf, Header, Stamp};
use onecopy_loader::{Error, Result};

use super::companion::Companion;
use super::layer::Layer;
use super::preset::Preset;
use crate::disk::{children, size_of_file};
use crate::environment::ProjectorCheck;
use crate::hub::companions::{Candidates, Scope};

/// A model's files, and the settings that its store keeps beside them.
#[derive(Debug, Clone)]
pub struct LocalModel {
    /// One file, which may be any of its shards; or all of the shards, where their names do not lead to each other.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) preset: Preset,
    /// The layers of its manifest that are on this machine, with their files.
    pub(crate) layers: Vec<(Layer, PathBuf)>,
}

/// A model as far as it is known without its weights.
pub struct Preview {
    /// The header of all its shards.
    pub header: Header,
    /// Its settings, within what it was trained for.
    pub preset: Preset,
    /// Why it could not be opened: some of the weights are missing.
    pub damage: Option<Error>,
}

impl Preview {
    pub(crate) fn of(header: Header, preset: Preset) -> Self {
        Self { preset: preset.within_limits_of(&header), header, damage: None }
    }
}

impl LocalModel {
    /// A plain file, with no settings. Its drafter and its projector are those beside it that their names tie to it.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let beside = children(&path.with_file_name(".")).unwrap_or_default();
        let files = beside.iter().filter(|(name, path)| name.to_ascii_lowercase().ends_with(".gguf") && path.is_file());
        let candidates = Candidates::of(files.map(|(name, _)| name.as_str()), &[]);
        let preset = Companion::found_by(|wanted| {
            let chosen = candidates.choose(wanted, path.file_name()?.to_str()?, Scope::Folder)?;
            Some(path.with_file_name(chosen.files[0]))
        });
        Self::with(path, preset)
    }

    pub(crate) fn with(path: PathBuf, preset: Preset) -> Self {
        Self { files: vec![path], preset, layers: Vec::new() }
    }

    /// The same model, with this projector in the place of any that it has.
    #[must_use]
    pub fn with_projector(mut self, path: &Path) -> Self {
        self.preset.projector = Some(path.to_owned());
        self
    }

    /// Its file, or one of its shards.
    pub fn path(&self) -> &Path {
        &self.files[0]
    }

    /// The files that its store names for it.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Its settings as they are stored, so their context is not yet within what the model was trained for.
    pub fn preset(&self) -> &Preset {
        &self.preset
    }

    /// The size of its projector's file, or 0 if it has none.
    pub fn projector_bytes(&self) -> u64 {
        self.preset.projector.as_deref().and_then(size_of_file).unwrap_or(0)
    }

    /// What `check` says of its projector, if it has one.
    pub(crate) fn judge_projector(&self, check: ProjectorCheck) -> Option<Result<(), String>> {
        let path = self.preset.projector.as_ref()?;
        let headers = self.preview().and_then(|model| Ok((model.header, Gguf::read_header(path)?)));
        Some(headers.map_err(|error| error.to_string()).and_then(|(model, projector)| check(&model, &projector)))
    }

    /// These differ after any change to any of its files.
    pub fn stamps(&self) -> Result<Vec<Stamp>> {
        Gguf::stamps(&self.files)
    }

    /// Opens its files, and gives its settings within what it was trained for.
    pub fn open(&self) -> Result<(Gguf, Preset)> {
        let file = Gguf::open_files(&self.files)?;
        let preset = self.preset.clone().within_limits_of(file.header());
        Ok((file, preset))
    }

    /// As [`Self::preview`], but quick, because the header may lack its vocabulary.
    pub fn outline(&self) -> Result<Preview> {
        let Ok(header) = Gguf::read_outline(&self.files) else { return self.preview() };
        Ok(Preview::of(header, self.preset.clone()))
    }

    /// Whether its header can be read and its files have their full lengths.
    pub(crate) fn is_whole(&self) -> bool {
        self.outline().is_ok_and(|preview| preview.damage.is_none())
    }

    /// Reads its header, even if some of its weights are missing.
    pub fn preview(&self) -> Result<Preview> {
        match self.open() {
            Ok((file, preset)) => Ok(Preview { header: file.into_header(), preset, damage: None }),
            Err(damage) => match Gguf::read_header(self.path()) {
                Ok(header) => Ok(Preview { damage: Some(damage), ..Preview::of(header, self.preset.clone()) }),
                Err(_) => Err(damage),
            },
        }
    }
}
