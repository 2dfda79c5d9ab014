"""A worker: one thread, pinned to one device, that runs plain jobs in order."""

import queue
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel


@dataclass
class Job:
    """A function for a worker to run, and in the end its result or error."""

    function: Callable[[], Any]
    label: str
    step: int | None
    seconds_allowed: float
    alone: bool = False
    started: float = field(default_factory=time.monotonic)
    done: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None
    error: BaseException | None = None


class Worker:
    """A thread with a queue of jobs."""

    def __init__(self, name: str, device: str | None) -> None:
        """`device` is None for a worker that computes nothing."""
        self.name, self.device = name, device
        self.turn = anyio.Lock()
        self.job: Job | None = None
        self._busy = 0.0
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._loop = anyio.lowlevel.current_token()
        # A daemon, so that one stuck in a job cannot keep the process alive.
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def __str__(self) -> str:
        return f"{self.name} on {self.device}" if self.device else self.name

    @property
    def busy_seconds(self) -> float:
        """How long it has spent in jobs so far."""
        job = self.job
        return self._busy + (time.monotonic() - job.started if job else 0.0)

    async def run(self, job: Job) -> Any:
        """Queue a job, and wait for its result."""
        self.job = job
        self._jobs.put(job)
        await job.done.wait()
        self._busy, self.job = self.busy_seconds, None
        if job.error:
            raise JobFailed from job.error
        return job.result

    def stop(self) -> None:
        """Let the thread end once its present job has."""
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job.result = job.function()
            except BaseException as error:
                # The frames hold the failed pass's tensors.
                traceback.clear_frames(error.__traceback__)
                job.error = error
            done = job.done
            del job
            with suppress(RuntimeError):  # the run ended while this job was under way
                anyio.from_thread.run_sync(done.set, token=self._loop)


class JobFailed(Exception):
    """Carries a job's error as its cause, so that even a SystemExit is an ordinary failure."""
