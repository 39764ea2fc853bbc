//! How an answer is sampled and where it ends, as far as flags, a request or a model's store say.

use std::hash::{BuildHasher, RandomState};

use clap::builder::NonEmptyStringValueParser;
use onecopy::Sampling;
use serde_json::Value;

use crate::arguments::OrDefault;

/// The most recent tokens that penalties can look at.
pub const LONGEST_WINDOW: usize = 4096;

/// The help shows the engine's defaults, which clap must not fill in: a model's own settings come before them.
macro_rules! help {
    ($text:literal, $field:ident) => {
        format!("{} [default: {}]", $text, Sampling::default().$field)
    };
}

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Sampling (a model's file or Ollama's store may have other defaults)")]
pub struct Overrides {
    /// The most tokens to generate, reasoning included [default: until the model ends]
    #[arg(short = 'n', long = "n-predict", visible_alias = "max-tokens", value_name = "N")]
    pub limit: Option<OrDefault<usize>>,
    /// End before this text; may be given several times
    #[arg(long = "stop", value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub stops: Option<Vec<String>>,
    #[arg(long = "temp", visible_alias = "temperature", value_name = "T")]
    #[arg(help = help!("0 always takes the most likely token", temperature))]
    pub temperature: Option<f32>,
    #[arg(long, value_name = "K", help = help!("Keep the K most likely tokens; 0 keeps all", top_k))]
    pub top_k: Option<usize>,
    #[arg(long, value_name = "P", help = help!("Keep the most likely tokens that together have probability P", top_p))]
    pub top_p: Option<f32>,
    #[arg(long, value_name = "P", help = help!("Keep the tokens at least P times as likely as the best", min_p))]
    pub min_p: Option<f32>,
    #[arg(long, value_name = "X", help = help!("Divide the logits of recent tokens by X", repeat_penalty))]
    pub repeat_penalty: Option<f32>,
    #[arg(long, value_name = "X", help = help!("Subtract X from the logits of recent tokens", presence_penalty))]
    pub presence_penalty: Option<f32>,
    #[arg(long, value_name = "X")]
    #[arg(help = help!("Subtract X from a recent token's logit for each time that it occurs", frequency_penalty))]
    pub frequency_penalty: Option<f32>,
    #[arg(long, value_name = "N", help = help!("How many tokens count as recent", repeat_last_n))]
    pub repeat_last_n: Option<usize>,
    /// The same seed gives the same answer [default: random]
    #[arg(short, long, value_name = "S")]
    pub seed: Option<OrDefault<u64>>,
}

/// Why a parameter was not taken.
#[derive(Debug, PartialEq)]
pub enum Unusable {
    /// It is not about sampling or endings.
    Unknown,
    ShouldBe(&'static str),
}

impl Overrides {
    /// These, and those of `lower` where these say nothing.
    pub fn over(self, lower: &Self) -> Self {
        Self {
            limit: self.limit.or(lower.limit),
            stops: self.stops.or_else(|| lower.stops.clone()),
            temperature: self.temperature.or(lower.temperature),
            top_k: self.top_k.or(lower.top_k),
            top_p: self.top_p.or(lower.top_p),
            min_p: self.min_p.or(lower.min_p),
            repeat_penalty: self.repeat_penalty.or(lower.repeat_penalty),
            presence_penalty: self.presence_penalty.or(lower.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(lower.frequency_penalty),
            repeat_last_n: self.repeat_last_n.or(lower.repeat_last_n),
            seed: self.seed.or(lower.seed),
        }
    }

    /// Names the first that is out of range.
    pub fn check(&self) -> onecopy::Result<()> {
        self.sampling(Sampling::default()).map(drop)
    }

    /// A model's `rules` with these in their place, and a new seed unless these fix one.
    pub fn sampling(&self, mut rules: Sampling) -> onecopy::Result<Sampling> {
        rules.temperature = self.temperature.unwrap_or(rules.temperature);
        rules.top_k = self.top_k.unwrap_or(rules.top_k);
        rules.top_p = self.top_p.unwrap_or(rules.top_p);
        rules.min_p = self.min_p.unwrap_or(rules.min_p);
        rules.repeat_penalty = self.repeat_penalty.unwrap_or(rules.repeat_penalty);
        rules.presence_penalty = self.presence_penalty.unwrap_or(rules.presence_penalty);
        rules.frequency_penalty = self.frequency_penalty.unwrap_or(rules.frequency_penalty);
        rules.repeat_last_n = self.repeat_last_n.unwrap_or(rules.repeat_last_n);
        rules.seed = self.seed().unwrap_or_else(random);
        rules.validate().map(|()| rules)
    }

    pub fn limit(&self) -> Option<usize> {
        self.limit?.0
    }

    pub fn seed(&self) -> Option<u64> {
        self.seed?.0
    }

    /// None is empty.
    pub fn stops(&self) -> &[String] {
        self.stops.as_deref().unwrap_or_default()
    }

    /// Takes a parameter by Ollama's name for it. Its range is checked by [`Self::check`].
    pub fn set(&mut self, name: &str, value: &Value) -> Result<(), Unusable> {
        let number = || value.as_f64().map(|number| Some(number as f32)).ok_or(Unusable::ShouldBe("a number"));
        match name {
            "temperature" => self.temperature = number()?,
            "top_p" => self.top_p = number()?,
            "min_p" => self.min_p = number()?,
            "repeat_penalty" => self.repeat_penalty = number()?,
            "presence_penalty" => self.presence_penalty = number()?,
            "frequency_penalty" => self.frequency_penalty = number()?,
            "top_k" => self.top_k = Some(count(value)?.unwrap_or(0)),
            "repeat_last_n" => self.repeat_last_n = Some(count(value)?.unwrap_or(LONGEST_WINDOW)),
            "num_predict" => self.limit = Some(OrDefault(count(value)?.filter(|&limit| limit > 0))),
            "seed" => {
                let other = value.as_i64().filter(|&seed| seed != -1).map(i64::cast_unsigned);
                self.seed = Some(OrDefault(value.as_u64().or(other).or(count(value)?.map(|seed| seed as u64))));
            }
            "stop" => {
                let stops = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let stops = stops.iter().filter(|stop| *stop != "").map(|stop| stop.as_str().map(str::to_owned));
                self.stops = Some(stops.collect::<Option<_>>().ok_or(Unusable::ShouldBe("a list of strings"))?);
            }
            _ => return Err(Unusable::Unknown),
        }
        Ok(())
    }
}

/// `None` for a negative number, which is how Ollama writes "no limit" and "the default".
pub fn count(value: &Value) -> Result<Option<usize>, Unusable> {
    let number = value.as_f64().ok_or(Unusable::ShouldBe("a number"))?;
    Ok((number >= 0.0).then_some(number as usize))
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
