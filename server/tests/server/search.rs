//! Encoders' embeddings and reranking. The shapes are those of llama-server, Jina and Text Embeddings Inference.

use onecopy::diagnostics::Shape;
use onecopy::{Format, Gguf, Model, Options};
use onecopy_testkit::client::merged;
use onecopy_testkit::tiny::{TINY, TinyModel};
use serde_json::{Value, json};

use crate::running::{Server, as_usual};

const DOCUMENTS: [&str; 4] = ["one", "two and", "three", ""];

/// It reads 32 tokens. A text has a token for each byte, and three more.
fn tiny(family: &'static str, ranks: bool) -> Vec<u8> {
    let mut shape = Shape::LLAMA_1B;
    (shape.family, shape.ranks, shape.format, shape.richer_format) = (family, ranks, Format::F16, Format::F16);
    (shape.layers, shape.width, shape.hidden, shape.heads, shape.kv_heads, shape.context) = (1, 64, 64, 1, 1, 32);
    let mut tiny = TinyModel::of(&shape);
    tiny.metadata.set("tokenizer.ggml.add_eos_token", true).set("tokenizer.ggml.add_sep_token", false);
    tiny.bytes()
}

/// The library's scores of [`DOCUMENTS`], the best first, each with its index.
fn ranked(file: &[u8]) -> Vec<(usize, f64)> {
    let file = Gguf::from_bytes(file.to_vec()).unwrap();
    let model = Model::load(file, &Options::default(), |_| std::ops::ControlFlow::Continue(())).unwrap();
    let mut ranked = Vec::from_iter(model.rerank("q", &DOCUMENTS).unwrap().into_iter().map(f64::from).enumerate());
    ranked.sort_by(|one, other| other.1.total_cmp(&one.1));
    ranked
}

#[track_caller]
fn assert_scores(results: &Value, name: &str, expected: &[(usize, f64)]) {
    assert_eq!(results.as_array().unwrap().len(), expected.len());
    for (result, &(index, score)) in results.as_array().unwrap().iter().zip(expected) {
        assert!(result["index"] == index && (result[name].as_f64().unwrap() - score).abs() < 1e-6, "{results}");
    }
}

#[test]
fn documents_are_ranked_in_each_clients_form() {
    let file = tiny("bert", true);
    let (server, expected) = (Server::with(&[("tiny", &file)], as_usual), ranked(&file));
    let request = json!({ "query": "q", "documents": DOCUMENTS });
    for path in ["/v1/rerank", "/rerank", "/v1/reranking", "/reranking", "/v2/rerank"] {
        assert_scores(&server.ask(path, request.clone())["results"], "relevance_score", &expected);
    }
    let objects = DOCUMENTS.map(|text| json!({ "text": text }));
    let best =
        server.ask("/v1/rerank", json!({ "query": "q", "documents": objects, "top_n": 2, "return_documents": true }));
    assert_scores(&best["results"], "relevance_score", &expected[..2]);
    assert_eq!(best["results"][1]["document"], objects[expected[1].0]);
    let plain = server.ask("/rerank", json!({ "query": "q", "texts": DOCUMENTS, "return_text": true }));
    assert_scores(&plain, "score", &expected);
    assert_eq!(plain[0]["text"], DOCUMENTS[expected[0].0]);
    assert_eq!(server.ask("/rerank", json!({ "query": "q", "documents": [] }))["results"], json!([]));
    assert_eq!(server.ask("/api/show", json!({}))["capabilities"], json!(["rerank"]));
}

#[test]
fn a_reranker_that_says_yes_or_no_gives_a_probability() {
    let file = tiny("qwen3", true);
    let (server, raw) = (Server::with(&[("tiny", &file)], as_usual), ranked(&file));
    let request = json!({ "query": "q", "documents": DOCUMENTS });
    let probabilities = Vec::from_iter(raw.iter().map(|&(index, odds)| (index, odds.exp() / (odds.exp() + 1.0))));
    assert_scores(&server.ask("/v1/rerank", request.clone())["results"], "relevance_score", &probabilities);
    assert_scores(
        &server.ask("/v1/rerank", merged(request, json!({ "raw_scores": true })))["results"],
        "relevance_score",
        &raw,
    );
}

#[test]
fn what_is_too_long_is_refused_with_its_remedy_or_cut_before_its_last_marker() {
    let models = [("tiny", &tiny("bert", false)[..]), ("ranker", &tiny("bert", true))];
    // A context that is set for the models that chat does not keep an encoder from loading.
    let server = Server::with(&models, |setup| setup.options.context = Some(4096));
    let long = json!({ "model": "tiny", "input": "a".repeat(40) });
    let remedy =
        r#"43 tokens > 32 maximum; it exceeds the available context size, so shorten it, or set "truncate": true"#;
    server.post("/v1/embeddings", long.clone()).fails_as_openai(400, remedy);
    let cut = server.ask("/v1/embeddings", merged(long, json!({ "truncate": true })));
    assert_eq!(cut, server.ask("/v1/embeddings", json!({ "input": "a".repeat(29) })));

    let rank = |query: usize, document: usize, truncates: bool| {
        let (query, documents) = ("q".repeat(query), ["b".to_owned(), "a".repeat(document)]);
        server.post(
            "/v1/rerank",
            json!({ "model": "ranker", "query": query, "documents": documents, "truncate": truncates }),
        )
    };
    rank(1, 40, false).fails_as_openai(400, "the query with document 1 is too long: 46 tokens > 32 maximum");
    assert_eq!(rank(1, 40, true).json(), rank(1, 26, false).json());
    rank(40, 1, true).fails_as_openai(400, "document 0 is too long");
}

#[test]
fn many_texts_come_back_in_their_order() {
    let server = Server::with(&[("tiny", &tiny("nomic-bert", false))], as_usual);
    let texts = Vec::from_iter((0..150).map(|index| index.to_string()));
    let all = server.ask("/api/embed", json!({ "input": texts }));
    for index in [0, 31, 32, 64, 149] {
        assert_eq!(
            all["embeddings"][index],
            server.ask("/api/embed", json!({ "input": texts[index] }))["embeddings"][0]
        );
    }
}

#[test]
fn a_wrong_request_or_a_wrong_kind_of_model_is_refused_by_name() {
    let server = Server::with(&[("tiny", &tiny("bert", true)), ("writer", &TINY)], as_usual);
    for (fields, words) in [
        (json!({ "query": "" }), "query is required"),
        (json!({ "documents": null }), "documents is required"),
        (json!({ "documents": [1] }), "a document should be a text"),
        (json!({ "documents": vec![""; 2049] }), "the most is 2048"),
        (json!({ "documents": vec![""; 2048], "query": " ".repeat(8193) }), "the most is 8192 bytes"),
        (json!({ "top_n": -1 }), "top_n"),
        (json!({ "max_tokens_per_doc": 5 }), "truncate"),
        (json!({ "model": "writer" }), "writer is not a reranker"),
    ] {
        let valid = json!({ "model": "tiny", "query": "q", "documents": ["a"] });
        server.post("/v1/rerank", merged(valid, fields)).fails_as_openai(400, words);
    }
    server.post("/api/embed", json!({ "model": "tiny", "input": "a" })).fails(400, "is a reranker");
    server.post("/api/generate", json!({ "model": "tiny", "prompt": "a" })).fails(400, "is a reranker");
}
