"""A bound on the whole wait for a store.

Socket timeouts do not give one: a trickle resets them, clients retry, and a dead NFS mount has
none. So the work runs on a daemon thread, which is abandoned when the time is up.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import ParamSpec, TypeVar

from asyncdflash_cache.errors import StoreError

P = ParamSpec("P")
T = TypeVar("T")


class DaemonExecutor(ThreadPoolExecutor):
    """Runs each job on a thread that exit does not wait for. asyncio insists on the base class."""

    def submit(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Start the job at once, on a new daemon thread."""
        future: Future[T] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=work, name="cache-store", daemon=True).start()
        return future


class Deadline:
    """An allowance of time, from now, that any number of jobs share."""

    def __init__(self, store: str, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._late = f"{store} took more than {seconds:g} s"

    def run(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the job's result, or abandon it and raise `StoreError` when the time is up."""
        left = min(self._end - time.monotonic(), threading.TIMEOUT_MAX)
        if left > 0:
            future = DaemonExecutor().submit(job, *args, **kwargs)
            if wait([future], left).done:
                return future.result()
        raise StoreError(self._late)
