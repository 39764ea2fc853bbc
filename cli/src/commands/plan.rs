//! `onecopy plan`: where a model would run, from its header alone.

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::Range;

use anyhow::Result;
use onecopy::frontend::explain;
use onecopy::plan::{DevicePlan, Plan, Pool};
use serde::Serialize;

use crate::loading::{self, DraftArgs, ModelArgs, context_reason, label};
use crate::text::{mib, print_json};

const BAR_CELLS: u64 = 50;
const CHECKPOINTS: (char, &str) = ('░', "checkpoints");
const KINDS: [(char, &str); 5] = [('█', "weights"), ('▓', "cache"), ('▒', "scratch"), CHECKPOINTS, ('·', "free")];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, a name from `onecopy list`, or a Hugging Face repository, of which only the header is fetched
    model: OsString,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    /// Why the first device was chosen.
    reason: &'a str,
    #[serde(flatten)]
    plan: &'a Plan,
}

pub fn run(mut args: Args) -> Result<()> {
    let (header, preset) = loading::preview(&args.model)?;
    loading::runnable(&header)?;
    args.placement.adopt(&preset);
    let choice = args.placement.devices.choose()?;
    let options = args.placement.options(&choice, args.draft.for_model(&header, &preset)?);
    let plan = onecopy::plan(&header, &options).map_err(|error| explain(error, &options, &choice.reason))?;
    loading::warn_if_untrained(&plan);
    if args.json {
        return print_json(&Report { reason: &choice.reason, plan: &plan });
    }
    let mut out = io::stdout().lock();
    let first = choice.gpus.first().map_or("the CPU", |gpu| &gpu.info().name);
    writeln!(out, "First choice: {first}, because {}", choice.reason)?;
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
    loading::drafter(&plan).into_iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    writeln!(out, "\nMemory")?;
    for pool in &plan.pools {
        print_pool(&mut out, pool)?;
    }
    for gpu in plan.devices.iter().filter(|device| device.index.is_some() && device.in_ram > 0) {
        let (held, room) = (mib(gpu.in_ram), mib(gpu.room));
        writeln!(out, "  {held} of that RAM is {}'s, with no second copy; it can use {room} in all", gpu.name)?;
    }
    if let Some(limit) = loading::limit(&plan, &options) {
        writeln!(out, "\nLimit: {limit}.")?;
    }
    Ok(())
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
