"""This module expands the user's paths, globs and hub names into the list of things to read."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asyncdflash.base.errors import InputError
from asyncdflash.data.read.hub import HubSet
from asyncdflash_cache import redact

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst"}
_DATA = {".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".arrow", ".csv", ".tsv"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@dataclass
class Sources:
    """These are the files and hub data sets that `data.paths` stands for, in reading order."""

    found: list[Path | HubSet] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)  # for each, which of the paths it is from
    left_out: list[Path] = field(default_factory=list)  # in a folder, but not named like data


def find_sources(paths: Sequence[str]) -> Sources:
    """Expand each of `paths`, and raise `InputError` for one that gives nothing to read."""
    if not paths:
        raise InputError("no data: pass --data PATH, or set data.paths in the config")
    sources = Sources()
    distinct = {name: entry for entry, name in enumerate(dict.fromkeys(paths))}
    for name in paths:
        expanded = os.path.expanduser(name)
        if os.path.exists(expanded):
            _add(Path(expanded), sources)
        elif matches := sorted(glob.glob(expanded, recursive=True)):
            # `**` matches a folder and, again, all that is in it.
            files = [match for match in matches if "**" not in name or not os.path.isdir(match)]
            for match in files or matches:
                _add(Path(match), sources)
        elif kind_of(Path(name)) not in {*_DATA, ".txt"} and (hub := HubSet.named(name)):
            sources.found.append(hub)
        elif "://" in name:
            shown = redact(name, marked=False)
            raise InputError(f"{shown}: data is not read from URLs; download the file first")
        else:
            problem = "matches no file" if glob.has_magic(name) else "does not exist"
            raise InputError(f"the data {name!r} {problem} (looked from {Path.cwd()})")
        sources.entries += [distinct[name]] * (len(sources.found) - len(sources.entries))
    return sources


def kind_of(path: Path) -> str:
    """Return the extension, less any compression's. It is only a hint: the content decides."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def _add(path: Path, sources: Sources) -> None:
    if path.is_file():
        sources.found.append(path)
        return
    if not path.is_dir():
        raise InputError(f"{path} is not a regular file; data is read twice, so save it to one")
    files = sorted(
        file
        for file in path.rglob("*")
        if not file.is_dir() and not any(p.startswith(".") for p in file.relative_to(path).parts)
    )
    data = [file for file in files if kind_of(file) in _DATA and file.name not in _METADATA]
    # Beside other data, a .txt file is a licence or a note.
    data = data or [file for file in files if kind_of(file) == ".txt"]
    if not data:
        raise InputError(
            f"the folder {path} has no JSONL, JSON, Parquet, Arrow, CSV or text file; "
            "name the files themselves if their extension is another"
        )
    sources.found += data
    sources.left_out += sorted({*files} - {*data})
