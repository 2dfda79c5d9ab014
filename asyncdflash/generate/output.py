"""`generate` writes a file of answers, and keeps its state and its journal in a hidden folder.

Every run builds all the rows again, from the journal where it can. Rows that the file already has
are only compared, and the rest are appended. If one differs, because the input has changed or a
failed row now has an answer, the run writes a new file, which replaces the old one at its end.
"""

import itertools
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from asyncdflash.base import ownership
from asyncdflash.base.errors import InputError, RunError
from asyncdflash.base.files import sync
from asyncdflash.base.stored import Damaged, read_stored, write_stored
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.journal import Journal

FORMAT = 2
CURE = "choose another --out, or delete the file to start again"
_DATA = "data.paths"


class Progress(BaseModel):
    """Progress describes the first rows of the file, or all of them."""

    size: int = 0  # in bytes
    checksum: int = 0  # the CRC-32 of those bytes
    read: int = 0  # conversations of the input that are dealt with
    tries: int = 0  # at making up a prompt
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}  # the source of each count's first case
    failed: list[str] = []  # the source of each row that the engine failed on


class State(Progress):
    """The state is the content of `state.json`. Its progress is the whole file's, once finished."""

    settings: dict[str, Any]
    weights: str | None = None  # a checksum of all the target's weights, if it runs here
    finished: bool = False
    # Format 1 dropped the replies of finished rows. Those rows stay, and a run starts after them.
    base: Progress = Progress()
    undigested_data: str | None = None  # the data that the journal's lines of format 1 are for


class Output:
    """The output is the open file of answers, with its journal and its state."""

    def __init__(
        self, path: Path, file: BinaryIO, journal: BinaryIO, settings: dict[str, Any], fixed: bool
    ) -> None:
        self.path, self._file, self.journal = path, file, Journal(journal)
        self._state_path = _folder_of(path) / "state.json"
        self._next = _folder_of(path) / "next"
        self._replacing: BinaryIO | None = None  # the new file, once a row has differed
        self._data = settings[_DATA]
        self.state = State(settings=settings)
        if os.fstat(file.fileno()).st_size or os.fstat(journal.fileno()).st_size:
            self._resume(settings, fixed)
        else:
            self._save()  # With nothing written yet, any settings may take the file over.
        self.progress = self.state.base.model_copy(deep=True)  # of this run

    @property
    def has_first_rules(self) -> bool:
        """Tell whether release 0.1.0 began the file, which must then be finished by its rules.

        That release had no `data.answer_last`, and left a chat's last question unanswered.
        """
        return "data.answer_last" not in self.state.settings

    @property
    def takes_defaults(self) -> bool:
        """Tell whether the target's own sampling settings apply. In format 1 they did not."""
        return "generate.min_p" in self.state.settings

    @property
    def has_other_data(self) -> bool:
        """Tell whether the input has changed since the file was last written."""
        return self._data != self.state.settings[_DATA]

    def begin(self) -> None:
        """Get ready to build the rows."""
        self.journal.load(self.state.undigested_data == self._data)
        self._next.unlink(missing_ok=True)
        self._file.seek(self.progress.size)

    def require_weights(self, weights: str) -> None:
        """Refuse a file that a target with another checksum began."""
        if self.state.weights not in (None, weights):
            raise InputError(f"{self.path} was written with other weights in target.model; {CURE}")

    def claim(self, weights: str | None) -> None:
        """Record the target's checksum, if it runs here. Release 0.1.0 then refuses the folder."""
        if weights:
            self.require_weights(weights)
            self.state.weights = weights
        self._save()

    def append(self, row: dict[str, Any]) -> None:
        """Add a row, unless the file already has it in this place."""
        line, done = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE), self.progress
        self.journal.vouch(line, done.size)
        if self._replacing:
            self._replacing.write(line)
        elif (present := self._file.readline()) != line:
            # A kill may have cut our own line short, and a power cut may have padded it.
            if line.startswith(present.rstrip(b"\0")):
                self._unfinish()
                self._file.seek(done.size)
                if present:
                    self._file.truncate()
                self._file.write(line)
                self._file.flush()
            else:
                self._replace_from_here().write(line)
        done.size += len(line)
        done.checksum = zlib.crc32(line, done.checksum)

    def finish(self) -> None:
        """Leave exactly the rows of this run in the file, and record that it is whole."""
        if not self._replacing and self._file.read(1):
            self._replace_from_here()
        self.journal.sync()
        if self._replacing:
            self._replacing.close()
            sync(self._next)
            self._unfinish()
            shutil.copymode(self.path, self._next)
            self._next.replace(self.path.resolve())
        sync(self.path)
        self._record(self.progress, finished=True)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield this run's rows so far."""
        if self._replacing:
            self._replacing.flush()
        with (self._next if self._replacing else self.path).open("rb") as file:
            while file.tell() < self.progress.size:
                yield orjson.loads(file.readline())

    def close(self) -> None:
        """Drop a new file that was not finished. The journal has all that it held."""
        if self._replacing:
            self._replacing.close()
            self._next.unlink(missing_ok=True)

    def _replace_from_here(self) -> BinaryIO:
        """Begin the new file with the rows that were the same, if all the others are ours."""
        self._file.seek(self.progress.size)
        for line in self._file:
            torn = not line.endswith(b"\n") and line.rstrip(b"\0")[:2] in (b"", b"{", b'{"')
            if not (self.journal.vouches(line) or torn):
                raise self._changed()
        self._replacing = self._next.open("wb")
        self._replacing.writelines(self._blocks(self.progress.size))
        return self._replacing

    def _blocks(self, size: int) -> Iterator[bytes]:
        self._file.seek(0)
        reads = (self._file.read(min(1 << 20, size - self._file.tell())) for _ in itertools.count())
        return itertools.takewhile(bool, reads)

    def _unfinish(self) -> None:
        """Record that the file is about to change, before it does."""
        if self.state.finished or self.has_other_data:
            self._record(self.state.base, finished=False)

    def _record(self, progress: Progress, finished: bool) -> None:
        settings = self.state.settings | {_DATA: self._data}
        changes = dict(progress) | {"finished": finished, "settings": settings}
        self.state = self.state.model_copy(update=changes)
        self._save()

    def _save(self) -> None:
        write_stored(self._state_path, FORMAT, self.state.model_dump())

    def _resume(self, wanted: dict[str, Any], fixed: bool) -> None:
        """Load the saved state, if the settings and the file still match it."""
        try:
            values = read_stored(self._state_path, FORMAT)
            state = self.state = State.model_validate(values)
        except (Damaged, ValidationError):
            raise InputError(f"{self._state_path} is damaged; for {self.path}, {CURE}") from None
        if values["format"] == 1:
            state.base, state.undigested_data = Progress(**values), state.settings[_DATA]
        if not self.takes_defaults:
            off = {f"generate.{key}": value for key, value in OFF.items()}
            wanted = wanted | {key: off[key] for key in off if wanted[key] is None}
            saved = wanted | off | state.settings
        else:
            # A key that the state lacks came with a later release, and says nothing of this file.
            saved = wanted | state.settings
        if not (fixed or values["format"] == 1 or state.base.read or state.base.tries):
            saved[_DATA] = wanted[_DATA]  # The journal has the reply to each row that is the same.
        if changes := [_change(k, saved[k], wanted[k]) for k in wanted if saved[k] != wanted[k]]:
            raise InputError(f"{self.path} was written with {', '.join(changes)}; {CURE}")
        checksum = 0
        for block in self._blocks(state.size):
            checksum = zlib.crc32(block, checksum)
        if (self._file.tell(), checksum) != (state.size, state.checksum):
            raise self._changed()
        if state.finished and self._file.read(1):
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self.path} has changed since generate wrote it; {CURE}")


def _folder_of(path: Path) -> Path:
    return path.parent / f".{path.name}.generate"


def begun_by_first_release(path: Path) -> bool:
    """Tell whether release 0.1.0 began these answers. Its state had no `weights` key."""
    try:
        return "weights" not in read_stored(_folder_of(path) / "state.json", FORMAT)
    except (OSError, InputError):
        return False


@contextmanager
def open_output(path: Path, settings: dict[str, Any], fixed: bool = False) -> Iterator[Output]:
    """Begin or resume `path`, holding its lock. A file that we did not write is refused.

    If it is `fixed`, so is a change of its input.
    """
    folder, existed = _folder_of(path), os.path.lexists(path)
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"--out {path} is not a file; name one, such as answers.jsonl")
            if path.exists() and path.stat().st_size and not (folder / "state.json").exists():
                raise InputError(f"{path} exists, and generate has no record of it; {CURE}")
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
                    with closing(Output(path, file, journal, settings, fixed)) as output:
                        yield output
                except BaseException:
                    if not (path.stat().st_size or (folder / "journal").stat().st_size):
                        if not existed:
                            path.unlink()  # An empty file would look like a result.
                        shutil.rmtree(folder, ignore_errors=True)
                    raise
        except OSError as error:
            raise RunError(f"while writing {path}: {error}; the same command resumes") from error


def _change(key: str, old: Any, new: Any) -> str:
    if str(old).startswith("sha256:") or str(new).startswith("sha256:"):
        return f"other content in {key}"
    old, new = ("unset" if value is None else repr(value) for value in (old, new))
    return f"{key} = {old} (now {new})"
