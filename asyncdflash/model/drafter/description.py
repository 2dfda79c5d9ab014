"""A drafter's `config.json`: ours, which is the authors' format, and speculators'."""

from dataclasses import MISSING, fields
from typing import Any

from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec, drafter_rope
from asyncdflash.model.target.spec import read_rope

# Our name for a size, and Qwen3's.
_SIZES = {
    "layers": "num_hidden_layers",
    "target_depth": "num_target_layers",
    "hidden_size": "hidden_size",
    "vocab_size": "vocab_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_size": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}


def to_json(spec: DrafterSpec) -> dict[str, Any]:
    """The content of a drafter's config.json."""
    window = max(window or 0 for window in spec.windows) or None
    # Loaders differ on whether they look at the top level or in dflash_config.
    both = {
        "block_size": spec.block_size,
        "mask_token_id": spec.mask_token_id,
        "target_layer_ids": list(spec.target_layers),
        "input_embedding_scale": 1.0,
        "output_multiplier": spec.logit_multiplier,
    }
    if spec.logit_cap:
        both["final_logit_softcapping"] = spec.logit_cap
    top, nested = spec.kind.described()
    return {
        "architectures": [spec.kind.architecture],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        **{key: getattr(spec, field) for field, key in _SIZES.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "is_causal": False,
        "layer_types": ["sliding_attention" if w else "full_attention" for w in spec.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "rope_theta": spec.rope["rope_theta"],
        "rope_parameters": spec.rope,
        **both,
        **top,
        "dflash_config": both | nested,
    }


def from_json(values: dict[str, Any]) -> DrafterSpec:
    """Read a config.json as the drafter that we would train, which lacks its `departures`.

    `target_depth` is 0 where the file does not state it.
    """
    values = _flat(values)
    kind = next((k for k in KINDS.values() if values["architectures"] == [k.architecture]), None)
    if kind is None:
        known = " or ".join(one.architecture for one in KINDS.values())
        raise ValueError(f"its architectures are {values['architectures']}, not {known}")
    own = [field.name for field in fields(kind) if field.name in values or field.default is MISSING]
    usual = {"hidden_act": "silu", "attention_bias": False, "sample_from_anchor": False}
    for key, only in {**usual, **kind.constants}.items():
        if key not in own and values.get(key, only) != only:
            raise ValueError(f"its {key} is {values[key]}, and only {only} is supported")
    types = values.get("layer_types") or ["full_attention"] * values["num_hidden_layers"]
    if values.get("use_swa") and "sliding_attention" not in types:  # This is ModelOpt's spelling.
        types = ["sliding_attention"] * len(types)
    window = values.get("swa_window_size") or values.get("sliding_window")
    if "sliding_attention" in types and not window:
        raise KeyError("sliding_window")
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    values.setdefault("num_target_layers", 0)
    if values["mask_token_id"] is None:
        raise KeyError("mask_token_id")
    return DrafterSpec(
        **{field: values[key] for field, key in _SIZES.items()},
        block_size=values["block_size"],
        target_layers=tuple(values["target_layer_ids"]),
        rope=drafter_rope(read_rope(values)),
        logit_multiplier=values.get("output_multiplier", 1.0),
        logit_cap=values.get("final_logit_softcapping") or None,
        windows=tuple(window if k == "sliding_attention" else None for k in types),
        mask_token_id=values["mask_token_id"],
        kind=kind(**{name: values[name] for name in own}),
    )


def departures(values: dict[str, Any]) -> list[str]:
    """The ways in which this drafter computes differently from ours, with the same tensors."""
    values = _flat(values)
    causal, rope = values.get("is_causal"), read_rope(values)
    causal = values.get("causal") if causal is None else causal
    kept = drafter_rope(rope) | {"partial_rotary_factor": 1}
    unused = [f"{k} = {v}" for k, v in rope.items() if v is not None and v != kept.get(k)]
    found = {
        "it has layers that are causal inside the block (is_causal)": causal
        or (causal is None and "sliding_attention" in (values.get("layer_types") or ())),
        "its input_embedding_scale is not 1": values.get("input_embedding_scale", 1.0) != 1.0,
        f"its RoPE has {', '.join(unused)}": unused,
        "it has a reduced draft_vocab_size": (
            values.get("draft_vocab_size") or values["vocab_size"]
        )
        != values["vocab_size"],
    }
    return [text for text, holds in found.items() if holds]


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    """Every key at the top level, under the authors' name for it."""
    if (kind := values.get("speculators_model_type")) is None:
        return values | values.get("dflash_config", {})
    if kind not in KINDS:
        raise ValueError(f"its speculators_model_type is {kind}, not {' or '.join(KINDS)}")
    layer = values["transformer_layer_config"]
    if (values.get("target_hidden_size") or layer["hidden_size"]) != layer["hidden_size"]:
        raise ValueError(
            "its target_hidden_size is not its own hidden_size, which is not supported"
        )
    return {
        **values,
        **layer,
        "architectures": [KINDS[kind].architecture],
        # speculators counts the embeddings as layer 0.
        "target_layer_ids": [index - 1 for index in values["aux_hidden_state_layer_ids"]],
        "is_causal": False if values.get("sliding_window_non_causal") else None,
    }
