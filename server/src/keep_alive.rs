//! How long a model stays loaded after its last request.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

/// A century, which `ollama ps` shows as "Forever" and no clock overflows with.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// The units of Go's durations, in seconds.
const UNITS: [(&str, f64); 7] =
    [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
const FORMS: &str = "it should be seconds, or a duration such as 30s, 5m or 1h30m; a negative one means for ever";

/// How long an idle model stays loaded. It parses from seconds, or from a duration such as `1h30m`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct KeepAlive(pub Duration);

impl KeepAlive {
    pub(crate) const NOT_AT_ALL: Self = Self(Duration::ZERO);

    fn of_seconds(seconds: f64) -> Self {
        Self(Duration::try_from_secs_f64(seconds).map_or(FOREVER, |time| time.min(FOREVER)))
    }
}

impl FromStr for KeepAlive {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_digit = |letter: char| letter.is_ascii_digit() || letter == '.';
        let (sign, mut rest) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
        if rest.chars().all(is_digit) {
            return text.parse().map(Self::of_seconds).map_err(|_| FORMS);
        }
        let mut seconds = 0.0;
        while !rest.is_empty() {
            let (number, after) = rest.split_at(rest.find(|letter| !is_digit(letter)).unwrap_or(rest.len()));
            let unit;
            (unit, rest) = after.split_at(after.find(is_digit).unwrap_or(after.len()));
            let (_, length) = UNITS.iter().find(|(name, _)| *name == unit).ok_or(FORMS)?;
            seconds += number.parse::<f64>().map_err(|_| FORMS)? * length;
        }
        Ok(Self::of_seconds(sign * seconds))
    }
}

impl<'de> Deserialize<'de> for KeepAlive {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse(),
            other => other.as_f64().map(Self::of_seconds).ok_or(FORMS),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_writes_them() {
        for (text, seconds) in
            [("0", 0.0), ("0s", 0.0), ("90", 90.0), ("5m0s", 300.0), ("1.5h", 5400.0), ("250ms", 0.25)]
        {
            assert_eq!(text.parse(), Ok(KeepAlive(Duration::from_secs_f64(seconds))), "{text}");
        }
        for text in ["-1", "-1m", "2562047h47m16.854775807s"] {
            assert_eq!(text.parse(), Ok(KeepAlive(FOREVER)), "{text}");
        }
        for text in ["", "-", "m", "1d", "1m5", "inf", "1..s"] {
            assert_eq!(text.parse::<KeepAlive>(), Err(FORMS), "{text}");
        }
    }
}
