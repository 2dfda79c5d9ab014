"""The folder that servers load: `config.json` and a bf16 `model.safetensors`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import safetensors.torch
import torch
from torch import Tensor

from asyncdflash.errors import InputError, first_line
from asyncdflash.files import expanded, require_format, utf8_name, write_atomically, write_json
from asyncdflash.model.drafter.config_file import departures, from_json, to_json
from asyncdflash.model.drafter.published import download
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.spec import TargetSpec

log = logging.getLogger(__name__)

FORMAT = 1
# speculators stores copies of these beside a drafter.
_THE_TARGETS = ("embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm", "t2d", "d2t")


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
    credit: Mapping[str, Any] | None = None,
) -> None:
    """Write the weights and then config.json, which marks the folder as ours."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "model.safetensors", weights_file(spec, weights))
    ours = {"format": FORMAT, "target": target, **(target_keys or {})}
    ours |= {"temperature": temperature} if temperature else {}
    ours |= {"settings": settings} if settings else {}
    ours |= {"descends_from": credit} if credit else {}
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
        folder = download(name)
    path = folder / "config.json"
    try:
        values = orjson.loads(path.read_bytes())
        ours = values.get("asyncdflash", {})
        require_format(path, ours.get("format", FORMAT), FORMAT)
        spec = from_json(values)
        if (folder / "mask_embedding.pt").exists():
            raise ValueError("the mask_embedding.pt beside it is not supported")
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
