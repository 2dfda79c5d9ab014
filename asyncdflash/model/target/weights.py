"""This module finds a checkpoint's files and tensors, and refuses one that was not read whole."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import utf8_name
from asyncdflash.model.target.source import CONSOLIDATED, Source

# These change no weight: the scales with which a server rounds activations and its KV cache, a
# model's own drafting layers, and RoPE's frequencies, which follow from the config.
_NOT_NEEDED = re.compile(
    r"(.*\.)?((input|activation|output|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)"
    r"|inv_freq|mtp\w*\..*)"
)


class Stored(NamedTuple):
    """This is what a safetensors file says about one tensor."""

    dtype: str
    shape: list[int]


def files_of(source: Source, on_shard: Callable[..., None] = lambda note: None) -> list[Path]:
    """Return the files that hold a whole model's weights, which are downloaded if need be."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := source.first_of(name):
            return [whole]
        if shards := sorted({*source.json(f"{name}.index.json").get("weight_map", {}).values()}):
            paths = []
            for shard in shards:
                paths.append(_required(source, shard))
                on_shard(note=f"of {len(shards)}")
            return paths
    if source.first_of("params.json"):
        raise InputError(f"target.model: {source.name} {CONSOLIDATED}")
    return [_required(source, "model.safetensors")]


def _required(source: Source, file: str) -> Path:
    if path := source.fetch(file):
        return path
    raise InputError(
        f"target.model: cannot load the weights of {source.name} (it has no {file}); "
        "check the name or the folder"
    )


def stored_tensors(paths: Iterable[Path]) -> dict[str, Stored]:
    """List the tensors of those files that are safetensors, without reading any."""
    tensors = {}
    for path in (path for path in paths if path.suffix == ".safetensors"):
        try:
            with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    tensors[key] = Stored(part.get_dtype(), part.get_shape())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"target.model: {path} is damaged; fetch it again") from error
    return tensors


def require_whole(name: str, missing: Collection[str], unread: Iterable[str], config: Any) -> None:
    """Refuse weights of which some were left random, or which hold more than the model took."""
    if missing:
        raise InputError(
            f"the weights of {name} lack {len(missing)} tensors, such as {min(missing)}; "
            "save the whole model with save_pretrained"
        )
    text = config.get_text_config()
    # Some families number their own drafting layers on from the last decoder layer.
    drafting = [
        f".layers.{text.num_hidden_layers + index}."
        for index in range(getattr(text, "num_nextn_predict_layers", None) or 0)
    ]
    unread = [
        key
        for key in unread
        if not (_NOT_NEEDED.fullmatch(key) or any(layer in key for layer in drafting))
    ]
    if unread:
        raise InputError(
            f"the weights of {name} hold {len(unread)} tensors that were left unread, such as "
            f"{min(unread)}, so the features would not be the served model's. Restore the config "
            "files that belong to these weights, or save the model again with save_pretrained"
        )
