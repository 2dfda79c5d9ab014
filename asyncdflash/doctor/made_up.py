"""A small random target, with a drafter's first weights and conversations, all from fixed seeds."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from asyncdflash.config import Config, load_config
from asyncdflash.data.steps import Sample
from asyncdflash.model.drafter.initial import initial_weights
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.run.checkpoint import FEATURE_SCALE

_WIDTH, _TOKENS, _ANCHORS = 256, 256, 24
_VOCABULARY = 20_000  # more than one tile of logits, on a GPU too
_CEILINGS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY),
    **dict.fromkeys(("intermediate_size", "shared_expert_intermediate_size"), _WIDTH),
    **dict.fromkeys(("moe_intermediate_size", "sliding_window"), 64),
    "num_kv_shared_layers": 0,
}
# The recipe of a large target, at a small size.
_RECIPE = {
    "data.max_length": _TOKENS,
    "drafter.layers": 2,
    "drafter.block_size": 16,
    "drafter.mask_token_id": 3,
    "train.micro_tokens": _TOKENS,
    "train.anchors": _ANCHORS,
    "train.optimizer": "adamw",
    "train.vocabulary": "full",
    "train.lr": 1e-3,
}


def save_target(like: Any, folder: Path) -> Config:
    """Write a target with the kinds of layer and the heads of the config `like`, or else Qwen3's.

    Returns the config of a run on it.
    """
    like = like or transformers.Qwen3Config(num_attention_heads=4, num_key_value_heads=2)
    small = _shrunk(like.get_text_config())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.float32)
    for module in model.modules():
        # Gemma 4 learns its attention's scale. Left at 1, it magnifies rounding into a failure.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data /= module.head_dim**0.5
    # So that every device holds exactly the same weights.
    model.to(torch.bfloat16).save_pretrained(folder / "target")
    places = {"target.model": str(folder / "target"), "cache.dir": str(folder / "cache")}
    layers = {"drafter.target_layers": [0, small.num_hidden_layers - 2]}
    return load_config(flags=_RECIPE | places | layers)


def _shrunk(text: Any) -> Any:
    spec, values = TargetSpec.of(text), text.to_dict()
    # The last layer gives no features, so each kind must come before it.
    depth = min(spec.layers, 2 + max(1, *map(spec.layer_types.index, spec.layer_types)))
    unit = math.lcm(spec.heads, 16)
    for key, value in values.items():
        if isinstance(value, list) and len(value) == spec.layers and "layer" in key:
            values[key] = value[:depth]
        elif isinstance(value, int) and key in _CEILINGS:
            values[key] = min(value, _CEILINGS[key])
        elif key.endswith("_token_id"):
            values[key] = None
    changes = {
        "num_hidden_layers": depth,
        "hidden_size": math.ceil(_WIDTH / unit) * unit,
        "head_dim": spec.head_dim,
        "initializer_range": _WIDTH**-0.5,
    }
    if "num_hidden_layers" not in values:  # Nemotron-H counts its list of layers.
        del changes["num_hidden_layers"]
    values |= {text.attribute_map.get(key, key): value for key, value in changes.items()}
    for key in ("quantization_config", "auto_map", "per_layer_config"):
        values.pop(key, None)
    return type(text).from_dict(values)


def first_state(spec: DrafterSpec) -> dict[str, Tensor]:
    """Weights with no zeros, so that every tensor has a gradient from the first step."""
    generator = torch.Generator().manual_seed(0)
    head = torch.randn(spec.vocab_size, spec.hidden_size, generator=generator) * _WIDTH**-0.5
    state = {FEATURE_SCALE: torch.ones(len(spec.target_layers) * spec.hidden_size)}
    for name, weight in initial_weights(spec, head, seed=1).items():
        noise = 0.02 * torch.randn(weight.shape, generator=generator)
        state[f"weights/{name}"] = (weight + noise).bfloat16().float()
    return state


def micro_batches(step: int) -> list[list[Sample]]:
    """Two packed conversations, then one long one. They use few tokens, so the loss soon falls."""
    random = np.random.RandomState(step)

    def conversation(length: int) -> Sample:
        tokens = random.choice(np.linspace(4, 255, 16).astype(np.int32), length)
        anchors = np.sort(random.choice(np.arange(8, length - 1), _ANCHORS, replace=False))
        return Sample(tokens, np.arange(length) >= 8, anchors)

    return [[conversation(40 + 9 * step), conversation(150)], [conversation(_TOKENS - step)]]
