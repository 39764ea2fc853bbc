//! `-o csv`: a row for each test, with everything that is known of it.

use anyhow::Result;
use serde_json::{Value, json};

use super::report::{Report, Timing};
use crate::table::one_line;

pub fn render(reports: &[&Report]) -> Result<String> {
    let rows = Vec::from_iter(reports.iter().flat_map(|report| report.timings().map(|timing| row(report, timing))));
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(rows[0].iter().map(|(name, _)| name))?;
    rows.iter().try_for_each(|row| writer.write_record(row.iter().map(|(_, value)| cell(value))))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn row(report: &Report, timing: &Timing) -> Vec<(String, Value)> {
    let (Report { loaded, provenance, setup, .. }, decode) = (report, report.decode_of(timing));
    let measured = json!({
        "test": timing.test.to_string(),
        "tokens_per_second": timing.rate.tokens_per_second,
        "spread": timing.rate.spread,
        "saved_tokens_per_second": timing.saved_tokens_per_second,
        "tokens": timing.rate.tokens,
        "depth": report.depth,
        "sequences": decode.map_or(1, |decode| decode.sequences),
        "repetitions": timing.rate.runs.len(),
        "weight_bytes_per_second": decode.and_then(|decode| decode.weight_bytes_per_second),
        "share_of_ceiling": decode.and_then(|decode| decode.share_of_ceiling),
    });
    let of_load = json!({
        "model_bytes": loaded.model_bytes,
        "parameters": loaded.parameters,
        "placement": loaded.placement(),
        "driver": loaded.of_devices(|device| device.driver.clone()),
        "context": loaded.context,
        "tune": loaded.tune,
        "load_seconds": loaded.load_seconds,
        "peak_host_bytes": loaded.peak_host_bytes,
        "peak_device_bytes": loaded.peak_device_bytes,
    });
    let objects = [measured, json!(setup), of_load, json!(provenance)];
    objects.into_iter().flat_map(|object| object.as_object().cloned().unwrap_or_default()).collect()
}

/// A spreadsheet would take a name that starts with a sign for a formula.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if text.starts_with(['=', '+', '-', '@']) => format!("'{}", one_line(text)),
        Value::String(text) => one_line(text),
        number => number.to_string(),
    }
}
