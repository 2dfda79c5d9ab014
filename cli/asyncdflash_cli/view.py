"""Progress bars, for a terminal."""

import logging

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from asyncdflash.progress import Phase


class Bars(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self.tasks: dict[Phase, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        phase: Phase | None = getattr(record, "phase", None)
        if phase is None:
            # The bar shows what a step's line would.
            if record.levelno >= logging.INFO and not hasattr(record, "step"):
                self.bars.console.print(
                    self.format(record), markup=False, highlight=False, soft_wrap=True
                )
        elif phase.ended:
            self.bars.remove_task(self.tasks.pop(phase))
            if not self.tasks:
                self.bars.stop()
        elif phase in self.tasks:
            self.bars.update(self.tasks[phase], description=str(phase), completed=phase.done)
        else:
            self.tasks[phase] = self.bars.add_task(
                phase.name, total=phase.total, completed=phase.done
            )
            self.bars.start()
