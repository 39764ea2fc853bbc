//! What a model is loaded with beside its own weights: a drafter and a vision tower.

use onecopy::frontend::{self, Vision};
use onecopy::{Draft, Header, Options};
use onecopy_store::model::Preset;

/// The operator's choice for all models, or what that means for one.
#[derive(Clone)]
pub struct Companions {
    draft: Draft,
    pub vision: Vision,
}

impl Companions {
    pub fn of(options: &Options) -> Self {
        Self { draft: options.draft.clone(), vision: Vision::of(options) }
    }

    pub fn apply(&self, mut options: Options) -> Options {
        options.draft = self.draft.clone();
        self.vision.apply(options)
    }

    /// What they mean for one model, with a warning of each drafter that it cannot use.
    pub fn for_model(&self, header: &Header, preset: &Preset) -> (Self, Vec<String>) {
        let (draft, warnings) = self.draft_for(header, preset);
        (Self { draft, vision: self.vision_for(header, preset) }, warnings)
    }

    pub fn vision_for(&self, header: &Header, preset: &Preset) -> Vision {
        self.vision.for_model(header, preset.projector.as_deref())
    }

    fn draft_for(&self, header: &Header, preset: &Preset) -> (Draft, Vec<String>) {
        let mismatch = match &self.draft {
            // A client may ask for the drafter itself, which is not to be held twice.
            Draft::Model(file) if file.header().tensors() == header.tensors() => None,
            Draft::Model(file) => match frontend::drafter(header, file.clone()) {
                Ok(draft) => return (draft, Vec::new()),
                Err(mismatch) => Some(mismatch.to_string()),
            },
            Draft::Auto => None,
            other => return (other.clone(), Vec::new()),
        };
        let (own, warning) = frontend::own_drafter(header, preset.drafter.as_deref());
        (own, mismatch.into_iter().chain(warning).collect())
    }
}
