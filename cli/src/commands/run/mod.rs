//! `onecopy run`: answers a prompt, or holds a conversation.

mod answer;
mod chat;
mod conversation;
mod editor;
mod history;
mod screen;
mod settings;
mod template;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use onecopy::{Sampling, Scheduler, frontend};
use onecopy_store::model::Preset;

use self::answer::{Answer, Ending};
use self::chat::Chat;
use self::conversation::Conversation;
use self::editor::Editor;
use self::settings::SettingsArgs;
use self::template::TemplateArgs;
use crate::arguments::wrong_usage;
use crate::loading::{self, DraftArgs, ModelArgs};
use crate::text::{note, warn_of};
use crate::{input, store};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, a model in Ollama's store as name[:tag], or a Hugging Face repository as owner/repo[:QUANT]
    model: OsString,
    /// In quotes. It follows any text that is piped in or is in --file. With none of these, a chat begins
    prompt: Option<String>,
    /// Read the prompt from FILE, or the part that comes before PROMPT
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template", "think", "no_think", "hide_thinking"])]
    raw: bool,
    /// Write the last prompt token's logits to FILE, as little-endian f32
    #[arg(long, value_name = "FILE")]
    save_logits: Option<PathBuf>,
    /// Neither read nor save the lines that were typed in chats
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    placement: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    // A wrong flag is refused before anything is downloaded.
    args.settings.resolve(&Preset::default(), Sampling::default())?;
    args.prompt.iter().try_for_each(|prompt| args.template.refuse_a_level_as(prompt))?;
    args.placement.devices.check()?;
    let chats = args.prompt.is_none() && args.file.is_none() && io::stdin().is_terminal();
    if chats && (args.raw || args.save_logits.is_some()) {
        return Err(wrong_usage("--raw and --save-logits need a prompt"));
    }
    let (file, preset) = loading::open(&args.model)?;
    args.placement.adopt(&preset);
    let settings = args.settings.resolve(&preset, loading::sampling(file.header()))?;
    let tokenizer = loading::runnable(file.header())?;
    if settings.verbose {
        preset.unused.iter().for_each(note);
    }
    let conversation =
        (!args.raw).then(|| args.template.conversation(file.header(), &tokenizer, &preset)).transpose()?;
    let draft = args.draft.for_model(file.header(), &preset)?;
    let start = |tokens| {
        let started = Instant::now();
        let model = args.placement.load(file, draft, tokens)?;
        let session = model.session()?;
        if settings.verbose {
            note(format_args!("load: {:.2} s; seed {}", started.elapsed().as_secs_f64(), settings.sampling.seed));
        }
        anyhow::Ok((session, model.plan().clone()))
    };
    let prompt = match conversation {
        Some(conversation) if chats => {
            let (session, plan) = start(0)?;
            let history = store::cache_folder().filter(|_| !args.no_history).map(|folder| folder.join("history"));
            return Chat::new(conversation, session, plan, settings)?.run(Editor::new(history)?);
        }
        conversation => encode(read_prompt(&args)?, &tokenizer, conversation)?,
    };

    let (mut session, plan) = start(prompt.len())?;
    if let Some(path) = &args.save_logits {
        let bytes: Vec<_> = session.logits(&prompt)?.into_iter().flat_map(f32::to_le_bytes).collect();
        let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
        onecopy_store::replace_file(path, &partial, |to| std::fs::write(to, bytes))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    if settings.limit == Some(0) {
        return Ok(());
    }
    let mut answer =
        if args.raw { Answer::raw(&tokenizer, &settings) } else { Answer::new(&tokenizer, &settings, &prompt) };
    let ending = answer.generate(&mut Scheduler::for_one_client(session, None), &prompt, None);
    let needed = prompt.len() + answer.tokens.len();
    answer.finish(ending.as_ref().ok())?;
    if let Ending::ContextFull = ending? {
        let (context, remedies) = (needed - 1, loading::other_remedies(&plan, needed, needed - 1));
        bail!("the answer is cut short: it fills the context of {context} tokens; shorten the prompt{remedies}");
    }
    Ok(())
}

/// What is piped in, then the file, then the argument. In a message an empty line parts them.
fn read_prompt(args: &Args) -> Result<String> {
    let is_piped = !io::stdin().is_terminal() && !args.file.as_deref().is_some_and(input::is_stdin);
    let read = [is_piped.then(input::read_stdin), args.file.as_deref().map(input::read_file)];
    let mut parts = Vec::new();
    for text in read.into_iter().flatten() {
        // A file gives the same prompt whichever system wrote it.
        let mut text = text?.replace("\r\n", "\n");
        // Editors and `echo` add it, and it is no part of a message.
        if !args.raw && text.ends_with('\n') {
            text.pop();
        }
        parts.push(text);
    }
    parts.extend(args.prompt.clone());
    parts.retain(|part| !part.is_empty());
    Ok(parts.join(if args.raw { "" } else { "\n\n" }))
}

fn encode(prompt: String, tokenizer: &onecopy::Tokenizer, conversation: Option<Conversation<'_>>) -> Result<Vec<u32>> {
    let tokens = match conversation {
        Some(_) if prompt.trim().is_empty() => Vec::new(),
        Some(mut conversation) => {
            conversation.ask(prompt);
            conversation.prompt()?
        }
        None => {
            warn_of(frontend::unwritable_warning(tokenizer, [&prompt]));
            tokenizer.encode(&prompt)
        }
    };
    if tokens.is_empty() {
        bail!("the prompt is empty; give one as an argument, with --file or on standard input");
    }
    Ok(tokens)
}
