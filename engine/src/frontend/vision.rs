//! What a model sees with, and why it cannot see.

use std::path::Path;

use crate::families::{self, towers};
use crate::runtime::tower::{self, Found};
use crate::{Gguf, Header, Model, Options, Projector, Result, Summary, Tokenizer};

/// The user's choice for all models, or what that means for one.
#[derive(Debug, Clone, Default)]
pub struct Vision {
    projector: Projector,
    image_tokens: Option<usize>,
    /// Why images are refused, where the options alone would not tell.
    refusal: Option<String>,
}

impl Vision {
    /// The choice that these `options` make.
    pub fn of(options: &Options) -> Self {
        Self { projector: options.projector.clone(), image_tokens: options.image_tokens, refusal: None }
    }

    /// `options` with this choice in the place of theirs.
    pub fn apply(&self, options: Options) -> Options {
        Options { projector: self.projector.clone(), image_tokens: self.image_tokens, ..options }
    }

    /// What it means for a model that came with the projector at `path`. If that cannot be used, the model's text still
    /// runs, and it sees with any tower in its own file.
    pub fn for_model(&self, header: &Header, path: Option<&Path>) -> Self {
        let refusing = |why: String| Self { refusal: Some(why), ..self.clone() };
        let open = |path| {
            let own = Self { projector: Projector::File(Gguf::open(path)?.into()), ..self.clone() };
            own.tower(header).map(|_| own)
        };
        match (&self.projector, path) {
            (Projector::Off, _) => refusing("it was loaded with --no-mmproj".into()),
            (Projector::Auto, Some(path)) => match open(path) {
                Ok(own) => own,
                Err(_) if self.sees(header) => self.clone(),
                Err(error) => refusing(error.to_string()),
            },
            _ => self.clone(),
        }
    }

    /// Whether the model has a tower that can run.
    pub fn sees(&self, header: &Header) -> bool {
        matches!(self.tower(header), Ok(Some(Ok(_))))
    }

    /// Why the model refuses images, unless it sees or has no tower at all.
    pub fn refusal(&self, header: &Header) -> Option<String> {
        self.tower(header).ok()??.err()
    }

    /// The model's `tokenizer`, which then encodes images or says why it cannot.
    pub fn tokenizer(&self, tokenizer: Tokenizer, header: &Header) -> Result<Tokenizer> {
        Ok(tower::seeing(tokenizer, self.tower(header)?.as_ref()))
    }

    fn tower(&self, header: &Header) -> Result<Option<Found>> {
        match &self.refusal {
            Some(why) => Ok(Some(Err(why.clone()))),
            None => tower::find(header, &mut families::build(header)?, &self.apply(Options::default())),
        }
    }
}

/// Fails unless the `model` could see with a `projector`, of which only the header is needed.
pub fn check_projector(model: &Header, projector: &Header) -> Result<()> {
    towers::build(projector, model, &families::build(model)?, None).map(drop)
}

/// The warning to give if images are encoded on the CPU, though there is a GPU.
pub fn slow_tower(model: &Model) -> Option<String> {
    Some(format!("the vision tower runs on the CPU, because {}", model.tower()?.on_cpu_because?))
}

/// As [`slow_tower`], if the request that has this `summary` had an image encoded.
pub fn tower_warning(model: &Model, summary: &Summary) -> Option<String> {
    (summary.encoded_tokens > 0).then(|| slow_tower(model))?
}
