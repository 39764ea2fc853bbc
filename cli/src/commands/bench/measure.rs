//! Loads a model, and has the library time it.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use onecopy::diagnostics::{Ceilings, ceilings};
use onecopy::frontend::{self, PeakWatch, Rate, Test, Timer};
use onecopy::{Draft, Model, Options};

use super::provenance::Provenance;
use super::report::{Decode, Loaded, Prefill, Profile, Report, Setup, Timing};
use super::workload::Pair;
use super::{Args, Load, Subject, speculation};
use crate::loading;
use crate::table::one_line;

pub struct Bench<'a> {
    args: &'a Args,
    is_single: bool,
    provenance: Provenance,
    /// Each GPU is measured once, by its index.
    ceilings: HashMap<usize, Ceilings>,
}

/// What a [`Pair`] gave.
struct Timed {
    pair: Pair,
    rates: [Option<Rate>; 2],
    profile: Option<Profile>,
}

impl<'a> Bench<'a> {
    pub fn new(args: &'a Args, is_single: bool) -> Self {
        Self { args, is_single, provenance: Provenance::of_this_run(), ceilings: HashMap::new() }
    }

    /// A report for each pair of tests.
    pub fn run(&mut self, load: &Load<'_>) -> Result<Vec<Report>> {
        let (watch, file) = (PeakWatch::start(), load.subject.open()?);
        // This refuses a model that pools before it is loaded. Any other is timed even if it has no tokenizer.
        if frontend::pooling(file.header()).is_some() {
            frontend::writer(file.header())?;
        }
        let (mut options, started) = (load.placement.options(load.choice, Draft::Off), Instant::now());
        options.context.get_or_insert(self.args.workload.context());
        let model = loading::load(file, &options, &load.choice.reason, 0)?;
        let load_seconds = started.elapsed().as_secs_f64();
        let timed = self.time(&model, load.device())?;
        let setup = Setup::new(load.subject.name(), load.device(), model.plan(), &options);
        let (mut loaded, token_bytes) =
            (Loaded::new(&model, &options, load_seconds, watch.bytes()), model.bytes_per_token());
        let working = Vec::from_iter(model.plan().devices.iter().filter(|each| each.computes()).map(|each| each.index));
        // The probe's memory must neither count as the model's nor compete with it.
        drop(model);
        if let ([Some(index)], false) = (&working[..], self.args.workload.bare) {
            loaded.ceilings = Some(self.ceilings_of(*index, &options)?);
        }
        let mut speculation = match &load.subject {
            Subject::Named(model) if !self.args.draft.is_off() => Some(speculation::run(model, self.args, load)?),
            _ => None,
        };
        let report = |Timed { pair, rates: [prefill, decode], profile }| Report {
            provenance: self.provenance.clone(),
            setup: setup.clone(),
            depth: pair.depth,
            prefill: pair.prefill.zip(prefill).map(|(test, rate)| Prefill::new(Timing::new(test, rate))),
            decode: pair
                .decode
                .zip(decode)
                .map(|(test, rate)| Decode::new(Timing::new(test, rate), token_bytes, loaded.ceilings)),
            speculation: speculation.take(),
            loaded: loaded.clone(),
            profile,
        };
        Ok(timed.into_iter().map(report).collect())
    }

    fn ceilings_of(&mut self, index: usize, options: &Options) -> Result<Ceilings> {
        if let Some(gpu) =
            options.gpus.iter().find(|gpu| gpu.info().index == index && !self.ceilings.contains_key(&index))
        {
            self.ceilings.insert(index, ceilings(gpu)?);
        }
        Ok(self.ceilings[&index])
    }

    fn time(&self, model: &Model, device: &str) -> Result<Vec<Timed>> {
        let (workload, mut timer, has_gpu) =
            (&self.args.workload, Timer::new(model), !model.kernel_choices().is_empty());
        if workload.profile && !has_gpu && self.is_single {
            bail!("--profile times GPU kernels, and this model is on the CPU");
        }
        ensure!(
            workload.bare || timer.is_sane()?,
            "prefill and decode give different logits, so timing them would mean nothing; run `onecopy doctor`"
        );

        let (pairs, repetitions) = (workload.pairs(), workload.repetitions as usize);
        let runs = pairs.iter().flat_map(|pair| [pair.prefill, pair.decode]).flatten().count() * repetitions;
        let bar = ProgressBar::new(runs as u64)
            .with_style(ProgressStyle::with_template("{prefix}: {msg} {wide_bar} {pos}/{len}")?);
        let bar = bar.with_prefix(one_line(device)).with_finish(ProgressFinish::AndClear);
        let mut timed = Vec::new();
        for pair in pairs {
            let mut rate = |test: Test| {
                bar.set_message(test.to_string());
                timer.warm_up(test)?;
                let runs = (0..repetitions).map(|_| timer.run(test).inspect(|_| bar.inc(1)));
                runs.collect::<onecopy::Result<_>>().map(|runs| Rate::new(test.phase.tokens(), runs))
            };
            let rates = [pair.prefill.map(&mut rate).transpose()?, pair.decode.map(&mut rate).transpose()?];
            let mut kernels = |test: Option<Test>| {
                let Some(test) = test else { return Ok(Vec::new()) };
                timer.prepare(test).and_then(|()| model.profile(|| timer.run(test).map(drop)))
            };
            let is_plotted = self.args.plot.is_some() && pair.depth == workload.deepest();
            let profile = match has_gpu && (workload.profile || is_plotted) {
                true => Some(Profile { prefill: kernels(pair.prefill)?, decode: kernels(pair.decode)? }),
                false => None,
            };
            timed.push(Timed { pair, rates, profile });
        }
        Ok(timed)
    }
}
