//! Commands, flags and variables that people bring from Ollama and llama.cpp.

use onecopy_testkit::home::Home;
use onecopy_testkit::scripted::saying;
use onecopy_testkit::tiny::{TINY, gpu};
use serde_json::json;

use crate::support::{AtHome, ends_with_status, fails, json, stdout, succeeds, text};

#[test]
fn a_model_cards_line_runs_on_the_cpu_and_says_why() {
    let home = Home::with(&[]);
    home.write("m.gguf", &*TINY);
    let run = |line: &str| succeeds(&mut home.onecopy(&Vec::from_iter(line.split(' '))));
    let theirs = run(r"run -m m.gguf -sys Hm -p a\nb -ngl 99 -fa on -c 0 -t -1 --jinja --no-mmap --temp 0 -n 9 -st");
    assert!(text(&theirs.stderr).contains("every layer on the CPU, because it was asked for"));
    assert_eq!(theirs.stdout, run("run m.gguf a\nb --system Hm --temp 0 -n 9").stdout);
    ends_with_status(2, &mut home.onecopy(&["run", "m.gguf", "-ts", "1,1"]), &["-ts"]);
    ends_with_status(2, &mut home.onecopy(&["run", "m.gguf", "Hi", "--draft", "16"]), &["--draft takes"]);
}

#[test]
fn a_prompt_may_have_several_words_and_an_answer_a_format() {
    let home = Home::with(&[("tiny", &TINY)]);
    let run = |words: &[&str]| stdout(home.onecopy(&["run", "tiny", "--temp", "0", "-n", "300"]).args(words));
    assert_eq!(run(&["what", "is", "3", "-5"]), run(&["what is 3 -5"]));
    ends_with_status(2, &mut home.onecopy(&["run", "tiny", "--think", "high", "Why?"]), &["--think=high"]);

    let schema = json!({ "const": [1, "a"] }).to_string();
    home.write("schema.json", format!("\u{feff}{schema}\r\n"));
    for format in [&schema, "schema.json"] {
        assert_eq!(run(&["Hi", "--format", format]).replace(char::is_whitespace, ""), r#"[1,"a"]"#);
    }
    assert!(run(&["Hi", "--format", "json"]).trim_start().starts_with('{'));
    assert_eq!(run(&["Hi", "--grammar", r#"root ::= "no""#]), "no\n");
    ends_with_status(2, &mut home.onecopy(&["run", "tiny", "Hi", "--format", "yaml"]), &["yaml"]);
}

#[test]
fn a_modelfile_makes_a_model_that_is_listed_shown_and_copied() {
    let home = Home::with(&[]);
    home.write("work/m.gguf", saying(&["One", " two"]));
    home.write(
        "work/Modelfile",
        "\u{feff}FROM m.gguf\r\nSYSTEM \"\"\"Be\r\nbrief.\"\"\"\r\nPARAMETER stop \" two\"\r\n",
    );
    let output = |words: &[&str]| stdout(&mut home.onecopy(words));
    output(&["create", "brief", "-f", "work/Modelfile"]);
    output(&["cp", "brief", "terse:1"]);
    output(&["rm", "brief"]);
    std::fs::remove_dir_all(home.path("work")).unwrap();
    assert_eq!(output(&["run", "terse:1", "Hi", "--temp", "0"]), "One\n");
    assert_eq!(json(&mut home.onecopy(&["ls", "Ter"]))["models"][0]["store"], "created");
    assert!(output(&["ls", "x"]).is_empty() && output(&["show", "terse:1", "-v"]).contains("token_embd.weight"));
    let shown = output(&["show", "terse:1"]);
    assert!(["architecture      llama", "tools", "Be\n  brief."].iter().all(|part| shown.contains(part)), "{shown}");
    assert_eq!(output(&["show", "terse:1", "--system"]), "Be\nbrief.\n");

    let modelfile = output(&["show", "terse:1", "--modelfile"]);
    assert_eq!(modelfile, "FROM terse:1\nSYSTEM \"\"\"Be\nbrief.\"\"\"\nPARAMETER stop \"\"\" two\"\"\"\n");
    succeeds(home.onecopy(&["create", "again", "-f", "-"]).write_stdin(modelfile));
    fails(&mut home.onecopy(&["create", "other"]), &["Modelfile"]);
    fails(&mut home.onecopy(&["cp", "absent", "other"]), &["absent", "not found"]);
}

#[test]
fn ollamas_variables_are_defaults_below_the_flags() {
    let home = Home::with(&[("tiny", &TINY)]);
    let plan = |variable: &str, value: &str, flags: &[&str]| {
        json(home.onecopy(&["plan", "tiny"]).env_remove("ONECOPY_DEVICE").env(variable, value).args(flags))
    };
    assert_eq!(plan("OLLAMA_KV_CACHE_TYPE", "\"q8_0\" ", &["--device", "cpu"])["cache_type"], "q8_0");
    assert_eq!(plan("OLLAMA_KV_CACHE_TYPE", "q8_0", &["--device", "cpu", "-ctk", "f16"])["cache_type"], "f16");
    assert_eq!(plan("OLLAMA_CONTEXT_LENGTH", "100", &["--device", "cpu"])["context"], 100);
    assert_eq!(plan("OLLAMA_CONTEXT_LENGTH", "100", &["--device", "cpu", "-c", "50"])["context"], 50);
    assert_eq!(plan("OLLAMA_LLM_LIBRARY", "cpu_avx2", &[])["reason"], "OLLAMA_LLM_LIBRARY is \"cpu_avx2\"");
    let first = |overhead| plan("OLLAMA_GPU_OVERHEAD", overhead, &["--device", &gpu()])["devices"][0]["name"].take();
    assert!(first("0") != "CPU" && first("1000000000000000") == "CPU");
    fails(home.onecopy(&["plan", "tiny"]).env("OLLAMA_KV_CACHE_TYPE", "q9"), &["OLLAMA_KV_CACHE_TYPE", "q9"]);
}
