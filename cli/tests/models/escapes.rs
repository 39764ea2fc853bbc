//! Text from a file cannot command the terminal. What depends on having one is in `chat/terminal.rs`.

use assert_cmd::Command;
use onecopy_testkit::home::Home;
use onecopy_testkit::tiny::TinyModel;
use serde_json::json;

use crate::support::{AtHome, COMMANDS, SPELT_OUT, Saved, fails, json, onecopy, text};

/// Requires `status`, and that the commands are printed only in another spelling.
#[track_caller]
fn assert_spelt_out(command: &mut Command, status: i32) {
    let output = command.output().unwrap();
    let printed = [text(&output.stdout), text(&output.stderr)].concat();
    let is_command = |character: char| COMMANDS.contains(character) && !character.is_ascii_graphic();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {printed:?}");
    assert!(printed.contains("202e") && !printed.contains(is_command), "{command:?}: {printed:?}");
}

#[test]
fn from_a_header() {
    let home = Home::with(&[]);
    let with = |change: &dyn Fn(&mut TinyModel)| {
        let mut tiny = TinyModel::small();
        change(&mut tiny);
        home.create("tiny/latest", &[("model", &tiny.bytes())]);
    };
    let check = |status, lines: &[&str]| {
        lines.iter().for_each(|line| assert_spelt_out(&mut home.onecopy(&Vec::from_iter(line.split(' '))), status));
    };
    let (shown, refused) = (["inspect tiny --tensors", "inspect tiny --json"], ["run tiny Hi", "plan tiny"]);

    with(&|tiny| _ = tiny.metadata.set(COMMANDS, COMMANDS).set("general.tags", vec![COMMANDS]));
    check(0, &shown);
    assert_eq!(json(&mut home.onecopy(&["inspect", "tiny"]))["metadata"][COMMANDS], COMMANDS);

    with(&|tiny| _ = tiny.metadata.set("general.architecture", COMMANDS));
    check(0, &[&shown[..], &["list", "list --json", "pull tiny --dry-run"]].concat());
    check(1, &[&refused[..], &["bench tiny", "perplexity tiny -f none"]].concat());

    with(&|tiny| _ = tiny.metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", COMMANDS));
    check(1, &[&refused[..], &["tokenize tiny Hi"]].concat());

    with(&|tiny| tiny.tensors.push((COMMANDS.into(), vec![1], onecopy::Format::F32, vec![0; 4])));
    check(0, &shown);
    check(1, &refused);
}

#[test]
fn from_ollamas_settings() {
    let (home, parameters) = (Home::with(&[]), json!({ "stop": [COMMANDS], COMMANDS: 1 }).to_string());
    let model = TinyModel::small().bytes();
    home.create(
        "tiny/latest",
        &[("model", &model), ("system", COMMANDS.as_bytes()), ("params", parameters.as_bytes())],
    );
    for args in [&["inspect", "tiny"][..], &["inspect", "tiny", "--json"], &["run", "tiny", "Hi", "-v", "-n", "0"]] {
        assert_spelt_out(&mut home.onecopy(args), 0);
    }
}

#[cfg(unix)]
#[test]
fn from_a_files_name() {
    let home = Home::with(&[]);
    let path = home.write(&format!(".lmstudio/models/{COMMANDS}/{COMMANDS}.gguf"), "");
    let path = path.to_str().unwrap();
    for (args, status) in [(&["list"][..], 0), (&["list", "--json"], 0), (&["inspect", path], 1), (&["rm", path], 1)] {
        assert_spelt_out(&mut home.onecopy(args), status);
    }
    // As `onecopy inspect *` gives it. With colours on, clap passes escape sequences through.
    assert_spelt_out(home.onecopy(&["inspect", "a.gguf", path]).env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR"), 2);
}

#[test]
fn from_a_template_that_fails() {
    for (template, cause) in [
        (format!("{{{{ raise_exception('{COMMANDS}') }}}}"), SPELT_OUT),
        (format!("{{% include '{COMMANDS}' %}}"), "cannot be used"),
        (format!("{{% for _ in '{COMMANDS}' %}}{{{{ loop.cycle() }}}}{{% endfor %}}"), "interpreter fail"),
    ] {
        let mut tiny = TinyModel::small();
        tiny.metadata.set("tokenizer.chat_template", template);
        let said = fails(&mut onecopy("run", &tiny.write("failing-template"), &["Hi"]), &[cause]);
        assert!(said.lines().count() == 1 && !said.contains(['\x1b', '\u{9b}', '\u{202e}']), "{said:?}");
    }
}
