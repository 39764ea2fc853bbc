//! How an answer is sampled and where it ends, as far as flags, a request or a model's store say.

use serde_json::Value;

/// The most recent tokens that penalties can look at, which is the longest context.
pub const MAX_PENALTY_WINDOW: usize = 1 << 22;

/// Settings that take the place of a model's own. A field that is `None` leaves the setting to a lower layer.
#[derive(Debug, Clone, Default, PartialEq)]
#[allow(missing_docs, reason = "the engine's `Sampling` documents the fields of the same names")]
pub struct Overrides {
    /// The most tokens to generate. `Some(None)` lifts the limit of a lower layer.
    pub limit: Option<Option<usize>>,
    /// The answer ends before any of these.
    pub stops: Option<Vec<String>>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repeat_last_n: Option<usize>,
    /// `Some(None)` asks for a random seed in place of a lower layer's.
    pub seed: Option<Option<u64>>,
}

/// Why a parameter was not taken.
#[derive(Debug, PartialEq)]
pub enum Unusable {
    /// It is not about sampling or endings.
    Unknown,
    /// Its value is of another type than the one named here.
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

    /// Fails with a sentence that names the first setting that is out of range.
    pub fn check(&self) -> Result<(), String> {
        let window = self.repeat_last_n.map(|tokens| tokens as f32);
        let ranges = [
            ("the temperature", self.temperature, 0.0, 100.0),
            ("top-p", self.top_p, 0.0, 1.0),
            ("min-p", self.min_p, 0.0, 1.0),
            ("the repeat penalty", self.repeat_penalty, 0.01, 100.0),
            ("the presence penalty", self.presence_penalty, -100.0, 100.0),
            ("the frequency penalty", self.frequency_penalty, -100.0, 100.0),
            ("the number of recent tokens", window, 0.0, MAX_PENALTY_WINDOW as f32),
        ];
        ranges.into_iter().try_for_each(|(name, value, least, most)| match value {
            Some(value) if !(least..=most).contains(&value) => {
                Err(format!("{name} is {value}; it must be from {least} to {most}"))
            }
            _ => Ok(()),
        })
    }

    /// The stop strings, none of which is empty.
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
            "repeat_last_n" => self.repeat_last_n = Some(count(value)?.unwrap_or(MAX_PENALTY_WINDOW)),
            "num_predict" => self.limit = Some(count(value)?.filter(|&limit| limit > 0)),
            "seed" => {
                let other = value.as_i64().filter(|&seed| seed != -1).map(i64::cast_unsigned);
                self.seed = Some(value.as_u64().or(other).or(count(value)?.map(|seed| seed as u64)));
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
