"""This module finds a row's images, and lets each stand in a text and among tokens by its key.

An image's key is a hash of its bytes. In a message's text the image is a *marker*, which holds the
key and the size. Among tokens, each of its placeholders is a number above any vocabulary that holds
a part of the key. So whatever compares or hashes texts or tokens tells images apart, and whatever
does not expect one fails and cannot be blind to it.

The bytes are found again on the *shelf*: a temporary database on disk, which ends with the process.
It has the path of an image that is a file, and a copy of one that was inline.
"""

import base64
import binascii
import functools
import hashlib
import io
import mimetypes
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from asyncdflash.data.read.counts import Reason, Skipped
from asyncdflash.data.read.row import Fields, fields_of, first_of
from asyncdflash.errors import RunError

MOST_BYTES = 11 * 2**20  # of a row's images, which then still fit a row of answers in base64
MOST_PIXELS = 50_000_000
FEWEST_TOKENS = 4  # of an image, since each holds only 7 of its key's digits
PLACEHOLDER = "<image>"  # where a column's image stands in the text
MARKER = re.compile("\ufdd0([0-9a-f]{28})-([0-9]{1,8})x([0-9]{1,8})\ufdd0")

_IMAGE, _FIRST = 1 << 30, 1 << 28  # the flags of a placeholder, and of an image's first
_LONGEST = 200  # times its shorter side, beyond which Qwen's processors refuse an image
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_INSIDE = (
    *("bytes", "data", "base64", "image_url", "url", "image", "source", "inline_data"),
    *("file_data", "file_uri", "path", "file", "value"),
)
_APART = re.compile(f"\n?{MARKER.pattern}\n?")  # Parts are joined by line breaks.
_LOCK = threading.Lock()


def _shelf(query: str, *values: object) -> list[Any]:
    try:
        with _LOCK:
            return _database().execute(query, values).fetchall()
    except sqlite3.OperationalError as error:
        raise RunError(f"cannot keep the images ({error}); set TMPDIR to a larger disk") from None


@functools.cache
def _database() -> sqlite3.Connection:
    database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
    database.execute("CREATE TABLE images (key PRIMARY KEY, marker, kind, path, content)")
    return database


def _key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[: 7 * FEWEST_TOKENS]


def location(value: Any) -> str | None:
    """Return the data, path or URL in a part or a cell, however its API wraps that."""
    while isinstance(value, dict):
        value = first_of(fields_of(value), _INSIDE)
    return value if isinstance(value, str) and value else None


def is_media(cell: Any, expected: bool) -> bool:
    """Say whether a cell has media, and not a mere name such as a container image's.

    If images are `expected`, any name without a container's tag is taken for a file's.
    """
    if not isinstance(cell, str):
        return isinstance(cell, dict)
    if "://" in cell or (expected and ":" not in cell) or _inline(cell) is not None:
        return bool(cell)
    return str(mimetypes.guess_type(cell)[0]).startswith(("image/", "audio/", "video/"))


class Album:
    """An album takes in the images of one row, whose files must be in one of the `folders`."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders, self._room = folders, MOST_BYTES

    def marker(self, place: str) -> str:
        """Shelve the image at a `location`, and return its marker. Raises `Skipped` if it fails."""
        path = None
        if (content := _inline(place)) is None:
            try:
                path = self._file(place.removeprefix("file://"))
                with path.open("rb") as file:
                    content = file.read(self._room + 1)
            except (OSError, UnicodeError):  # A name with half a character is no file's.
                raise Skipped(Reason.IMAGE_MISSING) from None
        self._room -= len(content)
        if self._room < 0:
            raise Skipped(Reason.IMAGE_TOO_LARGE)
        key = _key(content)
        for marker, known in _shelf("SELECT marker, path FROM images WHERE key = ?", key):
            if not known or os.path.exists(known):
                return marker
        kind, width, height = _checked(content)
        marker = f"\ufdd0{key}-{width}x{height}\ufdd0"
        values = key, marker, kind, path and bytes(path), None if path else content
        _shelf("REPLACE INTO images VALUES (?, ?, ?, ?, ?)", *values)
        return marker

    def _file(self, name: str) -> Path:
        if "://" in name:
            raise Skipped(Reason.IMAGE_URL)
        paths = [Path(os.path.realpath(folder / name)) for folder in self._folders]
        inside = [path for path in paths if any(map(path.is_relative_to, self._folders))]
        if found := next(filter(os.path.isfile, inside), None):
            return found
        raise Skipped(Reason.IMAGE_MISSING if inside else Reason.IMAGE_OUTSIDE)


def _inline(place: str) -> bytes | None:
    if "\0" in place:  # A table's bytes come as text.
        return place.encode(errors="surrogateescape")
    text = place.partition(",")[2] if place.startswith("data:") else place
    with suppress(binascii.Error, ValueError):
        content = base64.b64decode("".join(text.split()), validate=True)
        return content if text is not place or b"\0" in content[:64] else None
    return b"" if text is not place else None


def _checked(content: bytes) -> tuple[str, int, int]:
    """Return an image's media type, and its width and height when it stands upright."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MOST_PIXELS or max(image.size) > _LONGEST * min(image.size):
                raise Skipped(Reason.IMAGE_TOO_LARGE)
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            image.draft(None, (64, 64))  # A JPEG shows its damage at an eighth of its size too.
            image.load()
            kind = "image/jpeg" if image.format == "MPO" else Image.MIME[str(image.format)]
            return kind, *((height, width) if turned else (width, height))
    except Image.DecompressionBombError:
        raise Skipped(Reason.IMAGE_TOO_LARGE) from None
    except (OSError, ValueError, SyntaxError):
        raise Skipped(Reason.NOT_AN_IMAGE) from None


def is_shelved(key: str) -> bool:
    """Say whether this process has read the image."""
    return bool(_shelf("SELECT 1 FROM images WHERE key = ?", key))


def shelved_files() -> Iterator[Path]:
    """Yield the images that this process has read from files of their own."""
    last = 0
    query = "SELECT rowid, path FROM images WHERE rowid > ? AND path NOTNULL ORDER BY 1 LIMIT 999"
    while rows := _shelf(query, last):
        yield from (Path(os.fsdecode(path)) for _, path in rows if os.path.exists(path))
        last = rows[-1][0]


def _content(key: str) -> tuple[str, bytes]:
    for kind, path, content in _shelf("SELECT kind, path, content FROM images WHERE key = ?", key):
        with suppress(OSError):
            content = Path(os.fsdecode(path)).read_bytes() if path else content
        if content and _key(content) == key:
            return kind, content
        raise RunError(f"{os.fsdecode(path)} has changed since it was read; put the image back")
    raise RunError("an image is no longer in the data; give the run the data that it began with")


def picture(key: str) -> Image.Image:
    """Return an image as a server shows it to the target: upright, in RGB, and on white."""
    with Image.open(io.BytesIO(_content(key)[1]), formats=_FORMATS) as image:
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def as_url_part(key: str) -> Fields:
    """Return an image as a part of a message in OpenAI's API, with its data inline."""
    kind, content = _content(key)
    url = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def in_parts(message: Fields, part_of: Callable[[str], Fields] = as_url_part) -> Fields:
    """Return a message whose images are parts of its content, or the same one if it has none."""
    if len(pieces := _APART.split(message["content"])) == 1:
        return message
    parts: list[Fields] = []
    for text, key in zip(pieces[::4], [*pieces[1::4], None], strict=True):
        parts += [{"type": "text", "text": text}] * bool(text) + ([part_of(key)] if key else [])
    return message | {"content": parts}


def markers_in(messages: Sequence[Fields]) -> list[re.Match[str]]:
    """Return the images in some messages. Each has its key, width and height as its groups."""
    return [found for one in messages for found in MARKER.finditer(one["content"])]


def placeholders(key: str, count: int) -> list[int]:
    """Return the tokens that stand for an image which takes up so many."""
    words = [_IMAGE | int(key[at : at + 7], 16) for at in range(0, len(key), 7)]
    return [words[0] | _FIRST, *(words[at % FEWEST_TOKENS] for at in range(1, count))]


def are_images(tokens: Sequence[int] | NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the tokens that stand for images."""
    return np.asarray(tokens, np.int64) >= _IMAGE


def is_text(token: int) -> bool:
    """Say whether a token is one of the target's own."""
    return token < _IMAGE


def images_end(tokens: Sequence[int] | NDArray[Any]) -> int:
    """Return the position after the last image among these tokens, or 0 if there is none."""
    return int(np.flatnonzero(are_images(tokens)).max(initial=-1)) + 1


def keys_in(tokens: Sequence[int] | NDArray[Any]) -> list[str]:
    """Return the keys of the images among these tokens, in order."""
    own = np.asarray(tokens)[are_images(tokens)]
    firsts = np.flatnonzero(own & _FIRST)
    return [
        "".join(f"{word % _FIRST:07x}" for word in own[at : at + FEWEST_TOKENS]) for at in firsts
    ]


def decoded(tokenizer: Any, tokens: Sequence[int] | NDArray[Any]) -> str:
    """Decode tokens, with `[image]` where each image begins."""
    sign = tokenizer.encode("[image]", add_special_tokens=False)
    shown: list[int] = []
    for token in map(int, tokens):
        shown += [token] if is_text(token) else sign * bool(token & _FIRST)
    return tokenizer.decode(shown, clean_up_tokenization_spaces=False)
