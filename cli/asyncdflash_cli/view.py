"""The live view of a terminal: a bar per phase, and in training its figures and its devices.

It is only a log handler, so the library draws nothing and never knows that it is watched.
"""

import logging
from collections import deque
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

from asyncdflash.errors import printable
from asyncdflash.outputs.metrics import DeviceUse, Entry, device_use, step_of, tokens_per_second
from asyncdflash.progress import Phase

_RECENT_STEPS = 20
_SPEED_SECONDS = 600.0  # rich's 30 would give no estimate for steps that take longer
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class _Left(TimeRemainingColumn):
    """The column with a phase's remaining time."""

    def render(self, task: Task) -> Text:
        """Draw the estimate, or nothing until there is one."""
        return super().render(task) + " left" if task.time_remaining else Text()


class _Note(ProgressColumn):
    """The column with a phase's latest note."""

    def render(self, task: Task) -> Text:
        """Draw the note, cut to the room that is left."""
        return Text(task.fields["note"], no_wrap=True, overflow="ellipsis")


class View(logging.Handler):
    """The log handler that draws the live view at the foot of a terminal."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._console = Console(file=terminal, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", "bold", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[count]}", markup=False),
            TimeElapsedColumn(),
            _Left(),
            _Note(),
            console=self._console,
            speed_estimate_period=_SPEED_SECONDS,
        )
        self._tasks: dict[int, TaskID] = {}  # by the key of each open phase
        self._live: Live | None = None
        self._steps: deque[Entry] = deque(maxlen=_RECENT_STEPS)
        self._holdout: Entry | None = None
        self._devices: dict[str, DeviceUse] = {}
        self._training: list[RenderableType] = []  # replaced whole, as another thread draws it

    def emit(self, record: logging.LogRecord) -> None:
        """Update the view from a record of progress or metrics, and print any other above it."""
        try:
            if phase := getattr(record, "phase", None):
                self._show(phase)
            elif hasattr(record, "entries"):
                self._learn(record.entries)
            # A step's own line is left out, since the view shows the same figures.
            elif record.levelno >= logging.INFO and not hasattr(record, "step"):
                self.print(self.format(record), _STYLES.get(record.levelno, ""))
        except OSError:
            pass  # The terminal has gone, which is no reason to end a run.

    def print(self, line: str, style: str = "") -> None:
        """Print a line above the view."""
        self._console.print(Text(printable(line), style), soft_wrap=True)

    def close(self) -> None:
        """End any phases that are still open, and with them the view."""
        for key in list(self._tasks):
            self._end(key)
        super().close()

    def _show(self, phase: Phase) -> None:
        if phase.ended:
            self._end(phase.key)
            return
        # In training, the figures below say more than the note.
        note = "" if phase.unit == "steps" else printable(phase.note)
        name, count = printable(phase.name), phase.count if phase.unit else ""
        if phase.key not in self._tasks:
            self._tasks[phase.key] = self._bars.add_task(
                name, total=phase.total, completed=phase.done, unit=phase.unit, count="", note=""
            )
        task = self._tasks[phase.key]
        self._bars.update(task, total=phase.total, completed=phase.done, count=count, note=note)
        if self._live is None:
            self._live = Live(
                console=self._console,
                get_renderable=self._frame,
                refresh_per_second=2,  # drawing takes the GIL from the workers
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)
            # A run may end with no clean-up, and a hidden cursor would outlive it.
            self._console.show_cursor()

    def _end(self, key: int) -> None:
        if key not in self._tasks:
            return
        if self._live and len(self._tasks) == 1:
            self._live.stop()
            self._live = None
            if self._is_training():
                self._console.print(self._frame())
        self._bars.remove_task(self._tasks.pop(key))

    def _is_training(self) -> bool:
        return any(task.fields["unit"] == "steps" for task in self._bars.tasks)

    def _frame(self) -> RenderableType:
        return Group(self._bars.get_renderable(), *(self._training if self._is_training() else []))

    def _learn(self, entries: list[Entry]) -> None:
        for entry in entries:
            if "loss" in entry:
                self._steps.append(entry)
            elif entry.get("event") == "holdout":
                self._holdout = entry
            elif entry.get("event") == "monitor":
                self._devices = device_use(entry)
            elif entry.get("event") == "resume":  # perhaps on other hardware
                self._steps.clear()
                self._devices = {}
        self._training = [self._figures(), *([_table(self._devices)] if self._devices else [])]

    def _figures(self) -> Text:
        loss = rate = acceptance = "-"
        if self._steps:
            loss, rate = f"{self._steps[-1]['loss']:.4f}", f"{tokens_per_second(self._steps):,.0f}"
        if self._holdout:
            acceptance = (
                f"{self._holdout['acceptance_length']:.2f} (step {step_of(self._holdout):,})"
            )
        figures = {"loss": loss, "tokens/s": rate, "held-out acceptance length": acceptance}
        parts = (Text.assemble(f"{name} ", (value, "bold")) for name, value in figures.items())
        return Text("   ").join(parts)


def _table(devices: dict[str, DeviceUse]) -> Table:
    numbers = (Column(name, justify="right") for name in ("memory", "busy"))
    table = Table("device", *numbers, "workers", box=None, pad_edge=False, header_style="dim")
    for device, use in devices.items():
        table.add_row(
            device,
            "-" if use.memory_gb is None else f"{use.memory_gb:.1f} GB",
            "-" if use.busy is None else f"{use.busy:.0%}",
            "  ".join(f"{name} {share:.0%}" for name, share in use.workers.items()),
        )
    return table
