"""This module expands the user's paths, globs and hub names into the list of things to read."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncdflash.errors import InputError, RunError, first_line, printable
from asyncdflash.files import as_text, expanded, is_run
from asyncdflash_cache import redact

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst"}
_DATA = {".jsonl", ".ndjson", ".json", ".traj", ".parquet", ".pq", ".arrow", ".csv", ".tsv"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_ON_HUB = re.compile(r"(hf://(?:datasets/)?)?((\w[\w.-]*)/[\w.-]+)(?::([\w.-]+))?(?:@([\w.-]+))?")


@dataclass(frozen=True)
class HubSet:
    """This names one split of a data set on the Hugging Face hub."""

    name: str
    subset: str | None
    split: str | None

    def __str__(self) -> str:
        return self.name

    def open(self) -> Iterator[Any]:
        """Stream the rows. If there is no such data set, fail now and not at the first row."""
        try:
            import datasets

            splits = datasets.load_dataset(self.name, self.subset, streaming=True)
        except Exception as error:
            raise InputError(
                f"the data {self.name!r} does not exist here, and the hub did not give it "
                f"({first_line(error)}). A data set there is named owner/name[:subset][@split], "
                "and needs: pip install 'asyncdflash[hub]'"
            ) from error
        split = self.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            others = ", ".join(f"@{name}" for name in splits)
            raise InputError(f"{self.name} has no split {split!r}; add one of {others} to its name")
        # Decoding an image or audio column would fetch the URLs in it.
        return self._rows(splits[split].decode(False) if splits[split].features else splits[split])

    def _rows(self, rows: Any) -> Iterator[Any]:
        try:
            yield from rows
        except Exception as error:
            raise RunError(f"reading {self.name} failed ({first_line(error)})") from error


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
    for name in paths:
        hub = _ON_HUB.fullmatch(name) if kind_of(Path(name)) not in {*_DATA, ".txt"} else None
        if matches := _matches(name):
            _add(matches, name, sources)
        elif hub and (hub[1] or not os.path.exists(hub[3])):  # Else it is a mistyped path.
            sources.found.append(HubSet(hub[2], hub[4], hub[5]))
        elif "://" in name:
            shown = redact(name, marked=False)
            raise InputError(f"{shown}: data is not read from URLs; download the file first")
        else:
            problem = "matches no file" if glob.has_magic(name) else "does not exist"
            raise InputError(f"the data {name!r} {problem} (looked from {Path.cwd()})")
        entry = [*dict.fromkeys(paths)].index(name)
        sources.entries += [entry] * (len(sources.found) - len(sources.entries))
    return sources


def name_of(source: Path | HubSet) -> str:
    """Return a source's name as messages show it, which is always valid UTF-8."""
    return printable(as_text(str(source)))


def kind_of(path: Path) -> str:
    """Return the extension, less any compression's. It is only a hint: the content decides."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def _matches(name: str) -> list[Path]:
    """Expand a glob. It reaches into a run's folder only for a file whose name it spells out."""
    if os.path.exists(path := expanded(name)):
        return [path]
    matches = [*map(Path, sorted(glob.glob(str(path), recursive=True)))]
    if glob.has_magic(path.name):
        matches = [m for m in matches if not any(map(is_run, (m, *m.parents[: _depth(path, m)])))]
        matches = [m for m in matches if m.suffix != ".journal"]  # `generate` keeps one by its file
    # `**` matches a folder and, again, all that is in it.
    return [match for match in matches if "**" not in name or not match.is_dir()] or matches


def _depth(pattern: Path, match: Path) -> int:
    return len(match.parts) - next(n for n, p in enumerate(pattern.parts, 1) if glob.has_magic(p))


def _add(matches: list[Path], name: str, sources: Sources) -> None:
    """Add the files among the matches of a `name`, and the data files in the folders among them."""
    before = len(sources.found)
    for path in matches:
        if path.is_file():
            sources.found.append(path)
            continue
        if not path.is_dir():
            cure = "data is read twice, so save it to one"
            raise InputError(f"{name_of(path)} is not a regular file; {cure}")
        files = []
        for folder, inner, names in os.walk(path):
            inner[:] = [one for one in inner if one[0] != "." and not is_run(Path(folder, one))]
            files += [Path(folder, one) for one in names if one[0] != "."]
        data = [file for file in files if kind_of(file) in _DATA and file.name not in _METADATA]
        # Beside other data, a .txt file is a licence or a note.
        data = data or [file for file in files if kind_of(file) == ".txt"]
        sources.found += sorted(data)
        sources.left_out += sorted({*files} - {*data})
    if len(sources.found) == before:
        raise InputError(
            f"the folder {name_of(Path(name))} has no JSONL, JSON, Parquet, Arrow, CSV or text "
            "file; name the files themselves if their extension is another"
        )
