"""Reads a checked `Config` from a TOML file and flags, and writes one. `schema` has the keys."""

import difflib
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from asyncdflash.config.schema import (
    CacheConfig,
    Config,
    DataConfig,
    GenerateConfig,
    TargetConfig,
    TrainConfig,
    known_keys,
)
from asyncdflash.errors import InputError
from asyncdflash.files import expanded
from asyncdflash_cache import redact

# Setting one of these on the command line drops the other from the file.
_EITHER = {"train.steps": "epochs", "train.epochs": "steps"}
_WEIGHT = "data.weights."
_URLS = (("cache", "remote"), ("generate", "endpoint"))
_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
# Slips in pasted TOML are mended or dropped, but never inside a quoted string.
_SLIPS = {"\xa0": " ", "True": "true", "False": "false"}
_STRING_OR_SLIP = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|^```.*|[\xa0\ufeff\u200b\x1a]|\b(?:True|False)\b""", re.M
)
# The advice for a line that is not TOML is that of the first pattern to match it.
_CURES = (
    ("[\u201c\u201d\u2018\u2019]", 'use straight quotes (") in place of curly ones'),
    (r"\\", "write a Windows path in single quotes, or with forward slashes"),
    (r"^[{]|^[\w.-]+:", "a config is TOML, not JSON or YAML: [section], then key = value"),
    (r"=\s*\d+,\d", "write numbers with no comma, as in 10000 or 0.5"),
    (r"=\s*(?!true|false)[A-Za-z/~]", "put text in quotes"),
)

__all__ = [
    "CacheConfig",
    "Config",
    "DataConfig",
    "GenerateConfig",
    "TargetConfig",
    "TrainConfig",
    "dump_config",
    "known_keys",
    "load_config",
]


def load_config(
    path: Path | None = None,
    settings: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    under: Mapping[str, Any] | None = None,
) -> Config:
    """Read the file or else the keys `under`, then each `KEY=VALUE` setting, then the given flags.

    Later ones win.
    """
    tree = _read(expanded(path)) if path else {}
    for key, value in (under or {}).items():
        if value is not None:
            _assign(tree, key, value)
    overrides = dict(_parse(setting) for setting in settings)
    overrides |= {key: value for key, value in (flags or {}).items() if value not in (None, [])}
    for key, other in _EITHER.items():
        if key in overrides and isinstance(tree.get("train"), dict):
            tree["train"].pop(other, None)
    for key, value in overrides.items():
        _assign(tree, key, value)
    try:
        return _validate(tree)
    except ValidationError as error:
        problems = [_explain(problem, path, overrides) for problem in error.errors()]
        raise InputError("\n".join(problems)) from None


def load_eval_config(
    settings: Sequence[str], flags: Mapping[str, Any], needs_data: bool = True
) -> Config:
    """Load the config for `eval` or `bench`, which write shorter answers than training."""
    config = load_config(None, ["generate.max_new_tokens=128", *settings], flags)
    if needs_data:
        require_prompts(config)
    return config


def require_prompts(config: Config) -> None:
    """Refuse to measure a drafter on no data."""
    if not config.data.paths:
        raise InputError("no prompts: pass --data PATH, with some that the drafter never saw")


def load_generate_config(settings: Sequence[str], flags: Mapping[str, Any]) -> Config:
    """Load the config for `generate`, which rewrites every answer."""
    config = load_config(None, ["data.regenerate=true", *settings], flags)
    if not config.data.rewrites:
        raise InputError("generate always rewrites the answers; drop data.regenerate")
    return config


def dump_config(config: Config) -> str:
    """Return TOML that `load_config` reads back, less any credentials in URLs."""
    tree = config.model_dump(exclude_none=True)
    for section, key in _URLS:
        if key in tree[section]:
            tree[section][key] = redact(tree[section][key], marked=False)
    return tomli_w.dumps(tree)


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    try:
        text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    try:
        tree = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError):
        tree = _read_pasted(text, path)
    return _plain_keys(tree, path)


def _read_pasted(text: str, path: Path) -> dict[str, Any]:
    """Read TOML that was pasted from a page or a chat: fenced, with odd spaces or `True`."""
    text = _STRING_OR_SLIP.sub(lambda match: match[1] or _SLIPS.get(match[0], ""), text)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a config") from None
    except tomllib.TOMLDecodeError as error:
        lines = text.rstrip().split("\n")
        place = re.search(r"at line (\d+)", str(error))
        number = min(int(place[1]), len(lines)) if place else len(lines)
        line = redact(lines[number - 1].strip())
        reason = str(error).rpartition(" (at ")[0]
        cure = next((f"; {cure}" for sign, cure in _CURES if re.search(sign, line)), "")
        raise InputError(
            f"{path}, line {number}: {line!r:.120} is not valid TOML ({reason}){cure}"
        ) from None


def _plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _plain_keys(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in tree.items():
        if _plain_key(key) in plain:
            raise InputError(f"{path}: {key} is given twice, in two spellings; keep one")
        has_keys = isinstance(value, dict) and _plain_key(key) != "weights"  # its keys are paths
        plain[_plain_key(key)] = _plain_keys(value, path) if has_keys else value
    return plain


def _parse(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {setting}: write KEY=VALUE, as in --set train.lr=1e-3")
    if _plain_key(key).startswith(_WEIGHT):
        # The rest of the key is a path, which keeps its spelling and may hold an equals sign.
        key, _, text = setting.rpartition("=")
        key = _WEIGHT + key.strip()[len(_WEIGHT) :].strip("\"'")
    else:
        key = _plain_key(key)
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key, text


def _validate(tree: dict[str, Any]) -> Config:
    """Validate strictly, but accept a value with only one meaning, such as "3e-4" or "AdamW"."""
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        for problem in error.errors():
            holder: Any = tree
            place: Any = problem["loc"]
            *outer, last = place
            for part in outer:
                holder = holder[part]
            if isinstance(holder, dict | list) and (meant := _meant(problem)) is not None:
                holder[last] = meant
    return Config.model_validate(tree)


def _meant(problem: Any) -> Any:
    """Return the value that a refused one must stand for, or None if that is not certain."""
    kind, value = problem["type"], problem["input"]
    if kind == "string_type" and type(value) is int:
        return str(value)
    if kind == "int_type" and isinstance(value, float) and value.is_integer() and value >= 1000:
        return int(value)  # 1e4, but not 10.000, which may be ten thousand
    if not isinstance(value, str):
        return None
    text = value.strip().lower()
    if kind == "literal_error" and not (text in ("true", "false") and "True" in problem["msg"]):
        return next((c for c in (text, _DTYPES.get(text)) if repr(c) in problem["msg"]), None)
    if kind in ("bool_type", "literal_error"):
        return {"true": True, "false": False}.get(text)
    if kind == "int_type" and re.fullmatch(r"[-+]?\d{1,18}", text):
        return int(text)
    if kind == "float_type" and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
        return float(text)
    return None


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".", 2 if key.startswith(_WEIGHT) else -1)
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise InputError(f"cannot set {key}: {section} is a value, not a table")
    tree[last] = value


def _explain(problem: Any, path: Path | None, overrides: Mapping[str, Any]) -> str:
    """Word one of pydantic's problems for the user, with the nearest key if it is unknown."""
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
        cure = f"did you mean {close[0]}?" if close else "docs/reference.md lists the keys"
        return f"{where}unknown key {key}; {cure}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "model_type":
        reason = f"it should be a table, as in [{key}]"
    shown = key if isinstance(value, dict) else redact(f"{key} = {value!r}")
    return f"{where}{shown}: {reason}"
