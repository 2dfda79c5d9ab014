"""Paths as users type them, and writes that leave the old content or the new, never a part."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

log = logging.getLogger(__name__)

PARTIAL = ".asyncdflash-partial"  # ends the name of a file that is being written


def expanded(path: Path | str) -> Path:
    """Expand a leading `~` as a shell would, unless the path exists only as it was typed."""
    meant = Path(os.path.expanduser(path))
    if os.path.exists(path) and not os.path.exists(meant):
        log.warning("using %s, as there is no %s", os.path.abspath(path), meant)
        return Path(path).absolute()
    return meant


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace `path` at once. The caller has made sure that what is there is ours."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_json(path: Path, value: Any) -> None:
    """Replace `path` at once with indented JSON."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    write_atomically(path, orjson.dumps(value, option=options))
