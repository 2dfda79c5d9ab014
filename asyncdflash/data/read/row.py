"""This module defines the row that every file format yields, and the limits on one."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from asyncdflash.base.errors import InputError, printable

MAX_ROW_SIZE = 16 * 2**20  # characters
MAX_NESTING = 64


class Malformed(Exception):
    """One row cannot be used. The message gives the cause; whoever catches it knows the line."""


class Row(NamedTuple):
    """A row is one record of a data file, with its place in that file."""

    source: str  # "file, line N"
    value: Any  # a `Malformed` in place of a row that could not be parsed


def unusable(source: str, problem: Malformed) -> InputError:
    """Return the error that stops a run at a malformed row, with the cure."""
    cure = "Correct it, or skip such rows with --set data.skip_malformed=true"
    return InputError(printable(f"{source}: {problem}. {cure}"))


def too_large() -> Malformed:
    """Return the problem of a row that is over the limit on size."""
    return Malformed(
        f"the row is over the limit of {MAX_ROW_SIZE:,} characters; "
        "save one conversation per line, as JSONL"
    )


def too_deep() -> Malformed:
    """Return the problem of a row that is over the limit on nesting."""
    return Malformed(f"the row is nested deeper than the limit of {MAX_NESTING} levels")


def check_limits(value: Any) -> None:
    """Raise `Malformed` if a value has too much text, or is nested too deeply."""
    size, level = 0, [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        if size > MAX_ROW_SIZE:
            raise too_large()
        if not inner:
            return
        level = inner
    raise too_deep()


def undecodable(text: str) -> Malformed | None:
    """Return the problem of a text that had undecodable bytes, or None if it had none.

    Files are decoded with `surrogateescape`, so that bad bytes spoil one row and no more.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        return Malformed("the text is not UTF-8, and its encoding cannot be told; save it as UTF-8")
    return None


def without_nulls(value: Any) -> Any:
    """Return a value with its null fields removed and its bytes decoded, at any depth.

    Arrow gives every row the fields of all rows, and those nulls would show in a tool's schema.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def table_rows(name: str, values: Iterable[Any]) -> Iterator[Row]:
    """Yield the rows of an Arrow table, numbered from 1 and without the nulls that pad them."""
    for number, value in enumerate(values, 1):
        yield Row(f"{name}, row {number}", without_nulls(value))
