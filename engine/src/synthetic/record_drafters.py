#!/usr/bin/env python3
"""Records drafters.json from llama.cpp and from transformers.

    pip install gguf torch "transformers>=5.27"
    ONECOPY_TEST_SAVE_DRAFTERS=FOLDER cargo test --lib synthetic::drafters
    engine/src/synthetic/record_drafters.py FOLDER DRAFT_LOGITS    # the program built from record_drafters.cpp

The target has read all of the prompt but its last token, at position p. That token and then each of the drafts is the
input of one step. The two references differ for Gemma: with a window of W, the assistant's sliding layers see the keys
from p - W + 1 in llama.cpp, and from p - W - 1 in transformers.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

sys.path.append(str(Path(__file__).resolve().parents[3] / "cli/tests/models/families"))
import checkpoint

PROMPT = [1] + [3 + index * 131 % 330 for index in range(1, 24)]
DRAFTS = [301, 77]
STEPS = 1 + len(DRAFTS)
# Each logit is a random projection of the last state, so a few say as much as all.
STRIDE = 7
PLAIN: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}


def llama_cpp(program: str, model: Path, drafter: Path) -> np.ndarray:
    command = [program, model, drafter, STEPS, *PROMPT, *DRAFTS]
    printed = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout
    return np.loadtxt(printed.splitlines())


def qwen(trunk: Path, drafter: Path) -> np.ndarray:
    """The block is a transformers model of one layer, whose input is made here."""
    target, file = checkpoint.model_of(checkpoint.File(trunk)), checkpoint.File(drafter)
    prefix = f"blk.{file.keys['block_count'] - 1}."
    eh_proj, enorm, hnorm, norm = (
        file.tensors.pop(f"{prefix}nextn.{name}.weight") for name in ("eh_proj", "enorm", "hnorm", "shared_head_norm")
    )
    file.tensors = {name.replace(prefix, "blk.0."): values for name, values in file.tensors.items()}
    file.tensors["output_norm.weight"] = norm
    file.keys |= {"block_count": 1, "full_attention_interval": 1}
    block = checkpoint.model_of(file)

    def normed(values: torch.Tensor, weights: np.ndarray) -> torch.Tensor:
        return torch.rms_norm(values, weights.shape, torch.tensor(weights), target.config.rms_norm_eps)

    embeddings = target.get_input_embeddings()(torch.tensor(PROMPT + DRAFTS))
    states = target.base_model(torch.tensor([PROMPT[:-1]])).last_hidden_state[0]
    states = torch.cat([torch.zeros_like(states[:1]), states])
    for _ in range(STEPS):
        joined = torch.cat([normed(embeddings[: len(states)], enorm), normed(states, hnorm)], -1)
        outputs = block.base_model(inputs_embeds=joined[None] @ torch.tensor(eh_proj).T, use_cache=False)
        states = torch.cat([states, outputs.last_hidden_state[0, -1:]])
    return np.asarray(block.get_output_embeddings()(states[-STEPS:]))


def assistant_of(path: Path, target: transformers.PreTrainedModel, e_kind: bool) -> transformers.PreTrainedModel:
    file = checkpoint.File(path)
    file.family, keys = "gemma4", file.keys
    projections = {
        f"{name}.weight": file.tensors.pop(f"nextn.{name}.weight") for name in ("pre_projection", "post_projection")
    }
    keys["final_logit_softcapping"] = None
    keys["attention.head_count_kv"] = np.ravel(keys["attention.head_count_kv"]).tolist()
    text = checkpoint.config_of(file) | {"vocab_size_per_layer_input": 0, "attention_k_eq_v": not e_kind}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=target.config.hidden_size)
    assistant = transformers.AutoModelForCausalLM.from_config(config, **PLAIN)
    weights = {name: torch.tensor(values) for name, values in (checkpoint.weights_of(file) | projections).items()}
    assistant.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights)
    assistant.generation_config.num_assistant_tokens = STEPS
    return assistant.eval()


def gemma(model: Path, drafter: Path, narrowed: bool = False) -> np.ndarray:
    """The first draft after a prefill, from transformers' generator, which embeds our tokens in place of its own.

    If `narrowed`, it is handed only the sliding keys that llama.cpp sees.
    """
    target = checkpoint.model_of(checkpoint.File(model))
    assistant = assistant_of(drafter, target, e_kind=target.config.hidden_size_per_layer_input > 0)
    forced = iter([PROMPT[-1], *DRAFTS])
    embed: Any = lambda _: target.get_input_embeddings()(torch.tensor([[next(forced)]]))
    generator = SinglePositionMultiTokenCandidateGenerator(
        assistant, embed, transformers.GenerationConfig(max_length=256)
    )
    prompt: Any = torch.tensor([PROMPT])
    outputs = target(prompt[:, :-1], **generator.model_kwargs_overrides)
    if narrowed:
        start, shared = len(PROMPT) - target.config.sliding_window, outputs.shared_kv_states
        shared["sliding_attention"] = tuple(states[:, :, start:] for states in shared["sliding_attention"])
    _, logits = generator.get_candidates(prompt, {"attention_mask": torch.ones_like(prompt)}, outputs, False, 0)
    return np.asarray(logits)[0]


def main() -> None:
    folder, program = Path(sys.argv[1]), sys.argv[2]
    torch.set_grad_enabled(False)
    lines = [f'"prompt": {PROMPT}', f'"drafts": {DRAFTS}', f'"stride": {STRIDE}']
    for kind in "qwen35", "qwen35moe", "gemma4", "gemma4-e":
        model, drafter = folder / f"{kind}.gguf", folder / f"mtp-{kind}.gguf"
        if kind.startswith("qwen"):
            trunk = folder / f"{kind}-trunk.gguf"
            first, second = llama_cpp(program, model, model), qwen(trunk, drafter)
            np.testing.assert_array_equal(first, llama_cpp(program, trunk, drafter))
        else:
            first, second = llama_cpp(program, model, drafter), gemma(model, drafter)
        agreeing = second if kind.startswith("qwen") else gemma(model, drafter, narrowed=True)
        error = np.linalg.norm(first - agreeing) / np.linalg.norm(agreeing)
        print(f"{kind}: on the same keys, the two differ by {error:.1e}")
        assert error < 2e-3
        for reference, steps in ("llama.cpp", first), ("transformers", second):
            kept = [[round(logit, 4) for logit in logits[::STRIDE]] for logits in steps.tolist()]
            lines.append(f'"{kind} in {reference}": {json.dumps(kept, separators=(",", ":"))}')
    Path(__file__).with_name("drafters.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
