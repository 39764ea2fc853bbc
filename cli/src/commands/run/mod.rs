//! `onecopy run`: answers a prompt, or holds a conversation.

mod answer;
mod chat;
mod commands;
mod conversation;
mod editor;
mod history;
mod images;
mod screen;
mod settings;
mod subject;
mod template;
mod wrap;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, bail};
use onecopy::{Message, frontend};

use self::answer::{Answer, Ending};
use self::chat::Chat;
use self::conversation::Conversation;
use self::editor::Editor;
use self::settings::SettingsArgs;
use self::subject::Subject;
use self::template::TemplateArgs;
use crate::arguments::wrong_usage;
use crate::loading::{self, DraftArgs, ModelArgs, VisionArgs};
use crate::text::warn_of;
use crate::{input, store};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, a model in Ollama's store or registry as name[:tag], or a Hugging Face repository as owner/repo[:QUANT]
    model: OsString,
    /// It follows any text that is piped in or is in --file. With none of these, a chat begins
    prompt: Vec<String>,
    /// Read the prompt from FILE, or the part that comes before PROMPT
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Show the model this PNG, JPEG, WebP or GIF file; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "no_mmproj")]
    image: Vec<PathBuf>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template", "think", "no_think", "hide_thinking"])]
    raw: bool,
    /// On a terminal, go on to a chat after answering the prompt
    #[arg(long, conflicts_with = "raw")]
    conversation: bool,
    /// Leave a chat after its first answer
    #[arg(long)]
    single_turn: bool,
    /// Write the last prompt token's logits to FILE, as little-endian f32
    #[arg(long, value_name = "FILE", conflicts_with = "conversation")]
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
    #[command(flatten)]
    vision: VisionArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    // A wrong flag is refused before anything is downloaded.
    let (mut settings, chosen_template) = (args.settings.read()?, args.template.choice.read()?);
    args.prompt.iter().take(1).try_for_each(|word| args.template.refuse_a_level_as(word))?;
    let images = images::named(&args.image)?;
    args.placement.heed_ollama()?;
    args.placement.devices.find()?;
    let has_prompt = !args.prompt.is_empty() || args.file.is_some();
    let chats = (args.conversation || !has_prompt) && io::stdin().is_terminal();
    if chats && (args.raw || args.save_logits.is_some()) {
        return Err(wrong_usage("--raw and --save-logits need a prompt"));
    }
    let ((subject, file), overrides) =
        (Subject::open(&args.model, &args, settings.verbose)?, args.settings.sampling.overrides());
    settings.sample_by(&overrides.clone().over(&subject.preset.overrides), subject.defaults)?;
    let conversation =
        (!args.raw).then(|| args.template.conversation(file.header(), &subject, chosen_template.as_ref()));
    let conversation = conversation.transpose()?;
    // A model that cannot look at them says why now, and not after the first message of a chat.
    subject.tokenizer.encode_with_images("", &images)?;
    let asked = images::attach(images, read_prompt(&args, subject.why_blind.as_deref())?);
    let images = asked.images.clone();
    if args.save_logits.is_some() && !images.is_empty() {
        return Err(wrong_usage("--save-logits takes no images"));
    }
    let prompt = match conversation {
        Some(conversation) if chats => {
            let is_saving = !args.no_history && !store::environment().is_on_in_ollama("OLLAMA_NOHISTORY");
            let editor = Editor::new(store::cache_folder().map(|folder| folder.join("history")), is_saving)?;
            let (running, used, timings, unanswered) = Default::default();
            let chat = Chat {
                args,
                chosen_template,
                subject,
                conversation,
                running,
                overrides,
                settings,
                used,
                timings,
                unanswered,
            };
            return chat.run(file, asked, editor);
        }
        conversation => encode(asked, &subject.tokenizer, conversation)?,
    };

    let (mut running, tokenizer) = (subject.start(file, &args, &settings, &prompt, None)?, &subject.tokenizer);
    if settings.limit == Some(0) {
        return Ok(());
    }
    let mut answer =
        if args.raw { Answer::raw(tokenizer, &settings) } else { Answer::new(tokenizer, &settings, &prompt) };
    let ending = answer.generate(&mut running, &prompt, images, None);
    let needed = prompt.len() + answer.tokens.len();
    answer.finish(ending.as_ref().ok())?;
    if let Ending::ContextFull = ending? {
        let (context, remedies) = (needed - 1, loading::other_remedies(running.model.plan(), needed, needed - 1));
        bail!("the answer is cut short: it fills the context of {context} tokens; shorten the prompt{remedies}");
    }
    Ok(())
}

/// What is piped in, then the file, then the argument. In a message an empty line parts them. Only the argument
/// may name images, since a document that is read in may list any file.
fn read_prompt(args: &Args, why_blind: Option<&str>) -> Result<Message> {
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
    let typed = args.prompt.join(" ");
    let mut message = if args.raw { Message::user(typed) } else { images::typed(&typed, why_blind)? };
    parts.push(message.content);
    parts.retain(|part| !part.is_empty());
    message.content = parts.join(if args.raw { "" } else { "\n\n" });
    Ok(message)
}

fn encode(prompt: Message, tokenizer: &onecopy::Tokenizer, conversation: Option<Conversation>) -> Result<Vec<u32>> {
    let tokens = match conversation {
        Some(_) if prompt.content.trim().is_empty() && prompt.images.is_empty() => Vec::new(),
        Some(mut conversation) => {
            conversation.ask(prompt);
            conversation.prompt()?
        }
        None => {
            warn_of(frontend::unwritable_warning(tokenizer, [&prompt.content]));
            tokenizer.encode_with_images(&prompt.content, &prompt.images)?
        }
    };
    if tokens.is_empty() {
        bail!("the prompt is empty; give one as an argument, with --file or on standard input");
    }
    Ok(tokens)
}
