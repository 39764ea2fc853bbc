//! Finds where a call ends, with a bounded amount of work for each character.

use super::{Marks, gemma, xml};
use crate::template::Convention;

/// The most that comes between an opener and the arguments: white space, a name and an id.
const MAX_HEAD: usize = 512;

pub enum Progress {
    Open,
    Whole,
    /// The held text is no call. Its last `unread` bytes may begin one.
    Broken {
        unread: usize,
    },
}

#[derive(Debug, Clone, Copy)]
enum Within {
    Head { is_blank: bool },
    Brackets { depth: usize },
    String { depth: usize, is_escaped: bool },
    Xml,
}

/// Follows one call's brackets, strings or tags from its opener on.
#[derive(Debug, Clone)]
pub struct CallScanner {
    convention: Convention,
    /// The length of the opener.
    pub start: usize,
    within: Within,
}

impl CallScanner {
    pub fn new(convention: Convention, start: usize) -> Self {
        Self { convention, start, within: Within::Head { is_blank: true } }
    }

    /// Takes one more character. `held` is the opener and all after it, of which `last` is new.
    pub fn advance(&mut self, held: &str, last: char, marks: Marks) -> Progress {
        let text = &held[self.start..];
        let is_gemma = self.convention == Convention::Gemma;
        let is_quote = if is_gemma { text.ends_with(gemma::QUOTE) } else { last == '"' };
        if matches!(self.within, Within::Head { .. } | Within::Brackets { .. })
            && let Some(mark) = marks.openers.iter().chain(&marks.closer).find(|&mark| text.ends_with(mark))
        {
            return Progress::Broken { unread: mark.len() };
        }
        self.within = match self.within {
            Within::Head { is_blank } => match self.head(text, last, is_blank) {
                Some(within) => within,
                // What looked like the start of an XML call may be that of a mark.
                None if self.convention == Convention::Xml && !is_blank && text.len() <= MAX_HEAD => {
                    return Progress::Broken { unread: text.trim_start().len() };
                }
                None => return Progress::Broken { unread: last.len_utf8() },
            },
            Within::Brackets { depth } => match last {
                _ if is_quote => Within::String { depth, is_escaped: false },
                '{' | '[' => Within::Brackets { depth: depth + 1 },
                '}' | ']' if depth == 1 => return Progress::Whole,
                '}' | ']' => Within::Brackets { depth: depth - 1 },
                _ => self.within,
            },
            Within::String { depth, is_escaped: false } if is_quote => Within::Brackets { depth },
            Within::String { depth, is_escaped } => {
                Within::String { depth, is_escaped: last == '\\' && !is_escaped && !is_gemma }
            }
            // A value is not quoted, and may hold a tag. Only the last two in a row end the call.
            Within::Xml => match text.strip_suffix(xml::CALL_END) {
                Some(function) if function.trim_end().ends_with(xml::FUNCTION_END) => return Progress::Whole,
                _ => Within::Xml,
            },
        };
        Progress::Open
    }

    fn head(&self, text: &str, last: char, is_blank: bool) -> Option<Within> {
        let has_name = matches!(self.convention, Convention::Mistral | Convention::Gemma);
        let is_xml = self.convention == Convention::Xml;
        Some(match last {
            _ if text.len() > MAX_HEAD => return None,
            _ if is_blank && last.is_whitespace() => self.within,
            '{' | '[' if is_blank => Within::Brackets { depth: 1 },
            '{' if has_name => Within::Brackets { depth: 1 },
            _ if is_xml && text.trim_start() == xml::FUNCTION => Within::Xml,
            _ if has_name || is_xml && xml::FUNCTION.starts_with(text.trim_start()) => Within::Head { is_blank: false },
            _ => return None,
        })
    }
}
