//! The flags that say how answers are sampled, for `run` and as the defaults of `serve`.

use clap::builder::NonEmptyStringValueParser;
use onecopy::Sampling;
use onecopy_loader::overrides::{MAX_PENALTY_WINDOW, Overrides};

use crate::arguments::OrDefault;

/// The help shows the engine's defaults, which clap must not fill in: a model's own settings come before them.
macro_rules! help {
    ($text:literal, $field:ident) => {
        format!("{} [default: {}]", $text, Sampling::default().$field)
    };
}

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(next_help_heading = "Sampling (a model's file or Ollama's store may have other defaults)")]
pub struct SamplingArgs {
    /// The most tokens to generate, reasoning included [default: until the model ends]
    #[arg(short = 'n', long = "n-predict", visible_alias = "max-tokens", value_name = "N", value_parser = parse_limit)]
    limit: Option<OrDefault<usize>>,
    /// End before this text; may be given several times
    #[arg(long = "stop", value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    stops: Option<Vec<String>>,
    #[arg(long = "temp", visible_alias = "temperature", value_name = "T")]
    #[arg(help = help!("0 always takes the most likely token", temperature))]
    temperature: Option<f32>,
    #[arg(long, value_name = "K", help = help!("Keep the K most likely tokens; 0 keeps all", top_k))]
    top_k: Option<OrDefault<usize>>,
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
    #[arg(long, value_name = "N", help = help!("How many tokens count as recent; -1 is all of them", repeat_last_n))]
    repeat_last_n: Option<OrDefault<usize>>,
    /// The same seed gives the same answer [default: random]
    #[arg(short, long, value_name = "S")]
    seed: Option<OrDefault<u64>>,
}

/// llama.cpp's -2 goes on until the context is full, as an answer with no limit does here.
fn parse_limit(text: &str) -> Result<OrDefault<usize>, std::num::ParseIntError> {
    if text == "-2" { Ok(OrDefault(None)) } else { text.parse() }
}

impl SamplingArgs {
    pub fn overrides(&self) -> Overrides {
        Overrides {
            limit: self.limit.map(|limit| limit.0),
            stops: self.stops.clone(),
            temperature: self.temperature,
            top_k: self.top_k.map(|count| count.0.unwrap_or(0)),
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repeat_last_n: self.repeat_last_n.map(|count| count.0.unwrap_or(MAX_PENALTY_WINDOW)),
            seed: self.seed.map(|seed| seed.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use onecopy::frontend;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        sampling: SamplingArgs,
    }

    #[test]
    fn flags_override_a_preset_one_by_one() {
        let of = |flags: &str| Flags::parse_from(flags.split(' ')).sampling.overrides();
        let mut of_file = Sampling::default();
        (of_file.temperature, of_file.top_p) = (2.0, 0.5);
        let resolve = |flags: &str| {
            let overrides = of(flags).over(&of("run --temp 0.3 --top-k 7 --seed 5 -n 9 --stop END"));
            let Sampling { temperature, top_k, top_p, seed, .. } = frontend::sampling(of_file, &overrides).unwrap();
            (temperature, top_k, top_p, seed, overrides.limit.flatten(), overrides.stops().concat())
        };
        assert_eq!(resolve("run"), (0.3, 7, 0.5, 5, Some(9), "END".into()));
        // Even a flag that gives the default's value.
        assert_eq!(resolve("run --temp 0.8 -n -1 --stop x --seed 1"), (0.8, 7, 0.5, 1, None, "x".into()));
        assert_eq!(of("run --repeat-last-n -1").repeat_last_n, Some(MAX_PENALTY_WINDOW));
    }
}
