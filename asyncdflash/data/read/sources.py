"""This module turns the user's paths, globs and hub names into rows.

`find_sources` lists the things to read, and `rows_of` reads one. A file's compression and format
are told by its content.
"""

import bz2
import csv
import glob
import gzip
import io
import json
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from asyncdflash.data.read.layouts import ANSWER, MAIN
from asyncdflash.data.read.messages import role_of
from asyncdflash.data.read.row import (
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Malformed,
    Row,
    plain_name,
    without_nulls,
)
from asyncdflash.errors import InputError, RunError, first_line, printable
from asyncdflash.files import as_text, expanded, is_run
from asyncdflash_cache import redact

log = logging.getLogger(__name__)

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst"}
_DATA = {".jsonl", ".ndjson", ".json", ".traj", ".parquet", ".pq", ".arrow", ".csv", ".tsv"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_ON_HUB = re.compile(r"(hf://(?:datasets/)?)?((\w[\w.-]*)/[\w.-]+)(?::([\w.-]+))?(?:@([\w.-]+))?")

_HEAD = _CHUNK = 2**16
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: _pyarrow().CompressedInputStream(file, "zstd"),
}
_BLANK = " \t\n\ufeff\x1a\x1e,"  # with the marks that joining or exporting files leaves behind
# Between JSON rows there may also be comment lines, and the fence of a pasted code block.
_GAP = re.compile(f"(?:[{_BLANK}]+|(?://|#|```).*)*+")
_JSON_START = re.compile(r'(\[\s*)*(\{\s*["\'}]|\]\s*$)')
_DECODER = json.JSONDecoder(strict=False)  # It takes NaN, and tabs inside strings.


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


def rows_of(source: Path | HubSet, named: Iterable[str], line_is: str) -> Iterator[Row]:
    """Return a source's rows. `named` columns help to find a header; a line is a `line_is`."""
    if isinstance(source, HubSet):
        return _table_rows(source.name, source.open())
    return _file_rows(source, named, line_is)


def _file_rows(path: Path, named: Iterable[str], line_is: str) -> Iterator[Row]:
    name, kind = name_of(path), kind_of(path)
    try:
        with ExitStack() as stack:
            start, file = _open(path, stack).read(_HEAD), _open(path, stack)
            if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _table_rows(name, _arrow_values(file, start))
                return
            encoding = json.detect_encoding(start)
            head = re.sub(r"\r\n?", "\n", start.decode(encoding, "replace"))
            text = stack.enter_context(io.TextIOWrapper(file, encoding, "surrogateescape"))
            if "\0" in head.partition("\n")[0] or start.startswith(b"PK\3\4"):
                raise InputError(
                    f"{name} is an archive, a spreadsheet or another binary file; "
                    "unpack it, or save it as JSONL, CSV or Parquet"
                )
            if head.startswith("version https://git-lfs"):
                raise InputError(f"{name} is a Git LFS pointer, not the data; run: git lfs pull")
            is_json = _JSON_START.match(_GAP.sub("", head, 1)) or not head.strip()
            if not is_json and (header := _header(head, named, kind)):
                yield from _csv_rows(text, name, *header)
            elif is_json or kind in (".json", ".jsonl", ".ndjson"):
                yield from _json_rows(text, name)
            elif kind == ".txt":
                lines = ((n, line.rstrip("\n")) for n, line in enumerate(text, 1) if line.strip())
                yield from (Row(f"{name}, line {n}", {line_is: line}) for n, line in lines)
            else:
                raise InputError(
                    f"{name} is not JSON, and its first line, {head.splitlines()[0]!r:.100}, names "
                    "no known column; add a header such as prompt,answer, or name yours with "
                    "--set data.columns.prompt=NAME. For plain text, name the file .txt"
                )
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged ({first_line(error)})"
        raise InputError(f"cannot read {name}: {cause}") from None


def _table_rows(name: str, values: Iterator[Any]) -> Iterator[Row]:
    """Yield the rows of an Arrow table, numbered from 1 and without the nulls that pad them."""
    return (Row(f"{name}, row {n}", without_nulls(value)) for n, value in enumerate(values, 1))


def _open(path: Path, stack: ExitStack) -> Any:
    file = stack.enter_context(path.open("rb"))
    openers = [opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, file.peek(10))]
    return stack.enter_context(openers[0](file)) if openers else file


def _pyarrow() -> Any:
    """Import pyarrow only for the files that need it, since it takes much memory."""
    import pyarrow.parquet

    return pyarrow


def _arrow_values(file: Any, start: bytes) -> Iterator[Any]:
    pyarrow = _pyarrow()
    if start.startswith(b"PAR1"):
        # Buffered and in small batches, so that a huge row group is never in memory whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(256, use_threads=False)
    elif start.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    slices = (one.slice(at, 256) for one in batches for at in range(0, len(one), 256))
    return (value for one in slices for value in one.to_pylist())


def _json_rows(text: TextIO, name: str) -> Iterator[Row]:
    """Yield each value, or each item of an array, and hold little more text than one."""
    window, at, line, last_line, item = "", 0, 1, 0, 0  # `item` is 0 outside an array
    while True:
        mark = window[(start := _after_gap(window, at)) : start + 1]
        try:
            bracket = mark == "]" if item else mark == "[" and _lists_rows(window, start)
            value, end = (None, start + 1) if bracket else _DECODER.raw_decode(window, start)
        except (ValueError, RecursionError) as error:
            stop, cause = getattr(error, "pos", start), getattr(error, "msg", str(error))
            cut_short = "Unterminated" in cause or stop > len(window) - 16
            large = cut_short and len(window) - at > MAX_ROW_SIZE
            if cut_short and not large and (more := text.read(max(_CHUNK, len(window) - at))):
                window, at = window[at:] + more + text.readline(_HEAD), 0
                continue
            if not (mark or item):
                return
            near = window[max(start, stop - 20) : stop + 20]
            problem = f"not valid JSON ({cause.removesuffix(' at')}, near {near!r})"
            problem = TOO_LARGE if large else TOO_DEEP if "recursion" in cause else problem
            problem = problem if mark else "the file ends before the array's closing ]"
            end = window.find("\n", start) + 1 or len(window)
            if item or (mark == "[" and not last_line) or window.startswith((" ", "\t", '"'), end):
                line += window.count("\n", at, start if large else stop)
                fatal = "The next row cannot be found after this, so correct the file"
                raise InputError(f"{name}, line {line}: {problem}. {fatal}") from None
            bracket, value = False, Malformed(problem)
            while not window.endswith("\n", 0, end) and (rest := text.readline(_HEAD)):
                window, end = window[:start] + rest, start + len(rest)  # It is never held whole.
        line += window.count("\n", at, start)
        if not bracket:
            number = f", item {item}" if item and line == last_line else ""
            yield Row(f"{name}, line {line}{number}", value)
        item = int(not item) if bracket else item and item + 1
        at, last_line, line = end, line, line + window.count("\n", start, end)


def _after_gap(window: str, at: int) -> int:
    return gap.end() if (gap := _GAP.match(window, at)) else at


def _lists_rows(window: str, start: int) -> bool:
    """Say whether an array is of rows. One of messages is itself a row."""
    first = _after_gap(window, start + 1)
    return window.startswith("]", first) or not role_of(_DECODER.raw_decode(window, first)[0])


def _header(head: str, named: Iterable[str], kind: str) -> tuple[int, str, bool] | None:
    """Find the line that names the columns. Return its number, separator and use of padding."""
    lines = [(n, line) for n, line in enumerate(head.split("\n"), 1) if line.strip()]
    wanted = {*MAIN, "custom_id", *(plain_name(re.split(r"[.[]", p)[0]) for p in named if p)}
    found = []
    for number, line in lines[: 1 if kind == ".txt" else 20]:  # Titles may stand above it.
        for separator in ",\t;|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            known = sum(not wanted.isdisjoint((n, *n.split("."))) for n in map(plain_name, names))
            others = sum(plain_name(name) in (*ANSWER, "id") for name in names)
            unknown = kind in (".csv", ".tsv") and all(re.fullmatch(r"\w+", n) for n in names)
            # In a text, "Hello, user" is a sentence, and "question, answer" is a header.
            if (known and (kind != ".txt" or known + others > 1)) or (unknown and len(names) > 1):
                padded = separator in line and not re.search(f"{re.escape(separator)}[^ ]", line)
                found.append((not known, number, -known, -len(names), separator, padded))
    return (min(found)[1], *min(found)[4:]) if found else None


def _csv_rows(text: TextIO, name: str, header: int, separator: str, padded: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = iter(lambda: text.readline(MAX_ROW_SIZE + 1), "")
    if header > 1:
        log.info("%s: the header is on line %d; lines above it are not read", name, header)
    for _ in range(header - 1):
        next(lines)
    names = [n.strip() for n in next(csv.reader(lines, delimiter=separator, skipinitialspace=True))]
    width = max(number for number, column in enumerate(names, 1) if column)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=padded)
    while True:
        source = f"{name}, line {header + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error) or "limit" in str(error):
                # The open quote has swallowed later rows, so this is never skipped.
                raise InputError(f"{source}: a quote opens here and never closes") from None
            yield Row(source, Malformed(f'bad quoting ({error}); write a quote in a cell as ""'))
            continue
        repeated = [cell.strip(" \ufeff") for cell in cells] == names  # in files that were joined
        if repeated or not "".join(cells).strip(" \t\x1a`"):
            continue
        row: Any = {column: cell for column, cell in zip(names, cells, strict=False) if column}
        if len(cells) < width or "".join(cells[len(names) :]).strip():
            row = Malformed(
                f"the header has {len(names)} cells and this row has {len(cells)}; "
                f"put quotes around text that holds {separator!r} or a line break"
            )
        elif twice := [n for n, cell in zip(names, cells, strict=False) if n and row[n] != cell]:
            row = Malformed(f"two columns are named {twice[0]!r}; rename one")
        yield Row(source, row)
