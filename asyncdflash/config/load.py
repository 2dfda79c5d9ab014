"""A TOML file and command-line flags in, a checked `Config` out; and back to TOML."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError

from asyncdflash.config.schema import Config
from asyncdflash.errors import InputError

_EITHER = {"train.steps": "epochs", "train.epochs": "steps"}
_URLS = (("cache", "remote"), ("generate", "endpoint"))


def load_config(
    path: Path | None = None,
    settings: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
) -> Config:
    """The file, then each `KEY=VALUE` setting, then the flags that were given; later ones win."""
    tree = _read(path) if path else {}
    overrides = dict(_parse(setting) for setting in settings)
    overrides |= {key: value for key, value in (flags or {}).items() if value not in (None, [])}
    for key, other in _EITHER.items():
        if key in overrides and isinstance(tree.get("train"), dict):
            tree["train"].pop(other, None)
    for key, value in overrides.items():
        _assign(tree, key, value)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        problems = [_explain(problem, path, overrides) for problem in error.errors()]
        raise InputError("\n".join(problems)) from None


def dump_config(config: Config) -> str:
    """TOML that `load_config` reads back, less any credentials in URLs."""
    tree = config.model_dump(exclude_none=True)
    for section, key in _URLS:
        if "://" in tree[section].get(key, ""):
            tree[section][key] = re.sub(r"(?<=://).*@|\?.*", "", tree[section][key])
    return tomli_w.dumps(tree)


def known_keys() -> list[str]:
    keys = []
    for name, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            keys += [f"{name}.{key}" for key in type(field.default).model_fields]
        else:
            keys.append(name)
    return keys


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _parse(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {setting}: write KEY=VALUE, as in --set train.lr=1e-3")
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), text


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise InputError(f"cannot set {key}: {section} is a value, not a table")
    tree[last] = value


def _explain(problem: Any, path: Path | None, overrides: Mapping[str, Any]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    value = problem["input"]
    unknown = problem["type"] == "extra_forbidden"
    if unknown and isinstance(value, dict) and value:
        key += f".{next(iter(value))}"
    where = f"{path}: " if path and key not in overrides else ""
    if unknown:
        keys = known_keys()
        moved = [known for known in keys if known.split(".")[-1] == key.split(".")[-1]]
        close = difflib.get_close_matches(key.lower(), moved or keys, 1, 0 if moved else 0.6)
        cure = f"did you mean {close[0]}?" if close else "docs/config.md lists the keys"
        return f"{where}unknown key {key}; {cure}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "model_type":
        reason = f"it should be a table, as in [{key}]"
    shown = key if isinstance(value, dict) else f"{key} = {value!r}"
    return f"{where}{shown}: {reason}"
