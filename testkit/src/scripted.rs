//! Models whose weights make them write given tokens, whatever the prompt.

use onecopy::Format;

use crate::tiny::{TinyModel, VOCABULARY};

const WIDTH: usize = 256;
const EOS: usize = 2;

/// Shows tools, calls and reasoning, so that a prompt's length tells whether they reached it.
pub const TOOL_TEMPLATE: &str = "{% if tools %}{{ tools | tojson }} Call one as <tool_call>{\"name\": …}</tool_call>{% endif %}\
    {% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}\
    <tool_call>{\"name\": \"{{ call.function.name }}\", \"arguments\": {{ call.function.arguments | tojson }}}</tool_call>\
    {% endfor %};{% endfor %}{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}now:{% endif %}{% endif %}";

/// Writes `pieces`, one token each, and then ends.
pub fn saying(pieces: &[&str]) -> Vec<u8> {
    script(pieces, EOS)
}

/// Writes `piece` until it is stopped.
pub fn repeating(piece: &str) -> Vec<u8> {
    script(&[piece], VOCABULARY)
}

/// The layers add nothing, so a token's embedding alone picks the next. `then` follows the last piece.
fn script(pieces: &[&str], then: usize) -> Vec<u8> {
    let (mut tiny, vocabulary) = (TinyModel::small(), VOCABULARY + pieces.len());
    let [mut embedding, mut output] = [(); 2].map(|()| vec![0.0; vocabulary * WIDTH]);
    (0..VOCABULARY).for_each(|token| embedding[token * WIDTH] = 1.0);
    for step in 0..pieces.len() {
        output[(VOCABULARY + step) * WIDTH + step] = 4.0;
        embedding[(VOCABULARY + step) * WIDTH + step + 1] = 1.0;
    }
    output[then * WIDTH + pieces.len()] = 4.0;
    for (name, values) in [("token_embd.weight", embedding), ("output.weight", output)] {
        tiny.tensors.retain(|tensor| tensor.0 != name);
        let dims = vec![WIDTH as u64, vocabulary as u64];
        tiny.tensors.push((name.into(), dims, Format::F32, Format::F32.encode(&values).unwrap()));
    }
    let adds_to_stream = |name: &str| name.contains("attn_output") || name.contains("ffn_down");
    tiny.tensors.iter_mut().filter(|tensor| adds_to_stream(&tensor.0)).for_each(|tensor| tensor.3.fill(0));

    let usual: Vec<&str> = tiny.metadata.require("tokenizer.ggml.tokens").unwrap();
    let tokens: Vec<_> = usual.iter().chain(pieces).map(|piece| piece.replace(' ', "▁")).collect();
    tiny.metadata
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.scores", vec![0_f32; vocabulary])
        .set("tokenizer.ggml.token_type", [&[2, 3, 3][..], &[6; 256], &vec![1; 1 + pieces.len()]].concat())
        .set("tokenizer.chat_template", TOOL_TEMPLATE);
    tiny.with_vector("output_norm.weight", &[1.0; WIDTH]).bytes()
}
