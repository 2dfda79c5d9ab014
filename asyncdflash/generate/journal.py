"""`generate` writes a file of answers, and a hidden folder beside it lets a killed run resume.

Rows are written in windows. `state.json` describes the file at the end of the last whole window,
and `journal` holds every reply received since. A resumed run builds the open window again from
the journal, checks its rows against those already in the file, and appends the rest.
"""

import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from asyncdflash.base import ownership
from asyncdflash.base.errors import InputError, RunError
from asyncdflash.base.stored import Damaged, read_stored, write_stored
from asyncdflash.generate.dialogue import Replies

FORMAT = 1
_ROW_STARTS = (b'{"messages":', b'{"text":', b'{"input_ids":', b'{"segments":')
_CURE = "choose another --out, or delete the file to start again"


class State(BaseModel):
    """The state is the content of `state.json`: the file as of its last whole window."""

    settings: dict[str, Any]
    weights: str | None = None  # a checksum of all the target's weights, if it runs here
    size: int = 0  # of the file, in bytes
    checksum: int = 0  # the CRC-32 of those bytes
    read: int = 0  # conversations of the input that are dealt with
    tries: int = 0  # at making up a prompt
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}  # the source of each count's first case
    finished: bool = False


class Output:
    """The output is the open file of answers, with its journal and its state."""

    def __init__(
        self, path: Path, folder: Path, file: BinaryIO, journal: BinaryIO, settings: dict[str, Any]
    ) -> None:
        self.path, self._file, self._journal = path, file, journal
        self._state_path = folder / "state.json"
        self.known: Replies = {}  # the replies in the journal
        self.state = State(settings=settings)
        if os.fstat(file.fileno()).st_size or os.fstat(journal.fileno()).st_size:
            self._resume()
        else:
            self.commit()  # With nothing written yet, any settings may take the file over.

    @property
    def has_first_rules(self) -> bool:
        """Tell whether release 0.1.0 began the file, which must then be finished by its rules.

        That release had no `data.answer_last`, and left a chat's last question unanswered.
        """
        return "data.answer_last" not in self.state.settings

    def require_weights(self, weights: str) -> None:
        """Refuse a file that a target with another checksum began, and record this checksum."""
        if self.state.weights not in (None, weights):
            raise InputError(f"{self.path} was written with other weights in target.model; {_CURE}")
        if not (self.state.weights or self.state.finished):
            self.state.weights = weights
            write_stored(self._state_path, FORMAT, self.state.model_dump())

    def record(self, replies: Replies) -> None:
        """Add replies to the journal, and force them to the disk."""
        if replies:
            self._journal.write(orjson.dumps(replies, option=orjson.OPT_APPEND_NEWLINE))
            _sync(self._journal)
            self.known |= replies

    def append(self, row: dict[str, Any]) -> None:
        """Add a row to the file. If a killed run already wrote it, check that it is the same."""
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        present = self._file.readline()
        if present != line:
            # A kill may have cut our own line short, and a power cut may have padded it.
            if not line.startswith(present.rstrip(b"\0")):
                raise self._changed()
            self._file.seek(self.state.size)
            if present:
                self._file.truncate()
            self._file.write(line)
            self._file.flush()
        self.state.size += len(line)
        self.state.checksum = zlib.crc32(line, self.state.checksum)

    def commit(self) -> None:
        """End a window: save the state, and empty the journal."""
        _sync(self._file)
        write_stored(self._state_path, FORMAT, self.state.model_dump())
        self._journal.seek(0)
        self._journal.truncate()
        self.known = {}

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows written so far, less those that a resumed run has yet to check."""
        with self.path.open("rb") as file:
            while file.tell() < self.state.size:
                yield orjson.loads(file.readline())

    def _resume(self) -> None:
        """Load the saved state and the journal, if the settings and the file still match them."""
        wanted = self.state.settings
        try:
            self.state = State.model_validate(read_stored(self._state_path, FORMAT))
        except (Damaged, ValidationError):
            raise InputError(f"{self._state_path} is damaged; for {self.path}, {_CURE}") from None
        # A key that the state lacks came with a later release, and says nothing about this file.
        saved = wanted | self.state.settings
        if changes := [_change(k, saved[k], wanted[k]) for k in wanted if saved[k] != wanted[k]]:
            raise InputError(f"{self.path} was written with {', '.join(changes)}; {_CURE}")
        checksum = 0
        while block := self._file.read(min(1 << 20, self.state.size - self._file.tell())):
            checksum = zlib.crc32(block, checksum)
        if (self._file.tell(), checksum) != (self.state.size, self.state.checksum):
            raise self._changed()
        # Only the open window's rows may follow, and a finished file has no open window.
        rest = self._file.read(len(_ROW_STARTS[0])).rstrip(b"\0")
        starts_a_row = any(rest[: len(start)] == start[: len(rest)] for start in _ROW_STARTS)
        if (self.state.finished and self._file.tell() > self.state.size) or not starts_a_row:
            raise self._changed()
        self._file.seek(self.state.size)
        whole = 0
        for line in self._journal:
            try:
                self.known |= orjson.loads(line[: line.index(b"\n")])
            except ValueError:
                break  # A kill cut this line short; its replies are asked for again.
            whole += len(line)
        self._journal.seek(whole)
        self._journal.truncate()

    def _changed(self) -> InputError:
        return InputError(f"{self.path} has changed since generate wrote it; {_CURE}")


def _folder_of(path: Path) -> Path:
    return path.parent / f".{path.name}.generate"


def begun_by_first_release(path: Path) -> bool:
    """Tell whether release 0.1.0 began these answers. Its state had no `weights` key."""
    try:
        return "weights" not in read_stored(_folder_of(path) / "state.json", FORMAT)
    except (OSError, InputError):
        return False


@contextmanager
def open_output(path: Path, settings: dict[str, Any]) -> Iterator[Output]:
    """Begin or resume `path`, holding its lock. A file that we did not write is refused."""
    folder, existed = _folder_of(path), os.path.lexists(path)
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"--out {path} is not a file; name one, such as answers.jsonl")
            if path.exists() and path.stat().st_size and not (folder / "state.json").exists():
                raise InputError(f"{path} exists, and generate has no record of it; {_CURE}")
            ownership.require_ours({folder: ownership.is_generate_folder}, "choose another --out")
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", timeout=0))
            if not path.exists():
                (folder / "journal").write_bytes(b"")
                path.touch()
            (folder / "journal").touch()
            file = stack.enter_context(path.open("r+b"))
            journal = stack.enter_context((folder / "journal").open("r+b"))
        except Timeout:
            raise InputError(f"another process is writing {path}; wait for it to end") from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}; change --out") from None
        try:
            with stack.pop_all():
                try:
                    yield Output(path, folder, file, journal, settings)
                except BaseException:
                    if not (path.stat().st_size or (folder / "journal").stat().st_size):
                        if not existed:
                            path.unlink()  # An empty file would look like a result.
                        shutil.rmtree(folder, ignore_errors=True)
                    raise
        except OSError as error:
            raise RunError(f"while writing {path}: {error}; the same command resumes") from error


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _change(key: str, old: Any, new: Any) -> str:
    if str(old).startswith("sha256:") or str(new).startswith("sha256:"):
        return f"other content in {key}"
    return f"{key} = {old!r} (now {new!r})"
