#!/usr/bin/env python3
"""Records in ollama.json how Ollama, which must be on PATH, spells the test models when it converts their checkpoints.

It also runs each blob in onecopy, and fails unless the logits are transformers'. Ollama gets its own port and store.

    pip install gguf torch "transformers>=5.5"
    cargo test --test cli families    # writes the models, whether or not it then passes
    cli/tests/models/families/record_ollama.py target/tmp target/debug/onecopy [CASE...]
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

import checkpoint
from checkpoint import Config, File, Weights
from record_logits import PROMPT, save

VISION = np.ones((32, 32), np.float32)
GEMMA4 = "Gemma4ForConditionalGeneration", ["model.vision_tower.std_bias", "model.audio_tower.layers.0.norm_out.weight"]
QWEN_VISION = ["model.visual.blocks.0.attn.proj.weight"]
QWEN35_EXTRAS = [*QWEN_VISION, "mtp.fc.weight"]
# Each model's architecture, and some of the tensors that its published checkpoint has beside those for text.
CASES: dict[str, tuple[str, list[str]]] = {
    "llama-linear": ("LlamaForCausalLM", []),
    "mixtral": ("MixtralForCausalLM", []),
    "qwen2": ("Qwen2ForCausalLM", []),
    "qwen2vl": ("Qwen2_5_VLForConditionalGeneration", QWEN_VISION),
    "qwen3vl": ("Qwen3VLForConditionalGeneration", QWEN_VISION),
    "qwen3vlmoe": ("Qwen3VLMoeForConditionalGeneration", QWEN_VISION),
    "qwen3next": ("Qwen3NextForCausalLM", []),
    "phi3-long": ("Phi3ForCausalLM", []),
    "phi3-window": ("Phi3ForCausalLM", []),
    "mistral3": ("Ministral3ForCausalLM", []),
    "mistral3-small": ("Mistral3ForConditionalGeneration", ["vision_tower.ln_pre.weight"]),
    "gemma2": ("Gemma2ForCausalLM", []),
    "gemma3": ("Gemma3ForCausalLM", []),
    "gemma3-1b": ("Gemma3ForCausalLM", []),
    "gemma3-27b": ("Gemma3ForConditionalGeneration", ["vision_tower.vision_model.post_layernorm.weight"]),
    "gemma4": GEMMA4,
    "gemma4-e": GEMMA4,
    "gemma4-moe": GEMMA4,
    "qwen35": ("Qwen3_5ForConditionalGeneration", QWEN35_EXTRAS),
    "qwen35moe": ("Qwen3_5MoeForConditionalGeneration", QWEN35_EXTRAS),
    "gpt-oss-2880": ("GptOssForCausalLM", []),
    "deepseek2-671b": ("DeepseekV3ForCausalLM", []),
    "deepseek2-glm": ("Glm4MoeLiteForCausalLM", []),
}


def with_openais_blocks(file: File, weights: Weights) -> Weights:
    """gpt-oss's experts as they are published: MXFP4, with the scales apart and neighbours sharing a byte."""
    for layer in range(file.keys["block_count"]):
        gate, up, down = (file.stored[f"blk.{layer}.ffn_{part}_exps.weight"].data for part in ("gate", "up", "down"))
        for part, rows in ("gate_up", checkpoint.alternate(gate, up)), ("down", down):
            name, blocks = f"model.layers.{layer}.mlp.experts.{part}_proj", rows.reshape(*rows.shape[:2], -1, 17)
            codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
            weights |= {f"{name}_scales": blocks[..., 0], f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4}
            del weights[name]
    return weights


def with_experts_apart(weights: Weights, names: tuple[str, str, str]) -> Weights:
    """Experts as most are published: each has its own gate, up and down matrix, under these names."""
    for start in [name.removesuffix("down_proj") for name in weights if name.endswith(".experts.down_proj")]:
        gate, up = np.split(weights.pop(f"{start}gate_up_proj"), 2, axis=1)
        for name, stack in zip(names, [gate, up, weights.pop(f"{start}down_proj")], strict=True):
            weights |= {f"{start}{expert}.{name}.weight": values for expert, values in enumerate(stack)}
    return weights


def write_checkpoint(file: File, architecture: str, extras: list[str], folder: Path) -> None:
    config, weights = checkpoint.config_of(file), checkpoint.weights_of(file)
    if file.family == "gpt-oss":
        weights = with_openais_blocks(file, weights)
    if config["model_type"] == "mixtral":
        weights = {name.replace("mlp.", "block_sparse_moe."): values for name, values in weights.items()}
        weights = with_experts_apart(weights, ("w1", "w3", "w2"))
    if file.family in ("qwen3next", "deepseek2"):
        weights = with_experts_apart(weights, ("gate_proj", "up_proj", "down_proj"))
    if file.family == "qwen3vlmoe":
        weights |= {name: values.swapaxes(1, 2) for name, values in weights.items() if ".experts." in name}
    if file.family == "qwen2vl":
        weights |= {name.removeprefix("model."): VISION for name in extras}
    elif extras:
        config = {"text_config": config, "vision_config": {}}
        inside = "language_model.model." if file.family in ("gemma3", "mistral3") else "model.language_model."
        weights = {re.sub(r"^model\.", inside, name): values for name, values in weights.items()}
        weights |= dict.fromkeys(extras, VISION)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    safetensors.numpy.save_file({name: values.copy() for name, values in weights.items()}, folder / "model.safetensors")

    if file.family == "gemma4":
        pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: index for index, piece in enumerate(["<pad>", "<s>", "</s>", *pieces, "ox"])}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": ["o x"]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "Modelfile").write_text("FROM .\n")


@contextmanager
def ollama(home: Path) -> Iterator[dict[str, str]]:
    """Yields the environment in which its commands reach it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen(["ollama", "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    try:
        probe = ["ollama", "ls"]
        while server.poll() is None and subprocess.run(probe, env=environment, capture_output=True).returncode:
            time.sleep(0.2)
        yield environment
    finally:
        server.terminate()
        server.wait()


def spelling(blob: File, file: File) -> Config:
    """The blob's keys, and its tensors that `file` has under another name or not at all."""
    renamed, added = {}, {}
    for name, values in blob.tensors.items():
        layer = re.match(r"(blk\.\d+\.)?", name)[0]
        candidates = [ours for ours in [name, *file.tensors] if ours.startswith(layer) and ours in file.tensors]
        alike = (ours for ours in candidates if file.tensors[ours].squeeze().shape == values.squeeze().shape)
        ours = next((ours for ours in alike if np.allclose(file.tensors[ours], values, 2e-3, 1e-4)), None)
        if ours is None:
            assert name not in file.tensors, f"Ollama has other values in {name}"
            added[name] = blob.stored[name].shape.tolist()
        elif ours != name:
            renamed[ours] = name
    assert {renamed.get(name, name) for name in file.tensors} <= blob.tensors.keys()
    return {"family": blob.family, "keys": dict(sorted(blob.keys.items())), "renamed": renamed, "added": added}


def error_in_onecopy(onecopy: str, blob: Path, file: File, saved: Path) -> float:
    def run(*arguments: str | Path) -> bytes:
        return subprocess.run([onecopy, *arguments], check=True, stdout=subprocess.PIPE).stdout

    tokens = [int(token) for token in re.findall(rb"\d+", run("tokenize", blob, PROMPT))]
    run("run", blob, PROMPT, "--raw", "-n", "0", "--ctx", "256", "--device", "cpu", "--save-logits", saved)
    expected = checkpoint.last_logits(checkpoint.model_of(file), tokens)
    return float(np.linalg.norm(np.fromfile(saved, np.float32) - expected) / np.linalg.norm(expected))


def main() -> None:
    recorded = {}
    with tempfile.TemporaryDirectory() as scratch, ollama(Path(scratch)) as environment:
        for name in sys.argv[3:] or CASES:
            architecture, extras = CASES[name]
            file, folder = File(Path(sys.argv[1], f"family-{name}.gguf")), Path(scratch, name)
            folder.mkdir()
            write_checkpoint(file, architecture, extras, folder)
            subprocess.run(["ollama", "create", name], cwd=folder, env=environment, check=True, capture_output=True)
            manifest = json.loads(next(Path(scratch, "models").glob(f"manifests/*/*/{name}/latest")).read_text())
            blob = Path(scratch, "models/blobs", manifest["layers"][0]["digest"].replace(":", "-"))
            error = error_in_onecopy(sys.argv[2], blob, file, folder / "logits.bin")
            print(f"{name}: onecopy on Ollama's blob differs from transformers by {error:.1e}")
            assert error < (4e-2 if file.family == "gpt-oss" else 5e-3)
            recorded[name] = spelling(File(blob), file)
    save("ollama.json", recorded, (", ", ": "))


if __name__ == "__main__":
    main()
