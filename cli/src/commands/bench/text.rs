//! The results as tables, for a terminal or in Markdown.

use onecopy::diagnostics::KernelTime;
use onecopy::frontend::Test;
use onecopy_store::model::rounded;

use super::report::{Report, Setup, Speculation, Timing};
use crate::table::{self, Row, row};
use crate::text::mib;

const BAR_CELLS: usize = 20;
/// More loads than this get a row each, and not a column.
const SIDE_BY_SIDE: usize = 3;

/// A label, and its value if there is one.
type Cell = (String, Option<String>);

/// `results` has the reports of each load.
pub fn render(results: &[Vec<Report>], markdown: bool, with_profiles: bool) -> String {
    let (reports, loads) =
        (Vec::from_iter(results.iter().flatten()), Vec::from_iter(results.iter().map(|each| &each[0])));
    let varying = Setup::varying(loads.iter().map(|load| &load.setup));
    let layout = |rows: &[Row]| if markdown { table::markdown(rows) } else { table::aligned(rows) };
    let line = |text: &str| if markdown { table::escaped(text) } else { table::one_line(text) } + "\n";

    // A table that is posted may be quoted alone, so it always names the model and the device.
    let columns = (0..Setup::LABELS.len()).filter(|place| varying.contains(place) || markdown && *place < 2);
    let columns = Vec::from_iter(columns);
    let tests =
        reports.iter().flat_map(|report| report.timings().map(|timing| test_cells(report, timing, &columns, markdown)));
    let mut speeds = tabulate(tests.collect());
    table::align_right(&mut speeds, columns.len() + 1);
    let mut parts = vec![layout(&speeds)];
    if !markdown {
        parts.extend(depth_chart(results, &varying));
    }

    let facts = tabulate(results.iter().map(|reports| load_cells(reports)).collect());
    let (same, different): (Vec<_>, Vec<_>) =
        transposed(&facts).into_iter().partition(|fact| fact[1..].iter().all(|value| *value == fact[1]));
    let shared = same.into_iter().map(|fact| fact[..2].to_vec());
    parts.push(layout(&Vec::from_iter([row(["onecopy", loads[0].provenance.version])].into_iter().chain(shared))));
    if !different.is_empty() {
        parts.push(layout(&if loads.len() > SIDE_BY_SIDE { transposed(&different) } else { different }));
    }

    for report in reports.iter().filter(|_| with_profiles) {
        for (timing, kernels) in report.profiles() {
            parts.extend([line(&title(timing.test, &report.setup, &varying)), layout(&profile(kernels))]);
        }
    }
    let command = table::one_line(&loads[0].provenance.command);
    parts.insert(0, if markdown { format!("    {command}\n") } else { String::new() });
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

/// A test's name, and what sets its load apart.
pub fn title(test: Test, setup: &Setup, varying: &[usize]) -> String {
    if varying.is_empty() { test.to_string() } else { format!("{test}: {}", setup.describe(varying)) }
}

/// Each test of a load, as it is at depth 0, with its depths and their speeds in order.
pub fn curves(reports: &[Report]) -> Vec<(Test, Vec<(usize, f64)>)> {
    let mut curves: Vec<(Test, Vec<_>)> = Vec::new();
    for Timing { test, rate, .. } in reports.iter().flat_map(Report::timings) {
        let point = (test.depth, rate.tokens_per_second);
        match curves.iter_mut().find(|(known, _)| known.phase == test.phase) {
            Some((_, points)) => points.insert(points.partition_point(|(depth, _)| *depth < test.depth), point),
            None => curves.push((Test { depth: 0, ..*test }, vec![point])),
        }
    }
    curves
}

/// A bar for each depth. A test has one scale for all loads.
fn depth_chart(results: &[Vec<Report>], varying: &[usize]) -> Vec<String> {
    let timings = || results.iter().flatten().flat_map(Report::timings);
    let chart = |setup: &Setup, (test, points): (Test, Vec<(usize, f64)>)| {
        let alike = timings().filter(|timing| timing.test.phase == test.phase);
        let best = alike.map(|timing| timing.rate.tokens_per_second).fold(0.0, f64::max);
        let point = |&(depth, rate): &(usize, f64)| {
            let share = format!("{:.0}%", 100.0 * rate / points[0].1);
            row([format!("  d{depth}"), bar(rate / best, 2 * BAR_CELLS), format!("{rate:.1}"), share])
        };
        let mut rows = Vec::from_iter(points.iter().map(point));
        [2, 3].into_iter().for_each(|column| table::align_right(&mut rows, column));
        (points.len() > 1)
            .then(|| format!("{}\n{}", table::one_line(&title(test, setup, varying)), table::aligned(&rows)))
    };
    results
        .iter()
        .flat_map(|reports| curves(reports).into_iter().filter_map(|curve| chart(&reports[0].setup, curve)))
        .collect()
}

fn test_cells(report: &Report, timing: &Timing, columns: &[usize], markdown: bool) -> Vec<Cell> {
    let (rate, saved, decode) = (&timing.rate, timing.saved_tokens_per_second, report.decode_of(timing));
    let share = |share: f64| {
        format!("{}{:.0}%", if markdown { String::new() } else { bar(share, BAR_CELLS) + " " }, share * 100.0)
    };
    let first_token =
        report.prefill.as_ref().filter(|_| decode.is_none()).map(|prefill| prefill.seconds_to_first_token);
    let measured = [
        ("Test", Some(timing.test.to_string())),
        ("Tokens/s", Some(format!("{:.1}", rate.tokens_per_second))),
        ("Spread", (rate.runs.len() > 1).then(|| format!("± {:.1}%", rate.spread * 100.0))),
        ("Saved", saved.map(|saved| format!("{saved:.1}"))),
        ("Change", saved.map(|saved| format!("{:+.1}%", (rate.tokens_per_second / saved - 1.0) * 100.0))),
        ("First token", first_token.map(|seconds| format!("{seconds:.3} s"))),
        ("Weights read", decode.and_then(|decode| decode.weight_bytes_per_second).map(gigabytes)),
        ("Of the ceiling", decode.and_then(|decode| decode.share_of_ceiling).map(share)),
    ];
    let values = report.setup.values();
    let setup = columns.iter().map(|&place| (Setup::LABELS[place], Some(values[place].clone())));
    setup.chain(measured).map(|(label, value)| (label.to_owned(), value)).collect()
}

fn load_cells(reports: &[Report]) -> Vec<Cell> {
    let Report { provenance, setup, loaded, speculation, .. } = &reports[0];
    let kernels = loaded.of_devices(|device| {
        let (matvec, matmul, attention) = (device.matvec?, device.matmul?, device.attention?);
        Some(format!("{matvec:?} mat-vec, {matmul:?} matmul, {attention:?} attention").to_lowercase())
    });
    let timings = || reports.iter().flat_map(Report::timings);
    let mut settings = setup.values();
    settings[1] = loaded.placement();
    let facts = [
        ("Context", Some(loaded.context.to_string())),
        ("Tuning", Some(if loaded.tune { "on" } else { "off" }.into())),
        ("Repetitions", timings().next().map(|timing| timing.rate.runs.len().to_string())),
        ("Model size", Some(format!("{}, {} parameters", mib(loaded.model_bytes), rounded(loaded.parameters)))),
        ("Driver", loaded.of_devices(|device| device.driver.clone())),
        ("Kernels", kernels),
        ("CPU kernels", loaded.cpu.map(|cpu| format!("{}, threads: {}", cpu.instructions, cpu.threads))),
        ("Processor", provenance.processor.clone()),
        ("RAM", provenance.host_bytes.map(mib)),
        ("System", Some(provenance.system.clone())),
        ("Read ceiling", loaded.ceilings.map(|ceilings| gigabytes(ceilings.read_bytes_per_second))),
        ("Arithmetic ceiling", loaded.ceilings.map(|ceilings| format!("{:.0} GFLOP/s in f32", ceilings.flops / 1e9))),
        ("Load", Some(format!("{:.2} s", loaded.load_seconds))),
        ("Peak host memory", loaded.peak_host_bytes.map(mib)),
        ("Peak device memory", Some(loaded.peak_device_bytes).filter(|&bytes| bytes > 0).map(mib)),
        ("Saved results of", timings().find_map(|timing| timing.saved_from.clone())),
    ];
    let drafts = speculation.iter().flatten().map(|each| {
        let Speculation { task, without, with, gain, drafted_tokens, accepted_tokens } = each;
        let speeds = format!("{:.1} to {:.1} tokens/s, {gain:.2}×", without.tokens_per_second, with.tokens_per_second);
        (format!("Drafts for {task}"), Some(format!("{speeds}; {accepted_tokens} of {drafted_tokens} accepted")))
    });
    let cells = Setup::LABELS.into_iter().zip(settings.map(Some)).chain(facts);
    cells.map(|(label, value)| (label.to_owned(), value)).chain(drafts).collect()
}

/// A heading and a row for each list of cells, which have the same labels. A column with no value is left out.
fn tabulate(lists: Vec<Vec<Cell>>) -> Vec<Row> {
    let used =
        Vec::from_iter((0..lists[0].len()).filter(|&column| lists.iter().any(|cells| cells[column].1.is_some())));
    let values =
        lists.iter().map(|cells| used.iter().map(|&column| cells[column].1.clone().unwrap_or_default()).collect());
    [row(used.iter().map(|&column| &lists[0][column].0))].into_iter().chain(values).collect()
}

fn transposed(rows: &[Row]) -> Vec<Row> {
    (0..rows[0].len()).map(|column| row(rows.iter().map(|row| &row[column]))).collect()
}

fn profile(kernels: &[KernelTime]) -> Vec<Row> {
    let total: f64 = kernels.iter().map(|kernel| kernel.seconds).sum();
    let line = |kernel: &KernelTime| {
        let rate = |count: u64| {
            (count > 0 && kernel.seconds > 0.0).then(|| format!("{:.1}", count as f64 / kernel.seconds / 1e9))
        };
        let share = if total > 0.0 { kernel.seconds / total } else { 0.0 };
        vec![
            kernel.kernel.clone(),
            kernel.dispatches.to_string(),
            format!("{:.1}", kernel.seconds * 1e6 / kernel.dispatches as f64),
            rate(kernel.bytes).unwrap_or_default(),
            rate(kernel.flops).unwrap_or_default(),
            format!("{} {:.1}%", bar(share, BAR_CELLS), share * 100.0),
        ]
    };
    let heading = row(["Kernel", "Dispatches", "µs each", "GB/s", "GFLOP/s", "Share of the time"]);
    [heading].into_iter().chain(kernels.iter().map(line)).collect()
}

fn gigabytes(bytes_per_second: f64) -> String {
    format!("{:.1} GB/s", bytes_per_second / 1e9)
}

fn bar(share: f64, cells: usize) -> String {
    let full = (share.clamp(0.0, 1.0) * cells as f64).round() as usize;
    "█".repeat(full) + &"·".repeat(cells - full)
}
