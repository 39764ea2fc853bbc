//! Calls that a model makes without ending its reasoning first.
//!
//! Models also draft calls there, and go on to answer. Only the end of the reply tells the two apart, so the reasoning
//! waits from the start of a call until an answer comes, or more reasoning than a remark on the call would be.

use std::mem::take;

use super::{CallReader, Part};

/// The most text after a call that leaves it waiting.
const MAX_REMARK: usize = 1024;

#[derive(Debug, Clone)]
pub struct CallsInReasoning {
    fresh: CallReader,
    reader: CallReader,
    /// The reasoning that waits, as it was written.
    held: String,
    /// The bytes of text since the first call in `held`, if it has a call.
    remark: Option<usize>,
}

impl CallsInReasoning {
    pub fn new(reader: &CallReader) -> Self {
        Self { fresh: reader.clone(), reader: reader.clone(), held: String::new(), remark: None }
    }

    /// Takes more reasoning, and returns what is now certain to be no more than that.
    pub fn push(&mut self, text: &str) -> String {
        let mut certain = String::new();
        for character in text.chars() {
            self.held.push(character);
            let parts = self.reader.push(character.encode_utf8(&mut [0; 4]));
            certain += &self.follow(parts);
            if self.remark > Some(MAX_REMARK) {
                certain += &self.release();
            }
        }
        certain
    }

    /// Returns all that waits, which has turned out to be reasoning.
    pub fn release(&mut self) -> String {
        if !self.held.is_empty() {
            (self.reader, self.remark) = (self.fresh.clone(), None);
        }
        take(&mut self.held)
    }

    /// The model has ended its reply with no answer. Returns the rest of the reasoning, and the text that is its answer
    /// after all. If the reasoning was closed, that can only be calls.
    pub fn finish(mut self, is_open: bool) -> (String, String) {
        let parts = self.reader.finish(true);
        let certain = self.follow(parts);
        match self.remark {
            Some(remark) if is_open || remark == 0 => (certain, self.held),
            _ => (certain + &self.held, String::new()),
        }
    }

    /// Returns the text among `parts` that comes before any call.
    fn follow(&mut self, parts: Vec<Part>) -> String {
        let mut certain = String::new();
        for part in parts {
            match (part, &mut self.remark) {
                (Part::Text(text), None) => certain.extend(self.held.drain(..text.len())),
                (Part::Text(text), Some(remark)) => *remark += text.len(),
                (Part::Call(_), remark) => _ = remark.get_or_insert(0),
                (Part::Start(_) | Part::Arguments(_), _) => {}
            }
        }
        certain
    }
}
