//! `onecopy pull` and `rm`, against a mock hub and registry on loopback. What needs no process is in the store's own tests.

#[cfg(unix)]
mod interruptions;
mod printing;
mod process;
mod resuming;
#[cfg(feature = "serve")]
mod served;
mod updates;

use std::process::Command;

use onecopy_loader::gguf::Gguf;

#[test]
#[ignore = "downloads 270 MB from huggingface.co"]
fn a_real_checkpoint_is_downloaded_and_converted() {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_onecopy"));
    command.args(["pull", "HuggingFaceTB/SmolLM2-135M-Instruct"]);
    command.env("HF_HOME", home.path()).env("HF_HUB_CACHE", home.path().join("hub"));
    let model = Gguf::open(process::succeeds(&mut command)).unwrap();
    let (header, metadata) = (model.header(), model.header().metadata());
    // As its config.json and tokenizer_config.json say: 30 layers of 9 tensors, a tied embedding and a norm.
    assert_eq!(header.tensors().len(), 272);
    assert_eq!(header.tensor("token_embd.weight").unwrap().dims, [576, 49152]);
    assert_eq!(metadata.require::<&str>("tokenizer.ggml.pre").unwrap(), "smollm");
    assert_eq!(metadata.require::<u32>("tokenizer.ggml.eos_token_id").unwrap(), 2);
    assert!(metadata.require::<&str>("tokenizer.chat_template").unwrap().contains("<|im_start|>"));
}
