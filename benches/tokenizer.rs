//! Building a tokenizer and encoding with it. `ONECOPY_BENCH_MODEL` names a GGUF file whose vocabulary to use.

use criterion::{Criterion, Throughput};
use onecopy::{Gguf, Tokenizer};
use onecopy_loader::gguf::Metadata;

/// Every run of up to three letters, with and without a space before it: 36,556 pieces.
fn made_up_vocabulary() -> Metadata {
    let mut words = vec![String::new()];
    for _ in 0..3 {
        words = words
            .iter()
            .flat_map(|word| ('a'..='z').map(move |letter| format!("{word}{letter}")))
            .chain([String::new()])
            .collect();
    }
    let pieces = words.iter().flat_map(|word| [format!("▁{word}"), word.clone()]).filter(|piece| !piece.is_empty());
    let tokens: Vec<_> = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(pieces).collect();
    let mut metadata = Metadata::default();
    metadata
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.scores", (0..tokens.len()).map(|index| -((index % 997) as f32)).collect::<Vec<_>>())
        .set(
            "tokenizer.ggml.token_type",
            (0..tokens.len()).map(|index| if index < 256 { 6 } else { 1 }).collect::<Vec<i32>>(),
        )
        .set("tokenizer.ggml.tokens", tokens);
    metadata
}

fn main() {
    let from_file = |path| Gguf::read_header(path).unwrap().metadata().clone();
    let metadata = std::env::var_os("ONECOPY_BENCH_MODEL").map_or_else(made_up_vocabulary, from_file);
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    let prose = include_str!("../LICENSE-APACHE").repeat(8);

    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    let mut group = criterion.benchmark_group("tokenizer");
    group.bench_function("build", |bencher| bencher.iter(|| Tokenizer::new(&metadata).unwrap()));
    for (name, text) in [("no spaces", prose.replace(char::is_whitespace, "")), ("prose", prose)] {
        group.throughput(Throughput::Bytes(text.len() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| tokenizer.encode_plain(&text)));
    }
    group.finish();
    criterion.final_summary();
}
