"""The folder that servers load: `config.json` and a bf16 `model.safetensors`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import safetensors.torch
import torch
from torch import Tensor

from asyncdflash.errors import InputError, first_line
from asyncdflash.files import write_atomically, write_json
from asyncdflash.model.spec import DrafterSpec, TargetSpec, read_rope

FORMAT = 1
ARCHITECTURE = "DFlashDraftModel"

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
    spec: DrafterSpec
    weights: dict[str, Tensor]
    target: str | None


def save_drafter(
    folder: Path, spec: DrafterSpec, weights: Mapping[str, Tensor], target: str
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: weights[name].to("cpu", torch.bfloat16) for name in spec.shapes()}
    write_atomically(
        folder / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"})
    )
    ours = {"asyncdflash": {"format": FORMAT, "target": target}}
    write_json(folder / "config.json", to_json(spec) | ours)


def load_drafter(name: str) -> Saved:
    """A drafter in the authors' format, from a folder or the hub."""
    folder, spec, target = find_drafter(name)
    path = folder / "model.safetensors"
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} ({first_line(error)}); export it again") from error
    shapes = spec.shapes()
    for tensor in sorted(shapes.keys() | weights.keys()):
        found = tuple(weights[tensor].shape) if tensor in weights else None
        if found != shapes.get(tensor):
            raise InputError(
                f"{path}: {tensor} is {found or 'missing'}, but config.json calls for "
                f"{shapes.get(tensor, 'no such tensor')}"
            )
    return Saved(spec, weights, target)


def find_drafter(name: str) -> tuple[Path, DrafterSpec, str | None]:
    """A drafter's folder, its spec and its recorded target, without reading its weights."""
    folder = Path(name).expanduser()
    if (folder / "drafter" / "config.json").is_file():
        folder /= "drafter"
    elif not folder.exists():
        folder = _download(name)
    path = folder / "config.json"
    try:
        values = orjson.loads(path.read_bytes())
        ours = values.get("asyncdflash", {})
        if ours.get("format", FORMAT) > FORMAT:
            raise ValueError(f"it has format {ours['format']}; upgrade asyncdflash")
        return folder, from_json(values), ours.get("target")
    except KeyError as error:
        raise InputError(f"{path} has no {error}, so it is not a DFlash drafter's") from None
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot use {path} as a drafter's config: {error}") from None


def check_fits(spec: DrafterSpec, target: TargetSpec) -> None:
    pairs = {
        "hidden_size": (spec.hidden_size, target.hidden_size),
        "vocab_size": (spec.vocab_size, target.vocab_size),
        "num_target_layers": (spec.target_depth, target.layers),
    }
    wrong = [
        f"{k} is {a} in the drafter, {b} in the target" for k, (a, b) in pairs.items() if a != b
    ]
    if wrong:
        raise InputError(
            f"this drafter was made for another target: {'; '.join(wrong)}. "
            "Name its own target, or a fine-tune of it"
        )


def to_json(spec: DrafterSpec) -> dict[str, Any]:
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
    return {
        "architectures": [ARCHITECTURE],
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
        "dflash_config": both,
    }


def from_json(values: dict[str, Any]) -> DrafterSpec:
    if values["architectures"] != [ARCHITECTURE]:
        raise ValueError(f"its architectures are {values['architectures']}, not {ARCHITECTURE}")
    values = values | values.get("dflash_config", {})
    kinds = values.get("layer_types") or ["full_attention"] * values["num_hidden_layers"]
    windows = tuple(values["sliding_window"] if k == "sliding_attention" else None for k in kinds)
    causal = values.get("is_causal")
    if causal or (causal is None and any(windows)):
        raise ValueError("it has layers that are causal inside the block, which is not supported")
    if values.get("input_embedding_scale", 1.0) != 1.0:
        raise ValueError("its input_embedding_scale is not 1, which is not supported")
    return DrafterSpec(
        **{field: values[key] for field, key in _SIZES.items()},
        block_size=values["block_size"],
        target_layers=tuple(values["target_layer_ids"]),
        rope=read_rope(values),
        logit_multiplier=values.get("output_multiplier", 1.0),
        logit_cap=values.get("final_logit_softcapping") or None,
        windows=windows,
        mask_token_id=values["mask_token_id"],
    )


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    missing = f"there is no drafter at {name}"
    if name.count("/") != 1 or name.startswith((".", "/")) or Path(name).parent.is_dir():
        raise InputError(f"{missing}; name the folder that holds its config.json")
    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
    except Exception as error:
        raise InputError(f"{missing}, as a folder or on the hub ({first_line(error)})") from error
