//! Templates, reasoning and the terminal chat, on a model that is built to say known words.

#[cfg(target_os = "linux")]
mod terminal;

use std::path::PathBuf;

use onecopy::Format;
use onecopy_testkit::tiny::{TinyModel, VOCABULARY};

use crate::support::{COMMANDS, Saved, ends_with_status, fails, onecopy, stdout, succeeds, text, write};

const WIDTH: usize = 256;
/// Ends in `>`, or in `=` with reasoning off.
const TEMPLATE: &str = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}\
                        {{ '=' if enable_thinking is false else '>' }}";

/// A model whose next token depends on the last alone.
///
/// After `>` or a line end it writes `<think>Hmm.</think>Yes.<|user|>` and ends, and after `=` the part from `Yes.` on.
/// After `~` it writes a long word for ever, and after `!` it reasons and answers with [`COMMANDS`].
fn parrot(name: &str, template: &str) -> PathBuf {
    let mut tiny = TinyModel::new("qwen2", Format::F32, Format::F32);
    let mut tokens: Vec<String> =
        tiny.metadata.require::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().into_iter().map(Into::into).collect();
    let mut types: Vec<i32> = [&[2, 3, 3][..], &[6; 256], &[1]].concat();
    let (long, hostile) = ("la".repeat(500), format!("<think>{COMMANDS}</think>{COMMANDS}"));
    // They take the places of bytes that the tests do not use.
    let words = [("<think>", 4), ("Hmm.", 4), ("</think>", 4), ("Yes.", 4), ("<|user|>", 3), (&long, 4), (&hostile, 4)];
    let [open, thought, close, yes, user, endless, commands] = std::array::from_fn(|index| {
        (tokens[240 + index], types[240 + index]) = (words[index].0.into(), words[index].1);
        240 + index
    });
    let byte = |byte: u8| 3 + usize::from(byte);
    let script = [
        &[byte(b'>'), open, thought, close, yes, user, 2][..],
        &[byte(b'\n'), open],
        &[byte(b'='), yes],
        &[byte(b'~'), endless, endless],
        &[byte(b'!'), commands, 2],
    ];

    let (mut embedding, mut output) = (vec![0.0; VOCABULARY * WIDTH], vec![0.0; VOCABULARY * WIDTH]);
    (0..VOCABULARY).for_each(|token| embedding[token * WIDTH + token % WIDTH] = 1.0);
    script.iter().flat_map(|line| line.windows(2)).for_each(|pair| output[pair[1] * WIDTH + pair[0]] = 10.0);
    for (name, _, format, bytes) in &mut tiny.tensors {
        match name.as_str() {
            "token_embd.weight" => *bytes = format.encode(&embedding).unwrap(),
            "output.weight" => *bytes = format.encode(&output).unwrap(),
            _ => bytes.fill(0),
        }
    }
    tiny.metadata
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", types)
        .set("tokenizer.ggml.add_space_prefix", false)
        .set("tokenizer.chat_template", template);
    tiny.with_vector("output_norm.weight", &[1.0; WIDTH]).write(name)
}

/// Standard output, and standard error after the line with the plan.
fn run(model: &std::path::Path, args: &[&str]) -> [String; 2] {
    let output = succeeds(&mut onecopy("run", model, args));
    let said = text(&output.stderr).lines().filter(|line| !line.starts_with("every layer"));
    [text(&output.stdout).to_owned(), said.collect::<Vec<_>>().join("\n")]
}

#[test]
fn only_the_answer_goes_to_standard_output() {
    let model = parrot("reasoning", TEMPLATE);
    assert_eq!(run(&model, &["Q"]), ["Yes.\n", "Hmm.\n"]);
    assert_eq!(run(&model, &["Q", "--hide-thinking"]), ["Yes.\n", ""]);
    assert_eq!(run(&model, &["Q", "--no-think"]), ["Yes.\n", ""]);
    assert_eq!(run(&model, &["--think", "Q", "--stop", "."]), ["Yes\n", "Hmm.\n"]);
    assert_eq!(run(&model, &[">", "--raw"]), ["<think>Hmm.</think>Yes.\n", ""]);
    let [answer, said] = run(&model, &["Q", "-n", "2"]);
    assert!(answer.is_empty() && said.contains("raise -n"), "{said}");
    assert!(run(&model, &["Q", "--think=high"])[1].contains("no levels"));
    ends_with_status(2, &mut onecopy("run", &model, &["Q", "--chat-template", "vicuna"]), &["vicuna", "chatml"]);
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let model = parrot("control-stop", TEMPLATE);
    assert!(run(&model, &["Q", "--no-think", "-v"])[1].contains("decode: 2 tokens"));
    assert!(run(&model, &["Q", "--no-think", "-v", "--stop", "<|user|>"])[1].contains("decode: 1 token in"));
}

#[test]
fn a_file_with_no_template_gets_its_familys_and_a_flag_overrides_any() {
    let model = parrot("no-template", "");
    let [answer, said] = run(&model, &["Q"]);
    assert!(answer == "Yes.\n" && said.contains("the built-in chatml is used"), "{said}");
    assert!(run(&model, &["Q", "--no-think"])[1].contains("no setting for reasoning"));
    assert_eq!(run(&model, &["Q", "--chat-template", "qwen3"]), ["Yes.\n", "Hmm.\n"]);

    let model = parrot("broken-template", "{% if");
    fails(&mut onecopy("run", &model, &["Q"]), &["template cannot be used"]);
    let with = |name, source: &[u8]| {
        let mut command = onecopy("run", &model, &["Q", "--chat-template"]);
        command.arg(write(name, source));
        command
    };
    assert_eq!(stdout(&mut with("own.jinja", b"\xef\xbb\xbf{{ messages[0].content }}=\r\n")), "Yes.\n");
    fails(&mut with("go.txt", b"{{ .Prompt }}"), &["go.txt", "not a Jinja"]);
}

#[test]
fn a_prompt_file_gives_one_prompt_however_it_was_saved() {
    let model = TinyModel::small().write("prompt-file");
    let command = || onecopy("run", &model, &["--temp", "0", "-n", "12"]);
    let expected = stdout(command().arg("é\nb"));
    assert_ne!(stdout(command().arg("é\r\nb")), expected);
    for bytes in ["é\nb\n".as_bytes(), "\u{feff}é\r\nb\r\n".as_bytes(), b"\xff\xfe\xe9\0\r\0\n\0b\0\r\0\n\0"] {
        assert_eq!(stdout(command().arg("-f").arg(write("prompt.txt", bytes))), expected);
        assert_eq!(stdout(command().write_stdin(bytes)), expected);
    }
    // Each id is a byte's value plus 3.
    assert_eq!(stdout(onecopy("tokenize", &model, &["--plain"]).write_stdin("\r\n")), "259 16 13\n");
}
