"""When a checkpoint is due by the clock, and writing it while the workers go on."""

import logging
import time
from collections.abc import Callable

import anyio
from torch import Tensor

from asyncdflash.base.errors import RunError
from asyncdflash.base.files import sync
from asyncdflash.plan.recipe import Recipe
from asyncdflash.run.checkpoint import Record
from asyncdflash.run.folder import RunFolder
from asyncdflash.runtime.crew import Crew

log = logging.getLogger(__name__)

MOST_FAILURES_IN_A_ROW = 3


class Saver:
    """Writes a run's checkpoints, one at a time."""

    def __init__(
        self, crew: Crew, run: RunFolder, recipe: Recipe, on_event: Callable[..., None]
    ) -> None:
        self._crew, self._run, self._recipe, self._on_event = crew, run, recipe, on_event
        self._turn = anyio.Semaphore(1)
        self._failures = 0
        self._told_of_slow_disk = False
        self._last = time.monotonic()

    @property
    def overdue(self) -> bool:
        """Whether `train.checkpoint_minutes` have passed, and no checkpoint is being written."""
        minutes = (time.monotonic() - self._last) / 60
        return 0 < self._recipe.checkpoint_minutes <= minutes and bool(self._turn.value)

    async def take_turn(self, final: bool) -> None:
        """Wait for the last `save` to end, so that the host never holds two snapshots."""
        if not (self._turn.value or final or self._told_of_slow_disk):
            self._told_of_slow_disk = True
            log.warning(
                "waiting for the last checkpoint to be written; raise train.checkpoint_every"
            )
        await self._turn.acquire()
        self._last = time.monotonic()

    async def save(
        self, record: Record, tensors: dict[str, Tensor], logged: bool, final: bool
    ) -> None:
        """Write a checkpoint. A failure ends the run if it is `final`, or keeps happening."""
        checkpoints, crew = self._run.checkpoints, self._crew

        def write() -> str | None:
            # A checkpoint ahead of the log would leave a gap in it after a resume.
            if not logged:
                return "metrics.jsonl cannot be written"
            try:
                sync(self._run.metrics)
                checkpoints.save(record, tensors, self._recipe.keep_checkpoints)
            except OSError as error:
                return error.strerror or str(error)
            return None

        trouble = await crew.call(crew.writer, "the checkpoint", write, record.step, slow=True)
        self._turn.release()
        self._failures = self._failures + 1 if trouble else 0
        self._on_event("checkpoint", of_step=record.step, error=trouble)
        if trouble:
            saved = await crew.call(crew.writer, "the checkpoint", checkpoints.steps, record.step)
            left = f"That of step {saved[-1]} is whole" if saved else "No step is saved yet"
            message = (
                f"cannot write the checkpoint of step {record.step} to {checkpoints.folder}: "
                f"{trouble}. {left}"
            )
            then = "go on" if saved else "start again"
            if final or self._failures >= MOST_FAILURES_IN_A_ROW:
                raise RunError(f"{message}; make room, and run the same command to {then}")
            log.warning("%s; make room, and training will save at the next one", message)
