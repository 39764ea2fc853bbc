//! What the crate's tests share.

use std::io::Write;

use onecopy_loader::gguf::{Metadata, Writer};

use crate::device::{Gpu, Visibility, choose, gpus};
use crate::runtime::planner::Planner;
use crate::synthetic::Shape;
use crate::{Gguf, Header, Options};

/// The device that `ONECOPY_DEVICE` names, or the best there is. With none, the test fails.
pub fn gpu() -> Gpu {
    let named = std::env::var("ONECOPY_DEVICE").map(|list| choose(&list, &Visibility::default()).unwrap().gpus);
    named
        .unwrap_or_else(|_| gpus())
        .into_iter()
        .next()
        .expect("this test needs a Vulkan device; a software one will do")
}

/// A planner with a ledger of its own, so that a test which makes its machine small takes nothing from other tests' models.
pub fn planner_alone<'a>(header: &Header, options: &'a Options) -> Planner<'a> {
    Planner::in_ledger(header, options, &Default::default(), &[]).unwrap()
}

/// The token that [`with_text`] ends on.
pub const END: u32 = 2;

/// The model as bytes, with a chat template and a vocabulary: three control tokens, the bytes, and then words.
pub fn with_text(shape: &Shape) -> Gguf {
    altered(shape, |_| (), |_, _| ())
}

/// As [`with_text`], with changes to its keys, and to the bytes of each tensor by its name.
pub fn altered(shape: &Shape, keys: impl Fn(&mut Metadata), data: impl Fn(&str, &mut [u8])) -> Gguf {
    Gguf::from_bytes(bytes(shape, keys, data)).unwrap()
}

/// The file that [`altered`] reads.
pub fn bytes(shape: &Shape, keys: impl Fn(&mut Metadata), data: impl Fn(&str, &mut [u8])) -> Vec<u8> {
    let (model, count) = (shape.build().unwrap(), shape.vocabulary as usize);
    let (bytes, words) = ((0..256).map(|byte| format!("<0x{byte:02X}>")), (0..).map(|word| format!("▁w{word}")));
    let tokens = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes).chain(["▁".into()]).chain(words);
    let mut metadata = model.header().metadata().clone();
    metadata
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", tokens.take(count).collect::<Vec<_>>())
        .set("tokenizer.ggml.scores", vec![0_f32; count])
        .set("tokenizer.ggml.token_type", [&[2, 3, 3][..], &[6; 256], &vec![1; count - 259]].concat())
        .set("tokenizer.ggml.bos_token_id", 1_u32)
        .set("tokenizer.ggml.eos_token_id", END)
        .set("tokenizer.chat_template", "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]");
    keys(&mut metadata);
    let tensors = model.header().tensors();
    let listed = tensors.iter().map(|tensor| (tensor.name.clone(), tensor.dims.clone(), tensor.kind.format().unwrap()));
    let mut writer = Writer::new(Vec::new(), &metadata, listed).unwrap();
    for tensor in tensors {
        let mut bytes = vec![0; tensor.bytes as usize];
        model.read(tensor, 0, &mut bytes).unwrap();
        data(&tensor.name, &mut bytes);
        writer.write_all(&bytes).unwrap();
    }
    writer.finish().unwrap()
}
