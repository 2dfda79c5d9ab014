"""A bundle's key is a hash of *fields*: the named strings that describe its compiled code."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping

import orjson

from asyncdflash_cache.errors import UsageError, excerpt

Fields = Mapping[str, str]

_LENGTH = 32
_SUFFIX = ".bundle"
_MOST_DIFFERENCES = 8


def key_of(fields: Fields) -> str:
    """Return the key of these fields. Their order does not matter."""
    encoded = orjson.dumps(dict(fields), option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(encoded).hexdigest()[:_LENGTH]


def is_key(text: str) -> bool:
    """Whether the text is a whole key, and not only the start of one."""
    return re.fullmatch(f"[0-9a-f]{{{_LENGTH}}}", text) is not None


def are_fields_of(key: str, fields: object) -> bool:
    """Whether something read from a store is the set of fields that gives `key`."""
    return (
        isinstance(fields, dict)
        and all(isinstance(value, str) for value in fields.values())
        and key_of(fields) == key
    )


def file_name(key: str) -> str:
    """Return the name of the key's bundle in a store."""
    return key + _SUFFIX


def keys_in(names: Iterable[str]) -> list[str]:
    """Pick the bundles' keys out of a store's file names."""
    stems = (name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX))
    return sorted(filter(is_key, stems))


def resolve(prefix: str, keys: Collection[str], where: str) -> str:
    """Return the one key that starts with `prefix`. An error names the store as `where`."""
    matches = [key for key in keys if prefix and key.startswith(prefix)]
    if not matches:
        known = ", ".join(sorted(keys)[:5]) + (", ..." if len(keys) > 5 else "")
        raise UsageError(f"no bundle {prefix!r} in {where}, which holds {known or 'none'}")
    if len(matches) > 1:
        raise UsageError(f"{prefix!r} matches {' and '.join(matches)}: give more of the key")
    return matches[0]


def _differences(here: Fields, there: Fields) -> list[str]:
    return [
        f"{excerpt(name)} {excerpt(here.get(name, 'unset'))} here, "
        f"{excerpt(there.get(name, 'unset'))} in the bundle"
        for name in {**here, **there}
        if here.get(name) != there.get(name)
    ]


def explain_miss(fields: Fields, others: Iterable[Fields]) -> str:
    """Say how `fields` differ from the nearest of `others`."""
    candidates = [found for other in others if (found := _differences(fields, other))]
    if not candidates:
        return "no bundle has been stored yet"
    nearest = min(candidates, key=len)
    more = len(nearest) - _MOST_DIFFERENCES
    return "; ".join(nearest[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
