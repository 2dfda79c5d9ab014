"""Progress of long phases, sent through `logging` so that the library draws nothing itself.

Each record carries its `Phase` as `record.phase`. A terminal turns them into bars; any other
handler sees a line at the start and one every few seconds, since the rest are at DEBUG level.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0


class Phase:
    """One long stretch of work, such as tokenising, and how much of it is done."""

    def __init__(self, name: str, total: int | None, unit: str, done: int) -> None:
        self.name, self.total, self.unit, self.done = name, total, unit, done
        self.key = id(self)  # by which its copies are known in another process
        self.note = ""
        self.ended = False
        self._last_line = time.monotonic()

    def advance(self, count: int = 1, note: str = "", quietly: bool = False) -> None:
        """Count a batch of work as done. Pass `quietly` if the caller logs lines of its own."""
        self.done += count
        self.note = note
        now = time.monotonic()
        due = not quietly and now - self._last_line >= SECONDS_BETWEEN_LINES
        if due:
            self._last_line = now
        log.log(logging.INFO if due else logging.DEBUG, "%s", self, extra={"phase": self})

    @property
    def count(self) -> str:
        """The work done in words, such as `12/100 steps`."""
        count = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        return f"{count} {self.unit}"

    def __str__(self) -> str:
        return f"{self.name}: {self.count} {self.note}".rstrip()


@contextmanager
def phase(name: str, total: int | None = None, unit: str = "", done: int = 0) -> Iterator[Phase]:
    """Log the start and the end of a phase, and yield it so that the caller can advance it."""
    current = Phase(name, total, unit, done)
    log.info("%s", name, extra={"phase": current})
    try:
        yield current
    finally:
        current.ended = True
        log.debug("%s", current, extra={"phase": current})


@contextmanager
def silence() -> Iterator[None]:
    """Log nothing inside this, not even warnings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
