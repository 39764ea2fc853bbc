//! The `onecopy` command.

mod commands;
mod convert;
mod hub;
mod source;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "onecopy", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Download a model and print the path of its GGUF file
    Pull(commands::pull::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Pull(args) => commands::pull::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
