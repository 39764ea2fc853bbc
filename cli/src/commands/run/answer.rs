//! Streams one answer to standard output.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use onecopy::{Error, Sampling, Session, Tokenizer, Utf8Stream};

use super::stop::StopFilter;
use crate::text::{harmless, note};

pub struct Answerer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub rules: Sampling,
    pub limit: Option<usize>,
    pub stops: &'a [String],
    pub verbose: bool,
}

impl Answerer<'_> {
    /// Prints and returns what follows `prompt`. What the session has of its start is not read again.
    pub fn answer(&self, session: &mut Session, prompt: &[u32]) -> Result<String> {
        let shared = session.tokens().iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        session.rewind(shared);
        let (mut characters, mut stops) = (Utf8Stream::default(), StopFilter::new(self.stops));
        let (mut answer, mut times, mut failure) = (String::new(), vec![Instant::now()], None);
        for token in session.generate(&prompt[shared..], &self.rules, self.limit.unwrap_or(usize::MAX))? {
            let Ok(token) = token.map_err(|error| failure = Some(error)) else { break };
            times.push(Instant::now());
            if self.tokenizer.is_end(token) {
                break;
            }
            show(&stops.push(&characters.push(self.tokenizer.piece(token))), &mut answer)?;
            if stops.has_stopped() {
                break;
            }
        }
        show(&(stops.push(&characters.finish()) + &stops.finish()), &mut answer)?;
        if !answer.is_empty() && !answer.ends_with('\n') {
            writeln!(io::stdout())?;
        }
        if self.verbose {
            report(prompt.len() - shared, &times);
        }
        match failure {
            Some(error @ Error::ContextFull { .. }) => Err(error).context("the answer is cut short"),
            Some(error) => Err(error.into()),
            None => Ok(answer),
        }
    }
}

fn show(text: &str, answer: &mut String) -> io::Result<()> {
    answer.push_str(text);
    let mut out = io::stdout().lock();
    if out.is_terminal() { write!(out, "{}", harmless(&text.replace('\r', ""))) } else { write!(out, "{text}") }?;
    out.flush()
}

/// `times` has the start, then each token's arrival. The first token comes out of the prompt's own step.
fn report(prompt: usize, times: &[Instant]) {
    let line = |phase: &str, tokens: usize, from: &Instant, to: &Instant| {
        let seconds = (*to - *from).as_secs_f64();
        note(format_args!("{phase}: {tokens} tokens in {seconds:.2} s, {:.1} a second", tokens as f64 / seconds));
    };
    if let [start, first, rest @ ..] = times {
        line("prefill", prompt, start, first);
        rest.last().inspect(|last| line("decode", rest.len(), first, last));
    }
}
