"""A drafter's keys and tensors, under the names that llama.cpp's converter gives them.

The released `gguf` package does not know the `dflash` architecture, so its names are here.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

ARCHITECTURE = "dflash"

# GGUF's name for a key, and config.json's.
_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "block_size": "block_size",
}
_REALS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "input_embedding_scale",
}
_CONVOLVED = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_LILICORR_COUNTS = ("hidden_size", "candidate_topk", "num_heads", "num_layers", "factor_dim")

# A part of a tensor's name, and what takes its place. They are applied in this order.
_RENAMES = {
    r"^layers\.": "blk.",
    r"^hidden_norm": "enc.output_norm",
    r"^norm": "output_norm",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm|mlp_norm": "ffn_norm",
    r"self_attn\.o_proj|attn\.out_proj": "attn_output",
    r"self_attn\.(\w)(?:_proj)?": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"attention_conv\.": "attn_conv_",
    r"mlp_conv\.": "ffn_conv_",
    r"base_kernel": "base",
    r"kernel_projection": "proj",
    r"candidate_selector\.(\w+)_codebook": r"selector_\1.weight",
    r"candidate_selector\.hidden_projection": "selector_hidden",
    r"markov_head\.": "",
    r"confidence_head\.proj": "conf_proj",
}


def keys(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The keys that describe a drafter. `config` has all of config.json's keys at one level."""
    own: dict[str, Any] = {key: config[name] for key, name in _COUNTS.items() if config.get(name)}
    own |= {key: float(config[name]) for key, name in _REALS.items() if config.get(name)}
    own["attention.causal"] = config["is_causal"]
    own["target_layers"] = [index + 1 for index in config["target_layer_ids"]]
    if config.get("factor"):
        own["rope.scaling.type"] = "yarn"
    if config["sliding_window"]:
        pattern = [kind == "sliding_attention" for kind in config["layer_types"]]
        own["attention.sliding_window_pattern"] = pattern
    if config.get("conv_kernel_size"):
        own |= {key: config.get(key, 0) for key in _CONVOLVED}
    if "markov_rank" in config:
        own["sample_from_anchor"] = config["sample_from_anchor"]
        own["has_confidence_head"] = "confidence_head.proj.weight" in weights
    found = {f"{ARCHITECTURE}.{key}": value for key, value in own.items()}
    if "lilicorr_hidden_size" in config:
        found |= {f"lilicorr.{key}": config[f"lilicorr_{key}"] for key in _LILICORR_COUNTS}
        found["lilicorr.mlp_hidden_size"] = len(weights["lilicorr.layers.0.mlp.up_proj.weight"])
        for key in ("vector_eps", "logit_scale"):
            found[f"lilicorr.{key}"] = float(config[f"lilicorr_{key}"])
    return found


def matrices_and_rest(
    config: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors that may be rounded or quantised, and those that llama.cpp needs in float32."""
    head = {name: weight for name, weight in weights.items() if name.startswith("lilicorr.")}
    rest = _lilicorr(config, head) if head else {}
    matrices: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if name not in head:
            (matrices if weight.ndim == 2 else rest)[_renamed(name)] = weight
    return matrices, rest


def limits(config: Mapping[str, Any]) -> list[str]:
    """The reasons for which llama.cpp's loader would refuse this drafter."""
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    count = config.get("selector_top_k") or config.get("lilicorr_candidate_topk", 0)
    found = {
        "only its sliding layers are causal inside the block, and llama.cpp has one switch for all "
        "(`train --from RUN --set drafter.causal=false` adapts it)": "is_causal" not in config,
        f"ranking {count} candidates needs a target that is at least {count * (count + 1)} wide, "
        f"and this one is {width}": width < count * (count + 1),
        f"its LiLiCorr head has more layers than its backbone's {depth}": (
            depth < config.get("lilicorr_num_layers", 0)
        ),
    }
    return [text for text, holds in found.items() if holds]


def _renamed(name: str) -> str:
    for part, replacement in _RENAMES.items():
        name = re.sub(part, replacement, name)
    return name


def _lilicorr(config: Mapping[str, Any], head: dict[str, Tensor]) -> dict[str, Tensor]:
    """The head's layers, and then its feature MLP, are numbered on from the backbone's layers."""
    first, block = config["num_hidden_layers"], config["block_size"]
    last = f"blk.{first + config['lilicorr_num_layers']}."
    slots = torch.arange(block - 1).repeat_interleave(config["lilicorr_candidate_topk"])
    apart = slots[:, None] - slots  # [nodes, nodes]
    bias = head["lilicorr.relative_slot_bias"].float()[:, apart + block - 1]
    bias += head["lilicorr.same_slot_bias"].float()[:, None, None] * (apart == 0)
    tensors = {"lilicorr.attention_bias.bias": bias}
    for name, weight in head.items():
        if name.endswith("_embedding"):
            tensors[f"{name}.weight"] = weight.flatten(0, -2)
        elif ".in_proj_" in name:
            tensors[name.replace(".in_proj_", ".in_proj.")] = weight
        elif inside := re.fullmatch(r"lilicorr\.layers\.(\d+)\.(.*)", name):
            tensors[_renamed(f"blk.{first + int(inside[1])}.{inside[2]}")] = weight
        elif inside := re.fullmatch(r"lilicorr\.feature_(.*)", name):
            tensors[_renamed(last + re.sub("^norm", "mlp_norm", inside[1]))] = weight
        elif not name.endswith("_slot_bias"):
            tensors[name] = weight
    return tensors
