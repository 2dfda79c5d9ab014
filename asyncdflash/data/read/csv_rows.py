"""This module finds the header of a CSV or TSV file, and reads the rows below it."""

import csv
import logging
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TextIO

from asyncdflash.base.errors import InputError, printable
from asyncdflash.data.read.fields import plain_name
from asyncdflash.data.read.names import NAMES, is_known
from asyncdflash.data.read.row import MAX_ROW_SIZE, Malformed, Row, too_large, undecodable

log = logging.getLogger(__name__)

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20


class CsvHeader(NamedTuple):
    """This says where a file's header is, what it names, and how its cells are separated."""

    line: int
    separator: str
    names: list[str]
    padded: bool  # a space follows each separator


def find_header(head: str, columns: Mapping[str, str], maybe_prose: bool) -> CsvHeader | None:
    """Find the first line that names known columns. Titles and `sep=` lines may come before it.

    If the file is `maybe_prose`, only its first line counts, and must name two such columns.
    """
    others = {*NAMES["answer"], "id"}
    lines = [(n, line) for n, line in enumerate(head.split("\n"), 1) if line.strip()]
    for number, line in lines[: 1 if maybe_prose else _TITLE_LINES]:
        splits = {
            s: next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS
        }
        hits = {s: sum(is_known(name, columns) for name in splits[s]) for s in _SEPARATORS}
        best = max(_SEPARATORS, key=hits.__getitem__)
        # "Hello, user" is a sentence; "question, answer" is a header.
        named = [n for n in splits[best] if is_known(n, columns) or plain_name(n) in others]
        if hits[best] and (not maybe_prose or len(named) > 1):
            padded = best in line and not re.search(f"{re.escape(best)}[^ ]", line)
            return CsvHeader(number, best, splits[best], padded)
    return None


def csv_rows(text: TextIO, header: CsvHeader, name: str) -> Iterator[Row]:
    """Yield the rows below the header, each as a mapping from column to cell."""
    names = [column.strip() for column in header.names]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    if header.line > 1:
        log.info(
            "%s: the header is on line %d; lines above it are not read",
            printable(name),
            header.line,
        )
    for _ in range(header.line):
        text.readline()
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(MAX_ROW_SIZE + 1):
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise InputError(f"{source}: {too_large()}")
            yield line

    reader = csv.reader(
        lines(), delimiter=header.separator, strict=True, skipinitialspace=header.padded
    )
    while True:
        source, size = f"{name}, line {header.line + reader.line_num + 1}", 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error):
                # The open quote has swallowed the rest of the file, so this is never skipped.
                raise InputError(f"{source}: a quote opens here and never closes") from None
            yield Row(source, Malformed(f'bad quoting ({error}); write a quote in a cell as ""'))
            continue
        joined = "".join(cells)
        # Joining files repeats their header.
        repeated = [cell.strip(" \ufeff") for cell in cells] == names
        if joined.strip(" \t\x1a") and not repeated and cells != ["```"]:
            yield Row(source, undecodable(joined) or _named(cells, names, header.separator))


def _named(cells: list[str], names: list[str], separator: str) -> dict[str, str] | Malformed:
    width = max(i for i, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
        return Malformed(
            f"the header has {len(names)} cells and this row has {len(cells)}; "
            f"put quotes around text that holds {separator!r} or a line break"
        )
    row: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        if name and row.setdefault(name, cell) != cell:
            return Malformed(f"two columns are named {name!r}; rename one")
    return row
