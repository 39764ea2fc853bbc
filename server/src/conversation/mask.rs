//! Holds an answer to a form, unless the model begins a tool call instead.
//!
//! The call is left in the syntax that the model was trained on, so its opener is allowed beside whatever the form allows.

use onecopy::{Constraint, LogitMask, Result, Tokenizer};

#[derive(Clone)]
pub struct FormMask {
    /// This is `None` once the answer cannot be of the form.
    form: Option<Constraint>,
    /// Whether line ends may come first, as they do before and after a call's opener. JSON is none the worse for them.
    may_lead: bool,
    /// The tokens of those line ends, of which the form is not told.
    lead: usize,
    /// The texts that begin a call, as long as the answer may begin with them.
    openers: Vec<String>,
    /// The tokens that were last allowed although the form forbids them.
    excepted: Vec<u32>,
    tokenizer: Tokenizer,
}

impl FormMask {
    pub fn new(form: Constraint, may_lead: bool, openers: Vec<String>, tokenizer: &Tokenizer) -> Self {
        Self { form: Some(form), may_lead, lead: 0, openers, excepted: Vec::new(), tokenizer: tokenizer.clone() }
    }

    fn is_lead(&self, token: u32) -> bool {
        self.may_lead && matches!(self.tokenizer.piece(token), b"\n" | b"\n\n")
    }
}

impl LogitMask for FormMask {
    fn apply(&mut self, written: &[u32], logits: &mut [f32]) -> Result<()> {
        match written {
            &[first] if self.is_lead(first) => self.lead = 1,
            [.., last] if self.excepted.contains(last) => self.form = None,
            _ => {}
        }
        let text = if self.openers.is_empty() { Vec::new() } else { self.tokenizer.decode(&written[self.lead..]) };
        if self.openers.iter().any(|opener| text.starts_with(opener.as_bytes())) {
            (self.form, self.openers) = (None, Vec::new());
        }
        self.openers.retain(|opener| opener.as_bytes().starts_with(&text));
        // A model writes an opener that is one token as that token, so a mere `<` does not begin one.
        let is_token =
            |opener: &String| (0..logits.len() as u32).any(|id| self.tokenizer.spelled_piece(id) == opener.as_bytes());
        let are_tokens = Vec::from_iter(self.openers.iter().map(is_token));
        let goes_on = |piece: &[u8]| {
            let mut rests = self.openers.iter().map(|opener| &opener.as_bytes()[text.len()..]).zip(&are_tokens);
            !piece.is_empty()
                && rests.any(|(rest, is_token)| !is_token && rest.starts_with(piece) || piece.starts_with(rest))
        };
        let may_except = !self.openers.is_empty() || self.may_lead && written.is_empty();
        let candidates = 0..if may_except { logits.len() as u32 } else { 0 };
        let opening = candidates
            .filter(|&token| goes_on(self.tokenizer.spelled_piece(token)) || written.is_empty() && self.is_lead(token));
        let kept = Vec::from_iter(opening.map(|token| (token, logits[token as usize])));
        match &mut self.form {
            Some(form) => form.apply(&written[self.lead..], logits)?,
            None if self.openers.is_empty() => {}
            None => logits.fill(f32::NEG_INFINITY),
        }
        self.excepted.clear();
        for (token, logit) in kept {
            self.excepted.extend((logits[token as usize] == f32::NEG_INFINITY).then_some(token));
            logits[token as usize] = logit;
        }
        Ok(())
    }
}
