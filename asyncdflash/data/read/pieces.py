"""This module reads rows that are a finished sequence: token ids, or axolotl's text segments."""

from itertools import compress
from typing import Any

from asyncdflash.data.read.conversation import Pieces
from asyncdflash.data.read.fields import is_filled, nested, text_of
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed

_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "labels")
_IGNORED = -100  # in `labels`


def read_tokens(name: str, reading: Reading) -> Pieces | None:
    """Read a column's ids, less any padding. A token is supervised if no mask excludes it."""
    ids = _numbers(name, reading)
    if ids and min(ids) < 0:
        raise Malformed(f"{name} should be token ids, and holds {min(ids)}")
    flags: dict[str, list[bool]] = {}
    for mask in (*_MASKS, "attention_mask"):
        if is_filled(reading.fields.get(mask, "")):
            values = _numbers(mask, reading)
            if len(values) != len(ids):
                raise Malformed(f"{name} has {len(ids):,} items, and {mask} has {len(values):,}")
            if mask == "labels" and any(
                label not in (_IGNORED, token) for label, token in zip(values, ids, strict=True)
            ):
                raise Malformed(f"each of the labels should be {_IGNORED}, or the same as {name}")
            flags[mask] = [value != (_IGNORED if mask == "labels" else 0) for value in values]
    present = flags.pop("attention_mask", [True] * len(ids))
    supervised = map(all, zip(present, *flags.values(), strict=True))
    kept = Pieces([*compress(ids, present)], [*compress(supervised, present)])
    return kept if kept.values else None


def read_segments(name: str, reading: Reading) -> Pieces | None:
    """Read texts that follow each other directly. Each one's `label` says if it is supervised."""
    segments = nested(reading.take(name))
    if not isinstance(segments, list) or not all(
        isinstance(one, dict) and "text" in one and one.get("label") in (0, 1) for one in segments
    ):
        raise Malformed(f'each of the {name} should be like {{"label": true, "text": ...}}')
    texts = [text_of(one["text"], "a segment") for one in segments]
    return Pieces(texts, [bool(one["label"]) for one in segments]) if texts else None


def _numbers(name: str, reading: Reading) -> list[int]:
    values: Any = nested(reading.take(name))
    if isinstance(values, list) and all(isinstance(v, int | float) and v % 1 == 0 for v in values):
        return list(map(int, values))
    raise Malformed(f"{name} should be a list of whole numbers, not {values!r:.60}")
