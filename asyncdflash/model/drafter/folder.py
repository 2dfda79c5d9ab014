"""The folder that servers load: `config.json` and a bf16 `model.safetensors`."""

import logging
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import orjson
import safetensors.torch
import torch
from torch import Tensor

from asyncdflash.errors import InputError, first_line
from asyncdflash.files import expanded, require_format, utf8_name, write_atomically, write_json
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec, drafter_rope
from asyncdflash.model.target.spec import TargetSpec, read_rope

log = logging.getLogger(__name__)

FORMAT = 1
# speculators stores copies of these beside a drafter.
_THE_TARGETS = ("embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm", "t2d", "d2t")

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


@dataclass(frozen=True)
class Saved:
    """A drafter as read from its folder."""

    spec: DrafterSpec
    weights: dict[str, Tensor]
    target: str | None
    folder: Path
    target_keys: dict[str, str]  # the target's commits, and an adapter's base
    temperature: float  # that it was trained to be served at


def weights_file(spec: DrafterSpec, weights: Mapping[str, Tensor]) -> bytes:
    """The content of `model.safetensors`."""
    tensors = {name: weights[name].to("cpu", torch.bfloat16) for name in spec.shapes()}
    return safetensors.torch.save(tensors, {"format": "pt"})


def save_drafter(
    folder: Path,
    spec: DrafterSpec,
    weights: Mapping[str, Tensor],
    target: str,
    target_keys: Mapping[str, str] | None = None,
    temperature: float = 0.0,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Write the weights and then config.json, which marks the folder as ours."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "model.safetensors", weights_file(spec, weights))
    ours = {"format": FORMAT, "target": target, **(target_keys or {})}
    ours |= {"temperature": temperature} if temperature else {}
    ours |= {"settings": settings} if settings else {}
    write_json(folder / "config.json", to_json(spec) | {"asyncdflash": ours})


def load_drafter(name: str, adapt: bool = False) -> Saved:
    """A drafter in the authors' or speculators' format, from a folder or the hub."""
    folder, spec, target = find_drafter(name, adapt)
    weights: dict[str, Tensor] = {}
    whole, shards = folder / "model.safetensors", sorted(folder.glob("model-*.safetensors"))
    # As in transformers, one whole file wins over any shards beside it.
    for path in shards if shards and not whole.exists() else [whole]:
        try:
            with utf8_name(path) as readable:
                weights |= safetensors.torch.load_file(readable)
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"cannot read {path} ({first_line(error)}); export it again"
            ) from error
    weights = {
        spec.kind.our_name(tensor): weight
        for tensor, weight in weights.items()
        if tensor.split(".")[0] not in _THE_TARGETS
    }
    values = orjson.loads((folder / "config.json").read_bytes())
    for departure in departures(values):
        log.warning(
            "%s: %s. Training does without that, so it starts a little worse", name, departure
        )
    shapes = spec.shapes()
    for tensor in sorted(shapes.keys() | weights.keys()):
        found = tuple(weights[tensor].shape) if tensor in weights else None
        if found != shapes.get(tensor):
            raise InputError(
                f"{path}: {tensor} is {found or 'missing'}, but config.json calls for "
                f"{shapes.get(tensor, 'no such tensor')}"
            )
    ours = values.get("asyncdflash", {})
    keys = {key: ours[key] for key in ("revision", "base", "base_revision") if key in ours}
    return Saved(spec, weights, target, folder, keys, ours.get("temperature", 0.0))


def find_drafter(name: str, adapt: bool = False) -> tuple[Path, DrafterSpec, str | None]:
    """A drafter's folder, its spec and its recorded target, without reading its weights.

    A drafter that computes differently from ours is refused, unless training will `adapt` it.
    """
    folder = expanded(name)
    if (folder / "drafter" / "config.json").is_file():
        folder /= "drafter"
    elif not folder.exists():
        folder = _download(name)
    path = folder / "config.json"
    try:
        values = orjson.loads(path.read_bytes())
        ours = values.get("asyncdflash", {})
        require_format(path, ours.get("format", FORMAT), FORMAT)
        spec = from_json(values)
        if not adapt and (found := departures(values)):
            raise ValueError(f"{found[0]}, which is supported only in drafter.init")
        return folder, spec, ours.get("target")
    except KeyError as error:
        raise InputError(f"{path} has no {error}, so it is not a DFlash drafter's") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use {path} as a drafter's config: {error}") from None


def check_fits(spec: DrafterSpec, target: TargetSpec) -> None:
    """Refuse a drafter whose sizes are not those of this target."""
    pairs = {
        "hidden_size": (spec.hidden_size, target.hidden_size),
        "vocab_size": (spec.vocab_size, target.vocab_size),
        "num_target_layers": (spec.target_depth or target.layers, target.layers),
    }
    wrong = [
        f"{k} is {a} in the drafter, {b} in the target" for k, (a, b) in pairs.items() if a != b
    ]
    if not wrong and not all(0 <= index < target.layers - 1 for index in spec.target_layers):
        wrong = [
            f"target_layer_ids are {list(spec.target_layers)}, not within 0 to {target.layers - 2}"
        ]
    if wrong:
        raise InputError(
            f"this drafter was made for another target: {'; '.join(wrong)}. "
            "Name its own target, or a fine-tune of it"
        )


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    missing = f"there is no drafter at {name}"
    if name.count("/") != 1 or name.startswith((".", "/")) or Path(name).parent.is_dir():
        raise InputError(f"{missing}; name the folder that holds its config.json")
    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors"]))
    except Exception as error:
        raise InputError(f"{missing}, as a folder or on the hub ({first_line(error)})") from error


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
