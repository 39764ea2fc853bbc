//! Ends a completion of code at a line, as editors ask: one that leaves the block, or the first after their patience.

use std::time::{Duration, SystemTime};

use crate::now;

/// llama-server's `n_indent` and `t_max_predict_ms`. The default never ends a reply.
#[derive(Debug, Clone, Copy, Default)]
pub struct LineLimits {
    /// The reply ends within the first later line that begins with fewer spaces and tabs than this.
    pub indent: usize,
    /// It ends with the first line that ends this long after its first text.
    pub time: Option<Duration>,
}

#[derive(Debug, Clone, Default)]
pub struct LineFilter {
    limits: LineLimits,
    started: Option<SystemTime>,
    /// The indentation so far, while a line after the first has nothing else.
    indent: Option<usize>,
    pub has_ended: bool,
}

impl LineFilter {
    pub fn new(limits: LineLimits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// The start of `text` that comes before the end.
    pub fn push<'a>(&mut self, text: &'a str) -> &'a str {
        let is_late = self.limits.time.is_some_and(|time| {
            now().duration_since(*self.started.get_or_insert_with(now)).is_ok_and(|spent| spent > time)
        });
        let mut has_ended_line = false;
        let end = text.bytes().position(|byte| {
            let is_space = matches!(byte, b' ' | b'\t');
            let is_past = has_ended_line || !is_space && self.indent.is_some_and(|indent| indent < self.limits.indent);
            has_ended_line |= is_late && byte == b'\n';
            self.indent =
                if byte == b'\n' { Some(0) } else { self.indent.filter(|_| is_space).map(|indent| indent + 1) };
            is_past
        });
        self.has_ended |= has_ended_line || end.is_some();
        &text[..end.unwrap_or(text.len())]
    }
}
