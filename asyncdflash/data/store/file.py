"""This module reads and writes the token store, which is one file of these sections:

    tokens | lengths | prompts | entries | JSON | the JSON's size | SHA-256 of all before it

Tokens and lengths are 32-bit words whose top bit is a flag (see `pack`). Prompts are 64-bit keys:
one for each conversation, then one for each prompt with no answer. Entries are words, one for
each key, that say which of `data.paths` its row came from; `by_source` sums a store up by them.
"""

import copy
import hashlib
import io
import logging
import mmap
import os
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import Mask, Tokens
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.store import prompts
from asyncdflash.data.store.pack import FLAG, PROMPT, WORD, Packed
from asyncdflash.errors import RunError, printable
from asyncdflash.files import as_text, create

log = logging.getLogger(__name__)

_SEQUENCES_AT_ONCE = 512
_SIZE = struct.Struct("<Q")
_CHECKSUM = hashlib.sha256().digest_size


class TokenStore:
    """A store gives the tokenised sequences by index. Tokens stay on disk until asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        about = description(file)
        self.counts = Counts.from_json(about["counts"])
        self.digest: str = about["digest"]  # of the tokens and masks alone
        self.files: list[str] = about["files"]  # as they were called when this was written
        self._words = np.frombuffer(content, WORD, self.counts.tokens)
        index = np.frombuffer(content, WORD, self.counts.sequences, self._words.nbytes)
        self.lengths = (index & ~FLAG).astype(np.int64)
        # Each sequence's conversation, so that all of its sequences can be held out together.
        self.conversation = np.cumsum(index < FLAG, dtype=np.int64) - 1
        self._ends = np.cumsum(self.lengths)
        start = self._words.nbytes + index.nbytes
        self.keys: prompts.Keys = np.frombuffer(content, prompts.KEY, self.rows, start)
        self.entries = np.frombuffer(content, WORD, self.rows, start + self.keys.nbytes)

    @property
    def rows(self) -> int:
        """Count the rows of data that were kept: conversations, and prompts with no answer."""
        return self.counts.conversations + self.counts.prompts_only

    @property
    def prompts(self) -> NDArray[np.uint64]:
        """Return the key of each sequence's prompt."""
        return self.keys[self.conversation]

    @property
    def duplicates(self) -> int:
        """Count the rows that repeat the prompt of an earlier one."""
        return self.rows - len(np.unique(self.keys))

    def supervised_counts(self) -> NDArray[np.int64]:
        """Count the supervised tokens of each sequence."""
        # A view may have a sequence many times, or not at all.
        ends, firsts, places = np.unique(self._ends, return_index=True, return_inverse=True)
        starts, counts = ends - self.lengths[firsts], np.zeros(len(ends), np.int64)
        for first in range(0, len(ends), _SEQUENCES_AT_ONCE):
            some = slice(first, first + _SEQUENCES_AT_ONCE)
            flags = np.append(self._words[starts[first] : ends[some][-1]] >= FLAG, False)
            bounds = np.stack((starts[some], ends[some]), 1).ravel() - starts[first]
            counts[some] = np.add.reduceat(flags, bounds, dtype=np.int64)[::2]
        return counts[places]

    def reordered(self, order: NDArray[np.int64]) -> Self:
        """Return a view of the store in which sequence `i` is this one's `order[i]`."""
        other = copy.copy(self)
        other.lengths, other._ends = self.lengths[order], self._ends[order]
        other.conversation = self.conversation[order]
        return other

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[Tokens, Mask]:
        """Return a sequence's tokens [T], and which are supervised [T]."""
        end = self._ends[index]
        words = self._words[end - self.lengths[index] : end]
        return (words & ~FLAG).astype(np.int32), words >= FLAG


def description(file: IO[bytes]) -> dict[str, Any]:
    """Read a store's JSON, and nothing else of it."""
    end = file.seek(-_CHECKSUM - _SIZE.size, os.SEEK_END)
    (size,) = _SIZE.unpack(file.read(_SIZE.size))
    file.seek(end - size)
    return orjson.loads(file.read(size))


def load(path: Path) -> TokenStore | None:
    """Open the store at `path`. Return None if there is none, or if it is damaged."""
    try:
        with path.open("rb") as file:
            left, checksum = os.fstat(file.fileno()).st_size - _CHECKSUM, hashlib.sha256()
            while left > 0 and (chunk := file.read(min(left, 2**20))):
                checksum.update(chunk)
                left -= len(chunk)
            if file.read() == checksum.digest():
                with suppress(OSError):
                    os.utime(path)  # `cache prune` takes this for the time of last use
                return TokenStore(file)
    except OSError:
        return None
    log.warning("the token store %s is damaged, and will be rebuilt", path)
    return None


class StoreBuilder:
    """A builder writes a store beside `path`, and renames it once it is whole.

    The caller holds the lock on `path`. With no `path`, or if `folder` cannot take the file, the
    store lasts only while it is open.
    """

    def __init__(self, folder: Path, path: Path | None, mode: int) -> None:
        self.folder, self.path = folder, path
        self.partial = path.with_suffix(".partial") if path else None
        self.lengths, self.prompts, self.checksum = bytearray(), bytearray(), hashlib.sha256()
        self.moved = False  # to the system's temporary folder
        self.file: IO[bytes] = io.BytesIO()  # stands in until a file opens
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self.partial:
                create(self.partial, mode).close()
            self.file = self.partial.open("w+b", 0) if self.partial else _unnamed(folder)
        except OSError as error:
            self._move_after(error)

    def add(self, packed: Packed) -> None:
        """Write a batch's tokens, and keep its lengths and prompts for the end of the file."""
        self._write(packed.tokens.tobytes())
        self.lengths += packed.lengths.tobytes()
        self.prompts += packed.prompts.tobytes()

    def finish(self, counts: Counts, files: list[str]) -> TokenStore:
        """Write the remaining sections, put the file in place, and return it as a store."""
        digest = self.checksum.copy()
        digest.update((np.frombuffer(self.lengths, WORD) & ~FLAG).tobytes())
        about = {"counts": counts.to_json(), "digest": digest.hexdigest(), "files": files}
        text = orjson.dumps(as_text(about))
        rows = np.frombuffer(self.prompts, PROMPT)
        rows = rows[rows["unanswered"].argsort(kind="stable")]
        self._write(b"".join([self.lengths, rows["key"].tobytes(), rows["entry"].tobytes()]))
        self._write(text + _SIZE.pack(len(text)))
        self._write(self.checksum.digest())
        if self.partial and self.path and not self.moved:
            try:
                os.fsync(self.file.fileno())
                self.partial.replace(self.path)
            except OSError as error:
                log.warning(
                    "cannot keep %s (%s); the next run tokenises again", self.path, error.strerror
                )
        return TokenStore(self.file)

    def close(self) -> None:
        """Close the file, and remove it unless it was put in place."""
        self.file.close()
        if self.partial:
            with suppress(OSError):
                self.partial.unlink()

    def _write(self, content: bytes) -> None:
        self.checksum.update(content)
        left = memoryview(content)
        while left:
            try:
                left = left[self.file.write(left) :]
            except OSError as error:
                self._move_after(error)

    def _move_after(self, error: OSError) -> None:
        """Go on in the temporary folder after a failed write. A second failure is fatal."""
        try:
            if self.moved:
                raise error
            self.moved = True
            log.warning(
                "cannot write to %s (%s); the tokens go to a temporary file, for this run only",
                self.folder,
                error.strerror,
            )
            spare = _unnamed(None)
            try:
                # The conversations cannot be read again, so what is written so far must come along.
                self.file.seek(0)
                shutil.copyfileobj(self.file, spare)
            finally:
                self.close()
                self.file = spare
        except OSError as again:
            raise RunError(
                f"cannot write the tokens to {self.folder} or to a temporary folder "
                f"({again.strerror}); free some space, or set cache.dir or TMPDIR"
            ) from None


def _unnamed(folder: Path | None) -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0, dir=folder)


def by_source(data: DataConfig, store: TokenStore) -> dict[str, dict[str, Any]]:
    """Return each source's counts, its `share` of the supervised tokens, and any `weight`."""
    names, counts = data.entries, store.counts
    answered, unanswered = np.split(store.entries, [counts.conversations])
    of_sequences = store.entries[store.conversation]
    sums = {
        "conversations": np.bincount(answered, minlength=len(names)),
        "prompts_only": np.bincount(unanswered, minlength=len(names)),
        "tokens": np.bincount(of_sequences, store.lengths, len(names)),
        "supervised_tokens": np.bincount(of_sequences, store.supervised_counts(), len(names)),
    }
    return {
        name: {key: int(values[entry]) for key, values in sums.items()}
        | {
            "share": float(sums["supervised_tokens"][entry]) / max(counts.supervised_tokens, 1),
            "weight": data.shares and data.shares[entry],
        }
        for entry, name in enumerate(names)
    }


def source_lines(sources: dict[str, dict[str, Any]]) -> list[str]:
    """Return a line about each source, or no lines if there is only one."""
    lines = []
    for name, one in sources.items():
        line = (
            f"{name}: {one['conversations']:,} conversations, {one['supervised_tokens']:,} "
            f"supervised tokens ({one['share']:.0%})"
        )
        if one["prompts_only"]:
            line += f", {one['prompts_only']:,} prompts to answer"
        if one["weight"] is not None:
            line += f"; its weight is {one['weight']:.0%}"
            if one["weight"] and one["share"] and not one["prompts_only"]:
                line += f", so an epoch reads it {one['weight'] / one['share']:,.2f} times"
        lines.append(printable(as_text(line)))
    return lines if len(lines) > 1 else []
