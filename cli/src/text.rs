//! Text on its way out to the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;

/// Whether a character could command a terminal, or make it show the text around it in another order. The marks that
/// right-to-left scripts need override nothing, and pass.
pub fn is_command(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}

/// `text` with each [command](is_command) spelt out.
pub fn harmless(text: &str) -> String {
    spelt_out(text, |command| command.escape_debug().to_string())
}

fn spelt_out(text: &str, spell: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_command(character) { safe += &spell(character) } else { safe.push(character) }
    }
    safe
}

/// Prints a line on standard error. If nobody is reading it, the work goes on.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", harmless(&line.to_string()));
}

pub fn warn_of(warnings: impl IntoIterator<Item: Display>) {
    warnings.into_iter().for_each(|warning| note(format_args!("warning: {warning:#}")));
}

/// Has what our own crates log printed as [notes](note). What wgpu and the other crates log is left out.
pub fn print_logs() {
    struct Notes;
    impl log::Log for Notes {
        fn enabled(&self, about: &log::Metadata<'_>) -> bool {
            about.target().starts_with("onecopy")
        }

        fn log(&self, record: &log::Record<'_>) {
            match record.level() {
                _ if !self.enabled(record.metadata()) => {}
                log::Level::Error => note(format_args!("error: {}", record.args())),
                log::Level::Warn => warn_of([record.args()]),
                _ => note(record.args()),
            }
        }

        fn flush(&self) {}
    }
    log::set_logger(&Notes).expect("nothing else sets a logger");
    log::set_max_level(log::LevelFilter::Info);
}

/// Writes a size with its thousands apart: `8,570 MiB`.
pub fn mib(bytes: u64) -> String {
    format!("{} MiB", indicatif::HumanCount((bytes + (1 << 19)) >> 20))
}

/// As in "1 turn" and "2 turns".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// serde_json escapes only the commands below U+0020. The others can only be in strings, where an escape reads the same.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let json = spelt_out(&serde_json::to_string_pretty(value)?, |command| format!("\\u{:04x}", u32::from(command)));
    Ok(writeln!(io::stdout(), "{json}")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelt_out() {
        assert_eq!(harmless("a\x1b[2J\u{9b}\té\n"), "a\\u{1b}[2J\\u{9b}\té\n");
        assert_eq!(harmless("\r\x7f\u{202e}\u{2067}"), r"\r\u{7f}\u{202e}\u{2067}");
    }

    #[test]
    fn what_scripts_and_emoji_need_is_kept() {
        let text = "\u{5d0}\u{200f}! \u{645}\u{200c}\u{6cc} \u{1f469}\u{200d}\u{1f4bb} e\u{301}";
        assert_eq!(harmless(text), text);
    }
}
