//! `onecopy doctor`: why a GPU cannot be used, and the fix.

use std::io::{self, Write};

use onecopy::device::{self, DeviceInfo, Diagnosis, Gpu, Severity};
use onecopy::diagnostics::{Coverage, KernelCheck};
use serde::Serialize;

use crate::choice;
use crate::text::{note, print_json};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Check every variant of every kernel, and not only those that a Q4_K_M model uses
    #[arg(long)]
    thorough: bool,
    /// Do not run the kernels
    #[arg(long, conflicts_with = "thorough")]
    no_kernels: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    devices: Vec<DeviceReport<'a>>,
    #[serde(flatten)]
    diagnosis: Diagnosis,
    /// Among the findings, and devices whose kernels fail.
    faults: usize,
}

/// What was learnt of one device.
#[derive(Serialize)]
struct DeviceReport<'a> {
    #[serde(flatten)]
    info: &'a DeviceInfo,
    hidden_by: Option<&'static str>,
    /// None if they were not run.
    kernels: Option<Kernels>,
}

#[derive(Serialize)]
struct Kernels {
    checks: Vec<KernelCheck>,
    /// Why they could not be run.
    failure: Option<String>,
}

impl Kernels {
    fn check(gpu: &Gpu, coverage: Coverage) -> Self {
        note(format_args!("checking kernels on {}", gpu.info().name));
        match onecopy::diagnostics::check_kernels(gpu, coverage) {
            Ok(checks) => Self { checks, failure: None },
            Err(error) => Self { checks: Vec::new(), failure: Some(error.to_string()) },
        }
    }

    fn wrong(&self) -> impl Iterator<Item = &KernelCheck> {
        self.checks.iter().filter(|check| !check.passed())
    }

    fn has_fault(&self) -> bool {
        self.failure.is_some() || self.wrong().next().is_some()
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        match &self.failure {
            Some(failure) => writeln!(out, "    the kernels cannot run: {failure}")?,
            None => writeln!(
                out,
                "    {} of {} kernels agree with the CPU",
                self.checks.len() - self.wrong().count(),
                self.checks.len()
            )?,
        }
        for check in self.wrong() {
            writeln!(out, "    wrong: {} (error {:.1e}, allowed {:.1e})", check.kernel, check.error, check.tolerance)?;
        }
        if self.has_fault() {
            writeln!(out, "    Fix: update the driver; if that does not help, report this output")?;
        }
        Ok(())
    }
}

impl<'a> Report<'a> {
    fn new(devices: Vec<DeviceReport<'a>>, diagnosis: Diagnosis) -> Self {
        let wrong = devices.iter().filter_map(|device| device.kernels.as_ref()).filter(|kernels| kernels.has_fault());
        let faults =
            diagnosis.findings.iter().filter(|finding| finding.severity == Severity::Fault).count() + wrong.count();
        Self { devices, diagnosis, faults }
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let gpus = device::gpus();
    let infos: Vec<DeviceInfo> = gpus.iter().map(|gpu| gpu.info().clone()).collect();
    let visibility = choice::visibility();
    let coverage = if args.thorough { Coverage::Everything } else { Coverage::Usual };
    let devices = gpus
        .iter()
        .map(|gpu| {
            let hidden_by = visibility.hidden_by(&infos, gpu.info().index);
            let kernels = (hidden_by.is_none() && !args.no_kernels).then(|| Kernels::check(gpu, coverage));
            DeviceReport { info: gpu.info(), hidden_by, kernels }
        })
        .collect();
    let report = Report::new(devices, device::diagnose(&infos, &visibility));

    if args.json {
        print_json(&report)?;
    } else {
        print(&mut io::stdout().lock(), &report)?;
    }
    match report.faults {
        0 => Ok(()),
        1 => anyhow::bail!("found 1 fault"),
        count => anyhow::bail!("found {count} faults"),
    }
}

fn print(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "PCI bus")?;
    match report.diagnosis.cards.as_deref() {
        None => writeln!(out, "  cannot be seen from here")?,
        Some([]) => writeln!(out, "  no graphics card")?,
        Some(cards) => {
            for card in cards {
                let driver = card.kernel_driver.as_deref().unwrap_or("no driver");
                let seen = card.device.map_or("not offered by Vulkan".into(), |index| format!("device {index}"));
                writeln!(out, "  {} ({}): {seen}", card.label(), driver.escape_debug())?;
            }
        }
    }

    writeln!(out, "\nDevices")?;
    if report.devices.is_empty() {
        writeln!(out, "  no device")?;
    }
    for DeviceReport { info, hidden_by, kernels } in &report.devices {
        let hidden = hidden_by.map(|variable| format!(", hidden by {variable}")).unwrap_or_default();
        let driver = &info.driver;
        writeln!(out, "  {} {}: {}, {}, {}{hidden}", info.index, info.name, info.kind, driver.name, driver.version)?;
        kernels.iter().try_for_each(|kernels| kernels.print(out))?;
    }

    for finding in &report.diagnosis.findings {
        let label = match finding.severity {
            Severity::Fault => "Fault:",
            _ => "Warning:",
        };
        writeln!(out, "\n{label:<8} {}\n{:<8} {}", finding.cause, "Fix:", finding.fix)?;
    }
    if report.faults == 0 {
        writeln!(out, "\nNo fault found.")?;
    }
    Ok(())
}
