//! The files that come with a model, and that it can run without.

use std::path::PathBuf;

use anyhow::Result;

use super::preset::Preset;
use crate::error::Error;
use crate::progress::Observer;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Companion {
    Drafter,
    Projector,
}

impl Companion {
    pub const ALL: [Self; 2] = [Self::Drafter, Self::Projector];

    pub fn name(self) -> &'static str {
        match self {
            Self::Drafter => "drafter",
            Self::Projector => "vision projector",
        }
    }

    /// The kind of its layer in a manifest.
    pub fn layer(self) -> &'static str {
        match self {
            Self::Drafter => "draft",
            Self::Projector => "projector",
        }
    }

    pub fn of(self, preset: &Preset) -> Option<&PathBuf> {
        match self {
            Self::Drafter => preset.drafter.as_ref(),
            Self::Projector => preset.projector.as_ref(),
        }
    }

    /// A preset that has only the files that `find` gives.
    pub fn found_by(mut find: impl FnMut(Self) -> Option<PathBuf>) -> Preset {
        Preset { drafter: find(Self::Drafter), projector: find(Self::Projector), ..Preset::default() }
    }

    /// Runs the downloads of a model's companions and then that of the `model`, and tells whether all arrived. The model
    /// can do without any but those of the `old` version that it replaces.
    ///
    /// Running a model that is here makes no request, so the model goes last: a run that is cut short resumes them all.
    pub fn fetch_with<M>(
        old: Option<&Preset>,
        observer: &Observer,
        mut fetch: impl FnMut(Self) -> Result<()>,
        model: impl FnOnce() -> Result<M>,
    ) -> Result<(M, bool)> {
        let mut failures = Vec::new();
        for companion in Self::ALL {
            let Err(error) = fetch(companion) else { continue };
            let is_needed = old.is_some_and(|old| companion.of(old).is_some());
            if is_needed || matches!(error.downcast_ref(), Some(Error::Cancelled)) {
                return Err(error);
            }
            failures.push((companion.name(), error));
        }
        let model = model()?;
        for (name, error) in &failures {
            observer
                .warn(format_args!("the model's {name} did not arrive, and the next pull tries again: {error:#}"))?;
        }
        Ok((model, failures.is_empty()))
    }
}
