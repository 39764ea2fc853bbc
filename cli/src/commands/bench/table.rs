//! Reports as tables: a column for each run, for a terminal or in Markdown.

use onecopy::device::DeviceKind;
use onecopy::diagnostics::KernelTime;

use super::report::{Device, Rate, Report, Speculation};
use crate::text::{harmless, mib};

const BAR_CELLS: f64 = 20.0;

type Row = Vec<String>;
type RateOf = fn(&Report) -> Option<&Rate>;

pub fn render(reports: &[Report], markdown: bool) -> String {
    let first = &reports[0];
    let depth = if first.depth > 0 { format!(", at depth {}", first.depth) } else { String::new() };
    let model = if markdown { escape(&first.model) } else { first.model.clone() };
    let mut text = format!("onecopy {}: {model}{depth}\n\n{}", first.version, layout(&summary(reports), markdown));
    for report in reports {
        let phases =
            report.profile.iter().flat_map(|profile| [("Prefill", &profile.prefill), ("Decode", &profile.decode)]);
        for (phase, kernels) in phases.filter(|(_, kernels)| !kernels.is_empty()) {
            text += &format!(
                "\n{phase} on {}\n\n{}",
                joined(report, |device| Some(name(device))).unwrap_or_default(),
                layout(&profile(kernels), markdown)
            );
        }
    }
    harmless(&text)
}

fn summary(reports: &[Report]) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut row = |label: &str, cell: &dyn Fn(&Report) -> Option<String>| {
        let cells: Vec<_> = reports.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            rows.push([label.to_owned()].into_iter().chain(cells.into_iter().map(Option::unwrap_or_default)).collect());
        }
    };
    row("Device", &|report| {
        let layers = |device: &Device| {
            if report.devices.len() > 1 { format!(", {}", device.share) } else { String::new() }
        };
        joined(report, |device| Some(name(device) + &layers(device)))
    });
    row("Driver", &|report| joined(report, |device| device.driver.clone()));
    row("Kernels", &|report| {
        joined(report, |device| {
            let (matvec, matmul, attention) = (device.matvec?, device.matmul?, device.attention?);
            Some(format!("{matvec:?} mat-vec, {matmul:?} matmul, {attention:?} attention").to_lowercase())
        })
    });

    row("CPU kernels", &|report| report.cpu.map(|cpu| format!("{}, threads: {}", cpu.instructions, cpu.threads)));

    let phases: [(&str, RateOf); 2] = [
        ("Prefill", |report| Some(&report.prefill.as_ref()?.rate)),
        ("Decode", |report| Some(&report.decode.as_ref()?.rate)),
    ];
    for (phase, rate_of) in phases {
        let rates = || reports.iter().filter_map(rate_of);
        let best = rates().map(|rate| rate.tokens_per_second).fold(0.0, f64::max);
        row(&format!("{phase} {} tokens", rates().next().map_or(0, |rate| rate.tokens)), &|report| {
            let rate = rate_of(report)?;
            let spread = if rate.runs.len() > 1 { format!(" ± {:.1}%", rate.spread * 100.0) } else { String::new() };
            let compared = if reports.len() > 1 { bar(rate.tokens_per_second / best) + " " } else { String::new() };
            Some(format!("{compared}{:.1} tokens/s{spread}", rate.tokens_per_second))
        });
    }
    for (index, first) in reports[0].speculation.iter().flatten().enumerate() {
        row(&format!("Drafts for {}", first.task), &|report| {
            let Speculation { without, with, gain, drafted_tokens, accepted_tokens, .. } =
                &report.speculation.as_ref()?[index];
            let (without, with) = (without.tokens_per_second, with.tokens_per_second);
            Some(format!(
                "{without:.1} to {with:.1} tokens/s, {gain:.2}×; {accepted_tokens} of {drafted_tokens} accepted"
            ))
        });
    }
    row("Weights read in decode", &|report| {
        let decode = report.decode.as_ref()?;
        let share =
            decode.share_of_ceiling.map(|share| format!("  {} {:.0}% of the ceiling", bar(share), share * 100.0));
        Some(format!("{:.1} GB/s{}", decode.weight_bytes_per_second / 1e9, share.unwrap_or_default()))
    });
    row("Read ceiling", &|report| Some(format!("{:.1} GB/s", report.ceilings?.read_bytes_per_second / 1e9)));
    row("Arithmetic ceiling", &|report| Some(format!("{:.0} GFLOP/s in f32", report.ceilings?.flops / 1e9)));
    row("Load", &|report| Some(format!("{:.2} s", report.load_seconds)));
    row("Time to first token", &|report| Some(format!("{:.3} s", report.prefill.as_ref()?.seconds_to_first_token)));
    row("Peak host memory", &|report| report.peak_host_bytes.map(mib));
    row("Peak device memory", &|report| Some(report.peak_device_bytes).filter(|&bytes| bytes > 0).map(mib));
    rows
}

fn profile(kernels: &[KernelTime]) -> Vec<Row> {
    let total: f64 = kernels.iter().map(|kernel| kernel.seconds).sum();
    let row = |kernel: &KernelTime| {
        let read = (kernel.bytes > 0 && kernel.seconds > 0.0)
            .then(|| format!("{:.1}", kernel.bytes as f64 / kernel.seconds / 1e9));
        let share = if total > 0.0 { kernel.seconds / total } else { 0.0 };
        vec![
            kernel.kernel.clone(),
            kernel.dispatches.to_string(),
            format!("{:.1}", kernel.seconds * 1e6 / kernel.dispatches as f64),
            read.unwrap_or_default(),
            format!("{} {:.1}%", bar(share), share * 100.0),
        ]
    };
    let heading = ["Kernel", "Dispatches", "µs each", "GB/s", "Share of the time"].map(String::from).to_vec();
    [heading].into_iter().chain(kernels.iter().map(row)).collect()
}

fn name(device: &Device) -> String {
    let label = if device.kind == Some(DeviceKind::Software) { " [software, not a GPU]" } else { "" };
    format!("{}{label}", device.name)
}

fn joined(report: &Report, cell: impl Fn(&Device) -> Option<String>) -> Option<String> {
    report.devices.iter().filter_map(cell).reduce(|all, next| format!("{all} + {next}"))
}

fn bar(share: f64) -> String {
    let full = (share.clamp(0.0, 1.0) * BAR_CELLS).round() as usize;
    "█".repeat(full) + &"·".repeat(BAR_CELLS as usize - full)
}

/// The first row is the heading.
fn layout(rows: &[Row], markdown: bool) -> String {
    let mut lines = Vec::new();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in rows {
        lines.push(if markdown {
            format!("| {} |", row.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
        } else {
            let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column)));
            cells.collect::<Vec<_>>().join("   ").trim_end().to_owned()
        });
    }
    if markdown {
        lines.insert(1, "|---".repeat(rows[0].len()) + "|");
    }
    lines.join("\n") + "\n"
}

/// Names come from files and drivers, and must stay text.
fn escape(text: &str) -> String {
    let escaped = |character| match character {
        '\\' | '|' | '<' | '[' | '`' | '*' | '&' => format!("\\{character}"),
        '\n' => " ".into(),
        _ => character.to_string(),
    };
    text.chars().map(escaped).collect()
}
