//! `onecopy run`: answers a prompt, or holds a conversation.

mod answer;
mod stop;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use onecopy::{ChatTemplate, Message, Sampling, Session};

use self::answer::Answerer;
use crate::arguments::{OrDefault, wrong_usage};
use crate::loading::{self, ModelArgs};
use crate::text::{self, note};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, or a Hugging Face repository as owner/repo[:QUANT]
    model: OsString,
    /// In quotes. With none: chat on a terminal, or else read standard input
    prompt: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// The most tokens to generate [default: until the model ends]
    #[arg(short = 'n', long = "n-predict", visible_alias = "max-tokens", value_name = "N")]
    limit: Option<OrDefault<usize>>,
    /// End before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Print timings
    #[arg(short, long)]
    verbose: bool,
    /// Write the last prompt token's logits to FILE, as little-endian f32
    #[arg(long, value_name = "FILE")]
    save_logits: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    placement: ModelArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
struct SamplingArgs {
    /// 0 always takes the most likely token
    #[arg(long, visible_alias = "temperature", value_name = "T", default_value_t = Sampling::default().temperature)]
    temp: f32,
    /// Keep the K most likely tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Keep the most likely tokens that together have probability P
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Keep the tokens at least P times as likely as the best
    #[arg(long, value_name = "P", default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// Divide the logits of recent tokens by X
    #[arg(long, value_name = "X", default_value_t = Sampling::default().repeat_penalty)]
    repeat_penalty: f32,
    /// Subtract X from the logits of recent tokens
    #[arg(long, value_name = "X", default_value_t = Sampling::default().presence_penalty)]
    presence_penalty: f32,
    /// Subtract X from a recent token's logit for each time that it occurs
    #[arg(long, value_name = "X", default_value_t = Sampling::default().frequency_penalty)]
    frequency_penalty: f32,
    /// How many tokens count as recent
    #[arg(long, value_name = "N", default_value_t = Sampling::default().repeat_last_n)]
    repeat_last_n: usize,
    /// The same seed gives the same answer [default: random]
    #[arg(short, long, value_name = "S")]
    seed: Option<OrDefault<u64>>,
}

impl SamplingArgs {
    fn rules(&self) -> Result<Sampling> {
        let mut rules = Sampling::default();
        rules.temperature = self.temp;
        rules.top_k = self.top_k;
        rules.top_p = self.top_p;
        rules.min_p = self.min_p;
        rules.repeat_penalty = self.repeat_penalty;
        rules.presence_penalty = self.presence_penalty;
        rules.frequency_penalty = self.frequency_penalty;
        rules.repeat_last_n = self.repeat_last_n;
        rules.seed = self.seed.and_then(|seed| seed.0).unwrap_or_else(|| RandomState::new().hash_one(()));
        rules.validate()?;
        Ok(rules)
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let rules = args.sampling.rules()?;
    let chats = args.prompt.is_none() && io::stdin().is_terminal();
    if chats && (args.raw || args.save_logits.is_some()) {
        return Err(wrong_usage("--raw and --save-logits need a prompt"));
    }
    let (file, preset) = loading::open(&args.model)?;
    args.placement.adopt(&preset);
    let tokenizer = loading::runnable(file.header())?;
    let template = (!args.raw).then(|| {
        let template = ChatTemplate::new(file.header().metadata(), &tokenizer)?;
        template.context("the model has no chat template; use --raw to continue a prompt as it is")
    });
    let template = template.transpose()?;
    let mut messages: Vec<_> = args.system.iter().map(Message::system).collect();
    let answerer = Answerer {
        tokenizer: &tokenizer,
        rules,
        limit: args.limit.and_then(|limit| limit.0),
        stops: &args.stop,
        verbose: args.verbose,
    };
    let start = |tokens| {
        let started = Instant::now();
        let session = args.placement.load(file, tokens)?.session()?;
        if args.verbose {
            note(format_args!("load: {:.2} s; seed {}", started.elapsed().as_secs_f64(), rules.seed));
        }
        anyhow::Ok(session)
    };
    if let Some(template) = template.as_ref().filter(|_| chats) {
        return chat(&mut start(0)?, &answerer, template, messages);
    }

    let prompt = args.prompt.clone().map_or_else(text::read_stdin, Ok)?;
    text::warn_if_unwritable(&tokenizer, &prompt);
    let tokens = match &template {
        Some(_) if prompt.trim().is_empty() => Vec::new(),
        Some(template) => {
            messages.push(Message::user(prompt));
            template.encode(&tokenizer, &messages)?
        }
        None => tokenizer.encode(&prompt),
    };
    if tokens.is_empty() {
        bail!("the prompt is empty; give one as an argument or on standard input");
    }
    let mut session = start(tokens.len())?;
    if let Some(path) = &args.save_logits {
        let bytes: Vec<_> = session.logits(&tokens)?.into_iter().flat_map(f32::to_le_bytes).collect();
        std::fs::write(path, bytes).with_context(|| format!("cannot write {path:?}"))?;
    }
    answerer.answer(&mut session, &tokens).map(drop)
}

fn chat(
    session: &mut Session,
    answerer: &Answerer<'_>,
    template: &ChatTemplate,
    mut messages: Vec<Message>,
) -> Result<()> {
    note("Type a message; an end of file (Ctrl-D) leaves.");
    loop {
        write!(io::stderr(), "\n>>> ")?;
        let mut line = String::new();
        if io::stdin().read_line(&mut line).context("cannot read standard input")? == 0 {
            note("");
            return Ok(());
        }
        if line.trim().is_empty() {
            continue;
        }
        text::warn_if_unwritable(answerer.tokenizer, &line);
        messages.push(Message::user(line.trim_end_matches(['\r', '\n'])));
        match answerer.answer(session, &template.encode(answerer.tokenizer, &messages)?) {
            Ok(answer) => messages.push(Message::assistant(answer)),
            Err(error) if matches!(error.downcast_ref(), Some(onecopy::Error::ContextFull { .. })) => {
                note(format_args!("error: {error:#}\nThat message is left out of the conversation."));
                messages.pop();
            }
            Err(error) => return Err(error),
        }
    }
}
