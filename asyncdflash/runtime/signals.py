"""Stop signals, turned into a request that the run answers when it safely can."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asyncdflash.errors import Interrupted
from asyncdflash.process import stop_signals

log = logging.getLogger(__name__)

NOTICE = "stopping at the next step boundary; Ctrl-C again exits at once"


class Signals:
    """The first stop signal that this process has received. A SIGINT after it ends the process."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Inside this, a signal raises `Interrupted`. Only the main thread can take signals."""
        on_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, *stop_signals()) if on_main else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        except Interrupt as stop:
            raise Interrupted(stop.number, "run the same command to go on") from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside this, a signal only sets `received`."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def raise_if_received(self) -> None:
        """Stop the run now if a signal has come."""
        if self.received:
            raise Interrupted(self.received, "run the same command to go on")

    def _receive(self, number: int, _: Any) -> None:
        if self.received and number == signal.SIGINT:
            os._exit(128 + number)
        if self.received and number == signal.SIGHUP:
            return  # A closed terminal sends one, and its shell another.
        self.received = self.received or number
        if not self._deferring:
            raise Interrupt(self.received)
        # On a thread, since the code that was interrupted may hold the log's or the view's lock.
        threading.Thread(target=log.warning, args=(NOTICE,), daemon=True).start()


class Interrupt(BaseException):
    """Raised by a signal. It is no `Exception`, so no library takes it for its own failure."""

    def __init__(self, number: int) -> None:
        self.number = number
