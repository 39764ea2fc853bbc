//! Shows a reply: its answer on standard output, and its reasoning on standard error, dimmed on a terminal.

use std::io::{self, IsTerminal, Write};

use crate::text::harmless;

#[derive(Default)]
pub struct Screen {
    /// Which of them has a line that is not ended.
    in_reasoning: bool,
    in_answer: bool,
}

impl Screen {
    /// If nobody is reading standard error, the answer still comes.
    pub fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            let _ = write!(io::stderr(), "{}", console::style(for_terminal(text)).for_stderr().dim());
            self.in_reasoning = true;
        }
    }

    pub fn answer(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.end_reasoning("\n\n");
        self.in_answer = !text.ends_with('\n');
        let mut out = io::stdout().lock();
        if out.is_terminal() { write!(out, "{}", for_terminal(text)) } else { write!(out, "{text}") }?;
        out.flush()
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        self.end_reasoning("\n");
        if std::mem::take(&mut self.in_answer) { writeln!(io::stdout()) } else { Ok(()) }
    }

    fn end_reasoning(&mut self, ending: &str) {
        if std::mem::take(&mut self.in_reasoning) {
            let _ = write!(io::stderr(), "{ending}");
        }
    }
}

fn for_terminal(text: &str) -> String {
    harmless(&text.replace('\r', ""))
}
