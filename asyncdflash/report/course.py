"""The course of a run, gathered from `metrics.jsonl` in one pass and in bounded memory."""

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncdflash.report.charts import Series
from asyncdflash.run.history import Entry, device_use, step_of

_RECENT_STEPS = 20
_MOST_EVENTS = 100
# When there are too many events, those of an earlier kind here are left out first.
_KINDS = ("routine", "trouble", "beginning")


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
            if entry["event"] == "holdout" and not served:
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
            for reading in ("busy", "utilisation", "memory_gb"):
                if (value := getattr(use, reading)) is not None:
                    getattr(device, reading).add(step, value)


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
