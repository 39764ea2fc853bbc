//! `onecopy bench`: how fast a device runs a model, and how near that is to the most it could.
//!
//! Each combination of a device, a model and the placement flags is loaded once, and runs every test of the workload.

mod compare;
mod csv;
mod measure;
mod plot;
mod provenance;
mod report;
mod speculation;
mod text;
mod workload;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::ArgAction;
use onecopy::device::{self, Choice};
use onecopy::frontend::{Quant, RandomModel, SHAPES};
use onecopy::{Draft, Gguf};

use self::compare::Saved;
use self::measure::Bench;
use self::report::Report;
use self::workload::Workload;
use crate::arguments::wrong_usage;
use crate::choice::{DeviceArgs, visibility};
use crate::loading::{self, DraftArgs, ModelArgs, SWEPT_FLAGS};
use crate::text::{note, print_json};

const MAX_LOADS: usize = 1000;
const DRAFT_HELP: &str = "Also time two real answers of up to -n tokens, with this speculation and without";

#[derive(Debug, clap::Args)]
#[command(mut_arg("ctx", |ctx| ctx.help("The context length [default: what the timings need]")))]
#[command(mut_arg("draft", |draft| draft.default_value("off").help(DRAFT_HELP)), mut_args(as_list))]
#[command(after_help = "A LIST has commas between its values, or ranges such as 0-8192+2048 and 64-512*2.")]
pub struct Args {
    /// GGUF files, names from `onecopy list` or Hugging Face repositories. With none, the weights are random
    #[arg(value_name = "MODEL")]
    models: Vec<OsString>,
    /// The sizes of random models [default: 7b, or 1b where no GPU holds that]
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "models", ignore_case = true)]
    #[arg(value_parser = SHAPES.map(|(name, _)| name))]
    shape: Vec<String>,
    /// Their formats: Q4_K_M, or one type for every matrix, such as Q8_0 or F16 [default: Q4_0 for 7b, else Q4_K_M]
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "models")]
    quant: Vec<Quant>,
    #[command(flatten)]
    workload: Workload,
    /// Time each device that --device selects in turn
    #[arg(long)]
    all_devices: bool,
    /// Print Markdown for sharing, CSV or JSON
    #[arg(short, long, value_name = "FORMAT", group = "format", ignore_case = true)]
    output: Option<Output>,
    /// The same as -o json
    #[arg(long, group = "format")]
    json: bool,
    /// The same as -o md
    #[arg(long, group = "format")]
    markdown: bool,
    /// Show the change from the results that -o json saved, here or in llama-bench
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Draw speed against depth, and each kernel against the GPU's ceilings
    #[arg(long, value_name = "FILE.svg", value_parser = plot::parse_path)]
    plot: Option<PathBuf>,
    #[command(flatten)]
    placement: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    #[value(alias = "markdown")]
    Md,
    Csv,
    Json,
}

fn as_list(flag: clap::Arg) -> clap::Arg {
    let is_swept = SWEPT_FLAGS.iter().any(|id| flag.get_id() == id);
    if is_swept { flag.action(ArgAction::Append).value_delimiter(',').value_name("LIST") } else { flag }
}

/// A model to time.
#[derive(Clone)]
enum Subject {
    Random(RandomModel),
    Named(OsString),
}

impl Subject {
    /// A report may be shared, so it leaves out a file's folders.
    fn name(&self) -> String {
        match self {
            Self::Random(model) => model.to_string(),
            Self::Named(model) => {
                let path = Path::new(model);
                path.file_name().filter(|_| path.exists()).unwrap_or(model).to_string_lossy().into_owned()
            }
        }
    }

    fn open(&self) -> Result<Gguf> {
        match self {
            Self::Random(model) => Ok(model.build()?),
            Self::Named(model) => Ok(loading::open(model)?.0),
        }
    }
}

/// One load of a model.
struct Load<'a> {
    choice: &'a Choice,
    subject: Subject,
    placement: &'a ModelArgs,
}

impl Load<'_> {
    fn device(&self) -> &str {
        self.choice.gpus.first().map_or("CPU", |gpu| &gpu.info().name)
    }
}

pub fn run(mut args: Args) -> Result<()> {
    args.workload.settle(args.placement.context(), args.plot.is_some())?;
    if !args.draft.is_off() && (args.models.is_empty() || args.workload.longest_decode() < 2) {
        return Err(wrong_usage(
            "--draft needs a MODEL, since random weights write no real text, and an -n of 2 or more",
        ));
    }
    let saved = args.compare.as_deref().map(Saved::read).transpose()?;
    let choices =
        if args.all_devices { each_device(&args.placement.devices)? } else { vec![args.placement.devices.choose()?] };
    let too_many = || wrong_usage(format!("the lists make more than {MAX_LOADS} loads"));
    let (placements, mut loads) = (args.placement.combinations(MAX_LOADS).ok_or_else(too_many)?, Vec::new());
    for choice in &choices {
        for subject in subjects(&args, choice, &placements) {
            loads.extend(placements.iter().map(|placement| Load { choice, subject: subject.clone(), placement }));
            (loads.len() <= MAX_LOADS).then_some(()).ok_or_else(too_many)?;
        }
    }

    let is_single = loads.len() == 1 && !args.all_devices;
    let (mut bench, mut results) = (Bench::new(&args, is_single), Vec::new());
    for (index, load) in loads.iter().enumerate() {
        if !is_single {
            note(format_args!("[{}/{}] {} on {}", index + 1, loads.len(), load.subject.name(), load.device()));
        }
        match bench.run(load) {
            Ok(reports) => results.push(reports),
            Err(error) if is_single => return Err(error),
            Err(error) => note(format_args!("error: {}: {error:#}", load.device())),
        }
    }
    saved.inspect(|saved| saved.annotate(&mut results));
    print(&args, &results, is_single)?;
    if let Some(path) = args.plot.as_ref().filter(|_| !results.is_empty()) {
        std::fs::write(path, plot::draw(&results)?).with_context(|| format!("cannot write {path:?}"))?;
    }
    if results.len() < loads.len() {
        bail!("{} of {} loads failed", loads.len() - results.len(), loads.len());
    }
    Ok(())
}

/// `results` has the reports of each load.
fn print(args: &Args, results: &[Vec<Report>], is_single: bool) -> Result<()> {
    let output = args.output.or(args.json.then_some(Output::Json)).or(args.markdown.then_some(Output::Md));
    let reports = Vec::from_iter(results.iter().flatten());
    let text = match (output, &reports[..]) {
        (Some(Output::Json), [only]) if is_single => return print_json(only),
        (Some(Output::Json), _) => return print_json(&serde_json::json!({ "reports": reports })),
        (_, []) => return Ok(()),
        (Some(Output::Csv), _) => csv::render(&reports)?,
        _ => text::render(results, output == Some(Output::Md), args.workload.profile),
    };
    Ok(write!(io::stdout(), "{text}")?)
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

/// The models to time on one device.
fn subjects(args: &Args, choice: &Choice, placements: &[ModelArgs]) -> Vec<Subject> {
    let split = |list: &OsStr| match list.to_str().filter(|list| !Path::new(list).exists()) {
        Some(list) => list.split(',').map(Into::into).collect(),
        None => vec![list.to_owned()],
    };
    if !args.models.is_empty() {
        return args.models.iter().flat_map(|list| split(list)).map(Subject::Named).collect();
    }
    let quants = || args.quant.iter().copied().map(Some).chain(args.quant.is_empty().then_some(None));
    let mut shapes = Vec::from_iter(args.shape.iter().map(String::as_str));
    if shapes.is_empty() {
        let options = |placement: &ModelArgs| {
            let mut options = placement.options(choice, Draft::Off);
            options.context.get_or_insert(args.workload.context() * args.workload.most_sequences());
            options
        };
        let (shape, why) =
            RandomModel::usual_shape(&Vec::from_iter(quants()), &Vec::from_iter(placements.iter().map(options)));
        why.inspect(|why| note(format_args!("{why}, so {shape} is timed")));
        shapes.push(shape);
    }
    let each = shapes.into_iter().flat_map(|shape| quants().filter_map(move |quant| RandomModel::new(shape, quant)));
    each.map(Subject::Random).collect()
}
