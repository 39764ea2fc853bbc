//! A Modelfile's `PARAMETER` lines, which the store keeps as one JSON object.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use crate::model::{Preset, Refusal};

pub fn apply(parameters: Map<String, Value>, preset: &mut Preset) -> Result<()> {
    for (name, value) in parameters.into_iter().filter(|(_, value)| !value.is_null()) {
        match preset.try_set(&name, &value) {
            Ok(()) => {}
            Err(Refusal::Unknown) => drop(preset.other_parameters.insert(name, value)),
            Err(Refusal::ShouldBe(kind)) => bail!("its parameter {name} should be {kind}; create it again"),
            // Ollama stores any number. One out of range is not an error, since no flag could then make the model run.
            Err(Refusal::OutOfRange(why)) => {
                preset.warnings.push(format!("the model's stored {name} is not used: {why}"))
            }
        }
    }
    if !preset.other_parameters.is_empty() {
        let names = Vec::from_iter(preset.other_parameters.keys().map(|name| name.escape_debug().to_string()));
        preset.unused.push(format!("these stored parameters mean nothing here: {}", names.join(", ")));
    }
    Ok(())
}
