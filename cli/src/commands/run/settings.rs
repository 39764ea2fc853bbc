//! How answers are made and shown: the flags, over what is stored with the model, over its file's defaults.

use anyhow::Result;
use onecopy::Sampling;

use crate::overrides::Overrides;
use crate::stores::Preset;

#[derive(Debug, Clone)]
pub struct Settings {
    pub sampling: Sampling,
    pub limit: Option<usize>,
    pub stops: Vec<String>,
    pub shows_reasoning: bool,
    pub verbose: bool,
}

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct SettingsArgs {
    /// Do not show the model's reasoning
    #[arg(long, alias = "hidethinking")]
    hide_thinking: bool,
    /// Print timings
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    overrides: Overrides,
}

impl SettingsArgs {
    pub fn resolve(&self, preset: &Preset, defaults: Sampling) -> Result<Settings> {
        let overrides = self.overrides.clone().over(&preset.overrides);
        Ok(Settings {
            sampling: overrides.sampling(defaults)?,
            limit: overrides.limit(),
            stops: overrides.stops().to_vec(),
            shows_reasoning: !self.hide_thinking,
            verbose: self.verbose,
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        settings: SettingsArgs,
    }

    #[test]
    fn flags_override_a_preset_one_by_one() {
        let stored = Flags::parse_from("run --temp 0.3 --top-k 7 --seed 5 -n 9 --stop END".split(' '));
        let preset = Preset { overrides: stored.settings.overrides, ..Preset::default() };
        let mut of_file = Sampling::default();
        (of_file.temperature, of_file.top_p) = (2.0, 0.5);
        let resolve = |flags: &str| {
            let settings = Flags::parse_from(flags.split(' ')).settings.resolve(&preset, of_file).unwrap();
            let Sampling { temperature, top_k, top_p, seed, .. } = settings.sampling;
            (temperature, top_k, top_p, seed, settings.limit, settings.stops.concat())
        };
        assert_eq!(resolve("run"), (0.3, 7, 0.5, 5, Some(9), "END".into()));
        // Even a flag that gives the default's value.
        assert_eq!(resolve("run --temp 0.8 -n -1 --stop x --seed 1"), (0.8, 7, 0.5, 1, None, "x".into()));
    }
}
