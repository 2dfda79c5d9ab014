"""A drafter's `config.json`: as we write it, and as the servers read other trainers'."""

from dataclasses import MISSING, fields
from typing import Any

from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec, drafter_rope
from asyncdflash.model.target.spec import read_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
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
_ARCHITECTURES = {kind.architecture: kind for kind in KINDS.values()}
_ARCHITECTURES["DSparkDraftModel"] = KINDS["dspark"]  # SpecForge's name for it

# Every other key by which vLLM 0.36 or SGLang 1.0 changes what these drafters compute, with the
# one value that we compute.
_SWITCHES = (
    "add_swa_attention_sink_bias attention_bias attention_modes attention_sink_bias "
    "clip_attn_output clip_mlp_output has_embed_tokens has_lm_head has_own_lm_head layer_fusion "
    "mtp_t1_residual no_rope_layers quantization_config use_attn_output_gate use_final_hc_mixer "
    "use_gemma_norm use_hc zero_centered_gamma"
)
_ONLY = dict.fromkeys(_SWITCHES.split(), False) | {
    "attention_mode": "gqa",
    "attention_value_scale": 1,
    "context_kv": "shared",
    "hidden_act": "silu",
    "is_neox_style": True,
    "logit_scale": 1,
    "rope_is_neox_style": True,
    "sample_from_anchor": False,
    "use_aux_hidden_state": True,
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
        **({} if spec.causal is None else {"is_causal": spec.causal}),
        "layer_types": [_SLIDING if window else _FULL for window in spec.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "rope_theta": spec.rope["rope_theta"],
        "rope_parameters": spec.rope,
        **both,
        **top,
        "dflash_config": both | nested | ({"causal": True} if spec.causal else {}),
    }


def from_json(values: dict[str, Any]) -> DrafterSpec:
    """Read a config.json as the drafter that we would train, which lacks its `departures`.

    `target_depth` is 0 where the file does not state it.
    """
    values = _flat(values)
    kind = next(
        (k for name, k in _ARCHITECTURES.items() if values["architectures"] == [name]), None
    )
    if kind is None:
        known = " or ".join(_ARCHITECTURES)
        raise ValueError(f"its architectures are {values['architectures']}, not {known}")
    if "dspark_bonus_anchor" in values:
        values.setdefault("sample_from_anchor", not values["dspark_bonus_anchor"])
    own = [field.name for field in fields(kind) if field.name in values or field.default is MISSING]
    only = {**_ONLY, "target_hidden_size": values["hidden_size"]}
    for key, usual in {**only, **kind.constants}.items():
        value = values.get(key)
        if key not in own and value is not None and (value or False) != usual:
            raise ValueError(f"its {key} is {value}, and only {usual} is supported")
    windows, causal = _attention(values)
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
        windows=windows,
        mask_token_id=values["mask_token_id"],
        kind=kind(**{name: values[name] for name in own}),
        causal=causal,
    )


def _attention(values: dict[str, Any]) -> tuple[tuple[int | None, ...], bool | None]:
    """Each layer's window, and which layers are causal, as `DrafterSpec` has them."""
    layers, window = values["num_hidden_layers"], values.get("sliding_window")
    first = values.get("max_window_layers", 28) if values.get("use_sliding_window") else layers
    types = values.get("layer_types") or [_SLIDING if n >= first else _FULL for n in range(layers)]
    if len(types) != layers or {*types} - {_FULL, _SLIDING}:
        raise ValueError(f"its layer_types are {types}, and not {layers} of {_FULL} or {_SLIDING}")
    causal = next((values[k] for k in ("is_causal", "causal") if values.get(k) is not None), None)
    if causal is None and len({*types}) == 1:
        causal = _SLIDING in types
    if values.get("use_swa") and _SLIDING not in types:  # This is ModelOpt's spelling.
        types = [_SLIDING] * layers
    window = values.get("swa_window_size") or window
    if _SLIDING in types and not window:
        raise KeyError("sliding_window")
    if _SLIDING in types and window < values["block_size"]:
        raise ValueError(f"its sliding_window is {window}, which is less than a block")
    windows = tuple(window if one == _SLIDING else None for one in types)
    return windows, None if causal is None else bool(causal)


def departures(values: dict[str, Any]) -> list[str]:
    """The ways in which this drafter computes differently from ours, with the same tensors."""
    values = _flat(values)
    rope = {"partial_rotary_factor": values.get("partial_rotary_factor")} | read_rope(values)
    kept = drafter_rope(rope) | {"partial_rotary_factor": 1}
    unused = [f"{k} = {v}" for k, v in rope.items() if v is not None and v != kept.get(k)]
    found = {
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
    return {
        "sample_from_anchor": False,
        **values,
        **values["transformer_layer_config"],
        "architectures": [KINDS[kind].architecture],
        # speculators counts the embeddings as layer 0.
        "target_layer_ids": [index - 1 for index in values["aux_hidden_state_layer_ids"]],
        # It trains no full layer as causal, although vLLM then runs every layer so.
        "is_causal": False if values.get("sliding_window_non_causal") else None,
    }
