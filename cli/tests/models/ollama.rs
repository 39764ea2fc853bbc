//! Models by their names in Ollama's store.

use onecopy_testkit::home::{Home, LIBRARY};
use onecopy_testkit::tiny::{TinyModel, shards};
use serde_json::json;

use crate::support::{AtHome, fails, json, stdout, succeeds, text};

/// A model that `inspect` tells from others.
fn named(name: &str) -> Vec<u8> {
    let mut tiny = TinyModel::small();
    tiny.metadata.set("general.name", name);
    tiny.bytes()
}

#[test]
fn each_form_of_a_name_finds_its_model_and_nothing_is_written() {
    let home = Home::with(&[]);
    let places = [
        (format!("{LIBRARY}/tiny3.2/latest"), &["tiny3.2", "Tiny3.2:LATEST", "ollama.com/library/tiny3.2"][..]),
        (format!("{LIBRARY}/tiny3.2/1b-q4_K_M"), &["tiny3.2:1b-q4_k_m", "library/tiny3.2:1b-q4_K_M"]),
        ("manifests/registry.ollama.ai/Me/tiny/1b".into(), &["me/tiny:1b"]),
        ("manifests/hf.co/acme/Tiny-GGUF/Q8_0".into(), &["hf.co/acme/Tiny-GGUF:q8_0"]),
        ("manifests-v2/ollama.com/library/moved/latest".into(), &["moved", "registry.ollama.ai/library/moved"]),
    ];
    home.create("moved/latest", &[("model", &named("left behind by a migration"))]);
    places.iter().for_each(|(place, _)| home.name(place, &home.manifest(&[("model", &named(place))])));
    let before = home.state();
    for (place, names) in &places {
        for name in *names {
            assert_eq!(json(&mut home.onecopy(&["inspect", name]))["metadata"]["general.name"], *place);
        }
    }
    succeeds(home.onecopy(&["run", "tiny3.2", "Hi", "-n", "1"]).env_remove("OLLAMA_MODELS"));
    assert_eq!(home.state(), before);
}

#[test]
fn stored_settings_act_as_flags_would_and_flags_override_them() {
    let (home, model) = (Home::with(&[]), TinyModel::small().bytes());
    home.write("plain.gguf", &model);
    let parameters = json!({
        "temperature": 1.5, "top_k": 30, "top_p": 0.5, "min_p": 0.25, "repeat_penalty": 3, "presence_penalty": 0.5,
        "frequency_penalty": 0.125, "repeat_last_n": 9, "seed": 4, "num_predict": 30, "num_ctx": 300,
    });
    let messages = br#"[{"role":"user","content":"One?"},{"role":"assistant","content":"Two."}]"#;
    let parameters = parameters.to_string();
    let layers =
        [("model", &model[..]), ("system", b"Be brief."), ("params", parameters.as_bytes()), ("messages", messages)];
    home.create("tiny/latest", &layers);
    let plain = |system: &str, last: &str| {
        let prompt = format!("[system]{system}[user]One?[assistant]Two.[user]Hi>");
        let flags = "--top-k 30 --top-p 0.5 --min-p 0.25 --repeat-penalty 3 --presence-penalty 0.5 \
                     --frequency-penalty 0.125 --repeat-last-n 9";
        stdout(home.onecopy(&["run", "plain.gguf", &prompt, "--raw"]).args(flags.split(' ')).args(last.split(' ')))
    };
    let stored = stdout(&mut home.onecopy(&["run", "tiny", "Hi"]));
    assert_eq!(stored, plain("Be brief.", "--temp 1.5 --seed 4 -n 30"));
    let overridden = "--temp 0.5 --seed 8 -n 12";
    let answer = stdout(home.onecopy(&["run", "tiny", "Hi", "--system", "Be long."]).args(overridden.split(' ')));
    assert_eq!(answer, plain("Be long.", overridden));

    assert_eq!(json(&mut home.onecopy(&["plan", "tiny"]))["context"], 300);
    assert_eq!(json(&mut home.onecopy(&["plan", "tiny", "--ctx", "512"]))["context"], 512);
    fails(&mut home.onecopy(&["run", "tiny", &"x".repeat(300)]), &["holds 300"]);

    let stop = stored.chars().skip(3).find(char::is_ascii_alphanumeric).unwrap();
    let parameters = parameters.replacen('{', &format!(r#"{{"stop":["","{stop}"],"#), 1);
    home.create("tiny/stops", &[layers[0], layers[1], ("params", parameters.as_bytes()), layers[3]]);
    let stopped = stdout(&mut home.onecopy(&["run", "tiny:stops", "Hi"]));
    assert_eq!(stopped.trim_end(), stored[..stored.find(stop).unwrap()].trim_end());
}

#[test]
fn a_stored_template_is_obeyed_unless_a_flag_gives_another() {
    let (home, model) = (Home::with(&[]), TinyModel::small().bytes());
    home.create("custom/latest", &[("model", &model), ("template", b"Q: {{ .Prompt }} A:")]);
    home.create("broken/latest", &[("model", &model), ("template", b"{{ if }}")]);
    let run = |args: &[&str]| stdout(home.onecopy(&["run", "--temp", "0", "-n", "8"]).args(args));
    let expected = run(&["broken", "--raw", "Q: Hi A:"]);
    assert_eq!(run(&["custom", "Hi"]), expected);
    fails(&mut home.onecopy(&["run", "broken", "Hi"]), &["TEMPLATE", "--chat-template"]);
    assert_ne!(run(&["broken", "Hi", "--chat-template", "chatml"]), expected);
}

#[test]
fn what_is_not_used_is_said() {
    let home = Home::with(&[]);
    let mut tiny = TinyModel::small();
    tiny.metadata.set("llama.context_length", 256_u32);
    let parameters =
        br#"{"num_gpu":9,"mirostat":2,"top_p":7,"num_ctx":999,"num_predict":-1,"seed":-1,"repeat_last_n":-1}"#;
    let others = [("projector", &b"x"[..]), ("projector", b"y"), ("license", b"x"), ("hologram", b"x")];
    home.create("tiny/latest", &[&[("model", &tiny.bytes()[..]), ("params", parameters)], &others[..]].concat());
    let said =
        |flags: &[&str]| text(&succeeds(home.onecopy(&["run", "tiny", "Hi", "-n", "1"]).args(flags)).stderr).to_owned();
    let (quiet, verbose) = (said(&[]), said(&["--verbose"]));
    for words in ["num_gpu, mirostat", "2 projectors", "999 is shortened to the model's 256"] {
        assert!(verbose.contains(words) && !quiet.contains(words), "{words}: {verbose}");
    }
    assert!(quiet.contains("stored top_p is not used") && quiet.contains("\"hologram\""), "{quiet}");
    assert_eq!(
        json(&mut home.onecopy(&["inspect", "tiny"]))["settings"],
        json!({"repeat_last_n": 1 << 22, "context": 256})
    );
}

#[test]
fn shards_give_the_whole_files_answer_from_a_folder_or_the_store() {
    let (home, [first, second]) = (Home::with(&[]), shards(TinyModel::small()));
    home.write("whole.gguf", TinyModel::small().bytes());
    home.write("tiny-00001-of-00002.gguf", &first);
    home.write("tiny-00002-of-00002.gguf", &second);
    home.create("tiny/latest", &[("model", &second), ("model", &first)]);
    let logits = |model| {
        succeeds(&mut home.onecopy(&["run", model, "Hi", "-n", "0", "--save-logits", "logits"]));
        std::fs::read(home.path("logits")).unwrap()
    };
    assert!(["tiny-00002-of-00002.gguf", "tiny"].map(logits) == [logits("whole.gguf"), logits("whole.gguf")]);
}

#[test]
fn of_a_list_of_manifests_the_gguf_one_that_was_pulled_is_used() {
    let home = Home::with(&[]);
    let listed = |runner: &str, layers: &[(&str, &[u8])]| json!({ "runner": runner, "digest": home.blob(home.manifest(layers).to_string().as_bytes()) });
    let absent = json!({ "runner": "llamacpp", "digest": format!("sha256:{}", "0".repeat(64)) });
    let (mlx, ggml) = (listed("mlx", &[("tensor", b"x")]), listed("ggml", &[("model", &named("ggml"))]));
    home.name("manifests-v2/ollama.com/library/tiny/latest", &json!({ "manifests": [mlx, absent, ggml] }));
    home.name("manifests-v2/ollama.com/library/tiny/mlx", &json!({ "manifests": [absent, mlx] }));
    assert_eq!(json(&mut home.onecopy(&["inspect", "tiny"]))["metadata"]["general.name"], "ggml");
    fails(&mut home.onecopy(&["inspect", "tiny:mlx"]), &["safetensors"]);
}

#[test]
fn models_that_cannot_be_honoured_are_refused_by_name() {
    let (home, model) = (Home::with(&[]), TinyModel::small().bytes());
    for (layer, cause) in [
        (("adapter", &b"x"[..]), "adapter"),
        (("params", b"{"), "its parameters"),
        (("params", br#"{"temperature":"warm"}"#), "temperature should be a number"),
        (("params", br#"{"stop":[1]}"#), "stop should be a list of strings"),
        (("system", b"\xff"), "not UTF-8"),
        (("messages", br#"[{"role":"\u001b[2J"}]"#), "role"),
        (("model", b"GGUF"), "is not a shard"),
    ] {
        home.create("tiny/latest", &[("model", &model), layer]);
        assert!(!fails(&mut home.onecopy(&["run", "tiny", "Hi"]), &["\"tiny\"", cause]).contains('\x1b'));
    }
    home.name(&format!("{LIBRARY}/tiny/cloud"), &json!({ "schemaVersion": 2, "layers": null }));
    fails(&mut home.onecopy(&["run", "tiny:cloud", "Hi"]), &["no weights"]);
    home.create("tiny/latest", &[("model", &model)]);
    std::fs::remove_dir_all(home.path(".ollama/models/blobs")).unwrap();
    fails(&mut home.onecopy(&["run", "tiny", "Hi"]), &["sha256-", "is missing"]);
}

#[test]
fn neither_a_name_nor_a_digest_leads_out_of_the_store() {
    let (home, model) = (Home::with(&[]), TinyModel::small().bytes());
    let mut manifest = home.manifest(&[("model", &model)]);
    home.name(&format!("{LIBRARY}/tiny/latest"), &manifest);
    home.write("outside/latest", manifest.to_string());
    for name in ["../../../outside", "../../../outside:latest", "tiny:../../../../../../outside/latest", "tiny:.."] {
        fails(&mut home.onecopy(&["inspect", name]), &["no such file"]);
    }
    let outside = home.write("outside/model", &model);
    std::fs::create_dir(home.path(".ollama/models/blobs/sha256-")).unwrap();
    for digest in [outside.to_str().unwrap(), "../../../outside/model", "sha256:/../../../../outside/model", ""] {
        manifest["layers"][0]["digest"] = digest.into();
        home.name(&format!("{LIBRARY}/tiny/latest"), &manifest);
        fails(&mut home.onecopy(&["inspect", "tiny"]), &["for a digest"]);
    }
}

#[test]
fn an_unknown_name_is_told_what_there_is() {
    let home = Home::with(&[]);
    let store = home.path(".ollama/models").display().to_string();
    fails(&mut home.onecopy(&["run", "tiny", "Hi"]), &["no Ollama store", &store, "OLLAMA_MODELS"]);
    ["tiny2/1b", "tiny2/3b", "tiny2.5/1b"].iter().for_each(|model| home.create(model, &[]));
    home.name("manifests/registry.ollama.ai/me/mine/1b", &json!({}));
    let said = fails(&mut home.onecopy(&["run", "tiny2", "Hi"]), &[&store]);
    assert!(said.ends_with("has tiny2:1b, tiny2:3b\n"), "{said}");
    fails(&mut home.onecopy(&["run", "tiny", "Hi"]), &["tiny2.5:1b", "tiny2:3b"]);
    fails(&mut home.onecopy(&["run", "huge:70b", "Hi"]), &[&store, "not asked for huge:70b"]);
    fails(&mut home.onecopy(&["run", "me/mine", "Hi"]), &["not in the cache", "has me/mine:1b"]);
}
