//! Running the binary, and what is expected of it.

use std::path::{Path, PathBuf};
use std::process::Output;

use assert_cmd::Command;
use onecopy_testkit::home::Home;
use onecopy_testkit::tiny::TinyModel;

/// A title, a cleared screen by ESC and by C1, a bell, DEL, an override and an isolate.
pub const COMMANDS: &str = "\x1b]0;x\x07\x1b[2J\u{9b}2J\x7f\u{202e}\u{2067}";
pub const SPELT_OUT: &str = r"\u{1b}]0;x\u{7}\u{1b}[2J\u{9b}2J\u{7f}\u{202e}\u{2067}";

pub fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    std::fs::write(scratch(name), bytes).unwrap();
    scratch(name)
}

pub trait Saved {
    /// Writes the model to a scratch file. Each test has its own `name`.
    fn write(&self, name: &str) -> PathBuf;
}

impl Saved for TinyModel {
    fn write(&self, name: &str) -> PathBuf {
        write(&format!("{name}.gguf"), &self.bytes())
    }
}

pub trait AtHome {
    /// The binary on the CPU, in this home, and with none of the settings of whoever runs the tests.
    fn command(&self, args: &[&str]) -> std::process::Command;

    fn onecopy(&self, args: &[&str]) -> Command {
        self.command(args).into()
    }
}

impl AtHome for Home {
    fn command(&self, args: &[&str]) -> std::process::Command {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_onecopy"));
        let is_setting = |name: &String| name.starts_with("OLLAMA_") || name.starts_with("ONECOPY_");
        std::env::vars().map(|(name, _)| name).filter(is_setting).for_each(|name| _ = command.env_remove(name));
        command.env("HOME", self.root()).env("USERPROFILE", self.root()).envs(self.variables());
        command.env("ONECOPY_DEVICE", "cpu").env("ONECOPY_TUNE", "off").current_dir(self.root()).args(args);
        command
    }
}

/// `onecopy COMMAND MODEL ARGS`, on the CPU and untuned unless the arguments say otherwise.
pub fn onecopy(command: &str, model: &Path, args: &[&str]) -> Command {
    let mut onecopy = Command::new(env!("CARGO_BIN_EXE_onecopy"));
    onecopy.env("ONECOPY_DEVICE", "cpu").env("ONECOPY_TUNE", "off").env("ONECOPY_CACHE", scratch("cache"));
    onecopy.env("ONECOPY_REGISTRY", "off").arg(command).arg(model).args(args);
    onecopy
}

pub fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    output
}

#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    text(&succeeds(command).stdout).to_owned()
}

#[track_caller]
pub fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&stdout(command.arg("--json"))).unwrap()
}

/// Requires exit status 1 and one last line of error with each of `words`. Returns all of standard error.
#[track_caller]
pub fn fails(command: &mut Command, words: &[&str]) -> String {
    ends_with_status(1, command, words)
}

#[track_caller]
pub fn ends_with_status(status: i32, command: &mut Command, words: &[&str]) -> String {
    let output = command.output().unwrap();
    let said = text(&output.stderr);
    let last = said.lines().last().unwrap_or_default();
    assert!(output.status.code() == Some(status) && last.starts_with("error: "), "{said}");
    assert!(
        words.iter().all(|word| last.contains(word)) && !said.contains("panicked"),
        "{said} lacks one of {words:?}"
    );
    said.to_owned()
}
