"""Turns a GGUF file back into the configuration and the weights of a transformers model."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

Config = dict[str, Any]
Weights = dict[str, np.ndarray]

MODEL_TYPES = {
    "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text", "gemma4": "gemma4_text", "gpt-oss": "gpt_oss",
    "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "qwen3next": "qwen3_next",
    "qwen2vl": "qwen2_5_vl_text", "qwen3vl": "qwen3_vl_text", "qwen3vlmoe": "qwen3_vl_moe_text",
    "mistral3": "ministral3",
}  # fmt: skip
HYBRIDS = "qwen35", "qwen35moe", "qwen3next"
# Those in a layer are relative to it. A name is looked up whole, and then without `.weight` or `.bias`.
NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer", "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm", "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm", "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj", "ffn_gate_inp": "mlp.gate", "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
}  # fmt: skip
GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z", "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b", "ssm_conv1d": "linear_attn.conv1d", "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log", "ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj", "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj", "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}  # fmt: skip
OWN_NAMES = {
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma4": GEMMA | {
        "layer_output_scale.weight": "layer_scalar", "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm", "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj", "ffn_down_exps.weight": "experts.down_proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2", "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    "qwen35": QWEN35,
    "qwen35moe": QWEN35,
    "qwen3next": QWEN35 | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
    "deepseek2": {
        "attn_q_a": "self_attn.q_a_proj", "attn_q_a_norm": "self_attn.q_a_layernorm", "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa", "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj", "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    } | {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "gpt-oss": {
        "attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router",
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias", "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
}  # fmt: skip


class File:
    """A GGUF file. Its keys are without the family's prefix, and its tensors are `f32`, outermost side first."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.family: str = reader.fields["general.architecture"].contents()
        own = {key: field for key, field in reader.fields.items() if key.startswith(f"{self.family}.")}
        self.keys: Config = {key.partition(".")[2]: field.contents() for key, field in own.items()}
        self.stored = {tensor.name: tensor for tensor in reader.tensors}
        self.tensors: Weights = {
            tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
            for tensor in reader.tensors
        }


def layer_types(layers: int, period: int, other: str) -> list[str]:
    return [other if (layer + 1) % period else "full_attention" for layer in range(layers)]


def deepseek_config(keys: Config) -> Config:
    """What DeepSeek-V2, DeepSeek-V3 and GLM-4.7-Flash have beside the usual settings."""
    key, value = (keys.get(f"{name}_mla", keys[name]) for name in ("attention.key_length", "attention.value_length"))
    rotated, groups = keys["rope.dimension_count"], keys.get("expert_group_count", 1)
    is_sigmoid = keys.get("expert_gating_func") == 2
    return {
        "model_type": "deepseek_v2" if not is_sigmoid else "deepseek_v3" if groups > 1 else "glm4_moe_lite",
        "num_key_value_heads": keys["attention.head_count"], "head_dim": rotated, "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated, "v_head_dim": value, "kv_lora_rank": keys["attention.kv_lora_rank"],
        "q_lora_rank": keys["attention.q_lora_rank"] or None,
        "first_k_dense_replace": keys["leading_dense_block_count"],
        "n_routed_experts": keys["expert_count"], "n_shared_experts": keys["expert_shared_count"],
        "n_group": groups, "topk_group": keys.get("expert_group_used_count", 1),
        "topk_method": "noaux_tc" if is_sigmoid else "group_limited_greedy" if groups > 1 else "greedy",
        "scoring_func": "sigmoid" if is_sigmoid else "softmax",
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }  # fmt: skip


def config_of(file: File) -> Config:
    """In the spelling of the published checkpoints, which transformers and Ollama both read."""
    family, keys, tensors = file.family, file.keys, file.tensors
    layers, width, heads = keys["block_count"], keys["embedding_length"], keys["attention.head_count"]
    head_size, base = keys["attention.key_length"], keys["rope.freq_base"]
    original, window = keys.get("rope.scaling.original_context_length"), keys.get("attention.sliding_window")
    count, used = keys.get("expert_count"), keys.get("expert_used_count")
    config: Config = {
        "model_type": MODEL_TYPES.get(family, family), "vocab_size": len(tensors["token_embd.weight"]),
        "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": keys["feed_forward_length"],
        "num_attention_heads": heads, "num_key_value_heads": keys["attention.head_count_kv"], "head_dim": head_size,
        "max_position_embeddings": keys["context_length"], "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_theta": base, "tie_word_embeddings": "output.weight" not in tensors,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    if (kind := keys.get("rope.scaling.type", "none")) != "none":
        config["rope_scaling"] = {"type": kind, "rope_type": kind, "factor": keys["rope.scaling.factor"]}
    if kind == "yarn":
        own = {"beta_fast": "rope.scaling.yarn_beta_fast", "attn_factor": "rope.scaling.yarn_attn_factor"}
        config["rope_scaling"] |= {name: keys[key] for name, key in own.items() if key in keys}
        config["rope_scaling"] |= {"original_max_position_embeddings": original}
        if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
            scale = round(multiplier * 10, 4) if family == "deepseek2" else multiplier
            config["rope_scaling"] |= {"mscale": scale, "mscale_all_dim": scale}
    if count:
        config |= {"num_experts_per_tok": used}
    if count and family in ("llama", "gpt-oss"):
        config |= {"num_local_experts": count, "intermediate_size": keys["expert_feed_forward_length"]}
    elif count:
        config |= {"num_experts": count, "moe_intermediate_size": keys["expert_feed_forward_length"]}
    if count and family.startswith("qwen3"):
        config |= {"norm_topk_prob": True}

    if family == "llama" and count:
        config |= {"model_type": "mixtral"}
    elif "vl" in family:
        config["rope_scaling"] = {"type": "default", "mrope_section": keys["rope.dimension_sections"][:3]}
    elif family == "phi3":
        config |= {"partial_rotary_factor": keys["rope.dimension_count"] / head_size, "sliding_window": window}
        config |= {"original_max_position_embeddings": original}
        if "rope_factors_long.weight" in tensors:
            factors = {f"{kind}_factor": tensors[f"rope_factors_{kind}.weight"].tolist() for kind in ("short", "long")}
            config["rope_scaling"] = {"type": "longrope"} | factors
    elif family == "mistral3" and kind == "none":
        config |= {"model_type": "mistral", "sliding_window": None}
    elif family == "mistral3":
        own = {"rope_theta": config.pop("rope_theta"), "llama_4_scaling_beta": keys["attention.temperature_scale"]}
        config["rope_parameters"] = config.pop("rope_scaling") | own | {"beta_fast": 32.0, "beta_slow": 1.0}
    elif family == "deepseek2":
        config |= deepseek_config(keys)
    elif family == "gemma2":
        # The 27B's configuration has 144, which is its width over its heads.
        config |= {"query_pre_attn_scalar": width // heads if layers == 46 else head_size, "sliding_window": window}
        config |= {name: keys[name] for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    elif family == "gemma3":
        # The 27B's configuration has 168, which is its width over its heads.
        config |= {"query_pre_attn_scalar": width // heads if layers == 62 else head_size}
        config |= {"sliding_window": window, "sliding_window_pattern": keys.get("attention.sliding_window_pattern", 6)}
    elif family == "gemma4":
        sliding, kv_heads = keys["attention.sliding_window_pattern"], keys["attention.head_count_kv"]
        rotated = float(np.mean(tensors["rope_freqs.weight"] == 1))
        del config["rope_theta"]
        config |= {
            "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
            "sliding_window": window, "head_dim": keys["attention.key_length_swa"], "global_head_dim": head_size,
            "num_key_value_heads": kv_heads[0], "num_global_key_value_heads": kv_heads[-1],
            "attention_k_eq_v": f"blk.{sliding.index(False)}.attn_v.weight" not in tensors,
            "num_kv_shared_layers": keys["attention.shared_kv_layers"],
            "hidden_size_per_layer_input": keys["embedding_length_per_layer_input"],
            "vocab_size_per_layer_input": config["vocab_size"], "enable_moe_block": bool(count), "top_k_experts": used,
            "final_logit_softcapping": keys["final_logit_softcapping"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]},
                "full_attention": {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": rotated},
            },
        }  # fmt: skip
    elif family in HYBRIDS:
        del config["rope_theta"]
        config |= {
            "layer_types": layer_types(layers, keys["full_attention_interval"], "linear_attention"),
            "full_attention_interval": keys["full_attention_interval"],
            "linear_conv_kernel_dim": keys["ssm.conv_kernel"], "linear_key_head_dim": keys["ssm.state_size"],
            "linear_value_head_dim": keys["ssm.state_size"], "linear_num_key_heads": keys["ssm.group_count"],
            "linear_num_value_heads": keys["ssm.time_step_rank"],
            "shared_expert_intermediate_size": keys["feed_forward_length"],
            "rope_parameters": {
                "rope_type": "default", "rope_theta": base, "mrope_interleaved": True,
                "mrope_section": keys["rope.dimension_sections"][:3],
                "partial_rotary_factor": keys["rope.dimension_count"] / head_size,
            },
        }  # fmt: skip
        if family == "qwen3next":
            config |= {name: config["rope_parameters"][name] for name in ("rope_theta", "partial_rotary_factor")}
            del config["rope_parameters"]
    elif family == "gpt-oss":
        config |= {"sliding_window": window, "experts_per_token": used, "initial_context_length": original}
        config["rope_scaling"]["truncate"] = False
    return config


def alternate(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Each expert's first gate row, its first up row, its second gate row, and so on."""
    return np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])


def in_groups(values: np.ndarray, file: File, axis: int = 0) -> np.ndarray:
    """DeltaNet's value heads, from one for each key head in turn to all of one key head's together."""
    keys = file.keys
    if not keys.get("ssm.v_head_reordered", file.family != "qwen3next"):
        return values
    key_heads, values = keys["ssm.group_count"], np.moveaxis(values, axis, 0)
    heads = values.reshape(keys["ssm.time_step_rank"] // key_heads, key_heads, -1)
    return np.moveaxis(heads.swapaxes(0, 1).reshape(values.shape), 0, axis)


def unconverted(file: File, name: str, values: np.ndarray) -> np.ndarray:
    """Undoes what conversion did to the values of the tensor that has this `name` in its layer."""
    family, keys = file.family, file.keys
    if family in ("llama", "mistral3") and name in ("attn_q.weight", "attn_k.weight"):
        pairs = values.reshape(-1, keys["attention.key_length"] // 2, 2, values.shape[1])
        return pairs.swapaxes(1, 2).reshape(values.shape)
    if family == "gpt-oss" and name.endswith("_exps.weight"):
        return values.swapaxes(1, 2)
    if family in ("gemma2", "gemma3", *HYBRIDS) and name.endswith("norm.weight") and name != "ssm_norm.weight":
        return values - 1
    if family not in HYBRIDS:
        return values
    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        start = len(values) - keys["ssm.inner_size"]
        values = np.concatenate([values[:start], in_groups(values[start:], file)])
    elif name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias", "ssm_a", "ssm_out.weight"):
        values = in_groups(values, file, axis=int(name == "ssm_out.weight"))
    if name == "ssm_a":
        return np.log(-values)
    if name in ("ssm_conv1d.weight", "ffn_gate_inp_shexp.weight"):
        return np.expand_dims(values, -2)
    return values


def weights_of(file: File) -> Weights:
    tensors = {name: values for name, values in file.tensors.items() if not name.startswith("rope_")}
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        both = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        fused = alternate(*both) if file.family == "gpt-oss" else np.concatenate(both, 1)
        tensors[name.replace("gate", "gate_up")] = fused
    for name in [name for name in tensors if name.endswith("attn_gate.weight") and file.family == "qwen3next"]:
        # Each key head has its query, its key, its values and their gates together.
        mixed, groups = tensors.pop(name.replace("gate", "qkv")), file.keys["ssm.group_count"]
        parts = *np.split(mixed, np.array([1, 2]) * groups * file.keys["ssm.state_size"]), tensors.pop(name)
        fused = np.concatenate([part.reshape(groups, -1, mixed.shape[1]) for part in parts], 1)
        tensors[name.replace("attn_gate", "ssm_in")] = fused.reshape(-1, mixed.shape[1])
    for name in [name for name in tensors if name.endswith("attn_k_b.weight")]:
        # Each head has its map to keys, which conversion has transposed, and then its map to values.
        fused = np.concatenate([tensors.pop(name).swapaxes(1, 2), tensors.pop(name.replace("k_b", "v_b"))], 1)
        tensors[name.replace("k_b", "kv_b")] = fused.reshape(-1, fused.shape[2])
    names, weights = NAMES | OWN_NAMES.get(file.family, {}), {}
    for whole, values in tensors.items():
        name = re.sub(r"^blk\.\d+\.", "", whole)
        layer = whole.removesuffix(name).replace("blk", "model.layers")
        stem, _, end = name.rpartition(".")
        weights[layer + (names.get(name) or f"{names[stem]}.{end}")] = unconverted(file, name, values)
    return weights


class TextAlone(torch.nn.Module):
    """The text model of one that also sees, with its output matrix. transformers has no class for that."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model, self.lm_head = model, torch.nn.Linear(model.config.hidden_size, model.config.vocab_size, bias=False)

    def forward(self, tokens: torch.Tensor) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.model(tokens).last_hidden_state))


def model_of(file: File) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(**config_of(file))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    weights = {name: torch.tensor(values.copy()) for name, values in weights_of(file).items()}
    if "vl" in file.family:
        model = TextAlone(transformers.AutoModel.from_config(config, **plain))
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, **plain)
    model.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights)
    return model.eval()


def last_logits(model: torch.nn.Module, tokens: list[int]) -> np.ndarray:
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -1].numpy()
