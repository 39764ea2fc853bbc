//! Turns a kernel's file into WGSL.
//!
//! The files are WGSL with Jinja for three jobs only: includes, constants (`{{ columns }}`), and unrolling or choosing
//! lines (`#for`, `#if`). Loops are unrolled here because naga passes no hint on, and an array that a loop indexes
//! does not stay in registers. Every index and name comes from Rust: see [`unroll`] and each kernel's `constants`.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value};

use crate::{Decoder, unroll};

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../wgsl/", $path)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "common/activations.wgsl",
    "common/appending.wgsl",
    "common/attention_items.wgsl",
    "common/attention_tiles.wgsl",
    "common/codebooks.wgsl",
    "common/cooperative.wgsl",
    "common/dequantize.wgsl",
    "common/dots.wgsl",
    "common/exact_halves.wgsl",
    "common/fields.wgsl",
    "common/half_tiles.wgsl",
    "common/half_weights.wgsl",
    "common/head_input.wgsl",
    "common/head_output.wgsl",
    "common/heads.wgsl",
    "common/kv_cache.wgsl",
    "common/kv_cache_f16.wgsl",
    "common/kv_cache_q8_0.wgsl",
    "common/partials.wgsl",
    "common/planes.wgsl",
    "common/projection.wgsl",
    "common/queries.wgsl",
    "common/register_tiles.wgsl",
    "common/rope.wgsl",
    "common/rotated_queries.wgsl",
    "common/rotation.wgsl",
    "common/round_block.wgsl",
    "common/rounded.wgsl",
    "common/rounds.wgsl",
    "common/sampling.wgsl",
    "common/step.wgsl",
    "common/token_items.wgsl",
    "common/vectors.wgsl",
    "common/weights.wgsl",
    "kernels/append.wgsl",
    "kernels/attention.wgsl",
    "kernels/attention_coop.wgsl",
    "kernels/attention_tiled.wgsl",
    "kernels/delta_gate.wgsl",
    "kernels/delta_net.wgsl",
    "kernels/embed.wgsl",
    "kernels/group.wgsl",
    "kernels/halves.wgsl",
    "kernels/logprobs.wgsl",
    "kernels/matmul.wgsl",
    "kernels/matmul_coop.wgsl",
    "kernels/matmul_int8.wgsl",
    "kernels/matvec.wgsl",
    "kernels/matvec_dot4.wgsl",
    "kernels/merge.wgsl",
    "kernels/prepare.wgsl",
    "kernels/probe.wgsl",
    "kernels/rotate.wgsl",
    "kernels/route.wgsl",
    "kernels/rowwise.wgsl",
    "kernels/sample.wgsl",
    "kernels/scan.wgsl",
];

static TEMPLATES: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    let syntax = SyntaxConfig::builder().line_statement_prefix("#").keep_trailing_newline(true).build();
    templates.set_syntax(syntax.expect("the syntax is valid"));
    templates.set_auto_escape_callback(|_| AutoEscape::None);
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    // A macro's text ends with a line break, which would cut the line that calls it in two.
    templates.set_formatter(|out, _, value| Ok(out.write_str(value.to_string().trim_end_matches('\n'))?));
    templates.set_loader(|path| Ok(file(path).map(str::to_owned)));
    // A kernel's constants may turn these on.
    for switch in ["signed_bytes", "rounds_weights", "coherent", "matrices", "dot4"] {
        templates.add_global(switch, false);
    }
    templates.add_global("step_binding", 1);
    unroll::add_functions(&mut templates);
    templates
});

fn file(path: &str) -> Option<&'static str> {
    match path.strip_prefix("quant/") {
        Some(name) => Decoder::named(name.strip_suffix(".wgsl")?).map(|decoder| decoder.source),
        None => FILES.iter().find(|(known, _)| *known == path).map(|(_, source)| *source),
    }
}

/// The text of every WGSL file.
pub fn sources() -> Vec<&'static str> {
    FILES.iter().map(|(_, source)| *source).chain(Decoder::ALL.iter().map(|decoder| decoder.source)).collect()
}

/// All that a kernel's WGSL is made from, for telling one version of the kernels from another: the WGSL files, and the
/// code that works out their indices and names.
pub fn recipe() -> Vec<&'static str> {
    let code = [
        include_str!("attention.rs"),
        include_str!("codebooks.rs"),
        include_str!("cooperative.rs"),
        include_str!("decoder.rs"),
        include_str!("delta_net.rs"),
        include_str!("experts.rs"),
        include_str!("kernel.rs"),
        include_str!("matvec.rs"),
        include_str!("projection.rs"),
        include_str!("rowwise.rs"),
        include_str!("spirv.rs"),
        include_str!("tiled_attention.rs"),
        include_str!("unroll.rs"),
    ];
    sources().into_iter().chain(code).collect()
}

pub fn compose(kernel: &str, constants: Value) -> String {
    let rendered = TEMPLATES.get_template(&format!("kernels/{kernel}.wgsl")).and_then(|file| file.render(constants));
    rendered.unwrap_or_else(|error| panic!("the {kernel} kernel's file is faulty: {error:#}"))
}
