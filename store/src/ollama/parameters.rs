//! A Modelfile's `PARAMETER` lines, which the store keeps as one JSON object.

use anyhow::{Result, bail};
use onecopy_loader::overrides::{self, Unusable};
use serde_json::{Map, Value};

use crate::model::Preset;

pub fn apply(parameters: Map<String, Value>, preset: &mut Preset) -> Result<()> {
    let mut ignored = Vec::new();
    for (name, value) in parameters.iter().filter(|(_, value)| !value.is_null()) {
        match set(name, value, preset) {
            Ok(()) => {}
            Err(Unusable::Unknown) => ignored.push(name.escape_debug().to_string()),
            Err(Unusable::ShouldBe(kind)) => {
                bail!("its parameter {name} should be {kind}; create it again with Ollama")
            }
        }
    }
    if !ignored.is_empty() {
        preset.unused.push(format!("these stored parameters mean nothing here: {}", ignored.join(", ")));
    }
    Ok(())
}

fn set(name: &str, value: &Value, preset: &mut Preset) -> Result<(), Unusable> {
    match name {
        "num_ctx" => preset.context = overrides::count(value)?.filter(|&context| context > 0),
        _ => {
            let mut changed = preset.overrides.clone();
            changed.set(name, value)?;
            // Ollama stores any number. One out of range is not an error, since no flag could then make the model run.
            match changed.check() {
                Ok(()) => preset.overrides = changed,
                Err(error) => preset.warnings.push(format!("the model's stored {name} is not used: {error}")),
            }
        }
    }
    Ok(())
}
