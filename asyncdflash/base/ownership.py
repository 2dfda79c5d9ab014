"""Tells the trainer's files from other people's files of the same names.

We replace or delete only what we can tell that we wrote; `asyncdflash_cache.ownership` enforces
that rule. A *sign* is a function that says whether the file at a path is ours. Those here go by a
file's own content, so they survive a move or a copy, and they hold for what every release has
written. A sign may raise on a file that it cannot parse, which counts as no.
"""

import os
import re
import struct
import tomllib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import PARTIAL
from asyncdflash_cache import ownership
from asyncdflash_cache.ownership import Sign, is_foreign, is_lock, named

__all__ = ["Sign", "is_foreign", "is_lock"]

LOG_HEADING = b"asyncdflash tracker log\n"
PROMPTS_HEADING = b"asyncdflash-prompts "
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


def require_ours(signs: Mapping[Path, Sign], cure: str) -> None:
    """Raise `InputError`, naming the paths, unless each is free or holds a file of ours."""
    ownership.require_ours(signs, cure, InputError)


def never(_: Path) -> bool:
    """Say no: this is the sign for a path at which nothing of ours can be."""
    return False


def _head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    if not path.is_file():
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        return file.read(size)


def _begins(path: Path, *starts: bytes) -> bool:
    """Whether a file begins in one of these ways. A crash may have cut it short or padded it."""
    return any(start.startswith(_head(path, len(start)).rstrip(b"\0")) for start in starts)


def _json(path: Path) -> Any:
    return orjson.loads(_head(path, min(path.stat().st_size, _MOST_JSON_BYTES)))


def _with_fields(*names: str) -> Sign:
    """Make the sign of a JSON object that has a `format` and these fields."""
    return lambda path: type((values := _json(path))["format"]) is int and {*names} <= {*values}


def _holding_only(*names: str) -> Sign:
    """Make the sign of a folder with no files but these and our unfinished writes."""
    return lambda path: all(
        one.name in names or one.name.endswith(PARTIAL) for one in path.iterdir()
    )


is_record = _with_fields("target", "began", "identity")
is_summary = _with_fields("status", "compiles_after_warmup", "seconds_to_first_step")
is_holdout = _with_fields("prompts", "answers")
is_sample = _with_fields("prompt", "first", "blocks")
is_wandb_record = _with_fields("project", "id")
_is_generate_state = _with_fields("settings", "checksum", "tries")
is_feature_file = named(r"(partial-)?[0-9a-f]{32}\.features")
holds_only_a_checkpoint = _holding_only(
    "checkpoint.json", "state.safetensors", ".checkpoint.json.partial"
)


def is_run(folder: Path) -> bool:
    """Whether a folder is a run's. It is if it holds our mark, which is the run's record."""
    mark = folder / "run.json"
    return os.path.lexists(mark) and not is_foreign(mark, is_record)


def is_config(path: Path) -> bool:
    """Whether this is a run's config.toml, which states its format and has every section."""
    sections = {"format", "seed", "target", "drafter", "data", "train", "workers", "compile"}
    return sections <= tomllib.loads(_head(path, path.stat().st_size).decode()).keys()


def is_metrics(path: Path) -> bool:
    """Whether a log's first line is an event or a step of ours, even one that a crash tore."""
    line, whole, _ = _head(path).partition(b"\n")
    if not whole and _begins(path, b'{"event":"start","after_step":'):
        return True
    names = orjson.loads(line).keys()
    return names >= {"event", "after_step"} or names >= {"step", "conversations", "slots"}


def is_traceback(path: Path) -> bool:
    """Whether a traceback passes through our source. A full disk may have left ours empty."""
    return not (text := _head(path)) or bool(re.search(rb'File ".*asyncdflash/[\w/]+\.py"', text))


def is_reserve(path: Path) -> bool:
    """Whether this is the file of zeros that keeps room on the disk for a run's summary."""
    return not _head(path).strip(b"\0")


def is_timeline(path: Path) -> bool:
    """Whether this is our timeline, which begins by naming the first target worker."""
    return _begins(path, b'[{"ph":"M","name":"thread_name","pid":0,"tid":0,"args":{"name":"target-')


def is_tracker_log(path: Path) -> bool:
    """Whether a log has our heading or, if it is from before the heading, a tracker's words."""
    text = _head(path)
    return not text or bool(re.search(rb"asyncdflash[ /]tracker|^wandb: |tensorflow/", text, re.M))


def is_prompt_list(path: Path) -> bool:
    """Whether this is our list of the prompts that a run trained on, going by its heading."""
    return _head(path, len(PROMPTS_HEADING)) == PROMPTS_HEADING


def is_report(path: Path) -> bool:
    """Whether this is our report, which has our name in its title."""
    return " · asyncdflash</title>".encode() in _head(path)


def is_checkpoint(path: Path) -> bool:
    """Whether a folder is a checkpoint. Either file will do, since the other may be damaged."""
    marks = {"checkpoint.json": b'"record_sha256"', "state.safetensors": b'{"feature_scale":'}
    return not any(path.iterdir()) or any(
        (path / name).is_file() and mark in _head(path / name) for name, mark in marks.items()
    )


def is_generate_folder(path: Path) -> bool:
    """Whether this is `generate`'s working folder, with only its state, journal, lock and draft.

    The state is written before any reply, so a journal with no state beside it must be empty.
    """
    journal = _is_journal if (path / "state.json").exists() else is_lock
    signs = {"state.json": _is_generate_state, "journal": journal, "lock": is_lock}
    return _holding_only(*signs, "next", ".state.json.partial")(path) and not any(
        is_foreign(path / name, sign) for name, sign in signs.items()
    )


def _is_journal(path: Path) -> bool:
    """Whether the first line is keyed by a row's or a made-up prompt's number, or is torn."""
    line, whole, _ = _head(path).partition(b"\n")
    return bool(re.match(rb'\{"(prompt )?\d', line)) if whole else _begins(path, b'{"')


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
