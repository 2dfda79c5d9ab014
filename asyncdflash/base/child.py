"""The process of a `Call`: it reads the request, and sends back log lines and then the outcome."""

import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from asyncdflash.base import process
from asyncdflash.base.errors import Error, as_public
from asyncdflash.base.logs import logging_to


class _Caller(logging.Handler):
    """The pipe to the caller, which takes over standard output's descriptor."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(1), "wb")

    def emit(self, record: logging.LogRecord) -> None:
        """Send a log line."""
        self.send("log", record.name, record.levelno, record.getMessage())

    def send(self, *message: object) -> None:
        """Send one whole message, from any thread."""
        assert self.lock
        with self.lock, suppress(BrokenPipeError):  # A run whose caller has died still saves.
            self._pipe.write(pickle.dumps(message))
            self._pipe.flush()


def _watch_the_caller(when_orphaned: Callable[[], None]) -> None:
    os.read(0, 1)  # Nothing follows the request, so this returns only when the pipe closes.
    when_orphaned()


def main() -> None:
    """Make the call that arrives on standard input, and end the process."""
    caller = _Caller()
    process.set_up_child()
    try:
        when_orphaned, call = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_watch_the_caller, args=(when_orphaned,), daemon=True).start()
        function, arguments = pickle.loads(call)
        with logging_to(caller, logging.INFO):
            outcome = function(*arguments)
    except (Exception, SystemExit) as error:
        outcome = as_public(error, "make the same call to go on")
    caller.send("outcome", outcome)
    process.end(outcome.status if isinstance(outcome, Error) else 0)


if __name__ == "__main__":
    main()
