"""Log records on standard error: bars on a terminal, plain lines in a pipe."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return label + record.getMessage()


class _Bars(logging.Handler):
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


@contextmanager
def showing_logs() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    handler: logging.Handler
    if sys.stderr.isatty():
        handler = _Bars()
    else:
        handler = logging.StreamHandler(sys.stderr)
        handler.setLevel(logging.INFO)
    handler.setFormatter(_Lines())
    loggers = [logging.getLogger(name) for name in ("asyncdflash", "asyncdflash_cache")]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
