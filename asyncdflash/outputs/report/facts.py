"""Reads what the report needs from a run's folder, whether the run is live, killed or ended.

The log is gathered in one pass and in bounded memory.
"""

import heapq
import logging
import re
import tomllib
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.errors import InputError, first_line
from asyncdflash.files import Damaged, read_stored, with_fields_of
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.metrics import Entry, device_use, read_entries, step_of
from asyncdflash.outputs.report.charts import Series
from asyncdflash.outputs.results import Summary
from asyncdflash.outputs.speedup import load_bench
from asyncdflash_cache.files import is_held

log = logging.getLogger(__name__)

_RECENT_STEPS = 20
_MOST_EVENTS = 100
_ABOUT_A_ROW = re.compile(r"(?s)(, (?:line|row|item) [\d,]+): .*")  # which it may then quote
# When there are too many events, those of an earlier kind here are left out first.
_KINDS = ("routine", "trouble", "beginning")

FORMAT = 1  # the newest format of summary.json and sample.json that the report reads


class Event(NamedTuple):
    """A row of the page's list of events."""

    step: int
    time: float
    text: str
    kind: str  # one of _KINDS


@dataclass
class Device:
    """The monitor's readings of one device."""

    workers: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))  # busy shares
    busy: Series = field(default_factory=Series)
    utilisation: Series = field(default_factory=Series)
    memory_gb: Series = field(default_factory=Series)


class Course:
    """All that the page shows from the log. `served_step` is the step in the drafter's folder."""

    def __init__(self, served_step: int | None) -> None:
        self.loss, self.throughput, self.acceptance = Series(), Series(), Series()
        self.recent_losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.devices: dict[str, Device] = defaultdict(Device)
        self.holdout: Entry | None = None  # the served step's measurement, or else the latest
        self.by_position: list[Entry] = []  # measured after the last step
        self.cache: str | None = None  # at the latest start
        self.last_step = self.events_left_out = 0
        self._served_step = served_step
        self._events: list[tuple[int, float, Event]] = []

    @property
    def events(self) -> list[Event]:
        """The events to list, in the order of the steps. A long list keeps the weightier kinds."""
        return sorted(event for _, _, event in self._events)

    def add(self, entry: Entry) -> None:
        """Take the log's next line."""
        step = step_of(entry)
        self.last_step = max(self.last_step, step)
        if "loss" in entry:
            self.loss.add(step, entry["loss"])
            self.throughput.add(step, entry["tokens"], entry["seconds"])
            self.recent_losses.append(entry["loss"])
        elif entry["event"] == "monitor":
            self._add_readings(step, entry)
        elif entry["event"] in ("initial", "holdout"):
            self.acceptance.add(step, entry["acceptance_length"])
            self.by_position = entry.get("by_position") or self.by_position
            served = self.holdout and step_of(self.holdout) == self._served_step
            if (entry["event"] == "holdout" or self._served_step == 0) and not served:
                self.holdout = entry
        else:
            if entry["event"] in ("start", "resume"):
                self.cache = entry["cache"]
            event = Event(step, entry["time"], *_told(entry))
            heapq.heappush(self._events, (_KINDS.index(event.kind), event.time, event))
            if len(self._events) > _MOST_EVENTS:
                heapq.heappop(self._events)
                self.events_left_out += 1

    def _add_readings(self, step: int, monitor: Entry) -> None:
        for name, use in device_use(monitor).items():
            device = self.devices[name]
            for worker, share in use.workers.items():
                device.workers[worker].add(step, share)
            device.busy.add(step, use.busy)
            device.utilisation.add(step, use.utilisation)
            device.memory_gb.add(step, use.memory_gb)


def _told(entry: Entry) -> tuple[str, str]:
    """Put an event into words, and give its kind."""
    match name := entry["event"]:
        case "start" | "resume":
            verb = "Started" if name == "start" else "Resumed"
            return f"{verb}; compile cache {entry['cache']}", "beginning"
        case "checkpoint" if entry["error"]:
            return (
                f"The checkpoint of step {entry['of_step']:,} failed: {entry['error']}",
                "trouble",
            )
        case "checkpoint":
            return f"Saved the checkpoint of step {entry['of_step']:,}", "routine"
        case "skipped":
            return "Skipped: the loss or its gradients were not finite", "trouble"
        case "out_of_memory":
            return f"{entry['worker']} ran out of memory, and its pass was replayed", "trouble"
    details = (f"{k} = {v}" for k, v in entry.items() if k not in ("event", "after_step", "time"))
    return f"{name}: {', '.join(details)}", "routine"


class Facts:
    """All that the report reads from a run's folder. An error names any file that is damaged."""

    def __init__(self, run: RunFolder, sample: bool) -> None:
        """Only a `sample` holds the user's text."""
        if not run.config.exists() and is_held(run.lock):
            raise InputError(f"the run in {run.path} is still preparing its data; try again later")
        if run.begun and not (run.config.exists() or run.metrics.exists()):
            raise InputError(
                f"the run in {run.path} stopped while it prepared its data; resume it first"
            )
        record = run.record()
        self.run, self.served, self.identity = run, Served.recorded(record), record["identity"]
        with reading(run.config):
            self.config_text = run.config.read_text("utf-8")
            self.config = tomllib.loads(self.config_text)
        unended = {"status": "running" if is_held(run.lock) else "killed"}
        self.ending = ending = with_fields_of(Summary, _stored(run.summary) or unended)
        if ending.error:
            ending.error = _ABOUT_A_ROW.sub(r"\1 was refused; summary.json says why", ending.error)
        self.course = Course(ending.best_step)
        with reading(run.metrics, "is not as training left it"):
            for entry in read_entries(run.metrics):
                self.course.add(entry)
        self.sample = _stored(run.sample, "step", "prompt", "first", "blocks") if sample else None
        if sample and not self.sample:
            log.warning("%s has measured no held-out answer, so it has no sample to show", run.path)
        self.bench = load_bench(run.path)


def _stored(path: Path, *needed: str) -> dict[str, Any] | None:
    with reading(path), suppress(FileNotFoundError):
        return read_stored(path, FORMAT, *needed)
    return None


@contextmanager
def reading(what: Path | str, fault: str = "is damaged") -> Iterator[None]:
    """Turn an error in reading a run's file into an `InputError` that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror}") from None
    except Damaged as error:
        raise InputError(f"{error}; restore it from a copy") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{what} {fault} ({first_line(error)}); restore it from a copy") from None
