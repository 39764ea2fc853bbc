//! The model that `run` talks to, from its name to its scheduler.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use onecopy::{Gguf, Model, Options, Sampling, Scheduler, Tokenizer, frontend};
use onecopy_store::model::{LocalModel, Preset};

use super::Args;
use super::settings::Settings;
use crate::text::{note, warn_of};
use crate::{loading, store};

pub struct Subject {
    pub name: String,
    pub local: LocalModel,
    pub preset: Preset,
    pub tokenizer: Tokenizer,
    pub sees: bool,
    /// The rules that its file sets.
    pub defaults: Sampling,
    /// These say only what it sees with.
    vision: Options,
}

/// A model in memory.
pub struct Running {
    pub scheduler: Scheduler,
    pub model: Model,
}

impl Subject {
    /// Finds the model, downloading it if need be, and opens its file.
    pub fn open(model: &OsStr, args: &Args, verbose: bool) -> Result<(Self, Gguf)> {
        let local = store::resolve(model)?;
        let (file, preset) = local.open().with_context(|| format!("cannot load {model:?}"))?;
        warn_of(&preset.warnings);
        let (defaults, tokenizer) = (loading::sampling(file.header()), loading::writer(file.header())?);
        let vision = args.vision.for_model(file.header(), &preset)?;
        let (tokenizer, sees) =
            (frontend::seeing(tokenizer, file.header(), &vision)?, frontend::sees(file.header(), &vision.projector));
        preset.unused.iter().filter(|_| verbose).for_each(note);
        Ok((
            Self { name: model.to_string_lossy().into_owned(), local, preset, tokenizer, defaults, vision, sees },
            file,
        ))
    }

    /// Loads its `file`, with room for a `prompt`, whose logits are saved if a flag says so.
    /// A step of prefill takes about `chunk`.
    pub fn start(
        &self,
        file: Gguf,
        args: &Args,
        settings: &Settings,
        prompt: &[u32],
        chunk: Option<Duration>,
    ) -> Result<Running> {
        let (started, draft) = (Instant::now(), args.draft.for_model(file.header(), &self.preset)?);
        let model = args.placement.for_model(file.header(), &self.preset).seeing(&self.vision).load(
            file,
            draft,
            prompt.len(),
        )?;
        let mut session = model.session()?;
        if settings.verbose {
            note(format_args!("load: {:.2} s; seed {}", started.elapsed().as_secs_f64(), settings.sampling.seed));
        }
        if let Some(path) = &args.save_logits {
            let bytes: Vec<_> = session.logits(prompt)?.into_iter().flat_map(f32::to_le_bytes).collect();
            let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
            onecopy_store::replace_file(path, &partial, |to| std::fs::write(to, bytes))
                .with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(Running { scheduler: Scheduler::for_one_client(session, chunk), model })
    }
}
