#!/usr/bin/env python3
"""Records towers.json from transformers, and from Ollama, which must be on PATH.

    pip install gguf pillow torch torchvision "transformers>=5.27"
    ONECOPY_TEST_SAVE_TOWERS=FOLDER cargo test --lib synthetic::towers
    engine/src/synthetic/record_towers.py FOLDER llama.cpp/convert_hf_to_gguf.py

Each model and its projector become a checkpoint. llama.cpp's converter must make the same projector of that again. The
checkpoint's own processor and model then give the prompt, the features and the logits.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.numpy
import tokenizers
import torch
import transformers
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[3] / "cli/tests/models/families"))
import checkpoint
from checkpoint import Config, File, Weights
from record_ollama import ollama

# The first image is enlarged, and the second is reduced.
SIZES = [[50, 37], [230, 410]]
# For each pair of these sides, only the number of tokens is recorded.
SIDES = [5, 12, 20, 44, 49, 95, 97, 301, 999]
TEXTS = ["See:", "and", ",which?"]
FORCED = [301, 77]
IMAGE_TOKENS = 140
# So many numbers are kept of each vector of features or logits, at even steps.
KEPT = 64

SIGLIP = {
    "patch_embd": "embeddings.patch_embedding", "position_embd": "embeddings.position_embedding",
    "post_ln": "post_layernorm", "blk": "encoder.layers", "ln1": "layer_norm1", "ln2": "layer_norm2",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2",
}  # fmt: skip
QWEN = {
    "v": "visual", "patch_embd": "patch_embed.proj", "position_embd": "pos_embed", "post_ln": "merger.norm",
    "mm.0": "visual.merger.linear_fc1", "mm.2": "visual.merger.linear_fc2", "deepstack": "deepstack_merger_list",
    "fc1": "linear_fc1", "fc2": "linear_fc2", "blk": "blocks", "ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2",
}  # fmt: skip
# For each kind of tower, the parts of a projector's names and what they are in a checkpoint.
NAMES = {
    "gemma3": SIGLIP | {
        "v": "vision_tower", "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    },
    "idefics3": SIGLIP | {"v": "vision_model", "mm.model.fc": "connector.modality_projection.proj"},
    "qwen3vl_merger": QWEN,
    "gemma4v": SIGLIP | {
        "v": "vision_tower", "patch_embd": "patch_embedder.input_proj", "attn_out": "self_attn.o_proj",
        "position_embd.weight": "patch_embedder.position_embedding_table", "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm", "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm", "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm", "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj", "mm.input_projection": "embed_vision.embedding_projection",
    },
    "gemma4uv": {
        "v": "embed_vision", "patch_embd": "patch_dense", "position_embd.weight": "pos_embedding",
        "patch_norm.1": "patch_ln1", "patch_norm.2": "patch_ln2", "patch_norm.3": "pos_norm",
        "mm.input_projection": "embed_vision.multimodal_embedder.embedding_projection",
    },
}  # fmt: skip


class Pair:
    """A model's file and its projector."""

    def __init__(self, model: Path, projector: Path) -> None:
        self.model, self.projector = File(model), File(projector)
        self.keys = {key.removeprefix("vision."): value for key, value in self.projector.keys.items()}
        self.kind: str = self.keys["projector_type"]
        self.words: list[str] = gguf.GGUFReader(model).fields["tokenizer.ggml.tokens"].contents()


def tower_weights(pair: Pair) -> Weights:
    names, tensors, weights = NAMES[pair.kind], dict(pair.projector.tensors), {}
    if pair.kind == "qwen3vl_merger":
        frames = tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")
        tensors["v.patch_embd.weight"] = np.stack(frames, 2)
    parts = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    for name, values in tensors.items():
        name = re.sub(rf"\b({parts})\b", lambda part: names[part[0]], name)
        if "soft_emb_norm" in name:
            values = values - 1
        elif name.endswith(("_min", "_max")):
            values = values.reshape(())
        elif name.endswith("pos_embedding"):
            values = values.swapaxes(0, 1)
        elif name.endswith("input_proj.weight"):
            values = np.moveaxis(values, 1, -1).reshape(len(values), -1)
        elif name.endswith(("patch_ln1.weight", "patch_ln1.bias", "patch_dense.weight")):
            values = values.reshape(*values.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(values.shape)
        elif pair.kind == "gemma4v":
            name = name.replace("_proj.weight", "_proj.linear.weight")
        weights[f"model.{name}"] = values
    return weights


def config_of(pair: Pair) -> transformers.PreTrainedConfig:
    keys, tensors, text = pair.keys, pair.projector.tensors, checkpoint.config_of(pair.model)
    width, heads, layers = keys["embedding_length"], keys["attention.head_count"], keys["block_count"]
    vision: Config = {"hidden_size": width, "intermediate_size": keys["feed_forward_length"]}
    vision["patch_size"] = keys["patch_size"]
    usual = {"num_hidden_layers": layers, "num_attention_heads": heads}
    positions = tensors["v.position_embd.weight"].shape[-2]
    first, second, last = range(len(pair.words) - 3, len(pair.words))
    own: Config = {"image_token_id": last, "tie_word_embeddings": text["tie_word_embeddings"]}
    if pair.kind == "gemma3":
        vision |= usual | {"image_size": keys["image_size"], "vision_use_head": False}
        own |= {"model_type": "gemma3", "mm_tokens_per_image": 16, "boi_token_index": first, "eoi_token_index": second}
    elif pair.kind == "idefics3":
        vision |= usual | {"image_size": keys["image_size"]}
        own |= {"model_type": "idefics3", "scale_factor": keys["projector.scale_factor"], "pad_token_id": 0}
    elif pair.kind == "qwen3vl_merger":
        vision |= {"depth": layers, "num_heads": heads, "num_position_embeddings": positions}
        vision["out_hidden_size"] = text["hidden_size"]
        vision["deepstack_visual_indexes"] = np.flatnonzero(keys["is_deepstack_layers"]).tolist()
        own |= {"model_type": text["model_type"].removesuffix("_text"), "video_token_id": 0}
        own |= {"vision_start_token_id": first, "vision_end_token_id": second}
    elif pair.kind == "gemma4v":
        vision |= usual | {"num_key_value_heads": heads, "head_dim": width // heads}
        vision |= {"position_embedding_size": positions, "standardize": "v.std_bias" in tensors}
        vision["use_clipped_linears"] = "v.blk.0.attn_q.input_min" in tensors
        # This is so in the published checkpoints.
        text["use_bidirectional_attention"] = None if text["hidden_size_per_layer_input"] else "vision"
        own |= {"model_type": "gemma4", "boi_token_id": first, "eoi_token_id": second}
    else:
        vision = {"patch_size": keys["patch_size"], "mm_posemb_size": positions}
        vision |= {"mm_embed_dim": width, "output_proj_dims": width}
        text["model_type"] = "gemma4_unified_text"
        own["audio_config"] = {"audio_embed_dim": 32}
        own |= {"model_type": "gemma4_unified", "boi_token_id": first, "eoi_token_id": second}
    return transformers.AutoConfig.for_model(**own, text_config=text, vision_config=vision)


def model_of(pair: Pair) -> Any:
    plain = {"attn_implementation": "eager", "dtype": torch.float32}
    model = transformers.AutoModelForImageTextToText.from_config(config_of(pair), **plain)
    inside = "model.text_model." if pair.kind == "idefics3" else "model.language_model."
    text = checkpoint.weights_of(pair.model)
    weights = {re.sub(r"^model\.", inside, name): values for name, values in text.items()} | tower_weights(pair)
    weights.setdefault("lm_head.weight", text["model.embed_tokens.weight"])
    audio = {name: values for name, values in model.state_dict().items() if "audio" in name}
    model.load_state_dict(audio | {name: torch.tensor(values.copy()) for name, values in weights.items()})
    return model.eval()


def processor_of(pair: Pair) -> tuple[Any, str]:
    """The processor, and what its chat template writes for an image."""
    keys, (first, second, last) = pair.keys, pair.words[-3:]
    bytes_alone = tokenizers.models.BPE({word: index for index, word in enumerate(pair.words)}, [], byte_fallback=True)
    named = {"boi_token": first, "eoi_token": second, "image_token": last}
    named |= {"audio_token": "</s>", "boa_token": "</s>", "eoa_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(bytes_alone), extra_special_tokens=named, pad_token="<unk>"
    )
    tokenizer.add_tokens([word for word in pair.words if re.fullmatch("<[^0].*>", word)], special_tokens=True)
    colours = {"image_mean": keys["image_mean"], "image_std": keys["image_std"]}
    if pair.kind == "gemma3":
        images = transformers.Gemma3ImageProcessor(
            size=dict.fromkeys(["width", "height"], keys["image_size"]), **colours
        )
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16), first
    if pair.kind == "idefics3":
        sizes = {"size": keys["preproc_image_size"], "max_image_size": keys["image_size"]}
        images = transformers.Idefics3ImageProcessorPil(
            **{n: {"longest_edge": side} for n, side in sizes.items()}, **colours
        )
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=16), last
    if pair.kind == "qwen3vl_merger":
        area = (2 * keys["patch_size"]) ** 2
        size = {"shortest_edge": 64 * area, "longest_edge": IMAGE_TOKENS * area}
        images = transformers.Qwen2VLImageProcessor(size=size, patch_size=keys["patch_size"], **colours)
        processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
        return processor, first + last + second
    family = "Gemma4" if pair.kind == "gemma4v" else "Gemma4Unified"
    audio, images, video, whole = (
        getattr(transformers, family + part)
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    return whole(audio(), images(patch_size=keys["patch_size"], max_soft_tokens=IMAGE_TOKENS), tokenizer, video()), last


def image(width: int, height: int) -> Image.Image:
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.stack([x * 5 + y, x // 9 * 70 + y // 7 * 40, x * y // 8], -1).astype(np.uint8))


def kept(values: torch.Tensor) -> list[float]:
    flat = values.flatten()
    return [float(f"{flat[index * (len(flat) - 1) // (KEPT - 1)]:.4g}") for index in range(KEPT)]


def outputs_of(model: Any, processor: Any, placeholder: str) -> Config:
    """The prompt's tokens, the features of each level, and the logits of the prompt's end and each forced token."""
    text = "<s>" + placeholder.join(TEXTS)
    inputs = dict(processor(text=[text], images=[[image(*size) for size in SIZES]], return_tensors="pt"))
    prompt = inputs["input_ids"][0].tolist()
    calls: list[Config] = []
    text_model = getattr(model.model, "text_model", None) or model.model.language_model
    text_model.register_forward_pre_hook(lambda _, __, named: calls.append(named), with_kwargs=True)
    logits = model.generate(
        **inputs,
        max_new_tokens=len(FORCED) + 1,
        prefix_allowed_tokens_fn=lambda _, tokens: [[*FORCED, 0][len(tokens) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
        # Only with this cache does the unified Gemma 4 get the masks that its code describes, and that llama.cpp has.
        cache_implementation="static" if model.config.model_type == "gemma4_unified" else None,
    ).logits
    is_image = inputs["input_ids"][0] == model.config.image_token_id
    levels = [calls[0]["inputs_embeds"][0, is_image], *(calls[0].get("deepstack_visual_embeds") or [])]
    return {"prompt": prompt, "features": [kept(level) for level in levels], "logits": [kept(row) for row in logits]}


def lengths_of(processor: Any, placeholder: str) -> list[int]:
    images = (image(width, height) for width in SIDES for height in SIDES)
    return [len(processor(text=["<s>" + placeholder], images=[[each]])["input_ids"][0]) for each in images]


def save(model: Any, processor: Any, folder: Path) -> None:
    """In the layout of the published checkpoints, which is what the converters know."""
    for part in model, processor, processor.image_processor:
        part.save_pretrained(folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights = {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", name): values for name, values in weights.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def assert_converts_back(pair: Pair, folder: Path, converter: str) -> None:
    command = [sys.executable, converter, folder, "--mmproj", "--outtype", "f32", "--outfile", folder / "mmproj.gguf"]
    subprocess.run([str(word) for word in command], check=True, capture_output=True)
    converted = File(folder / "mmproj.gguf")
    keys = {key: value for key, value in converted.keys.items() if "audio" not in key}
    assert keys == pair.projector.keys, keys
    assert {name for name in converted.tensors if not name.startswith("mm.a.")} == pair.projector.tensors.keys()
    for name, values in pair.projector.tensors.items():
        np.testing.assert_allclose(converted.tensors[name], values, 1e-3, 1e-4, err_msg=name, strict=True)


def in_ollama(pair: Pair, folder: Path, environment: dict[str, str]) -> Config:
    """How Ollama spells the tower in the model's own file: its keys, the names that differ, and what it adds."""
    (folder / "Modelfile").write_text("FROM .\n")
    subprocess.run(["ollama", "create", folder.name], cwd=folder, env=environment, check=True, capture_output=True)
    store = Path(environment["OLLAMA_MODELS"])
    layer = json.loads(next(store.glob(f"manifests/*/*/{folder.name}/latest")).read_text())["layers"][0]
    blob, ours = File(store / "blobs" / layer["digest"].replace(":", "-")), dict(pair.projector.tensors)
    if pair.kind == "qwen3vl_merger":
        frames = np.stack([ours.pop("v.patch_embd.weight"), ours.pop("v.patch_embd.weight.1")], 2)
        ours["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
        for name in [name for name in ours if "qkv" in name]:
            ours |= zip([name.replace("qkv", part) for part in "qkv"], np.split(ours.pop(name), 3), strict=True)
    theirs = {name: values for name, values in blob.tensors.items() if name.startswith(("v.", "mm.", "model."))}
    renamed = {}
    for name, values in ours.items():
        alike = (other for other in [name, *theirs] if other in theirs and theirs[other].shape == values.shape)
        renamed[name] = next(other for other in alike if np.allclose(theirs[other], values, 2e-3, 1e-4))
        del theirs[renamed[name]]
    return {
        "keys": {key: value for key, value in blob.keys.items() if key.startswith(("vision.", "mm."))},
        "renamed": {name: other for name, other in renamed.items() if name != other},
        "added": {name: values.size for name, values in theirs.items()},
    }


def main() -> None:
    folder, converter = Path(sys.argv[1]), sys.argv[2]
    torch.set_grad_enabled(False)
    recorded: Config = {"sizes": SIZES, "sides": SIDES, "texts": TEXTS, "forced": FORCED}
    with tempfile.TemporaryDirectory() as scratch, ollama(Path(scratch)) as environment:
        for projector in sorted(folder.glob("mmproj-*.gguf")):
            name = projector.stem.removeprefix("mmproj-")
            pair, saved = Pair(folder / f"{name}.gguf", projector), Path(scratch, name)
            model, (processor, placeholder) = model_of(pair), processor_of(pair)
            recorded[name] = outputs_of(model, processor, placeholder) | {"lengths": lengths_of(processor, placeholder)}
            save(model, processor, saved)
            assert_converts_back(pair, saved, converter)
            # Ollama converts no others.
            if pair.kind in ("gemma3", "gemma4v", "qwen3vl_merger"):
                recorded[f"{name} in Ollama"] = in_ollama(pair, saved, environment)
    lines = [f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in recorded.items()]
    Path(__file__).with_name("towers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
