//! How answers are made and shown: the flags, over what is stored with the model, over the defaults.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use onecopy::Sampling;

use crate::arguments::OrDefault;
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
    /// The most tokens to generate, reasoning included [default: until the model ends]
    #[arg(short = 'n', long = "n-predict", visible_alias = "max-tokens", value_name = "N")]
    limit: Option<OrDefault<usize>>,
    /// End before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Print timings
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// The help shows the engine's defaults, which clap must not fill in: a model's own settings come before them.
macro_rules! help {
    ($text:literal, $field:ident) => {
        format!("{} [default: {}]", $text, Sampling::default().$field)
    };
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Sampling (an Ollama model brings its own defaults)")]
struct SamplingArgs {
    #[arg(long, visible_alias = "temperature", value_name = "T")]
    #[arg(help = help!("0 always takes the most likely token", temperature))]
    temp: Option<f32>,
    #[arg(long, value_name = "K", help = help!("Keep the K most likely tokens; 0 keeps all", top_k))]
    top_k: Option<usize>,
    #[arg(long, value_name = "P", help = help!("Keep the most likely tokens that together have probability P", top_p))]
    top_p: Option<f32>,
    #[arg(long, value_name = "P", help = help!("Keep the tokens at least P times as likely as the best", min_p))]
    min_p: Option<f32>,
    #[arg(long, value_name = "X", help = help!("Divide the logits of recent tokens by X", repeat_penalty))]
    repeat_penalty: Option<f32>,
    #[arg(long, value_name = "X", help = help!("Subtract X from the logits of recent tokens", presence_penalty))]
    presence_penalty: Option<f32>,
    #[arg(long, value_name = "X")]
    #[arg(help = help!("Subtract X from a recent token's logit for each time that it occurs", frequency_penalty))]
    frequency_penalty: Option<f32>,
    #[arg(long, value_name = "N", help = help!("How many tokens count as recent", repeat_last_n))]
    repeat_last_n: Option<usize>,
    /// The same seed gives the same answer [default: random]
    #[arg(short, long, value_name = "S")]
    seed: Option<OrDefault<u64>>,
}

impl SettingsArgs {
    pub fn resolve(&self, preset: &Preset) -> Result<Settings> {
        Ok(Settings {
            sampling: self.sampling.resolve(preset)?,
            limit: self.limit.map_or(preset.limit, |limit| limit.0),
            stops: if self.stop.is_empty() { &preset.stops } else { &self.stop }.clone(),
            shows_reasoning: !self.hide_thinking,
            verbose: self.verbose,
        })
    }
}

impl SamplingArgs {
    fn resolve(&self, preset: &Preset) -> Result<Sampling> {
        let mut rules = preset.sampling();
        rules.temperature = self.temp.unwrap_or(rules.temperature);
        rules.top_k = self.top_k.unwrap_or(rules.top_k);
        rules.top_p = self.top_p.unwrap_or(rules.top_p);
        rules.min_p = self.min_p.unwrap_or(rules.min_p);
        rules.repeat_penalty = self.repeat_penalty.unwrap_or(rules.repeat_penalty);
        rules.presence_penalty = self.presence_penalty.unwrap_or(rules.presence_penalty);
        rules.frequency_penalty = self.frequency_penalty.unwrap_or(rules.frequency_penalty);
        rules.repeat_last_n = self.repeat_last_n.unwrap_or(rules.repeat_last_n);
        rules.seed = self.seed.map_or(preset.seed, |seed| seed.0).unwrap_or_else(|| RandomState::new().hash_one(()));
        rules.validate()?;
        Ok(rules)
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
        let stops = vec!["END".to_owned()];
        let preset = Preset {
            temperature: Some(0.3),
            top_k: Some(7),
            seed: Some(5),
            limit: Some(9),
            stops,
            ..Preset::default()
        };
        let resolve = |flags: &str| {
            let settings = Flags::parse_from(flags.split(' ')).settings.resolve(&preset).unwrap();
            let Sampling { temperature, top_k, top_p, seed, .. } = settings.sampling;
            (temperature, top_k, top_p, seed, settings.limit, settings.stops.concat())
        };
        assert_eq!(resolve("run"), (0.3, 7, 0.95, 5, Some(9), "END".into()));
        // Even a flag that gives the default's value.
        assert_eq!(resolve("run --temp 0.8 -n -1 --stop x --seed 1"), (0.8, 7, 0.95, 1, None, "x".into()));
    }
}
