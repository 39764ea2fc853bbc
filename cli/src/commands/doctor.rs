//! `onecopy doctor`: why a GPU cannot be used, and the fix.

use std::io::{self, Write};

use onecopy::device::{self, DeviceInfo, Diagnosis, Severity};
use serde::Serialize;

use crate::choice;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    devices: Vec<DeviceReport<'a>>,
    #[serde(flatten)]
    diagnosis: Diagnosis,
}

/// What was learnt of one Vulkan device.
#[derive(Serialize)]
struct DeviceReport<'a> {
    #[serde(flatten)]
    info: &'a DeviceInfo,
    hidden_by: Option<&'static str>,
}

impl Report<'_> {
    fn faults(&self) -> usize {
        self.diagnosis.findings.iter().filter(|finding| finding.severity == Severity::Fault).count()
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let gpus = device::gpus();
    let infos: Vec<DeviceInfo> = gpus.iter().map(|gpu| gpu.info().clone()).collect();
    let visibility = choice::visibility();
    let devices = gpus
        .iter()
        .map(|gpu| DeviceReport { info: gpu.info(), hidden_by: visibility.hidden_by(&infos, gpu.info().index) })
        .collect();
    let report = Report { devices, diagnosis: device::diagnose(&infos, &visibility) };

    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        print(&mut out, &report)?;
    }
    match report.faults() {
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

    writeln!(out, "\nVulkan")?;
    if report.devices.is_empty() {
        writeln!(out, "  no device")?;
    }
    for DeviceReport { info, hidden_by } in &report.devices {
        let hidden = hidden_by.map(|variable| format!(", hidden by {variable}")).unwrap_or_default();
        let driver = &info.driver;
        writeln!(out, "  {} {}: {}, {}, {}{hidden}", info.index, info.name, info.kind, driver.name, driver.version)?;
    }

    for finding in &report.diagnosis.findings {
        let label = match finding.severity {
            Severity::Fault => "Fault:",
            Severity::Warning => "Warning:",
        };
        writeln!(out, "\n{label:<8} {}\n{:<8} {}", finding.cause, "Fix:", finding.fix)?;
    }
    if report.faults() == 0 {
        writeln!(out, "\nNo fault found.")?;
    }
    Ok(())
}
