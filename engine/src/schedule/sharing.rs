//! Shares time between requests that decode and requests that prefill.
//!
//! They take turns and never share a batch: the prefill kernels round differently, so a request's text would then depend
//! on who else was there.

use std::time::Duration;

/// A prompt is prefilled in chunks of about this many seconds while other requests are waiting.
const SHARED_SECONDS: f64 = 0.25;
/// The time of a chunk otherwise, which is the longest that a new request or a cancellation has to wait.
pub const USUAL_CHUNK: Duration = Duration::from_secs(2);
/// A chunk is a multiple of this many tokens. Fewer would waste a pass over the weights.
const CHUNK_MULTIPLE: usize = 32;

#[derive(Debug)]
pub struct Sharing {
    /// The speed of prefill in tokens a second, once that has been timed.
    rate: Option<f64>,
    /// The time that decoding is to get before the next chunk of prefill.
    owed: Duration,
    /// The time of a chunk that holds up no other request. With none, such a chunk is a whole batch.
    chunk_alone: Option<Duration>,
}

impl Sharing {
    pub fn new(chunk_alone: Option<Duration>) -> Self {
        Self { rate: None, owed: Duration::ZERO, chunk_alone }
    }

    /// Whether the next step decodes, given which kinds of request are running.
    pub fn decodes(&mut self, has_decodes: bool, has_prefills: bool) -> bool {
        if !has_decodes {
            self.owed = Duration::ZERO;
        }
        has_decodes && !(has_prefills && self.owed.is_zero())
    }

    /// The most tokens for a step of prefill.
    pub fn chunk_tokens(&self, is_shared: bool) -> usize {
        let seconds = if is_shared { Some(SHARED_SECONDS) } else { self.chunk_alone.map(|time| time.as_secs_f64()) };
        let Some(seconds) = seconds else { return usize::MAX };
        let affordable = |rate: f64| (rate * seconds) as usize;
        (self.rate.map_or(2 * CHUNK_MULTIPLE, affordable) / CHUNK_MULTIPLE).max(1) * CHUNK_MULTIPLE
    }

    pub fn decoded(&mut self, time: Duration) {
        self.owed = self.owed.saturating_sub(time);
    }

    /// Notes a chunk of prefill. If it `held_up` decoding, that is owed as much time. A time far longer than any chunk
    /// takes means that the caller paused, and is not owed.
    pub fn prefilled(&mut self, tokens: usize, time: Duration, held_up: bool) {
        self.owed = if held_up { time.min(2 * USUAL_CHUNK) } else { Duration::ZERO };
        if tokens >= CHUNK_MULTIPLE {
            self.rate = Some(tokens as f64 / time.as_secs_f64());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_not_owed() {
        let mut sharing = Sharing::new(Some(USUAL_CHUNK));
        sharing.prefilled(32, Duration::from_secs(600), true);
        sharing.decoded(Duration::from_secs(4));
        assert!(!sharing.decodes(true, true));
    }

    #[test]
    fn a_long_prompt_and_decoding_get_half_of_the_time_each() {
        for (rate, token_seconds) in [(20_000.0, 0.002), (300.0, 0.05)] {
            let (mut sharing, mut spent, mut longest) = (Sharing::new(Some(USUAL_CHUNK)), [0.0; 2], 0.0_f64);
            while spent[0] < 60.0 {
                if sharing.decodes(true, true) {
                    sharing.decoded(Duration::from_secs_f64(token_seconds));
                    spent[1] += token_seconds;
                } else {
                    let tokens = sharing.chunk_tokens(true);
                    let seconds = tokens as f64 / rate;
                    sharing.prefilled(tokens, Duration::from_secs_f64(seconds), true);
                    (spent[0], longest) = (spent[0] + seconds, longest.max(seconds));
                }
            }
            assert!((0.99..1.25).contains(&(spent[1] / spent[0])) && longest <= 0.25, "{spent:?}, {longest}");
        }
    }
}
