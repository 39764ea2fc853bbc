//! `onecopy bench`: how fast a device runs a model, and how near that is to the most it could.

mod measure;
mod report;
mod speculation;
mod table;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use onecopy::device::{self, Choice};
use onecopy::diagnostics::Shape;
use onecopy::{Draft, Format, Gguf, Options};

use self::measure::Workload;
use self::report::Report;
use crate::arguments::wrong_usage;
use crate::choice::{DeviceArgs, visibility};
use crate::loading::{self, DraftArgs, ModelArgs};
use crate::text::{note, print_json};

/// Largest first.
const SHAPES: [(&str, Shape); 4] =
    [("35b-a3b", Shape::QWEN_35B_A3B), ("14b", Shape::QWEN_14B), ("8b", Shape::LLAMA_8B), ("1b", Shape::LLAMA_1B)];
/// The shapes' own formats.
const MIX: &str = "Q4_K_M";

const DRAFT_HELP: &str = "Also time two real answers of up to -n tokens, with this speculation and without";

#[derive(Debug, clap::Args)]
#[command(mut_arg("ctx", |ctx| ctx.help("The context length [default: what the timings need]")))]
#[command(mut_arg("draft", |draft| draft.default_value("off").help(DRAFT_HELP)))]
pub struct Args {
    /// A GGUF file, a name from `onecopy list` or a Hugging Face repository. With none, the weights are random
    model: Option<OsString>,
    /// The size of the random model [default: the largest dense one that fits the GPU]
    #[arg(long, conflicts_with = "model", ignore_case = true, value_parser = SHAPES.map(|(name, _)| name))]
    shape: Option<String>,
    /// The random model's format: Q4_K_M, or one type for every matrix, such as Q8_0 or F16 [default: Q4_K_M]
    #[arg(long, conflicts_with = "model", value_parser = parse_quant, default_value = MIX, hide_default_value = true)]
    quant: Quant,
    #[command(flatten)]
    workload: Workload,
    /// Time each device that --device selects in turn, and show them side by side
    #[arg(long)]
    all_devices: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print Markdown, for sharing
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    #[command(flatten)]
    placement: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

/// One format for every matrix, or none for the mix.
#[derive(Debug, Clone, Copy)]
struct Quant(Option<Format>);

fn parse_quant(name: &str) -> Result<Quant, String> {
    let choices = [(MIX, None)].into_iter().chain(Format::ALL.iter().map(|&format| (format.name(), Some(format))));
    let found = choices.clone().find(|(known, _)| known.eq_ignore_ascii_case(name));
    found
        .map(|(_, format)| Quant(format))
        .ok_or_else(|| format!("choose from {}", choices.map(|(name, _)| name).collect::<Vec<_>>().join(", ")))
}

pub fn run(args: Args) -> Result<()> {
    args.workload.validate(args.placement.ctx)?;
    let drafting = args.model.as_deref().filter(|_| !args.draft.is_off());
    if !args.draft.is_off() && (drafting.is_none() || args.workload.generate < 2) {
        return Err(wrong_usage(
            "--draft needs a MODEL, since random weights write no real text, and an -n of 2 or more",
        ));
    }
    let choices =
        if args.all_devices { each_device(&args.placement.devices)? } else { vec![args.placement.devices.choose()?] };
    let options = |choice: &Choice| {
        let mut options = args.placement.options(choice, Draft::Off);
        options.context.get_or_insert(args.workload.context());
        options
    };
    let shape = match (&args.model, &args.shape) {
        (Some(_), _) => None,
        (None, Some(name)) => SHAPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)),
        (None, None) => Some(largest_that_fits(args.quant, &choices.iter().map(options).collect::<Vec<_>>())),
    };
    let open = || match (shape, &args.model) {
        (Some((name, shape)), _) => {
            let quant = args.quant.0.map_or(MIX, Format::name);
            anyhow::Ok((format!("{name} {quant}, random weights"), random_model(shape, args.quant)?))
        }
        (None, model) => {
            let model = Path::new(model.as_deref().context("no model was named")?);
            // A report may be shared, so it leaves out a file's folders.
            let name = model.file_name().filter(|_| model.exists()).unwrap_or(model.as_os_str());
            Ok((name.to_string_lossy().into_owned(), loading::open(model.as_os_str())?.0))
        }
    };

    let (mut reports, mut failures) = (Vec::new(), 0);
    for choice in &choices {
        let (name, file) = open()?;
        let measured = measure::run(name, file, &options(choice), &choice.reason, &args.workload).and_then(|report| {
            let speculation = drafting.map(|model| speculation::run(model, &args, choice)).transpose()?;
            Ok(Report { speculation, ..report })
        });
        match measured {
            Ok(report) => reports.push(report),
            Err(error) if args.all_devices => {
                note(format_args!(
                    "error: {}: {error:#}",
                    choice.gpus.first().map_or("the CPU", |gpu| &gpu.info().name)
                ));
                failures += 1;
            }
            Err(error) => return Err(error),
        }
    }
    match (args.json, args.all_devices) {
        (true, true) => print_json(&serde_json::json!({ "reports": reports }))?,
        (true, false) => print_json(&reports[0])?,
        (false, _) if reports.is_empty() => {}
        (false, _) => write!(io::stdout(), "{}", table::render(&reports, args.markdown))?,
    }
    if failures > 0 {
        bail!("{failures} of {} devices failed", choices.len());
    }
    Ok(())
}

/// Each GPU that `--device` selects, alone, and the CPU if it is listed.
fn each_device(devices: &DeviceArgs) -> Result<Vec<Choice>> {
    let all = devices.choose()?;
    let cpu = (devices.lists_cpu() || all.gpus.is_empty()).then(|| "cpu".to_owned());
    let entries = all.gpus.iter().map(|gpu| gpu.info().index.to_string()).chain(cpu);
    let mut choices = entries.map(|entry| device::choose(&entry, &visibility())).collect::<Result<Vec<_>, _>>()?;
    choices[0].reason = all.reason;
    Ok(choices)
}

/// The largest dense shape that is wholly on the GPU under each of `options`: a mixture reads less than the 8B does.
/// A CPU gets the smallest, to be done soon.
fn largest_that_fits(quant: Quant, options: &[Options]) -> &'static (&'static str, Shape) {
    let fits = |shape: &Shape, options: &Options| {
        let plan = random_model(shape, quant).and_then(|file| onecopy::plan(file.header(), options));
        options.gpus.first().is_some_and(|gpu| gpu.info().is_hardware())
            && plan.is_ok_and(|plan| plan.overflow.is_none())
    };
    let [.., smallest] = &SHAPES;
    let mut dense = SHAPES.iter().filter(|(_, shape)| shape.experts == 0);
    dense.find(|(_, shape)| options.iter().all(|options| fits(shape, options))).unwrap_or(smallest)
}

fn random_model(shape: &Shape, quant: Quant) -> onecopy::Result<Gguf> {
    let mut shape = shape.clone();
    if let Quant(Some(format)) = quant {
        (shape.format, shape.richer_format) = (format, format);
    }
    shape.build()
}
