//! The flags that say what a model sees with.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use onecopy::frontend::Vision;
use onecopy::{Gguf, Header, Options, Projector};
use onecopy_store::model::{LocalModel, Preset};

use crate::arguments::OrDefault;
use crate::store;

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Vision")]
pub struct VisionArgs {
    /// The vision projector [default: the one that came with the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Refuse images, and download no projector
    #[arg(long, conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// The most tokens that an image becomes; fewer are faster, and show less [default: the model's]
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<OrDefault<usize>>,
}

impl VisionArgs {
    /// The file of `--mmproj`.
    pub fn file(&self) -> Option<&Path> {
        self.mmproj.as_deref()
    }

    /// The flags for a model other than the one on the command line.
    pub fn without_file(&self) -> Self {
        Self { mmproj: None, ..self.clone() }
    }

    /// The model that `model` names, downloaded if need be, with the file of `--mmproj` as its projector.
    pub fn resolve(&self, model: &OsStr) -> Result<LocalModel> {
        Ok(self.file().into_iter().fold(store::resolve_with(model, !self.no_mmproj)?, LocalModel::with_projector))
    }

    /// Sets what holds for every model, which is all but the file.
    pub fn apply(&self, options: &mut Options) {
        options.projector = if self.no_mmproj { Projector::Off } else { Projector::Auto };
        options.image_tokens = self.image_max_tokens.as_ref().and_then(|tokens| tokens.0);
    }

    /// What this model sees with.
    pub fn for_model(&self, header: &Header, preset: &Preset) -> Result<Vision> {
        let mut options = Options::default();
        self.apply(&mut options);
        options.validate()?;
        if let Some(path) = self.file() {
            options.projector = Projector::File(Gguf::open(path).context("cannot use --mmproj")?.into());
        }
        Ok(Vision::of(&options).for_model(header, preset.projector.as_deref()))
    }
}

/// What a model that is only being described sees with.
pub fn own_vision(header: &Header, preset: &Preset) -> Vision {
    Vision::default().for_model(header, preset.projector.as_deref())
}
