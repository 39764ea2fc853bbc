"""Converts tiny random checkpoints, and compares what llama.cpp makes of the results with the originals.

Token ids are compared with the `tokenizers` and `sentencepiece` packages', and logits with a forward pass in f64 over
the checkpoint's own tensors.

    pip install numpy safetensors sentencepiece "tokenizers<1"
    python compare_conversion.py target/debug/onecopy      # with llama-tokenize and llama-debug on PATH
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

Config = dict[str, Any]
Weights = dict[str, np.ndarray]
Encode = Callable[[str], list[int]]

PROMPT = "It's 12345 o'clock:  the naïve cat's\tHERE, isn't it?\n\n天気 🙂 and the dog sat on the mat in 2024"
CORPUS = [PROMPT.replace("天気 🙂", ""), *Path(__file__).read_text(encoding="utf-8").splitlines()] * 4
PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SIZES = {
    "vocab_size": 640, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 5000.0,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
CASES: dict[str, Config] = {
    "qwen2": {"model_type": "qwen2"},
    "llama-bpe": {"model_type": "llama", "rope_scaling": LLAMA3, "tie_word_embeddings": True, "head_dim": 64},
    "gpt-2": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "sentencepiece": {"model_type": "llama"},
}
# Relative error of the logits.
LIMITS = {"F16": 5e-3, "Q8_0": 5e-2}


def write_tokenizer(kind: str, folder: Path) -> Encode:
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    if kind == "sentencepiece":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_prefix=str(folder / "tokenizer"), vocab_size=600, model_type="bpe",
            byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
        )  # fmt: skip
        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        return lambda text: model.encode(text, add_bos=True)

    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt-2")
    if kind != "gpt-2":
        pattern = Regex(PATTERN.replace("DIGITS", r"\p{N}" if kind == "qwen2" else r"\p{N}{1,3}"))
        steps = [pre_tokenizers.Split(pattern, "isolated"), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def head_size(config: Config) -> int:
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def random_weights(config: Config) -> Weights:
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[key] * head_size(config) for key in ("num_attention_heads", "num_key_value_heads"))
    attention_bias, mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    modules = [("model.embed_tokens", (vocabulary, width), False), ("model.norm", (width,), False)]
    if not config.get("tie_word_embeddings"):
        modules.append(("lm_head", (vocabulary, width), False))
    for layer in range(config["num_hidden_layers"]):
        modules += [
            (f"model.layers.{layer}.{name}", shape, bias)
            for name, shape, bias in [
                ("input_layernorm", (width,), False),
                ("post_attention_layernorm", (width,), False),
                ("self_attn.q_proj", (queries, width), qkv_bias),
                ("self_attn.k_proj", (keys, width), qkv_bias),
                ("self_attn.v_proj", (keys, width), qkv_bias),
                ("self_attn.o_proj", (width, queries), attention_bias),
                ("mlp.gate_proj", (hidden, width), mlp_bias),
                ("mlp.up_proj", (hidden, width), mlp_bias),
                ("mlp.down_proj", (width, hidden), mlp_bias),
            ]
        ]
    random, weights = np.random.default_rng(0), {}
    for name, shape, bias in modules:
        mean, deviation = (1, 0.2) if len(shape) == 1 else (0, shape[1] ** -0.5)
        weights[f"{name}.weight"] = random.normal(mean, deviation, shape).astype(np.float32)
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.3, shape[0]).astype(np.float32)
    return weights


def frequencies(config: Config) -> np.ndarray:
    plain = config["rope_theta"] ** -(np.arange(0, head_size(config), 2) / head_size(config))
    if not (scaling := config.get("rope_scaling")):
        return plain
    turns = scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
    return plain * np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [1 / scaling["factor"], 1])


def last_logits(config: Config, weights: Weights, ids: list[int]) -> np.ndarray:
    count, size = len(ids), head_size(config)
    angles = np.outer(np.arange(count), frequencies(config))[:, None, :]

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def rotate(x: np.ndarray) -> np.ndarray:
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][ids].astype(np.float64)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{name}_proj").reshape(count, -1, size) for name in "qkv")
        k, v = (np.repeat(shared, q.shape[1] // shared.shape[1], 1) for shared in (k, v))
        scores = np.exp(np.einsum("thd,shd->hts", rotate(q), rotate(k)) / size**0.5) * np.tri(count)
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(count, -1), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x[-1], "model.norm"), "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head")


def run(*command: object, **env: str) -> str:
    done = subprocess.run(list(map(str, command)), env=os.environ | env, capture_output=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.strip()


def compare(onecopy: str, kind: str, home: Path) -> bool:
    folder = home / "hub" / f"models--test--{kind}" / "snapshots" / ("0" * 40)
    folder.mkdir(parents=True)
    config = SIZES | CASES[kind]
    weights = random_weights(config)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    ids = write_tokenizer(kind, folder)(PROMPT)
    expected = last_logits(config, weights, ids)

    passed = True
    for quant, limit in LIMITS.items():
        cache = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}
        model = Path(run(onecopy, "pull", f"test/{kind}:{quant}", **cache))
        common = ("-m", model, "-p", PROMPT, "--no-escape")
        same_ids = json.loads(run("llama-tokenize", *common, "--ids")) == ids
        run("llama-debug", *common, "-dev", "none", "--save-logits", "--logits-output-dir", home)
        logits = np.fromfile(home / f"llamacpp-{model.stem}.bin", np.float32)
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        print(f"{kind} {quant}: {len(ids)} ids {'equal' if same_ids else 'DIFFER'}, logits off by {error:.1e}")
        passed &= bool(same_ids and error < limit)
    return passed


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        results = [compare(sys.argv[1], kind, Path(home)) for kind in CASES]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
