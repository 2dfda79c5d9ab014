"""Reads `metrics.jsonl`, for a resume, the live view, the trackers and the report."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import orjson

Entry = dict[str, Any]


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
