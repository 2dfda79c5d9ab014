"""This module opens one file, and tells its compression, encoding and format from its content."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.data.read.arrow_rows import arrow_rows
from asyncdflash.data.read.csv_rows import csv_rows, find_header
from asyncdflash.data.read.json_rows import GAP, json_rows, line_rows
from asyncdflash.data.read.row import Row, undecodable
from asyncdflash.data.read.sources import kind_of

_HEAD = 2**16
_JSON_START = re.compile(r'\s*(\[\s*)*(\{\s*["\'}]|\]\s*$)')


def file_rows(path: Path, columns: Mapping[str, str]) -> Iterator[Row]:
    """Yield the rows of a file. `columns` are the user's own, which help to find a CSV header."""
    try:
        with ExitStack() as stack:
            start = _open(path, stack).read(_HEAD)
            if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from arrow_rows(_open(path, stack), start, str(path))
                return
            encoding = json.detect_encoding(start)
            head = re.sub(r"\r\n?", "\n", start.decode(encoding, "replace"))
            if "\0" in head.partition("\n")[0] or start.startswith(b"PK\3\4"):
                raise InputError(
                    f"{path} is an archive, a spreadsheet or another binary file; "
                    "unpack it, or save it as JSONL, CSV or Parquet"
                )
            text = io.TextIOWrapper(_open(path, stack), encoding, "surrogateescape")
            yield from _text_rows(stack.enter_context(text), head, path, columns)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged ({first_line(error)})"
        raise InputError(f"cannot read {path}: {cause}") from None


def _text_rows(text: TextIO, head: str, path: Path, columns: Mapping[str, str]) -> Iterator[Row]:
    name, kind = str(path), kind_of(path)
    if _JSON_START.match(GAP.sub("", head, 1)):
        return json_rows(text, head, name)
    if header := find_header(head, columns, maybe_prose=kind == ".txt"):
        return csv_rows(text, header, name)
    if kind in (".json", ".jsonl", ".ndjson") or not head.strip():
        return json_rows(text, head, name)
    if kind == ".txt":
        return line_rows(text, name, lambda line: undecodable(line) or {"text": line.rstrip("\n")})
    first = head.strip().partition("\n")[0][:100]
    if first.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; run: git lfs pull")
    raise InputError(
        f"{path} is not JSON, and its first line, {first!r}, names no known column; add a header "
        "such as prompt,answer, or name yours with --set data.columns.prompt=NAME "
        "--set data.columns.answer=NAME. For plain text, name its column with "
        "--set data.columns.text=NAME, or name the file .txt"
    )


def _open(path: Path, stack: ExitStack) -> Any:
    """Open the file's bytes from the start, decompressed."""
    file = stack.enter_context(path.open("rb"))
    magic = file.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.open(file))
    if magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
        return stack.enter_context(bz2.open(file))
    if magic.startswith(b"\xfd7zXZ\0"):
        return stack.enter_context(lzma.open(file))
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return stack.enter_context(pyarrow.CompressedInputStream(file, "zstd"))
    return file
