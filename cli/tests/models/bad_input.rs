//! Each bad input ends in one line that names its cause, and exit status 1.

use onecopy::Format;
use onecopy_testkit::tiny::{TinyModel, gpu};

use crate::support::{Saved, ends_with_status, fails, onecopy, scratch, write};

#[test]
fn files_that_are_not_whole_models() {
    let whole = TinyModel::small().bytes();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    for (name, bytes, cause) in [
        ("empty.gguf", &[][..], "is empty"),
        ("page.gguf", b"<!doctype html>", "not a GGUF file"),
        ("pointer.gguf", pointer, "Git LFS pointer"),
        ("cut-early.gguf", &whole[..200], "truncated"),
        ("cut-late.gguf", &whole[..whole.len() - 100], "truncated"),
    ] {
        fails(&mut onecopy("run", &write(name, bytes), &["hi"]), &[name, cause]);
    }
    fails(&mut onecopy("run", &scratch("absent.gguf"), &["hi"]), &["no such file", "absent.gguf"]);
    fails(&mut onecopy("inspect", &scratch(""), &[]), &["folder"]);
}

#[test]
fn slips_on_the_command_line_are_caught_before_a_model_is_looked_for() {
    let absent = scratch("absent.gguf");
    ends_with_status(2, &mut onecopy("run", &absent, &["--think", "high"]), &["--think=high"]);
    fails(&mut onecopy("run", &absent, &["hi", "--device", "no such card"]), &["no device matches"]);
}

#[test]
fn what_is_unsupported_is_named_before_anything_is_planned() {
    type Change = fn(&mut TinyModel);
    let cases: [(Change, &[&str]); 9] = [
        (|tiny| _ = tiny.metadata.set("general.architecture", "mamba"), &["family", "mamba", "phi3, qwen2"]),
        (|tiny| _ = tiny.metadata.set("llama.expert_count", 8_u32), &["expert_used_count"]),
        (|tiny| _ = tiny.metadata.set("llama.rope.scaling.type", "dynamic"), &["dynamic"]),
        (|tiny| _ = tiny.metadata.set("llama.attention.head_count", 0_u32), &["head_count is 0"]),
        (|tiny| _ = tiny.metadata.set("llama.attention.head_count", u32::MAX), &["head_count is 4294967295"]),
        (|tiny| _ = tiny.metadata.set("llama.block_count", u32::MAX), &["block_count is 4294967295"]),
        (|tiny| _ = tiny.metadata.set("llama.block_count", 1_u32), &["variant", "blk.1."]),
        (|tiny| tiny.tensors[1].1 = vec![512, 128], &["attn_q.weight", "[512, 128]"]),
        (|tiny| _ = tiny.metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "novel"), &["novel"]),
    ];
    for (change, words) in cases {
        let mut tiny = TinyModel::small();
        change(&mut tiny);
        assert_eq!(fails(&mut onecopy("run", &tiny.write("unsupported"), &["hi"]), words).lines().count(), 1);
    }
}

#[test]
fn every_obstacle_is_named_at_once() {
    let mut tiny = TinyModel::new("llama", Format::Q4_K, Format::Q6_K);
    tiny.metadata.set("general.architecture", "mamba").set("tokenizer.ggml.model", "rwkv");
    let mut bytes = tiny.bytes();
    for (name, kind) in [("blk.0.attn_q.weight", 35), ("blk.1.ffn_up.weight", 200)] {
        let listed = bytes.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
        // After the name come the rank and two dimensions.
        bytes[listed + name.len() + 20] = kind;
    }
    fails(
        &mut onecopy("run", &write("types.gguf", &bytes), &["hi"]),
        &["mamba", "rwkv", "TQ2_0", "blk.0.attn_q.weight", "type 200"],
    );
}

#[test]
fn prompts_and_settings_that_cannot_work() {
    let model = TinyModel::small().write("settings");
    // BOS, a space and 30 bytes.
    let said =
        fails(&mut onecopy("run", &model, &[&"x".repeat(30), "--raw", "--ctx", "16"]), &["32 tokens", "holds 16"]);
    assert_eq!(said.lines().count(), 1);
    fails(&mut onecopy("run", &model, &["x", "--raw", "--ctx", "8", "--temp", "0"]), &["cut short", "context of 8"]);
    fails(onecopy("run", &model, &[]).write_stdin(""), &["prompt is empty"]);
    fails(onecopy("run", &model, &[]).write_stdin(&b"caf\xe9"[..]), &["not UTF-8"]);
    ends_with_status(2, &mut onecopy("run", &model, &["x", "--temp", "-1"]), &["temperature"]);
    ends_with_status(2, &mut onecopy("run", &model, &["x", "--batch", "99999"]), &["batch is 99999"]);
    fails(&mut onecopy("run", &model, &["x", "--device", "no such card"]), &["no such card"]);
    fails(
        &mut onecopy("run", &model, &["x", "--device", &gpu(), "--gpu-layers", "1", "--no-spill"]),
        &["may not spill"],
    );
    ends_with_status(
        2,
        &mut onecopy("bench", &model, &["-p", "100", "-n", "0", "--ctx", "64"]),
        &["100 positions", "holds 64"],
    );
    assert_eq!(onecopy("run", &model, &["--no-such-flag"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn logits_that_are_not_finite() {
    let model = TinyModel::small().with_vector("blk.1.ffn_norm.weight", &[f32::NAN; 256]).write("nan");
    for device in ["cpu", &gpu()] {
        let mut command = onecopy("run", &model, &["x", "--raw", "--ctx", "256", "--batch", "1", "--device", device]);
        fails(&mut command, &["not finite"]);
        assert!(command.output().unwrap().stdout.is_empty());
    }
}
