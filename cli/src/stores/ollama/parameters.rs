//! A Modelfile's `PARAMETER` lines, which the store keeps as one JSON object.

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::stores::Preset;

/// The most recent tokens that our penalties can look at.
const LONGEST_WINDOW: usize = 4096;

type Rule = fn(&mut Preset) -> &mut Option<f32>;

pub fn apply(parameters: Map<String, Value>, preset: &mut Preset) -> Result<()> {
    let mut ignored = Vec::new();
    for (name, value) in parameters.iter().filter(|(_, value)| !value.is_null()) {
        let wrong = |expected| format!("its parameter {name} should be {expected}; create it again with Ollama");
        let number = || value.as_f64().with_context(|| wrong("a number"));
        // Ollama writes -1 for "no limit" and "no seed".
        let count = || number().map(|number| (number >= 0.0).then_some(number as usize));
        let mut set = |rule: Rule| number().map(|number| set_if_valid(preset, rule, name, number as f32));
        match name.as_str() {
            "temperature" => set(|preset| &mut preset.temperature)?,
            "top_p" => set(|preset| &mut preset.top_p)?,
            "min_p" => set(|preset| &mut preset.min_p)?,
            "repeat_penalty" => set(|preset| &mut preset.repeat_penalty)?,
            "presence_penalty" => set(|preset| &mut preset.presence_penalty)?,
            "frequency_penalty" => set(|preset| &mut preset.frequency_penalty)?,
            "top_k" => preset.top_k = Some(count()?.unwrap_or(0)),
            "repeat_last_n" => preset.repeat_last_n = Some(window(count()?, &mut preset.unused)),
            "seed" => preset.seed = value.as_u64().or(count()?.map(|seed| seed as u64)),
            "num_ctx" => preset.context = count()?.filter(|&context| context > 0),
            "num_predict" => preset.limit = count()?.filter(|&limit| limit > 0),
            "stop" => {
                let stops = serde_json::from_value::<Vec<String>>(value.clone()).ok();
                preset.stops = stops.with_context(|| wrong("a list of strings"))?;
                preset.stops.retain(|stop| !stop.is_empty());
            }
            _ => ignored.push(name.escape_debug().to_string()),
        }
    }
    if !ignored.is_empty() {
        preset.unused.push(format!("these stored parameters mean nothing here: {}", ignored.join(", ")));
    }
    Ok(())
}

/// Ollama stores any number. One out of range is not an error, since no flag could then make the model run.
fn set_if_valid(preset: &mut Preset, rule: Rule, name: &str, number: f32) {
    *rule(preset) = Some(number);
    if let Err(error) = preset.sampling().validate() {
        *rule(preset) = None;
        preset.warnings.push(format!("the model's stored {name} is not used: {error}"));
    }
}

/// `None` asks for the whole context.
fn window(asked: Option<usize>, unused: &mut Vec<String>) -> usize {
    asked.filter(|&tokens| tokens <= LONGEST_WINDOW).unwrap_or_else(|| {
        unused.push(format!("the stored repeat_last_n is taken as {LONGEST_WINDOW}, the most that penalties look at"));
        LONGEST_WINDOW
    })
}
