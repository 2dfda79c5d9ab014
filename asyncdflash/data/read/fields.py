"""This module reads a row's fields and their values, however a file spells or stores them."""

import ast
import functools
import json
import math
import re
import warnings
from typing import Any
from unicodedata import normalize

from asyncdflash.data.read.row import Malformed, check_limits, too_deep

Fields = dict[str, Any]

_LARGEST_LITERAL = 2**20  # Python's parser takes far more memory than JSON's


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Return a name in lower case with underscores, so that `toolCalls` is `tool_calls`."""
    words = re.sub(
        r"(?<=[a-z])(?=[A-Z][a-z])", "_", normalize("NFKC", name).strip().strip("\ufeff")
    )
    return re.sub(r"[\s-]+", "_", words).lower()


def fields_of(value: dict[str, Any]) -> dict[str, Any]:
    """Return an object's fields by plain name, less nulls and the NaNs that pandas writes."""
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is None or (isinstance(item, float) and math.isnan(item)):
            continue
        name = plain_name(key) if isinstance(key, str) else key
        if name in fields and fields[name] != item:
            raise Malformed(f"two fields are named {name!r} but for letter case; rename one")
        fields[name] = item
    return fields


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first of `keys` that `fields` has, or None."""
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def nested(value: Any) -> Any:
    """Parse a string that holds a list or an object, as JSON or Python. Return others unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        inner = json.loads(value, strict=False)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        if len(value) > _LARGEST_LITERAL:
            return value
        try:
            with warnings.catch_warnings(action="ignore"):
                inner = json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    check_limits(inner)
    return inner


def text_of(value: Any, what: str) -> str:
    """Return a string, number or boolean as text. The error for anything else names `what`."""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(f"{what} should be text, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Malformed(f"{what} holds half a character or bytes that are not UTF-8") from None
    return value


def as_json(value: Any) -> str:
    """Return a value as JSON text, or raise `Malformed` if it has no such form."""
    try:
        return text_of(json.dumps(value, ensure_ascii=False), "a tool's JSON")
    except TypeError:
        raise Malformed(f"{value!r:.60} is not JSON") from None


def listed(value: Any) -> list[Any]:
    """Return a value as a list: itself, the list in its JSON, or else a list of one or of none."""
    value = nested(value)
    return value if isinstance(value, list) else [value] if value else []


def is_filled(value: Any) -> bool:
    """Say whether a cell holds anything. A table that mixes layouts leaves many cells empty."""
    return value not in ("", [], {})
