//! `onecopy plan`: where a model would run, from its header alone, and how fast.

mod overview;

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::Range;

use anyhow::Result;
use onecopy::Options;
use onecopy::device::Choice;
use onecopy::frontend::{self, Estimate, Quant, RandomModel, SHAPES, explain};
use onecopy::plan::{DevicePlan, Plan, Pool};
use onecopy_store::model::Preset;
use serde::Serialize;

use crate::loading::{self, DraftArgs, ModelArgs, VisionArgs, context_reason, label};
use crate::text::{mib, note, print_json};

const BAR_CELLS: u64 = 50;
const CHECKPOINTS: (char, &str) = ('░', "checkpoints");
const KINDS: [(char, &str); 5] = [('█', "weights"), ('▓', "cache"), ('▒', "scratch"), CHECKPOINTS, ('·', "free")];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, a name from `onecopy list`, or a Hugging Face repository, of which only the header is fetched. With
    /// none, it shows what this machine can run
    model: Option<OsString>,
    /// Plan a published model of this size, with no file
    #[arg(long, conflicts_with = "model", ignore_case = true, value_parser = SHAPES.map(|(name, _)| name))]
    shape: Option<String>,
    /// Its format: Q4_K_M, or one type for every matrix, such as Q8_0 or F16 [default: Q4_0 for 7b, else Q4_K_M]
    #[arg(long, conflicts_with = "model")]
    quant: Option<Quant>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    vision: VisionArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    /// Why the first device was chosen.
    reason: &'a str,
    #[serde(flatten)]
    plan: &'a Plan,
    estimate: Option<Estimate>,
}

pub fn run(mut args: Args) -> Result<()> {
    args.placement.heed_ollama()?;
    let choice = args.placement.devices.choose()?;
    let shape = args.shape.as_ref().and_then(|name| RandomModel::new(name, args.quant));
    let (header, preset) = match (&args.model, shape) {
        (Some(model), _) => {
            let (header, preset) = loading::preview(model)?;
            loading::runnable(&header)?;
            (header, preset)
        }
        (None, Some(model)) => (model.published_header()?, Preset::default()),
        (None, None) => return overview::run(&args, &choice),
    };
    let vision = args.vision.for_model(&header, &preset)?;
    let placement = args.placement.for_model(&header, &preset).seeing(vision.clone());
    let options = placement.options(&choice, args.draft.for_model(&header, &preset)?);
    let plan = frontend::measured_plan(&header, &options).map_err(|error| explain(error, &options, &choice.reason))?;
    loading::warn_if_untrained(&plan);
    // The plan itself tells of a tower that is in the model's file.
    if plan.tower.is_none() && !matches!(options.projector, onecopy::Projector::Off) {
        crate::text::warn_of(vision.refusal(&header));
    }
    let estimate = frontend::pooling(&header).is_none().then(|| estimate(&plan, &options)).flatten();
    if args.json {
        return print_json(&Report { reason: &choice.reason, plan: &plan, estimate });
    }
    let mut out = io::stdout().lock();
    writeln!(out, "{}", first_choice(&choice))?;
    writeln!(out, "Context: {}{}", plan.context, context_reason(&plan))?;
    if plan.reserved_context < plan.context {
        writeln!(
            out,
            "  The load takes {}, and the rest of the cache is taken as it fills",
            mib(plan.reserved_bytes())
        )?;
    }
    writeln!(out, "\nWhat runs where")?;
    for device in &plan.devices {
        writeln!(out, "  {}: {}", label(device), parts(&plan, device))?;
    }
    if let (Some(streaming), Some(gpu)) = (plan.streaming, plan.devices.first()) {
        let parts = [("layers", streaming.layer_tokens), ("experts", streaming.expert_tokens)];
        let parts = parts.map(|(part, tokens)| tokens.map(|tokens| format!("{part} from {tokens} tokens")));
        let (parts, ring) = (Vec::from_iter(parts.into_iter().flatten()).join(" and "), mib(streaming.ring_bytes));
        writeln!(out, "  {} prefills the CPU's {parts}, through {ring} of its scratch", label(gpu))?;
    } else if let [_, .., cpu] = &plan.devices[..]
        && cpu.index.is_none()
        && !(cpu.layers.is_empty() && cpu.experts.is_empty())
    {
        writeln!(out, "  the CPU prefills its own part, with no help from a GPU")?;
    }
    let others = loading::slow_gpus(&plan).chain(loading::drafter(&plan));
    others.chain(loading::tower(&plan, &options)).try_for_each(|line| writeln!(out, "  {line}"))?;
    writeln!(out, "\nMemory")?;
    for pool in &plan.pools {
        print_pool(&mut out, pool)?;
    }
    for gpu in plan.devices.iter().filter(|device| device.index.is_some() && device.in_ram > 0) {
        let (held, room) = (mib(gpu.in_ram), mib(gpu.room));
        writeln!(out, "  {held} of that RAM is {}'s, with no second copy; it can use {room} in all", gpu.name)?;
    }
    if let Some(estimate) = estimate {
        writeln!(out, "\nDecode: {}. This is an estimate, for the start of a text", speed(&estimate))?;
        for device in &estimate.devices {
            let (bytes, rate) = (mib(device.token_bytes), device.bytes_per_second / 1e9);
            writeln!(out, "  {}: {bytes} a token, at a measured {rate:.1} GB/s", device.name)?;
        }
    }
    if let Some(limit) = loading::limit(&plan, &options) {
        writeln!(out, "\nLimit: {limit}.")?;
    }
    Ok(())
}

fn first_choice(choice: &Choice) -> String {
    format!(
        "First choice: {}, because {}",
        choice.gpus.first().map_or("the CPU", |gpu| &gpu.info().name),
        choice.reason
    )
}

/// With `--tune off`, nothing is timed.
fn estimate(plan: &Plan, options: &Options) -> Option<Estimate> {
    let warn = |error: &onecopy::Error| note(format_args!("warning: cannot estimate the speed: {error}"));
    options.tune.then(|| frontend::estimate(plan, options).inspect_err(warn).ok())?
}

/// An estimate is good for two digits at most.
fn speed(Estimate { tokens_per_second, .. }: &Estimate) -> String {
    let rounded: f64 = format!("{tokens_per_second:.1e}").parse().unwrap_or(*tokens_per_second);
    format!("about {rounded} tokens a second")
}

fn parts(plan: &Plan, device: &DevicePlan) -> String {
    let input = if device.index.is_some() { "the embedding" } else { "embedding rows from the file" };
    let span = |part: &str, layers: &Range<usize>| match layers.len() {
        0 => None,
        1 => Some(format!("{part}layer {}", layers.start)),
        count => Some(format!("{part}layers {} to {} ({count})", layers.start, layers.end - 1)),
    };
    let (layers, experts) = if loading::experts_are_apart(plan) {
        (span("the attention of ", &device.layers), span("the experts of ", &device.experts))
    } else {
        (span("", &device.layers), (!device.experts.is_empty()).then(|| "their experts".to_owned()))
    };
    let parts =
        [device.input.then(|| input.to_owned()), layers, experts, device.output.then(|| "the output".to_owned())];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn print_pool(out: &mut impl Write, pool: &Pool) -> io::Result<()> {
    let sizes = [pool.bytes.weights, pool.bytes.cache, pool.bytes.scratch, pool.checkpoint_bytes, pool.free];
    let total = sizes.iter().sum::<u64>().max(1);
    let (mut bar, mut bytes, mut cells) = (String::new(), 0, 0);
    for (size, (symbol, _)) in sizes.iter().zip(KINDS) {
        bytes += size;
        let end = (bytes * BAR_CELLS + total / 2) / total;
        bar.extend((cells..end).map(|_| symbol));
        cells = end;
    }
    let shown = sizes.iter().zip(KINDS).filter(|&(&size, kind)| size > 0 || kind != CHECKPOINTS);
    let legend: Vec<_> = shown.map(|(&size, (symbol, name))| format!("{symbol} {name} {}", mib(size))).collect();
    writeln!(out, "  {}\n  [{bar}] {}\n   {}", pool.name, mib(total), legend.join("  "))
}
