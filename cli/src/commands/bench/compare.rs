//! `--compare`: finds each test's speed in saved results.

use std::path::Path;

use anyhow::{Context, Result};
use onecopy::frontend::{Phase, Test};
use serde::Deserialize;
use serde_json::Value;

use super::report::{Report, Setup};
use crate::input;
use crate::text::note;

pub struct Saved(Vec<(Setup, Test, f64)>);

/// One of the rows that `llama-bench -o json` prints.
#[derive(Deserialize)]
struct LlamaRow {
    model_filename: String,
    gpu_info: String,
    type_k: String,
    n_ubatch: usize,
    n_gpu_layers: i64,
    #[serde(default)]
    n_cpu_moe: usize,
    n_threads: usize,
    n_prompt: usize,
    n_gen: usize,
    #[serde(default)]
    n_depth: usize,
    avg_ts: f64,
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        let rows =
            match serde_json::from_str(&input::read_file(path)?).with_context(|| format!("{path:?} is not JSON"))? {
                Value::Array(rows) => rows.iter().filter_map(from_llama_bench).collect(),
                Value::Object(ref all) if let Some(Value::Array(reports)) = all.get("reports") => {
                    reports.iter().flat_map(from_report).collect()
                }
                report => from_report(&report),
            };
        anyhow::ensure!(
            !rows.is_empty(),
            "{path:?} has no results of `onecopy bench -o json` or `llama-bench -o json`"
        );
        Ok(Self(rows))
    }

    /// A saved test is one of ours if it agrees in whatever varies among the saved ones, or among ours. Of several, as with
    /// llama-bench's `-fa 0,1`, the fastest counts.
    pub fn annotate(&self, results: &mut [Vec<Report>]) {
        let ours = results.iter().flatten().map(|report| &report.setup);
        let varying = [Setup::varying(ours), Setup::varying(self.0.iter().map(|(setup, ..)| setup))].concat();
        let mut unmatched = 0;
        for Report { setup, prefill, decode, loaded, .. } in results.iter_mut().flatten() {
            let layers = loaded.devices.iter().map(|device| device.layers).sum::<usize>();
            let on_gpus =
                loaded.devices.iter().filter(|device| device.kind.is_some()).map(|device| device.layers).sum();
            // llama-bench names a number of layers and of threads even where it was given none.
            let as_run = |setup: &Setup| {
                let gpu_layers = Some(setup.gpu_layers.map_or(on_gpus, |asked| asked.min(layers)));
                let threads = setup.threads.or(loaded.cpu.map(|cpu| cpu.threads));
                Setup { gpu_layers, threads, batch: setup.batch.min(loaded.context), ..setup.clone() }.values()
            };
            let own = as_run(setup);
            let agrees = |saved: &Setup| {
                let saved = as_run(saved);
                varying.iter().all(|&place| saved[place] == own[place])
            };
            for timing in
                prefill.iter_mut().map(|each| &mut each.timing).chain(decode.iter_mut().map(|each| &mut each.timing))
            {
                let same = self.0.iter().filter(|(saved, test, _)| *test == timing.test && agrees(saved));
                let best = same.max_by(|a, b| a.2.total_cmp(&b.2));
                timing.saved_tokens_per_second = best.map(|&(.., rate)| rate);
                timing.saved_from = best.map(|(saved, ..)| saved.describe(&[0, 1, 2]));
                unmatched += usize::from(best.is_none());
            }
        }
        if unmatched > 0 {
            note(format_args!("warning: {unmatched} of these tests have none like them in the saved results"));
        }
    }
}

fn from_report(report: &Value) -> Vec<(Setup, Test, f64)> {
    let count = |value: &Value| value.as_u64().map(|count| count as usize);
    let row = |name: &str| {
        let mut setup = Setup::deserialize(report).ok()?;
        if setup.device.is_empty() {
            setup.device = report["devices"][0]["name"].as_str()?.to_owned();
        }
        let (tokens, sequences) = (count(&report[name]["tokens"])?, count(&report[name]["sequences"]).unwrap_or(1));
        let phase = match name {
            "prefill" => Phase::Prefill { tokens },
            _ => Phase::Decode { tokens: tokens.checked_div(sequences)?, sequences },
        };
        let rate = report[name]["tokens_per_second"].as_f64().filter(|&rate| rate > 0.0)?;
        Some((setup, Test { phase, depth: count(&report["depth"])? }, rate))
    };
    ["prefill", "decode"].into_iter().filter_map(row).collect()
}

fn from_llama_bench(row: &Value) -> Option<(Setup, Test, f64)> {
    let row = LlamaRow::deserialize(row).ok().filter(|row| row.avg_ts > 0.0)?;
    let phase = match (row.n_prompt, row.n_gen) {
        (tokens, 0) => Phase::Prefill { tokens },
        (0, tokens) => Phase::Decode { tokens, sequences: 1 },
        _ => return None,
    };
    let setup = Setup {
        model: row.model_filename.rsplit(['/', '\\']).next()?.to_owned(),
        device: if row.gpu_info.is_empty() { "CPU".into() } else { row.gpu_info },
        cache_type: row.type_k,
        batch: row.n_ubatch,
        gpu_layers: row.n_gpu_layers.try_into().ok(),
        cpu_expert_layers: row.n_cpu_moe,
        threads: Some(row.n_threads),
    };
    Some((setup, Test { phase, depth: row.n_depth }, row.avg_ts))
}
