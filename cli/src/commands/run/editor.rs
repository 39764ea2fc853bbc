//! Reads what the user types, with line editing and history.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Behavior, Config};

use super::history;
use crate::text::note;

const QUOTES: &str = "\"\"\"";
const HISTORY_ENTRIES: usize = 500;

pub struct Editor {
    lines: rustyline::Editor<Quotes, FileHistory>,
    config: Config,
    history: Option<PathBuf>,
    /// Whether lines are added to that file.
    pub is_saving: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    Message(String),
    /// Its name with no slash, and what follows it.
    Command(String, Option<String>),
}

impl Editor {
    /// The file of the `history` is read only if it `is_saving` from the start.
    pub fn new(history: Option<PathBuf>, is_saving: bool) -> Result<Self> {
        // With standard output redirected, the prompt still goes to the terminal.
        let config = Config::builder().behavior(Behavior::PreferTerm).history_ignore_space(true);
        let config = config.max_history_size(HISTORY_ENTRIES)?.build();
        let mut lines = rustyline::Editor::with_config(config.clone()).context("cannot use the terminal")?;
        lines.set_helper(Some(Quotes));
        let mut editor = Self { lines, config, history, is_saving };
        if let Some(path) = editor.history.clone().filter(|path| is_saving && path.exists()) {
            let loaded = editor.lines.load_history(&path);
            editor.check_history(loaded);
        }
        Ok(editor)
    }

    /// `None` at the end of the input.
    pub fn read(&mut self) -> Result<Option<Input>> {
        loop {
            match self.lines.readline(">>> ") {
                Ok(text) => {
                    self.remember(&text);
                    match parse(&text) {
                        Input::Message(text) if text.trim().is_empty() => {}
                        input => return Ok(Some(input)),
                    }
                }
                Err(ReadlineError::Interrupted) => note("Ctrl-D or /bye leaves."),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    note("\nerror: the terminal sent text that is not UTF-8; set its encoding to UTF-8");
                }
                Err(error) => return Err(error).context("cannot read the terminal"),
            }
        }
    }

    /// Each entry is saved at once, so that other chats and a crash lose none.
    fn remember(&mut self, text: &str) {
        if let (Ok(true), Some(path), true) = (self.lines.add_history_entry(text), &self.history, self.is_saving) {
            let saved = history::append(path, text, &self.config);
            self.check_history(saved);
        }
    }

    fn check_history(&mut self, outcome: rustyline::Result<()>) {
        if let Err(cause) = outcome
            && let Some(path) = self.history.take()
        {
            note(format_args!("warning: cannot use {path:?} ({cause}), so what you type is not saved"));
        }
    }
}

/// A command is a slash and a word, so a message may start with a path.
fn split_command(text: &str) -> Option<(&str, &str)> {
    let line = text.trim().strip_prefix('/')?;
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    name.chars().all(|character| character.is_ascii_alphabetic() || character == '?').then(|| (name, rest.trim()))
}

fn parse(text: &str) -> Input {
    match split_command(text) {
        Some((name, rest)) => Input::Command(name.to_owned(), (!rest.is_empty()).then(|| unquoted(rest).to_owned())),
        None => Input::Message(unquoted(text).to_owned()),
    }
}

pub fn unquoted(text: &str) -> &str {
    let inside = text.trim().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inside.map_or(text, |inside| inside.trim_matches('\n'))
}

/// Whether `text` opens with quotes and does not end with them.
fn is_open(text: &str) -> bool {
    let text = match split_command(text) {
        Some(("set", rest)) => rest.split_once(char::is_whitespace).map_or("", |(_, value)| value.trim_start()),
        Some((_, rest)) => rest,
        None => text.trim(),
    };
    text.strip_prefix(QUOTES).is_some_and(|rest| !rest.ends_with(QUOTES))
}

/// Makes Enter a line end for as long as the quotes are open.
struct Quotes;

impl Validator for Quotes {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if is_open(context.input()) { ValidationResult::Incomplete } else { ValidationResult::Valid(None) })
    }
}

impl rustyline::Helper for Quotes {}

impl rustyline::highlight::Highlighter for Quotes {}

impl rustyline::completion::Completer for Quotes {
    type Candidate = String;
}

impl rustyline::hint::Hinter for Quotes {
    type Hint = String;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slash_and_a_word_is_a_command() {
        let command = |name: &str, rest: Option<&str>| Input::Command(name.into(), rest.map(Into::into));
        assert_eq!(parse(" /bye "), command("bye", None));
        assert_eq!(parse("/system Be\nbrief."), command("system", Some("Be\nbrief.")));
        assert_eq!(parse(r#"/system """""""#), command("system", Some("")));
        for text in ["/usr/bin is what?", "// comment", "a /bye", "  indented"] {
            assert_eq!(parse(text), Input::Message(text.into()));
        }
        assert_eq!(parse("\"\"\"\n  /bye\n\"\"\""), Input::Message("  /bye".into()));
    }

    #[test]
    fn quotes_are_open_until_the_text_ends_with_them() {
        let texts = [r#"""""#, r#""""a"""b"#, r#"/system """a"#, r#""""a""" "#, r#"a """"#, r#"/set system """a"#];
        assert_eq!(texts.map(is_open), [true, true, true, false, false, true]);
    }
}
