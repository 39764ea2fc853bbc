//! The `onecopy` command.

mod arguments;
mod chat_template;
mod choice;
mod commands;
mod ctrl_c;
mod input;
mod loading;
mod sampling;
mod store;
mod table;
mod text;

use std::process::{self, ExitCode};
use std::{io, panic};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "onecopy", version, about, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat
    Run(Box<commands::run::Args>),
    /// Serve models through Ollama's, OpenAI's and Anthropic's HTTP APIs
    #[cfg(feature = "serve")]
    #[command(alias = "start")]
    Serve(Box<commands::serve::Args>),
    /// Measure how fast a device runs a model
    Bench(Box<commands::bench::Args>),
    /// Show where a model would run, its memory and its likely speed, or what this machine can run
    Plan(commands::plan::Args),
    /// List the GPUs, with the ids that --device takes
    Devices(commands::devices::Args),
    /// Find out why a GPU is not used, and check its arithmetic
    Doctor(commands::doctor::Args),
    /// List the models on this machine, and whether each fits it
    #[command(visible_alias = "ls")]
    List(commands::list::Args),
    /// Download or update a model, and print the path of its GGUF file
    Pull(commands::pull::Args),
    /// Make a model from a Modelfile, without copying its weights
    Create(commands::create::CreateArgs),
    /// Give a model another name, without copying its weights
    Cp(commands::create::CopyArgs),
    /// Delete models that onecopy downloaded or created
    Rm(commands::rm::Args),
    /// List the models that a running server has loaded
    #[cfg(feature = "serve")]
    Ps(commands::loaded::PsArgs),
    /// Have a running server unload models
    #[cfg(feature = "serve")]
    Stop(commands::loaded::StopArgs),
    /// Show what a model is, and its stored settings
    Show(commands::show::Args),
    /// Show a model's metadata and tensors
    Inspect(commands::inspect::Args),
    /// Print the token ids of a text
    Tokenize(commands::tokenize::Args),
    /// Measure how well a model predicts a text
    Perplexity(commands::perplexity::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(commands::completions::Args),
}

fn main() -> ExitCode {
    quieten_mesa();
    guard_panics();
    text::print_logs();
    if std::env::var_os("ONECOPY_LABELS").is_some_and(|value| value == "1") {
        onecopy::device::label_pipelines();
    }
    let result = parse().and_then(|cli| match cli.command {
        Command::Run(args) => commands::run::run(*args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => commands::serve::run(*args),
        Command::Bench(args) => commands::bench::run(*args),
        Command::Plan(args) => commands::plan::run(args),
        Command::Devices(args) => commands::devices::run(args),
        Command::Doctor(args) => commands::doctor::run(args),
        Command::List(args) => commands::list::run(args),
        Command::Pull(args) => commands::pull::run(args),
        Command::Create(args) => commands::create::create(args),
        Command::Cp(args) => commands::create::copy(args),
        Command::Rm(args) => commands::rm::run(args),
        #[cfg(feature = "serve")]
        Command::Ps(args) => commands::loaded::ps(args),
        #[cfg(feature = "serve")]
        Command::Stop(args) => commands::loaded::stop(args),
        Command::Show(args) => commands::show::run(args),
        Command::Inspect(args) => commands::inspect::run(args),
        Command::Tokenize(args) => commands::tokenize::run(args),
        Command::Perplexity(args) => commands::perplexity::run(args),
        Command::Completions(args) => commands::completions::run(args, command()),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Only a bare I/O error is our own output's: a download's broken pipe comes with context.
        Err(error) if error.chain().count() == 1 && is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            text::note(format_args!("error: {error:#}"));
            ExitCode::from(if arguments::is_wrong_usage(&error) { 2 } else { 1 })
        }
    }
}

fn command() -> clap::Command {
    Cli::command().mut_subcommands(arguments::with_spellings_in_help)
}

/// clap quotes a wrong argument as it is, and the shell may have made that from a file's name.
fn parse() -> anyhow::Result<Cli> {
    let program = command();
    let words = arguments::translate(std::env::args_os().collect(), &program)?;
    let parsed = program.try_get_matches_from(&words).and_then(|matches| Cli::from_arg_matches(&matches));
    Ok(parsed.unwrap_or_else(|error| {
        if error.use_stderr() && words.iter().any(|word| word.to_string_lossy().contains(text::is_command)) {
            text::note(error.to_string().trim_end());
            process::exit(error.exit_code());
        }
        error.exit()
    }))
}

/// A panic's message may quote a file. One that a template causes comes back as an error, so it is not shown at all.
fn guard_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| match info.payload_as_str() {
        _ if onecopy_loader::is_in_template() => {}
        Some(message) if message.contains(text::is_command) => text::note(info),
        _ => usual(info),
    }));
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Mesa's device-select layer looks for a Wayland display, and prints errors where there is no login session.
fn quieten_mesa() {
    if cfg!(unix) && ["XDG_RUNTIME_DIR", "NODEVICE_SELECT"].iter().all(|name| std::env::var_os(name).is_none()) {
        #[allow(unsafe_code, reason = "the layer has no other switch")]
        // SAFETY: no other thread exists yet.
        unsafe {
            std::env::set_var("NODEVICE_SELECT", "1");
        }
    }
}
