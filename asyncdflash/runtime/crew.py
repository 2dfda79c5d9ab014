"""The workers of a run, the rules by which their jobs run side by side, and their watchdog."""

import faulthandler
import functools
import logging
import queue
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
import torch

from asyncdflash.compile import internals
from asyncdflash.compile.seal import Seal, was_refused
from asyncdflash.errors import Error, RunError, first_line
from asyncdflash.model.transfer import settle
from asyncdflash.runtime import devices

log = logging.getLogger(__name__)
T = TypeVar("T")

_TICK_SECONDS = 0.2
_JOIN_SECONDS = 2.0
_SLOW_JOB_SECONDS = 3600.0  # loading, compiling and writing a checkpoint

# A hang that holds the GIL stops this code too. faulthandler's timer needs no GIL, and ends the
# process this much later than we would have.
_BACKSTOP_SECONDS = 3.0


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


class OutOfMemory(RunError):
    """A job ran out of memory; a smaller one may not."""


class Crew:
    """The threads of one process: its targets, its drafters, and four that do its I/O."""

    def __init__(
        self,
        targets: Sequence[str],
        drafters: Sequence[str],
        *,
        threads: int,
        cores: int,
        timeout_seconds: float,
        seal: Seal | None,
        peers: Sequence[str] = (),
    ) -> None:
        """Each worker computes on `threads` of the host's `cores`, and may also use the `peers`."""
        self._peers = {*targets, *drafters, *peers}
        self.targets = [Worker(f"target-{i}", device) for i, device in enumerate(targets)]
        self.drafters = [Worker(f"drafter-{i}", device) for i, device in enumerate(drafters)]
        # These keep the disk and the network away from the event loop, under the same watchdog.
        self.reader, self.recorder = Worker("reader", None), Worker("recorder", None)
        self.writer, self.network = Worker("writer", None), Worker("network", None)
        clerks = self.reader, self.recorder, self.writer, self.network
        self.workers = [*self.targets, *self.drafters, *clerks]
        self.on_job: Callable[[Worker, Job], None] | None = None
        self.on_tick: Callable[[], None] | None = None  # It may raise, to end the run.
        self._threads, self._timeout, self._seal = threads, timeout_seconds, seal
        self._patience = max(timeout_seconds, _SLOW_JOB_SECONDS)
        self._cores = anyio.CapacityLimiter(max(1, cores // threads))
        self._door = anyio.Lock()
        self._running = 0
        self._drained = anyio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the threads, watch over them while the body runs, and stop them."""
        for worker in self.workers:
            worker.thread.start()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._supervise)
                for worker in (*self.targets, *self.drafters):
                    place = torch.device(str(worker.device)), self._threads, self._peers
                    await self.alone(worker, "start", functools.partial(devices.enter, *place))
                yield
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            first = _first(group)
            raise first from first.__cause__
        finally:
            faulthandler.cancel_dump_traceback_later()  # the timer that `_watch` has set
            await self._stop()

    async def call(
        self,
        worker: Worker,
        label: str,
        function: Callable[[], T],
        step: int | None = None,
        *,
        settle: bool = True,
        slow: bool = False,
    ) -> T:
        """Run a job beside the other workers'. If it needs a compile, it is repeated alone.

        With `settle`, its results are complete on the device when this returns.
        """
        async with worker.turn:
            try:
                async with self._beside_others(worker):
                    job = Job(function, label, step, self._patience if slow else self._timeout)
                    return await self._run(worker, job, settle)
            except RunError as error:
                if not (self._seal and error.__cause__ and was_refused(error.__cause__)):
                    raise
                why = " ".join(str(error.__cause__).split())
                log.warning(
                    "%s met a shape that warmup did not; compiling it alone. %s", worker, why
                )
            return await self._run_alone(worker, label, function, step)

    async def alone(
        self, worker: Worker, label: str, function: Callable[[], T], step: int | None = None
    ) -> T:
        """Run a job once no other is running. Only such a job may compile."""
        async with worker.turn:
            return await self._run_alone(worker, label, function, step)

    async def _run_alone(
        self, worker: Worker, label: str, function: Callable[[], T], step: int | None
    ) -> T:
        def unsealed() -> T:
            with self._seal.lifted() if self._seal else nullcontext():
                return function()

        async with self._door:
            while self._running:
                self._drained = anyio.Event()
                await self._drained.wait()
            return await self._run(
                worker, Job(unsealed, label, step, self._patience, alone=True), settle=True
            )

    def _beside_others(self, worker: Worker) -> AbstractAsyncContextManager[Any]:
        return self._counted(worker.device == "cpu") if worker.device else nullcontext()

    @asynccontextmanager
    async def _counted(self, needs_cores: bool) -> AsyncIterator[None]:
        async with self._cores if needs_cores else nullcontext():
            async with self._door:
                self._running += 1
            try:
                yield
            finally:
                self._running -= 1
                if not self._running:
                    self._drained.set()

    async def _run(self, worker: Worker, job: Job, settle: bool) -> Any:
        if settle and worker.device:
            job.function = functools.partial(_settled, job.function, torch.device(worker.device))
        worker.job = job
        where = _describe(worker)
        if job.alone:
            _watch(self.workers, self._timeout)  # it may hold the GIL for long
        try:
            return await worker.run(job)
        except JobFailed as failure:
            cause = failure.__cause__
            assert cause is not None
            if isinstance(cause, Error):
                raise cause from cause.__cause__
            if devices.is_out_of_memory(cause):
                raise OutOfMemory(f"{where}: {first_line(cause)}") from cause
            if internals.is_compiler_failure(cause):
                raise RunError(
                    f"{where}: compiling failed. {internals.why_not_compiled(cause)}\n"
                    "Run `asyncdflash doctor` to check the compilers, or train more slowly with "
                    "--set compile.enabled=false"
                ) from cause
            raise RunError(f"{where}: {first_line(cause)}") from cause
        finally:
            if self.on_job:
                self.on_job(worker, job)

    async def _supervise(self) -> None:
        while True:
            _watch(self.workers, self._timeout)
            if self.on_tick:
                self.on_tick()
            await anyio.sleep(_TICK_SECONDS)

    async def _stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        deadline = time.monotonic() + _JOIN_SECONDS
        with anyio.CancelScope(shield=True):
            while time.monotonic() < deadline and any(w.thread.is_alive() for w in self.workers):
                await anyio.sleep(0.002)


def _settled(function: Callable[[], T], device: torch.device) -> T:
    result = function()
    settle(device)
    return result


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _describe(worker: Worker) -> str:
    """Name a worker and its job, for an error message."""
    job = worker.job
    if job is None:
        return str(worker)
    return f"{worker}, in {job.label}" + (f" at step {job.step}" if job.step else "")


def _watch(workers: Sequence[Worker], usual_seconds: float) -> None:
    """Raise if a worker has died or hung. Call this several times a second."""
    now = time.monotonic()
    left = []
    for worker in workers:
        if not worker.thread.is_alive():
            raise RunError(f"{_describe(worker)}: its thread died")
        if job := worker.job:
            left.append(job.started + job.seconds_allowed - now)
            if left[-1] < 0:
                faulthandler.dump_traceback(_stderr(), all_threads=True)
                raise RunError(
                    f"{_describe(worker)}: hung for {job.seconds_allowed:g} seconds; every stack "
                    "is above. If it was only slow, raise workers.timeout_seconds"
                )
    # A job may start and hang before the next check, unless one is running alone.
    if not any(worker.job and worker.job.alone for worker in workers):
        left.append(usual_seconds)
    seconds = min(left) + _BACKSTOP_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True, file=_stderr())


def _stderr() -> int:
    return sys.__stderr__.fileno() if sys.__stderr__ else 2
