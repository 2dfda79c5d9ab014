"""The journal keeps every reply that a file of answers has had, by the content of its request.

It only grows. A line is `{"<request's key> <its digest>": reply}`, or `{"<offset> row": CRC-32}`
for a row that is about to be written. In format 1, a line has many replies, and no digests.
"""

import os
import zlib
from collections import defaultdict
from typing import BinaryIO

import orjson

from asyncdflash.generate.dialogue import Replies, Request

_ROW = "row"


class Journal:
    """A journal is an open file of replies. Only an index of them is held in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        # For each digest, the key and the offset of each reply that this run has not used.
        self._unused: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._undigested: dict[str, int] = {}
        self._rows: set[int] = set()

    def load(self, with_undigested: bool) -> None:
        """Index the file. A reply with no digest fits only the data that it was written for."""
        whole = self._file.seek(0)
        for line in self._file:
            try:
                entries = orjson.loads(line[: line.index(b"\n")])
            except ValueError:
                break  # A kill cut this line short; its reply is asked for again.
            for name, value in entries.items():
                key, _, digest = name.rpartition(" ")
                if digest == _ROW:
                    self._rows.add(value)
                elif key not in ("", "prompt"):
                    self._unused[digest].append((key, whole))
                elif with_undigested:
                    self._undigested[name] = whole
            whole += len(line)
        self._file.seek(whole)
        self._file.truncate()

    @property
    def has_replies(self) -> bool:
        """Tell whether any reply is left to use."""
        return any(self._unused.values())

    def knows(self, request: Request) -> bool:
        """Tell whether it has a reply to this request."""
        return bool(self._unused.get(request.digest))

    def recall(self, requests: list[Request]) -> Replies:
        """Return the replies that it has, each only once, since copies of a prompt may differ."""
        found: Replies = {}
        # A row gets its own reply first. One that has moved takes any to the same request.
        for moved in (False, True):
            for request in (request for request in requests if request.key not in found):
                unused = self._unused.get(request.digest, [])
                if own := next((one for one in unused if moved or one[0] == request.key), None):
                    unused.remove(own)
                    found[request.key] = self._read(own[1])[f"{own[0]} {request.digest}"]
                elif (offset := self._undigested.get(request.key)) is not None:
                    found[request.key] = self._read(offset)[request.key]
                    self._add(f"{request.key} {request.digest}", found[request.key])
        return found

    def record(self, requests: dict[str, Request], replies: Replies) -> None:
        """Add the answers among these replies, and force them to the disk."""
        for key, reply in replies.items():
            if isinstance(reply, dict):
                self._add(f"{key} {requests[key].digest}", reply)
        if replies:
            self.sync()

    def vouch(self, line: bytes, offset: int) -> None:
        """Note a row before it is written, so that it is known as ours after a kill."""
        if not self.vouches(line):
            self._rows.add(zlib.crc32(line))
            self._add(f"{offset} {_ROW}", zlib.crc32(line))
            self._file.flush()

    def vouches(self, line: bytes) -> bool:
        """Tell whether we wrote this row."""
        return zlib.crc32(line) in self._rows

    def sync(self) -> None:
        """Force the file to the disk."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def _add(self, name: str, value: object) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(orjson.dumps({name: value}, option=orjson.OPT_APPEND_NEWLINE))

    def _read(self, offset: int) -> Replies:
        self._file.seek(offset)
        return orjson.loads(self._file.readline())
