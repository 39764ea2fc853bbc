//! What a model is loaded with beside its own weights: a drafter and a vision tower.

use onecopy::{Draft, Header, Options, Projector, frontend};
use onecopy_store::model::Preset;

/// The operator's choice for all models, or what that means for one.
#[derive(Clone)]
pub struct Companions {
    draft: Draft,
    pub projector: Projector,
    image_tokens: Option<usize>,
    /// Why the projector that came with the model is not used.
    pub why_blind: Option<String>,
}

impl Companions {
    pub fn of(options: &Options) -> Self {
        let Options { draft, projector, image_tokens, .. } = options.clone();
        Self { draft, projector, image_tokens, why_blind: None }
    }

    pub fn apply(&self, mut options: Options) -> Options {
        Self { draft: options.draft, projector: options.projector, image_tokens: options.image_tokens, .. } =
            self.clone();
        options
    }

    /// What they mean for one model, with a warning of each that it cannot use.
    pub fn for_model(&self, header: &Header, preset: &Preset) -> (Self, Vec<String>) {
        let (draft, mut warnings) = self.draft_for(header, preset);
        let seeing = self.seeing(header, preset);
        warnings.extend(seeing.why_blind.clone().filter(|_| !matches!(self.projector, Projector::Off)));
        (Self { draft, ..seeing }, warnings)
    }

    /// As [`Self::for_model`], for the projector alone.
    pub fn seeing(&self, header: &Header, preset: &Preset) -> Self {
        let (projector, why_blind) = match &self.projector {
            Projector::Auto => frontend::own_projector(header, preset.projector.as_deref()),
            Projector::Off => (Projector::Off, Some("the server was started with --no-mmproj".into())),
            other => (other.clone(), None),
        };
        Self { projector, why_blind, ..self.clone() }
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
