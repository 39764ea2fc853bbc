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
            Err(Refusal::Unknown) => ignored.push(name.escape_debug().to_string()),
            Err(Refusal::ShouldBe(kind)) => bail!("its parameter {name} should be {kind}; create it again"),
            // Ollama stores any number. One out of range is not an error, since no flag could then make the model run.
            Err(Refusal::OutOfRange(why)) => {
                preset.warnings.push(format!("the model's stored {name} is not used: {why}"))
            }
        }
    }
    if !ignored.is_empty() {
        preset.unused.push(format!("these stored parameters mean nothing here: {}", ignored.join(", ")));
    }
    Ok(())
}

/// Why a parameter was not set.
pub enum Refusal {
    Unknown,
    ShouldBe(&'static str),
    OutOfRange(String),
}

impl From<Unusable> for Refusal {
    fn from(cause: Unusable) -> Self {
        if let Unusable::ShouldBe(kind) = cause { Self::ShouldBe(kind) } else { Self::Unknown }
    }
}

pub fn set(name: &str, value: &Value, preset: &mut Preset) -> Result<(), Refusal> {
    match name {
        "num_ctx" => preset.context = overrides::count(value)?.filter(|&context| context > 0),
        _ => {
            let mut changed = preset.overrides.clone();
            changed.set(name, value)?;
            changed.check().map_err(Refusal::OutOfRange)?;
            preset.overrides = changed;
        }
    }
    Ok(())
}
