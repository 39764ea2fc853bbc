//! `onecopy perplexity`: how well a model predicts a text, by `llama-perplexity`'s method.
//!
//! The text is cut into windows of one context. Each is read from nothing, and only its second half is scored.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::arguments::wrong_usage;
use crate::input;
use crate::loading::{self, ModelArgs};
use crate::text::{note, print_json, warn_of};

const DEFAULT_WINDOW: usize = 512;

#[derive(Debug, clap::Args)]
#[command(mut_arg("ctx", |ctx| ctx.help("The tokens in each window [default: 512]")))]
pub struct Args {
    /// A GGUF file, a name from `onecopy list`, or a Hugging Face repository as owner/repo[:QUANT]
    model: OsString,
    /// The text
    #[arg(short, long)]
    file: PathBuf,
    /// Score only the first N windows
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    chunks: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: ModelArgs,
}

#[derive(Serialize)]
struct Report {
    perplexity: f64,
    standard_error: f64,
    scored_tokens: usize,
    windows: usize,
    window_tokens: usize,
}

pub fn run(mut args: Args) -> Result<()> {
    let window = args.placement.context().unwrap_or(DEFAULT_WINDOW);
    args.placement.set_context(Some(window));
    if window < 8 {
        return Err(wrong_usage(format!("--ctx is {window}; a window must have at least 8 tokens")));
    }
    args.placement.devices.find()?;
    let (file, _) = loading::open(&args.model)?;
    let tokenizer = loading::writer(file.header())?;
    let input = input::read_file(&args.file)?;
    warn_of(onecopy::frontend::unwritable_warning(&tokenizer, [&input]));
    // What an empty text encodes to is BOS, if the model wants one.
    let bos = tokenizer.encode("");
    let tokens = [bos.clone(), tokenizer.encode_plain(&input)].concat();
    if tokens.len() < window {
        bail!("the text has {} tokens, fewer than a window of {window}; lower --ctx", tokens.len());
    }
    let windows = (tokens.len() / window).min(args.chunks.map_or(usize::MAX, |chunks| chunks as usize));
    let model = args.placement.load(file, onecopy::Draft::Off, window)?;
    if let Some(&token) = tokens.iter().find(|&&token| token as usize >= model.vocabulary()) {
        bail!("token {token} is outside the vocabulary of {}", model.vocabulary());
    }
    note(format_args!("scoring {windows} × {window} of the text's {} tokens", tokens.len()));

    let (mut session, mut losses) = (model.session()?, Vec::new());
    let bar = ProgressBar::new(windows as u64);
    for tokens in bar.wrap_iter(tokens.chunks_exact(window).take(windows)) {
        let fed = [&bos, &tokens[bos.len()..window - 1]].concat();
        let mut expected = tokens[window / 2 + 1..].iter();
        session.rewind(0)?;
        session
            .logits_from(&fed, window / 2, |logits| losses.extend(expected.next().map(|&next| loss(logits, next))))?;
    }
    bar.finish_and_clear();

    let count = losses.len() as f64;
    let mean = losses.iter().sum::<f64>() / count;
    let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let (perplexity, standard_error) = (mean.exp(), mean.exp() * (variance / count).sqrt());
    if args.json {
        return print_json(&Report {
            perplexity,
            standard_error,
            scored_tokens: losses.len(),
            windows,
            window_tokens: window,
        });
    }
    Ok(writeln!(io::stdout(), "{perplexity:.4} ± {standard_error:.4}")?)
}

/// The negative log of the probability that `logits` give `token`.
fn loss(logits: &[f32], token: u32) -> f64 {
    let best = logits.iter().copied().fold(f32::MIN, f32::max);
    let mass: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
    mass.ln() - f64::from(logits[token as usize] - best)
}
