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
from typing import Any, NamedTuple, TypeVar

from asyncdflash.errors import InputError, first_line
from asyncdflash.files import Damaged, read_stored, with_fields_of
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.history import Entry, device_use, read_entries, step_of
from asyncdflash.outputs.report.charts import Series
from asyncdflash.outputs.results import Summary
from asyncdflash.outputs.speedup import Bench, load_bench
from asyncdflash_cache.files import is_held

log = logging.getLogger(__name__)

T = TypeVar("T")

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


@dataclass(frozen=True)
class SampleAnswer:
    """The held-out answer in `sample.json`, split into its blocks."""

    step: int
    prompt: str
    first: str
    blocks: list[dict[str, str]]  # the text that was `drafted`, and then the `target`'s own token


@dataclass(frozen=True)
class Facts:
    """All that the report has read from a run's folder."""

    run: RunFolder
    served: Served
    config: dict[str, Any]
    config_text: str
    ending: Summary
    course: Course
    sample: SampleAnswer | None
    bench: Bench | None
    identity: dict[str, Any]  # what a resume must agree on, with the checksums of the inputs


def read_facts(run: RunFolder, sample: bool = False) -> Facts:
    """Read the folder, naming any file that is damaged. Only a `sample` holds the user's text."""
    lock = run.lock
    if not run.config.exists() and is_held(lock):
        raise InputError(f"the run in {run.path} is still preparing its data; try again later")
    if run.begun and not (run.config.exists() or run.metrics.exists()):
        raise InputError(
            f"the run in {run.path} stopped while it prepared its data; resume it first"
        )
    record = run.record()
    served = Served.recorded(record)
    with reading(run.config):
        text = run.config.read_text("utf-8")
        config = tomllib.loads(text)
    if sample and not run.sample.exists():
        log.warning("%s has measured no held-out answer, so it has no sample to show", run.path)
    ending = _stored(run.summary, Summary)
    if ending and ending.error:
        ending.error = _ABOUT_A_ROW.sub(r"\1 was refused; summary.json says why", ending.error)
    course = Course(ending.best_step if ending else None)
    with reading(run.metrics, "is not as training left it"):
        for entry in read_entries(run.metrics):
            course.add(entry)
    return Facts(
        run,
        served,
        config,
        text,
        ending or Summary(status="running" if is_held(lock) else "killed"),
        course,
        _stored(run.sample, SampleAnswer) if sample else None,
        load_bench(run.path),
        record["identity"],
    )


def _stored(path: Path, kind: type[T]) -> T | None:
    with reading(path), suppress(FileNotFoundError):
        return with_fields_of(kind, read_stored(path, FORMAT))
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
