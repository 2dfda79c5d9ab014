"""The one reader and the one writer of our JSON files, each of which states its `format`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import SHARED, write_json

T = TypeVar("T")


class Damaged(InputError):
    """A stored file is not as we wrote it."""

    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged: {why}")


def write_stored(path: Path, version: int, values: Mapping[str, Any], mode: int = SHARED) -> None:
    """Replace `path` at once with these values, marked with the version of their format."""
    write_json(path, {"format": version, **values}, mode)


def read_stored(path: Path, newest: int, *needed: str) -> dict[str, Any]:
    """The values in `path`, which must be of format `newest` or older, and have the `needed` keys.

    Raises `OSError` if it cannot be read, `Damaged` if it is not such a file, and a plain
    `InputError` if a later release wrote it.
    """
    try:
        values = orjson.loads(path.read_bytes())
        require_format(path, values["format"], newest)
        return values | {key: values[key] for key in needed}
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(path, error) from None


def require_format(path: Path, found: int, newest: int) -> None:
    """Refuse a file that a later release wrote."""
    if found > newest:
        raise InputError(f"{path} has format {found}; upgrade asyncdflash")


def with_fields_of(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass from those of the values that it has a field for."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})
