"""Converts embedding models and rerankers, and compares what onecopy and llama.cpp make of the results with the originals.

Four trained models come from Hugging Face. The other families are tiny random checkpoints, which are left in FOLDER.

    pip install sentence-transformers sentencepiece protobuf
    python compare_encoders.py target/debug/onecopy FOLDER      # with llama-server on PATH, and a Vulkan device
"""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

import numpy as np
import torch
import transformers
from compare_conversion import CORPUS, run, write_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "Le café naïve coûte 3 € à Zürich",
    "天気がいいので、散歩しましょう",
    "The quick brown fox jumps over the lazy dog, and then over another one. " * 3 + "The end",
]
TRAINED = {
    "sentence-transformers/all-MiniLM-L6-v2": "embedding",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embedding",
    "intfloat/e5-small-v2": "embedding",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "classifier",
}
RANDOM = {
    "nomic": "embedding", "gemma": "embedding", "xlm-roberta": "embedding", "xlm-roberta-reranker": "classifier",
    "qwen3-embedding": "embedding", "qwen3-reranker": "judge",
}  # fmt: skip
JUDGE_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
# The distance between embeddings of length 1, or the difference between scores.
LIMITS = {"F16": 2e-2, "Q8_0": 2e-1}


def model_and_tokenizer(kind: str, folder: Path) -> tuple[Any, Any]:
    if kind == "nomic":
        config = transformers.NomicBertConfig(**SIZES)
        return transformers.NomicBertModel(config), AutoTokenizer.from_pretrained(next(iter(TRAINED)))
    if kind.startswith("xlm-roberta"):
        sizes = SIZES | {"vocab_size": 250_002, "max_position_embeddings": 514, "type_vocab_size": 1}
        config = transformers.XLMRobertaConfig(**sizes, num_labels=1, layer_norm_eps=1e-5)
        ranks = kind.endswith("reranker")
        make = transformers.XLMRobertaForSequenceClassification if ranks else transformers.XLMRobertaModel
        return make(config), AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    sizes = SIZES | {"vocab_size": 640, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 2048}
    if kind == "gemma":
        write_tokenizer("sentencepiece", folder)
        sizes |= {"num_hidden_layers": 7, "query_pre_attn_scalar": 64, "sliding_window": 16}
        config = transformers.Gemma3TextConfig(**sizes, use_bidirectional_attention=True)
        roles = {"pad_token": "<unk>", "mask_token": "<unk>", "add_bos_token": True, "add_eos_token": True}
        tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, **roles, add_prefix_space=False)
        return transformers.Gemma3TextModel(config), tokenizer
    CORPUS.extend(["yes", "no"] * 100)
    write_tokenizer("qwen2", folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="</s>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_eos_token = kind == "qwen3-embedding"
    make = transformers.Qwen3Model if kind == "qwen3-embedding" else transformers.Qwen3ForCausalLM
    return make(transformers.Qwen3Config(**sizes, tie_word_embeddings=True)), tokenizer


def write_checkpoint(kind: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model, tokenizer = model_and_tokenizer(kind, folder)
    for weights in model.parameters():
        weights.data += torch.randn(weights.shape) * (0.2 if weights.dim() == 1 else weights.shape[1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if RANDOM[kind] == "embedding":
        pooling = {"xlm-roberta": "cls", "qwen3-embedding": "lasttoken"}.get(kind, "mean")
        shapes = [(128, 256), (256, 128)] if kind == "gemma" else []
        dense = [modules.Dense(*shape, bias=False, activation_function=None) for shape in shapes]
        steps = [modules.Transformer(str(folder)), modules.Pooling(128, pooling), *dense, modules.Normalize()]
        SentenceTransformer(modules=steps).save(str(folder), create_model_card=False)


@functools.cache
@torch.no_grad()
def expected(source: str, task: str, has_types: bool) -> np.ndarray:
    if task == "embedding":
        return np.array(SentenceTransformer(source).encode(TEXTS, normalize_embeddings=True))
    tokenizer = AutoTokenizer.from_pretrained(source)
    if task == "classifier":
        if has_types:
            scores = CrossEncoder(source).predict([(QUERY, text) for text in TEXTS], activation_fn=torch.nn.Identity())
            return np.array(scores)[:, None]
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
        return np.array([model(torch.tensor([tokenizer(QUERY, text).input_ids])).logits[0] for text in TEXTS])
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompts = [torch.tensor([tokenizer(JUDGE_PROMPT.format(QUERY, text)).input_ids]) for text in TEXTS]
    return np.array([model(prompt).logits[0, -1, answers].softmax(0)[:1] for prompt in prompts])


def computed(command: list[str], task: str) -> np.ndarray:
    """This asks the server, since `llama-embedding` sometimes exits before it has printed everything."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    route = "embeddings" if task == "embedding" else "rerank"
    body = json.dumps({"input": TEXTS} if task == "embedding" else {"query": QUERY, "documents": TEXTS}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/{route}", body, {"Content-Type": "application/json"})
    with subprocess.Popen([*command, f"--{route}", "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(150):
                with contextlib.suppress(URLError):
                    reply = json.load(urlopen(request))
                    rows = sorted(reply.get("data") or reply["results"], key=lambda row: row["index"])
                    return np.array([row.get("embedding") or [row["relevance_score"]] for row in rows])
                time.sleep(0.2)
        finally:
            server.terminate()
    sys.exit(f"no answer from {command}")


def compare(onecopy: str, name: str, source: str, task: str, **cache: str) -> bool:
    passed = True
    for quant, limit in LIMITS.items():
        model = run(onecopy, "pull", f"{name}:{quant}", **cache)
        commands = {
            "onecopy's CPU": [onecopy, "serve", model, "--device", "cpu"],
            "onecopy's GPU": [onecopy, "serve", model, "--device", "0"],
            "llama.cpp": ["llama-server", "-m", model, "-dev", "none", "-ub", "2048", "-c", "2048", "--log-disable"],
        }
        for engine, command in commands.items():
            # llama.cpp gives every token the first type, so its reference does too.
            reference = expected(source, task, has_types=engine != "llama.cpp")
            error = np.linalg.norm(computed(command, task) - reference, axis=1).max()
            cosine = f", a cosine of {1 - error**2 / 2:.6f}" if task == "embedding" else ""
            print(f"{name} {quant} on {engine}: off by {error:.1e}{cosine}", flush=True)
            passed &= bool(error < limit)
    return passed


def main() -> None:
    onecopy, home = sys.argv[1], Path(sys.argv[2])
    cache = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    results = [compare(onecopy, name, name, task, **cache) for name, task in TRAINED.items()]
    for kind, task in RANDOM.items():
        folder = home / "hub" / f"models--test--{kind}" / "snapshots" / ("0" * 40)
        if not folder.exists():
            write_checkpoint(kind, folder)
        results.append(compare(onecopy, f"test/{kind}", str(folder), task, **cache, HF_HUB_OFFLINE="1"))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
