//! Converting embedding models and rerankers. `compare_encoders.py` checks them by running llama.cpp on the result.

use onecopy_loader::Tokenizer;
use onecopy_loader::gguf::Gguf;
use onecopy_loader::quant::Format;
use onecopy_testkit::checkpoint::{Checkpoint, HIDDEN, WIDTH, weights};
use onecopy_testkit::hub::REPO;
use serde_json::{Value, json};

use crate::conversion::{convert, key, values};
use crate::user::{fails, user};

/// How each module's name ends, and its name in the `gguf` package's table. The first row that fits is used.
const NAMES: &str = "word_embeddings token_embd, position_embeddings position_embd, token_type_embeddings token_types,
    embeddings.LayerNorm token_embd_norm, emb_ln token_embd_norm, query attn_q, key attn_k, value attn_v, Wqkv attn_qkv,
    attention.output.dense attn_output, attn.out_proj attn_output, attention.output.LayerNorm attn_output_norm,
    norm1 attn_output_norm, intermediate.dense ffn_up, fc11 ffn_up, fc12 ffn_gate, output.dense ffn_down, fc2 ffn_down,
    output.LayerNorm layer_output_norm, norm2 layer_output_norm, pooler.dense cls, classifier.dense cls,
    classifier cls.output, classifier.out_proj cls.output, embed_tokens token_embd, input_layernorm attn_norm,
    q_proj attn_q, k_proj attn_k, v_proj attn_v, o_proj attn_output, q_norm attn_q_norm, k_norm attn_k_norm,
    post_attention_layernorm post_attention_norm, pre_feedforward_layernorm ffn_norm, gate_proj ffn_gate, up_proj ffn_up,
    down_proj ffn_down, post_feedforward_layernorm post_ffw_norm, norm output_norm, 2_Dense/linear dense_2,
    3_Dense/linear dense_3";

/// Converts the checkpoint, and requires each of its tensors as `change` makes it, under its GGUF name.
fn converted(checkpoint: &Checkpoint, change: impl Fn(&str, &mut Vec<f32>)) -> Gguf {
    let model = convert(&checkpoint.hub(), REPO);
    assert_eq!(model.header().tensors().len(), checkpoint.shapes.len());
    for (name, shape) in &checkpoint.shapes {
        let (stem, suffix) = name.rsplit_once('.').unwrap();
        let mut rows = NAMES.split(',').map(|row| row.trim().split_once(' ').unwrap());
        let (_, module) = rows.find(|(end, _)| stem.ends_with(end)).unwrap();
        let block = if name.contains(".0.") { "blk.0." } else { "" };
        let mut expected = weights(name, shape);
        change(module, &mut expected);
        assert_eq!(values(&model, &format!("{block}{module}.{suffix}")), expected, "{name}");
    }
    model
}

fn tokenizer(model: &Gguf) -> Tokenizer {
    Tokenizer::new(model.header().metadata()).unwrap()
}

#[test]
fn bert_keeps_its_tensors_and_marks_the_first_pieces_of_words() {
    let model = converted(&Checkpoint::bert(), |_, _| {});
    assert_eq!(key::<&str>(&model, "general.architecture"), "bert");
    assert!(!key::<bool>(&model, "bert.attention.causal"));
    assert_eq!(key::<f32>(&model, "bert.attention.layer_norm_epsilon"), 1e-7);
    let counts = ["bert.context_length", "bert.pooling_type", "tokenizer.ggml.token_type_count"];
    assert_eq!(counts.map(|name| key::<u32>(&model, name)), [16, 1, 2]);
    assert_eq!(key::<Vec<&str>>(&model, "tokenizer.ggml.tokens")[..5], ["[UNK]", "[CLS]", "[SEP]", "▁a", "b"]);
    assert_eq!(tokenizer(&model).encode_for_embedding("Ab b"), [1, 3, 4, 0, 2]);
    for name in ["position_embd.weight", "token_types.weight"] {
        assert_eq!(model.header().tensor(name).unwrap().kind.format(), Some(Format::F32));
    }
}

#[test]
fn a_cased_bert_with_old_names_and_unused_heads_is_understood() {
    let mut checkpoint = Checkpoint::bert()
        .with_biased("pooler.dense", &[WIDTH, WIDTH])
        .with_biased("cls.seq_relationship", &[2, WIDTH])
        .set("tokenizer_config.json", "do_lower_case", false);
    let old =
        |name: String| format!("bert.{name}").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
    checkpoint.shapes = checkpoint.shapes.into_iter().map(|(name, shape)| (old(name), shape)).collect();
    checkpoint.shapes.insert("bert.embeddings.position_ids".into(), vec![1, 16]);
    let model = convert(&checkpoint.hub(), REPO);
    assert_eq!(model.header().tensors().len(), Checkpoint::bert().shapes.len());
    assert_eq!(values(&model, "token_embd_norm.bias"), weights("bert.embeddings.LayerNorm.beta", &[WIDTH]));
    assert_eq!(tokenizer(&model).encode_plain("Ab ab"), [0, 3, 4]);
}

#[test]
fn a_cross_encoder_keeps_its_pooler_and_its_classifier() {
    let model = converted(&Checkpoint::bert().classifying(), |_, _| {});
    assert_eq!(key::<u32>(&model, "bert.pooling_type"), 4);
    assert_eq!(key::<Vec<&str>>(&model, "bert.classifier.output_labels"), ["LABEL_0"]);
    assert_eq!(tokenizer(&model).encode_pair("a", "ab").tokens, [1, 3, 2, 3, 4, 2]);
}

#[test]
fn xlm_roberta_loses_the_positions_and_the_type_that_it_never_uses() {
    let model = converted(&Checkpoint::xlm_roberta().classifying(), |module, weights| match module {
        "position_embd" => drop(weights.drain(..2 * WIDTH)),
        "token_types" => weights.truncate(WIDTH),
        _ => {}
    });
    let counts = ["bert.context_length", "tokenizer.ggml.token_type_count"];
    assert_eq!(counts.map(|name| key::<u32>(&model, name)), [14, 1]);
    assert_eq!(key::<Vec<f32>>(&model, "tokenizer.ggml.scores")[4..7], [-1.5, -1.0, -2.25]);
    assert_eq!(tokenizer(&model).encode_pair("a  aa", "b").tokens, [0, 6, 6, 5, 2, 2, 4, 3, 2]);
}

#[test]
fn a_charsmap_becomes_bytes() {
    let normalizer = json!({ "type": "Precompiled", "precompiled_charsmap": "BAAAAP8AAAA=" });
    let model = convert(&Checkpoint::xlm_roberta().set("tokenizer.json", "normalizer", normalizer).hub(), REPO);
    assert_eq!(key::<Vec<u32>>(&model, "tokenizer.ggml.precompiled_charsmap"), [4, 0, 0, 0, 255, 0, 0, 0]);
    assert!(!key::<bool>(&model, "tokenizer.ggml.remove_extra_whitespaces"));
}

#[test]
fn nomic_has_the_context_that_it_was_trained_for() {
    let model = converted(&Checkpoint::nomic(), |_, _| {});
    assert_eq!(key::<u32>(&model, "nomic-bert.context_length"), 1024);
    let numbers = ["nomic-bert.rope.freq_base", "nomic-bert.attention.layer_norm_epsilon"];
    assert_eq!(numbers.map(|name| key::<f32>(&model, name)), [500.0, 1e-7]);
}

#[test]
fn gemma_has_whole_gains_and_its_dense_modules() {
    let model = converted(&Checkpoint::gemma(), |module, weights| {
        weights.iter_mut().filter(|_| module.ends_with("norm")).for_each(|gain| *gain += 1.0);
    });
    let names =
        "attention.sliding_window rope.freq_base rope.freq_base_swa dense_2_feat_out dense_3_feat_in dense_3_feat_out";
    let numbers = Vec::from_iter(names.split(' ').map(|name| key::<f32>(&model, &format!("gemma-embedding.{name}"))));
    assert_eq!(numbers, [16.0, 500_000.0, 100.0, 40.0, 40.0, 32.0]);
}

#[test]
fn qwen3_embeds_at_the_token_that_its_tokenizer_appends() {
    let frame = json!({ "single": [{ "Sequence": { "id": "A" } }, { "SpecialToken": { "id": "</s>" } }] });
    let checkpoint = Checkpoint::qwen3().set("tokenizer.json", "post_processor", frame);
    let chat = convert(&checkpoint.hub(), REPO);
    assert_eq!(chat.header().metadata().get::<u32>("qwen3.pooling_type").unwrap(), None);
    assert_eq!(values(&chat, "blk.0.attn_k_norm.weight"), weights("model.layers.0.self_attn.k_norm.weight", &[8]));

    let checkpoint = checkpoint.with_modules(&["Pooling"]).set("1_Pooling/config.json", "pooling_mode", "lasttoken");
    let model = convert(&checkpoint.hub(), REPO);
    assert_eq!(key::<u32>(&model, "qwen3.pooling_type"), 3);
    assert_eq!(tokenizer(&model).encode_for_embedding("ab"), [2, 4]);
}

#[test]
fn qwen3s_reranker_is_scored_by_the_rows_of_yes_and_no() {
    let vocabulary = json!({ "vocab": { "no": 0, "a": 1, "yes": 2 }, "merges": [] });
    let checkpoint = Checkpoint::qwen3().set("tokenizer.json", "model", vocabulary);
    let hub = Checkpoint::qwen3().hub();
    let snapshot = hub.cache().with_file_name("models--acme--Qwen3-Reranker").join("snapshots").join("0".repeat(40));
    std::fs::create_dir_all(&snapshot).unwrap();
    checkpoint.files().into_iter().for_each(|(name, bytes)| std::fs::write(snapshot.join(name), bytes).unwrap());
    let model = Gguf::open(user(&hub).set("HF_HUB_OFFLINE", "1").pull("acme/Qwen3-Reranker").unwrap()).unwrap();
    let table = values(&model, "token_embd.weight");
    assert_eq!(values(&model, "cls.output.weight"), [&table[2 * WIDTH..3 * WIDTH], &table[..WIDTH]].concat());
    assert_eq!(key::<u32>(&model, "qwen3.pooling_type"), 4);
    assert!(key::<&str>(&model, "tokenizer.chat_template.rerank").contains("<Query>: {query}\n<Document>: {document}"));
}

#[test]
fn a_default_prompt_is_mentioned() {
    let file = "config_sentence_transformers.json";
    let hub =
        Checkpoint::bert().set(file, "prompts", json!({ "q": "query: " })).set(file, "default_prompt_name", "q").hub();
    let user = user(&hub);
    user.pull(REPO).unwrap();
    assert!(user.notices.borrow().iter().any(|line| line.contains("put \"query: \" before")));
}

#[test]
fn what_would_change_the_arithmetic_is_named_before_the_weights_are_downloaded() {
    let (bert, roberta, gemma) = (Checkpoint::bert, Checkpoint::xlm_roberta, Checkpoint::gemma);
    let pooling = |key, value: Value| bert().set("1_Pooling/config.json", key, value);
    let without = |file| {
        let mut checkpoint = bert();
        checkpoint.json.remove(file);
        checkpoint
    };
    let damaged = json!({ "type": "Precompiled", "precompiled_charsmap": "AAAA" });
    let word = json!({ "5": { "content": "word" } });
    let frame = json!({ "type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2] });
    for (checkpoint, expected) in [
        (bert().config("hidden_act", "relu"), "hidden_act = \"relu\""),
        (bert().config("position_embedding_type", "relative_key"), "relative_key"),
        (bert().config("architectures", json!(["BertForTokenClassification"])), "BertForTokenClassification"),
        (bert().config("num_attention_heads", 5), "do not make a width of 32"),
        (roberta().config("pad_token_id", 15), "it has no positions"),
        (bert().with_biased("linear", &[8, WIDTH]), "the tensor \"linear.bias\""),
        (bert().with_biased("bert.embeddings.LayerNorm", &[WIDTH]), "under two names"),
        (without("modules.json"), "no modules.json"),
        (without("tokenizer.json"), "no tokenizer.json"),
        (bert().with_modules(&["Pooling", "Dense"]), "2_Dense:sentence_transformers.models.Dense"),
        (pooling("pooling_mode_max_tokens", true.into()), "pooling_mode_max_tokens"),
        (pooling("pooling_mode", json!(["weightedmean"])), "weightedmean"),
        (pooling("include_prompt", false.into()), "include_prompt = false"),
        (bert().classifying().config("id2label", json!({ "0": "bad", "1": "good" })), "several labels"),
        (bert().set("tokenizer.json", "normalizer", json!({ "type": "NFKC" })), "NFKC"),
        (bert().set("tokenizer.json", "post_processor", Value::Null), "before and after each text"),
        (bert().set("tokenizer_config.json", "tokenize_chinese_chars", false), "tokenize_chinese_chars = false"),
        (bert().set("tokenizer_config.json", "added_tokens_decoder", word), "the added word \"word\""),
        (roberta().set("tokenizer.json", "normalizer", json!({ "type": "Lowercase" })), "Lowercase"),
        (roberta().set("tokenizer.json", "pre_tokenizer", json!({ "type": "Whitespace" })), "Whitespace"),
        (roberta().set("tokenizer.json", "normalizer", damaged), "trie of the wrong size"),
        (roberta().set("sentence_bert_config.json", "do_lower_case", true), "do_lower_case"),
        (roberta().classifying().set("tokenizer.json", "post_processor", frame), "\"<s> A </s> B:1 </s>:1\""),
        (Checkpoint::nomic().config("moe_every_n_layers", 2), "moe_every_n_layers = 2"),
        (Checkpoint::nomic().config("rope_parameters", json!({ "rope_type": "yarn" })), "yarn"),
        (gemma().config("use_bidirectional_attention", false), "a bidirectional gemma3_text"),
        (gemma().config("query_pre_attn_scalar", 16), "query_pre_attn_scalar = 16"),
        (gemma().config("layer_types", json!(["full_attention"])), "five layers of every six"),
        (gemma().set("3_Dense/config.json", "activation_function", "Tanh"), "a Dense module with activation_function"),
        (gemma().with_biased("2_Dense/linear", &[HIDDEN, WIDTH]), "the tensor \"2_Dense/linear.bias\""),
    ] {
        let hub = checkpoint.hub();
        fails(user(&hub).pull(REPO), expected);
        assert!(hub.stored(".safetensors").is_empty(), "{expected}");
    }
}
