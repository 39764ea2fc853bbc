//! `onecopy tokenize`: a text's token ids.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use onecopy::{Tokenizer, frontend};

use crate::text::warn_of;
use crate::{input, loading};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, which may hold only a vocabulary, a name from `onecopy list`, or a Hugging Face repository
    model: OsString,
    /// With neither this nor --file, standard input is read
    text: Option<String>,
    /// Read the text from FILE
    #[arg(short, long, conflicts_with = "text")]
    file: Option<PathBuf>,
    /// Add no BOS, and treat the spellings of control tokens as ordinary text
    #[arg(long)]
    plain: bool,
}

pub fn run(args: Args) -> Result<()> {
    let tokenizer = Tokenizer::new(loading::header(&args.model)?.metadata())?;
    warn_of(tokenizer.warnings());
    let input = match (args.text, args.file) {
        (Some(text), _) => text,
        (None, Some(path)) => input::read_file(&path)?,
        (None, None) => input::read_stdin()?,
    };
    warn_of(frontend::unwritable_warning(&tokenizer, [&input]));
    let ids = if args.plain { tokenizer.encode_plain(&input) } else { tokenizer.encode(&input) };
    let mut out = io::BufWriter::new(io::stdout().lock());
    for (index, id) in ids.into_iter().enumerate() {
        write!(out, "{}{id}", if index == 0 { "" } else { " " })?;
    }
    writeln!(out)?;
    Ok(out.flush()?)
}
