//! `plan` with no model: what this machine can run, shown by the shapes of published models.

use std::io::{self, Write};

use anyhow::Result;
use onecopy::Error;
use onecopy::device::Choice;
use onecopy::frontend::{self, Estimate, RandomModel, SHAPES};
use onecopy_store::model::Preset;
use serde::Serialize;

use super::{Args, estimate, first_choice};
use crate::commands::list::{Fit, placed};
use crate::table::{self, row};
use crate::text::{mib, print_json};

#[derive(Serialize)]
struct Verdict {
    shape: &'static str,
    quant: &'static str,
    bytes: u64,
    #[serde(flatten)]
    fit: Fit,
    estimate: Option<Estimate>,
}

pub fn run(Args { placement, draft, quant, json, .. }: &Args, choice: &Choice) -> Result<()> {
    let mut verdicts = Vec::new();
    for model in SHAPES.iter().filter_map(|(name, _)| RandomModel::new(name, *quant)) {
        let (header, preset) = (model.published_header()?, Preset::default());
        let mut options = placement.options(choice, draft.for_model(&header, &preset)?);
        options.context = options.context.or(placement.stored_context(&header, &preset));
        let (fit, estimate) = match frontend::measured_plan(&header, &options) {
            Ok(plan) => (placed(&plan), estimate(&plan, &options)),
            Err(error @ Error::DoesNotFit(_)) => (Fit::No { reason: error.to_string() }, None),
            Err(error) => return Err(frontend::explain(error, &options, &choice.reason).into()),
        };
        verdicts.push(Verdict {
            shape: model.shape_name,
            quant: model.quant_name,
            bytes: header.data_end(),
            fit,
            estimate,
        });
    }
    if *json {
        return print_json(&serde_json::json!({ "reason": choice.reason, "shapes": verdicts }));
    }
    let line = |Verdict { shape, quant, bytes, fit, estimate }: &Verdict| {
        let context = match fit {
            Fit::Gpu { context } | Fit::Split { context, .. } | Fit::Cpu { context } => context.to_string(),
            _ => String::new(),
        };
        let speed = estimate.as_ref().map(super::speed).unwrap_or_default();
        row([*shape, quant, &mib(*bytes), &fit.word(), &context, &speed])
    };
    let heading = row(["SHAPE", "QUANT", "SIZE", "FITS", "CONTEXT", "DECODE (AN ESTIMATE)"]);
    let mut rows = Vec::from_iter([heading].into_iter().chain(verdicts.iter().map(line)));
    [2, 4].into_iter().for_each(|column| table::align_right(&mut rows, column));
    let advice = "`onecopy plan --shape NAME` has the details of each, and `onecopy list` your own models.";
    Ok(writeln!(io::stdout(), "{}\n\n{}\n{advice}", first_choice(choice), table::aligned(&rows))?)
}
