//! Has the library's scheduler generate one reply, and shows it as it comes.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use onecopy::{EventKind, Image, Reply, ReplySplitter, Request, Summary, Tokenizer, frontend};

use super::screen::Screen;
use super::settings::Settings;
use super::subject::Running;
use crate::ctrl_c::Catch;
use crate::text::{counted, note, warn_of};

pub struct Answer<'a> {
    settings: &'a Settings,
    /// Each request gets a copy of this, which has been given all of [`Self::tokens`] if the reply can go on.
    splitter: ReplySplitter,
    pub screen: Screen,
    /// What has been generated, without the token that completed it.
    pub tokens: Vec<u32>,
    /// Those of them that a format has seen, which are not the reasoning's.
    constrained: Vec<u32>,
    reply: Reply,
    timings: Timings,
}

pub enum Ending {
    /// It came to an end token or a stop string.
    Complete,
    Limit,
    Interrupted,
    ContextFull,
}

impl<'a> Answer<'a> {
    /// The reply to a `prompt` that a chat template made.
    pub fn new(tokenizer: &Tokenizer, settings: &'a Settings, prompt: &[u32]) -> Self {
        Self::with(ReplySplitter::new(tokenizer, prompt), settings)
    }

    pub fn raw(tokenizer: &Tokenizer, settings: &'a Settings) -> Self {
        Self::with(ReplySplitter::raw(tokenizer), settings)
    }

    fn with(splitter: ReplySplitter, settings: &'a Settings) -> Self {
        Self {
            settings,
            splitter: splitter.with_stops(&settings.stops),
            screen: Screen::new(settings.wraps),
            constrained: Vec::new(),
            tokens: Vec::new(),
            reply: Reply::default(),
            timings: Timings::default(),
        }
    }

    /// Generates what follows `prompt` and the reply so far, until that ends or `ctrl_c` is pressed. After
    /// [`Ending::ContextFull`] it may be called again with a shorter prompt.
    pub fn generate(
        &mut self,
        running: &mut Running,
        prompt: &[u32],
        images: Vec<Image>,
        ctrl_c: Option<&Catch>,
    ) -> Result<Ending> {
        let mut request = Request::new([prompt, &self.tokens].concat(), self.splitter.clone());
        (request.sampling, request.images) = (self.settings.sampling, images);
        request.limit = self.settings.limit.unwrap_or(usize::MAX) - self.tokens.len();
        let Running { scheduler, model, has_warned_of_tower } = running;
        let mut warn_once =
            |warning: Option<String>| warn_of(warning.filter(|_| !std::mem::replace(has_warned_of_tower, true)));
        // The plan may know before the long wait. Otherwise it shows once the tower has been placed.
        warn_once(frontend::slow_tower(model).filter(|_| !request.images.is_empty()));
        if let Some(form) = &self.settings.form {
            let rest = form.constraint(model)?.after_tokens(&self.constrained);
            request.mask = Some(Box::new(rest.context("the answer has left its format")?));
        }
        let (id, mut shown) = (scheduler.submit(request)?, Reply::default());
        loop {
            let (is_interrupted, mut part) = (ctrl_c.is_some_and(Catch::is_pressed), Reply::default());
            for event in if is_interrupted { scheduler.cut_short(id) } else { scheduler.step() } {
                match event.kind {
                    EventKind::Text(text) => part.push(&text),
                    EventKind::Finished(summary) => {
                        let warning = frontend::tower_warning(model, &summary);
                        return self.conclude(summary, &shown, part, is_interrupted).inspect(|_| warn_once(warning));
                    }
                    EventKind::Failed(error) => return Err(error.into()),
                    _ => {}
                }
            }
            self.show(&part)?;
            shown.push(&part);
        }
    }

    /// Shows the `last` part of a request, which follows what has been `shown` of it, and takes in its summary.
    fn conclude(
        &mut self,
        mut summary: Summary,
        shown: &Reply,
        mut last: Reply,
        is_interrupted: bool,
    ) -> Result<Ending> {
        if is_interrupted || !summary.written.is_empty() {
            self.timings.add(&summary);
        }
        warn_of(frontend::drafter_warning(&summary.drafts));
        let ending = match summary.ending {
            _ if is_interrupted => Ending::Interrupted,
            onecopy::Ending::ContextFull => {
                // The reply may go on, so what the splitter held back, such as half a letter, must stay held back.
                last = Reply::default();
                for &token in &summary.written {
                    let is_constrained =
                        self.splitter.is_answering() && !self.splitter.reasoning_openers().contains(&token);
                    self.constrained.extend(is_constrained.then_some(token));
                    last.push(&self.splitter.push(token));
                }
                last.reasoning.drain(..shown.reasoning.len());
                last.answer.drain(..shown.answer.len());
                Ending::ContextFull
            }
            onecopy::Ending::Limit => Ending::Limit,
            _ => {
                summary.written.pop();
                Ending::Complete
            }
        };
        self.tokens.extend(summary.written);
        self.show(&last).map(|()| ending)
    }

    fn show(&mut self, part: &Reply) -> Result<()> {
        if self.settings.shows_reasoning {
            self.screen.reasoning(&part.reasoning);
        }
        self.reply.push(part);
        Ok(self.screen.answer(&part.answer)?)
    }

    /// Ends the line, and shows what a full context left held back. There is no `ending` after a failure.
    pub fn finish(mut self, ending: Option<&Ending>) -> Result<(Reply, Timings)> {
        if let Some(Ending::ContextFull) = ending {
            self.show(&self.splitter.clone().finish())?;
        }
        self.screen.end_line()?;
        if self.reply.answer.is_empty() && !self.reply.reasoning.is_empty() {
            match ending {
                Some(Ending::Limit) => note("warning: the reasoning took every token; raise -n to get an answer"),
                Some(Ending::Complete) => note("warning: the model reasoned and gave no answer"),
                _ => {}
            }
        }
        if self.settings.verbose {
            note(self.timings);
        }
        Ok((self.reply, self.timings))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Timings {
    /// The tokens of the prompt that the session already had.
    reused: usize,
    /// Those that the vision tower made.
    encoded: usize,
    prefill: Phase,
    decode: Phase,
    drafted: usize,
    accepted: usize,
}

#[derive(Clone, Copy, Default)]
struct Phase {
    tokens: usize,
    time: Duration,
}

impl Timings {
    fn add(&mut self, summary: &Summary) {
        self.reused = summary.reused_tokens;
        self.encoded += summary.encoded_tokens;
        self.prefill.tokens += summary.prompt_tokens - summary.reused_tokens;
        self.prefill.time += summary.prefill;
        // The first token comes out of the prompt's own step.
        self.decode.tokens += summary.written.len().saturating_sub(1);
        self.decode.time += summary.decode;
        self.drafted += summary.drafts.drafted;
        self.accepted += summary.drafts.accepted;
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.tokens, self.time.as_secs_f64()) {
            (0, _) => write!(f, "0 tokens"),
            (tokens, seconds) => {
                write!(f, "{} in {seconds:.2} s, {:.1} a second", counted(tokens, "token"), tokens as f64 / seconds)
            }
        }
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prefill: {}", self.prefill)?;
        if self.encoded > 0 {
            write!(f, "; {} encoded from images", self.encoded)?;
        }
        if self.reused > 0 {
            write!(f, "; {} reused", self.reused)?;
        }
        write!(f, "\ndecode: {}", self.decode)?;
        let Self { drafted, accepted, decode: Phase { tokens, .. }, .. } = *self;
        if let Some(share) = (100 * accepted).checked_div(drafted) {
            let gain = tokens as f64 / (tokens - accepted) as f64;
            write!(f, "\ndraft: {accepted} of {drafted} tokens accepted ({share}%), {gain:.2} tokens a pass")?;
        }
        Ok(())
    }
}
