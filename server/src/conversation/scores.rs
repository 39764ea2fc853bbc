//! Tokens with their log-probabilities, and where each stands in its answer.

use onecopy::{Logprobs, Tokenizer};

/// What OpenAI reports for a token that is all but impossible. JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

#[derive(Clone)]
pub struct Candidate {
    pub id: u32,
    /// A control token is spelled out.
    pub bytes: Vec<u8>,
    /// A prompt's first token has none.
    pub logprob: Option<f32>,
}

#[derive(Clone)]
pub struct Scored {
    pub token: Candidate,
    /// The likeliest tokens in its place, from the likeliest down.
    pub top: Vec<Candidate>,
    /// How many characters of the answer come before it, an echoed prompt's included.
    pub offset: usize,
    pub is_prompt: bool,
    /// Whether it is the end token that ended the answer.
    pub is_end: bool,
}

/// Gathers one answer's tokens until an event takes them.
pub struct Scores {
    tokenizer: Tokenizer,
    pub waiting: Vec<Scored>,
    /// The characters so far, and the bytes of an echoed prompt that they cover.
    offset: usize,
    echoed: usize,
}

impl Scores {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: tokenizer.clone(), waiting: Vec::new(), offset: 0, echoed: 0 }
    }

    /// Takes the first token of the prompt `echo`, which nothing predicts.
    pub fn begin(&mut self, token: u32, echo: &str) {
        self.add(self.candidate(token, None), Vec::new(), Some(echo));
    }

    pub fn push(&mut self, scored: &Logprobs, echo: &str) {
        let top = scored.top.iter().map(|&(token, logprob)| self.candidate(token, Some(logprob))).collect();
        self.add(self.candidate(scored.token, Some(scored.logprob)), top, scored.is_prompt.then_some(echo));
    }

    /// The generated tokens come after all of `echo`.
    pub fn end_echo(&mut self, echo: &str) {
        self.offset = echo.chars().count();
    }

    fn candidate(&self, id: u32, logprob: Option<f32>) -> Candidate {
        let (bytes, logprob) = (self.tokenizer.spelled_piece(id).to_vec(), logprob.map(|own| own.max(LEAST_LOGPROB)));
        Candidate { id, bytes, logprob }
    }

    fn add(&mut self, token: Candidate, top: Vec<Candidate>, echo: Option<&str>) {
        let text = match echo.map(|echo| &echo.as_bytes()[self.echoed..]) {
            // The tokenizer may have added the token, or a space before it.
            Some(rest) => {
                let forms = [&token.bytes[..], token.bytes.strip_prefix(b" ").unwrap_or_default()];
                let found = forms.into_iter().find(|form| rest.starts_with(form)).unwrap_or_default();
                self.echoed += found.len();
                found
            }
            None => self.tokenizer.piece(token.id),
        };
        let characters = text.iter().filter(|byte| !matches!(byte, 0x80..0xc0)).count();
        let is_end = echo.is_none() && self.tokenizer.is_end(token.id);
        self.waiting.push(Scored { token, top, offset: self.offset, is_prompt: echo.is_some(), is_end });
        self.offset += characters;
    }
}
