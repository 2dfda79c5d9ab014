"""The settings that decide a file's answers are saved with it, so a resume can refuse a change."""

import hashlib
import os
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.base.progress import phase
from asyncdflash.config import Config, DataConfig
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.first_release import with_first_defaults
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.sources import find_sources
from asyncdflash.data.store.tokenise import content_key
from asyncdflash.generate.defaults import OFF

_MODEL_FILES = ("*config.json", "tokenizer*", "chat_template*", "*.safetensors", "*.bin")
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


def settings_of(config: Config) -> dict[str, Any]:
    """Return all that decides the answers, by config key.

    Paths, devices, the engine, its batches and the server's address are left out: they may change.
    """
    data, options = config.data, config.generate
    learned = data.model_dump(exclude={"paths", "holdout", "weights"})
    sampled = options.model_dump(include={"max_new_tokens", "temperature", *OFF})
    served = (options.endpoint_model or config.target.model) if options.endpoint else None
    return {
        "seed": config.seed,
        "data.paths": _data_key(data) if data.paths else None,
        "generate.endpoint_model": served,
        "target.model": None if served else _model_key(config.target.model),
        "target.dtype": None if served else config.target.dtype,
        **{f"data.{key}": value for key, value in learned.items()},
        **{f"generate.{key}": value for key, value in sampled.items()},
    }


def _model_key(name: str) -> str:
    """Return a hub model's name, or a hash of a folder's config, tokenizer and sampled weights.

    Unlike `weights_checksum`, this covers the tokenizer and the template, downloads nothing, and
    is quick at any size. Files of answers store it, so its value must not change.
    """
    folder = Path(os.path.expanduser(name))
    if not (folder / "config.json").is_file():
        return name
    digest = hashlib.sha256()
    for path in sorted(
        {p for pattern in _MODEL_FILES for p in folder.glob(pattern) if p.is_file()}
    ):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()}"


def _data_key(data: DataConfig) -> str:
    # The other data.* keys are left out, or a change of one would also be blamed on data.paths.
    if key := content_key(DataConfig(paths=data.paths)):
        return f"sha256:{key}"
    digest = hashlib.sha256()  # A hub data set has no files to hash.
    with phase("reading the data set"):
        for row in read_conversations(with_first_defaults(data), Counts()):
            extras = [row.as_row()] if row.pieces or row.options else []
            digest.update(orjson.dumps([row.messages, row.tools, row.text, *extras]))
    return f"sha256:{digest.hexdigest()}"


def refuse_input_as_output(data: DataConfig, out: Path) -> None:
    """Refuse an `out` that is one of the inputs, or that would become one once it exists."""
    place = out.resolve()
    sources = find_sources(data.paths).found if data.paths else []
    inside = any(
        place.is_relative_to(path.resolve()) or _matches(place, path.resolve())
        for path in (Path(os.path.expanduser(name)) for name in data.paths)
    )
    files = (source for source in sources if isinstance(source, Path))
    if inside or (out.exists() and any(out.samefile(file) for file in files)):
        raise InputError(f"--out {out} is among the files that --data names; write it elsewhere")


def _matches(place: Path, pattern: Path) -> bool:
    """Tell whether glob would find `place`, where `**` stands for any number of folders."""
    depths = range(len(place.parts))
    return any(place.match(str(pattern).replace("/**", "/*" * depth)) for depth in depths)
