"""`metrics.jsonl`: a line per step, and lines with no `loss` for other events."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.config import Config
from asyncdflash.files import write_atomically

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, path: Path, resumed_after: int) -> None:
        """Lines about steps after the checkpoint go, since those steps will be taken again."""
        self._path = path
        self._waiting: deque[bytes] = deque()
        self._warned = False
        kept = []
        for line in path.read_bytes().splitlines() if resumed_after and path.exists() else []:
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # torn by a kill
                entry = orjson.loads(line)
                if (entry.get("step") or entry["after_step"]) <= resumed_after:
                    kept.append(line + b"\n")
        write_atomically(path, b"".join(kept))

    def add(self, entry: dict[str, Any]) -> None:
        """From any thread; it touches no file."""
        self._waiting.append(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))

    def flush(self) -> bool:
        """Returns whether every line is in the file. On a full disk they wait for the next try."""
        lines = [self._waiting.popleft() for _ in range(len(self._waiting))]
        size = None
        try:
            size = self._path.stat().st_size
            with self._path.open("ab") as file:
                file.write(b"".join(lines))
        except OSError as error:
            if size is not None:
                with suppress(OSError):
                    os.truncate(self._path, size)
            self._waiting.extendleft(reversed(lines))
            if not self._warned:
                self._warned = True
                log.warning(
                    "cannot write %s (%s); its lines wait in memory", self._path, error.strerror
                )
            return False
        return True


@contextmanager
def open_metrics(path: Path, resumed_after: int, config: Config, leads: bool) -> Iterator[Metrics]:
    metrics = Metrics(path, resumed_after)
    try:
        yield metrics
    finally:
        metrics.flush()
