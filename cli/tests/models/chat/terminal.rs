//! The chat, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command};

use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::openpty;
use onecopy_testkit::scripted::saying;
use onecopy_testkit::seeing;

use super::{TEMPLATE, parrot};
use crate::models::images::SIGN;
use crate::support::{COMMANDS, SPELT_OUT, Saved, scratch, write};

/// Only a hung chat waits this long.
const PATIENCE_MS: u16 = 60_000;
/// The editor turns bracketed paste on when it starts to read, and off when it has a line.
const READING: &str = "\x1b[?2004h";
const HAS_LINE: &str = "\x1b[?2004l";

struct Terminal {
    child: Child,
    master: File,
    unread: Vec<u8>,
}

impl Terminal {
    /// The history is kept beside the model.
    fn open(model: &Path, args: &[&str]) -> Self {
        let mut terminal = Self::start("", "run", model, &[&["--device", "cpu"], args].concat());
        terminal.until(READING);
        terminal
    }

    /// Runs the shell's commands in `before`, and then one of ours.
    fn start(before: &str, name: &str, model: &Path, args: &[&str]) -> Self {
        let pty = openpty(None, None).unwrap();
        let slave = || pty.slave.try_clone().unwrap();
        // Ctrl-C becomes a signal only on a process's controlling terminal.
        let mut command = Command::new("setsid");
        command.args(["--ctty", "/bin/sh", "-c", &format!(r#"{before} exec "$0" "$@""#)]);
        command.args([env!("CARGO_BIN_EXE_onecopy"), name]).arg(model).args(args);
        command.env("HF_HOME", model.with_extension("cache")).env("ONECOPY_REGISTRY", "off");
        command.env("TERM", "xterm").env_remove("NO_COLOR").env("ONECOPY_CACHE", model.with_extension("cache"));
        let child = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        Self { child, master: pty.master.into(), unread: Vec::new() }
    }

    /// What is printed before `text` next is.
    fn until(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = self.unread.windows(text.len()).position(|window| window == text.as_bytes()) {
                let read: Vec<_> = self.unread.drain(..at + text.len()).take(at).collect();
                return String::from_utf8(read).unwrap().replace('\r', "");
            }
            let ready = poll(&mut [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)], PATIENCE_MS) == Ok(1);
            let mut buffer = [0; 4096];
            let count = if ready { self.master.read(&mut buffer).unwrap_or(0) } else { 0 };
            assert!(count > 0, "no {text:?} after {:?}", String::from_utf8_lossy(&self.unread));
            self.unread.extend(&buffer[..count]);
        }
    }

    fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Types `keys` and Enter, and returns what is printed before the next prompt.
    fn say(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.until(HAS_LINE);
        self.until(READING).trim().to_owned()
    }

    #[track_caller]
    fn expect(&mut self, keys: &str, words: &[&str]) {
        let printed = self.say(keys);
        assert!(words.iter().all(|word| printed.contains(word)), "{keys:?} gave {printed:.2000}");
    }

    fn leave(mut self, keys: &str) {
        self.press(keys);
        self.until(HAS_LINE);
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_conversation_prefills_only_what_is_new() {
    let mut chat = Terminal::open(&parrot("chat", TEMPLATE), &["--no-history"]);
    assert_eq!(chat.say("one"), "\x1b[2mHmm.\x1b[0m\n\nYes.");
    // BOS, `[u]one` and `>`.
    chat.expect("/stats", &["1 turn\n", "prefill: 8 tokens"]);
    // The reasoning is not in the history: `[a]`, `Yes.`, `[u]`, three lines and `>`.
    chat.expect("\"\"\"a\r\rb\"\"\"", &["Yes."]);
    chat.expect("/stats", &["2 turns", "prefill: 12 tokens", "7 reused"]);
    chat.expect("\x1b[200~a\r\rb\x1b[201~", &["Yes."]);
    chat.expect("/stats", &["3 turns", "prefill: 12 tokens", "18 reused"]);

    chat.expect("/system Be brief.", &["is set"]);
    chat.expect("/clear", &["cleared"]);
    chat.expect("/system", &["Be brief."]);
    chat.say("/think off");
    // Left, and a letter put in.
    assert_eq!(chat.say("ac\x1b[Db"), "Yes.");
    chat.expect("/stats", &["1 turn\n", "prefill: 18 tokens", "2 reused"]);
    chat.expect("/help", &["/clear", "/bye"]);
    chat.expect("/what", &["no command /what"]);
    chat.leave("/bye\r");
}

#[test]
fn an_image_is_encoded_once_and_a_damaged_one_ends_no_chat() {
    let (model, projector) = (seeing::model().write("seeing"), seeing::projector(256).write("seeing-eyes"));
    let (sign, cut) = (write("sign.png", SIGN), write("cut sign.png", &SIGN[..SIGN.len() - 100]));
    let files = ["--mmproj", projector.to_str().unwrap(), "--image", sign.to_str().unwrap()];
    let mut chat =
        Terminal::open(&model, &[&["--no-history", "--verbose", "-n", "1", "--temp", "0"][..], &files].concat());
    chat.expect("one", &["16 encoded from images"]);
    let again = chat.say("/retry");
    assert!(again.contains("prefill: 1 token in") && !again.contains("encoded"), "{again}");
    chat.expect(&format!("'{}' two", cut.display()), &["Added the image", "damaged", "left out"]);
    chat.expect("three", &["prefill: "]);
    // The projector does not suit this one.
    chat.expect(&format!("/load {}", parrot("unseeing", TEMPLATE).display()), &["is loaded"]);
    chat.leave("/bye\r");
}

#[test]
fn a_conversation_is_set_up_saved_and_loaded_as_in_ollama() {
    let _ = std::fs::remove_dir_all(scratch("saved.cache"));
    let model = parrot("saved", TEMPLATE);
    let mut chat = Terminal::open(&model, &["--no-history", "--no-think"]);
    chat.expect("/retry", &["no answer yet"]);
    chat.expect("/set system \"\"\"Be\rbrief.\"\"\"", &["is set"]);
    chat.say("/set parameter stop . !");
    assert_eq!(chat.say("one"), "Yes");
    chat.say("/set think");
    chat.expect("/retry", &["Hmm.", "Yes"]);
    chat.expect("/set parameter num_ctx 100", &["context 100"]);
    chat.expect("/stats", &["of 100 tokens, 1 turn\n"]);
    for (line, cause) in [
        ("/set parameter top_p 2", "top-p is 2"),
        ("/set parameter colour 2", "no parameter colour"),
        ("/set format {\"type\": \"cat\"}", "schema"),
        ("/set colour", "no such setting"),
        ("/save a b", "invalid model name"),
        ("/load absent.gguf", "no such file"),
    ] {
        chat.expect(line, &["error: ", cause]);
    }
    chat.expect("/save kept", &["created kept"]);
    // The link to its file has not disturbed the model.
    chat.expect("two", &["Yes"]);
    chat.leave("/bye\r");

    let mut chat = Terminal::open(&model, &["--no-history", "--no-think"]);
    chat.expect("/load kept", &["a context of 100 is stored", "with 1 turn"]);
    assert_eq!(chat.say("/show system"), "Be\nbrief.");
    chat.expect("/show modelfile", &["PARAMETER stop .\nPARAMETER stop !", "MESSAGE user one\nMESSAGE assistant Yes"]);
    chat.expect("/show info", &["qwen2", "num_ctx"]);
    assert_eq!(chat.say("three"), "Yes");
    chat.say("/set parameter temperature 0");
    chat.say("/set format {\"const\": 7}");
    assert_eq!(chat.say("four"), "7");
}

#[test]
fn a_conversation_outlives_a_change_to_its_models_file() {
    let model = parrot("changed", TEMPLATE);
    let mut chat = Terminal::open(&model, &["--no-history", "--no-think"]);
    chat.say("one");
    File::options().write(true).open(&model).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    chat.expect("two", &["changed while it was in use", "/retry"]);
    assert_eq!(chat.say("/retry"), "Yes.");
    chat.expect("/stats", &["2 turns"]);
}

#[test]
fn a_prompt_may_begin_a_chat_whose_lines_break_at_words() {
    let model = write("wrapped.gguf", &saying(&["Some wo", "rds go", " on until they", " pass the edge."]));
    let answer = |flags: &[&str]| {
        let flags = [&["--device", "cpu", "--temp", "0", "-p", "Hi", "-cnv"], flags].concat();
        let mut chat = Terminal::start("stty cols 20 rows 9; export OLLAMA_NOHISTORY=1;", "run", &model, &flags);
        chat.until("/help.");
        let answer = chat.until(READING).trim().to_owned();
        chat.leave("/bye\r");
        answer
    };
    assert_eq!(answer(&[]), "Some words go on\nuntil they pass the\nedge.");
    assert_eq!(answer(&["--nowordwrap"]), "Some words go on until they pass the edge.");
    assert!(!model.with_extension("cache").join("history").exists());
}

#[test]
fn a_format_holds_across_a_full_context() {
    let flags =
        ["--no-history", "--ctx", "32", "--no-think", "--temp", "0", "--grammar", r#"root ::= "abcdefghijklmno""#];
    let mut chat = Terminal::open(&parrot("formatted", TEMPLATE), &flags);
    chat.say("a");
    let printed = chat.say("b");
    assert_eq!(printed.lines().filter(|line| !line.contains(' ')).collect::<String>(), "abcdefghijklmno");
    assert!(printed.lines().nth(1).unwrap().contains("is full"), "{printed}");
}

#[test]
fn neither_a_model_nor_its_path_commands_the_terminal() {
    let mut chat = Terminal::open(&parrot("commands", &TEMPLATE.replace('>', "!")), &["--no-history"]);
    assert_eq!(chat.say("one"), format!("\x1b[2m{SPELT_OUT}\x1b[0m\n\n{SPELT_OUT}"));
    let path = Terminal::start("", "pull", &write(COMMANDS, b""), &[]).until("\n");
    assert_eq!(Path::new(&path), scratch(SPELT_OUT));
}

#[test]
fn history_outlives_a_chat() {
    let _ = std::fs::remove_dir_all(scratch("history.cache"));
    let model = parrot("history", TEMPLATE);
    let mut chat = Terminal::open(&model, &[]);
    chat.say("/system kept");
    chat.say(" /system not kept");
    chat.leave("\x04");
    let mut chat = Terminal::open(&model, &[]);
    chat.say("\x1b[A");
    assert_eq!(chat.say("/system"), "kept");
    // docs/compatibility.md names this format.
    assert!(std::fs::read_to_string(scratch("history.cache").join("history")).unwrap().starts_with("#V2\n"));
}

#[test]
fn the_history_of_the_first_release_is_read_whole() {
    let (folder, saved) =
        (scratch("first-history.cache"), "#V2\n/system C:\\\\temp café\n/system \"\"\"one\\ntwo\"\"\"\n");
    std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join("history"), saved)).unwrap();
    let mut chat = Terminal::open(&parrot("first-history", TEMPLATE), &[]);
    chat.say("\x10\x10");
    assert_eq!(chat.say("/system"), r"C:\temp café");
    assert!(std::fs::read_to_string(folder.join("history")).unwrap().starts_with(saved));
}

#[test]
fn history_outlives_another_chat_a_full_disk_and_a_kill() {
    let _ = std::fs::remove_dir_all(scratch("shared-history.cache"));
    let (model, file) = (parrot("shared-history", TEMPLATE), scratch("shared-history.cache").join("history"));
    let mut chats = [(); 2].map(|()| Terminal::open(&model, &[]));
    let lines = ["a", "b", "c"].map(|letter| format!("/system {}", letter.repeat(400)));
    for (turn, line) in lines.iter().enumerate() {
        chats[turn % 2].say(line);
    }
    let saved = format!("#V2\n{}\n", lines.join("\n"));
    assert_eq!(std::fs::read_to_string(&file).unwrap(), saved);

    // A write past the limit fails if its signal is ignored, and otherwise kills.
    let limited = |trap: &str| {
        let mut chat =
            Terminal::start(&format!("{trap} ulimit -c 0; ulimit -f 1;"), "run", &model, &["--device", "cpu"]);
        chat.until(READING);
        chat
    };
    limited("trap '' XFSZ;").expect("/system d", &["what you type is not saved", "is set"]);
    let mut killed = limited("");
    killed.press("/system e\r");
    assert_eq!(killed.child.wait().unwrap().code(), None);
    assert_eq!(std::fs::read_to_string(&file).unwrap(), saved);
    chats[1].say("/system f");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), saved + "/system f\n");
}

#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    let mut chat = Terminal::open(&parrot("endless", &TEMPLATE.replace('>', "~")), &["--no-history"]);
    // The terminal holds far less than the answer, which thus waits for us.
    chat.press("go\r");
    chat.until("lala");
    chat.press("\x03");
    chat.until("Stopped.");
    chat.until(READING);
    chat.press("half a line\x03");
    chat.until(READING);
    chat.expect("/stats", &["1 turn\n"]);
    chat.leave("\x04");
}

#[test]
fn old_turns_go_only_with_notice() {
    let mut chat = Terminal::open(&parrot("full", TEMPLATE), &["--no-history", "--ctx", "64", "--no-think"]);
    // A turn has 17 tokens.
    for _ in 0..3 {
        assert_eq!(chat.say("0123456789"), "Yes.");
    }
    chat.expect(&"x".repeat(70), &["needs 75 tokens", "holds 64", "left out"]);
    chat.expect("/stats", &["3 turns"]);
    chat.expect("0123456789", &["context of 64 tokens is full: dropping the oldest 2 turns, keeping 1 turn.", "Yes."]);
    chat.expect("/stats", &["2 turns"]);
}

#[test]
fn an_answer_that_fills_the_context_goes_on_while_old_turns_can_make_way() {
    let mut chat = Terminal::open(
        &parrot("overlong", &TEMPLATE.replace('>', "~")),
        &["--no-history", "--ctx", "32", "--no-think"],
    );
    chat.say("a");
    chat.say("/think on");
    let printed = chat.say("b");
    let lines = Vec::from_iter(printed.lines().map(|line| (line.len() / 1000, &line[..20])));
    // With the first turn the prompt has 14 tokens, and without it 6. The last token of an answer takes no room.
    let (word, dropping, cut) = ("lalalalalalalalalala", "The context of 32 to", "This turn alone fill");
    assert_eq!(lines, [(19, word), (0, dropping), (8, word), (0, cut)]);
}

#[test]
fn text_that_is_held_back_for_a_stop_string_is_shown_once_across_a_full_context() {
    let model = parrot("held-back", &TEMPLATE.replace('>', "~"));
    let mut chat = Terminal::open(&model, &["--no-history", "--ctx", "32", "--no-think", "--stop", "lax"]);
    chat.say("a");
    chat.say("/think on");
    // Each of 27 tokens has 1,000 letters. The last two wait for the next token, or for the end.
    let printed = chat.say("b");
    assert_eq!(Vec::from_iter(printed.lines().filter(|line| line.starts_with("la")).map(str::len)), [18_998, 8000, 2]);
}
