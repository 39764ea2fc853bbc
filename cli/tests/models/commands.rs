use std::process::{Command, Stdio};

use onecopy::Format;
use onecopy_testkit::tiny::{TinyModel, gpu};
use serde_json::json;

use crate::support::{Saved, json, onecopy, stdout, succeeds, text, write};

#[test]
fn run_applies_the_template_to_an_argument_or_to_standard_input() {
    let model = TinyModel::small().write("template");
    let greedy = ["--temp", "0", "-n", "12"];
    let raw = stdout(onecopy("run", &model, &["[system]Be brief.[user]Hello>", "--raw"]).args(greedy));
    assert_eq!(stdout(onecopy("run", &model, &["Hello", "--system", "Be brief."]).args(greedy)), raw);
    assert_eq!(stdout(onecopy("run", &model, &["--system", "Be brief."]).args(greedy).write_stdin("Hello")), raw);
    assert_ne!(stdout(onecopy("run", &model, &["Hello"]).args(greedy)), raw);
}

#[test]
fn piped_text_and_a_file_come_before_the_prompt() {
    let (model, file) = (TinyModel::small().write("joined"), write("joined.txt", b"\xef\xbb\xbfFile\r\n"));
    let logits = |args: &[&str], piped: &str| {
        let (mut command, saved) = (onecopy("run", &model, args), model.with_extension("bin"));
        succeeds(command.args(["-n", "0", "--save-logits"]).arg(&saved).write_stdin(piped));
        std::fs::read(saved).unwrap()
    };
    let file = file.to_str().unwrap();
    for (args, piped, whole) in [
        (&["Ask"][..], "Piped\n", &["Piped\n\nAsk"][..]),
        (&["Ask", "-f", file], "Piped\n", &["Piped\n\nFile\n\nAsk"]),
        (&["Ask", "-f", file], "", &["File\n\nAsk"]),
        (&["Ask", "-f", "-"], "Piped", &["Piped\n\nAsk"]),
        (&["Ask", "--raw"], "Piped\n", &["Piped\nAsk", "--raw"]),
    ] {
        assert!(logits(args, piped) == logits(whole, ""), "{whole:?}");
    }

    // A file that is standard input too is read once.
    let mut command = Command::new(env!("CARGO_BIN_EXE_onecopy"));
    command.arg("run").arg(&model).args(["-f", file, "--raw", "-n", "1", "--verbose", "--device", "cpu"]);
    let said = command.stdin(std::fs::File::open(file).unwrap()).output().unwrap().stderr;
    assert!(!cfg!(unix) || text(&said).contains("prefill: 7 tokens"), "{}", text(&said));
}

#[test]
fn a_files_sampling_keys_are_defaults_below_the_flags() {
    let mut tiny = TinyModel::small();
    let plain = tiny.write("sampling-plain");
    tiny.metadata.set("general.sampling.top_k", 1_i32).set("general.sampling.mirostat", 2_i32);
    let keyed = tiny.write("sampling-keyed");
    let answer =
        |model, flags: &[&str]| succeeds(onecopy("run", model, &["Hi", "-n", "20", "--seed", "1"]).args(flags));
    assert_eq!(answer(&keyed, &[]).stdout, answer(&plain, &["--temp", "0"]).stdout);
    assert_eq!(answer(&keyed, &["--top-k", "40"]).stdout, answer(&plain, &[]).stdout);
    assert_ne!(answer(&keyed, &[]).stdout, answer(&plain, &[]).stdout);
    assert!(text(&answer(&keyed, &[]).stderr).contains("\"general.sampling.mirostat\" is ignored"));
}

#[test]
fn a_seed_gives_one_answer_on_every_device() {
    let model = TinyModel::small().write("seeds");
    let answer = |seed, device: &str| {
        stdout(&mut onecopy(
            "run",
            &model,
            &["Hi", "-n", "40", "--ctx", "256", "--batch", "1", "--seed", seed, "--device", device],
        ))
    };
    // Random bytes are seldom UTF-8, and what is printed always is.
    assert!(answer("1", "cpu").contains('\u{fffd}'));
    assert_eq!(answer("1", "cpu"), answer("1", &gpu()));
    assert_ne!(answer("1", "cpu"), answer("2", "cpu"));
}

#[test]
fn a_stop_string_ends_the_answer_before_it() {
    let model = TinyModel::small().write("stops");
    let command = || onecopy("run", &model, &["Hi", "-n", "60", "--seed", "3"]);
    let whole = stdout(&mut command());
    let stop = whole.chars().skip(5).find(char::is_ascii_alphanumeric).unwrap();
    let stopped = stdout(command().args(["--stop", "never seen", "--stop", &stop.to_string()]));
    assert_eq!(stopped.trim_end_matches('\n'), whole[..whole.find(stop).unwrap()].trim_end_matches('\n'));
}

#[test]
fn run_says_where_it_runs_and_how_long_it_took() {
    let model = TinyModel::small().write("verbose");
    let mut command =
        onecopy("run", &model, &["xyz", "--raw", "-n", "5", "--temp", "0", "--verbose", "--device", "auto"]);
    let output = succeeds(command.env("GGML_VK_VISIBLE_DEVICES", "-1"));
    for line in ["every layer on the CPU, because ", "load: ", "prefill: 5 tokens in ", "decode: 4 tokens in "] {
        assert!(text(&output.stderr).lines().any(|said| said.starts_with(line)), "{}", text(&output.stderr));
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_onecopy"));
    command.arg("run").arg(TinyModel::small().write("pipe")).args(["Hi", "--seed", "1", "--device", "cpu"]);
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success() && !text(&output.stderr).contains("error"), "{}", text(&output.stderr));
}

#[test]
fn tokenize_prints_ids() {
    let model = TinyModel::small().write("tokenize");
    // BOS is 1, EOS 2, a space 259, and a byte its value plus 3.
    assert_eq!(stdout(&mut onecopy("tokenize", &model, &["A</s>"])), "1 259 68 2\n");
    assert_eq!(stdout(&mut onecopy("tokenize", &model, &["</s>", "--plain"])), "259 63 50 118 65\n");
    assert_eq!(
        stdout(onecopy("tokenize", &model, &["--plain", "-f"]).arg(write("utf16.txt", b"\xff\xfeA\0"))),
        "259 68\n"
    );
}

#[test]
fn inspect_shows_the_header_and_nothing_that_commands_a_terminal() {
    let mut tiny = TinyModel::small();
    tiny.metadata.set("general.name", "\x1b[2J\u{9b}").set("general.architecture", "mamba");
    let model = tiny.write("inspect");
    let report = json(&mut onecopy("inspect", &model, &[]));
    // The embedding and a norm, then in each layer two norms, four attention matrices and three more.
    assert_eq!(report["parameters"], 260 * 256 + 256 + 2 * (2 * 256 + 768 * 256 + 3 * 512 * 256));
    assert_eq!(
        report["tensors"][0],
        json!({"name": "token_embd.weight", "type": "F16", "shape": [256, 260], "bytes": 133_120})
    );
    assert_eq!(report["metadata"]["tokenizer.ggml.tokens"], json!({"length": 260}));
    let printed = stdout(&mut onecopy("inspect", &model, &["--tensors"]));
    assert!(printed.contains("cannot be run") && printed.contains("blk.1.ffn_down.weight"), "{printed}");
    assert!(!printed.contains(['\x1b', '\u{9b}']));
}

#[test]
fn plan_needs_only_the_header() {
    let model = write("header-only.gguf", &TinyModel::small().bytes()[..20_000]);
    let command = || onecopy("plan", &model, &["--ctx", "1024", "--device", &gpu(), "--gpu-layers", "1"]);
    let plan = json(&mut command());
    assert_eq!(
        [&plan["devices"][0]["layers"], &plan["devices"][1]["layers"]],
        [&json!({"start": 1, "end": 2}), &json!({"start": 0, "end": 1})]
    );
    // Keys and values of 2 heads of 64: halves, or bytes with a half for every 32.
    assert_eq!(plan["devices"][0]["bytes"]["cache"], 1024 * 2 * 128 * 2);
    assert_eq!(
        json(command().args(["--cache-type", "q8_0"]))["devices"][0]["bytes"]["cache"],
        1024 * 2 * 128 * 34 / 32
    );
    let printed = stdout(&mut command());
    assert!(
        ["layer 1, the output", "system RAM", "--gpu-layers is 1"].iter().all(|part| printed.contains(part)),
        "{printed}"
    );
    assert!(text(&succeeds(&mut command()).stderr).contains("truncated: it has 20000 of"));

    let streaming = || {
        let mut command = command();
        command.args(["--stream-tokens", "24"]);
        command
    };
    assert_eq!(json(&mut streaming())["streaming"]["layer_tokens"], 24);
    assert!(stdout(&mut streaming()).contains("prefills the CPU's layers from 24 tokens"));
    assert!(stdout(command().arg("--no-stream")).contains("the CPU prefills its own part"));
}

#[test]
fn plan_says_where_the_experts_are() {
    let model = TinyModel::new("qwen3moe", Format::F16, Format::F16).write("mixture");
    let command = |flags: &[&str]| onecopy("plan", &model, &[&["--device", &gpu()], flags].concat());
    let plan = json(&mut command(&["--n-cpu-moe", "1"]));
    assert_eq!(
        [&plan["devices"][0]["experts"], &plan["devices"][1]["experts"]],
        [&json!({"start": 1, "end": 2}), &json!({"start": 0, "end": 1})]
    );
    for (flags, says) in [
        (&[][..], ["layers 0 to 1 (2), their experts, the output", "system RAM"]),
        (&["--n-cpu-moe", "1"], ["the attention of layers 0 to 1 (2), the experts of layer 1,", "--n-cpu-moe is 1"]),
        (&["--cpu-moe"], ["from the file, the experts of layers 0 to 1 (2)", "--cpu-moe is set"]),
    ] {
        let printed = stdout(&mut command(flags));
        assert!(says.iter().all(|part| printed.contains(part)), "{printed}");
    }
}

#[test]
fn a_model_that_knows_nothing_has_the_perplexity_of_its_vocabulary() {
    let model = TinyModel::small().with_vector("output_norm.weight", &[0.0; 256]).write("perplexity");
    let report = json(onecopy("perplexity", &model, &["--ctx", "32", "-f"]).arg(write("text.txt", &[b'a'; 100])));
    assert!((report["perplexity"].as_f64().unwrap() - 260.0).abs() < 1e-6);
    assert_eq!([&report["windows"], &report["scored_tokens"]], [3, 3 * 15]);
}
