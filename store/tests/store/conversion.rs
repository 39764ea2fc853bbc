//! From safetensors to GGUF. `compare_conversion.py` checks the same paths by running llama.cpp on the result.

use onecopy_loader::gguf::{FromValue, Gguf};
use onecopy_loader::quant::Format;
use onecopy_testkit::checkpoint::{Checkpoint, VOCABULARY, weights};
use onecopy_testkit::hub::{Hub, REPO};
use serde_json::{Value, json};

use crate::user::{fails, user};

/// From the `gguf` package's table of tensor names.
const NAMES: [(&str, &str); 12] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers.0.input_layernorm", "blk.0.attn_norm"),
    ("model.layers.0.post_attention_layernorm", "blk.0.ffn_norm"),
    ("model.layers.0.self_attn.q_proj", "blk.0.attn_q"),
    ("model.layers.0.self_attn.k_proj", "blk.0.attn_k"),
    ("model.layers.0.self_attn.v_proj", "blk.0.attn_v"),
    ("model.layers.0.self_attn.o_proj", "blk.0.attn_output"),
    ("model.layers.0.mlp.gate_proj", "blk.0.ffn_gate"),
    ("model.layers.0.mlp.up_proj", "blk.0.ffn_up"),
    ("model.layers.0.mlp.down_proj", "blk.0.ffn_down"),
];

pub fn convert(hub: &Hub, model: &str) -> Gguf {
    Gguf::open(user(hub).pull(model).unwrap()).unwrap()
}

#[track_caller]
pub fn key<'a, T: FromValue<'a>>(model: &'a Gguf, key: &str) -> T {
    model.header().metadata().require(key).unwrap()
}

pub fn values(model: &Gguf, name: &str) -> Vec<f32> {
    let tensor = model.header().tensor(name).unwrap();
    let (mut bytes, mut values) =
        (vec![0; tensor.bytes as usize], vec![0.0; tensor.dims.iter().product::<u64>() as usize]);
    model.read(tensor, 0, &mut bytes).unwrap();
    tensor.kind.format().unwrap().decode(&bytes, &mut values);
    values
}

/// `head_order` lists, for each row of a query or key head, the checkpoint's row that it must hold.
fn assert_weights(checkpoint: &Checkpoint, model: &Gguf, matrices: Format, head_order: [usize; 8]) {
    assert_eq!(model.header().tensors().len(), checkpoint.shapes.len());
    for (name, shape) in &checkpoint.shapes {
        let (stem, suffix) = name.rsplit_once('.').unwrap();
        let renamed = format!("{}.{suffix}", NAMES.iter().find(|(from, _)| *from == stem).unwrap().1);
        let mut expected = weights(name, shape);
        if stem.ends_with("q_proj") || stem.ends_with("k_proj") {
            let rows: Vec<_> = expected.chunks(expected.len() / shape[0]).collect();
            expected = rows.chunks(8).flat_map(|head| head_order.map(|row| head[row])).flatten().copied().collect();
        }
        assert_eq!(values(model, &renamed), expected, "{name}");
        let tensor = model.header().tensor(&renamed).unwrap();
        assert!(tensor.dims.iter().rev().map(|&size| size as usize).eq(shape.iter().copied()), "{name}");
        let format = match shape[..] {
            [_] => Format::F32,
            [_, 32] => matrices,
            _ => Format::F16,
        };
        assert_eq!(tensor.kind.format(), Some(format), "{name}");
    }
}

#[test]
fn llama_has_its_heads_interleaved_from_every_kind_of_file() {
    for (dtype, sharded, name, format) in [
        ("BF16", false, REPO, Format::Q8_0),
        ("F16", true, "acme/tiny:q8_0", Format::Q8_0),
        ("F32", true, "acme/tiny:f16", Format::F16),
    ] {
        let checkpoint = Checkpoint { dtype, sharded, ..Checkpoint::llama() };
        let checkpoint =
            checkpoint.with_biases(&[("q", 32), ("k", 16), ("v", 16), ("o", 32)]).config("attention_bias", true);
        let hub = checkpoint.hub();
        assert_weights(&checkpoint, &convert(&hub, name), format, [0, 4, 1, 5, 2, 6, 3, 7]);
    }
}

#[test]
fn qwen2_keeps_its_rows_biases_and_output() {
    let checkpoint = Checkpoint::qwen2();
    let hub = checkpoint.hub();
    let model = convert(&hub, REPO);
    assert_weights(&checkpoint, &model, Format::Q8_0, [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(key::<&str>(&model, "general.architecture"), "qwen2");
    assert_eq!(key::<u32>(&model, "qwen2.attention.head_count_kv"), 2);
    assert_eq!(key::<u32>(&model, "qwen2.context_length"), 512);
    assert_eq!(key::<f32>(&model, "qwen2.rope.freq_base"), 500_000.0);
    assert_eq!(key::<f32>(&model, "qwen2.attention.layer_norm_rms_epsilon"), 1e-5);
}

#[test]
fn a_tower_goes_into_the_file_as_llama_cpp_writes_it_into_an_mmproj() {
    let checkpoint = Checkpoint::smolvlm();
    let model = convert(&checkpoint.hub(), REPO);
    assert_eq!(model.header().tensors().len(), checkpoint.shapes.len());
    for (from, to, dims, format) in [
        ("vision_model.embeddings.patch_embedding", "v.patch_embd", &[4, 4, 3, 64][..], Format::F32),
        ("vision_model.embeddings.position_embedding", "v.position_embd", &[64, 16], Format::F32),
        ("vision_model.encoder.layers.0.self_attn.q_proj", "v.blk.0.attn_q", &[64, 64], Format::F16),
        ("vision_model.encoder.layers.0.layer_norm2", "v.blk.0.ln2", &[64], Format::F32),
        ("vision_model.encoder.layers.0.mlp.fc1", "v.blk.0.ffn_up", &[64, 96], Format::F16),
        ("connector.modality_projection.proj", "mm.model.fc", &[256, 32], Format::F16),
        ("text_model.layers.0.mlp.up_proj", "blk.0.ffn_up", &[32, 40], Format::Q8_0),
    ] {
        let (from, to) = (format!("model.{from}.weight"), format!("{to}.weight"));
        let tensor = model.header().tensor(&to).unwrap();
        assert_eq!((&tensor.dims[..], tensor.kind.format()), (dims, Some(format)), "{to}");
        assert_eq!(values(&model, &to), weights(&from, &checkpoint.shapes[&from]), "{to}");
    }
    assert_eq!(key::<&str>(&model, "general.architecture"), "llama");
    assert_eq!(key::<&str>(&model, "clip.projector_type"), "idefics3");
    assert_eq!(key::<&str>(&model, "tokenizer.chat_template"), "{{ messages[0] }}");
    assert_eq!(key::<Vec<f32>>(&model, "clip.vision.image_std"), [0.25, 0.5, 1.0]);
    for (name, size) in [("projection_dim", 32), ("preproc_image_size", 32), ("projector.scale_factor", 2)] {
        assert_eq!(key::<u32>(&model, &format!("clip.vision.{name}")), size, "{name}");
    }
}

#[test]
fn llama3_scaling_becomes_a_tensor() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    for spelling in ["rope_scaling", "rope_parameters"] {
        let hub = Checkpoint::llama().config(spelling, scaling.clone()).hub();
        // Wavelengths of 6, 167, 4443 and 118143 tokens. The third is blended: s = (8192 / 4442.883 - 1) / 3, and the
        // divisor is 1 / (s + (1 - s) / 32).
        assert_eq!(values(&convert(&hub, REPO), "rope_freqs.weight"), [1.0, 1.0, 3.292_262, 32.0]);
    }
}

#[test]
fn a_byte_level_vocabulary_keeps_its_ids_kinds_and_roles() {
    let hub = Checkpoint::llama().set("generation_config.json", "eos_token_id", json!([6, 5, 4, 3])).hub();
    let model = convert(&hub, REPO);
    let tokens: Vec<&str> = key(&model, "tokenizer.ggml.tokens");
    assert_eq!(tokens[..8], ["a", "b", "ab", "<s>", "</s>", "<|turn|>", "<tool>", "[PAD7]"]);
    assert_eq!(tokens.len(), VOCABULARY);
    assert_eq!(key::<Vec<u32>>(&model, "tokenizer.ggml.token_type")[..8], [1, 1, 1, 3, 3, 3, 4, 5]);
    assert_eq!(key::<Vec<&str>>(&model, "tokenizer.ggml.merges"), ["a b"]);
    let roles = ["bos", "eos", "eot", "eom"].map(|role| key::<u32>(&model, &format!("tokenizer.ggml.{role}_token_id")));
    assert_eq!(roles, [3, 5, 3, 4]);
    assert_eq!(key::<Vec<u32>>(&model, "tokenizer.ggml.eos_token_ids"), [5, 3, 4, 6]);
    assert!(!key::<bool>(&model, "tokenizer.ggml.add_bos_token"));
    assert_eq!(key::<&str>(&model, "tokenizer.ggml.pre"), "gpt-2");
    assert_eq!(key::<&str>(&model, "tokenizer.chat_template"), "{{ messages }}");
}

#[test]
fn newer_spellings_are_understood() {
    let template = json!({ "single": [{ "SpecialToken": { "id": "<s>" } }, { "Sequence": { "id": "A" } }] });
    let mut checkpoint = Checkpoint::llama()
        .set("tokenizer.json", "post_processor", json!({ "processors": [{ "type": "ByteLevel" }, template] }))
        .set("tokenizer.json", "model", json!({ "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": [["a", "b"]] }));
    checkpoint.other.insert("chat_template.jinja".into(), b"from the file".into());
    let hub = checkpoint.hub();
    let model = convert(&hub, REPO);
    assert!(key::<bool>(&model, "tokenizer.ggml.add_bos_token"));
    assert!(!key::<bool>(&model, "tokenizer.ggml.add_eos_token"));
    assert_eq!(key::<Vec<&str>>(&model, "tokenizer.ggml.merges"), ["a b"]);
    assert_eq!(key::<&str>(&model, "tokenizer.chat_template"), "from the file");
}

#[test]
fn a_template_for_tools_and_suppressed_tokens_are_kept() {
    let named = json!([{ "name": "default", "template": "usual" }, { "name": "tool_use", "template": "listed" }]);
    let mut checkpoint = Checkpoint::llama().set("tokenizer_config.json", "chat_template", named);
    let hub = checkpoint.hub();
    assert_eq!(key::<&str>(&convert(&hub, REPO), "tokenizer.chat_template.tool_use"), "listed");

    checkpoint.other.insert("additional_chat_templates/tool_use.jinja".into(), b"in a file".into());
    let hub = checkpoint.set("generation_config.json", "suppress_tokens", json!([1, 2])).hub();
    let model = convert(&hub, REPO);
    assert_eq!(key::<&str>(&model, "tokenizer.chat_template"), "usual");
    assert_eq!(key::<&str>(&model, "tokenizer.chat_template.tool_use"), "in a file");
    assert_eq!(key::<Vec<u32>>(&model, "tokenizer.ggml.suppress_tokens"), [1, 2]);
}

fn split(digits: &str) -> Value {
    let pattern = format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    then_bytes(
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
        false,
    )
}

fn then_bytes(first: Value, use_regex: bool) -> Value {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": use_regex });
    json!({ "type": "Sequence", "pretokenizers": [first, bytes] })
}

#[test]
fn splitters_are_recognised() {
    let digits = then_bytes(json!({ "type": "Digits", "individual_digits": true }), true);
    for (steps, expected) in [(digits, "smollm"), (split(r"\p{N}"), "qwen2"), (split(r"\p{N}{1,3}"), "llama-bpe")] {
        let hub = Checkpoint::llama().set("tokenizer.json", "pre_tokenizer", steps).hub();
        assert_eq!(key::<&str>(&convert(&hub, REPO), "tokenizer.ggml.pre"), expected);
    }
}

#[test]
fn a_sentencepiece_vocabulary_keeps_its_scores() {
    let added = json!({ "0": { "content": "<unk>", "special": true }, "260": { "content": "<end>", "special": true } });
    let checkpoint = Checkpoint::llama()
        .with_sentencepiece(2)
        .set("tokenizer_config.json", "added_tokens_decoder", added)
        .set("tokenizer_config.json", "bos_token", "<s>")
        .set("added_tokens.json", "<pad>", VOCABULARY);
    let hub = checkpoint.hub();
    let model = convert(&hub, REPO);
    assert_eq!(key::<&str>(&model, "tokenizer.ggml.model"), "llama");
    assert_eq!(key::<Vec<&str>>(&model, "tokenizer.ggml.tokens")[258..262], ["<0xFF>", "▁a", "<end>", "[PAD261]"]);
    let kinds: Vec<u32> = key(&model, "tokenizer.ggml.token_type");
    assert_eq!((&kinds[..4], &kinds[258..262]), (&[2, 3, 3, 6][..], &[6, 1, 3, 5][..]));
    assert_eq!(key::<Vec<f32>>(&model, "tokenizer.ggml.scores")[259], -1.5);
    assert_eq!(key::<u32>(&model, "tokenizer.ggml.bos_token_id"), 1);
    assert!(
        key::<bool>(&model, "tokenizer.ggml.add_bos_token") && key::<bool>(&model, "tokenizer.ggml.add_space_prefix")
    );
}

#[test]
fn what_is_unsupported_is_named_before_the_weights_are_downloaded() {
    let llama = Checkpoint::llama;
    let tokenizer = |key, value| llama().set("tokenizer.json", key, value);
    for (checkpoint, expected) in [
        (Checkpoint::smolvlm().set("preprocessor_config.json", "resample", 3), "an image processor with resample = 3"),
        (Checkpoint::smolvlm().config("scale_factor", 3), "4 patches a side do not join by 3"),
        (llama().config("model_type", "gemma3\u{9b}"), "model type \"gemma3"),
        (llama().config("architectures", json!(["LlamaForSequenceClassification"])), "LlamaForSequenceClassification"),
        (llama().config("quantization_config", json!({ "quant_method": "awq" })), "awq"),
        (llama().config("hidden_act", "gelu"), "hidden_act = \"gelu\""),
        (llama().config("partial_rotary_factor", 0.5), "partial_rotary_factor = 0.5"),
        (llama().config("rope_scaling", json!({ "type": "yarn" })), "RoPE scaling of type \"yarn\""),
        (llama().config("rope_scaling", json!({ "type": "llama3" })), "llama3 RoPE scaling is incomplete"),
        (Checkpoint::qwen2().config("use_sliding_window", true), "use_sliding_window"),
        (llama().config("num_attention_heads", 0), "num_attention_heads is 0"),
        (llama().config("vocab_size", u32::MAX), "vocab_size is 4294967295"),
        (llama().config("head_dim", u32::MAX - 1), "are impossible"),
        (llama().config("hidden_size", 64), "shape [264, 32], but config.json implies [264, 64]"),
        (llama().config("num_hidden_layers", 2_000_000), "no tensor model.layers.1.input_layernorm.weight"),
        (llama().config("tie_word_embeddings", false), "no tensor lm_head.weight"),
        (llama().with_biases(&[("q", 32)]), "the tensor \"model.layers.0.self_attn.q_proj.bias\""),
        (Checkpoint { dtype: "I32", ..llama() }, "of type \"I32\""),
        (tokenizer("pre_tokenizer", split(r"\p{N}+")), "with the pre_tokenizer"),
        (tokenizer("pre_tokenizer", Value::Null), "nor a tokenizer.model"),
        (tokenizer("normalizer", json!({ "type": "Lowercase" })), "Lowercase"),
        (tokenizer("model", json!({ "type": "Unigram", "vocab": [["a", 0.0]] })), "Unigram"),
        (tokenizer("model", json!({ "vocab": { "a": 264 } })), "id 264, but the model has only 264 tokens"),
        (llama().with_sentencepiece(1), "not of the BPE type"),
    ] {
        let hub = checkpoint.hub();
        fails(user(&hub).pull(REPO), expected);
        assert!(!hub.ranges().contains(&String::new()), "{expected}");
    }
    fails(user(&llama().hub()).pull("acme/tiny:Q4_K_M"), "convert to Q8_0 or F16");
    fails(user(&Hub::new([("pytorch_model.bin", vec![0])])).pull(REPO), "neither GGUF files nor model.safetensors");
}

#[test]
fn damaged_files_are_refused() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 7] = [
        ("model.safetensors", |file| file.truncate(4), "is truncated"),
        ("model.safetensors", |file| file[..8].fill(0xff), "not a safetensors file"),
        ("model.safetensors", |file| file[8] = 0x1b, "model.safetensors is damaged"),
        ("model.safetensors", |file| file.truncate(file.len() - 1), "passes the end of the file"),
        ("model.safetensors", |file| file.last_chunk_mut::<2>().unwrap().fill(0xff), "holds the weight NaN"),
        ("tokenizer.model", |file| file.truncate(100), "not a SentencePiece model"),
        ("config.json", Vec::clear, "config.json is damaged"),
    ];
    for (name, damage, expected) in cases {
        let mut files = Checkpoint::llama().with_sentencepiece(2).files();
        damage(files.get_mut(name).unwrap());
        let hub = Hub::new(files);
        fails(user(&hub).pull(REPO), expected);
        assert!(hub.stored(".gguf").is_empty() && hub.stored(".incomplete").is_empty());
    }
}

#[test]
fn small_files_are_checked_too() {
    let hub = Checkpoint::llama().hub();
    hub.tamper(|request, reply| {
        if request.target == "/content/config.json" {
            reply.body = String::from_utf8_lossy(&reply.body).replace("512", "511").into();
        }
    });
    fails(user(&hub).pull(REPO), "config.json: what arrived does not have the hash");
    hub.behave();
    assert_eq!(key::<u32>(&convert(&hub, REPO), "llama.context_length"), 512);
}

#[test]
fn a_normalizer_that_the_splitter_does_not_imply_is_recorded() {
    let nfc = |checkpoint: Checkpoint, normalizer: Value| {
        let model = convert(&checkpoint.set("tokenizer.json", "normalizer", normalizer).hub(), REPO);
        model.header().metadata().get::<bool>("onecopy.tokenizer.nfc").unwrap()
    };
    let both = |pattern| {
        let checkpoint = || Checkpoint::llama().set("tokenizer.json", "pre_tokenizer", split(pattern));
        [json!({"type": "NFC"}), Value::Null].map(|normalizer| nfc(checkpoint(), normalizer))
    };
    // The splitters of Llama 3 and of Qwen2.
    assert_eq!([r"\p{N}{1,3}", r"\p{N}"].map(both), [[Some(true), None], [None, Some(false)]]);
}
