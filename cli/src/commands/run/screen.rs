//! Shows a reply: its answer on standard output, and its reasoning on standard error, dimmed on a terminal.

use std::io::{self, IsTerminal, Write};

use console::Term;

use super::wrap::Wrapper;
use crate::text::harmless;

pub struct Screen {
    /// With none, the terminal breaks long lines wherever they reach its edge.
    wrapper: Option<Wrapper>,
    /// Which of them has a line that is not ended.
    in_reasoning: bool,
    in_answer: bool,
}

impl Screen {
    pub fn new(wraps: bool) -> Self {
        Self { wrapper: wraps.then(Wrapper::default), in_reasoning: false, in_answer: false }
    }

    pub fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            print_dim(&self.for_terminal(text, &Term::stderr()));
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
        if out.is_terminal() {
            write!(out, "{}", self.for_terminal(text, &Term::stdout()))
        } else {
            write!(out, "{text}")
        }?;
        out.flush()
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        self.end_reasoning("\n");
        if std::mem::take(&mut self.in_answer) { writeln!(io::stdout(), "{}", self.held_back()) } else { Ok(()) }
    }

    fn end_reasoning(&mut self, ending: &str) {
        if std::mem::take(&mut self.in_reasoning) {
            print_dim(&self.held_back());
            let _ = write!(io::stderr(), "{ending}");
        }
    }

    fn for_terminal(&mut self, text: &str, terminal: &Term) -> String {
        let text = harmless(&text.replace('\r', ""));
        match (&mut self.wrapper, terminal.size_checked().filter(|_| terminal.is_term())) {
            (Some(wrapper), Some((_, width))) => wrapper.push(&text, width.into()),
            _ => text,
        }
    }

    fn held_back(&mut self) -> String {
        self.wrapper.as_mut().map(Wrapper::finish).unwrap_or_default()
    }
}

/// If nobody is reading standard error, the answer still comes.
fn print_dim(text: &str) {
    if !text.is_empty() {
        let _ = write!(io::stderr(), "{}", console::style(text).for_stderr().dim());
    }
}
