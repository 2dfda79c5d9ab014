"""`metrics.jsonl`, which has a line for each step and event: writing it, and reading it back.

What is written is also logged, as `record.entries` at DEBUG level, for the live view.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import orjson

from asyncdflash.files import as_text, write_atomically

log = logging.getLogger(__name__)

Entry = dict[str, Any]

_RECENT_ENTRIES = 200


class Metrics:
    """A run's `metrics.jsonl`, open for more lines."""

    def __init__(self, path: Path, resumed_after: int) -> None:
        """Drop the lines about steps after the checkpoint, since those will be taken again."""
        self.checks: list[Callable[[], None]] = []  # to run at each flush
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
        for check in self.checks:
            check()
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


def _line(entry: Entry) -> bytes:
    return orjson.dumps(as_text(entry), option=orjson.OPT_APPEND_NEWLINE)


def _announce(written: list[Entry]) -> None:
    log.debug("%d more lines in metrics.jsonl", len(written), extra={"entries": written})


def entries(lines: Iterable[bytes]) -> Iterator[Entry]:
    """Parse the log's lines, and skip any that a kill has torn or that is still being written."""
    for line in lines:
        try:
            entry = orjson.loads(line)
            if isinstance(step_of(entry), int):
                yield entry
        except (ValueError, KeyError, AttributeError):
            continue


def read_entries(path: Path) -> Iterator[Entry]:
    """Read a log's entries one at a time, as it may not fit in memory. An absent log has none."""
    if path.exists():
        with path.open("rb") as file:
            yield from entries(file)


def step_of(entry: Entry) -> int:
    """Return a step's own number or, for an event, that of the last step before it."""
    return entry.get("step") or entry["after_step"]


def tokens_per_second(steps: Iterable[Entry]) -> float:
    """Return the rate of training over these steps, or 0 if they took no time."""
    tokens = seconds = 0.0
    for step in steps:
        tokens, seconds = tokens + step["tokens"], seconds + step["seconds"]
    return tokens / seconds if seconds else 0.0


@dataclass(frozen=True)
class DeviceUse:
    """How one device was used between two `monitor` events."""

    workers: dict[str, float]  # the share of its time that each was busy
    memory_gb: float | None
    utilisation: float | None

    @property
    def busy(self) -> float | None:
        """The mean of its workers' busy shares.

        It is None where a target spans several GPUs, on all but the first: they have no worker.
        """
        return fmean(self.workers.values()) if self.workers else None


def device_use(monitor: Entry) -> dict[str, DeviceUse]:
    """Sort a `monitor` event's readings by device. The memory of `cpu` is the process's own."""
    workers: dict[str, dict[str, float]] = {device: {} for device in monitor["gpus"]}
    for name, seen in monitor["workers"].items():
        seconds = seen["busy"] + seen["waiting"]
        workers.setdefault(seen["device"], {})[name] = seen["busy"] / seconds if seconds else 0.0
    readings = monitor["gpus"] | {"cpu": monitor.get("host", {})}
    use = {}
    for device in sorted(workers, key=lambda name: (len(name), name)):
        reading = readings.get(device, {})
        use[device] = DeviceUse(
            workers[device], reading.get("memory_gb"), reading.get("utilisation")
        )
    return use
