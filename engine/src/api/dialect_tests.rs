//! Files that say the same in other ways, and the keys that bear on sampling.

use std::io::Write;
use std::ops::ControlFlow;

use onecopy_loader::gguf::{Metadata, Tensor, Writer};

use super::tests::{all_logits, options, prompt};
use crate::program::Matrix;
use crate::sample::{Draw, MAX_LISTED_TOKENS};
use crate::synthetic::{KINDS, Shape};
use crate::{Gguf, Model, Options, Sampling, families, testing};

/// Each tensor that llama.cpp's converter may write in place of others, whose rows it has in this order.
const FUSED: [(&str, &[&str]); 3] = [
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
];

fn load(file: Gguf, options: &Options) -> Model {
    Model::load(file, options, |_| ControlFlow::Continue(())).unwrap()
}

/// The file with its tensors fused, of those whose names have one of these `endings`.
pub(super) fn fused(file: &Gguf, endings: &[&str]) -> Vec<u8> {
    let header = file.header();
    let mut groups = Vec::from_iter(header.tensors().iter().map(|tensor| (tensor.name.clone(), vec![tensor])));
    for ((whole, parts), ending) in FUSED.iter().flat_map(|fused| endings.iter().map(move |ending| (fused, ending))) {
        for layer in 0..4 {
            let name = |own| format!("blk.{layer}.{own}.{ending}");
            let Some(parts) = parts.iter().map(|part| header.tensor(&name(part))).collect::<Option<Vec<_>>>() else {
                continue;
            };
            groups.retain(|(_, own)| !parts.contains(&own[0]));
            groups.push((name(whole), parts));
        }
    }
    let listed = groups.iter().map(|(name, parts): &(String, Vec<&Tensor>)| {
        let (mut dims, last) = (parts[0].dims.clone(), parts[0].dims.len() - 1);
        dims[last] = parts.iter().map(|part| part.dims[last]).sum();
        (name.clone(), dims, parts[0].kind.format().unwrap())
    });
    let mut writer = Writer::new(Vec::new(), header.metadata(), listed).unwrap();
    for tensor in groups.iter().flat_map(|(_, parts)| parts) {
        let mut bytes = vec![0; tensor.bytes as usize];
        file.read(tensor, 0, &mut bytes).unwrap();
        writer.write_all(&bytes).unwrap();
    }
    writer.finish().unwrap()
}

#[test]
fn fused_tensors_give_the_same_logits_from_the_same_bytes() {
    let bytes = |file: &Gguf| {
        let program = families::build(file.header()).unwrap();
        program.stages.iter().flat_map(|stage| stage.matrices()).map(Matrix::bytes).sum::<u64>()
    };
    let kinds = KINDS
        .iter()
        .filter(|&&kind| kind != "phi3" && !kind.starts_with("deepseek2"))
        .map(|&kind| (kind, &["weight", "bias"][..], 0));
    for (kind, endings, gpus) in kinds.chain([("qwen2", &["weight"][..], 0), ("qwen35", &["weight"], 1)]) {
        let apart = Shape::small(kind).build().unwrap();
        let together = Gguf::from_bytes(fused(&apart, endings)).unwrap();
        assert!(together.header().tensors().len() < apart.header().tensors().len(), "{kind}");
        assert_eq!(bytes(&together), bytes(&apart), "{kind}");
        let [got, expected] = [together, apart].map(|file| all_logits(&load(file, &options(gpus)), &prompt(5), 1));
        assert!(got == expected, "{kind} on {gpus} GPUs");
    }
}

fn generate(model: &Model, prompt: &[u32], rules: &Sampling) -> Vec<u32> {
    model.session().unwrap().generate(prompt, rules, 8).unwrap().map(Result::unwrap).collect()
}

#[test]
fn a_suppressed_token_is_never_generated_and_keeps_its_logit() {
    let (shape, greedy) = (Shape::small("llama"), Sampling::greedy());
    for gpus in [0, 1] {
        let plain = load(testing::with_text(&shape), &options(gpus));
        let usual = generate(&plain, &prompt(5), &greedy);
        let set = |keys: &mut Metadata| _ = keys.set("tokenizer.ggml.suppress_tokens", [&usual[..], &[9999]].concat());
        let model = load(testing::altered(&shape, set, |_, _| ()), &options(gpus));
        let forbid = |_: &[u32], logits: &mut [f32]| usual.iter().for_each(|&token| logits[token as usize] = f32::MIN);
        let mut session = plain.session().unwrap();
        let expected =
            Vec::from_iter(session.generate(&prompt(5), &greedy, 8).unwrap().masked(forbid).map(Result::unwrap));
        assert_eq!(generate(&model, &prompt(5), &greedy), expected, "on {gpus} GPUs");
        let [got, expected] = [model, plain].map(|model| model.session().unwrap().logits(&prompt(5)).unwrap());
        assert!(got == expected, "on {gpus} GPUs");
    }
}

/// The text outgrows what a GPU lists while it is generated, since the suppressed tokens take most of that room.
#[test]
fn penalties_reach_past_what_a_gpu_lists() {
    let suppressed = Vec::from_iter(333..333 + MAX_LISTED_TOKENS as u32 - 22);
    let shape = Shape { vocabulary: 333 + suppressed.len() as u32, ..Shape::small("llama") };
    let set = |keys: &mut Metadata| _ = keys.set("tokenizer.ggml.suppress_tokens", suppressed.clone());
    let model = load(testing::altered(&shape, set, |_, _| ()), &options(1));
    let rules = Sampling { presence_penalty: 50.0, repeat_last_n: 8192, ..Sampling::greedy() };
    let mut text = prompt(3);
    let mut session = model.session().unwrap();
    let (generated, mut reference) = (session.generate(&text, &rules, 22).unwrap(), model.session().unwrap());
    for token in Vec::from_iter(generated.map(Result::unwrap)) {
        let draw = Draw { suppressed: suppressed.clone(), ..Draw::after(rules, &text, 0) };
        let mut logits = reference.logits(&text[reference.tokens().len()..]).unwrap();
        assert_eq!(token, draw.sample(&mut logits), "after {}", text.len());
        assert!(!text.contains(&token));
        text.push(token);
    }
    assert_eq!(text.len(), 25);
}
