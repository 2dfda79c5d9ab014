"""Tells the trainer's files from other people's files of the same names.

We replace or delete only what we can tell that we wrote. A run's folder is ours if it holds our
mark, `run.json`, and then so are the names that a run writes in it. A file that stands alone, such
as an exported drafter, carries a mark of its own.

A *sign* is a function that says whether the file at a path is ours. It may raise on a file that it
cannot parse, which counts as no.
"""

import os
import re
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.base.errors import InputError

Sign = Callable[[Path], bool]

_HEAD_BYTES = 2**20
_MOST_JSON_BYTES = 2**28
# A model card from before cards had a checksum. The pattern covers the whole text, so that a card
# which somebody has edited does not match.
_CARD_WITHOUT_CHECKSUM = re.compile(
    r"---\n(base_model: .*\n)?tags: \[dflash, speculative-decoding\]\n---\n\n"
    r"# A DFlash( \d+)? drafter for `.*`\n\nTrained with asyncdflash for .* beside its target\.\n\n"
    r"## Acceptance length\n\n(.* pooled\)|Not measured: .* eval`)\.\n\n## Serving\n\n"
    r"(\S+:\n\n    .*\n\n){3}`target\.gguf` .* script\.\n\n"
    r"## Recipe\n\n\| Key \| Value \|\n\|---\|---\|\n(\| `.*` \| .* \|\n)+"
)


def is_foreign(path: Path, sign: Sign) -> bool:
    """Whether something is at `path` that lacks the sign, or that cannot be read for it."""
    try:
        return os.path.lexists(path) and not sign(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return os.path.lexists(path)


def require_ours(signs: Mapping[Path, Sign], cure: str) -> None:
    """Raise `InputError`, naming the paths, unless each is free or holds a file of ours."""
    if names := [str(path) for path, sign in signs.items() if is_foreign(path, sign)]:
        more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
        raise InputError(
            f"asyncdflash cannot tell that it wrote {', '.join(names[:8])}{more}, and never "
            f"replaces or deletes the files of others; {cure}"
        )


def is_lock(path: Path) -> bool:
    """Whether this could be one of our lock files, which are always empty."""
    return path.is_file() and not path.stat().st_size


def never(_: Path) -> bool:
    """Say no: this is the sign for a path at which nothing of ours can be."""
    return False


def _head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    if not path.is_file():
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        return file.read(size)


def _json(path: Path) -> Any:
    return orjson.loads(_head(path, min(path.stat().st_size, _MOST_JSON_BYTES)))


def _with_fields(*names: str) -> Sign:
    """Make the sign of a JSON object that has a `format` and these fields."""
    return lambda path: type((values := _json(path))["format"]) is int and {*names} <= {*values}


is_record = _with_fields("target", "began", "identity")


def is_run(folder: Path) -> bool:
    """Whether a folder is a run's. It is if it holds our mark, which is the run's record."""
    mark = folder / "run.json"
    return os.path.lexists(mark) and not is_foreign(mark, is_record)


def is_report(path: Path) -> bool:
    """Whether this is our report, which has our name in its title."""
    return " · asyncdflash</title>".encode() in _head(path)


def with_checksum(card: str) -> str:
    """Add a last line to a model card, with a checksum by which any later edit shows."""
    return f"{card}\n<!-- asyncdflash card, format 1, {zlib.crc32(card.encode()):08x} -->\n"


def is_card(path: Path) -> bool:
    """Whether this is a model card that we wrote and that nobody has edited since."""
    text = _head(path).decode()
    return text == with_checksum(text.rpartition("\n<!--")[0]) or bool(
        _CARD_WITHOUT_CHECKSUM.fullmatch(text)
    )


def is_drafter_config(path: Path) -> bool:
    """Whether a drafter's config.json has our section and was not saved again by transformers.

    transformers keeps our section when it saves a drafter, and adds its own version.
    """
    values = _json(path)
    return "format" in values["asyncdflash"] and "transformers_version" not in values


def has_drafter_tensors(path: Path) -> bool:
    """Whether a safetensors file is laid out as our drafters are, as another trainer's may be."""
    head = _head(path).ljust(8)
    tensors = orjson.loads(head[8 : 8 + struct.unpack_from("<Q", head)[0]])
    tensors.pop("__metadata__")
    return "hidden_norm.weight" in tensors and all(t["dtype"] == "BF16" for t in tensors.values())


def drafter_signs(folder: Path, lone_weights: Sign) -> dict[Path, Sign]:
    """Give the signs of the files that an export to `folder` would replace.

    Other weights there, which a server might load in place of ours, are never ours.

    Weights are known by the config beside them. An export that was killed may have left them with
    none, and then `lone_weights` decides.
    """
    config = folder / "config.json"

    def is_weights(path: Path) -> bool:
        if not config.exists():
            return lone_weights(path)
        return is_drafter_config(config) and has_drafter_tensors(path)

    others = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin")
    return {
        folder: Path.is_dir,
        **{path: never for pattern in others for path in sorted(folder.glob(pattern))},
        config: is_drafter_config,
        folder / "model.safetensors": is_weights,
        folder / "README.md": is_card,
    }
