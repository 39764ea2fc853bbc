//! `onecopy serve`: the server's flags.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use onecopy::{Draft, Gguf, Model, Options, frontend};
use onecopy_server::{Access, Address, KeepAlive, ModelLoader, Server, Settings};

use crate::arguments::wrong_usage;
use crate::chat_template::ChatTemplateArgs;
use crate::loading::{self, DraftArgs, ModelArgs, VisionArgs};
use crate::sampling::SamplingArgs;
use crate::store;

const DEFAULT_PARALLEL: u16 = 4;
const DEFAULT_LOADED_MODELS: u16 = 3;

#[derive(Debug, clap::Args)]
#[command(mut_args(as_in_ollama))]
pub struct Args {
    /// Models to offer beside those of `onecopy list`: a GGUF file, under the name of its file unless NAME is given
    #[arg(value_name = "[NAME=]MODEL")]
    models: Vec<OsString>,
    /// The name of the one MODEL, or several names with commas between them
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    alias: Vec<String>,
    /// Where to listen; 0.0.0.0 lets other machines in
    #[arg(long, env = "OLLAMA_HOST", value_name = "HOST[:PORT]", default_value = "127.0.0.1:11434")]
    host: Address,
    /// In place of the port in --host; 0 takes any that is free
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Requests that may wait, beyond --parallel; more get status 503
    #[arg(long, env = "OLLAMA_MAX_QUEUE", value_name = "N", default_value_t = 512)]
    max_queue: u16,
    /// How long a client may take to send a request, or go without reading its answer
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// How long requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain_timeout: u32,
    /// Print a line for every request, and not only for those that fail here
    #[arg(short, long)]
    verbose: bool,
    /// Requests that a model works on together, as far as there is memory for their texts
    #[arg(long, env = "OLLAMA_NUM_PARALLEL", value_name = "N", default_value_t = DEFAULT_PARALLEL as i16)]
    #[arg(value_parser = value_parser!(i16).range(-1..=256))]
    parallel: i16,
    /// How long an idle model stays loaded, unless its request says: 30s, 5m, 1h, 0, or -1 for ever
    #[arg(long, env = "OLLAMA_KEEP_ALIVE", value_name = "TIME", default_value = "5m", allow_hyphen_values = true)]
    keep_alive: KeepAlive,
    /// The most models that are loaded at once
    #[arg(long, env = "OLLAMA_MAX_LOADED_MODELS", value_name = "N", default_value_t = DEFAULT_LOADED_MODELS)]
    max_loaded_models: u16,
    /// Keep up to SIZE of prompts on disk, such as 10GiB, so that they are not read again after a restart or an unload
    #[arg(long, value_name = "SIZE", value_parser = size)]
    prompt_cache: Option<u64>,
    #[command(flatten)]
    template: ChatTemplateArgs,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    placement: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    vision: VisionArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Access")]
struct AccessArgs {
    /// Require this key, as `Authorization: Bearer KEY`, of all but / and /health
    #[arg(long, env = "ONECOPY_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Web pages that may call, beside those on localhost, such as https://*.example.com
    #[arg(long, env = "OLLAMA_ORIGINS", value_name = "LIST", value_delimiter = ',')]
    origins: Vec<String>,
    /// Public names that clients or a proxy may put in the Host header, such as llm.example.com
    #[arg(long, env = "ONECOPY_HOST_NAMES", value_name = "LIST", value_delimiter = ',')]
    host_names: Vec<String>,
}

/// clap takes a variable as it is. Ollama drops the spaces and quotes around it, and takes an empty one as unset.
pub fn as_in_ollama(flag: clap::Arg) -> clap::Arg {
    let Some(name) = flag.get_env().and_then(OsStr::to_str).filter(|name| name.starts_with("OLLAMA_")) else {
        return flag;
    };
    match store::environment().ollamas(name) {
        value if value == std::env::var_os(name) => flag,
        Some(value) => flag.env(None).default_value(&*value.leak()),
        None => flag.env(None),
    }
}

/// A bare number other than 0 is refused, since llama.cpp's like flags mean MiB by it and others bytes.
fn size(text: &str) -> Result<u64, &'static str> {
    let has_unit = text.trim().ends_with(|letter: char| letter.is_ascii_alphabetic());
    let bytes = parse_size::parse_size(text.trim()).ok().filter(|&bytes| has_unit || bytes == 0);
    bytes.ok_or("it should be a number with a unit, such as 500MiB or 10GB")
}

pub fn run(mut args: Args) -> Result<()> {
    onecopy_server::limit_allocator();
    args.placement.heed_ollama()?;
    let (sampling, chat_template) = (args.sampling.overrides(), args.template.read()?);
    sampling.check().map_err(wrong_usage)?;
    if !args.alias.is_empty() && args.models.len() != 1 {
        return Err(wrong_usage("--alias needs one model; give each of several its name as NAME=MODEL"));
    }
    if args.vision.file().is_some() && args.models.len() != 1 {
        return Err(wrong_usage("--mmproj needs one model; for several, put each one's projector beside it"));
    }
    let AccessArgs { api_key, origins, host_names } = args.access;
    // In Ollama's variables, 0 asks for the default, as -1 does in llama.cpp's flags.
    let or_default = |count: u16, default: u16| usize::from(if count == 0 { default } else { count });
    let settings = Settings {
        address: args.host.with_port(args.port),
        access: Access { api_key, origins, host_names },
        parallel: or_default(args.parallel.max(0).unsigned_abs(), DEFAULT_PARALLEL),
        max_queue: args.max_queue.into(),
        max_loaded_models: or_default(args.max_loaded_models, DEFAULT_LOADED_MODELS),
        keep_alive: args.keep_alive,
        client_timeout: Duration::from_secs(args.client_timeout.into()),
        drain_timeout: Duration::from_secs(args.drain_timeout.into()),
        sampling,
        chat_template: chat_template.clone(),
        verbose: args.verbose || store::environment().is_on_in_ollama("OLLAMA_DEBUG"),
    };
    let folder = || store::cache_folder().context("there is no folder for --prompt-cache; set ONECOPY_CACHE");
    let prompt_cache = args.prompt_cache.filter(|&bytes| bytes > 0);
    let prompt_cache = prompt_cache.map(|bytes| anyhow::Ok((folder()?.join("prompts"), bytes))).transpose()?;
    let draft = args.draft.open()?;
    let loader = Loader { placement: args.placement, draft: draft.clone(), vision: args.vision.clone(), prompt_cache };
    let (mut server, mut matches) = (Server::bind(settings, store::environment(), loader)?, Vec::new());
    for argument in &args.models {
        let (names, model) = split(argument, &args.alias)?;
        let local = args.vision.resolve(model)?;
        let (file, preset) = local.open().with_context(|| format!("cannot load {model:?}"))?;
        if let Draft::Model(drafter) = &draft {
            matches.push(frontend::drafter(file.header(), drafter.clone()));
        }
        if let Some(chosen) = &chat_template {
            chosen.compile(&loading::runnable(file.header())?).context("cannot use --chat-template")?;
        }
        let stored = model.to_str().filter(|model| !Path::new(model).exists());
        if let Some(projector) = args.vision.file() {
            args.vision
                .for_model(file.header(), &preset)?
                .tokenizer(loading::runnable(file.header())?, file.header())?;
            stored.into_iter().try_for_each(|stored| server.pair(stored, projector))?;
        }
        for name in names {
            match stored {
                Some(stored) => server.offer_stored(name, local.clone(), stored)?,
                None => server.offer(name, local.clone())?,
            }
        }
        stored.inspect(|stored| server.feature(stored, &local));
    }
    // A drafter must suit one of the models that are named with it.
    matches.into_iter().reduce(Result::or).transpose()?;
    server.stop_on_signals().context("cannot catch signals")?;
    server.run()
}

struct Loader {
    placement: ModelArgs,
    draft: Draft,
    vision: VisionArgs,
    prompt_cache: Option<(PathBuf, u64)>,
}

impl ModelLoader for Loader {
    fn options(&self) -> Result<(Options, String)> {
        let choice = self.placement.devices.choose()?;
        let mut options = self.placement.options(&choice, self.draft.clone());
        self.vision.apply(&mut options);
        options.prompt_cache.clone_from(&self.prompt_cache);
        Ok((options, choice.reason))
    }

    fn load(&self, file: Gguf, options: &Options, reason: &str, cancelled: &AtomicBool) -> Result<Model> {
        loading::load_unless(|_| cancelled.load(Ordering::Relaxed), file, options, reason, 0)
    }
}

/// The names and the model in `[NAME=]MODEL`. A file has the name of its stem unless it is given one. Any other model
/// already has a name.
fn split<'a>(argument: &'a OsStr, aliases: &'a [String]) -> Result<(Vec<&'a str>, &'a OsStr)> {
    let (path, mut names) = (Path::new(argument), Vec::from_iter(aliases.iter().map(|alias| alias.trim())));
    let (name, model) = match argument.to_str().and_then(|text| text.split_once('=')) {
        _ if path.exists() => {
            (names.is_empty().then(|| path.file_stem().and_then(OsStr::to_str).unwrap_or_default()), argument)
        }
        Some((name, model)) => (Some(name), model.as_ref()),
        None => (None, argument),
    };
    names.extend(name);
    // The `ollama` command refuses other names.
    let is_part = |part: &str| {
        part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-.".contains(letter))
    };
    let is_name = |name: &str| {
        let (model, tag) = name.split_once(':').unwrap_or((name, "latest"));
        model.splitn(2, '/').chain([tag]).all(is_part)
    };
    match names.iter().find(|name| !is_name(name)) {
        Some(name) => Err(wrong_usage(format!(
            "{name:?} cannot be a model's name; write NAME=MODEL or NAME:TAG=MODEL, with letters, digits, _, - and ."
        ))),
        None => Ok((names, model)),
    }
}
