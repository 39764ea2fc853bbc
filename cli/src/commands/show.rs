//! `onecopy show`: a model and its stored settings, as `ollama show` gives them.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::ValueEnum;
use onecopy::{Header, frontend};
use onecopy_store::created::Modelfile;
use onecopy_store::model::{Preset, family, family_number, quant, rounded};

use super::inspect;
use crate::loading;
use crate::table::{self, one_line, row};
use crate::text::harmless;

/// A summary has this many lines of a long text.
const SUMMARY_LINES: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// A name from `onecopy list`, a GGUF file, or a Hugging Face repository, of which only the header is fetched
    model: OsString,
    /// Print only a Modelfile that makes it again
    #[arg(long, group = "part")]
    modelfile: bool,
    /// Print only its parameters
    #[arg(long, group = "part")]
    parameters: bool,
    /// Print only its system message
    #[arg(long, group = "part")]
    system: bool,
    /// Print only its chat template
    #[arg(long, group = "part")]
    template: bool,
    /// Print only its licence
    #[arg(long, group = "part")]
    license: bool,
    /// Also print its metadata and tensors, as `inspect --tensors` does
    #[arg(short, long, group = "part")]
    verbose: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    Info,
    Modelfile,
    Parameters,
    System,
    Template,
    License,
}

pub fn run(args: Args) -> Result<()> {
    let (header, preset) = loading::preview(&args.model)?;
    let is_asked = [args.modelfile, args.parameters, args.system, args.template, args.license];
    let part = Part::value_variants()[1..].iter().zip(is_asked).find(|(_, is_asked)| *is_asked);
    let text = describe(&args.model.to_string_lossy(), &header, &preset, part.map_or(Part::Info, |(part, _)| *part));
    // What goes to a file may be read back, so it stays as it is.
    let text = if io::stdout().is_terminal() || part.is_none() { harmless(&text) } else { text };
    write!(io::stdout(), "{text}{}", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" })?;
    if args.verbose {
        writeln!(io::stdout())?;
        inspect::Report::new(&header, &preset).print(&mut io::stdout().lock(), true)?;
    }
    Ok(())
}

/// Empty if the model has no such part.
pub fn describe(name: &str, header: &Header, preset: &Preset, part: Part) -> String {
    let of_file = |key| header.metadata().get::<&str>(key).ok().flatten().map(str::to_owned);
    let text = match part {
        Part::Info => Some(summary(name, header, preset)),
        Part::Modelfile => Some(Modelfile::describe(name, preset)),
        Part::Parameters => Some(preset.parameter_table()),
        Part::System => preset.system.clone(),
        Part::Template => preset.template.clone().or_else(|| of_file("tokenizer.chat_template")),
        Part::License => preset.license.clone().or_else(|| of_file("general.license")),
    };
    text.unwrap_or_default()
}

fn summary(name: &str, header: &Header, preset: &Preset) -> String {
    let number = |key| family_number(header, key).map(|number| number.to_string());
    let facts = [
        ("architecture", family(header).map(str::to_owned)),
        ("parameters", Some(rounded(header.parameters()))),
        ("context length", number("context_length")),
        ("embedding length", number("embedding_length")),
        ("quantization", quant(header)),
    ];
    let facts = Vec::from_iter(facts.into_iter().filter_map(|(label, value)| Some(row([label, &value?]))));
    let start_of = |part| {
        let text = describe(name, header, preset, part);
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let start = Vec::from_iter(lines.by_ref().take(SUMMARY_LINES).map(one_line)).join("\n");
        start + if lines.next().is_some() { "\n..." } else { "" }
    };
    let vision = loading::own_vision(header, preset);
    let capabilities = frontend::capabilities(header, &vision, None, preset.template.as_deref());
    let sections = [
        ("Model", table::aligned(&facts)),
        ("Capabilities", capabilities.join("\n")),
        ("Parameters", preset.parameter_table()),
        ("System", start_of(Part::System)),
        ("License", start_of(Part::License)),
    ];
    let sections = sections.into_iter().filter(|(_, text)| !text.is_empty());
    Vec::from_iter(sections.map(|(title, text)| format!("{title}\n  {}\n", text.trim_end().replace('\n', "\n  "))))
        .join("\n")
}
