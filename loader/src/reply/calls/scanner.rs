//! Finds where a call ends, with a bounded amount of work for each character.

use super::glm;
use super::marks::{FENCE_OPENERS, Marks, unfenced};
use super::tools::Tools;
use super::values::GEMMA_QUOTE;
use super::xml::{self, CALL_END, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};

/// The most that comes between an opener and the arguments: white space, a name and an id.
const MAX_HEAD: usize = 512;

/// Where the held text stops being a call, or what might have been one.
#[derive(Debug, Clone, Copy)]
pub enum Ending {
    /// It may be a call, but for its last `unread` bytes. If it `is_finished`, the model has said that it is complete.
    Whole { unread: usize, is_finished: bool },
    /// It is no call. Its last `unread` bytes may begin one.
    Broken { unread: usize },
}

#[derive(Debug, Clone, Copy)]
enum Within {
    Head,
    /// A quote opens a string only where a key or a value `may_begin`. Elsewhere it is an apostrophe, or a slip.
    Brackets {
        depth: usize,
        may_begin: bool,
    },
    String {
        depth: usize,
        quote: &'static str,
        is_escaped: bool,
    },
    /// The parameters begin at `body`. A value is not quoted and may hold any tag, so `</function>` is only a likely
    /// `end`, and no more than text once a value `quotes_a_call`.
    Xml {
        body: usize,
        end: Option<usize>,
        quotes_a_call: bool,
    },
    /// GLM's keys and values. A value may hold any tag, so the closer counts only after the end of one.
    Pairs,
}

/// Follows one call's brackets, strings or tags from its opener on.
#[derive(Debug, Clone)]
pub struct CallScanner {
    marks: Marks,
    /// The length of the opener, which is 0 if it was left out.
    pub start: usize,
    within: Within,
}

impl CallScanner {
    pub fn new(marks: Marks, start: usize) -> Self {
        Self { marks, start, within: Within::Head }
    }

    /// Takes one more character. `held` is the opener and all after it, of which `last` is new.
    pub fn advance(&mut self, held: &str, last: char, tools: &Tools) -> Option<Ending> {
        let text = &held[self.start..];
        if matches!(self.within, Within::Head | Within::Brackets { .. }) {
            if let Some(opener) = self.marks.openers.iter().find(|&opener| text.ends_with(opener)) {
                if !held.starts_with(opener) || !text.strip_suffix(opener)?.trim().is_empty() {
                    return Some(Ending::Broken { unread: opener.len() });
                }
                // The opener is doubled.
                (self.start, self.within) = (held.len(), Within::Head);
                return None;
            }
            if let Some(closer) = self.marks.closer.filter(|closer| text.ends_with(closer)) {
                return Some(Ending::Whole { unread: closer.len(), is_finished: true });
            }
        }
        match self.next(text, last, tools) {
            Ok(within) => self.within = within,
            Err(ending) => return Some(ending),
        }
        None
    }

    /// What `held` is, now that nothing follows. If the reply `has_ended`, the model ended it, and no limit did.
    pub fn finish(&self, held: &str, has_ended: bool) -> Ending {
        let text = &held[self.start..];
        let up_to = |end: usize, is_finished| Ending::Whole { unread: text.len() - end, is_finished };
        let ends_with = |marks: &[&str]| has_ended && marks.iter().any(|mark| text.trim_end().ends_with(mark));
        let closed = self.marks.closer.and_then(|closer| text.trim_end().strip_suffix(closer)).filter(|_| has_ended);
        match (self.within, closed) {
            (Within::Xml { end: Some(end), .. }, _) => up_to(end, true),
            (Within::Xml { .. } | Within::String { .. }, Some(call)) => up_to(call.len(), true),
            (Within::Pairs, _) => up_to(text.len(), ends_with(&[glm::VALUE_END])),
            (Within::Xml { .. }, None) => up_to(text.len(), ends_with(&[FUNCTION_END, PARAMETER_END])),
            (Within::Brackets { .. }, _) => up_to(text.len(), ends_with(&["}", "]"])),
            _ => Ending::Broken { unread: 0 },
        }
    }

    fn next(&self, text: &str, last: char, tools: &Tools) -> Result<Within, Ending> {
        Ok(match self.within {
            Within::Head => self.head(text, last, tools)?,
            Within::Brackets { depth, may_begin } => {
                let string = |quote| Within::String { depth, quote, is_escaped: false };
                match last {
                    _ if self.marks.inner.contains(&GEMMA_QUOTE) && text.ends_with(GEMMA_QUOTE) => string(GEMMA_QUOTE),
                    '"' if may_begin => string("\""),
                    '\'' if may_begin => string("'"),
                    '{' | '[' => Within::Brackets { depth: depth + 1, may_begin: true },
                    '}' | ']' if depth > 1 => Within::Brackets { depth: depth - 1, may_begin: false },
                    '}' | ']' => return Err(Ending::Whole { unread: 0, is_finished: true }),
                    _ if last.is_whitespace() => self.within,
                    _ => Within::Brackets { depth, may_begin: matches!(last, ',' | ':') },
                }
            }
            Within::String { depth, quote, is_escaped: false } if text.ends_with(quote) => {
                Within::Brackets { depth, may_begin: false }
            }
            Within::String { depth, quote, is_escaped } => {
                Within::String { depth, quote, is_escaped: last == '\\' && !is_escaped && quote != GEMMA_QUOTE }
            }
            Within::Pairs => match text.strip_suffix(CALL_END) {
                Some(call) if call.trim_end().ends_with(glm::VALUE_END) => {
                    return Err(Ending::Whole { unread: CALL_END.len(), is_finished: true });
                }
                _ => Within::Pairs,
            },
            Within::Xml { body, end, quotes_a_call } => {
                // A sentence that only names the tag must not swallow a call that comes later.
                let first = if text.len() - body <= MAX_HEAD { text[body..].trim_start() } else { "" };
                let may_be = |tag: &&str| tag.starts_with(first) || first.starts_with(tag);
                if ![PARAMETER, FUNCTION_END, CALL_END].iter().any(may_be) {
                    return Err(Ending::Broken { unread: first.len() });
                }
                let after_values = |tag| {
                    let before = text[body..].strip_suffix(tag)?.trim_end();
                    Some(before).filter(|before| before.is_empty() || before.ends_with(PARAMETER_END))
                };
                let is_closed = text.strip_suffix(CALL_END).is_some_and(|call| call.trim_end().ends_with(FUNCTION_END));
                let whole = |unread| Err(Ending::Whole { unread, is_finished: true });
                match end {
                    _ if is_closed || after_values(CALL_END).is_some() => return whole(CALL_END.len()),
                    Some(end) if text.ends_with(FUNCTION) => return whole(text.len() - end),
                    None if text.ends_with(FUNCTION) => Within::Xml { body, end, quotes_a_call: true },
                    _ if text.ends_with(PARAMETER_END) => Within::Xml { body, end: None, quotes_a_call },
                    None if !quotes_a_call && after_values(FUNCTION_END).is_some() => {
                        // With no opener it may be an example, and the text after that should not wait.
                        if self.start == 0 {
                            return whole(0);
                        }
                        Within::Xml { body, end: Some(text.len()), quotes_a_call }
                    }
                    _ => self.within,
                }
            }
        })
    }

    fn head(&self, text: &str, last: char, tools: &Tools) -> Result<Within, Ending> {
        let (head, broken) = (unfenced(text), Err(Ending::Broken { unread: last.len_utf8() }));
        let function = head.strip_prefix(FUNCTION).filter(|_| self.marks.has_xml());
        let may_be_mark = self.marks.openers.iter().chain(self.marks.starts).any(|mark| mark.starts_with(head));
        match (last, function.map(xml::named)) {
            _ if text.len() > MAX_HEAD => broken,
            _ if FENCE_OPENERS.iter().any(|fence| fence.starts_with(text.trim_start())) => Ok(Within::Head),
            (_, Some(Some((name, _)))) if tools.find(name).is_some() => {
                Ok(Within::Xml { body: text.len(), end: None, quotes_a_call: false })
            }
            ('>' | '<' | '\n', Some(_)) => broken,
            (_, Some(_)) => Ok(Within::Head),
            ('{' | '[', _) if head.len() == 1 => Ok(Within::Brackets { depth: 1, may_begin: true }),
            _ if self.marks.has_pairs() && !may_be_mark => {
                // A sentence that only names the tag must not hold back the text after it.
                let (name, tag) = head.split_at(head.find(['<', '\n']).unwrap_or(head.len()));
                let is_tool = tools.find(name.trim()).is_some();
                match tag.trim_start() {
                    glm::KEY if is_tool => Ok(Within::Pairs),
                    "" if tag.is_empty() && !name.contains(' ') => Ok(Within::Head),
                    tag if is_tool && [glm::KEY, CALL_END].iter().any(|mark| mark.starts_with(tag)) => Ok(Within::Head),
                    tag => Err(Ending::Broken { unread: tag.len() }),
                }
            }
            ('{', _) if self.marks.has_name => Ok(Within::Brackets { depth: 1, may_begin: true }),
            // With no opener, white space shows that this is a sentence.
            _ if self.start == 0 && last.is_whitespace() => broken,
            _ if self.marks.has_name || may_be_mark => Ok(Within::Head),
            // With no opener, all that is held would be read again, for ever.
            _ if self.start == 0 => broken,
            _ => Err(Ending::Broken { unread: head.len() }),
        }
    }
}
