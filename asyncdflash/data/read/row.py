"""This module defines the row that every file format yields, and reads the values in one."""

import ast
import functools
import json
import re
import warnings
from typing import Any, NamedTuple
from unicodedata import normalize

from asyncdflash.errors import InputError, printable

Fields = dict[str, Any]

MAX_ROW_SIZE = 16 * 2**20  # characters
MAX_NESTING = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters; save one chat per line"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
EMPTY: tuple[Any, ...] = ("", [], {}, "[]")
_LARGEST_LITERAL = 2**20  # Python's parser takes far more memory than JSON's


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


def size_of(value: Any) -> int:
    """Count a value's characters. Raise `Malformed` if it has too many, or is nested too deeply."""
    size, level = 0, [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list):
                inner += item.values() if isinstance(item, dict) else item
        if size > MAX_ROW_SIZE:
            raise Malformed(TOO_LARGE)
        if not (level := inner):
            return size + 1
    raise Malformed(TOO_DEEP)


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Return a name in lower case with underscores, so that `toolCalls` is `tool_calls`."""
    name = normalize("NFKC", name).strip().strip("\ufeff")
    return printable(re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())


def fields_of(value: Fields) -> Fields:
    """Return an object's fields by plain name, less nulls and the NaNs that pandas writes."""
    return {plain_name(k): item for k, item in value.items() if item is not None and item == item}


def cells_of(value: Fields, prefix: str = "") -> Fields:
    """Return every value of a row by its path, through objects and their JSON but not lists.

    A column that is named `request.messages` has the same path as `messages` inside `request`.
    """
    cells: Fields = {}
    undotted: dict[str, Fields] = {}
    for name, item in ((plain_name(k), v) for k, v in value.items() if v is not None and v == v):
        if cells.setdefault(prefix + name, item) != item and not prefix:
            raise Malformed(f"two fields are named {name!r} but for letter case; rename one")
        outer, _, last = name.rpartition(".")
        if outer and last and item not in EMPTY:
            undotted.setdefault(prefix + outer, {})[last] = item
        if isinstance(inner := nested(item, "{"), dict):
            cells |= cells_of(inner, f"{prefix}{name}.")
    return undotted | cells


def first_of(fields: Fields, keys: tuple[str, ...]) -> Any:
    """Return the value of the first of `keys` that `fields` has, or None."""
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def nested(value: Any, opening: str | tuple[str, ...] = ("[", "{")) -> Any:
    """Parse a string that holds a list or an object, as JSON or Python. Return others unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(opening):
        return value
    try:
        inner = json.loads(value, strict=False)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except ValueError:
        if len(value) > _LARGEST_LITERAL:
            return value
        try:
            with warnings.catch_warnings(action="ignore"):
                inner = json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    size_of(inner)
    return inner


def listed(value: Any) -> list[Any]:
    """Return a value as a list: itself, the list in its JSON, or else a list of one or of none."""
    value = nested(value)
    return value if isinstance(value, list) else [value] if value else []


def text_of(value: Any, what: str) -> str:
    """Return a string, number or boolean as text. The error for anything else names `what`."""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(f"{what} should be text, not {value!r:.60}")
    try:
        value.encode()  # Bytes that could not be decoded have come this far as surrogates.
    except UnicodeEncodeError:
        raise Malformed(f"{what} is not UTF-8, or has half a character; save it as UTF-8") from None
    return value


def as_json(value: Any) -> str:
    """Return a value as JSON text, or raise `Malformed` if it has no such form."""
    try:
        return text_of(json.dumps(value, ensure_ascii=False), "a tool's JSON")
    except TypeError:
        raise Malformed(f"{value!r:.60} is not JSON") from None


def without_nulls(value: Any) -> Any:
    """Remove the null fields with which a table pads its rows, and decode bytes, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
