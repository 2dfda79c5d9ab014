"""Paths as users type them, and writes that leave the old content or the new, never a part."""

import dataclasses
import logging
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from asyncdflash_cache.files import PARTIAL as PARTIAL
from asyncdflash_cache.files import PRIVATE as PRIVATE
from asyncdflash_cache.files import SHARED as SHARED
from asyncdflash_cache.files import create as create
from asyncdflash_cache.files import sync as sync
from asyncdflash_cache.files import write_atomically as write_atomically

log = logging.getLogger(__name__)


def as_text(value: Any) -> Any:
    """Spell each byte of a name that is not UTF-8 as `\\xe9`, in a string or all through a value.

    JSON, TOML and HTML cannot hold such a byte. `as_name` gives the name back.
    """
    if dataclasses.is_dataclass(value):
        return as_text(vars(value))
    if isinstance(value, dict):
        return {as_text(key): as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(inner) for inner in value]
    if isinstance(value, str):
        return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", value)
    return value


def as_name(text: str) -> str:
    """The path that `as_text` spelled as this text, unless a file has that very name."""
    name = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), text)
    return text if os.path.lexists(text) else name


def expanded(path: Path | str) -> Path:
    """Expand a leading `~` as a shell would, unless the path exists only as it was typed."""
    meant = Path(as_name(os.path.expanduser(path)))
    if os.path.exists(path) and not os.path.exists(meant):
        log.warning("using %s, as there is no %s", os.path.abspath(path), meant)
        return Path(path).absolute()
    return meant


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """Another name for a file, for a library that takes only names in UTF-8."""
    with path.open("rb") as file:
        yield f"/dev/fd/{file.fileno()}"


def mode_like(data: Iterable[object], folder: Path) -> int:
    """The mode for a file in `folder` that holds text from the data's files.

    It lets in nobody who cannot read them all. Whatever is not a path, such as a data set on the
    hub, sets no limit. The umask still applies when the file is made.
    """
    folder = folder.resolve()
    nearest = next(one for one in (folder, *folder.parents) if os.path.exists(one)).stat()
    group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()
    mode = SHARED
    for file in (one.resolve() for one in data if isinstance(one, Path)):
        # A folder that is above both guards the new file as it does the data.
        gates = [(one, stat.S_IXOTH) for one in file.parents if not folder.is_relative_to(one)]
        for path, bit in [(file, stat.S_IROTH), *gates]:
            found = path.stat()
            for_group, for_others = found.st_mode & bit << 3, found.st_mode & bit
            if not (for_group and (for_others or found.st_gid == group)):
                return PRIVATE
            if not for_others:
                mode &= ~stat.S_IRWXO
    return mode


def restrict(path: Path, mode: int) -> None:
    """Take away from a file or folder, if it is there, the access that `mode` does not give."""
    with suppress(FileNotFoundError, PermissionError):  # Only its owner may change it.
        before = stat.S_IMODE(path.stat().st_mode)
        shut = sum(who for who in (stat.S_IRWXG, stat.S_IRWXO) if not mode & who)
        if before & shut:
            path.chmod(before & ~shut)


def write_json(path: Path, value: Any, mode: int = SHARED) -> None:
    """Replace `path` at once with indented JSON."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    write_atomically(path, orjson.dumps(as_text(value), option=options), mode)
