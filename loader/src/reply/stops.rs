//! Ends a stream of text before a stop string, which may arrive in pieces.
//!
//! This is an Aho-Corasick automaton. The crate of that name cannot say how much of a string is matched so far, which
//! is the text that has to wait.

use std::mem::take;

use hashbrown::HashMap;

/// The beginning of one or more stop strings.
#[derive(Debug, Clone, Copy, Default)]
struct Prefix {
    bytes: usize,
    /// Its longest ending that is also a prefix.
    fallback: usize,
    /// The length of the longest stop string that it ends with, or 0.
    stop_bytes: usize,
}

#[derive(Debug, Clone)]
pub struct StopFilter {
    /// Every prefix of a stop string. The first is the empty one.
    prefixes: Vec<Prefix>,
    longer: HashMap<(usize, u8), usize>,
    /// The prefix that `held` spells.
    at: usize,
    held: String,
    /// The stop string that has ended the stream.
    stop: Option<String>,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        let (prefixes, longer) = (vec![Prefix::default()], HashMap::new());
        let mut filter = Self { prefixes, longer, at: 0, held: String::new(), stop: None };
        // All the prefixes grow by a byte at a time, since a fallback is found among the shorter prefixes.
        let mut growing = Vec::from_iter(stops.iter().map(|stop| (0, stop.as_bytes())));
        while !growing.is_empty() {
            growing.retain_mut(|(prefix, rest)| {
                let Some(&byte) = rest.split_off_first() else { return false };
                *prefix = filter.grow(*prefix, byte, rest.is_empty());
                true
            });
        }
        filter
    }

    fn grow(&mut self, from: usize, byte: u8, is_stop: bool) -> usize {
        let bytes = self.prefixes[from].bytes + 1;
        let grown = self.longer.get(&(from, byte)).copied().unwrap_or_else(|| {
            let fallback = if from == 0 { 0 } else { self.follow(self.prefixes[from].fallback, byte) };
            self.prefixes.push(Prefix { bytes, fallback, ..self.prefixes[fallback] });
            self.longer.insert((from, byte), self.prefixes.len() - 1);
            self.prefixes.len() - 1
        });
        if is_stop {
            self.prefixes[grown].stop_bytes = bytes;
        }
        grown
    }

    fn follow(&self, mut prefix: usize, byte: u8) -> usize {
        loop {
            match self.longer.get(&(prefix, byte)) {
                Some(&longer) => return longer,
                None if prefix == 0 => return 0,
                None => prefix = self.prefixes[prefix].fallback,
            }
        }
    }

    /// Returns the text that is now certain to come before any stop. The stop that is complete first counts.
    pub fn push(&mut self, text: &str) -> String {
        if self.has_stopped() {
            return String::new();
        }
        let before = self.held.len();
        self.held.push_str(text);
        for (end, byte) in (before + 1..).zip(text.bytes()) {
            self.at = self.follow(self.at, byte);
            if let bytes @ 1.. = self.prefixes[self.at].stop_bytes {
                self.stop = Some(self.held[end - bytes..end].to_owned());
                self.held.truncate(end - bytes);
                return self.finish();
            }
        }
        let certain = self.held.len() - self.prefixes[self.at].bytes;
        self.held.drain(..certain).collect()
    }

    pub fn has_stopped(&self) -> bool {
        self.stop.is_some()
    }

    pub fn stop(&self) -> Option<&str> {
        self.stop.as_deref()
    }

    /// The stream has ended: returns what was held back.
    pub fn finish(&mut self) -> String {
        self.at = 0;
        take(&mut self.held)
    }
}
