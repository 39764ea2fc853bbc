//! The model that `run` talks to, from its name to its scheduler.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use onecopy::frontend::Vision;
use onecopy::{Gguf, Model, Sampling, Scheduler, Tokenizer};
use onecopy_store::model::{LocalModel, Preset};

use super::Args;
use super::settings::Settings;
use crate::loading;
use crate::text::{note, warn_of};

pub struct Subject {
    pub name: String,
    pub local: LocalModel,
    pub preset: Preset,
    pub tokenizer: Tokenizer,
    /// It is `None` for a model that sees.
    pub why_blind: Option<String>,
    /// The rules that its file sets.
    pub defaults: Sampling,
    vision: Vision,
}

/// A model in memory.
pub struct Running {
    pub scheduler: Scheduler,
    pub model: Model,
    /// Whether the user has been told that its tower runs on the CPU.
    pub has_warned_of_tower: bool,
}

impl Subject {
    /// Finds the model, downloading it if need be, and opens its file.
    pub fn open(model: &OsStr, args: &Args, verbose: bool) -> Result<(Self, Gguf)> {
        let flags = if model == args.model { &args.vision } else { &args.vision.without_file() };
        let local = flags.resolve(model)?;
        let (file, preset) = local.open().with_context(|| format!("cannot load {model:?}"))?;
        warn_of(&preset.warnings);
        let (defaults, tokenizer) = (loading::sampling(file.header()), loading::writer(file.header())?);
        let vision = flags.for_model(file.header(), &preset)?;
        let tokenizer = vision.tokenizer(tokenizer, file.header())?;
        let why_blind = (!vision.sees(file.header()))
            .then(|| vision.refusal(file.header()).unwrap_or_else(|| "it has no vision tower".into()));
        preset.unused.iter().filter(|_| verbose).for_each(note);
        Ok((
            Self { name: model.to_string_lossy().into_owned(), local, preset, tokenizer, defaults, vision, why_blind },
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
        let model = args.placement.for_model(file.header(), &self.preset).seeing(self.vision.clone()).load(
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
        Ok(Running { scheduler: Scheduler::for_one_client(session, chunk), model, has_warned_of_tower: false })
    }
}
