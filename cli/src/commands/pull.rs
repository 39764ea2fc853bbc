//! `onecopy pull`: fetches or updates a model without running it.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use indicatif::HumanBytes;

use crate::text::harmless;
use crate::{loading, store};

#[derive(clap::Args)]
pub struct Args {
    /// A name in Ollama's registry, such as llama3.2:1b, or a Hugging Face repository as owner/repo[:QUANT]
    model: OsString,
    /// Print the model's family and size, and download no weights
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args) -> Result<()> {
    let mut out = io::stdout();
    if args.dry_run {
        let header = loading::header(&args.model)?;
        let family = header.metadata().require::<&str>("general.architecture")?.escape_debug();
        let bytes = header.data_end();
        writeln!(out, "{family}, {} tensors, {bytes} bytes ({})", header.tensors().len(), HumanBytes(bytes))?;
    } else if out.is_terminal() {
        writeln!(out, "{}", harmless(&store::pull(&args.model)?.path().to_string_lossy()))?;
    } else {
        // As bytes, so that a script gets the real path even when it is not UTF-8.
        out.write_all(store::pull(&args.model)?.path().as_os_str().as_encoded_bytes())?;
        writeln!(out)?;
    }
    Ok(())
}
