//! The WGSL that four kernels render to is checked in under `snapshots/`, so that a reviewer sees what a change to a
//! template does. Each has the parameters that an RTX 4060 gets for the attention block of Llama 3 8B in Q4_K.
//!
//! To accept a change: `ONECOPY_UPDATE_SNAPSHOTS=1 cargo test -p onecopy-shaders --test snapshots`.

use std::fs;
use std::path::Path;

use onecopy_shaders::*;

const MATRICES: Matrices = Matrices { height: 16, side: 16, subgroup: 32, stages_words: false };

/// The module's top-level items, without comments, and indented by their brackets.
fn items(source: &str) -> Vec<String> {
    let (mut items, mut depth) = (vec![String::new()], 0);
    for line in source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//")) {
        depth -= usize::from(line.starts_with(['}', ')']));
        *items.last_mut().unwrap() += &format!("{}{line}\n", "    ".repeat(depth));
        depth += usize::from(line.ends_with(['{', '(']));
        if depth == 0 && !line.starts_with("@compute") {
            items.push(String::new());
        }
    }
    items
}

fn is_uncalled_function(item: &str, items: &[String]) -> bool {
    let Some((name, _)) = item.strip_prefix("fn ").and_then(|rest| rest.split_once('(')) else { return false };
    let calls = |other: &String| other.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name);
    !items.iter().filter(|other| *other != item).any(calls)
}

/// What a compiler keeps of `source`. The templates have the comments.
fn readable(source: &str) -> String {
    let mut items = items(source);
    while let Some(index) = items.iter().position(|item| is_uncalled_function(item, &items)) {
        items.remove(index);
    }
    let spaced = items.iter().map(|item| if item.lines().count() > 1 { format!("\n{item}\n") } else { item.clone() });
    spaced.collect::<String>().replace("\n\n\n", "\n\n").trim().to_owned() + "\n"
}

fn assert_snapshot(name: &str, kernel: Kernel) {
    let rendered = readable(&kernel.source());
    naga::front::wgsl::parse_str(&rendered).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&rendered)));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/snapshots/{name}.wgsl"));
    if std::env::var_os("ONECOPY_UPDATE_SNAPSHOTS").is_some() {
        fs::write(&path, &rendered).unwrap();
    }
    let stored = fs::read_to_string(&path).unwrap();
    let advice = "if that is meant, run this test with ONECOPY_UPDATE_SNAPSHOTS=1 and review the diff";
    for (line, (rendered, stored)) in (1..).zip(rendered.lines().zip(stored.lines())) {
        assert_eq!(rendered, stored, "line {line} of {name}.wgsl has changed; {advice}");
    }
    assert_eq!(rendered.len(), stored.len(), "the length of {name}.wgsl has changed; {advice}");
}

/// The attention's output matrix, whose product is added to the residual stream.
fn output_projection() -> Projection {
    let matrix = PackedMatrix { format: Decoder::named("q4_k").unwrap(), at: 0, row_units: 16, bias_at: None };
    Projection {
        columns: 4096,
        tile_rows: 32,
        parts: vec![Part { matrices: vec![matrix], rows: 4096, output_column: 0 }],
        epilogue: Epilogue::Accumulate,
        output_width: 4096,
        experts: None,
        stages_codebooks: false,
    }
}

#[test]
fn matvec() {
    let matvec = MatVec {
        projection: output_projection(),
        norm: None,
        gather: false,
        tokens: 1,
        lanes: 64,
        slices: 4,
        spans: 4,
        dot4: false,
    };
    assert_snapshot("matvec_q4_k", Kernel::MatVec(matvec));
}

#[test]
fn matmul() {
    let tier = Tier::Cooperative(Tiling {
        matrices: MATRICES,
        rows: 128,
        slices: 1,
        share_rows: 64,
        share_tokens: 32,
        stages_input: true,
        half_sums: false,
    });
    assert_snapshot("matmul_q4_k", Kernel::Matmul(Matmul { projection: output_projection(), tier, tokens: 128 }));
}

#[test]
fn attention() {
    let inputs = HeadInputs {
        width: 6144,
        query: 0,
        key: Some(4096),
        value: Some(5120),
        gate: None,
        query_norm: None,
        key_norm: None,
        value_norm: None,
        rope_dimensions: 128,
        rope_axes: 1,
        rope_magnitude: 1.0.into(),
        half_split: false,
        query_growth: None,
        score_cap: None,
        sinks_at: None,
        latent: None,
    };
    let heads =
        Heads { head_size: 128, group: 4, kv_heads: 8, window: None, is_bidirectional: false, q8_0: false, inputs };
    let scale = 128f32.sqrt().recip().into();
    let attention = Attention { heads, scale, coherent: true, queries: 4, threads: 128 };
    assert_snapshot("attention", Kernel::Attention(attention));
    let tiled = TiledAttention { heads, scale, queries: 64, positions: 64, matrices: Some(MATRICES) };
    assert_snapshot("attention_coop", Kernel::TiledAttention(tiled));
}
