"""Writes `metrics.jsonl`, a line for each step and event, and starts the trackers on it.

What is written is also logged, as `record.entries` at DEBUG level, for the live view.
"""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import orjson

from asyncdflash.config import Config
from asyncdflash.files import as_text, write_atomically
from asyncdflash.outputs.history import (
    Entry,
    entries,
    read_entries,
    step_of,
)
from asyncdflash.outputs.trackers import Tracker, wanted

log = logging.getLogger(__name__)

_RECENT_ENTRIES = 200


class Metrics:
    """A run's `metrics.jsonl`, open for more lines, with the trackers that follow it."""

    def __init__(self, path: Path, resumed_after: int) -> None:
        """Drop the lines about steps after the checkpoint, since those will be taken again."""
        self.trackers: list[Tracker] = []
        self._path = path
        self._waiting: deque[bytes] = deque()
        self._warned = False
        recent: deque[Entry] = deque(maxlen=_RECENT_ENTRIES)
        measured: deque[Entry] = deque(maxlen=1)

        def kept() -> Iterator[bytes]:
            for entry in read_entries(path) if resumed_after else ():
                if step_of(entry) <= resumed_after:
                    (measured if entry.get("event") == "holdout" else recent).append(entry)
                    yield _line(entry)

        write_atomically(path, kept())
        _announce([*measured, *recent])

    def add(self, entry: Entry) -> None:
        """Queue an entry for the next `flush`. Any thread may call this; it touches no file."""
        self._waiting.append(_line(entry))

    def flush(self) -> bool:
        """Append the queued lines, and return whether that worked. If not, they stay queued."""
        for tracker in self.trackers:
            tracker.check()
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
        _announce(list(entries(lines)))
        return True


@contextmanager
def open_metrics(path: Path, resumed_after: int, config: Config, leads: bool) -> Iterator[Metrics]:
    """Open the log and, in the process that `leads`, start the trackers. The exit flushes all."""
    metrics, finished = Metrics(path, resumed_after), False
    with ExitStack() as stack:
        for name in wanted(config.track) if leads else []:
            metrics.trackers.append(Tracker(name, path, resumed_after))
            # `finished` is read when the stack unwinds, not now.
            stack.callback(lambda tracker: tracker.close(finished), metrics.trackers[-1])
        stack.callback(metrics.flush)
        yield metrics
        finished = True


def _line(entry: Entry) -> bytes:
    return orjson.dumps(as_text(entry), option=orjson.OPT_APPEND_NEWLINE)


def _announce(written: list[Entry]) -> None:
    log.debug("%d more lines in metrics.jsonl", len(written), extra={"entries": written})
