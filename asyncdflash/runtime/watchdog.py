"""Notices a worker that has died or hung, and ends the run."""

import faulthandler
import sys
import time
from collections.abc import Sequence

from asyncdflash.base.errors import RunError
from asyncdflash.runtime.worker import Worker

# A hang that holds the GIL stops this code too. faulthandler's timer needs no GIL, and ends the
# process this much later than we would have.
_BACKSTOP_SECONDS = 3.0


def describe(worker: Worker) -> str:
    """Name a worker and its job, for an error message."""
    job = worker.job
    if job is None:
        return str(worker)
    return f"{worker}, in {job.label}" + (f" at step {job.step}" if job.step else "")


def check(workers: Sequence[Worker], usual_seconds: float) -> None:
    """Raise if a worker has died or hung. Call this several times a second."""
    now = time.monotonic()
    left = []
    for worker in workers:
        if not worker.thread.is_alive():
            raise RunError(f"{describe(worker)}: its thread died")
        if job := worker.job:
            left.append(job.started + job.seconds_allowed - now)
            if left[-1] < 0:
                faulthandler.dump_traceback(_stderr(), all_threads=True)
                raise RunError(
                    f"{describe(worker)}: hung for {job.seconds_allowed:g} seconds; every stack "
                    "is above. If it was only slow, raise workers.timeout_seconds"
                )
    # A job may start and hang before the next check, unless one is running alone.
    if not any(worker.job and worker.job.alone for worker in workers):
        left.append(usual_seconds)
    seconds = min(left) + _BACKSTOP_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True, file=_stderr())


def stand_down() -> None:
    """Cancel the timer that `check` has set."""
    faulthandler.cancel_dump_traceback_later()


def _stderr() -> int:
    return sys.__stderr__.fileno() if sys.__stderr__ else 2
