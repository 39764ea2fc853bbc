//! The flags that say what a model sees with.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use onecopy::{Gguf, Header, Options, Projector, frontend};
use onecopy_store::model::Preset;

use crate::text::warn_of;

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Vision")]
pub struct VisionArgs {
    /// The vision projector [default: the one that came with the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Refuse images
    #[arg(long, conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// The most tokens that an image becomes; fewer are faster, and show less [default: the model's]
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<usize>,
}

impl VisionArgs {
    /// The file of `--mmproj`.
    pub fn file(&self) -> Option<&Path> {
        self.mmproj.as_deref()
    }

    /// Sets what holds for every model, which is all but the file.
    pub fn apply(&self, options: &mut Options) {
        options.projector = if self.no_mmproj { Projector::Off } else { Projector::Auto };
        options.image_tokens = self.image_max_tokens;
    }

    /// Default options but for what this model sees with. A projector that came with it and does not suit it is only a
    /// warning.
    pub fn for_model(&self, header: &Header, preset: &Preset) -> Result<Options> {
        let mut options = Options::default();
        self.apply(&mut options);
        options.validate()?;
        if let Some(path) = self.file() {
            options.projector = Projector::File(Gguf::open(path).context("cannot use --mmproj")?.into());
        } else if !self.no_mmproj {
            let warning;
            (options.projector, warning) = frontend::own_projector(header, preset.projector.as_deref());
            warn_of(warning);
        }
        Ok(options)
    }
}

/// What a model that is only being described sees with.
pub fn own_projector(header: &Header, preset: &Preset) -> Projector {
    frontend::own_projector(header, preset.projector.as_deref()).0
}
