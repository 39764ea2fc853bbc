"""Records the ids that llama.cpp's `llama-tokenize` gives on small vocabularies. Needs the `gguf` package.

The merges are learnt from the cases without cutting them into words, so a cut in the wrong place changes the ids.
"""

import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import gguf

DATA = Path(__file__).parent.parent / "data"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
TEXT = "".join(
    [
        "Hello world, it's  they'RE we'Ll I'd'VE 'sad 'tis o'Clock don't'm it'\u017f",
        " 1 12 123 1234567 3.14 a1b22  333 \u00bd\u0663\u0664\u0665\u0666 1,000",
        "  two   three\t\ttabs \n \n\n  x\r\n\r\n y \u00a0\u00a0z\u3000\u2028w\x0b\x0c\x85v\x1c\x1f",
        " camelCaseHTTPServer XMLHttp ABC's a/b//\n/c ...\n\n!? $a+b<=c^~|d ((x))_y `z`",
        " caf\u00e9 !!\u0301 \u0301x \u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\uff0c\u4e16\u754c",
        " \u041f\u0440\u0438\u0432\u0435\u0442 \U0001f600\U0001f468\u200d\U0001f469 \ufeff\u2581a aaaaaaa whole",
        "<|im_start|>user\n<think> a</think><|im_end|> \n<s>b<unk> <|im_end|<thinking>  ",
    ]
)
BPE_TEXT = "Ali'dir a\u200cb " + TEXT
SPLITTERS = [
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum jina-es jina-de"
    " jina-v1-en jina-v2-code jina-v2-de jina-v2-es modern-bert roberta-bpe",
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo f2llmv2 solar-open grok-2 bailingmoe bailingmoe2 llada-moe",
    "qwen35",
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "dbrx smaug-bpe chatglm-bpe",
    "glm4 glm5",
    "tekken",
    "gpt-4o llama4 kanana2 minimax-m2 talkie",
    "granite-embed-multi-97m",
    "deepseek-llm",
    "deepseek-coder",
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
    "spark2_5",
    "falcon",
    "bloom poro-chat gpt3-finnish",
    "viking",
    "seed-coder",
    "minicpm5",
    "ufakzeka",
    "laguna",
    "exaone-moe",
    "k2-horizon",
    "default",
]
SPECIAL = {
    "<unk>": UNKNOWN,
    "<s>": CONTROL,
    "</s>": CONTROL,
    "<|endoftext|>": CONTROL,
    "<|im_start|>": CONTROL,
    "<|im_end|>": CONTROL,
    "<think>": USER_DEFINED,
    "</think>": USER_DEFINED,
    "<think": USER_DEFINED,
}
Keys = dict[str, Any]


def learn(symbols: list[str], longest: int) -> list[tuple[str, str]]:
    """Merges the commonest pair until none is short enough."""
    merges = []
    while pairs := Counter(
        (a, b) for a, b in zip(symbols, symbols[1:]) if len(a + b) <= longest and a + b not in SPECIAL
    ):
        best = max(pairs, key=lambda pair: (-len("".join(pair)), pairs[pair]))
        merges.append(best)
        merged: list[str] = []
        for symbol in symbols:
            merged.append(merged.pop() + symbol if merged and (merged[-1], symbol) == best else symbol)
        symbols = merged
    return merges


def vocabulary(model: str, typed: dict[str, int]) -> Keys:
    keys = {
        "model": model,
        "tokens": list(typed),
        "token_type": list(typed.values()),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def bpe() -> Keys:
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    spell = [chr(byte if byte in visible else 0x100 + hidden.index(byte)) for byte in range(256)]
    symbols = [spell[byte] for byte in BPE_TEXT.encode()]
    # This comes first to tell qwen35, which cuts there, from qwen2.
    symbol_and_accent = ("!", spell[0xCC])
    # So does this to tell ufakzeka, which has no contractions to cut after.
    past_contraction = ("d", "i")
    # And this to tell k2-horizon, whose words go on through a joiner.
    letter_and_joiner = ("a", spell[0xE2])
    merges = list(dict.fromkeys([symbol_and_accent, past_contraction, letter_and_joiner, *learn(symbols, 5), *zip(symbols, symbols[1:])]))
    # No merge makes " whole", so only a splitter that looks words up finds it.
    normal = [*spell, *map("".join, merges), spell[0x20] + "whole"]
    return vocabulary("gpt2", SPECIAL | dict.fromkeys(normal, NORMAL)) | {
        "tokenizer.ggml.merges": [*map(" ".join, merges)]
    }


def sentencepiece() -> Keys:
    symbols = list(TEXT.replace(" ", "\u2581"))
    pieces = [*map("".join, learn(symbols, 5)), *symbols]
    normal = [piece for piece in pieces if max(piece) < "\u4000" and "\n" not in piece]
    typed = SPECIAL | {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(normal, NORMAL)
    # Scores of both signs, with ties.
    scores = [float(4 - index * 7 % 31) for index in range(len(typed))]
    return vocabulary("llama", typed) | {"tokenizer.ggml.scores": scores}


def gemma4() -> Keys:
    # No merge makes the longest run of line ends, and some merges reach across one.
    symbols = list(TEXT.replace(" ", "\u2581"))
    merges = [pair for pair in learn(symbols, 5) if max("".join(pair)) < "\u4000" and pair != ("\n", "\n")]
    normal = [*(symbol for symbol in symbols if symbol < "\u4000"), *map("".join, merges), "\n\n"]
    typed = SPECIAL | {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(normal, NORMAL)
    return vocabulary("gemma4", typed) | {"tokenizer.ggml.merges": [*map(" ".join, merges)]}


def left_out(variant: Keys) -> str:
    """llama.cpp takes these spaces for U+000B, and so misses them in the ranges of DeepSeek's older patterns."""
    return "\u3000\u2028" if variant.get("tokenizer.ggml.pre") in ("deepseek-llm", "deepseek-coder") else ""


def tokenize(keys: Keys, words: str) -> dict[str, list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        model, text = Path(folder, "vocabulary.gguf"), Path(folder, "text")
        writer = gguf.GGUFWriter(model, "llama")
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        text.write_bytes(words.replace(left_out(keys), "").encode())
        command = ["llama-tokenize", "-m", str(model), "-f", str(text), "--ids", "--no-escape", "--log-disable"]
        ways = {"plain": ["--no-bos", "--no-parse-special"], "prompt": []}
        return {way: json.loads(subprocess.check_output(command + flags)) for way, flags in ways.items()}


def record(name: str, keys: Keys, groups: list[list[Keys]], text: str = TEXT) -> None:
    """The variants of a group must give the same ids, and no two groups may."""
    cases: list[dict[str, Any]] = []
    for variants in groups:
        first, *others = [tokenize(keys | variant, text) for variant in variants]
        assert all(other == first for other in others), variants
        assert all(case["prompt"] != first["prompt"] for case in cases), variants
        cases.append({"variants": variants, "left_out": left_out(variants[0]), **first})
    lines = [json.dumps(line, separators=(",", ":")) for line in [{"text": text, "keys": keys}, *cases]]
    (DATA / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    splitters = [[{"tokenizer.ggml.pre": name} for name in names.split()] for names in SPLITTERS]
    splitters[-1].append({})
    record("bpe", bpe(), splitters, BPE_TEXT)
    no_extras = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}
    record("sentencepiece", sentencepiece(), [[{}], [no_extras], [{"general.name": "Phi-3 Mini"}]])
    record("gemma4", gemma4(), [[{}, no_extras]])
