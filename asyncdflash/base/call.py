"""Calls a function in a process of its own. `child.py` is the side that runs in that process.

The two sides are the same code, run by the same user, so they exchange pickles over their pipes:
the request one way, and log lines and then the result or the error the other way.
"""

import logging
import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

from asyncdflash.base.errors import RunError
from asyncdflash.base.process import start_module, stop_self

T = TypeVar("T")


def _log_here(logger: str, level: int, text: str) -> None:
    logging.getLogger(logger).log(level, "%s", text)


class Call(Generic[T]):
    """A call of `function(*arguments)` in another process, which starts at once.

    `on_log` gets the logger's name, the level and the text of each line that is logged there.
    `when_orphaned` runs there if this process dies. The `options` are those of `start_module`.
    """

    def __init__(
        self,
        function: Callable[..., T],
        *arguments: object,
        on_log: Callable[[str, int, str], None] = _log_here,
        when_orphaned: Callable[[], None] = stop_self,
        **options: Any,
    ) -> None:
        # Pickled twice, so that the child watches for our death before any slow import.
        self._request = pickle.dumps((when_orphaned, pickle.dumps((function, arguments))))
        self._on_log = on_log
        self._outcome: Future[T] = Future()
        self.process = start_module("asyncdflash.base.child", stdout=subprocess.PIPE, **options)
        threading.Thread(target=self._talk, name=function.__name__, daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the process to end. Returns whether it did so in time."""
        return bool(wait([self._outcome], seconds).done)

    def result(self) -> T:
        """Wait for the function's result, and return it or raise its error."""
        return self._outcome.result()

    def kill(self) -> None:
        """Kill the process if it is still running, with any compilers that it has started."""
        if self.process.poll() is None:
            with suppress(OSError):  # It has just ended by itself.
                os.killpg(self.process.pid, signal.SIGKILL)

    def _talk(self) -> None:
        try:
            with self.process:
                reply = self._exchange()
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            ending = f"ended with status {self.process.returncode}"
            reply = RunError(f"the call's process {ending}; see its standard error")
        except Exception as error:  # such as one from the caller's log handler
            reply = error
        if isinstance(reply, Exception):
            self._outcome.set_exception(reply)
        else:
            self._outcome.set_result(reply)

    def _exchange(self) -> Any:
        """Send the request, pass the log on, and return the result or the error."""
        process = self.process
        assert process.stdin and process.stdout
        process.stdin.write(self._request)
        process.stdin.flush()
        while (message := pickle.load(process.stdout))[0] == "log":
            self._on_log(*message[1:])
        process.wait()  # Closing its input first would look to it like our death.
        return message[1]
