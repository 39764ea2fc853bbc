use onecopy::Format;
use onecopy_testkit::home::{Home, LIBRARY};
use onecopy_testkit::tiny::{TinyModel, gpu, shards};
use serde_json::{Value, json};

use crate::support::{AtHome, ends_with_status, json, stdout, succeeds, text};

const SNAPSHOT: &str = "hf/hub/models--acme--tiny/snapshots/0123456789abcdef0123456789abcdef01234567";

/// These fields of each model.
fn listed(home: &Home, flags: &[&str], fields: &[&str]) -> Value {
    let list = json(home.onecopy(&["list"]).args(flags));
    let row = |model: &Value| fields.iter().map(|field| model[field].clone()).collect::<Value>();
    list["models"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn every_store_is_listed_under_names_that_lead_to_its_files() {
    let (home, model) = (Home::with(&[]), TinyModel::small().bytes());
    let [first, second] = shards(TinyModel::new("qwen2", Format::Q8_0, Format::Q8_0));
    let (mut mixed, mut projector) = (TinyModel::new("llama", Format::Q4_K, Format::Q6_K), TinyModel::small());
    mixed.metadata.set("general.file_type", 15_u32);
    projector.metadata.set("general.architecture", "clip");
    home.write(&format!("{SNAPSHOT}/tiny-f16.gguf"), &model);
    let tower = projector.bytes();
    home.write(&format!("{SNAPSHOT}/mmproj-f16.gguf"), &tower);
    home.write(&format!("{SNAPSHOT}/Q8_0/tiny-00001-of-00002.gguf"), &first);
    home.write(&format!("{SNAPSHOT}/Q8_0/tiny-00002-of-00002.gguf"), &second);
    home.write("hf/onecopy/v1/models--acme--converted/converted-F16.gguf", &model);
    home.create("tiny/1b", &[("model", &model)]);
    home.write(".lmstudio/models/them/Tiny-GGUF/tiny-Q4_K_M.gguf", mixed.bytes());
    home.write(".lmstudio/models/them/Tiny-GGUF/vision.gguf", &tower);
    // Its name is that of the file in our cache.
    let copy = home.write(".lmstudio/models/acme/tiny/tiny-f16.gguf", &model);

    let expected = json!([
        ["acme/converted:F16", "cache", "llama", "F16", model.len(), "cpu"],
        ["acme/tiny:f16", "cache", "llama", "F16", model.len() + tower.len(), "cpu"],
        ["acme/tiny:Q8_0", "cache", "qwen2", "Q8_0", first.len() + second.len() + tower.len(), "cpu"],
        ["tiny:1b", "ollama", "llama", "F16", model.len(), "cpu"],
        [copy, "lm_studio", "llama", "F16", model.len(), "cpu"],
        ["them/Tiny-GGUF:Q4_K_M", "lm_studio", "llama", "Q4_K_M", mixed.bytes().len(), "cpu"],
    ]);
    assert_eq!(listed(&home, &[], &["name", "store", "family", "quant", "bytes", "fit"]), expected);
    for model in listed(&home, &[], &["name", "path"]).as_array().unwrap() {
        assert_eq!(stdout(&mut home.onecopy(&["pull", model[0].as_str().unwrap()])).trim_end(), model[1]);
    }
    let table = stdout(&mut home.onecopy(&["list"]));
    let row = table.lines().find(|line| line.starts_with("tiny:1b")).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace()), ["tiny:1b", "Ollama", "2", "MiB", "llama", "F16", "CPU"]);
}

#[test]
fn a_model_that_would_not_run_says_why_and_spoils_nothing() {
    let (home, model) = (Home::with(&[]), TinyModel::small().bytes());
    let with = |key: &str, value: &str| {
        let mut tiny = TinyModel::small();
        tiny.metadata.set(key, value);
        tiny.bytes()
    };
    home.write(&format!("{SNAPSHOT}/tiny-Q8_0-00002-of-00002.gguf"), &shards(TinyModel::small())[1]);
    home.create("a/adapted", &[("model", &model), ("adapter", b"x")]);
    home.create("b/cut", &[("model", &model[..model.len() - 100])]);
    home.create("c/family", &[("model", &with("general.architecture", "mamba\x1b[2J\n"))]);
    home.create("d/fine", &[("model", &model)]);
    home.write(&format!(".ollama/models/{LIBRARY}/e/manifest"), "<html>");
    home.create("f/tokenizer", &[("model", &with("tokenizer.ggml.model", "rwkv"))]);
    let mut splitter = TinyModel::small();
    splitter.metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "novel");
    home.create("g/splitter", &[("model", &splitter.bytes())]);
    home.write(".lmstudio/models/them/empty/empty.gguf", "");
    let expected = [
        ("acme/tiny:Q8_0", "damaged", "00001-of-00002.gguf\" is missing"),
        ("a:adapted", "unsupported", "adapter"),
        ("b:cut", "damaged", "truncated"),
        ("c:family", "unsupported", "mamba"),
        ("d:fine", "cpu", ""),
        ("e:manifest", "damaged", "its manifest"),
        ("f:tokenizer", "unsupported", "rwkv"),
        ("g:splitter", "unsupported", "novel"),
        ("them/empty:empty.gguf", "damaged", "empty"),
    ];
    let (models, table) = (listed(&home, &[], &["name", "fit", "reason"]), stdout(&mut home.onecopy(&["list"])));
    assert_eq!(models.as_array().unwrap().len(), expected.len());
    for (model, (name, fit, cause)) in models.as_array().unwrap().iter().zip(expected) {
        assert_eq!([&model[0], &model[1]], [name, fit]);
        assert!(model[2].as_str().unwrap_or_default().contains(cause) && table.contains(cause), "{model}");
    }
    // Headings, nine rows, a gap and eight reasons.
    assert!(table.lines().count() == 19 && !table.contains('\x1b'), "{table}");
}

#[test]
fn the_fit_is_the_plans() {
    let (home, gpu) = (Home::with(&[]), gpu());
    home.create("tiny/latest", &[("model", &TinyModel::small().bytes()), ("params", br#"{"num_ctx":300}"#)]);
    let fit = |flags: &[&str]| listed(&home, flags, &["fit", "context", "percent_on_gpu"])[0].clone();
    assert_eq!(fit(&["--device", &gpu]), json!(["gpu", 300, null]));
    let split = fit(&["--device", &gpu, "--gpu-layers", "1", "--ctx", "512"]);
    assert_eq!([&split[0], &split[1]], [&json!("split"), &json!(512)]);
    // One of two layers, and the output.
    assert!((50..60).contains(&split[2].as_u64().unwrap()), "{split}");
    assert_eq!(fit(&["--headroom", "99.9999"])[0], "no");
    ends_with_status(2, &mut home.onecopy(&["list", "--batch", "0"]), &["batch is 0"]);
}

#[test]
fn lm_studios_folder_is_found_where_it_was_moved() {
    let home = Home::with(&[]);
    let output = succeeds(&mut home.onecopy(&["list"]));
    assert!(output.stdout.is_empty() && text(&output.stderr).contains(".lmstudio"), "{}", text(&output.stderr));

    home.write(".lmstudio-home-pointer", format!("{}\n", home.path("app").display()));
    home.write("app/models/them/pointed/tiny-Q8_0.gguf", TinyModel::small().bytes());
    assert_eq!(listed(&home, &[], &["name"]), json!([["them/pointed:Q8_0"]]));
    home.write("app/settings.json", json!({ "downloadsFolder": home.path("big disk") }).to_string());
    let loose = home.write("big disk/tiny.gguf", TinyModel::small().bytes());
    assert_eq!(listed(&home, &[], &["name"]), json!([[loose]]));
}
